"""A parametric shape, corrected by B-splines."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Float,
    Inequalities,
    InputError,
    Int,
    Pytree,
    as_floats,
    compiled,
    fingerprint,
    is_traced,
    name_bins,
    replace,
    xp,
)
from jaxunfold.detector import Binning
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.differences import relative_widths
from jaxunfold.model.shapes import Shape
from jaxunfold.model.spectra.basis import Basis, cells_of, edges_of
from jaxunfold.model.spectra.parameters import BoundsLike, InitialLike, Parameters
from jaxunfold.model.spectra.smooth import UNBOUND, Quadrature, SmoothSpectrum

ShapeLike: TypeAlias = Callable[[Array, Array], Array]


class ShapedSplines(SmoothSpectrum):
    r"""A spectrum that follows a formula with fitted parameters, times a correction by splines.

    $$
    \rho(x) = E \, s(x, p) \, (1 + \phi(x))
    $$

    Here rho is the density, E the `exposure`, s the `shape` with its parameters p, and phi a sum of B-splines between
    `breaks`. Without `breaks` this is a forward-folding fit of the shape alone, which takes no regularizer. What
    `Splines` says of the bins, and of the walk of a fit, holds here too.

    This is the cure of Gaponenko, arXiv:1906.07918, for sharply falling spectra. A penalty acts on 1 + phi alone, so it
    pulls towards the shape and not towards a constant. The paper takes `MaxEnt` and chooses its strength by "l_curve";
    the default of `Scan.best` is "knee".

    Where the true bins reach past an end of `breaks`, the shape continues as a tail, joined with two continuous
    derivatives for cubic splines. The errors in a tail are only as good as the shape. With no tail, phi is zero at the
    upper end, which leaves the normalisation to the shape.

    A fit has `shape_values`, `shape_errors` and `shape_intervals`. With several species, a parameter's name starts with
    its species, as in "protons index". Where a tail holds few events, the splines can mimic the shape, and
    `Fit.shape_is_degenerate` says so. The spectrum is then sound, but the shape's parameters mean little.

    Args:
        shape: one of `ju.shapes`, or any JAX function `shape(x, params)` of the points and a vector of parameters. It
            is a density that carries its own normalisation, and must be positive and finite at `initial`.
        initial: where the fit starts, as a vector or a dict by name. For your own function a dict's keys are the
            names, in the order of `params`, and a vector's names are "p0", "p1" and so on.
        breaks: the knots of phi, as for `Splines`.
        degree: of the splines.
        log_x: whether the splines are functions of ln x.
        bounds: (low, high) by name, with None for an open end. `fit`, `scan`, `sample` and the intervals all keep to
            them. Other bounds compile the fit anew.
        frozen: the names of the parameters that keep their initial values.
        exposure: the true events for each unit of the shape's integral, so that the shape can be a flux.

    Examples:
        The second true bin holds twice the events of the first, so the slope is -ln 2.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> spectrum = ju.ShapedSplines(ju.shapes.Exponential(), {"norm": 100, "slope": 0})
        >>> print(ju.fit(ju.Model(response, spectrum=spectrum), [150, 150]).shape_values["slope"].round(3))
        -0.693
    """

    shape: ShapeLike
    parameters: Parameters
    exposure: Float[Array, ""]
    basis: Basis | None
    quadrature: Quadrature = UNBOUND
    at_nodes: Float[Array, "node spline"] = UNBOUND
    in_cells: Float[Array, "cell spline"] = UNBOUND
    widths: Float[Array, " cell"] = UNBOUND
    control: Float[Array, "inequality spline"] = UNBOUND
    mean: Float[Array, " spline"] | None = None
    norm: tuple[int, float] | None = eqx.field(static=True, default=None)
    span: tuple[int, int] = eqx.field(static=True, default=(0, 0))

    def __init__(
        self,
        shape: ShapeLike,
        initial: InitialLike,
        breaks: ArrayLike | None = None,
        degree: int = 3,
        *,
        log_x: bool = False,
        bounds: BoundsLike | None = None,
        frozen: str | Iterable[str] = (),
        exposure: ArrayLike = 1.0,
    ):
        if not callable(shape) or isinstance(shape, type):
            raise InputError(f"shape must be a function shape(x, params), such as shapes.PowerLaw(), not {shape!r}")
        self.shape = shape if isinstance(shape, eqx.Module) else PlainShape(shape)
        names = shape.names if isinstance(shape, Shape) else None
        self.parameters = Parameters.of(names, initial, {} if bounds is None else bounds, frozen)
        self.exposure = as_floats("exposure", exposure, (), positive=True)
        self.basis = None if breaks is None or np.size(breaks) == 0 else Basis(breaks, degree, log_x)
        if not self.size:
            raise InputError("all of the shape's parameters are frozen, which leaves nothing to fit")

    def bind(self, bins: Binning, signed: bool) -> Self:
        edges = edges_of(bins)
        quadrature = Quadrature.over(edges)
        shape = self._checked_shape(quadrature.nodes)
        if self.basis is None:
            return replace(self, shape=shape, quadrature=quadrature)
        first, last = span = self.basis.cells(edges)
        slack = 1e-6 * np.diff(edges).min()
        degree = max(self.basis.degree, 1)
        below = edges[0] < self.basis.breaks[0] - slack
        above = edges[-1] > self.basis.breaks[-1] + slack
        basis = replace(self.basis, dropped=(degree * int(below), degree if above else int(not below)))
        if basis.size < 1:
            raise InputError(f"breaks leave no free spline once the tails are joined: add {1 - basis.size} more")
        at_nodes = basis(quadrature.nodes)
        control = basis.control_points()
        widths = relative_widths(cells_of(bins, span)[0])
        means = np.einsum("nb,nbs->bs", quadrature.weights / quadrature.weights.sum(axis=0), at_nodes)
        return replace(
            self,
            shape=shape,
            basis=basis,
            quadrature=quadrature,
            at_nodes=at_nodes.reshape(-1, basis.size),
            in_cells=widths[:, None] * means[first:last],
            widths=widths,
            control=control[np.abs(control).max(axis=1) > 1e-9],
            mean=None,
            norm=None,
            span=span,
        )

    def _checked_shape(self, nodes: Float[Array, "node bin"]) -> ShapeLike:
        shape, initial = self.shape, self.parameters.initial
        try:
            if isinstance(shape, PlainShape):
                shape = PlainShape(shape.function, fingerprint(shape.function, nodes.ravel(), initial))
            density = _evaluate(shape, nodes.ravel(), initial)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"shape(x, initial) fails, with {len(initial)} values in initial: {error}") from error
        if np.shape(density) not in ((), (nodes.size,)):
            raise InputError(f"shape must give one value for each x, but gives shape {np.shape(density)}")
        if not is_traced(density):
            density = np.broadcast_to(density, nodes.size).reshape(nodes.shape)
            # Far beyond a cutoff a shape rounds to zero.
            if (bad := ~np.isfinite(density) | (density < 0) | ~density.any()).any():
                raise InputError(
                    f"shape must be positive and finite at initial, but is {density[bad][0]:g} "
                    f"in true {name_bins(bad.any(axis=0))}"
                )
        return shape

    @property
    def _fitted(self) -> int:
        """How many of the shape's parameters are fitted. They come before the splines' weights."""
        return len(self.parameters.free)

    @property
    def size(self) -> int:
        return self._fitted + (0 if self.basis is None else self.basis.size)

    @property
    def shape_indices(self) -> Int[np.ndarray, " free"]:
        return np.arange(self._fitted)

    @property
    def shape_names(self) -> tuple[str, ...]:
        return self.parameters.names

    @property
    def shape_bounds(self) -> Float[np.ndarray, "2 shape"]:
        return np.reshape(self.parameters.bounds, (-1, 2)).T

    @property
    def lower(self) -> Float[np.ndarray, " own"]:
        return np.append(self.shape_bounds[0, self.parameters.free], np.full(self.size - self._fitted, -np.inf))

    @property
    def upper(self) -> Float[np.ndarray, " own"]:
        return np.append(self.shape_bounds[1, self.parameters.free], np.full(self.size - self._fitted, np.inf))

    @property
    def inequalities(self) -> Inequalities | None:
        if self.control is None:
            return None
        matrix = xp.pad(self.control, ((0, 0), (self._fitted, 0)))
        return Inequalities(matrix, np.ones(len(matrix)))

    def penalised_cells(self, bins: Binning) -> tuple[Binning, Int[np.ndarray, " cell"]]:
        return cells_of(bins, self.span)

    def penalised(self, x: Float[Array, " own"]) -> Float[Array, " cell"]:
        return x[:0] if self.basis is None else self.widths + self.in_cells @ x[self._fitted :]

    def normalised(self) -> Self:
        """With 1 + phi divided by its mean, where one of the shape's parameters can take up that factor.

        If the tail holds few events, a vanishing normalisation with endless weights fits almost as well
        as the minimum. In the new parameters that curved, endless valley is short and straight.
        """
        if self.basis is None:
            return self
        norm = _find_norm(self.shape, self.quadrature.nodes.ravel(), self.parameters.initial)
        if norm is None or not self.parameters.is_unconstrained(norm[0]):
            return self
        mean = self.in_cells.sum(axis=0) / self.widths.sum()
        return replace(
            self,
            at_nodes=self.at_nodes - mean,
            in_cells=self.in_cells - self.widths[:, None] * mean,
            control=np.pad(self.control, ((0, 1), (0, 0))) - mean,
            mean=mean,
            norm=norm,
        )

    def shape_params(self, x: Float[Array, " own"]) -> Float[Array, " shape"]:
        params = jnp.asarray(self.parameters.filled(x[: self._fitted]))
        if self.norm is None or self.mean is None:
            return params
        index, log_slope = self.norm
        tail = 1 - self.mean @ x[self._fitted :]
        return params.at[index].set(params[index] + jnp.log(tail) / log_slope if log_slope else params[index] * tail)

    def _density(
        self, x: Float[Array, " own"], points: Float[Array, " point"], splines: Float[Array, "point spline"] | None
    ) -> Float[Array, " point"]:
        shape = self.shape(points, self.parameters.filled(x[: self._fitted]))
        density = self.exposure * jnp.broadcast_to(shape, points.shape)
        return density if splines is None else density * (1 + splines @ x[self._fitted :])

    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        return self.quadrature.integrate(self._density(x, self.quadrature.nodes.ravel(), self.at_nodes))

    def density(self, x: Float[Array, " own"], points: Float[Array, " point"]) -> Float[Array, " point"]:
        mean = 0.0 if self.mean is None else self.mean
        return self._density(x, points, None if self.basis is None else self.basis(points) - mean)

    def penalty_rank(self, regularizer: Regularizer) -> int:
        if self.basis is None:
            return 0
        return max(self.basis.size - max(regularizer.unseen - sum(self.basis.dropped), 0), 0)

    def start(
        self, estimate: Float[Array, " true"], efficiency: Float[Array, " true"], regularizer: Regularizer
    ) -> Float[Array, " own"]:
        return jnp.pad(self.parameters.initial[self.parameters.free], (0, self.size - self._fitted))


class PlainShape(Pytree):
    """Holds a user's function where JAX expects arrays."""

    function: ShapeLike = eqx.field(static=True)
    fingerprint: int = eqx.field(static=True, default=0)

    def __call__(self, x: Float[Array, " point"], params: Float[Array, " shape"]) -> Float[Array, " point"]:
        return self.function(x, params)


