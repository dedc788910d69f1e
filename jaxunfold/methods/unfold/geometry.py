"""Where bins lie, and how a smooth function changes across and inside them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Bool, Float, Int, is_traced, xp
from jaxunfold.detector import Binning, Boxes, Grid, Slices, finite_edges, is_logarithmic, scaled

# Fewer bins along an axis say too little about what happens inside them.
FEWEST_BINS = 4
# Up to so many, a product with a mostly empty matrix takes no time that matters.
MOST_DENSE_BINS = 256
# The standard deviations of the level, the tilt and the curvature. They are wide enough for any spectrum, and only
# keep a fit to no counts finite.
PILOT_SPREADS = np.array([10.0, 5.0, 1.5])


class Geometry(NamedTuple):
    """Coordinates are in ln x on logarithmic axes. Bins without edges count as equal and in order.

    Attributes:
        species: the number of the species that each bin belongs to.
        logarithmic: whether the coordinate is ln x.
        neighbours: three bins in a row along each axis, or thrice the bin itself where it has too few.
    """

    middles: Float[Array, "bin axis"]
    widths: Float[Array, "bin axis"]
    logarithmic: Bool[Array, "bin axis"]
    species: Int[np.ndarray, " bin"]
    neighbours: Int[np.ndarray, "bin axis 3"]

    @classmethod
    def of(cls, bins: Binning) -> Geometry:
        axes = max(map(axis_count, bins.species))
        species = np.repeat(np.arange(len(bins.species)), [part.size for part in bins.species])
        neighbours = np.tile(np.arange(bins.size)[:, None, None], (1, axes, 3))
        for number, part in enumerate(bins.species):
            start = np.searchsorted(species, number)
            for line, (numbers, _) in enumerate(part.lines()):
                axis = 1 if isinstance(part, Slices) else line
                length = numbers.shape[1]
                if length >= FEWEST_BINS:
                    around = np.clip(np.arange(length), 1, length - 2)[:, None] + np.arange(-1, 2)
                    neighbours[start + numbers, axis] = start + numbers[:, around]

        def per_axis(function: Callable[[Array], Array], absent: float) -> Array:
            parts = [_along_axes(part, function) for part in bins.species]
            return xp.concatenate([xp.pad(p, ((0, 0), (0, axes - p.shape[1])), constant_values=absent) for p in parts])

        widths = per_axis(lambda edges: xp.diff(_coordinates(edges)), 1.0)
        middles = per_axis(lambda edges: _coordinates(edges)[:-1], 0.0) + widths / 2
        logarithmic = per_axis(lambda edges: is_logarithmic(edges) * np.ones(len(edges) - 1), 0.0) > 0
        return cls(middles, widths, logarithmic, species, neighbours)

    @property
    def volumes(self) -> Float[Array, " bin"]:
        return self.widths.prod(axis=1)

    def derivatives(self, values: Float[Array, "... bin"]) -> tuple[Array, Array]:
        """The first and second derivative [..., bin, axis] of a parabola through the neighbours, per bin width."""
        places, lower, upper = self._steps(values)
        half = (upper - lower) / (places[..., 2] - places[..., 0])
        return lower - half * (places[..., 0] + places[..., 1]), 2 * half

    def limited_slopes(self, values: Float[Array, "... bin"]) -> Float[Array, "... bin axis"]:
        """The first derivative, but none beside a step or a peak: van Leer's limiter, J. Comput. Phys. 23, 276."""
        _, lower, upper = self._steps(values)
        # The small slope that always passes keeps the result differentiable where the values are constant.
        most = 2 * xp.minimum(xp.abs(lower), xp.abs(upper)) * (lower * upper > 0) + 1e-3
        return xp.clip(self.derivatives(values)[0], -most, most)

    def _steps(self, values: Float[Array, "... bin"]) -> tuple[Array, Array, Array]:
        """The places of the three neighbours, in the bin's widths, and the two slopes between them."""
        known = self.neighbours[..., 0] != self.neighbours[..., 2]
        places = self.middles[self.neighbours, np.arange(known.shape[1])[:, None]]
        places = (places - self.middles[..., None]) / self.widths[..., None] + ~known[..., None] * np.arange(3)
        left, middle, right = (_picked(values, self.neighbours[..., k]) for k in range(3))
        lower = (middle - left) / (places[..., 1] - places[..., 0])
        return places, lower, (right - middle) / (places[..., 2] - places[..., 1])


