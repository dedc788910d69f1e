"""The edges of one axis. The first may be -inf and the last inf, which makes an open bin."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Sparse,
    as_floats,
    is_traced,
    name_bins,
    split_unit,
    xp,
)

# Edges that went through float32 or text are the same edges. They may differ by this share of a bin, or by the
# rounding to four digits where that is no more than ten times as much.
ROUNDING = 1e-3
_FOUR_DIGITS = 5e-4
# A coordinate may be in any unit, so ln x is cut off only near the end of float64.
_SMALLEST = 1e-300


def as_edges(name: str, values: object, unit: str | None = None) -> tuple[Float[Array, " edge"], str | None]:
    """Checked edges and their unit, which is `unit` or else their own."""
    if type(values) is not np.ndarray or values.dtype.kind not in "fiu":
        unit = unit or split_unit(values, name)[1]
    # A Series of edges that rise is in order, whatever its index says.
    in_order = getattr(values, "is_monotonic_increasing", False)
    edges = as_floats(name, values, (None,), infinite=True, unit=unit, per_bin=not in_order)
    if len(edges) < 2:
        raise InputError(f"{name} must hold at least two edges, but holds {len(edges)}")
    if is_traced(edges):
        return edges, unit
    if (backward := edges[1:] <= edges[:-1]).any():
        first = np.argmax(backward)
        raise InputError(
            f"{name} must increase, but go from {edges[first]:g} to {edges[first + 1]:g} in {name_bins(backward)}"
        )
    if np.isinf(edges).all():
        raise InputError(f"{name} must hold at least one finite edge")
    return edges, unit


def is_logarithmic(edges: Float[ArrayLike, " edge"]) -> Bool[Array, ""]:
    """Whether the finite edges are positive, and closer to equally spaced in ln x than in x."""
    x = xp.asarray(edges, dtype=float)
    finite = xp.isfinite(x)
    closed = finite[1:] & finite[:-1]
    x = xp.where(finite, x, 1.0)

    def unevenness(places: Array) -> Array:
        """The sum of squares of ln(width) about its mean."""
        logarithms = _log(places[1:] - places[:-1]) * closed
        return ((logarithms - logarithms.sum() / xp.maximum(closed.sum(), 1)) ** 2 * closed).sum()

    return (x > 0).all() & (unevenness(_log(x)) < unevenness(x))


def _log(x: Array) -> Array:
    return xp.log(xp.maximum(x, _SMALLEST))


def scaled(x: Array, logarithmic: Array) -> Array:
    """ln x where the axis is `logarithmic`, else x. What is not positive lies far below every edge."""
    return xp.where(logarithmic, _log(x), x)


def unscaled(u: Array, logarithmic: Array) -> Array:
    """The inverse of `scaled`, kept short of overflow."""
    return xp.where(logarithmic, xp.exp(xp.clip(u, -690.0, 690.0)), u)


def finite_edges(edges: Float[ArrayLike, " edge"]) -> Float[Array, " edge"]:
    """The edges with each open bin as wide as its neighbour (in ln x on logarithmic edges), to smooth and draw.

    One without a finite neighbour gets the width 1, or the size of its edge if that is larger.
    """
    x = xp.asarray(edges, dtype=float)
    finite = xp.isfinite(x)
    if not is_traced(x) and finite.all():
        return x
    logarithmic = is_logarithmic(x)
    u = scaled(xp.where(finite, x, 1.0), logarithmic)

    def outer(edge: int, inner: int, direction: int) -> Array:
        step = xp.maximum(abs(u[edge]), 1.0)
        if len(x) > 2:
            step = xp.where(finite[inner], abs(u[edge] - u[inner]), step)
        return unscaled(u[edge] + direction * step, logarithmic)

    return xp.where(finite, x, xp.where(x < 0, outer(1, 2, -1), outer(-2, -3, 1)))


def midpoints(edges: Float[Array, " edge"]) -> Float[Array, " bin"]:
    """The middle of each bin of `finite_edges`, in ln x on logarithmic edges."""
    logarithmic = is_logarithmic(edges)
    u = scaled(finite_edges(edges), logarithmic)
    return unscaled(u[1:] / 2 + u[:-1] / 2, logarithmic)


def parts_per_bin(edges: Float[Array, " edge"], ways: int, reach: int = 0) -> Int[np.ndarray, " bin"]:
    """Into how many parts `subdivide` splits each bin. Traced edges are taken to have no open bin."""
    if is_traced(edges):
        return np.full(len(edges) - 1, ways)
    return np.where(np.isinf(np.diff(edges)), 1 + reach * ways // 4, ways)


def subdivide(edges: Float[Array, " edge"], ways: int, reach: int = 0) -> Float[Array, " fine_edge"]:
    """Edges that split each bin equally, in ln x where the edges are logarithmic.

    An open bin is cut 0.6 (4^t - 1) widths of its neighbour from its edge, for t = 1 / ways, 2 / ways, ... up to
    `reach` / 4. So its first part is about as wide as the neighbour's, and the others grow.
    """
    parts = parts_per_bin(edges, ways, reach)
    bins = np.repeat(np.arange(len(parts)), parts)
    steps = np.arange(len(bins)) - (np.cumsum(parts) - parts)[bins]
    share = xp.where(edges[bins + 1] == np.inf, 0.6 * (4 ** (steps / ways) - 1), steps / ways)
    share = xp.where(edges[bins] == -np.inf, 1 - 0.6 * (4 ** ((parts[bins] - steps) / ways) - 1), share)
    logarithmic = is_logarithmic(edges)
    u = scaled(finite_edges(edges), logarithmic)
    inner = unscaled(u[bins] * (1 - share) + u[bins + 1] * share, logarithmic)
    return xp.append(xp.where(steps == 0, edges[bins], inner), edges[-1])


def snapped(edges: Float[Array, " edge"], known: Float[Array, " known"]) -> Float[np.ndarray, " edge"]:
    """`edges`, of which those within rounding of a `known` edge are replaced by it."""
    widths = np.diff(finite_edges(known))
    room = np.minimum(np.append(widths, np.inf), np.append(np.inf, widths))
    tolerance = np.clip(_FOUR_DIGITS * np.abs(known), ROUNDING * room, 10 * ROUNDING * room)
    near = np.minimum(np.searchsorted(known + tolerance, edges), len(known) - 1)
    is_near = (edges >= (known - tolerance)[near]) & (edges <= (known + tolerance)[near])
    return np.where(is_near, known[near], edges)


def overlap(
    edges: Float[Array, " edge"], other: Float[Array, " other_edge"], cut_open: bool = False
) -> Float[Sparse, "bin other_bin"]:
    """`Binning.overlap` along one axis. With `cut_open`, each piece of an open bin has the share 1."""
    edges = snapped(edges, other)
    if edges[0] < other[0] or edges[-1] > other[-1]:
        raise InputError(
            f"the bins reach from {edges[0]:g} to {edges[-1]:g}, which is outside the range of those that they "
            f"are made from, {other[0]:g} to {other[-1]:g}: beyond it there is no edge"
        )
    cuts = np.union1d(edges, other[(other > edges[0]) & (other < edges[-1])])
    rows = np.searchsorted(edges, cuts[:-1], side="right") - 1
    columns = np.searchsorted(other, cuts[:-1], side="right") - 1
    whole = (cuts[:-1] == other[columns]) & (cuts[1:] == other[columns + 1])
    is_open = np.isinf(np.diff(other))[columns]
    if not cut_open and (pieces := ~whole & is_open).any():
        low, high = other[columns[pieces][0] + np.arange(2)]
        raise InputError(f"the bins have an edge inside the open bin {range_label(low, high)}, which cannot be split")
    logarithmic = is_logarithmic(other)
    finite = finite_edges(other)
    lengths = np.diff(scaled(np.clip(cuts, finite[0], finite[-1]), logarithmic))
    shares = np.where(whole | is_open, 1.0, lengths / np.diff(scaled(finite, logarithmic))[columns])
    return Sparse(shares, rows, columns, (len(edges) - 1, len(other) - 1))


def range_label(low: float, high: float) -> str:
    """'[1, 10)', with enough digits to tell the ends apart."""
    digits = next((n for n in range(4, 17) if f"{low:.{n - 1}g}" != f"{high:.{n - 1}g}"), 17)
    return f"[{low:.{digits}g}, {high:.{digits}g})"
