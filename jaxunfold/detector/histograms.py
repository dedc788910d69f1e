"""Reading histograms that follow the UHI protocol: hist, boost-histogram, uproot and PyROOT."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np

from jaxunfold._core import Array, Float, InputError, as_floats, is_traced, replace, type_name, warn
from jaxunfold.detector.binning import Binning, Boxes, Grid
from jaxunfold.detector.binning.lookup import numbers_with_flow
from jaxunfold.detector.counts import Counts, gathered, pyroot_contents
from jaxunfold.detector.tally import Totals


class Traits(Protocol):
    @property
    def discrete(self) -> bool: ...


class Axis(Protocol):
    @property
    def traits(self) -> Traits: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[float, float]: ...


class HistogramLike(Protocol):
    """The part of UHI's `PlottableHistogram` that is read here."""

    @property
    def axes(self) -> Sequence[Axis]: ...

    def values(self) -> np.ndarray: ...

    def variances(self) -> np.ndarray | None: ...


class Histogram(NamedTuple):
    """Contents with an underflow and an overflow bin on every axis. Axes of categories have no edges."""

    values: Float[Array, "*bin"]
    variances: Float[Array, "*bin"] | None
    edges: list[np.ndarray | None]

    def own_bins(self, like: Binning) -> tuple[Grid, Totals] | None:
        """Its bins, with the flow bins as open ones, and their contents; None unless its axes are those of `like`."""
        axes = [edges for edges in self.edges if edges is not None]
        if not isinstance(like, Boxes) or not like.ndim == len(axes) == self.values.ndim or is_traced(like):
            return None
        kept = tuple(slice(int(np.isinf(edges[0])), len(edges) + int(np.isfinite(edges[-1]))) for edges in axes)
        grid = Grid(*(np.union1d(edges, [-np.inf, np.inf]) for edges in axes), units=like.units)
        return grid, Totals(self.values, self.variances).mapped(lambda part: part[kept].ravel())

    def counts(self, name: str, bins: Binning) -> Counts:
        """The contents in `bins`, each of which must be one or several of the histogram's."""
        if (own := self.own_bins(bins)) is not None and isinstance(bins, Boxes):
            grid, contents = own
            try:
                groups = bins.groups_of(grid)
            except InputError as error:
                raise InputError(f"{name} has other bin edges than the response: {error}") from None
        else:
            shape = tuple(length - 2 for length in self.values.shape)
            if shape != bins.shape and (isinstance(bins, Boxes) or np.prod(shape) != bins.size):
                raise InputError(f"{name} must have {bins.shape} bins, like the response, but has {shape}")
            groups = numbers_with_flow(shape)
            contents = Totals(self.values, self.variances).mapped(np.ravel)
        counts = gathered(groups + 1, *contents, bins.size)
        return replace(counts, variance=None) if np.array_equal(counts.variances(), counts.counts) else counts


def is_histogram(value: object) -> TypeGuard[HistogramLike]:
    return hasattr(value, "axes") and callable(getattr(value, "values", None))


def read_histogram(name: str, histogram: object, *, predicted: bool = False) -> Histogram:
    """A histogram of `predicted` values needs no variances."""
    if not is_histogram(histogram):
        raise InputError(
            f"{name} must be a histogram (hist, boost-histogram, uproot, ROOT), not a {type_name(histogram)}"
        )
    if getattr(histogram, "kind", "COUNT") == "MEAN":
        raise InputError(f"{name} is a profile: it holds means, not counts")
    contents = pyroot_contents(histogram)
    given, variances = (
        [_with_flow(histogram, read) for read in (histogram.values, histogram.variances)]
        if contents is None
        else contents
    )
    values = as_floats(name, given)
    keeps_variances = getattr(getattr(histogram, "storage_type", None), "__name__", "") == "Weight"
    # A histogram whose contents were set, not filled, has sums of squares that are all zero.
    if variances is not None and not variances.any():
        variances = np.asarray(values)
        keeps_variances = False
    # One that keeps no variances reports its values instead: true of whole counts only.
    is_count = (values == np.round(values)) & (values >= 0)
    edges = [_edges(axis) for axis in histogram.axes]
    if variances is None or (not keeps_variances and np.array_equal(variances, values) and not is_count.all()):
        if not predicted:
            warn(
                f"{name} is weighted but holds no variances, so the errors cannot allow for its weights: "
                "fill it with Weight storage (Sumw2 in ROOT)"
            )
        return Histogram(values, None, edges)
    return Histogram(values, as_floats(f"the variances of {name}", variances, nonnegative=True), edges)


def _edges(axis: Axis) -> np.ndarray | None:
    if axis.traits.discrete:
        return None
    bounds = np.array([axis[k] for k in range(len(axis))], dtype=np.float64)
    return np.append(bounds[:, 0], bounds[-1, 1])


def _with_flow(histogram: HistogramLike, read: Callable[..., np.ndarray | None]) -> np.ndarray | None:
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
