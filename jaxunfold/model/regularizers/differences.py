"""Finite differences over a binning, at the bins' true spacing."""

from __future__ import annotations

import math

import equinox as eqx
import numpy as np

from jaxunfold._core import Array, Float, Pytree, Sparse, dense, xp
from jaxunfold.detector import Binning, finite_edges, is_logarithmic, scaled

# Up to here a dense product is quicker than a sparse one.
LARGEST_DENSE = 256


class Differences(Pytree):
    """The matrix C of a smoothness penalty, and C'C. `rank` counts the directions that C sees."""

    matrix: Array | Sparse
    gram: Array | Sparse
    rank: int = eqx.field(static=True)

    @classmethod
    def over(cls, bins: Binning, order: int, ends: str = "free", axis: int | None = None) -> Differences:
        """Differences of an order along one axis, or each, of each species. Equal bins give rows (1, -2, 1)."""
        places = []
        terms = []
        rank = start = 0
        unseen = unseen_directions(order, ends)
        for part in bins.species:
            lines = part.lines()
            chosen = lines if axis is None else [lines[axis]]
            for numbers, edges in chosen[:1] if order == 0 and _cross(part) else chosen:
                along, coefficients = _stencil(_relative(edges), order, ends)
                places.append(start + numbers[:, along].reshape(-1, order + 1))
                terms += [coefficients] * len(numbers)
            rank += seen_directions(part, [(unseen, axis)])
            start += part.size
        matrix, gram = _assemble(np.concatenate(places), xp.concatenate(terms), bins.size)
        return cls(dense(matrix), dense(gram), rank) if bins.size <= LARGEST_DENSE else cls(matrix, gram, rank)


def seen_directions(bins: Binning, penalties: list[tuple[int, int | None]]) -> int:
    """The rank of penalties on one species, each of which leaves so many directions free along one axis, or all."""
    free = [
        min([numbers.shape[1], *(unseen for unseen, axis in penalties if axis in (None, k))])
        for k, (numbers, _) in enumerate(bins.lines())
    ]
    return bins.size - (math.prod(free) if _cross(bins) else sum(free))


def _cross(bins: Binning) -> bool:
    """The runs of a grid cross, and all others lie apart."""
    return sum(numbers.size for numbers, _ in bins.lines()) > bins.size


def unseen_directions(order: int, ends: str) -> int:
    """How many polynomials along one axis have no such differences."""
    return 1 if ends == "flat" and order == 2 else order


def relative_widths(bins: Binning) -> Float[Array, " bin"]:
    """Cell volumes, in ln x on logarithmic axes, scaled so that equal bins have 1."""
    volumes = xp.ones(bins.size)
    for numbers, edges in bins.lines():
        place = np.full(bins.size, numbers.shape[1])
        place[numbers] = np.arange(numbers.shape[1])
        volumes = volumes * xp.append(_relative(edges), 1.0)[place]
    return volumes


def _relative(edges: Float[Array, " edge"]) -> Float[Array, " bin"]:
    widths = xp.diff(scaled(finite_edges(edges), is_logarithmic(edges)))
    return widths / widths.mean()


def _stencil(widths: Array, order: int, ends: str) -> tuple[np.ndarray, Array]:
    """The places [row, term] along one axis, and their coefficients.

    The squares of the rows add up to the integral of the squared derivative.
    """
    points = xp.cumsum(widths) - widths / 2
    spacing = widths
    terms = xp.ones((len(widths), 1))
    for _ in range(order):
        spacing = xp.diff(points)
        points = (points[1:] + points[:-1]) / 2
        terms = (xp.pad(terms[1:], ((0, 0), (1, 0))) - xp.pad(terms[:-1], ((0, 0), (0, 1)))) / spacing[:, None]
    places = np.arange(len(terms))[:, None] + np.arange(order + 1)
    terms = terms * xp.sqrt(spacing)[:, None]
    if ends == "flat" and order == 2 and len(widths) > 1:
        # The curvature at an end whose mirror image continues the spectrum.
        pairs = np.array([[0, 1], [len(widths) - 1, len(widths) - 2]])
        size = 1 / (widths[pairs].mean(axis=1) * xp.sqrt(widths[pairs[:, 0]]))
        places = np.vstack([places, pairs[:, [0, 1, 1]]])
        terms = xp.vstack([terms, xp.outer(size, np.array([-1.0, 1.0, 0.0]))])
    return places, terms


def _assemble(places: np.ndarray, terms: Array, size: int) -> tuple[Sparse, Sparse]:
    """C, whose row r has `terms[r]` in the columns `places[r]`, and C'C."""
    rows, width = places.shape
    matrix = Sparse(terms.ravel(), np.arange(rows).repeat(width), places.ravel(), (rows, size))
    products = terms[:, :, None] * terms[:, None]
    return matrix, Sparse(products.ravel(), places.repeat(width), np.tile(places, width).ravel(), (size, size))
