"""From counts of simulated events to the parts of a response."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jaxunfold._core import (
    ArrayLike,
    Float,
    InputError,
    Int,
    Matrix,
    Sparse,
    dense,
    is_traced,
    name_bins,
    ratio,
    replace,
    warn,
    xp,
)
from jaxunfold.detector.binning import Binning, BinsLike, Grid, Numbered
from jaxunfold.detector.binning.grid import side_of
from jaxunfold.detector.counts import Counts, has_variances
from jaxunfold.detector.generated import GeneratedLike, as_generated
from jaxunfold.detector.histograms import HistogramLike, read_histogram
from jaxunfold.detector.matrices import above_one, as_matrix, entries, scale_columns
from jaxunfold.detector.measured import CountsLike, as_measured
from jaxunfold.detector.outside import FeedIn
from jaxunfold.detector.parts import ResponseParts, bins_of
from jaxunfold.detector.tally import Tally, Totals

AxisNames: TypeAlias = int | str | Sequence[int | str] | None

# Histograms of float32, as ROOT's often are, agree to no more than this once their bins are added up.
_FLOAT32_SUMS = 1e-5


def normalise(
    migrations: Tally,
    generated: Totals,
    true_bins: Binning,
    reco_bins: Binning,
    feed_in: FeedIn | None = None,
    *,
    quiet: bool = False,
) -> ResponseParts:
    """The response that `migrations` out of `generated` events make. `feed_in` names the columns past the true bins."""
    totals = generated.sums
    if not is_traced(totals) and (totals < 0).any():
        raise InputError(f"the weights sum to less than zero in true {name_bins(totals < 0)}: use wider bins")
    migrations = Tally(_without_negative_cells(migrations.sums, quiet), migrations.squares)
    inverse = ratio(1.0, totals)
    matrix, variance = migrations.columns(0, true_bins.size).scaled(inverse)
    outside = None
    if feed_in is not None:
        beyond = migrations.columns(true_bins.size, migrations.width)
        outside = feed_in.outside(beyond, true_bins, matrix.sum(axis=0) > 0, totals)
    return ResponseParts(
        matrix,
        true_bins,
        reco_bins,
        totals,
        variance,
        None if variance is None or generated.squares is None else generated.squares * inverse**2,
        outside,
        # Split tracks, reco weights and lost events of negative weight can lift an efficiency above 1.
        probabilities=is_traced(matrix) or not above_one(matrix).any(),
    )


def _without_negative_cells(sums: Float[Matrix, "reco column"], quiet: bool) -> Float[Matrix, "reco column"]:
    """Negative expected counts have no likelihood: the rest of its column pays for a negative cell."""
    values = sums.data if isinstance(sums, Sparse) else sums
    if not is_traced(sums):
        if not (values < 0).any():
            return sums
        if not quiet:
            cells = entries(sums)
            negative = np.flatnonzero(cells.data < 0)
            named = ", ".join(f"({cells.rows[k]}, {cells.columns[k]})" for k in negative[:6])
            named += f" and {len(negative) - 6} more" * (len(negative) > 6)
            warn(
                f"the weights sum to less than zero in the [reco, true] cell{'s' * (len(negative) > 1)} "
                f"{named}: set to zero, keeping each true bin's efficiency. "
                "Wider bins or more simulation avoid negative cells"
            )
    clipped = xp.where(values < 0, 0.0, values)
    clipped = replace(sums, data=clipped) if isinstance(sums, Sparse) else clipped
    return scale_columns(clipped, ratio(xp.maximum(sums.sum(axis=0), 0.0), clipped.sum(axis=0)))


def from_migrations(
    counts: ArrayLike,
    generated: GeneratedLike | None,
    true_bins: BinsLike | None,
    reco_bins: BinsLike | None,
    variance: ArrayLike | None,
) -> ResponseParts:
    if has_variances(counts):
        cells = Counts(counts, variance)
        counts, variance = cells.counts, cells.variance
    sums = as_matrix("counts", counts, nonnegative=False)
    true, reco = bins_of(counts, sums.shape, true_bins, reco_bins)
    values = sums.data if isinstance(sums, Sparse) else sums
    squares = None
    if variance is not None:
        squares = as_matrix("variance", variance)
        if squares.shape != sums.shape or isinstance(squares, Sparse) != isinstance(sums, Sparse):
            raise InputError(f"variance must be a matrix like counts, of shape {sums.shape}")
    elif is_traced(values) or np.all((values >= 0) & (values == np.round(values))):
        squares = sums
    else:
        warn(
            "counts are weighted but have no variances, so the errors leave out the simulation's finite "
            "size: pass the sums of squared weights as `variance`"
        )
    migrations = Tally(sums, squares)
    return normalise(migrations, _totals(generated, migrations.totals(), true), true, reco)


def from_histogram(
    migrations: HistogramLike,
    true_axis: AxisNames,
    generated: GeneratedLike | None,
    measured: CountsLike | None,
    outside_uncertainty: ArrayLike,
    fakes_uncertainty: ArrayLike,
) -> ResponseParts:
    histogram = read_histogram("migrations", migrations)
    true_axes = _true_axes(migrations, true_axis)
    reco_axes = [axis for axis in range(histogram.values.ndim) if axis not in true_axes]

    def along(axes: list[int]) -> tuple[Binning, Int[np.ndarray, " cell"]]:
        """The bins of some axes, and the bin or side of each of their cells, flow bins included."""
        shape = [histogram.values.shape[axis] - 2 for axis in axes]
        edges = [each for axis in axes if (each := histogram.edges[axis]) is not None]
        bins = Grid(*edges) if len(edges) == len(axes) else Numbered(int(np.prod(shape)))
        positions = np.indices([length + 2 for length in shape]).reshape(len(shape), -1)
        side = np.minimum(side_of(list(positions), shape), len(bins.sides) - 1)
        return bins, np.where(side < 0, np.ravel_multi_index(tuple(positions - 1), shape, "clip"), bins.size + side)

    true_bins, columns = along(true_axes)
    reco_bins, rows = along(reco_axes)
    cells = Tally(histogram.values, histogram.variances)
    cells = cells.mapped(lambda part: dense(part).transpose(reco_axes + true_axes).reshape(len(rows), len(columns)))
    cells = cells.merged(columns, true_bins.size + len(true_bins.sides))
    totals = _totals(generated, cells.totals().first(true_bins.size), true_bins)
    seen = cells.transposed().merged(np.where(rows < reco_bins.size, rows, -1), reco_bins.size).transposed()
    if measured is not None:
        seen = seen.beside(_fakes(as_measured("measured", measured, reco_bins), seen.transposed().totals()))
    feed_in = FeedIn.around(true_bins, outside_uncertainty, fakes_uncertainty)
    return normalise(seen, totals, true_bins, reco_bins, feed_in)


def _totals(generated: GeneratedLike | None, selected: Totals, bins: Binning) -> Totals:
    if generated is None:
        return selected
    weighted = selected.squares is None or is_traced(selected) or not np.array_equal(selected.sums, selected.squares)
    return as_generated(generated, selected, bins, weighted=weighted).totals


def _fakes(measured: Counts, matched: Totals) -> Tally:
    """The simulation's measured events that its matrix lacks, as one column."""
    fakes = measured.counts - matched.sums
    fakes = np.where(np.abs(fakes) > _FLOAT32_SUMS * np.abs(matched.sums), fakes, 0.0)
    squares = np.maximum(measured.variances() - (matched.sums if matched.squares is None else matched.squares), 0.0)
    # Fakes of negative weight can make a bin negative, but only within their error.
    if (short := fakes < -3 * np.sqrt(squares)).any():
        k = np.argmax(short)
        raise InputError(
            f"measured must hold at least the events of migrations, but has {measured.counts[k]:g} for "
            f"{matched.sums[k]:g} in reco {name_bins(short)}: it is the simulation's reco spectrum, not the data"
        )
    return Tally(fakes[:, None], np.where(fakes != 0, squares, 0.0)[:, None])


def _true_axes(histogram: HistogramLike, true_axis: AxisNames) -> list[int]:
    count = len(histogram.axes)
    if count < 2:
        raise InputError("migrations must have a true and a reco axis, but has only one")
    known: dict[object, int] = {k: k % count for k in range(-count, count)}
    known |= dict(zip("xyz", range(count), strict=False))
    known |= {name: k for k, axis in enumerate(histogram.axes) if (name := getattr(axis, "name", ""))}
    wanted = list(true_axis) if isinstance(true_axis, list | tuple) else [true_axis]
    axes = [known.get(axis, -1) for axis in wanted]
    if -1 in axes or not 0 < len(set(axes)) == len(axes) < count:
        choices = [key for key in known if not isinstance(key, int) or key >= 0]
        raise InputError(
            f"true_axis must say which axis of the histogram holds the truth, out of {choices}, "
            f"and leave one for reco, but is {true_axis!r}"
        )
    return axes
