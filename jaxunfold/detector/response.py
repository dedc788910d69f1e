"""The detector's response: how true bins feed reco bins."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, is_traced, name_bins
from jaxunfold._core.display import Displayed
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.binning import Binning, Numbered, as_binning
from jaxunfold.detector.histograms import is_histogram
from jaxunfold.detector.matrices import as_matrix, entries, ratio
from jaxunfold.detector.measured import Measured, as_measured
from jaxunfold.errors import InputError

OUTSIDE_UNCERTAINTY = 0.5


class Outside(Pytree):
    """Events from outside the true range that land in the reco range, a row for each side.

    Side k adds `exp(uncertainty * xi_k) * columns[k] * (anchors[k] @ f)` to the expected counts,
    with xi_k standard normal: it follows the outermost true bins of that side.
    """

    columns: Array
    anchors: Array
    variance: Array
    uncertainty: Array
    names: tuple[str, ...] = eqx.field(static=True)


class Response(Displayed, Pytree):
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

    @staticmethod
    def from_events(
        true: ArrayLike,
        reco: ArrayLike,
        true_bins: Binning | ArrayLike,
        reco_bins: Binning | ArrayLike,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        generated: ArrayLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
    ) -> "Response":
        """From simulated events, with a row of `true` and of `reco` for each.

        Events that are not `detected` (a mask; their `reco` may be NaN) or lie outside the reco bins
        lower the efficiency. Where only selected events are at hand, `generated` gives the totals
        per true bin. Events from outside the true bins are modelled as a background that follows the
        outermost bins, to within `outside_uncertainty` in its logarithm.
        """
        builder = _module("events").ResponseBuilder(true_bins, reco_bins)
        builder.add(true, reco, weights, detected)
        return builder.response(generated, outside_uncertainty)

    @staticmethod
    def from_histogram(
        migrations: Any,
        true_axis: int | str | tuple[int | str, ...] | None = None,
        generated: Any = None,
        *,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
    ) -> "Response":
        """From a UHI histogram of simulated events; `true_axis` (a number, name, "x" or "y") is required.

        The reco axis' flow bins are lost events, and the true axis' are events from outside.
        `generated`, an array or histogram, counts all events per true bin, the lost ones included.
        """
        return _module("migrations").from_histogram(migrations, true_axis, generated, outside_uncertainty)

    @staticmethod
    def from_migrations(
        counts: ArrayLike,
        generated: ArrayLike | None = None,
        true_bins: Binning | ArrayLike | None = None,
        reco_bins: Binning | ArrayLike | None = None,
        *,
        variance: ArrayLike | None = None,
    ) -> "Response":
        """From `counts[reco, true]` of simulated events, out of `generated[true]` (by default, none lost).

        For weighted events, `variance` holds the sums of squared weights.
        """
        return _module("migrations").from_migrations(counts, generated, true_bins, reco_bins, variance)

    @staticmethod
    def with_units(
        matrix: ArrayLike,
        true_bins: Binning | ArrayLike | None = None,
        reco_bins: Binning | ArrayLike | None = None,
        simulated: ArrayLike | None = None,
        *,
        variance: ArrayLike | None = None,
    ) -> "Response":
        """From a matrix of counts per unit of the spectrum, such as cm2, whose entries may pass 1."""
        return Response(matrix, true_bins, reco_bins, simulated, variance=variance, probabilities=False)

    @staticmethod
    def from_functions(
        efficiency: Callable[[Array], Array] | float,
        resolution: Callable[[Array], Any] | float,
        true_bins: Binning | ArrayLike,
        reco_bins: Binning | ArrayLike,
        *,
        spectrum: Callable[[Array], Array] | None = None,
        points: int | None = None,
    ) -> "Response":
        """From functions of the true value, averaged over each true bin with the density `spectrum`.

        `resolution` gives a Gaussian's sigma, or the distribution of the reco value: a CDF, or an
        object with `cdf` and `sf` such as SciPy's. `points` fixes the number of quadrature points in
        a bin; 1 is the midpoint rule.
        """
        return _module("functions").from_functions(efficiency, resolution, true_bins, reco_bins, spectrum, points)

    @staticmethod
    def from_soft_events(
        true: ArrayLike,
        reco: ArrayLike,
        true_bins: Binning | ArrayLike,
        reco_bins: Binning | ArrayLike,
        width: ArrayLike,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        true_width: ArrayLike | None = None,
    ) -> "Response":
        """`from_events` with reco edges softened over `width`, so that gradients reach them and `reco`.

        `detected` may hold probabilities, as from `soft_cut`. `true_width` softens the true edges too.
        """
        return _module("soft").from_soft_events(true, reco, true_bins, reco_bins, width, weights, detected, true_width)

    @staticmethod
    def join_datasets(
        responses: Mapping[str, "Response"], exposures: Mapping[str, ArrayLike] | None = None
    ) -> "Response":
        """Several measurements of one spectrum, each scaled by its exposure. Counts may then be a dict."""
        return _module("combine").join_datasets(responses, exposures)

    @staticmethod
    def join_species(responses: Mapping[str, "Response"]) -> "Response":
        """Several true spectra that feed the same reco bins."""
        return _module("combine").join_species(responses)

    def rebin(self, true_bins: Binning | ArrayLike, spectrum: ArrayLike | None = None) -> "Response":
        """On fewer of the true edges, weighting the merged bins by `spectrum` (by default `simulated`)."""
        return _module("combine").rebin(self, true_bins, spectrum)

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

    def summary(self) -> dict[str, str]:
        """What is printed: label to text."""
        kind = ", sparse" if isinstance(self.matrix, Sparse) else ""
        rows = {"bins": f"{self.shape[0]} reco x {self.shape[1]} true{kind}"}
        if is_traced(self):
            return rows
        efficiency = self.efficiency
        rows["efficiency" if self.probabilities else "column sums"] = (
            f"{efficiency.min():.3g} to {efficiency.max():.3g}"
        )
        if (efficiency == 0).any():
            rows["unmeasured"] = f"true {name_bins(efficiency == 0)}"
        rows["simulation statistics"] = "unknown"
        if self.variance is not None:
            events = ratio(efficiency**2, self.variance.sum(axis=0))
            rows["simulation statistics"] = "exact"
            if events.any():
                rows["simulation statistics"] = f"{events[events > 0].min():,.0f} or more effective events a true bin"
        if self.outside is not None:
            rows["from outside the true range"] = ", ".join(self.outside.names)
        if self.fine is not None:
            rows["subdivided"] = f"{self.fine.shape[1]} true bins"
        return rows

    def plot(self, **options: Any) -> Any:
        """Draws the matrix; see `jaxunfold.plot.response`."""
        return importlib.import_module("jaxunfold.plot").response(self, **options)

    def save(self, path: Any) -> None:
        """Writes an `.npz` file that `jaxunfold.load` reads."""
        importlib.import_module("jaxunfold.io.storage").save(self, path)


def _module(name: str) -> Any:
    """The constructors' modules build on this one, and load on first use."""
    return importlib.import_module(f"jaxunfold.detector.{name}")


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
