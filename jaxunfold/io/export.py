"""Results as histograms, data frames, CSV and ROOT files."""

import csv
from typing import Any

import numpy as np

from jaxunfold._core.display import bin_labels
from jaxunfold.errors import InputError, warn
from jaxunfold.io.files import FilePath, io_extra, replacing
from jaxunfold.results.estimate import Estimate


def check_single(result: Estimate) -> None:
    """Other formats have no place for a status, so a failed fit must not leave unnoticed."""
    if np.ndim(result.values) != 1:
        raise InputError("this holds many results: export one of them, or keep them all with save")
    if result.covariance is None:
        raise InputError("this result is too large to hold a covariance: rebin or project it first")
    if not np.all(getattr(result, "converged", True)):
        warn("exporting a result that did not converge; its numbers are not to be trusted")


def axes(result: Estimate) -> dict[str, np.ndarray]:
    """The edges of each axis by label, or nothing where the bins are no grid."""
    edges = getattr(result.bins, "axes", ())
    labels = list(getattr(result.bins, "labels", None) or ())
    if len(set(filter(None, labels))) != len(edges):
        labels = ["true"] if len(edges) == 1 else [f"true{i}" for i in range(len(edges))]
    return dict(zip(labels, map(np.asarray, edges), strict=True))


def bin_ends(result: Estimate) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The lower and upper edge of every bin, on each axis."""
    grid = axes(result)
    cells = np.indices([len(edges) - 1 for edges in grid.values()]).reshape(-1, len(result.values))
    return {label: (e[i], e[i + 1]) for (label, e), i in zip(grid.items(), cells, strict=True)}


def matrices(result: Estimate) -> dict[str, np.ndarray]:
    """The covariance and, where the result has one, the smearing matrix [unfolded, true]."""
    found = {"covariance": result.covariance, "smearing": getattr(result, "smearing", None)}
    return {name: np.asarray(matrix) for name, matrix in found.items() if matrix is not None}


def _columns(result: Estimate) -> dict[str, Any]:
    check_single(result)
    columns: dict[str, Any] = {}
    for label, (low, high) in bin_ends(result).items():
        columns |= {f"{label} low": low, f"{label} high": high}
    columns = columns or {"bin": bin_labels(result.bins)}
    low, high = result.interval()
    numbers = {"value": result.values, "error": result.errors, "interval low": low, "interval high": high}
    return columns | {name: np.asarray(column) for name, column in numbers.items()}


def to_pandas(result: Estimate) -> Any:
    """A `DataFrame` with a row for each bin: its edges, value, error and 68% interval."""
    with io_extra():
        import pandas

    return pandas.DataFrame(_columns(result))


def to_csv(result: Estimate, path: FilePath) -> None:
    """Write the table of `to_pandas`, with every digit. It needs no extra."""
    columns = _columns(result)
    with replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        rows = [columns, *zip(*columns.values(), strict=True)]
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets the apostrophe that marks it as text."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def to_hist(result: Estimate) -> Any:
    """A `hist.Hist` of the values and variances; bins that are no grid lie on an axis of bin numbers."""
    check_single(result)
    return _histogram(_edges(result).items(), result.values, result.errors**2, result.quantity)


def to_root(result: Estimate, path: FilePath) -> None:
    """Write `values`, `interval_low`, `interval_high`, `covariance` and `smearing` (truth on y)."""
    with io_extra():
        import uproot

    check_single(result)
    grid = list(_edges(result).items())
    flat = grid if len(grid) == 1 else [("bin", _bin_numbers(result))]
    grid = grid if len(grid) <= 3 else flat  # ROOT's histograms end at three axes
    histograms = {"values": _histogram(grid, result.values, result.errors**2, result.quantity)}
    for name, end in zip(("interval_low", "interval_high"), result.interval(), strict=True):
        histograms[name] = _histogram(grid, end, 0.0, f"{name} (68%)")
    for name, matrix in matrices(result).items():
        histograms[name] = _histogram(flat * 2, matrix, 0.0, name)
    with replacing(path) as draft, open(draft, "w+b") as file, uproot.recreate(file) as root:
        root.update(histograms)


def _bin_numbers(result: Estimate) -> np.ndarray:
    return np.arange(len(result.values) + 1.0)


def _edges(result: Estimate) -> dict[str, np.ndarray]:
    return axes(result) or {"bin": _bin_numbers(result)}


def _histogram(grid: Any, values: Any, variances: Any, label: str) -> Any:
    with io_extra():
        import hist

    histogram_axes = [hist.axis.Variable(edges, label=name) for name, edges in grid]
    histogram = hist.Hist(*histogram_axes, storage=hist.storage.Weight(), label=label)
    view = histogram.view()
    view["value"] = np.reshape(values, view.shape)
    view["variance"] = np.broadcast_to(variances, np.shape(values)).reshape(view.shape)
    return histogram
