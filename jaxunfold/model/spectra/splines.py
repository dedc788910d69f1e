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
    r"""A smooth spectrum, whose density is a sum of B-splines between `breaks` and zero outside.

    $$
    \rho(x) = \sum_k c_k B_k(x)
    $$

    The coefficients c are fitted, and a true bin holds the integral of the density rho. A fitted density is positive
    everywhere between the breaks, not only at the bins' centres. `Fit.curve` gives it at any point.

    The true bins must be closed and lie along one axis, while the reco bins may have several. For a sharply falling
    spectrum, take `ShapedSplines`.

    To keep clear of a false minimum, a fit with a penalty walks down from strong regularisation, and starts each step
    from the last minima, extrapolated. The whole walk is one compiled loop, which `scan_each` and `toys` map over toys.

    With `log_f=True`, an empty tail needs care, since the logarithm would fall there without end:

    - Without a regularizer, the fit adds a hundredth of an event for each spline, in the bins that expect less than
      their share of that.
    - A bin within its error of zero has an error of at least one measured event. Its upper limit comes from the profile
      likelihood, and is at least Poisson's for no count.

    Args:
        breaks: 2 to 500 knots, with both ends, in the units of the true bins and within their range. An inner one may
            appear up to `degree` times, and each repeat makes the density less smooth there.
        degree: of the splines, from 0 to 10. There are `len(breaks) + degree - 1` of them.
        log_x: whether the splines are functions of ln x.
        log_f: whether they give the logarithm of the density.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> line = ju.fit(ju.Model(response, spectrum=ju.Splines([0, 2], degree=1)), [150, 150])
        >>> density, error = line.curve([0.5, 1.0, 1.5])
        >>> print(density.round())
        [100. 150. 200.]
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
