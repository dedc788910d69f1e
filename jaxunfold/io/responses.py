"""Responses and measured counts, straight from files."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, Unpack

import numpy as np

from jaxunfold._core import ArrayLike, InputError, Shaped
from jaxunfold.detector import Binning, Counts, Response, ResponseBuilder, above_one
from jaxunfold.io.files import FilePath, Layout, locate, reading
from jaxunfold.io.tables import CHUNK_ROWS, iter_table, read_counts, read_histogram, read_matrix

if TYPE_CHECKING:
    from uproot.behaviors.TH1 import Histogram

Column: TypeAlias = str | int

_ENTRIES = ("probabilities", "events", "units")


def read_response(
    source: FilePath,
    *,
    true_axis: str,
    entries: str | None = None,
    generated: FilePath | ArrayLike | Histogram | None = None,
    true_bins: Binning | ArrayLike | None = None,
    reco_bins: Binning | ArrayLike | None = None,
    measured: FilePath | ArrayLike | Histogram | None = None,
    **layout: Unpack[Layout],
) -> Response:
    """Read a `Response` from a matrix or a ROOT histogram.

    `entries` says what the cells hold.

    | `entries` | Each cell holds | Default for |
    |---|---|---|
    | `"probabilities"` | P(reco bin given true bin), with the efficiency included | A matrix |
    | `"events"` | A number of simulated events | A histogram |
    | `"units"` | An area or the like, which may pass 1 | |

    Probabilities that sum to more than 1 in a true bin are refused. So is a histogram without `entries` or `generated`
    in which no true bin sums to more than 1, since it could hold either probabilities or weighted events.

    Args:
        source: `file`, or `file:name` for an array, dataset or histogram in it.
        true_axis: where the true bins lie: "rows" or "columns" of a matrix, "x" or "y" of a histogram. It is never
            guessed.
        entries: "probabilities", "events" or "units".
        generated: the simulated events per true bin, with those that were lost: numbers, a histogram, or the
            `file:name` of either.
        true_bins: the edges or a binning, for a matrix. A histogram has its own.
        reco_bins: likewise.
        measured: for a histogram of events, all of the simulation's events per reco bin, given like `generated`.
            Those that the histogram lacks are fakes.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Examples:
        >>> np.savetxt("migrations.txt", [[90, 10], [30, 70]])
        >>> response = ju.io.read_response("migrations.txt", true_axis="rows", entries="events", generated=[200, 100])
        >>> print(response.matrix)
        [[0.45 0.3 ]
         [0.05 0.7 ]]
    """
    address = locate(source)
    is_root = address.format == "root"
    allowed = ("x", "y") if is_root else ("rows", "columns")
    if true_axis not in allowed:
        raise InputError(f"{address}: say true_axis='{allowed[0]}' or true_axis='{allowed[1]}', where truth lies")
    if entries not in (None, *_ENTRIES):
        raise InputError(f"entries must be one of {_ENTRIES}, but is {entries!r}")
    if measured is not None and not (is_root and entries in (None, "events")):
        raise InputError("measured needs a histogram of simulated events: for a matrix, give the fakes as a background")
    axis = allowed.index(true_axis)
    generated, measured = _spectrum(generated, layout), _spectrum(measured, layout)
    matrix = read_matrix(source, **layout)
    matrix = matrix if axis else matrix.T
    with reading(address, "a response"):
        if is_root:
            histogram = read_histogram(source)
            if true_bins is not None or reco_bins is not None:
                raise InputError("a histogram has its own bins, so give no others")
            if entries is None and generated is None and not above_one(matrix).any():
                raise InputError("no true bin sums above 1: say entries='probabilities' or entries='events'")
            if entries in (None, "events"):
                return Response.from_histogram(histogram, true_axis=axis, generated=generated, measured=measured)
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
    true_bins: Binning | ArrayLike,
    reco_bins: Binning | ArrayLike,
    weights: Column | None = None,
    reco_weights: Column | None = None,
    detected: Column | None = None,
    generated: FilePath | ArrayLike | Histogram | None = None,
    rows: int = CHUNK_ROWS,
    **layout: Unpack[Layout],
) -> Response:
    """Build a `Response` from a table of simulated events of any length.

    It does what `Response.from_events` does, but holds only one chunk of the table in memory at a time. Columns are
    given by name or position.

    Args:
        source: `file`, or `file:name` for a tree, group, dataset or array in it.
        true: the column of the true values. A list of columns makes several axes.
        reco: likewise, for the measured values.
        true_bins: edges, a list with the edges of each axis, or a binning.
        reco_bins: likewise.
        weights: the column of the events' weights.
        reco_weights: the column of their whole weights at the reco level, where those differ.
        detected: the column that is true, or 1, for the events that were detected.
        generated: as for `read_response`, where the table holds only selected events.
        rows: the most events in a chunk.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Examples:
        >>> np.savez("mc.npz", energy=[0.5, 0.6, 1.5, 1.7], charge=[0.4, 0.7, 0.9, 1.8], seen=[1, 0, 1, 1])
        >>> bins = {"true_bins": [0, 1, 2], "reco_bins": [0, 1, 2]}
        >>> print(ju.io.response_from_events("mc.npz", "energy", "charge", detected="seen", **bins).matrix)
        [[0.5 0.5]
         [0.  0.5]]
    """
    builder, generated = ResponseBuilder(true_bins, reco_bins), _spectrum(generated, layout)
    roles = {"true": true, "reco": reco, "weights": weights, "reco_weights": reco_weights, "detected": detected}
    for events in _chunks(source, rows, layout, **roles):
        with reading(source, "events"):
            if detected is not None:
                if not np.isin(events["detected"], (0, 1)).all():
                    raise InputError(f"column {detected!r} must hold only true and false, or 1 and 0")
                events["detected"] = events["detected"].astype(bool)
            builder.add(**events)
    return builder.response(generated)


def count_events(
    source: FilePath,
    reco: Column | Sequence[Column],
    response: Response,
    *,
    weights: Column | None = None,
    rows: int = CHUNK_ROWS,
    **layout: Unpack[Layout],
) -> Counts:
    """Sort a table of measured events of any length into the reco bins of a response.

    It does what `Response.count` does, but holds only one chunk of the table in memory at a time.

    Args:
        source: `file`, or `file:name` for a tree, group, dataset or array in it.
        reco: the column of the measured values, or a list with one for each axis.
        response: the response whose reco bins are filled.
        weights: the column of the events' weights.
        rows: the most events in a chunk.
        **layout: for text: `decimal`, `header` and `index`, as in `Layout`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2], reco_bins=[0, 1, 2])
        >>> np.savez("data.npz", charge=[0.4, 0.9, 1.8])
        >>> print(ju.io.count_events("data.npz", "charge", response).counts)
        [2. 1.]
    """
    total = Counts(np.zeros(response.shape[0]))
    for events in _chunks(source, rows, layout, reco=reco, weights=weights):
        with reading(source, "events"):
            total += response.count(events["reco"], events.get("weights"))
    return total


def _chunks(
    source: FilePath, rows: int, layout: Layout, **roles: Column | Sequence[Column] | None
) -> Iterator[dict[str, Shaped[np.ndarray, "event ..."]]]:
    """Per chunk, for each role that is not None: its column, or an array [event, column] where it names several."""
    groups = {role: [c] if isinstance(c, Column) else list(c) for role, c in roles.items() if c is not None}
    for table in iter_table(source, list(itertools.chain(*groups.values())), rows, **layout):
        columns = {role: [table[str(name)] for name in group] for role, group in groups.items()}
        yield {role: arrays[0] if len(arrays) == 1 else np.column_stack(arrays) for role, arrays in columns.items()}


def _spectrum(given: FilePath | ArrayLike | Histogram | None, layout: Layout) -> ArrayLike | Histogram | None:
    return read_counts(given, **layout) if isinstance(given, str | os.PathLike) else given
