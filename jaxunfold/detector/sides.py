"""The sides on which an event can lie outside the true bins."""

from collections.abc import Sequence

import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold.detector.binning import Binning, Grid
from jaxunfold.detector.lookup import position


def side_names(bins: Binning) -> tuple[str, ...]:
    if not isinstance(bins, Grid):
        return ("outside",)
    if bins.ndim == 1:
        return ("underflow", "overflow")
    labels = bins.labels or [f"axis {k}" for k in range(bins.ndim)]
    return tuple(f"{label} {side}" for label in labels for side in ("underflow", "overflow"))


def bin_or_side(bins: Binning, columns: Sequence[Array]) -> Array:
    """The bin of each event; for one outside, `bins.size` plus the number of its side."""
    if isinstance(bins, Grid):
        return from_positions(bins.shape, list(map(position, bins.axes, columns)))
    index = bins.locate(columns)
    return namespace(index).where(index < 0, bins.size, index)


def from_positions(shape: tuple[int, ...], positions: Sequence[Array]) -> Array:
    """`bin_or_side` from positions along each axis. An event past several sides counts for the first."""
    xp, size = namespace(positions), int(np.prod(shape))
    if len(shape) == 1:
        return xp.take(np.concatenate([[size], np.arange(size), [size + 1]]), positions[0])
    index = 0
    for length, place in zip(shape, positions, strict=True):
        index = index * length + place - 1
    for axis in reversed(range(len(shape))):
        index = xp.where(positions[axis] == 0, size + 2 * axis, index)
        index = xp.where(positions[axis] > shape[axis], size + 2 * axis + 1, index)
    return index


def outermost(bins: Binning, filled: Array, side: int) -> Array:
    """1 on the `filled` bins that lie nearest to a side, 0 elsewhere."""
    if not isinstance(bins, Grid):
        return filled * 1.0
    xp = namespace(filled)
    place = np.unravel_index(np.arange(bins.size), bins.shape)[side // 2]
    depth = place.max() - place if side % 2 else place
    return (filled & (depth == xp.where(filled, depth, bins.size).min())) * 1.0
