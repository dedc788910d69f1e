"""Cuts and histograms with soft edges, through which gradients pass.

Each edge is a logistic step of scale `width`. As the width shrinks, the results become the hard ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Scalar, aligned, as_floats, is_traced, split_unit, xp
from jaxunfold.detector.binning import Binning, BinsLike, Boxes, Grid, as_binning
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.columns import Columns, Events, as_column
from jaxunfold.detector.matrices import MAX_DENSE_CELLS, without_far_tails
from jaxunfold.detector.sample import EventSample, is_fake
from jaxunfold.detector.tally import DenseSums

# Every event has a share in every bin, so events times bins is what takes memory: here 1.6 GB.
MAX_SOFT_SHARES = 200_000_000


def soft_cut(x: ArrayLike, threshold: ArrayLike, width: ArrayLike) -> Float[Array, "*event"]:
    r"""A smooth `x > threshold`, through which gradients pass.

    $$
    \frac{1}{1 + \exp\left((\mathrm{threshold} - x) / \mathrm{width}\right)}
    $$

    Give it as `detected` to soft events; see `Simulation.soft`. For the opposite cut take 1 minus this, and for several
    cuts their product.

    Args:
        x: the value of each event.
        threshold: where the cut lies, as one number or one for each event.
        width: the scale of the step, in the units of x. As it shrinks, the cut becomes the hard one.

    Returns:
        Each event's probability of passing.

    Examples:
        >>> print(ju.detector.soft.soft_cut([0.0, 0.9, 1.0, 2.0], threshold=1.0, width=0.1).round(2))
        [0.   0.27 0.5  1.  ]
    """
    unit = split_unit(x, "x")[1]
    if np.ndim(threshold):
        x, threshold = aligned(x=x, threshold=threshold)
    values = as_floats("x", x, unit=unit, per_bin=False)
    distance = values - as_floats("threshold", threshold, unit=unit, per_bin=False)
    return _logistic(distance / as_floats("width", width, positive=True, unit=unit, per_bin=False))


def soft_histogram(
    x: Events, bins: BinsLike, width: ArrayLike, weights: ArrayLike | None = None
) -> Float[Array, " bin"]:
    """Counts events in bins with soft edges, through which gradients pass.

    Along each axis, an event's share in a bin is the difference of the `soft_cut`s at the bin's two edges.

    Args:
        x: the events, in any form that a `Binning` takes.
        bins: edges, a list with the edges of each axis, a `Grid` or `Slices`.
        width: the scale of the step at each edge; on several axes, it may be one number for each.
        weights: the events' weights.

    Returns:
        A plain array with the sum of the weighted shares in each bin.

    Examples:
        >>> print(ju.detector.soft.soft_histogram([0.5, 1.0], [0, 1, 2], width=0.01).round(2))
        [1.5 0.5]
    """
    boxes = _with_edges("bins", bins)
    x, weights = aligned(x=x, weights=weights)
    shares = _shares(boxes, boxes.columns("x", x), width)
    return shares.sum(axis=0) if weights is None else as_column("weights", weights, len(shares)) @ shares


class Softness(NamedTuple):
    """The arguments of `Simulation.soft`."""

    width: ArrayLike
    true_width: ArrayLike | None = None
    fraction: Scalar = 1.0

    def measured(
        self, sample: EventSample, true_bins: Binning, reco_bins: Binning
    ) -> tuple[Columns, Array, Array, Array]:
        """The true columns and weights, and what each event adds to each reco bin's sum and square, as [reco, event].

        An event is taken to fall into one bin, with its shares as probabilities, as it will once binned hard. Sums and
        squares alike are scaled to those that the whole sample would have.
        """
        passing: Scalar = 1.0
        if sample.detected is not None and sample.detected is not True:
            passing = as_column("detected", sample.detected, np.size(sample.detected))  # type: ignore[arg-type]
            if not is_traced(passing) and np.any((passing < 0) | (passing > 1)):
                raise InputError("detected must be a mask, or probabilities between 0 and 1")
            sample = sample._replace(detected=passing > 0)
        true, reco, seen = sample.columns(true_bins, _with_edges("reco_bins", reco_bins))
        weights, reco_weights = sample.checked_weights(true, seen)
        weights = np.ones(len(seen)) if weights is None else weights
        own = xp.where(seen, weights if reco_weights is None else reco_weights, 0.0)
        finite = [xp.where(seen, each, 0.0) for each in reco]
        shares = _shares(reco_bins, finite, self.width) if reco else np.zeros((len(own), 0))  # type: ignore[arg-type]
        sums = without_far_tails(shares).T * (own * passing / self.fraction)
        return true, xp.where(is_fake(true), 0.0, weights), sums, sums * own


class SoftCollector(EventCollector):
    """Shares each event out among the cells. It splits no true bin, as no trace could."""

    _may_be_outside = False

    def __init__(self, true_bins: BinsLike, reco_bins: BinsLike, softness: Softness):
        super().__init__(true_bins, reco_bins, fine=False)
        self.softness = softness

    def fill(self, sample: EventSample) -> None:
        is_measured = sample.reco is not None
        sample = EventSample(*aligned(**sample._asdict()))
        true, weights, sums, squares = self.softness.measured(sample, self.true_bins, self.reco_bins)
        origins = self._true_shares(true)
        self._may_be_outside |= is_traced(origins) or bool(origins[:, self.true_bins.size :].any())
        self._weighted |= is_traced(weights) or not np.isin(weights, (0, 1)).all()
        # As for hard bins, an event is lost with what its reco weight leaves of its true one.
        whole = weights / self.softness.fraction**is_measured
        lost = whole - sums.sum(axis=0)
        cells = self._cells if is_measured else self._all_cells()
        if not isinstance(cells, DenseSums):
            raise InputError(f"a soft response is limited to {MAX_DENSE_CELLS:,} cells")
        cells.sums = cells.sums + xp.append(lost @ origins, sums @ origins)
        lost = weights * (2 * lost - whole) + squares.sum(axis=0)
        cells.squares = cells.squares + xp.append(lost @ origins, squares @ origins)

    def _true_shares(self, true: Columns) -> Float[Array, "event origin"]:
        """In the true bins, the sides and the fakes."""
        bins = self.true_bins
        _check_size(len(true[0]), bins.size)
        hard = self._origin_of(true)[:, None] == np.arange(self.shape[1])
        if self.softness.true_width is None:
            return 1.0 * hard
        if not isinstance(bins, Grid) or bins.ndim != 1:
            raise InputError("true_width needs true bins with edges along one axis")
        fake = hard[:, -1]
        edges = xp.hstack([-np.inf, bins.edges, np.inf])
        shares = _along(edges, xp.where(fake, 0.0, true[0]), *_scales(bins, self.softness.true_width))
        # An open bin has nothing beyond it.
        shares = shares * (edges[:-1] < edges[1:]) * ~fake[:, None]
        return xp.column_stack([shares[:, 1:-1], shares[:, 0], shares[:, -1], fake])


def _shares(bins: Boxes, columns: Columns, width: ArrayLike) -> Float[Array, "event bin"]:
    _check_size(len(columns[0]), bins.size)
    scales = _scales(bins, width)
    leading, last = bins.runs
    across = xp.ones((len(columns[0]), 1))
    for edges, x, scale in zip(leading, columns, scales, strict=False):
        along = _along(edges, x, scale)
        across = (across[:, :, None] * along[:, None, :]).reshape(len(x), across.shape[1] * along.shape[1])
    # The runs of a grid share their edges.
    distinct = {key: _along(edges, columns[-1], scales[-1]) for key, edges in {id(e): e for e in last}.items()}
    return xp.concatenate([across[:, k, None] * distinct[id(edges)] for k, edges in enumerate(last)], axis=1)


def _scales(bins: Boxes, width: ArrayLike) -> list[Array]:
    """The width along each axis, in its unit."""
    given = list(width) if np.iterable(width) else [width] * bins.ndim
    if len(given) != bins.ndim:
        raise InputError(f"width must be a number, or one for each axis, but has {len(given)}")
    return [
        as_floats("width", each, (), positive=True, unit=unit) for each, unit in zip(given, bins.units, strict=True)
    ]


def _along(edges: Float[Array, " edge"], x: Float[Array, " event"], scale: Array) -> Float[Array, "event bin"]:
    """The difference of two logistic steps, as a product that stays positive far from the bin."""
    is_open = xp.isinf(edges)
    edges = xp.where(is_open, 0.0, edges)
    z = (x[:, None] - edges) / scale
    rise = xp.where(is_open[:-1], 1.0, _logistic(z[:, :-1]))
    fall = xp.where(is_open[1:], 1.0, _logistic(-z[:, 1:]))
    return rise * fall * xp.where(is_open[:-1] | is_open[1:], 1.0, -xp.expm1(-abs(xp.diff(edges)) / scale))


def _logistic(z: Array) -> Array:
    import jax.nn
    import scipy.special

    return jax.nn.sigmoid(z) if is_traced(z) else scipy.special.expit(z)


def _with_edges(name: str, bins: BinsLike) -> Boxes:
    binning = as_binning(name, bins)
    if not isinstance(binning, Boxes):
        raise InputError(f"{name} must have edges to be soft, but is a {type(binning).__name__}")
    return binning


def _check_size(events: int, bins: int) -> None:
    if events * bins > MAX_SOFT_SHARES:
        raise InputError(
            f"soft binning is limited to {MAX_SOFT_SHARES:,} events times bins, not {events:,} x {bins:,}: "
            "use a batch of the events"
        )
