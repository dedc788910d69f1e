"""Reading histograms that follow the UHI protocol: hist, boost-histogram and uproot."""

from typing import Any, NamedTuple

import numpy as np

from jaxunfold._core.arrays import as_floats, is_traced, name_bins
from jaxunfold.detector.binning import Binning, Grid
from jaxunfold.errors import InputError, warn


class Histogram(NamedTuple):
    """Contents with an underflow and an overflow bin on every axis. Axes of categories have no edges."""

    values: np.ndarray
    variances: np.ndarray | None
    edges: list[np.ndarray | None]

    @property
    def inner(self) -> tuple[slice, ...]:
        return (slice(1, -1),) * self.values.ndim


def is_histogram(value: Any) -> bool:
    return hasattr(value, "axes") and callable(getattr(value, "values", None))


def read_histogram(name: str, histogram: Any) -> Histogram:
    if not is_histogram(histogram):
        raise InputError(f"{name} must be a histogram (hist, boost-histogram, uproot), not {type(histogram)}")
    if getattr(histogram, "kind", "COUNT") == "MEAN":
        raise InputError(f"{name} is a profile: it holds means, not counts")
    values = as_floats(name, _with_flow(histogram, histogram.values))
    variances = _with_flow(histogram, histogram.variances)
    # A histogram that keeps no variances reports its values instead: true of whole counts only.
    keeps_variances = getattr(getattr(histogram, "storage_type", None), "__name__", "") == "Weight"
    if variances is None or (
        not keeps_variances and np.array_equal(variances, values) and np.any(values != np.round(values))
    ):
        variances = None
        warn(
            f"{name} is weighted but holds no variances, so the errors cannot allow for its weights: "
            "fill it with Weight storage (Sumw2 in ROOT)"
        )
    else:
        variances = as_floats(f"the variances of {name}", variances, nonnegative=True)
    return Histogram(values, variances, [_edges(axis) for axis in histogram.axes])


def _edges(axis: Any) -> np.ndarray | None:
    if axis.traits.discrete:
        return None
    bounds = np.array([axis[k] for k in range(len(axis))], dtype=np.float64)
    return np.append(bounds[:, 0], bounds[-1, 1])


def _with_flow(histogram: Any, read: Any) -> np.ndarray | None:
    try:
        contents = read(flow=True)
    except TypeError:  # The protocol leaves flow bins optional.
        contents = read()
    if contents is None:
        return None
    padding = []
    for axis, length in zip(histogram.axes, np.shape(contents), strict=True):
        flow_bins = length - len(axis)
        underflow = flow_bins == 2 or (flow_bins == 1 and getattr(axis.traits, "underflow", False))
        padding.append((1 - underflow, 1 - (flow_bins - underflow)))
    return np.pad(contents, padding)


def check_axes(name: str, histogram: Histogram, binning: Binning) -> None:
    """Refuses a histogram whose bins are not those of `binning`."""
    shape = histogram.values[histogram.inner].shape
    wanted = binning.shape if isinstance(binning, Grid) else (binning.size,)
    if shape != wanted and (isinstance(binning, Grid) or np.prod(shape) != binning.size):
        raise InputError(f"{name} must have {wanted} bins, like the response, but has {shape}")
    if not isinstance(binning, Grid) or is_traced(binning):
        return
    for edges, expected in zip(histogram.edges, binning.axes, strict=True):
        if edges is None:
            continue
        # Edges that went through float32 or text are still the same edges.
        off = np.abs(edges - expected) > 1e-3 * np.abs(np.gradient(expected))
        if off.any():
            k = np.argmax(off)
            raise InputError(
                f"{name} has other bin edges than the response: {edges[k]:g} for {expected[k]:g} "
                f"at the start of {name_bins(off)}"
            )
