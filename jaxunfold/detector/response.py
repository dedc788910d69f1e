"""The detector's response: how true bins feed reco bins."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxunfold.arrays import Array, ArrayLike, is_traced, name_bins
from jaxunfold.detector.binning import Binning, Numbered, as_binning
from jaxunfold.detector.histograms import is_histogram
from jaxunfold.detector.matrices import as_matrix, entries
from jaxunfold.detector.measured import Measured, as_measured
from jaxunfold.errors import InputError
from jaxunfold.sparse import Sparse

OUTSIDE_UNCERTAINTY = 0.5


class Outside(eqx.Module):
    """Events from outside the true range that land in the reco range, a row for each side.

    Side k adds `exp(uncertainty * xi_k) * columns[k] * (anchors[k] @ f)` to the expected counts,
    with xi_k standard normal: it follows the outermost true bins of that side.
    """

    columns: Array
    anchors: Array
    variance: Array
    uncertainty: Array
    names: tuple[str, ...] = eqx.field(static=True)


class Response(eqx.Module):
    """`matrix[i, j]` is the probability that an event of true bin j is measured in reco bin i.

    Args:
        matrix: [reco, true], dense or `scipy.sparse`. A column sums to its efficiency.
        true_bins, reco_bins: edges, a list with the edges of each axis, or a binning.
        simulated: the generated spectrum, per true bin.
        variance: of each entry of the matrix, from the simulation's finite size.

    The other arguments are filled in by the `from_...` constructors. `generated_variance` is the
    relative variance of `simulated`, where the matrix was made from a subset of the same events.
    `fine` is the same response on subdivided true bins. With `probabilities=False` a column may sum
    to more than 1.
    """

    matrix: Array | Sparse
    true_bins: Binning
    reco_bins: Binning
    simulated: Array | None
    variance: Array | Sparse | None
    generated_variance: Array | None
    outside: Outside | None
    fine: "Response | None"
    probabilities: bool = eqx.field(static=True)

    def __init__(
        self,
        matrix: ArrayLike,
        true_bins: Binning | ArrayLike | None = None,
        reco_bins: Binning | ArrayLike | None = None,
        simulated: ArrayLike | None = None,
        *,
        variance: ArrayLike | None = None,
        generated_variance: ArrayLike | None = None,
        outside: Outside | None = None,
        fine: "Response | None" = None,
        probabilities: bool = True,
    ):
        if is_histogram(matrix):
            raise InputError("matrix is a histogram: use Response.from_histogram(histogram, true_axis=...)")
        self.matrix = as_matrix("matrix", matrix)
        self.true_bins, self.reco_bins = bins_of(self.matrix.shape, true_bins, reco_bins)
        if probabilities and not is_traced(self.matrix):
            _check_probabilities(self.matrix)
        self.simulated = self._per_true_bin("simulated", simulated)
        self.generated_variance = self._per_true_bin("generated_variance", generated_variance)
        self.variance = None if variance is None else as_matrix("variance", variance)
        if self.variance is not None and self.variance.shape != self.shape:
            raise InputError(f"variance must have the matrix's shape {self.shape}, not {self.variance.shape}")
        self.outside, self.fine, self.probabilities = outside, fine, probabilities

    def _per_true_bin(self, name: str, values: Any) -> Array | None:
        return None if values is None else as_measured(name, values, self.true_bins, nonnegative=True).counts

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of reco and of true bins."""
        return self.matrix.shape

    @property
    def efficiency(self) -> Array:
        """The probability, per true bin, of being measured in any reco bin."""
        return self.matrix.sum(axis=0)

    def count(self, x: ArrayLike, weights: ArrayLike | None = None) -> Measured:
        """Measured events, sorted into the reco bins."""
        return as_measured("counts", self.reco_bins.count(x, weights), self.reco_bins)


def bins_of(shape: tuple[int, ...], true_bins: Any, reco_bins: Any) -> tuple[Binning, Binning]:
    """The true and reco binnings of a [reco, true] matrix, checked against its shape."""
    if 0 in shape:
        raise InputError(f"matrix must have at least one reco and one true bin, but has shape {shape}")
    reco = Numbered(shape[0]) if reco_bins is None else as_binning("reco_bins", reco_bins)
    true = Numbered(shape[1]) if true_bins is None else as_binning("true_bins", true_bins)
    if (reco.size, true.size) == tuple(shape):
        return true, reco
    transposed = (true_bins is None or true.size == shape[0]) and (reco_bins is None or reco.size == shape[1])
    name, size = ("true_bins", true.size) if true.size != shape[1] else ("reco_bins", reco.size)
    raise InputError(
        f"{name} makes {size} bins, but the matrix has {shape[0]} rows (reco) and {shape[1]} columns (true)"
        + (": pass its transpose" if transposed else "; n bins take n + 1 edges")
    )


def above_one(matrix: Array | Sparse) -> np.ndarray:
    """The columns that sum to more than 1, by more than rounding each entry to three digits can explain."""
    sums = matrix.sum(axis=0)
    if sums.max() <= 1.005:
        return np.zeros(len(sums), bool)
    filled = np.bincount(entries(matrix).columns, minlength=len(sums))
    return sums > 1 + np.clip(5e-4 * filled, 0.005, 0.02)


def _check_probabilities(matrix: Array | Sparse) -> None:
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
