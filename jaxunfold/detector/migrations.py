"""From counts of simulated events to a response."""

from typing import Any, NamedTuple

import numpy as np

from jaxunfold._core.arrays import Array, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.detector.binning import Binning, Grid, Numbered
from jaxunfold.detector.histograms import read_histogram
from jaxunfold.detector.matrices import as_matrix, entries, merge_columns, ratio, scale_columns
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import OUTSIDE_UNCERTAINTY, Outside, Response, above_one, bins_of
from jaxunfold.detector.sides import from_positions, outermost, side_names
from jaxunfold.errors import InputError, warn


class Tally(NamedTuple):
    """Sums of weights and of squared weights, the latter None where unknown.

    Both are arrays or `Sparse`. The last axis runs over the true bins, then over the sides outside them.
    """

    sums: Array
    squares: Array

    def merged(self, groups: np.ndarray, size: int) -> "Tally":
        """Adds column j into column `groups[j]` of `size`; a group of -1 drops it."""
        return Tally(*(None if part is None else merge_columns(part, groups, size) for part in self))

    def scaled(self, factors: Array) -> "Tally":
        squares = None if self.squares is None else scale_columns(self.squares, factors**2)
        return Tally(scale_columns(self.sums, factors), squares)

    def columns(self, start: int, stop: int) -> "Tally":
        if not isinstance(self.sums, Sparse):
            return Tally(*(None if part is None else part[..., start:stop] for part in self))
        groups = np.arange(self.sums.shape[1]) - start
        return self.merged(np.where((groups >= 0) & (groups < stop - start), groups, -1), stop - start)

    def transposed(self) -> "Tally":
        return Tally(*(None if part is None else part.T for part in self))

    def totals(self) -> "Tally":
        return Tally(*(None if part is None else part.sum(axis=0) for part in self))


def normalise(
    migrations: Tally,
    generated: Tally,
    true_bins: Binning,
    reco_bins: Binning,
    *,
    outside_uncertainty: Any = OUTSIDE_UNCERTAINTY,
    fine: Response | None = None,
    quiet: bool = False,
) -> Response:
    """The response that `migrations[reco, true or side]` out of `generated[true]` events make."""
    totals = generated.sums
    if not is_traced(totals) and (totals < 0).any():
        raise InputError(f"the weights sum to less than zero in true {name_bins(totals < 0)}: use wider bins")
    migrations = Tally(_without_negative_cells(migrations.sums, quiet), migrations.squares)
    inverse = ratio(1.0, totals)
    matrix, variance = migrations.columns(0, true_bins.size).scaled(inverse)
    subset = variance is not None and generated.squares is not None
    return Response(
        matrix,
        true_bins,
        reco_bins,
        totals,
        variance=variance,
        generated_variance=generated.squares * inverse**2 if subset else None,
        outside=_outside(migrations, matrix.sum(axis=0) > 0, totals, true_bins, outside_uncertainty),
        fine=fine,
        # Lost events of negative weight can lift an efficiency above 1.
        probabilities=is_traced(matrix) or not above_one(matrix).any(),
    )


def _without_negative_cells(sums: Array, quiet: bool) -> Array:
    """Negative expected counts have no likelihood: the rest of its column pays for a negative cell."""
    xp, sparse = namespace(sums), isinstance(sums, Sparse)
    values = sums.data if sparse else sums
    if xp is np:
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
    clipped = Sparse(clipped, sums.rows, sums.columns, sums.shape) if sparse else clipped
    return scale_columns(clipped, ratio(xp.maximum(sums.sum(axis=0), 0.0), clipped.sum(axis=0)))


def _outside(
    migrations: Tally, filled: Array, generated: Array, true_bins: Binning, uncertainty: Any
) -> Outside | None:
    uncertainty = as_floats("outside_uncertainty", uncertainty, (), nonnegative=True)
    if migrations.sums.shape[1] == true_bins.size:
        return None
    beyond = migrations.columns(true_bins.size, migrations.sums.shape[1])
    sums = dense(beyond.sums).T
    sides = np.arange(len(sums)) if is_traced(sums) else np.flatnonzero(sums.any(axis=1))
    if len(sides) == 0:
        return None
    xp = namespace(migrations, filled, generated)
    anchors = xp.stack([outermost(true_bins, filled, side) for side in sides.tolist()])
    scale = ratio(1.0, anchors @ generated)[:, None]
    squares = 0 * sums if beyond.squares is None else dense(beyond.squares).T
    names = tuple(side_names(true_bins)[side] for side in sides)
    return Outside(sums[sides] * scale, anchors, squares[sides] * scale**2, uncertainty, names)


