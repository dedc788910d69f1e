"""A smooth guess at how the total of each bin is spread inside it."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import Array, Float, ratio
from jaxunfold.detector.binning.edges import finite_edges, is_logarithmic, parts_per_bin, scaled

# A bin's mean density is not that at its centre. So many corrections settle the difference to under 1%.
_CORRECTIONS = 6
# No simulation falls by more than e^20 within half a bin, and beyond it a part's share would be lost in rounding.
_LARGEST_EXPONENT = 20.0


def split_totals(
    edges: Float[Array, " edge"], totals: Float[np.ndarray, "*line bin"], ways: int
) -> Float[np.ndarray, "*line part"]:
    """The totals of the bins of `subdivide(edges, ways)`, which add up to the given ones.

    In each bin the logarithm of the density is a parabola (in ln x on logarithmic edges) that follows the
    neighbouring bins. That reproduces exponentials, power laws and Gaussians, and leaves steps and kinks sharp.
    """
    parts = parts_per_bin(edges, ways)
    starts = np.cumsum(parts) - parts
    bins = np.repeat(np.arange(len(parts)), parts)
    u = np.asarray(scaled(finite_edges(edges), is_logarithmic(edges)))
    widths = np.diff(u)
    offsets = ((np.arange(len(bins)) - starts[bins] + 0.5) / parts[bins] - 0.5) * widths[bins]
    known = (totals > 0) & np.isfinite(np.diff(edges))
    levels = np.log(np.where(known, totals / widths, np.nan))
    means = np.ones_like(levels)
    for _ in range(_CORRECTIONS):
        slopes, curvatures = _parabolas(u[:-1] + widths / 2, levels - np.log(means))
        exponents = (slopes[..., bins] + curvatures[..., bins] * offsets) * offsets
        # A part's mean density exceeds that at its centre too: by rise^2 / 24 in the logarithm, to first order.
        rises = (slopes[..., bins] + 2 * curvatures[..., bins] * offsets) * (widths / parts)[bins]
        exponents += np.minimum(rises**2 / 24, 1.0)
        shapes = np.exp(np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        means = np.add.reduceat(shapes, starts, axis=-1) / parts
    return shapes * (totals / (means * parts))[..., bins]


def _parabolas(x: np.ndarray, y: np.ndarray) -> tuple[Array, Array]:
    """b and c of y + b dx + c dx^2 at each point; y is NaN where it is unknown.

    c is the smallest of the neighbouring second differences, or 0 unless they agree in sign. b comes mostly from
    the smoother side, as in weighted essentially non-oscillatory schemes.
    """
    steps = np.stack([x - _shifted(x, -1), _shifted(x, 1) - x])
    secants = np.stack([(y - _shifted(y, -1)) / steps[0], (_shifted(y, 1) - y) / steps[1]])
    second = (secants[1] - secants[0]) / steps.sum(axis=0)
    beside = np.stack([_shifted(second, -1), _shifted(second, 1)])
    least = np.fmin(second, np.fmin.reduce(beside))
    most = np.fmax(second, np.fmax.reduce(beside))
    curvatures = np.where(np.isnan(beside).all(axis=0), np.nan, np.maximum(least, 0) + np.minimum(most, 0))
    # An outermost point takes its neighbour's.
    inner = np.where(np.isnan(second), np.nan, curvatures)
    curvatures = np.nan_to_num(np.where(np.isnan(second), np.fmin(_shifted(inner, -1), _shifted(inner, 1)), inner))
    sides = np.stack([secants[0] + curvatures * steps[0], secants[1] - curvatures * steps[1]])
    roughness = np.nan_to_num(np.where(np.isnan(beside), second, beside) * steps.sum(axis=0) ** 2)
    # The offset only keeps the weights finite on a straight line.
    weights = np.where(np.isnan(sides), 0.0, 1 / (roughness**2 + 1e-12))
    slopes = ratio((weights * np.nan_to_num(sides)).sum(axis=0), weights.sum(axis=0))
    return slopes, curvatures


def _shifted(y: np.ndarray, step: int) -> np.ndarray:
    """The neighbour of each point, on the left for -1 and on the right for 1; NaN past the ends."""
    shifted = np.roll(y, -step, axis=-1)
    shifted[..., -1 if step > 0 else 0] = np.nan
    return shifted
