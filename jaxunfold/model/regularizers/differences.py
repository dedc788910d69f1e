"""Finite differences over a binning, at the bins' true spacing."""

from __future__ import annotations

import math

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.detector.binning import Binning, finite_edges, is_logarithmic
from jaxunfold.detector.binning.edges import scaled

# Up to here a dense product is quicker than a sparse one.
LARGEST_DENSE = 256


class Differences(Pytree):
    """The matrix C of a smoothness penalty, and C'C. `rank` counts the directions that C sees."""

    matrix: Array | Sparse
    gram: Array | Sparse
    rank: int = eqx.field(static=True)

    @classmethod
    def over(cls, bins: Binning, order: int, ends: str = "free") -> Differences:
        """Differences of an order along each axis of each species. Equal bins give rows (1, -2, 1)."""
        stencils = []
        rank = start = 0
        unseen = unseen_directions(order, ends)
        for part in bins.species:
            lines = part.lines()
            # The runs of a grid cross, and all others lie apart.
            crossing = sum(numbers.size for numbers, _ in lines) > part.size
            for numbers, edges in lines[:1] if order == 0 and crossing else lines:
                stencils += [_along(start + numbers, *each) for each in _stencils(_relative(edges), order, ends)]
            free = [min(unseen, numbers.shape[1]) for numbers, _ in lines]
            rank += part.size - (math.prod(free) if crossing else sum(free))
            start += part.size
        matrix, gram = _assemble(stencils, bins.size)
        return cls(dense(matrix), dense(gram), rank) if bins.size <= LARGEST_DENSE else cls(matrix, gram, rank)


def unseen_directions(order: int, ends: str) -> int:
    """How many polynomials along one axis have no such differences."""
    return 1 if ends == "flat" and order == 2 else order


def relative_widths(bins: Binning) -> Float[Array, " bin"]:
    """Cell volumes, in ln x on logarithmic axes, scaled so that equal bins have 1."""
    xp = namespace(bins)
    volumes = xp.ones(bins.size)
    for numbers, edges in bins.lines():
        place = np.full(bins.size, numbers.shape[1])
        place[numbers] = np.arange(numbers.shape[1])
        volumes = volumes * xp.append(_relative(edges), 1.0)[place]
    return volumes


def _relative(edges: Float[Array, " edge"]) -> Float[Array, " bin"]:
    widths = namespace(edges).diff(scaled(finite_edges(edges), is_logarithmic(edges)))
    return widths / widths.mean()


def _stencils(widths: Array, order: int, ends: str) -> list[tuple[np.ndarray, Array]]:
    """Pairs of places [row, term] along one axis and their coefficients.

    The squares of the rows add up to the integral of the squared derivative.
    """
    xp = namespace(widths)
    points = xp.cumsum(widths) - widths / 2
    spacing = widths
    terms = xp.ones((len(widths), 1))
    for _ in range(order):
        spacing = xp.diff(points)
        points = (points[1:] + points[:-1]) / 2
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
