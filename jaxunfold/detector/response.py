"""The detector's response: how true bins feed reco bins."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from jaxunfold._core import (
    Array,
    ArrayLike,
    Displayed,
    Float,
    InputError,
    Sparse,
    as_floats,
    folded,
    is_traced,
    memoized,
    name_bins,
    ratio,
    replace,
)
from jaxunfold.detector.binning import BinsLike
from jaxunfold.detector.collector import EventCollector
from jaxunfold.detector.columns import Events
from jaxunfold.detector.combine import join_datasets, join_species
from jaxunfold.detector.counts import Counts
from jaxunfold.detector.functions import Function, Resolution, from_functions
from jaxunfold.detector.generated import GeneratedLike
from jaxunfold.detector.histograms import HistogramLike, is_histogram
from jaxunfold.detector.matrices import as_matrix
from jaxunfold.detector.measured import CountsLike, as_values
from jaxunfold.detector.migrations import AxisNames, from_histogram, from_migrations
from jaxunfold.detector.outside import OUTSIDE_UNCERTAINTY, Outside
from jaxunfold.detector.parts import ResponseParts, bins_of, check_probabilities
from jaxunfold.detector.rebin import rebin
from jaxunfold.detector.sample import EventSample
from jaxunfold.detector.soft import SoftCollector, Softness

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Response(Displayed, ResponseParts):
    """`matrix[i, j]` is the probability that an event of true bin j is measured in reco bin i.

    The `from_...` and `join_...` constructors fill in the arguments after `variance`.

    Args:
        matrix: [reco, true], dense or `scipy.sparse`. A column sums to its efficiency.
        true_bins: edges, a list with the edges of each axis, or a binning.
        reco_bins: likewise.
        simulated: the generated spectrum, per true bin.
        variance: of each entry of the matrix, from the simulation's finite size.
        generated_variance: the relative variance of `simulated`, where the matrix is from a subset of the same events.
        outside: the events that come from no true bin.
        fine: the same response on subdivided true bins.
        exposures: of joined data sets, the factor that the rows of each were multiplied with.
        probabilities: False lets a column sum to more than 1.
    """

    fine: Response | None = None

    def __init__(
        self,
        matrix: ArrayLike | Sparse,
        true_bins: BinsLike | None = None,
        reco_bins: BinsLike | None = None,
        simulated: CountsLike | None = None,
        *,
        variance: ArrayLike | Sparse | None = None,
        generated_variance: ArrayLike | None = None,
        outside: Outside | None = None,
        fine: Response | None = None,
        exposures: ArrayLike | None = None,
        probabilities: bool = True,
    ):
        if is_histogram(matrix):
            raise InputError("matrix is a histogram: use Response.from_histogram(histogram, true_axis=...)")
        self.matrix = as_matrix("matrix", matrix)
        self.true_bins, self.reco_bins = bins_of(matrix, self.matrix.shape, true_bins, reco_bins)
        if probabilities and not is_traced(self.matrix):
            check_probabilities(self.matrix, self.reco_bins)
        self.simulated = self._per_true_bin("simulated", simulated)
        self.generated_variance = self._per_true_bin("generated_variance", generated_variance)
        self.variance = None if variance is None else as_matrix("variance", variance)
        if self.variance is not None and self.variance.shape != self.shape:
            raise InputError(f"variance must have the matrix's shape {self.shape}, not {self.variance.shape}")
        self.outside = outside
        self.fine = fine
        self.exposures = None if exposures is None else as_floats("exposures", exposures, (None,), positive=True)
        self.probabilities = probabilities

    def _per_true_bin(self, name: str, values: CountsLike | None) -> Float[Array, " true"] | None:
        return None if values is None else as_values(name, values, self.true_bins, nonnegative=True)

    @staticmethod
    def from_parts(parts: ResponseParts) -> Response:
        """From what one of the library's modules computed, which knows whether it holds probabilities."""
        fine = None if parts.fine is None else Response.from_parts(parts.fine)
        response = Response(**{**vars(parts), "fine": fine, "probabilities": False})
        return replace(response, probabilities=parts.probabilities)

    @staticmethod
    def from_events(
        true: Events,
        reco: Events,
        true_bins: BinsLike,
        reco_bins: BinsLike,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        reco_weights: ArrayLike | None = None,
        generated: GeneratedLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """From simulated events: matrix[i, j] = (reco weights measured in i from j) / (weights generated in j).

        Args:
            true: a row for each event. One whose truth is NaN is a fake.
            reco: what was measured of the same events.
            true_bins: edges, a list with the edges of each axis, or a binning.
            reco_bins: likewise.
            weights: of the events, at the true level and, unless `reco_weights` are given, at the reco level too.
            detected: a mask. The other events, whose `reco` may be NaN, lower the efficiency, as do those that fall
                outside the reco bins.
            reco_weights: the whole weight of each detected event at the reco level.
            generated: where only selected events are at hand, the totals per true bin: an array, a histogram
                (which may have finer bins) or a `GeneratedPowerLaw`.
            outside_uncertainty: events from outside the true bins are a background that follows the outermost
                bins, to within this in its logarithm.
            fakes_uncertainty: the same for fakes, which follow the signal in each reco bin.
        """
        collector = EventCollector(true_bins, reco_bins)
        detected = True if detected is None else detected
        collector.fill(EventSample(true, reco, weights, detected, reco_weights=reco_weights))
        return Response.from_parts(collector.parts(generated, outside_uncertainty, fakes_uncertainty))

    @staticmethod
    def from_histogram(
        migrations: HistogramLike,
        true_axis: AxisNames = None,
        generated: GeneratedLike | None = None,
        *,
        measured: CountsLike | None = None,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
        fakes_uncertainty: ArrayLike = 0.0,
    ) -> Response:
        """From a UHI histogram of simulated events.

        The reco axis' flow bins are lost events, and the true axis' are events from outside.

        Args:
            true_axis: required: a number, a name, "x" or "y", or a tuple of them.
            generated: all events per true bin, the lost ones included.
            measured: all of the simulation's events per reco bin, as RooUnfold takes them. Those that `migrations`
                lacks are fakes.
            outside_uncertainty: as in `from_events`.
            fakes_uncertainty: likewise.
        """
        parts = from_histogram(migrations, true_axis, generated, measured, outside_uncertainty, fakes_uncertainty)
        return Response.from_parts(parts)

    @staticmethod
    def from_migrations(
        counts: ArrayLike,
        generated: GeneratedLike | None = None,
        true_bins: BinsLike | None = None,
        reco_bins: BinsLike | None = None,
        *,
        variance: ArrayLike | None = None,
    ) -> Response:
        """From `counts[reco, true]` of simulated events, out of `generated[true]` (by default, none lost).

        For weighted events, `variance` holds the sums of squared weights.
        """
        return Response.from_parts(from_migrations(counts, generated, true_bins, reco_bins, variance))

    @staticmethod
    def with_units(
        matrix: ArrayLike,
        true_bins: BinsLike | None = None,
        reco_bins: BinsLike | None = None,
        simulated: CountsLike | None = None,
        *,
        variance: ArrayLike | None = None,
    ) -> Response:
        """From a matrix of counts per unit of the spectrum, such as areas, as plain numbers that may pass 1."""
        return Response(matrix, true_bins, reco_bins, simulated, variance=variance, probabilities=False)

    @staticmethod
    def from_functions(
        efficiency: Function,
        resolution: Resolution,
        true_bins: BinsLike,
        reco_bins: BinsLike,
        *,
        spectrum: Function | None = None,
        points: int | None = None,
        spectrum_ends: bool | tuple[bool, bool] = False,
        outside_uncertainty: ArrayLike = OUTSIDE_UNCERTAINTY,
    ) -> Response:
        """From functions of the true value x: the mean over each true bin of efficiency(x) P(reco bin | x).

        They are called with plain numbers, in the unit of the true bins.

        Args:
            efficiency: a number, or a function that gives the chance of being detected.
            resolution: gives a Gaussian's sigma, or the distribution of the reco value: a CDF, or an object with
                `cdf` and `sf` such as SciPy's.
            spectrum: the density that weights the mean; flat by default.
            points: fixes the number of quadrature points in a bin; 1 is the midpoint rule.
            spectrum_ends: whether it ends at the first and the last true edge. Otherwise events feed in from beyond,
                unless the edge is zero or the functions end there.
            outside_uncertainty: as in `from_events`.
        """
        options = spectrum, points, spectrum_ends, outside_uncertainty
        return Response.from_parts(from_functions(efficiency, resolution, true_bins, reco_bins, *options))

    @staticmethod
    def from_soft_events(
        true: Events,
        reco: Events,
        true_bins: BinsLike,
        reco_bins: BinsLike,
        width: ArrayLike,
        weights: ArrayLike | None = None,
        detected: ArrayLike | None = None,
        *,
        true_width: ArrayLike | None = None,
    ) -> Response:
        """`from_events` with reco edges softened over `width`, so that gradients reach them and `reco`.

        Short for `Simulation(true, reco, weights, detected).soft(width, true_width).response(true_bins, reco_bins)`.
        """
        collector = SoftCollector(true_bins, reco_bins, Softness(width, true_width))
        collector.fill(EventSample(true, reco, weights, detected))
        return Response.from_parts(collector.parts())

    @staticmethod
    def join_datasets(responses: Mapping[str, Response], exposures: Mapping[str, ArrayLike] | None = None) -> Response:
        """Several measurements of one spectrum, each scaled by its exposure. Counts may then be a dict.

        A control region, which no signal reaches, is a response whose matrix is all zeros.

        Args:
            responses: by name, all with the same true bins.
            exposures: a factor for each, by the same names.
        """
        return Response.from_parts(join_datasets(responses, exposures))

    @staticmethod
    def join_species(responses: Mapping[str, Response]) -> Response:
        """Several true spectra that feed the same reco bins."""
        return Response.from_parts(join_species(responses))

    def rebin(self, true_bins: BinsLike, spectrum: CountsLike | None = None) -> Response:
        """On fewer of the true edges, weighting the merged bins by `spectrum` (by default `simulated`).

        Bins that are cut off become events from outside.
        """
        return Response.from_parts(rebin(self, true_bins, spectrum))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of reco and of true bins."""
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def efficiency(self) -> Float[Array, " true"]:
        """The probability, per true bin, of being measured in any reco bin."""
        return self.matrix.sum(axis=0)

    @property
    def folding(self) -> Response:
        """The response as models fold with it: its matrix also gives the fakes that follow each reco bin's signal."""
        has_fakes = self.outside is not None and self.simulated is not None and self.outside.is_fake.any()
        return self._with_fakes if has_fakes else self

    @memoized
    def _with_fakes(self) -> Response:
        outside = self.outside
        assert outside is not None and self.simulated is not None
        matrix, outside = outside.with_fakes(self.matrix, outside.fake_ratios(self.matrix, self.simulated))
        return replace(self, matrix=matrix, outside=outside, fine=self.fine and self.fine.folding)

    def signal(self, values: Float[Array, " true"]) -> Float[Array, " reco"]:
        """The counts that a spectrum gives without background, feed-in and fakes included."""
        folding = self.folding
        counts = folded(folding.matrix, values)
        return (
            counts if folding.outside is None else counts + folding.outside.anchors @ values @ folding.outside.columns
        )

    def signal_variance(self, values: Float[Array, " true"]) -> Float[Array, " reco"] | None:
        """That of `signal` from the simulation's finite size, if it is known."""
        variance = None if self.variance is None else self.variance @ values**2
        if (outside := self.outside) is None:
            return variance
        return (outside.anchors @ values) ** 2 @ outside.variance + (0.0 if variance is None else variance)

    def count(self, x: Events, weights: Events | None = None) -> Counts:
        """Measured events, sorted into the reco bins."""
        return self.reco_bins.count(x, weights)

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

    def plot(self, **options: Any) -> Axes:
        """Draws the matrix; see `jaxunfold.plot.response`."""
        from jaxunfold.plot import response

        return response(self, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an `.npz` file that `jaxunfold.load` reads."""
        from jaxunfold.io.storage import save

        save(self, path)
