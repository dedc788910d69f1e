"""Finite differences over a binning, at the bins' true spacing."""

import functools
import math

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.detector.binning import Binning, Grid, Stacked, is_logarithmic

LARGEST_DENSE = 256


class Differences(Pytree):
    """The matrix C of a smoothness penalty, and C'C. `rank` counts the directions that C sees."""

    matrix: Array | Sparse
    gram: Array | Sparse
    rank: int = eqx.field(static=True)

    @classmethod
    def over(cls, bins: Binning, order: int, ends: str = "free") -> "Differences":
        """Differences of an order along each axis of each species. Equal bins give rows (1, -2, 1)."""
        stencils, rank, start = [], 0, 0
        for part in species(bins):
            axes = _axes(part)
            cells = start + np.arange(part.size).reshape([len(widths) for widths in axes])
            for axis, widths in enumerate(axes[:1] if order == 0 else axes):
                lines = np.moveaxis(cells, axis, -1).reshape(-1, len(widths))
                stencils += [_along(lines, *stencil) for stencil in _stencils(widths, order, ends)]
            rank += part.size - math.prod(min(unseen_directions(order, ends), length) for length in cells.shape)
            start += part.size
        matrix, gram = _assemble(stencils, bins.size)
        if bins.size <= LARGEST_DENSE:
            matrix, gram = dense(matrix), dense(gram)
        return cls(matrix, gram, rank)


def unseen_directions(order: int, ends: str) -> int:
    """How many polynomials along one axis have no such differences."""
    return 1 if ends == "flat" and order == 2 else order


def species(bins: Binning) -> tuple[Binning, ...]:
    return bins.binnings if isinstance(bins, Stacked) else (bins,)


def relative_widths(bins: Binning) -> Array:
    """Cell volumes, in ln x on logarithmic axes, scaled so that equal bins have 1."""
    xp = namespace(bins)
    outer = lambda a, b: xp.outer(a, b).ravel()  # noqa: E731
    return xp.concatenate([functools.reduce(outer, _axes(part)) for part in species(bins)])


def _axes(bins: Binning) -> list[Array]:
    if not isinstance(bins, Grid):
        return [np.ones(bins.size)]
    xp, axes = namespace(bins), []
    for edges in bins.axes:
        widths = xp.diff(xp.where(is_logarithmic(edges), xp.log(xp.where(edges > 0, edges, 1.0)), edges))
        axes.append(widths / widths.mean())
    return axes


def _stencils(widths: Array, order: int, ends: str) -> list[tuple[np.ndarray, Array]]:
    """Pairs of places [row, term] along one axis and their coefficients.

    The squares of the rows add up to the integral of the squared derivative.
    """
    xp = namespace(widths)
    points, spacing, terms = xp.cumsum(widths) - widths / 2, widths, xp.ones((len(widths), 1))
    for _ in range(order):
        points, spacing = (points[1:] + points[:-1]) / 2, xp.diff(points)
        terms = (xp.pad(terms[1:], ((0, 0), (1, 0))) - xp.pad(terms[:-1], ((0, 0), (0, 1)))) / spacing[:, None]
    places = np.arange(len(terms))[:, None] + np.arange(order + 1)
    stencils = [(places, terms * xp.sqrt(spacing)[:, None])]
    if ends == "flat" and order == 2 and len(widths) > 1:
        # The curvature at an end whose mirror image continues the spectrum.
        pairs = np.array([[0, 1], [len(widths) - 1, len(widths) - 2]])
        size = 1 / (widths[pairs].mean(axis=1) * xp.sqrt(widths[pairs[:, 0]]))
        stencils.append((pairs, size[:, None] * np.array([-1.0, 1.0])))
    return stencils


def _along(lines: np.ndarray, places: np.ndarray, terms: Array) -> tuple[np.ndarray, Array]:
    return lines[:, places].reshape(-1, places.shape[1]), namespace(terms).tile(terms, (len(lines), 1))


def _assemble(stencils: list[tuple[np.ndarray, Array]], size: int) -> tuple[Sparse, Sparse]:
    xp = namespace(stencils)
    lengths = np.concatenate([np.full(len(cells), cells.shape[1]) for cells, _ in stencils])
    matrix = Sparse(
        xp.concatenate([terms.ravel() for _, terms in stencils]),
        np.repeat(np.arange(len(lengths)), lengths),
        np.concatenate([cells.ravel() for cells, _ in stencils]),
        (len(lengths), size),
    )
    gram = Sparse(
        xp.concatenate([(terms[:, :, None] * terms[:, None]).ravel() for _, terms in stencils]),
        np.concatenate([np.repeat(cells, cells.shape[1], axis=1).ravel() for cells, _ in stencils]),
        np.concatenate([np.tile(cells, cells.shape[1]).ravel() for cells, _ in stencils]),
        (size, size),
    )
    return matrix, gram