_jitted_call = compiled(lambda shape, points, params: shape(points, params))


def _evaluate(shape: ShapeLike, points: Float[Array, " point"], params: Float[Array, " shape"]) -> Array:
    """Concrete for concrete input, also inside a caller's `jit`."""
    with jax.ensure_compile_time_eval():
        return _jitted_call(shape, points, params)


def _find_norm(
    shape: ShapeLike, points: Float[Array, " point"], initial: Float[Array, " shape"]
) -> tuple[int, float] | None:
    """The parameter that only scales the shape, with d ln(shape) / d parameter; 0 if it is a plain factor."""
    if is_traced(start := _evaluate(shape, points, initial)):
        return None
    positive = start > 0

    def ratio(index: int, value: float) -> Array:
        moved = _evaluate(shape, points, np.where(np.arange(len(initial)) == index, value, initial))
        return moved[positive] / start[positive]

    for index, value in enumerate(initial):
        if all(np.allclose(ratio(index, factor * value), factor, rtol=1e-10) for factor in (2, 3)):
            return index, 0.0
        growth = ratio(index, value + 1)[0]
        if (
            0 < growth < 1e9
            and growth != 1
            and all(np.allclose(ratio(index, value + n), growth**n, 1e-10, 0) for n in (1, 2))
        ):
            return index, round(float(np.log(growth)), 12)
    return None
