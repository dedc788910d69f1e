"""A spectrum made of B-splines."""

from __future__ import annotations

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, Inequalities, Scalar, replace
from jaxunfold.detector import Binning
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.spectra.base import LONGEST_LOG_STEP
from jaxunfold.model.spectra.basis import Basis, cells_of, edges_of
from jaxunfold.model.spectra.smooth import UNBOUND, Quadrature, SmoothSpectrum

# Measured events for each spline, below which the floor acts: far too few to move a bin that holds any.
FLOOR_EVENTS = 0.01


class Splines(SmoothSpectrum):
    """A density that is a sum of B-splines between `breaks`, positive there, and zero outside.

    Args:
        breaks: the knots, with both ends, in the units of the true bins. Inner ones may repeat.
        log_x: make the splines functions of ln x.
        log_f: let the splines give the logarithm of the density.
    """

    basis: Basis
    log_f: bool = eqx.field(static=True)
    quadrature: Quadrature = UNBOUND
    at_nodes: Array = UNBOUND
    control: Array | None = None
    efficiency: Float[Array, " cell"] | None = None
    span: tuple[int, int] = eqx.field(static=True, default=(0, 0))
    bin_count: int = eqx.field(static=True, default=0)

    def __init__(self, breaks: ArrayLike, degree: int = 3, *, log_x: bool = False, log_f: bool = False):
        self.basis, self.log_f = Basis(breaks, degree, log_x), bool(log_f)

    def bind(self, bins: Binning, signed: bool) -> Self:
        first, last = span = self.basis.cells(edges_of(bins))
        quadrature = Quadrature.over(edges_of(bins)[first : last + 1].clip(*self.basis.breaks[[0, -1]]))
        return replace(
            self,
            quadrature=quadrature,
            at_nodes=self.basis(quadrature.nodes.ravel()),
            control=None if self.log_f else self.basis.control_points(),
            efficiency=None,
            span=span,
            bin_count=bins.size,
        )

    def unpenalised(self, efficiency: Float[Array, " true"]) -> Self:
        return replace(self, efficiency=efficiency[slice(*self.span)]) if self.log_f else self

    def floor_cost(self, x: Float[Array, " own"]) -> Scalar:
        """Over an empty tail the logarithm would fall without end, and take the errors with it.

        So a bin that expects n measured events, fewer than its share c of the floor, costs n - c - c ln(n / c).
        """
        if self.efficiency is None:
            return 0.0
        least = FLOOR_EVENTS * self.size / len(self.efficiency)
        seen = self.efficiency > 0
        ratio = jnp.where(seen, self.efficiency * self.penalised(x) / least, 1.0)
        ratio = jnp.where(ratio < 1, ratio, 1.0)
        return least * jnp.sum(ratio - 1 - jnp.log(ratio))

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def inequalities(self) -> Inequalities | None:
        return None if self.control is None else Inequalities(self.control, np.zeros(len(self.control)))

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        return cells_of(bins, self.span)

    def penalised(self, x: Array) -> Array:
        spline = self.at_nodes @ x
        return self.quadrature.integrate(jnp.exp(spline) if self.log_f else spline)

    def values(self, x: Array, regularizer: Regularizer) -> Array:
        return jnp.pad(self.penalised(x), (self.span[0], self.bin_count - self.span[1]))

    def density(self, x: Array, points: Array) -> Array:
        spline = self.basis(points) @ x
        return jnp.where(self.basis.covers(points), jnp.exp(spline) if self.log_f else spline, 0.0)

    def volume_powers(self, x: Array, regularizer: Regularizer, held: Array) -> Array:
        power = 0 if self.log_f else self.size - (0 if regularizer.needs_positive else held.sum())
        inside = self.values(x, regularizer) > 0
        return power * inside / inside.sum()

    @property
    def profiles_limits(self) -> bool:
        return self.log_f

    @property
    def longest_step(self) -> float:
        return LONGEST_LOG_STEP if self.log_f else np.inf

    def start(self, estimate: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        inside, widths = slice(*self.span), self.quadrature.weights.sum(axis=0)
        # Each weight is the first density's mean under its spline.
        overlap = self.at_nodes.reshape(*self.quadrature.weights.shape, -1).sum(axis=0).T + 1e-12
        density = overlap @ estimate[inside] / (overlap @ widths)
        density += 1e-3 / (efficiency[inside] @ widths)
        return jnp.log(density) if self.log_f else density
