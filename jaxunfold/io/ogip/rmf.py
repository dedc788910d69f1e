"""Responses: the redistribution (RMF) and effective area (ARF) of CAL/GEN/92-002."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxunfold.detector.binning import Grid
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.io.files import FilePath, check_size
from jaxunfold.io.ogip.extensions import (
    ROUNDING,
    as_edges,
    check_unit,
    column_names,
    existing,
    extension,
    keyword,
    opened,
    quantity,
)

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, HDUList
    from scipy.sparse import csc_array

MOST_DENSE_CELLS = 25_000_000  # 200 MB; a larger response stays sparse

# Calibrated probabilities sum to as much as 1.03, so only larger sums show an area.
_MOST_PROBABILITY = 1.1
# An ARF that only corrects a full response, for vignetting or the like, stays below this.
_MOST_FACTOR = 2.0
# Fitted matrices undershoot zero: XMM-Newton's EPIC-pn by 12% of a true bin's sum. Far more is damage.
_MOST_NEGATIVE = 0.5


class Redistribution(NamedTuple):
    """A sparse `matrix[channel, true]`, its true `edges`, and the `low` and `high` end of each channel."""

    matrix: csc_array
    edges: Float[np.ndarray, " edge"]
    low: Float[np.ndarray, " channel"]
    high: Float[np.ndarray, " channel"]

    def channels(self, used: Bool[np.ndarray, " channel"]) -> Redistribution:
        """Only these channels."""
        return Redistribution(self.matrix[used], self.edges, self.low[used], self.high[used])

    def response(self, unit: str, dense: bool, *, probabilities: bool = False) -> Response:
        """As a `Response`; channels that do not adjoin are numbered."""
        reco_edges = as_edges(self.low, self.high)
        return Response(
            self.matrix.toarray() if dense else self.matrix,
            Grid(self.edges, labels="energy", units=unit),
            None if reco_edges is None else Grid(reco_edges, labels="measured energy", units=unit),
            probabilities=probabilities,
        )


def read_rmf(rmf: FilePath, arf: FilePath | None = None, *, unit: str = "keV") -> Response:
    """The response of an instrument in all its channels: RMF[channel, true] x ARF[true] (CAL/GEN/92-002).

    Args:
        rmf: the redistribution matrix file.
        arf: the effective area, in cm2. Without it the entries are those of the RMF.
        unit: of the bins' edges.
    """
    check_unit(unit)
    found = read_redistribution(existing(rmf), None if arf is None else existing(arf), unit, needs_area=False)
    return found.response(unit, dense=np.prod(found.matrix.shape) <= MOST_DENSE_CELLS)


def read_redistribution(rmf: Path, arf: Path | None, unit: str, *, needs_area: bool) -> Redistribution:
    """The product of both files. With `needs_area`, an RMF without an ARF must hold the area itself."""
    with opened(rmf, "RMF") as file:
        table = extension(file, "MATRIX", "SPECRESP MATRIX", "RSP_MATRIX")
        bounds = extension(file, "EBOUNDS")
        low, high = np.sort([quantity(bounds, name, "keV", unit) for name in ("E_MIN", "E_MAX")], axis=0)
        rows, edges = _true_bins(table, unit)
        matrix = _without_negatives(_unpack(table, bounds)[:, rows])
        # The extension's name does not tell: many that are called SPECRESP MATRIX hold probabilities.
        largest = matrix.sum(axis=0).max()
        holds_area = largest > _MOST_PROBABILITY
        is_small_area = keyword(table, "HDUCLAS3") == "FULL" and largest < 1 / _MOST_PROBABILITY
        if arf is None and needs_area and not (holds_area or is_small_area):
            raise InputError("it holds no effective area, and the PHA names no ANCRFILE: give the ARF")
    if arf is None:
        return Redistribution(matrix, edges, low, high)
    with opened(arf, "ARF") as file:
        area, area_edges = _area(file, unit)
        if area_edges.shape != edges.shape or not np.allclose(area_edges, edges, rtol=ROUNDING, atol=0):
            raise InputError(f"its true energies differ from those of {rmf}")
        if largest > _MOST_FACTOR and area.max() > _MOST_FACTOR:
            raise InputError(f"{rmf} holds an effective area already; to leave the ARF out, say arf=False")
    return Redistribution(matrix.multiply(area).tocsc(), area_edges, low, high)


def _area(file: HDUList, unit: str) -> tuple[Float[np.ndarray, " true"], Float[np.ndarray, " edge"]]:
    table = extension(file, "SPECRESP")
    rows, edges = _true_bins(table, unit)
    area = quantity(table, "SPECRESP", "cm2", "cm2")[rows]
    if not (np.isfinite(area) & (area >= -ROUNDING * area.max())).all():
        raise InputError("its areas must be finite, and zero or more")
    return area.clip(0), edges


def _true_bins(table: BinTableHDU, unit: str) -> tuple[np.ndarray, Float[np.ndarray, " edge"]]:
    """The rows in order of energy, and their edges. A bin of zero width holds no photons, and is left out."""
    low, high = np.sort([quantity(table, name, "keV", unit) for name in ("ENERG_LO", "ENERG_HI")], axis=0)
    rows = np.argsort(low)
    rows = rows[high[rows] != low[rows]]
    edges = as_edges(low[rows], high[rows])
    if edges is None:
        raise InputError("its true energy bins must follow one another, without gaps or overlaps")
    return rows, edges


def _unpack(table: BinTableHDU, bounds: BinTableHDU) -> csc_array:
    """Each row holds N_GRP runs of channels, which start at F_CHAN and are N_CHAN long."""
    import scipy.sparse

    check_size(table.size // 4)
    packed = zip(*(table.data[name] for name in ("N_GRP", "F_CHAN", "N_CHAN", "MATRIX")), strict=True)
    numbers = []
    values = []
    for row, (groups, starts, lengths, entries) in enumerate(packed, start=1):
        starts, lengths = (np.atleast_1d(x)[:groups].astype(np.int64) for x in (starts, lengths))
        if np.size(entries) < lengths.sum():
            raise InputError(f"row {row} of its matrix is shorter than N_CHAN says")
        numbers.append(np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum()))
        values.append(np.atleast_1d(entries)[: lengths.sum()])
    channels = np.concatenate(numbers)
    size = len(bounds.data)
    pointers = np.cumsum([0, *map(len, numbers)])
    for first in _first_channels(table, bounds):
        if ((channels >= first) & (channels < first + size)).all():
            parts = np.concatenate(values).astype(np.float64), channels - first, pointers
            return scipy.sparse.csc_array(parts, shape=(size, len(numbers)))
    raise InputError(f"its channels {channels.min()} to {channels.max()} do not fit {size} that start at {first}")


def _first_channels(table: BinTableHDU, bounds: BinTableHDU) -> list[int]:
    """The number of the first channel is F_CHAN's TLMIN. Where that is missing, these are tried in turn."""
    stated = table.header.get(f"TLMIN{column_names(table).index('F_CHAN') + 1}")
    if stated is not None:
        return [int(stated)]
    return [int(bounds.data["CHANNEL"][0]), 0, 1] if "CHANNEL" in column_names(bounds) else [1, 0]


def _without_negatives(matrix: csc_array) -> csc_array:
    """Negative entries become zero, and each true bin keeps its sum."""
    if not np.isfinite(matrix.data).all():
        raise InputError("its matrix has entries that are not finite")
    positive = matrix.maximum(0)
    sums = matrix.sum(axis=0)
    positive_sums = positive.sum(axis=0)
    if (positive_sums - sums).max() > _MOST_NEGATIVE * positive_sums.max():
        raise InputError(f"its matrix has large negative entries, down to {matrix.data.min():g}")
    return positive.multiply(sums.clip(0) / np.where(positive_sums > 0, positive_sums, 1)).tocsc()
