"""The numbers of a response, which the modules below `Response` compute and it takes over."""

from __future__ import annotations

import equinox as eqx
from jaxtyping import Float

from jaxunfold._core.arrays import Array
from jaxunfold._core.indexes import in_bin_order, text_labels
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Matrix
from jaxunfold.detector.binning import Binning, BinsLike, Numbered, as_binning
from jaxunfold.detector.outside import Outside
from jaxunfold.errors import InputError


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
