"""Recognising matrices that do not hold probabilities: transposed ones, event counts and densities."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import is_traced, name_bins
from jaxunfold._core.sparse import Matrix
from jaxunfold.detector.binning import Binning
from jaxunfold.detector.matrices import above_one, entries
from jaxunfold.errors import InputError, warn

# What rounding and a coarse integration leave of a density's norm.
_NORM_TOLERANCE = 0.02


def check_probabilities(matrix: Float[Matrix, "reco true"], reco_bins: Binning) -> None:
    """Refuses a matrix whose columns cannot be probabilities, and says what it seems to be."""
    _check_densities(matrix, reco_bins)
    excess = above_one(matrix)
    if not excess.any():
        return
    if not above_one(matrix.T).any():
        advice = "The rows do sum to 1 or less: matrix is [reco, true], so try its transpose"
    else:
        advice = (
            "For event counts use Response.from_migrations (or from_events, from_histogram); "
            "for entries with units, such as areas, use Response.with_units"
        )
        if entries(matrix).data.max() <= 1:
            advice = f"matrix is [reco, true]: check whether it needs a transpose. {advice}"
    raise InputError(
        f"matrix must hold probabilities, but its column sums to {matrix.sum(axis=0)[excess][0]:g} "
        f"in true {name_bins(excess)}. {advice}"
    )


def _check_densities(matrix: Float[Matrix, "reco true"], reco_bins: Binning) -> None:
    widths = None if is_traced(reco_bins) else reco_bins.widths
    sums = matrix.sum(axis=0)
    if widths is None or not sums.any():
        return
    norms = matrix.T @ np.where(np.isinf(widths), 0.0, widths)
    whole = abs(norms - 1) < _NORM_TOLERANCE
    # Columns near the ends of the reco range lose some of their norm.
    if not whole.any() or norms.max() > 1 + _NORM_TOLERANCE or np.median(norms[sums > 0]) < 0.9:
        return
    if (abs(sums[whole] - 1) < 5 * _NORM_TOLERANCE).all():
        return
    message = (
        "matrix seems to hold densities: its columns sum to 1 only when multiplied by the widths of the reco bins, "
        f"and would stand for an efficiency of {np.median(sums[whole]):.3g}. Multiply each row by its bin's width, "
        "or use Response.with_units if the entries are right"
    )
    # An even efficiency that happens to be one over the width looks just the same.
    if sums.max() <= 1 and np.ptp(sums[whole]) < 5 * _NORM_TOLERANCE * sums[whole].max():
        warn(message)
    else:
        raise InputError(message)