class Parts(NamedTuple):
    """Equal parts of bins: the bin that holds each, and the part's distance from its middle, in its widths."""

    bins: Binning
    parents: Int[np.ndarray, " part"]
    offsets: Float[np.ndarray, "part axis"]

    @classmethod
    def of(cls, bins: Binning, ways: int) -> Parts:
        axes = max(map(axis_count, bins.species))
        parents = []
        offsets = []
        start = 0
        for species in bins.species:
            # Only the numbering matters here, which traced edges have too.
            whole = species.with_edges(_numbered_edges) if isinstance(species, Boxes) else species
            parts = whole.subdivided(ways)
            shares = whole.overlap(parts)
            own = np.asarray(shares.rows)[np.argsort(shares.columns)]
            middles = _along_axes(parts, lambda edges: np.arange(len(edges) - 1.0)) / ways
            counts = np.bincount(own)
            middles = np.stack([column - (np.bincount(own, column) / counts)[own] for column in middles.T], axis=1)
            parents.append(start + own)
            offsets.append(np.pad(middles, ((0, 0), (0, axes - middles.shape[1]))))
            start += species.size
        return cls(bins.subdivided(ways), np.concatenate(parents), np.concatenate(offsets))

    def summed(self, values: Float[Array, "... part"]) -> Float[Array, "... bin"]:
        size = self.parents.max() + 1
        if _as_product(values):
            return values @ np.eye(size)[self.parents]
        if is_traced(values):
            return jnp.zeros((*values.shape[:-1], size)).at[..., self.parents].add(values)
        order = np.argsort(self.parents, kind="stable")
        return np.add.reduceat(values[..., order], np.searchsorted(self.parents[order], np.arange(size)), -1)

    def spread(self, values: Float[Array, "... bin"]) -> Float[Array, "... part"]:
        """Each part gets its bin's value."""
        return _picked(values, self.parents)

    def growth(self, geometry: Geometry, logarithms: Float[Array, "... bin"]) -> Float[Array, "... part"]:
        """By what factor a smooth function, with these logarithms in the bins, differs in each part from its bin."""
        values = np.eye(logarithms.shape[-1]) if _as_product(logarithms) else logarithms
        first, second = (each[..., self.parents, :] for each in geometry.derivatives(values))
        change = (self.offsets * (first + self.offsets * second / 2)).sum(axis=-1)
        return xp.exp(xp.clip(change if values is logarithms else logarithms @ change, -20, 20))


def _as_product(values: Array) -> bool:
    """Whether a linear map is best applied as a matrix: that compiles nothing, unlike a gather and its derivative."""
    return is_traced(values) and values.shape[-1] <= MOST_DENSE_BINS


def _picked(values: Float[Array, "... bin"], index: Int[np.ndarray, ...]) -> Array:
    return jnp.tensordot(values, np.eye(values.shape[-1])[:, index], 1) if _as_product(values) else values[..., index]


def trends(
    positions: Float[Array, "cell axis"],
    others: Float[Array, "cell axis"] | None,
    species: Float[Array, "species cell"],
    axes: list[int],
) -> Float[Array, "cell mode"]:
    """How the pilot's logarithm may vary: products of Legendre polynomials, times their standard deviations.

    `positions` run from -1 to 1 along the `axes` of each species. A tilt in the `others` is free too.
    """

    def polynomials(x: Array, lowest: int, end: int) -> tuple[Array, np.ndarray]:
        legendre = xp.stack([xp.ones_like(x.T), x.T, (3 * x.T**2 - 1) / 2])
        degrees = [degrees_between(count, lowest, end) for count in axes]
        modes = [
            legendre[own, np.arange(own.shape[1])].prod(axis=1) * members
            for own, members in zip(degrees, species, strict=True)
        ]
        return xp.concatenate(modes).T, np.concatenate([own.sum(axis=1) for own in degrees])

    modes, degrees = polynomials(positions, 0, len(PILOT_SPREADS))
    modes = modes * PILOT_SPREADS[degrees]
    return modes if others is None else xp.concatenate([modes, PILOT_SPREADS[2] * polynomials(others, 1, 2)[0]], axis=1)


def waves(bins: Binning) -> Float[np.ndarray, "bin wave"]:
    """A cosine and a sine in turn, along each line of bins, with periods from twice its length down to four bins."""
    found = [np.zeros((bins.size, 0), complex)]
    for numbers, _ in bins.lines():
        length = numbers.shape[1]
        found.append(np.zeros((bins.size, length // 2), complex))
        found[-1][numbers] = np.exp(1j * np.pi * np.outer(np.arange(length), np.arange(1, length // 2 + 1)) / length)
    return np.hstack(found).view(float)


def degrees_between(axes: int, lowest: int, end: int) -> np.ndarray:
    """The degrees along each axis, [product, axis], of the products whose total lies in a range."""
    totals = (itertools.combinations_with_replacement(range(axes), total) for total in range(lowest, end))
    return np.array([np.bincount(np.array(each, int), minlength=axes) for each in itertools.chain(*totals)])


def axis_count(bins: Binning) -> int:
    return bins.ndim if isinstance(bins, Boxes) else 1


def _along_axes(bins: Binning, function: Callable[[Array], Array]) -> Float[Array, "bin axis"]:
    return (bins if isinstance(bins, Boxes) else Grid(np.arange(bins.size + 1.0))).along_axes(function)


def _coordinates(edges: Array) -> Array:
    return scaled(finite_edges(edges), is_logarithmic(edges))


def _numbered_edges(edges: Array, axis: int) -> Array:
    numbers = np.arange(len(edges), dtype=float)
    return numbers if is_traced(edges) else np.where(np.isinf(edges), edges, numbers)
