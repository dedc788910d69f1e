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
    r"""How the detector turns true bins into reco bins: a matrix of probabilities, with its bins.

    `matrix[i, j]` is the probability that an event of true bin j is measured in reco bin i. A column sums to the
    efficiency of its true bin, so unfolded values are corrected for efficiency. With the matrix A, the spectrum f
    gives the counts

    $$
    \mu_i = \sum_j A_{ij} f_j.
    $$

    Call the class itself for a matrix that you already have. These mistakes are refused:

    - A column that sums to more than 1, by more than rounding explains (0.5 to 2%, by its number of entries). The
      message says whether the matrix looks transposed or holds counts.
    - Densities, whose columns sum to 1 only when multiplied by the widths of the reco bins. Where an even efficiency
      of one over the width would look the same, there is only a warning.

    Each argument becomes an attribute of the same name. Those after `variance` are filled in by the `from_...` and
    `join_...` constructors; see "What a response holds" in the manual for their rules. The matrix may be traced by JAX.

    Args:
        matrix: the probabilities as [reco, true], dense or `scipy.sparse`.
        true_bins: edges, a list with the edges of each axis, or a `Binning`. By default the bins have only numbers.
        reco_bins: the same for the reco bins.
        simulated: the spectrum that was generated, per true bin.
        variance: the variance of each entry of the matrix, from the simulation's finite size. It enters the errors
            of every fit.
        generated_variance: the relative variance of `simulated`, where the matrix is from a subset of the same events.
        outside: the measured events that come from no true bin, as an `Outside`; None if there are none.
        fine: the same response on subdivided true bins, on which `unfold` works. Weighted by `fine.simulated`, it
            merges back to this one. `from_events` and `from_functions` make it, and `rebin` and the joins keep it.
            A matrix or a histogram holds nothing finer than its bins, so there it is None.
        exposures: for joined data sets, the factor that the rows of each were multiplied by.
        probabilities: False lets a column sum to more than 1.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(response.matrix @ np.array([100, 200]))
        [150. 150.]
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
        r"""Makes a response from simulated events.

        $$
        A_{ij} = \frac{\sum_{j \to i} w'}{\sum_j w}
        $$

        The upper sum is over the reco weights w' of the detected events that come from true bin j and land in reco
        bin i. The lower one is over the true weights w of all events of that true bin. The sums of squared weights go
        to `response.variance`. Weights may be traced by JAX. If the events' values or `detected` are traced too, the
        response has no fine bins or shells.

        | Case | What happens |
        |---|---|
        | An event is not `detected`, or falls outside the reco bins | It lowers the efficiency. |
        | An event from outside the true bins lands in the reco bins | It goes to `response.outside`. |
        | An event's truth is NaN | It is a fake, and goes to `response.outside` too. |
        | Any other value is not finite | It is refused, unless it is the reco value of an undetected event. |
        | A column holds a placeholder such as -999 | A warning names it, and it counts as missing. |
        | A true bin has no events | Its column is zero, and results flag it as unmeasured. |
        | A cell's weights sum below zero | With a warning it is set to zero, and its column keeps its efficiency. |
        | A true bin's weights sum below zero | It is refused. |
        | An efficiency passes 1, by chance or through split tracks | It is accepted. |
        | With `generated`, it passes 1.2 by three standard deviations | It is refused as a mistake. |

        If you have only the selected events, give the totals of all as `generated`. Without them, you unfold the
        spectrum of the selected events. The form of `generated` decides how the totals of the fine bins are found:

        - From an array, `Counts` or a histogram in the true bins, they are interpolated. The logarithm of the density
          is a parabola in each bin that keeps the bin's total. That follows power laws, exponentials and Gaussians, but
          is a rough guess in an outermost bin over which the spectrum falls by decades. Inside an open bin, the
          efficiency is taken to be even.
        - From a histogram with finer bins, among whose edges are the true ones, they are read off.
        - From a `GeneratedPowerLaw`, they are exact.

        No fine bin gets fewer generated events than were selected in it, unless its whole true bin has.

        Args:
            true: the true values, as an array with a row per event, a tuple of columns, a dict or a DataFrame.
            reco: what was measured of the same events, in any of those forms.
            true_bins: edges, a list with the edges of each axis, or a `Binning`.
            reco_bins: the same for the reco bins.
            weights: the events' weights at the true level and, without `reco_weights`, at the reco level too.
            detected: a mask of the events that pass the selection; by default all.
            reco_weights: the whole weight of each detected event at the reco level. For the errors, what it leaves of
                the true weight counts as a lost event.
            generated: the number, or the summed weights, of all generated events in each true bin.
            outside_uncertainty: how well the number of events from beyond each side of the true range is known, given
                the outermost true bins. It is the standard deviation of that number's logarithm.
            fakes_uncertainty: the same for the number of fakes, given the signal in each reco bin.

        Examples:
            Of four events in the first true bin, two stay there, one migrates and one is lost.

            >>> true = [0.2, 0.4, 0.6, 0.8, 1.3, 1.7]
            >>> reco = [0.1, 0.5, np.nan, 1.1, 1.2, 1.9]
            >>> response = ju.Response.from_events(true, reco, [0, 1, 2], [0, 1, 2], detected=np.isfinite(reco))
            >>> print(response.matrix)
            [[0.5  0.  ]
             [0.25 1.  ]]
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
        """Makes a response from a histogram of simulated events, with true and reco axes.

        The flow bins of a reco axis are lost events, and those of a true axis are events from outside. A weighted
        histogram whose variances are missing or all zero gives a warning, since the simulation's finite size cannot
        then enter the errors. ROOT's `TMatrixD` and `TEfficiency` are no histograms, and are refused.

        Args:
            migrations: a histogram of hist, boost-histogram, uproot or PyROOT.
            true_axis: which axis holds the truth: a number, an axis name, "x" or "y", or a tuple of them. It is
                required, because it is never guessed.
            generated: all events per true bin, the lost ones included, in any form that `from_events` takes. By
                default, those in the histogram.
            measured: the simulation's whole reco spectrum, as RooUnfold takes it, and not the data. What `migrations`
                lacks of it becomes the fakes.
            outside_uncertainty: as in `from_events`.
            fakes_uncertainty: as in `from_events`.

        Examples:
            >>> import hist
            >>> migrations = hist.Hist.new.Reg(2, 0, 2, name="true").Reg(2, 0, 2, name="reco").Weight()
            >>> migrations = migrations.fill(true=[0.5, 0.5, 1.5, 1.5], reco=[0.4, 1.1, 1.6, 2.3])  # 2.3 is lost
            >>> print(ju.Response.from_histogram(migrations, true_axis="true").efficiency)
            [1.  0.5]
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
        """Makes a response from a matrix of simulated events, by dividing each column by its generated events.

        Args:
            counts: the number of events, or the sum of their weights, as [reco, true].
            generated: all events per true bin, the lost ones included, in any form that `from_events` takes. By
                default none is lost.
            true_bins: edges, a list with the edges of each axis, or a `Binning`.
            reco_bins: the same for the reco bins.
            variance: for weighted events, the sums of squared weights as [reco, true]. Fractional or negative `counts`
                without it give a warning, since the errors then leave out the simulation's finite size.

        Examples:
            >>> print(ju.Response.from_migrations([[80, 20], [10, 120]], generated=[100, 200]).matrix)
            [[0.8 0.1]
             [0.1 0.6]]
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
        """Makes a response from a matrix of counts per unit of the spectrum, whose columns may sum to more than 1.

        With effective areas in cm², for instance, the unfolded values are events per cm².

        Args:
            matrix: plain numbers as [reco, true]. A quantity of astropy or pint is refused.
            true_bins: as for `Response`.
            reco_bins: as for `Response`.
            simulated: the spectrum that was generated, per true bin.
            variance: the variance of each entry of the matrix.

        Examples:
            >>> areas = ju.Response.with_units([[90, 30], [10, 70]], true_bins=[0, 1, 2])
            >>> print(areas.signal(np.array([1.0, 2.0])))
            [150. 150.]
        """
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
        r"""Makes a response from an efficiency and a resolution, as functions of one true value x.

        $$
        A_{ij} = \frac{\int_j s(x)\, \varepsilon(x)\, P(i \mid x)\, \mathrm{d}x}{\int_j s(x)\, \mathrm{d}x}
        $$

        The integrals are over true bin j, which cannot be open. Here s is the spectrum, ε the efficiency, and P the
        probability of reco bin i that the resolution gives. The functions are called with arrays of plain numbers, in
        the unit of the true bins. Their parameters may be traced by JAX.

        They are also evaluated beyond both ends of the true range, for the events that come from outside:

        - A side has none if its edge is zero, or if `spectrum_ends` says so.
        - The events stop where a function raises or gives NaN, where the spectrum or the sigma is not positive, and
          where the efficiency is not between 0 and 1.
        - Without a `spectrum`, or with one whose counts would grow without end, their density is taken to fall by a
          factor of e over a quarter of the range.

        Args:
            efficiency: the chance of being detected, as a number or a function.
            resolution: a Gaussian's sigma, as a number or a function. Or a function that returns the distribution of
                the reco value: a CDF, or an object with `cdf` and `sf` such as SciPy's. With a sigma or an `sf`, both
                tails keep their relative accuracy.
            true_bins: edges along one axis.
            reco_bins: edges along one axis.
            spectrum: the density that weights the mean over each bin; flat by default.
            points: the number of quadrature points in a bin, from 1 (the midpoint rule) to 256. By default it follows
                the resolution. If you give it, the response has no fine bins.
            spectrum_ends: whether the spectrum ends at the first and the last true edge: True for both, or a pair
                such as `(False, True)`.
            outside_uncertainty: as in `from_events`.

        Examples:
            >>> response = ju.Response.from_functions(0.8, 0.25, [0, 1, 2], [-np.inf, 1, np.inf])
            >>> print(response.matrix.round(2))
            [[0.72 0.08]
             [0.08 0.72]]
            >>> response.fine.shape, response.outside.names
            ((2, 8), ('overflow',))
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
        """Makes a response from simulated events with soft reco edges, through which gradients pass.

        It is short for `Simulation(true, reco, weights, detected).soft(width, true_width).response(...)`. See
        `Simulation.soft` for what softening does.

        Args:
            true: as in `from_events`.
            reco: as in `from_events`.
            true_bins: as in `from_events`.
            reco_bins: edges, a list with the edges of each axis, a `Grid` or `Slices`.
            width: the scale of the logistic step at each reco edge; on several axes, it may be one number for each.
            weights: the events' weights.
            detected: a mask, or each event's probability of passing the selection.
            true_width: softens the true edges too, if they lie along one axis.

        Examples:
            The second event is measured right on an edge, so it is shared between two bins.

            >>> print(ju.Response.from_soft_events([0.5, 1.5], [0.5, 1.0], [0, 1, 2], [0, 1, 2], 0.01).matrix.round(2))
            [[1.  0.5]
             [0.  0.5]]
        """
        collector = SoftCollector(true_bins, reco_bins, Softness(width, true_width))
        collector.fill(EventSample(true, reco, weights, detected))
        return Response.from_parts(collector.parts())

    @staticmethod
    def join_datasets(responses: Mapping[str, Response], exposures: Mapping[str, ArrayLike] | None = None) -> Response:
        """Joins several measurements of one spectrum, by putting their reco bins one after another.

        Counts may then be a dict with the same names. A control region, which no signal reaches, is a data set whose
        matrix is all zeros. The result keeps the `exposures`, and its columns may sum to more than 1.

        It takes the fine bins of the data set that expects the most events. One that has no fine bins hands each
        column to all parts of its bin.

        Args:
            responses: a dict of responses by name, all with the same true bins.
            exposures: a dict with a factor for each, such as its observing time; by default 1. The unfolded values
                are then per unit of exposure.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> both = ju.Response.join_datasets({"short": response, "long": response}, {"short": 1, "long": 3})
            >>> print(both.signal(np.array([100, 200])))
            [150. 150. 450. 450.]
        """
        return Response.from_parts(join_datasets(responses, exposures))

    @staticmethod
    def join_species(responses: Mapping[str, Response]) -> Response:
        """Joins several spectra that feed the same reco bins, by putting their true bins one after another.

        `bins=` of `unfold` then takes edges for all species, or a dict with those of some.

        Args:
            responses: a dict of responses by name, all with the same reco bins. Their true bins may differ.

        Examples:
            >>> protons = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> helium = ju.Response([[0.2], [0.4]], true_bins=[0, 2])
            >>> print(ju.Response.join_species({"protons": protons, "helium": helium}).matrix)
            [[0.9 0.3 0.2]
             [0.1 0.7 0.4]]
        """
        return Response.from_parts(join_species(responses))

    def rebin(self, true_bins: BinsLike, spectrum: CountsLike | None = None) -> Response:
        """Gives the response on wider true bins, or on a shorter range.

        Each new column is the mean of those that it merges, weighted by a spectrum. Bins that are cut off become
        events from outside.

        Args:
            true_bins: the new bins, each of whose edges must be one that the response has.
            spectrum: the events in each present true bin. By default it is `simulated`, and without that it is
                required.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(response.rebin([0, 2], spectrum=[100, 200]).matrix)
            [[0.5]
             [0.5]]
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
        """Folds a spectrum: gives the counts that it is expected to make, without background.

        Unlike `matrix @ values`, this includes the events from outside the true bins and the fakes.

        Args:
            values: an array with the events in each true bin.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(response.signal(np.array([100, 200])))
            [150. 150.]
        """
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
        """Sorts measured events into the reco bins.

        An event outside them is left out, as it is in the simulation, and is counted in `left_out`.

        Args:
            x: the measured values, in any form that `from_events` takes for `reco`.
            weights: the events' weights. The sums of their squares become the variances of the counts.

        Returns:
            The `Counts`, which every method takes as data.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2], reco_bins=[0, 1, 2])
            >>> counts = response.count([0.3, 1.2, 1.8, 2.5])
            >>> print(counts.counts, counts.left_out)
            [1. 2.] 1.0
        """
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
        """Draws the matrix, with the truth along x.

        Args:
            **options: those of `jaxunfold.plot.response`, such as `ax` and `scale`.

        Examples:
            >>> ax = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2]).plot(scale="linear")
        """
        from jaxunfold.plot import response

        return response(self, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the response, with all that it holds, to an `.npz` file that `jaxunfold.load` reads.

        Args:
            path: the file's name, to which no ending is added. An earlier file of that name is replaced.

        Examples:
            >>> ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2]).save("response.npz")
            >>> ju.load("response.npz").shape
            (2, 2)
        """
        from jaxunfold.io.storage import save

        save(self, path)
