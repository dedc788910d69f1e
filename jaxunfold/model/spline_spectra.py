"""Spectra made of B-splines, alone or as a correction to a parametric shape."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace, replace
from jaxunfold.detector.binning import Binning, Grid
from jaxunfold.errors import InputError
from jaxunfold.model.bsplines import clamped_knots, evaluate_basis
from jaxunfold.model.differences import relative_widths
from jaxunfold.model.regularizers import Regularizer
from jaxunfold.model.smooth import Quadrature, SmoothSpectrum
from jaxunfold.model.spectra import Walls

MOST_BREAKS = 500


class Basis(eqx.Module):
    """The B-splines between `breaks`, without the first `dropped[0]` and the last `dropped[1]`."""

    breaks: Array
    degree: int = eqx.field(static=True)
    log_x: bool = eqx.field(static=True)
    dropped: tuple[int, int] = eqx.field(static=True)

    def __init__(self, breaks: ArrayLike, degree: int, log_x: bool):
        if is_traced(breaks):
            raise InputError("breaks cannot be traced: build the spectrum outside jit, vmap and grad")
        breaks = as_floats("breaks", breaks, (None,), positive=log_x)
        if degree not in range(11):
            raise InputError(f"degree must be a whole number from 0 to 10, not {degree!r}")
        if not 2 <= len(breaks) <= MOST_BREAKS:
            raise InputError(
                f"breaks must hold 2 to {MOST_BREAKS} knots, both ends included, not {len(breaks)}"
            )
        if (backward := np.diff(breaks) < 0).any():
            k = np.argmax(backward)
            raise InputError(f"breaks are out of order: the knot {breaks[k + 1]:g} follows {breaks[k]:g}")
        repeats = np.unique(breaks, return_counts=True)[1]
        if max(repeats[0], repeats[-1]) > 1 or repeats.max() > max(degree, 1):
            raise InputError(f"breaks may repeat an inner knot up to {degree} times, and give each end once")
        self.breaks, self.degree, self.log_x, self.dropped = breaks, int(degree), bool(log_x), (0, 0)

    @property
    def size(self) -> int:
        return len(self.breaks) + self.degree - 1 - sum(self.dropped)

    def _along(self, points: Array) -> Array:
        xp = namespace(points)
        return xp.log(xp.maximum(points, 1e-300)) if self.log_x else points

    def _kept(self, t: Array) -> Array:
        splines = evaluate_basis(t, clamped_knots(self._along(self.breaks), self.degree), self.degree)
        return splines[..., self.dropped[0] : self.dropped[0] + self.size]

    def __call__(self, points: Array) -> Array:
        return self._kept(self._along(points))

    def covers(self, points: Array) -> Array:
        return (points >= self.breaks[0]) & (points <= self.breaks[-1])

    def control_points(self) -> np.ndarray:
        """The matrix from weights to those of the same spline on finer knots.

        Where these are positive, so is the spline everywhere; and they lie close to it.
        """
        t = self._along(self.breaks)
        if self.degree < 2:
            return self._kept(t if self.degree else (t[1:] + t[:-1]) / 2)
        ways = int(np.clip(128 // len(t), 2, 24))
        inserted = np.linspace(np.unique(t)[:-1], np.unique(t)[1:], ways, endpoint=False)[1:]
        knots = clamped_knots(np.sort(np.append(t, inserted)), self.degree)
        means = np.convolve(knots[1:-1], np.ones(self.degree) / self.degree, "valid").clip(t[0], t[-1])
        return np.linalg.solve(evaluate_basis(means, knots, self.degree), self._kept(means))

    def cells(self, edges: Array) -> tuple[int, int]:
        """The first true bin that the splines reach, and the one after the last."""
        if is_traced(edges, self.breaks):
            raise InputError("a spline spectrum needs concrete true_bins: build its Model outside jit")
        low, high = self.breaks[0], self.breaks[-1]
        slack = 1e-6 * np.diff(edges).min()
        if low < edges[0] - slack or high > edges[-1] + slack:
            raise InputError(
                f"breaks run from {low:g} to {high:g}, outside the response's true bins, "
                f"{edges[0]:g} to {edges[-1]:g}"
            )
        return int(np.searchsorted(edges, low + slack, "right")) - 1, int(
            np.searchsorted(edges, high - slack)
        )


def _edges(bins: Binning) -> Array:
    if not isinstance(bins, Grid) or bins.ndim != 1:
        raise InputError(
            "a spline or shaped spectrum needs a response whose true_bins are edges along one axis; "
            "for several species, give a dict of spectra"
        )
    return bins.edges


def _cells(bins: Binning, span: tuple[int, int]) -> tuple[Binning, np.ndarray]:
    return Grid(_edges(bins)[span[0] : span[1] + 1]) if span[1] else bins, np.arange(*span)


class Splines(SmoothSpectrum):
    """A density that is a sum of B-splines between `breaks`, positive there, and zero outside.

    Args:
        breaks: the knots, with both ends, in the units of the true bins. Inner ones may repeat.
        log_x: make the splines functions of ln x.
        log_f: let the splines give the logarithm of the density.
    """

    basis: Basis
    quadrature: Quadrature | None
    at_nodes: Array | None
    control: Array | None
    log_f: bool = eqx.field(static=True)
    span: tuple[int, int] = eqx.field(static=True)
    bin_count: int = eqx.field(static=True)

    def __init__(self, breaks: ArrayLike, degree: int = 3, *, log_x: bool = False, log_f: bool = False):
        self.basis, self.log_f = Basis(breaks, degree, log_x), bool(log_f)
        self.quadrature = self.at_nodes = self.control = None
        self.span, self.bin_count = (0, 0), 0

    def bind(self, bins: Binning, signed: bool) -> Self:
        first, last = span = self.basis.cells(_edges(bins))
        quadrature = Quadrature.over(_edges(bins)[first : last + 1].clip(*self.basis.breaks[[0, -1]]))
        return replace(
            self,
            quadrature=quadrature,
            at_nodes=self.basis(quadrature.nodes.ravel()),
            control=None if self.log_f else self.basis.control_points(),
            span=span,
            bin_count=bins.size,
        )

    @property
    def size(self) -> int:
        return self.basis.size

    @property
    def walls(self) -> Walls | None:
        return None if self.control is None else Walls(self.control, np.zeros(len(self.control)))

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        return _cells(bins, self.span)

    def penalised(self, x: Array) -> Array:
        assert self.quadrature is not None
        spline = self.at_nodes @ x
        return self.quadrature.integrate(jnp.exp(spline) if self.log_f else spline)

    def integrals(self, x: Array) -> Array:
        return jnp.pad(self.penalised(x), (self.span[0], self.bin_count - self.span[1]))

    def density(self, x: Array, points: Array) -> Array:
        spline = self.basis(points) @ x
        return jnp.where(self.basis.covers(points), jnp.exp(spline) if self.log_f else spline, 0.0)

    def volume_powers(self, x: Array, regularizer: Regularizer, held: Array) -> Array:
        power = 0 if self.log_f else self.size - (0 if regularizer.needs_positive else held.sum())
        inside = self.integrals(x) > 0
        return power * inside / inside.sum()

    def penalty_rank(self, regularizer: Regularizer) -> int:
        return max(self.size - regularizer.unseen, 0)

    def start(self, rough: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        assert self.quadrature is not None
        inside, widths = slice(*self.span), self.quadrature.weights.sum(axis=0)
        # Each weight is the rough density's mean under its spline.
        overlap = self.at_nodes.reshape(*self.quadrature.weights.shape, -1).sum(axis=0).T + 1e-12
        density = overlap @ rough[inside] / (overlap @ widths)
        density += 1e-3 / (efficiency[inside] @ widths)
        return jnp.log(density) if self.log_f else density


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
            raise InputError(
                f"shape must be a function shape(x, params), such as shapes.PowerLaw(), not {shape!r}"
            )
        self.shape = shape if isinstance(shape, eqx.Module) else PlainShape(shape)
        self.initial = as_floats("initial", initial).ravel()
        self.basis = None if breaks is None or len(breaks) == 0 else Basis(breaks, degree, log_x)
        self.quadrature = self.at_nodes = self.in_cells = self.widths = self.control = None
        self.span = (0, 0)

    def bind(self, bins: Binning, signed: bool) -> Self:
        edges = _edges(bins)
        quadrature = Quadrature.over(edges)
        self._check_shape(quadrature.nodes)
        if self.basis is None:
            return replace(self, quadrature=quadrature)
        first, last = span = self.basis.cells(edges)
        slack, degree = 1e-6 * np.diff(edges).min(), max(self.basis.degree, 1)
        below, above = edges[0] < self.basis.breaks[0] - slack, edges[-1] > self.basis.breaks[-1] + slack
        basis = replace(self.basis, dropped=(degree * int(below), degree if above else int(not below)))
        if basis.size < 1:
            raise InputError(
                f"breaks leave no free spline once the tails are joined: add {1 - basis.size} more"
            )
        at_nodes, control = basis(quadrature.nodes), basis.control_points()
        widths = relative_widths(_cells(bins, span)[0])
        means = np.einsum("nb,nbs->bs", quadrature.weights / quadrature.weights.sum(axis=0), at_nodes)
        return replace(
            self,
            basis=basis,
            quadrature=quadrature,
            at_nodes=at_nodes.reshape(-1, basis.size),
            in_cells=widths[:, None] * means[first:last],
            widths=widths,
            control=control[np.abs(control).max(axis=1) > 1e-9],
            span=span,
        )

    def _check_shape(self, nodes: Array) -> None:
        try:
            density = _evaluate(self.shape, nodes.ravel(), self.initial)
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(
                f"shape(x, initial) fails, with {len(self.initial)} values in initial: {error}"
            ) from error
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
    def walls(self) -> Walls | None:
        if self.control is None:
            return None
        matrix = namespace(self.control).pad(self.control, ((0, 0), (len(self.initial), 0)))
        return Walls(matrix, np.ones(len(matrix)))

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        return _cells(bins, self.span)

    def penalised(self, x: Array) -> Array:
        return x[:0] if self.basis is None else self.widths + self.in_cells @ x[len(self.initial) :]

    def normalised(self) -> Self:
        """With 1 + phi divided by its mean, which the shape's normalisation takes up.

        Otherwise a vanishing normalisation with endless weights would hold all of a flat prior's mass.
        """
        if self.in_cells is None or self.widths is None or self.at_nodes is None or self.control is None:
            return self
        mean = self.in_cells.sum(axis=0) / self.widths.sum()
        return replace(
            self,
            at_nodes=self.at_nodes - mean,
            in_cells=self.in_cells - self.widths[:, None] * mean,
            control=namespace(mean).pad(self.control, ((0, 1), (0, 0))) - mean,
        )

    def _density(self, x: Array, points: Array, splines: Array | None) -> Array:
        params, weights = x[: len(self.initial)], x[len(self.initial) :]
        density = jnp.broadcast_to(self.shape(points, params), points.shape)
        return density if splines is None else density * (1 + splines @ weights)

    def integrals(self, x: Array) -> Array:
        assert self.quadrature is not None
        return self.quadrature.integrate(self._density(x, self.quadrature.nodes.ravel(), self.at_nodes))

    def density(self, x: Array, points: Array) -> Array:
        return self._density(x, points, None if self.basis is None else self.basis(points))

    def penalty_rank(self, regularizer: Regularizer) -> int:
        if self.basis is None:
            return 0
        return max(self.basis.size - max(regularizer.unseen - sum(self.basis.dropped), 0), 0)

    def start(self, rough: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        return jnp.pad(self.initial, (0, self.size - len(self.initial)))


class PlainShape(eqx.Module):
    """Holds a user's function where JAX expects arrays."""

    function: Callable = eqx.field(static=True)

    def __call__(self, x: Array, params: Array) -> Array:
        return self.function(x, params)


@jax.jit
def _evaluate(shape: Any, points: Array, params: Array) -> Array:
    return shape(points, params)
