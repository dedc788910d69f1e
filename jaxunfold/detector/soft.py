"""Cuts and histograms with soft edges, through which gradients pass.

Each edge is a logistic step of scale `width`. As the width shrinks, the results become the hard ones.
"""

from __future__ import annotations

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, aligned, as_floats, is_traced, split_unit, xp
from jaxunfold.detector.binning import Binning, BinsLike, Boxes, Grid, as_binning
from jaxunfold.detector.columns import Columns, Events, as_column
from jaxunfold.detector.migrations import normalise
from jaxunfold.detector.outside import OUTSIDE_UNCERTAINTY, FeedIn
from jaxunfold.detector.parts import ResponseParts
from jaxunfold.detector.sample import EventSample, is_fake
from jaxunfold.detector.tally import Tally, Totals

# Every event has a share in every bin, so events times bins is what takes memory: here 1.6 GB.
MAX_SOFT_SHARES = 200_000_000


def soft_cut(x: ArrayLike, threshold: ArrayLike, width: ArrayLike) -> Float[Array, "*event"]:
    """A smooth `x > threshold`: 1 / (1 + exp((threshold - x) / width)). For the opposite cut, take 1 minus this.

    Args:
        width: the scale of the step, in the units of x.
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
    """Counts per bin, to which each event adds the difference of two `soft_cut`s along each axis.

    On several axes, `width` may hold one number for each.
    """
    boxes = _with_edges("bins", bins)
    x, weights = aligned(x=x, weights=weights)
    shares = _shares(boxes, boxes.columns("x", x), width)
    return shares.sum(axis=0) if weights is None else as_column("weights", weights, len(shares)) @ shares


def from_soft_events(
    true: Events,
    reco: Events,
    true_bins: BinsLike,
    reco_bins: BinsLike,
    width: ArrayLike,
    weights: ArrayLike | None,
    detected: ArrayLike | None,
    true_width: ArrayLike | None,
) -> ResponseParts:
    true_binning = as_binning("true_bins", true_bins)
    reco_binning = _with_edges("reco_bins", reco_bins)
    true, reco, weights, detected = aligned(true=true, reco=reco, weights=weights, detected=detected)
    passing = 1.0 if detected is None else as_column("detected", detected, np.size(detected))
    if not is_traced(passing) and np.any((passing < 0) | (passing > 1)):
        raise InputError("detected must be a mask, or probabilities between 0 and 1")
    sample = EventSample(true, reco, weights, detected is None or passing > 0)
    x, y, seen = sample.columns(true_binning, reco_binning)
    w = np.ones(len(seen)) if (given := sample.checked_weights(x, seen)[0]) is None else given
    passing = passing * seen
    measured = _shares(reco_binning, [xp.where(xp.isfinite(each), each, 0.0) for each in y], width) * passing[:, None]
    generated = _true_shares(true_binning, x, true_width) * w[:, None]
    # An event is taken to fall into one cell, with its shares as probabilities, as it will once binned hard.
    migrations = Tally(measured.T @ generated, measured.T @ (generated * w[:, None]))
    totals = Totals(generated.sum(axis=0), w @ generated).first(true_binning.size)
    return normalise(migrations, totals, true_binning, reco_binning, FeedIn.around(true_binning, OUTSIDE_UNCERTAINTY))


def _true_shares(bins: Binning, true: Columns, width: ArrayLike | None) -> Float[Array, "event origin"]:
    """In the true bins, the sides and the fakes. The last are left off where no event is known to lie there."""
    _check_size(len(true[0]), bins.size)
    fake = is_fake(true)
    has_fakes = is_traced(fake) or bool(fake.any())
    true = [xp.where(fake, 0.0, x) for x in true]
    if width is None:
        index = bins.locate_or_side(true)
        outside = has_fakes or is_traced(index) or np.any(index >= bins.size)
        shares = index[:, None] == np.arange(bins.size + len(bins.sides) * outside)
    elif isinstance(bins, Grid) and bins.ndim == 1:
        (scale,) = _scales(bins, width)
        first = bins.edges[:1]
        last = bins.edges[-1:]
        below = _along(xp.append(-np.inf, first), true[0], scale) * xp.isfinite(first)
        above = _along(xp.append(last, np.inf), true[0], scale) * xp.isfinite(last)
        shares = xp.column_stack([_along(bins.edges, true[0], scale), below, above])
    else:
        raise InputError("true_width needs true bins with edges along one axis")
    return xp.column_stack([shares * ~fake[:, None], fake]) if has_fakes else shares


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