def generated_totals(generated: Any, selected: Tally, true_bins: Binning) -> Tally:
    """The user's generated events per true bin, checked against the totals of those `selected` from them."""
    given = as_measured("generated", generated, true_bins, nonnegative=True)
    squares = given.variance
    if is_traced(given, selected):
        return Tally(given.counts, squares)
    if (short := selected.sums > given.counts * 1.005).any():
        k = np.argmax(short)
        raise InputError(
            f"generated must hold at least the selected events, but has {given.counts[k]:g} for "
            f"{selected.sums[k]:g} in true {name_bins(short)}: give both the same weights and true axis"
        )
    if selected.squares is None:
        return Tally(given.counts, None)
    if squares is None and np.array_equal(selected.sums, selected.squares):
        squares = given.counts
    return Tally(given.counts, None if squares is None else np.maximum(squares, selected.squares))


def from_migrations(counts: Any, generated: Any, true_bins: Any, reco_bins: Any, variance: Any) -> Response:
    sums = as_matrix("counts", counts, nonnegative=False)
    true_bins, reco_bins = bins_of(sums.shape, true_bins, reco_bins)
    values = sums.data if isinstance(sums, Sparse) else sums
    if variance is not None:
        squares = as_matrix("variance", variance)
        if squares.shape != sums.shape or (type(squares) is not type(sums) and not is_traced(sums, squares)):
            raise InputError(f"variance must be a matrix like counts, of shape {sums.shape}")
    elif is_traced(values) or np.all((values >= 0) & (values == np.round(values))):
        squares = sums
    else:
        squares = None
        warn(
            "counts are weighted but have no variances, so the errors leave out the simulation's finite "
            "size: pass the sums of squared weights as `variance`"
        )
    migrations = Tally(sums, squares)
    totals = migrations.totals()
    if generated is not None:
        totals = generated_totals(generated, totals, true_bins)
    return normalise(migrations, totals, true_bins, reco_bins)


def from_histogram(migrations: Any, true_axis: Any, generated: Any, outside_uncertainty: Any) -> Response:
    histogram = read_histogram("migrations", migrations)
    true_axes = _true_axes(migrations, true_axis)
    reco_axes = [axis for axis in range(histogram.values.ndim) if axis not in true_axes]
    true_shape, reco_shape = ([histogram.values.shape[k] - 2 for k in axes] for axes in (true_axes, reco_axes))

    def binning(axes: list[int], shape: list[int]) -> Binning:
        edges = [histogram.edges[k] for k in axes]
        return Numbered(int(np.prod(shape))) if any(e is None for e in edges) else Grid(*edges)

    def places(shape: list[int]) -> np.ndarray:
        return from_positions(tuple(shape), list(np.indices([n + 2 for n in shape]).reshape(len(shape), -1)))

    true_bins, reco_bins = binning(true_axes, true_shape), binning(reco_axes, reco_shape)
    rows, columns = places(reco_shape), places(true_shape)
    width = true_bins.size + len(side_names(true_bins))
    tally = Tally(
        *(
            None if part is None else part.transpose(reco_axes + true_axes).reshape(len(rows), len(columns))
            for part in (histogram.values, histogram.variances)
        )
    ).merged(np.minimum(columns, width - 1), width)
    totals = tally.totals().columns(0, true_bins.size)
    if generated is not None:
        totals = generated_totals(generated, totals, true_bins)
    seen = tally.transposed().merged(np.where(rows < reco_bins.size, rows, -1), reco_bins.size).transposed()
    return normalise(seen, totals, true_bins, reco_bins, outside_uncertainty=outside_uncertainty)


def _true_axes(histogram: Any, true_axis: Any) -> list[int]:
    count = len(histogram.axes)
    if count < 2:
        raise InputError("migrations must have a true and a reco axis, but has only one")
    known: dict[Any, int] = {k: k % count for k in range(-count, count)}
    known |= dict(zip("xyz", range(count), strict=False))
    known |= {axis.name: k for k, axis in enumerate(histogram.axes) if getattr(axis, "name", "")}
    wanted = list(true_axis) if isinstance(true_axis, list | tuple) else [true_axis]
    axes = [known.get(axis, -1) for axis in wanted]
    if -1 in axes or not 0 < len(set(axes)) == len(axes) < count:
        choices = [key for key in known if isinstance(key, str) or key >= 0]
        raise InputError(
            f"true_axis must say which axis of the histogram holds the truth, out of {choices}, "
            f"and leave one for reco, but is {true_axis!r}"
        )
    return axes
