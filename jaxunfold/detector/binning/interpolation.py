"""A smooth guess at how the total of each bin is spread inside it."""

from __future__ import annotations

import jax
import numpy as np

from jaxunfold._core import Array, Float, is_traced, ratio, xp
from jaxunfold.detector.binning.edges import finite_edges, is_logarithmic, parts_per_bin, scaled

# A bin's mean density is not that at its centre. So many corrections settle the difference to under 1%.
_CORRECTIONS = 6
# No simulation falls by more than e^20 within half a bin, and beyond it a part's share would be lost in rounding.
_LARGEST_EXPONENT = 20.0


def split_totals(
    edges: Float[Array, " edge"], totals: Float[Array, "*line bin"], ways: int
) -> Float[Array, "*line part"]:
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
    levels = xp.log(xp.where(known, totals / widths, np.nan))

    def means(shapes: Array) -> Array:
        return sum(shapes[..., starts + k % parts] * (k < parts) for k in range(ways)) / parts

    def corrected(shapes: Array) -> Array:
        slopes, curvatures = _parabolas(u[:-1] + widths / 2, levels - xp.log(means(shapes)))
        exponents = (slopes[..., bins] + curvatures[..., bins] * offsets) * offsets
        # A part's mean density exceeds that at its centre too: by rise^2 / 24 in the logarithm, to first order.
        rises = (slopes[..., bins] + 2 * curvatures[..., bins] * offsets) * (widths / parts)[bins]
        exponents += xp.minimum(rises**2 / 24, 1.0)
        return xp.exp(xp.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))

    shapes: Array = np.ones((*levels.shape[:-1], len(bins)))
    if is_traced(levels):
        shapes = jax.lax.fori_loop(0, _CORRECTIONS, lambda _, shapes: corrected(shapes), shapes)
    else:
        for _ in range(_CORRECTIONS):
            shapes = corrected(shapes)
    return shapes * (totals / (means(shapes) * parts))[..., bins]


def _parabolas(x: Array, y: Array) -> tuple[Array, Array]:
    """b and c of y + b dx + c dx^2 at each point; y is NaN where it is unknown.

    c is the smallest of the neighbouring second differences, or 0 unless they agree in sign. b comes mostly from
    the smoother side, as in weighted essentially non-oscillatory schemes.
    """
    # The steps past the ends are never used, but a NaN among them would spoil the gradient.
    steps = np.nan_to_num([x - _shifted(x, -1), _shifted(x, 1) - x], nan=1.0)
    secants = xp.stack([(y - _shifted(y, -1)) / steps[0], (_shifted(y, 1) - y) / steps[1]])
    second = (secants[1] - secants[0]) / steps.sum(axis=0)
    beside = xp.stack([_shifted(second, -1), _shifted(second, 1)])
    least = xp.fmin(second, xp.fmin(*beside))
    most = xp.fmax(second, xp.fmax(*beside))
    curvatures = xp.where(xp.isnan(beside).all(axis=0), np.nan, xp.maximum(least, 0) + xp.minimum(most, 0))
    # An outermost point takes its neighbour's.
    inner = xp.where(xp.isnan(second), np.nan, curvatures)
    curvatures = xp.nan_to_num(xp.where(xp.isnan(second), xp.fmin(_shifted(inner, -1), _shifted(inner, 1)), inner))
    sides = xp.stack([secants[0] + curvatures * steps[0], secants[1] - curvatures * steps[1]])
    roughness = xp.nan_to_num(xp.where(xp.isnan(beside), second, beside) * steps.sum(axis=0) ** 2)
    # The offset only keeps the weights finite on a straight line.
    weights = xp.where(xp.isnan(sides), 0.0, 1 / (roughness**2 + 1e-12))
    slopes = ratio((weights * xp.nan_to_num(sides)).sum(axis=0), weights.sum(axis=0))
    return slopes, curvatures


def _shifted(y: Array, step: int) -> Array:
    """The neighbour of each point, on the left for -1 and on the right for 1; NaN past the ends."""
    beyond = np.full((*y.shape[:-1], 1), np.nan)
    return xp.concatenate([y[..., 1:], beyond] if step > 0 else [beyond, y[..., :-1]], axis=-1)
