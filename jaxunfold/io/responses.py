"""Responses and measured counts, straight from files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxunfold._core.arrays import ArrayLike
from jaxunfold.detector.events import ResponseBuilder
from jaxunfold.detector.matrices import above_one
from jaxunfold.detector.measured import Measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.io.binned import read_histogram, read_matrix, read_vector
from jaxunfold.io.files import FilePath, locate, reading
from jaxunfold.io.tables import iter_table

Column = str | int

_TRUE_AXES = {"rows": 0, "columns": 1, "x": 0, "y": 1}
_ENTRIES = ("probabilities", "events", "units")


def read_counts(source: FilePath, **layout: Any) -> Any:
    """Counts for `unfold`: a ROOT histogram with its variances and flow bins, or else a vector."""
    return read_histogram(source) if locate(source).format == "root" else read_vector(source, **layout)


def read_response(
    source: FilePath,
    *,
    true_axis: str,
    entries: str | None = None,
    generated: Any = None,
    true_bins: ArrayLike | None = None,
    reco_bins: ArrayLike | None = None,
    **layout: Any,
) -> Response:
    """A response from a matrix or a ROOT histogram.

    Args:
        true_axis: where the true bins lie: "rows" or "columns" of a matrix, "x" or "y" of a histogram.
        entries: "probabilities" (the default for a matrix), "events" (simulated events per cell; the default
            for a histogram), or "units" (such as areas).
        generated: the simulated events per true bin, detected or not, as numbers or a histogram.
        true_bins, reco_bins: for a matrix; a histogram has its own.
        layout: for text: `decimal`, `header` and `index`.
    """
    address = locate(source)
    is_root = address.format == "root"
    allowed = ("x", "y") if is_root else ("rows", "columns")
    if true_axis not in allowed:
        raise InputError(f"{address}: say true_axis='{allowed[0]}' or true_axis='{allowed[1]}', where truth lies")
    if entries not in (None, *_ENTRIES):
        raise InputError(f"entries must be one of {_ENTRIES}, but is {entries!r}")
    axis = _TRUE_AXES[true_axis]
    matrix = read_matrix(source, **layout)
    matrix = matrix if axis else matrix.T
    histogram = read_histogram(source) if is_root else None
    with reading(address, "a response"):
        if histogram is not None:
            if true_bins is not None or reco_bins is not None:
                raise InputError("a histogram has its own bins, so give no others")
            if entries is None and generated is None and not above_one(matrix).any():
                raise InputError("no true bin sums above 1: say entries='probabilities' or entries='events'")
            if entries in (None, "events"):
                return Response.from_histogram(histogram, true_axis=axis, generated=generated)
            true_bins, reco_bins = (histogram.axes[k].edges() for k in (axis, 1 - axis))
        if entries == "events":
            return Response.from_migrations(matrix, generated, true_bins, reco_bins)
        if entries == "units":
            return Response.with_units(matrix, true_bins, reco_bins, generated)
        if np.isfinite(matrix).all() and above_one(matrix).any():
            advice = "for numbers of events say entries='events', and for areas or the like entries='units'"
            if not above_one(matrix.T).any():
                advice = f"it would not with true_axis='{allowed[1 - axis]}'"
            raise InputError(f"a true bin's probabilities sum to {matrix.sum(axis=0).max():g}; {advice}")
        return Response(matrix, true_bins, reco_bins, generated)


def response_from_events(
    source: FilePath,
    true: Column | Sequence[Column],
    reco: Column | Sequence[Column],
    *,
    true_bins: ArrayLike,
    reco_bins: ArrayLike,
    weights: Column | None = None,
    detected: Column | None = None,
    generated: Any = None,
    **options: Any,
) -> Response:
    """`Response.from_events` for the named columns of a table of any length; `options` go to `iter_table`."""
    builder = ResponseBuilder(true_bins, reco_bins)
    for x, y, w, mask in _chunks(source, [true, reco, weights, detected], options):
        with reading(source, "events"):
            if mask is not None and not np.isin(mask, (0, 1)).all():
                raise InputError(f"column {detected!r} must hold only true and false, or 1 and 0")
            builder.add(x, y, w, None if mask is None else mask.astype(bool))
    return builder.response(generated)


def count_events(
    source: FilePath,
    reco: Column | Sequence[Column],
    response: Response,
    *,
    weights: Column | None = None,
    **options: Any,
) -> Measured:
    """`response.count` for the named columns of a table of any length; `options` go to `iter_table`."""
    counts, variance, left_out = np.zeros(response.shape[0]), np.zeros(response.shape[0]), 0.0
    for events in _chunks(source, [reco, weights], options):
        with reading(source, "events"):
            chunk = response.count(*events)
        counts += chunk.counts
        variance += chunk.counts if chunk.variance is None else chunk.variance
        left_out += chunk.left_out
    return Measured(counts, None if np.array_equal(variance, counts) else variance, left_out)


def _chunks(source: FilePath, roles: list[Any], options: dict[str, Any]) -> Iterator[list[Any]]:
    """Per chunk and role: None, a column, or an array [event, column] where the role names several."""
    groups = [[] if role is None else [role] if isinstance(role, Column) else list(role) for role in roles]
    for table in iter_table(source, list(itertools.chain(*groups)), **options):
        columns = [[table[str(name)] for name in group] for group in groups]
        yield [np.column_stack(c) if len(c) > 1 else c[0] if c else None for c in columns]
