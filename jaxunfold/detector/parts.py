"""The numbers of a response, which the modules below `Response` compute, and the checks of a user's matrix."""

from __future__ import annotations

import equinox as eqx
import numpy as np

from jaxunfold._core import (
    Array,
    Float,
    InputError,
    Matrix,
    Pytree,
    in_bin_order,
    is_traced,
    name_bins,
    text_labels,
    warn,
)
from jaxunfold.detector.binning import Binning, BinsLike, Numbered, as_binning
from jaxunfold.detector.matrices import above_one, entries
from jaxunfold.detector.outside import Outside

# What rounding and a coarse integration leave of a density's norm.
_NORM_TOLERANCE = 0.02


class ResponseParts(Pytree):
    """The fields of a `Response`, unchecked. They are described there."""

    matrix: Float[Matrix, "reco true"]
    true_bins: Binning
    reco_bins: Binning
    simulated: Float[Array, " true"] | None = None
    variance: Float[Matrix, "reco true"] | None = None
    generated_variance: Float[Array, " true"] | None = None
    outside: Outside | None = None
    fine: ResponseParts | None = None
    exposures: Float[Array, " dataset"] | None = None
    probabilities: bool = eqx.field(static=True, default=True)


def bins_of(
    given: object, shape: tuple[int, ...], true_bins: BinsLike | None, reco_bins: BinsLike | None
) -> tuple[Binning, Binning]:
    """The true and reco binnings of a [reco, true] matrix, checked against its shape. A `given` frame names them."""
    table = in_bin_order("matrix", given)
    if 0 in shape:
        raise InputError(f"matrix must have at least one reco and one true bin, but has shape {shape}")
    reco = Numbered(shape[0], text_labels(table, 0)) if reco_bins is None else as_binning("reco_bins", reco_bins)
    true = Numbered(shape[1], text_labels(table, 1)) if true_bins is None else as_binning("true_bins", true_bins)
    if (reco.size, true.size) == tuple(shape):
        return true, reco
    transposed = (true_bins is None or true.size == shape[0]) and (reco_bins is None or reco.size == shape[1])
    name, size = ("true_bins", true.size) if true.size != shape[1] else ("reco_bins", reco.size)
    raise InputError(
        f"{name} makes {size} bins, but the matrix has {shape[0]} rows (reco) and {shape[1]} columns (true)"
        + (": pass its transpose" if transposed else "; n bins take n + 1 edges")
    )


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
