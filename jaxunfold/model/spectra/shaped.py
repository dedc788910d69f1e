"""A parametric shape, corrected by B-splines."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace, replace, to_host
from jaxunfold._core.objective import Walls
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning
from jaxunfold.errors import InputError
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.differences import relative_widths
from jaxunfold.model.spectra.basis import Basis, cells_of, edges_of
from jaxunfold.model.spectra.smooth import Quadrature, SmoothSpectrum


class ShapedSplines(SmoothSpectrum):
    """The density `shape(x, params) * (1 + phi(x))`, where phi is a sum of B-splines between `breaks`.

    The shape's parameters are fitted, starting from `initial`, and a penalty acts on 1 + phi alone.
    Where the true bins reach past an end of `breaks`, the shape continues as a tail, joined with two
    continuous derivatives for cubic splines. With no tail phi is zero at the upper end, which leaves the
    normalisation to the shape. Without `breaks` this is a forward-folding fit of the shape.
    """

    shape: Any
    initial: Array
    basis: Basis | None
    quadrature: Quadrature | None
    at_nodes: Array | None
    in_cells: Array | None
    widths: Array | None
    control: Array | None
    mean: Array | None
    norm: tuple[int, float] | None = eqx.field(static=True)
    span: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self,
        shape: Callable,
        initial: ArrayLike,
        breaks: ArrayLike | None = None,
        degree: int = 3,
        *,
        log_x: bool = False,
    ):
        if not callable(shape) or isinstance(shape, type):
            raise InputError(f"shape must be a function shape(x, params), such as shapes.PowerLaw(), not {shape!r}")
        self.shape = shape if isinstance(shape, eqx.Module) else PlainShape(shape)
        self.initial = as_floats("initial", initial).ravel()
        self.basis = None if breaks is None or len(breaks) == 0 else Basis(breaks, degree, log_x)
        self.quadrature = self.at_nodes = self.in_cells = self.widths = self.control = self.mean = self.norm = None
        self.span = (0, 0)

    def bind(self, bins: Binning, signed: bool) -> Self:
        edges = edges_of(bins)
        quadrature = Quadrature.over(edges)
        self._check_shape(quadrature.nodes)
        if self.basis is None:
            return replace(self, quadrature=quadrature)
        first, last = span = self.basis.cells(edges)
        slack, degree = 1e-6 * np.diff(edges).min(), max(self.basis.degree, 1)
        below, above = edges[0] < self.basis.breaks[0] - slack, edges[-1] > self.basis.breaks[-1] + slack
        basis = replace(self.basis, dropped=(degree * int(below), degree if above else int(not below)))
        if basis.size < 1:
            raise InputError(f"breaks leave no free spline once the tails are joined: add {1 - basis.size} more")
        at_nodes, control = basis(quadrature.nodes), basis.control_points()
        widths = relative_widths(cells_of(bins, span)[0])
        means = np.einsum("nb,nbs->bs", quadrature.weights / quadrature.weights.sum(axis=0), at_nodes)
        return replace(
            self,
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

    def _check_shape(self, nodes: Array) -> None:
        try:
            density = _evaluate(self.shape, nodes.ravel(), self.initial)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"shape(x, initial) fails, with {len(self.initial)} values in initial: {error}") from error
        if np.shape(density) not in ((), (nodes.size,)):
            raise InputError(f"shape must give one value for each x, but gives shape {np.shape(density)}")
        if not is_traced(density):
            density = np.broadcast_to(density, nodes.size).reshape(nodes.shape)
            if (bad := ~(np.isfinite(density) & (density > 0))).any():
                raise InputError(
                    f"shape must be positive and finite at initial, but is {density[bad][0]:g} "
                    f"in true {name_bins(bad.any(axis=0))}"
                )

    @property
    def size(self) -> int:
        return len(self.initial) + (0 if self.basis is None else self.basis.size)

    @property
    def shape_indices(self) -> np.ndarray:
        return np.arange(len(self.initial))

    @property
    def shape_names(self) -> tuple[str, ...]:
        return tuple(f"p{k}" for k in range(len(self.initial)))

    @property
    def walls(self) -> Walls | None:
        if self.control is None:
            return None
        matrix = namespace(self.control).pad(self.control, ((0, 0), (len(self.initial), 0)))
        return Walls(matrix, np.ones(len(matrix)))

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        return cells_of(bins, self.span)

    def penalised(self, x: Array) -> Array:
        return x[:0] if self.basis is None else self.widths + self.in_cells @ x[len(self.initial) :]

    def normalised(self) -> Self:
        """With 1 + phi divided by its mean, where one of the shape's parameters can take up that factor.

        If the tail holds few events, a vanishing normalisation with endless weights fits almost as well
        as the minimum. In the new parameters that curved, endless valley is short and straight.
        """
        if self.in_cells is None or self.widths is None or self.at_nodes is None or self.control is None:
            return self
        assert self.quadrature is not None
        norm = _find_norm(self.shape, self.quadrature.nodes.ravel(), self.initial)
        if norm is None:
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

    def shape_params(self, x: Array) -> Array:
        params, weights = x[: len(self.initial)], x[len(self.initial) :]
        if self.norm is None:
            return params
        (index, log_slope), tail = self.norm, 1 - self.mean @ weights
        return params.at[index].set(params[index] + jnp.log(tail) / log_slope if log_slope else params[index] * tail)

    def _density(self, x: Array, points: Array, splines: Array | None) -> Array:
        params, weights = x[: len(self.initial)], x[len(self.initial) :]
        density = jnp.broadcast_to(self.shape(points, params), points.shape)
        return density if splines is None else density * (1 + splines @ weights)

    def integrals(self, x: Array) -> Array:
        assert self.quadrature is not None
        return self.quadrature.integrate(self._density(x, self.quadrature.nodes.ravel(), self.at_nodes))

    def density(self, x: Array, points: Array) -> Array:
        mean = 0.0 if self.mean is None else self.mean
        return self._density(x, points, None if self.basis is None else self.basis(points) - mean)

    def penalty_rank(self, regularizer: Regularizer) -> int:
        if self.basis is None:
            return 0
        return max(self.basis.size - max(regularizer.unseen - sum(self.basis.dropped), 0), 0)

    def start(self, estimate: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        return jnp.pad(self.initial, (0, self.size - len(self.initial)))


class PlainShape(Pytree):
    """Holds a user's function where JAX expects arrays."""

    function: Callable = eqx.field(static=True)

    def __call__(self, x: Array, params: Array) -> Array:
        return self.function(x, params)


_jitted_call = jax.jit(lambda shape, points, params: shape(points, params))


def _evaluate(shape: Any, points: Array, params: Array) -> Array:
    """Concrete for concrete input, also inside a caller's `jit`."""
    with jax.ensure_compile_time_eval():
        return to_host(_jitted_call(shape, points, params))


def _find_norm(shape: Any, points: Array, initial: Array) -> tuple[int, float] | None:
    """The parameter that only scales the shape, with d ln(shape) / d parameter; 0 if it is a plain factor."""
    if is_traced(start := _evaluate(shape, points, initial)):
        return None

    def ratio(index: int, value: float) -> Array:
        return _evaluate(shape, points, np.where(np.arange(len(initial)) == index, value, initial)) / start

    for index, value in enumerate(initial):
        if all(np.allclose(ratio(index, factor * value), factor, rtol=1e-10) for factor in (2, 3)):
            return index, 0.0
        growth = np.ravel(ratio(index, value + 1))[0]
        if (
            0 < growth < 1e9
            and growth != 1
            and all(np.allclose(ratio(index, value + n), growth**n, 1e-10, 0) for n in (1, 2))
        ):
            return index, round(float(np.log(growth)), 12)
    return None
