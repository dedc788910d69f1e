"""A spectrum with its uncertainty: what every method returns, and what its operations return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Displayed,
    Float,
    InputError,
    Pytree,
    Rows,
    Scalar,
    Sparse,
    add_diagonal,
    as_floats,
    dense,
    diagonal,
    finite_part,
    is_traced,
    memoized,
    ratio,
    replace,
    transform_covariance,
    xp,
)
from jaxunfold.detector import Binning, BinsLike, CountsLike, EffectiveArea
from jaxunfold.results import comparison, operations, tables
from jaxunfold.results.batches import at_once, by_row, own_rows, rows_of, stacked
from jaxunfold.results.intervals import (
    LIMIT_LEVEL,
    ONE_SIGMA,
    CountIntervals,
    DrawIntervals,
    Ends,
    carried,
    normal_significance,
    sigmas,
)
from jaxunfold.results.linearisation import AREA, REGULARISATION, Linearisation
from jaxunfold.results.operations import Derivation
from jaxunfold.results.record import FittedNuisances, Labels, Record, Refolding
from jaxunfold.results.steps import Step

if TYPE_CHECKING:
    import hist
    import pandas
    from matplotlib.axes import Axes

TOO_LARGE = "this result is too large to hold a covariance: use errors_of, covariance_of, project or rebin"


class Estimate(Displayed, Pytree):
    """A spectrum with its uncertainty, as `unfold`, `fit` and the other methods return it.

    It prints as a table, in a terminal or a notebook. The operations, from `scale` to `flux`, each return a new
    estimate, and carry along the covariance, the intervals, the smearing matrix and the breakdown by source. They can
    be chained, and used under `jit` and `grad`.

    **Marked bins.** Tables, plots and exports mark the bins whose value you should not quote as it stands.

    | Bin | Table | Plot | Export |
    |---|---|---|---|
    | `is_limit` | `<` its 95% limit | An arrow | The limit, beside the value |
    | `unmeasured`, never seen | "unmeasured" | Hatched | No value and an infinite error, unless a penalty fills it |
    | `unmeasured`, hardly seen | "hardly seen", with its limit | Hatched | No value, and the limit |
    | Open, with an infinite edge | Its events | As wide as its neighbour, ending at infinity | Its events |
    | Open, in a density | Its events over its neighbour's width, which is stated | The same | The same |
    | Of a failed fit | "FAILED" | A red title | A warning |

    **Batches.** What `unfold_each`, `fit_each`, `scan_each(...).best()` and `jax.vmap` return is a batch: its arrays
    have a leading axis. It has a length and can be iterated. `result[k]` is one row, and a slice, a mask or a list
    gives a smaller batch, as in `result[result.converged]`.

    | Of a batch | Gives |
    |---|---|
    | An operation | The batch of each row's outcome. The arguments are the same for all rows |
    | `interval`, `breakdown`, `compare` and the like | Arrays with the leading axis |
    | `to_pandas`, `to_csv`, flux points | One long table, with the number of each `row` and whether it converged |
    | `to_hepdata`, `to_yoda`, `to_root` | Tables or a folder for each row, whose name says if it failed |
    | `plot` | A colour map of rows and bins, blank for limits and failed rows |
    | `save` | The whole batch |
    | `to_hist`, `to_error_table`, `join`, other figures | An error, since they take `result[k]` |

    Attributes:
        values: the true events in each bin, corrected for efficiency; or what an operation has made of them.
        covariance: that of the values. It is None for a fit that is too large to hold one.
        bins: the binning of the values.
        covariance_kind: says in words which covariance it is.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> print(result.values.round(), result.errors.round(1))
        [100. 200.] [15.5 18.5]

        You can also make one from these four attributes, as many examples below do. They are not checked.

        >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
    """

    values: Float[Array, "... bin"]
    covariance: Float[Array, "... bin bin"] | None
    bins: Binning | None
    covariance_kind: str = eqx.field(static=True)
    labels: Labels = eqx.field(static=True, kw_only=True, default_factory=Labels)
    record: Record = eqx.field(kw_only=True, default_factory=Record)

    def __len__(self) -> int:
        if self.values.ndim == 1:
            raise TypeError("a single result has no rows: its bins are in result.values")
        return len(self.values)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return map(self._rows, range(len(self)))

    def __getitem__(self, key: ArrayLike | slice) -> Self:
        return self._rows(np.arange(len(self))[key])  # type: ignore[index]

    def _rows(self, key: ArrayLike) -> Self:
        if self._is_mapped:
            return rows_of(self, key)
        record = self.record._replace(**own_rows(self.record._asdict(), key))
        return replace(self, record=record, **own_rows(vars(self), key))

    @property
    def _is_mapped(self) -> bool:
        """Whether every array has the leading axis, the edges too, as in what `vmap` returns."""
        return any(np.ndim(leaf) > 1 for leaf in jax.tree.leaves((self.record.efficiency, self.bins))[:1])

    @property
    def _rows_are_alike(self) -> bool:
        return not self._is_mapped and np.ndim(self.record.efficiency) < 2  # type: ignore[arg-type]

    @staticmethod
    def _gathered(answers: Sequence[Any]) -> object:
        return Batch.of(answers) if isinstance(answers[0], Estimate) else stacked(answers)

    @property
    def title(self) -> str:
        return self.labels.title or type(self).__name__

    @property
    def quantity(self) -> str:
        """What the values are, for an axis or a column."""
        return self.labels.quantity

    @property
    def unit(self) -> str:
        """The unit of the values, or "" if none was given."""
        return self.labels.unit

    @property
    def per_width(self) -> bool:
        """Whether the values have been divided by the bin widths."""
        return self.labels.per_width

    @property
    def assume(self) -> str:
        """What `unfold` took for granted, which is printed, plotted and exported too; "" for other methods."""
        return self.labels.assume

    @property
    def converged(self) -> Bool[Array, ...] | bool:
        """False if the method failed, and the numbers are not to be used. A batch has one flag for each row."""
        converged = self.record.converged
        return converged if isinstance(converged, jax.core.Tracer) or np.ndim(converged) else bool(converged)

    @property
    def unmeasured(self) -> Bool[Array, "... bin"]:
        """The bins that the detector sees hardly or not at all.

        A bin is never seen if its column of the response is zero. It is hardly seen if it has under 1% of the largest
        efficiency, lies within two errors of zero, and its error, or the events that give one count, exceed all the
        signal in the other bins. Where those show no signal, no bin is marked so. Iterative Bayes and Wiener-SVD give
        a hardly seen bin no limit, but an infinite error.

        An unmeasured bin has the value zero, so that it adds nothing to `values.sum()`, and `compare` and `normalise`
        leave it out. But a posterior keeps its mean there, a fit that may go negative its minimum, and a regularizer
        what its smoothing puts there. Leave those out with `values[~result.unmeasured]`.
        """
        return self.record.unmeasured | np.zeros(self.values.shape[-1], bool)

    @property
    def at_zero(self) -> Bool[Array, "... bin"]:
        """The bins that hold nothing."""
        return self.record.at_zero | np.zeros(self.values.shape[-1], bool)

    @property
    def full_covariance(self) -> Float[Array, "... bin bin"]:
        """`covariance`, or an error where there is none."""
        if self.covariance is None:
            raise InputError(TOO_LARGE)
        return self.covariance

    @property
    def errors(self) -> Float[Array, "... bin"]:
        """The standard deviation of each value. For a fit that is too large to hold a covariance, use `errors_of`."""
        return xp.sqrt(diagonal(self.full_covariance))

    @property
    def correlation(self) -> Float[Array, "... bin bin"]:
        """The correlation matrix. A bin that is unmeasured, or exactly known, correlates with no other."""
        scale = ratio(1.0, self.errors)
        correlation = finite_part(self.full_covariance) * scale[..., None] * scale[..., None, :]
        return xp.where(np.eye(scale.shape[-1], dtype=bool), 1.0, correlation)

    def covariance_of(self, matrix: Float[Array | Sparse, "row bin"]) -> Float[Array, "... row row"]:
        """The covariance of `matrix @ values`, such as sums or differences of bins.

        This also works for a fit that is too large to hold a covariance, at the cost of one linear solve for each row.

        Args:
            matrix: a row of weights, one for each bin, for each quantity.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> print(result.covariance_of([[1, 1]]))
            [[25.]]
        """
        return transform_covariance(self._checked_matrix(matrix), self.full_covariance)

    def errors_of(self, bins: ArrayLike) -> Float[Array, " chosen"]:
        """The errors of some bins, also for a fit that is too large to hold a covariance.

        There each error takes one linear solve, and at most 5,000 can be asked for at once.

        Args:
            bins: the numbers of the bins, as positions in `values`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(ju.fit(ju.Model(response), [150, 150]).errors_of([1]).round(1))
            [18.5]
        """
        size = self.values.shape[-1]
        numbers = np.atleast_1d(bins)
        if numbers.dtype.kind not in "iu" or numbers.ndim != 1 or not ((-size <= numbers) & (numbers < size)).all():
            raise InputError(f"bins must be a list of bin numbers below {size}")
        chosen = Sparse(np.ones(len(numbers)), np.arange(len(numbers)), numbers % size, (len(numbers), size))
        return diagonal(self.covariance_of(chosen)) ** 0.5

    def _checked_matrix(self, matrix: Array | Sparse) -> Array | Sparse:
        matrix = matrix if isinstance(matrix, Sparse) else as_floats("matrix", matrix)
        size = self.values.shape[-1]
        if len(matrix.shape) != 2 or matrix.shape[1] != size:
            raise InputError(f"matrix must have shape (any, {size}), but has shape {matrix.shape}")
        return matrix

    def interval(self, level: float = ONE_SIGMA) -> Ends:
        """Each bin's central interval.

        With few counts it is not symmetric about the value, so quote it in place of `errors` there. See "Intervals,
        significance and limits" in the manual for how each method finds it.

        Scaling keeps each bin's own interval. For sums and fractions, a posterior's draws are transformed and their
        quantiles taken, and a merged bin of `unfold` gets the interval of its own counts. Otherwise the error is
        propagated, with the asymmetry of the terms reduced as it is for a sum. That is an approximation, so use
        `sample` where the tails of a sum matter.

        Args:
            level: the chance that the interval holds the truth; 68.27% by default.

        Returns:
            The lower ends and the upper ends.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> low, high = result.interval(0.9545)
            >>> print(low.round(), high.round())
            [ 94. 192.] [106. 208.]
        """
        if self.record.intervals is not None:
            return self.record.intervals.ends(self.values, self.errors, level)
        half = sigmas(level) * self.errors
        return self.values - half, self.values + half

    @property
    def significance(self) -> Float[Array, "... bin"]:
        """The evidence for any signal in each bin, in standard deviations; zero for a deficit.

        See "Intervals, significance and limits" in the manual for how each method finds it.
        """
        intervals = self.record.intervals
        return (normal_significance if intervals is None else intervals.significance)(self.values, self.errors)

    @property
    def is_limit(self) -> Bool[Array, "... bin"]:
        """The measured bins whose 95% interval starts at zero. Quote the upper end of that interval for them."""
        low, high = self.interval(LIMIT_LEVEL)
        return (low == 0) & (high > 0) & (high < np.inf)

    @property
    def upper_limits(self) -> Float[Array, "... bin"]:
        """The upper end of the 95% interval where `is_limit`, and NaN elsewhere."""
        is_limit = self.is_limit
        # A fit's upper ends may take a profile.
        needed = is_traced(is_limit) or is_limit.any()
        return xp.where(is_limit, self.interval(LIMIT_LEVEL)[1] if needed else np.nan, np.nan)

    @property
    def is_strict(self) -> bool:
        """Whether the intervals are strict bounds, so that `covariance` only stands in for their widths."""
        return self.record.intervals is not None and self.record.intervals.covariance() is not None

    def _part_labels(self, species: str) -> Labels:
        """Those of what `select` gives."""
        return self.labels

    @property
    def nuisance_draws(self) -> dict[str, Float[Array, "chain draw"]]:
        """A posterior's draws `[chain, draw]` of its nuisances, and of a sampled strength, by name."""
        return {}

    @property
    def draws(self) -> Float[Array, "chain draw bin"] | None:
        """A posterior's draws of the values, `[chain, draw, bin]`, which operations carry along; otherwise None."""
        return self.record.intervals.draws if isinstance(self.record.intervals, DrawIntervals) else None

    @property
    def refolding(self) -> Refolding:
        if self.record.refolding is None:
            raise InputError("this result holds no counts, so it has no goodness of fit")
        return self.record.refolding

    @property
    def counts(self) -> Float[Array, "... reco"]:
        """The counts that were unfolded."""
        return self.refolding.counts

    @property
    def expected(self) -> Float[Array, "... reco"]:
        """The refolded counts, background included."""
        return self.refolding.expected

    @property
    def deviance(self) -> Float[Array, ...]:
        """Twice the misfit of the refolded counts, with the squared pulls of the nuisances."""
        return self.refolding.goodness.deviance

    @property
    def ndof(self) -> Float[Array, ...]:
        """The reco bins in which anything is expected, less the degrees of freedom that were fitted."""
        return self.refolding.goodness.ndof

    @property
    def fitted_dof(self) -> Float[Array, ...]:
        """The degrees of freedom that the method has taken from the counts."""
        return self.refolding.goodness.fitted_dof

    @property
    def p_value(self) -> Float[Array, ...]:
        """The goodness of fit: the chance of a larger deviance if the model is right.

        It uses the mean and variance that the deviance really has at few counts, and not those of a chi2. A single fit
        warns below 0.0001.
        """
        return self.refolding.goodness.p_value

    def _by_nuisance(self, column: Callable[[FittedNuisances], Array | None]) -> dict[str, Array]:
        if self.record.nuisances is None:
            return {}
        if (numbers := column(self.record.nuisances)) is None:
            raise InputError(TOO_LARGE)
        return {label.name: numbers[..., k][()] for k, label in enumerate(self.labels.nuisances)}

    @property
    def nuisances(self) -> dict[str, Array]:
        """The value of each nuisance parameter by name, in its own units.

        A printed result lists ten: those without a prior, then those of greatest impact.
        """
        return self._by_nuisance(lambda fitted: fitted.values)

    @property
    def nuisance_errors(self) -> dict[str, Array]:
        """The error of each nuisance parameter, in its own units."""
        return self._by_nuisance(lambda fitted: fitted.errors)

    @property
    def pulls(self) -> dict[str, Array]:
        """Each nuisance's distance from its prior's centre, in the prior's standard deviations; zero without one."""
        return self._by_nuisance(lambda fitted: (fitted.values - fitted.centres) / fitted.sigmas)

    @property
    def constraints(self) -> dict[str, Array]:
        """Each nuisance's error over its prior's standard deviation.

        It is below 1 where the counts constrain the nuisance, and zero without a prior.
        """
        return self._by_nuisance(lambda fitted: None if fitted.errors is None else fitted.errors / fitted.sigmas)

    @property
    def linearisation(self) -> Linearisation:
        """The record from which the smearing, the scatter and the breakdown follow."""
        return self.record.linearisation or Linearisation({"total": self.full_covariance}, scatter=self.covariance)

    @property
    def smearing(self) -> Float[Array, "bin bin"] | None:
        """The matrix d values / d truth, which says how the method mixes the true bins. A posterior has None."""
        return self.linearisation.smearing

    @property
    def smearing_offset(self) -> Float[Array, " bin"] | None:
        """To first order a truth unfolds, on average, to `smearing @ truth + smearing_offset`."""
        return self.linearisation.offset

    @property
    def effective_dof(self) -> Float[Array, ...] | None:
        """The trace of `smearing`: how many numbers the counts have fixed."""
        return None if self.smearing is None else self.smearing.trace(axis1=-2, axis2=-1)

    def propagated(self) -> Float[Array, "bin bin"]:
        """The covariance of the values over repeated experiments, without the allowance for their bias.

        For a result that cannot tell the two apart, such as a posterior, it is `covariance`.

        Examples:
            With a penalty, the values scatter less than their errors say.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> result = ju.fit(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150])
            >>> print(np.diag(result.propagated()).round(), np.diag(result.covariance).round())
            [221. 286.] [232. 309.]
        """
        scatter = self.linearisation.scatter
        return self.full_covariance if scatter is None else scatter

    def comparison_covariance(self) -> Float[Array, "bin bin"]:
        """The covariance of the values less a smeared theory, which `compare` uses.

        The smeared theory has the same bias as the values. So this is `propagated()`, with the scatter of whatever in
        the smeared theory is itself taken from the counts.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(ju.fit(ju.Model(response), [150, 150]).comparison_covariance().round())
            [[ 242. -142.]
             [-142.  342.]]
        """
        return self.propagated()

    def breakdown(self, by: str = "source") -> dict[str, Float[Array, "bin bin"]]:
        """Split `covariance` into its sources.

        Each systematic appears under its own name. What correlated nuisances cause together is shared out
        symmetrically, so their order does not matter. A posterior shares out the other sources as its mode does.

        | Source | Is the error from |
        |---|---|
        | "statistical" | The scatter of the counts, with the nuisances fixed and an endless simulation |
        | "input covariance" | A covariance given for the counts. It may hold any errors, so "statistical" is zero |
        | "simulation" | The finite size of the simulation |
        | "regularisation" | The bias that a prior or a penalty allows |
        | "bin width" | The unknown shape of the spectrum inside the bins of `unfold` |
        | "area" | The effective area that was given to `flux` |

        Args:
            by: "source", or "group" to add up the systematics of each group.

        Returns:
            Covariance matrices by name, which add up to `covariance`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> result = ju.fit(ju.Model(response), [150, 150]).with_source("trigger", [3, 6])
            >>> for name, part in result.breakdown().items():
            ...     print(name, np.sqrt(np.diag(part)).round(1))
            statistical [15.5 18.5]
            trigger [3. 6.]
        """
        if by not in ("source", "group"):
            raise InputError(f'by must be "source" or "group", not {by!r}')
        return self.linearisation.breakdown(self.labels.nuisances, by == "group")

    @property
    @by_row
    def shift_rows(self) -> Float[Array, "nuisance bin"]:
        """Each nuisance's linear shift and its further ones in quadrature, with the sign of the one that decides."""
        if not self.labels.nuisances or (shifts := self.linearisation.shifts) is None:
            return np.zeros((0, self.values.shape[-1]))
        for rows in self.linearisation.further_shifts:
            decides = rows if rows is self.linearisation.same_sign_shifts else shifts + rows
            shifts = xp.where(rows == 0, shifts, xp.sign(decides) * xp.hypot(shifts, rows))
        return shifts

    @property
    @by_row
    def shifts(self) -> dict[str, Float[Array, " bin"]]:
        """How the values move if a nuisance is one standard deviation higher, by name.

        Their squares are the variances that the nuisances have in `breakdown`.
        """
        return {label.name: row for label, row in zip(self.labels.nuisances, self.shift_rows, strict=False)}

    @property
    @by_row
    def shift_noise(self) -> dict[str, Float[Array, " bin"]]:
        """The error of each of `shifts` from the finite size of the samples behind it; zero for an exact variation."""
        record = self.linearisation
        if record.shift_noise is None or record.gain is None:
            return {name: 0 * shift for name, shift in self.shifts.items()}
        return dict(zip(self.shifts, xp.sqrt(record.shift_noise @ record.gain.T**2), strict=True))

    @by_row
    def impacts(self, bin: int | None = None) -> dict[str, Scalar]:
        """Each nuisance's shift of a bin, in units of that bin's error.

        Args:
            bin: the number of the bin. By default, each nuisance is quoted for the bin that it moves most.

        Returns:
            The signed impacts by name, the largest first. Under `jit`, `vmap` or `grad` they cannot be sorted, and are
                in the model's order.

        Examples:
            The trigger gives 4 of the first bin's error, which is now 5.

            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> result.with_source("trigger", [4, 0]).impacts(0)
            {'trigger': 0.8}
        """
        if bin is not None and bin not in range(-len(self.values), len(self.values)):
            raise InputError(f"bin must be a number below {len(self.values)}, not {bin!r}")
        relative = {name: ratio(shift, self.errors) for name, shift in self.shifts.items()}
        picked = {name: row[xp.abs(row).argmax() if bin is None else bin] for name, row in relative.items()}
        if is_traced(picked):
            return picked
        return {name: float(picked[name]) for name in sorted(picked, key=lambda name: -abs(picked[name]))}

    @at_once
    def scale(self, factor: ArrayLike, quantity: str | None = None) -> Derived:
        """Multiply the values by a factor that has no error, for example to get a cross section.

        Args:
            factor: one number, or one for each bin.
            quantity: the name of the outcome, for tables and axes.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> cross_section = result.scale(1 / 10, "cross section / fb")
            >>> print(cross_section.values, cross_section.errors)
            [10. 20.] [0.3 0.4]
        """
        return Derived.of(self, operations.scale(self, factor, quantity))

    @by_row
    def with_source(
        self,
        name: str,
        shift: ArrayLike | None = None,
        *,
        covariance: ArrayLike | None = None,
        group: str | None = None,
    ) -> Derived:
        r"""Add one more source of error, and keep the values.

        The source becomes a nuisance that the counts do not constrain, so it is in the intervals, `shifts`, `compare`
        and the exports. Strict bounds grow by it linearly, and a posterior's draws are scattered by it.

        $$
        C_\mathrm{new} = C + \sum_k s_k s_k^\top
        $$

        Here C is the covariance, and s_k is each of the shifts.

        Args:
            name: that of the source, which the result must not have yet.
            shift: one standard deviation, in the bins and units of `values`, by which all bins move together; or rows
                of independent shifts, which are named "name 1" and so on.
            covariance: a matrix in place of `shift`. The rows of its root become the shifts. Give the rows yourself if
                joined results with different bins are to share the source, since a covariance does not say which of
                their bins move together.
            group: the name under which `breakdown(by="group")` adds it to others.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> print(result.with_source("non-closure", [4, 3]).errors)
            [5. 5.]
        """
        return Derived.of(self, operations.with_source(self, name, shift, covariance, group))

    @at_once
    def density(self) -> Derived:
        """Divide by the bin widths, or in several dimensions by the volumes of the cells.

        An open bin keeps all its events, and is taken to be as wide as its neighbour, as it is drawn. On logarithmic
        edges that means as wide in ln x.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> print(result.density().values)
            [100. 100.]
        """
        return Derived.of(self, operations.density(self))

    @at_once
    def normalise(self) -> Derived:
        """Divide by the total of the measured bins, or by the integral of a density.

        The error of the total is propagated too, so an error that is common to all bins drops out.

        Examples:
            Two fractions add up to 1, so they have the same error.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> shape = ju.fit(ju.Model(response), [150, 150]).normalise()
            >>> print(shape.values.round(3), shape.errors.round(3))
            [0.333 0.667] [0.048 0.048]
        """
        return Derived.of(self, operations.normalise(self))

    @at_once
    def rebin(self, *edges: BinsLike | Mapping[str, BinsLike]) -> Derived:
        """Merge bins.

        Events are summed, and a density is averaged. A merged bin that holds an unmeasured one is unmeasured. A fit
        that is too large to hold a covariance gets one for the merged bins.

        Args:
            *edges: one array of edges for each axis, or a binning. They are chosen from the present edges, and may
                cover less. For species or joined results they serve all; a dict by name gives those of some, and the
                others keep theirs.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> total = result.rebin([0, 3])
            >>> print(total.values, total.errors)
            [300.] [5.]
        """
        return Derived.of(self, operations.rebin(self, edges))

    @at_once
    def project(self, *axes: int | str) -> Derived:
        """Keep some axes, and sum over the others.

        As in `rebin`, a density is averaged, and a fit that is too large to hold a covariance gets one. `Slices` can
        be projected only onto their outer axis.

        Args:
            *axes: the axes to keep, by position or label.

        Examples:
            >>> bins = ju.Grid([0, 1, 2], [0, 1, 2], labels=["pt", "eta"])
            >>> result = ju.Estimate(np.array([1.0, 2.0, 30.0, 40.0]), np.eye(4), bins, "given")
            >>> print(result.project("pt").values, result.project("eta").values)
            [ 3. 70.] [31. 42.]
        """
        return Derived.of(self, operations.project(self, axes))

    @at_once
    def select(self, species: str) -> Estimate:
        """Take one species of a joint fit, or one of several joined results.

        Args:
            species: its name.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> print(ju.join({"2017": result, "2018": result.scale(2)}).select("2018").values)
            [200. 400.]
        """
        return Derived.of(self, operations.select(self, species))

    @by_row
    def combine(self) -> Derived:
        r"""The best linear unbiased mean of joined results that measure one spectrum, in equal bins and units.

        $$
        \bar{x} = \left(U^\top C^{-1} U\right)^{-1} U^\top C^{-1} x
        $$

        Here x holds the joined values, C is their covariance, and U repeats a spectrum once for each part (Valassi,
        NIM A 500 (2003) 391). For these weights the nuisances' shifts are scaled to the mean, or a common factor would
        pull it down. The mean has normal intervals.

        The weights follow the measured errors, which pulls the mean down by about one count for each further part. So
        where bins hold few counts, unfold the data sets together with `Response.join_datasets`.

        Examples:
            Four equal measurements halve the errors.

            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> mean = ju.join({year: result for year in ["2015", "2016", "2017", "2018"]}).combine()
            >>> print(mean.values.round(), mean.errors.round(1))
            [100. 200.] [1.5 2. ]
        """
        return Derived.of(self, operations.combine(self))

    @by_row
    def transform(
        self, function: Callable[[Array], Array], *, bins: BinsLike | None = None, quantity: str = "value"
    ) -> Derived:
        r"""Apply any JAX function to the values, such as a ratio or an asymmetry.

        The errors are propagated to first order, but a posterior's draws are transformed themselves.

        $$
        C_\mathrm{new} = J C J^\top
        $$

        Here C is the covariance, and J holds the derivatives of the function at the values.

        Args:
            function: takes the values, and gives a number or an array. It and its derivatives must be finite there.
            bins: those of the outcome. By default the present ones if there are as many, and otherwise numbers.
            quantity: the name of the outcome, for tables and axes.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ratio = ju.fit(ju.Model(response), [150, 150]).transform(lambda values: values[1] / values[0])
            >>> print(ratio.values.round(2), ratio.errors.round(2))
            [2.] [0.43]
        """
        return Derived.of(self, operations.transform(self, function, bins, quantity))

    @at_once
    def flux(
        self,
        area: ArrayLike | EffectiveArea,
        live_time: ArrayLike,
        solid_angle: ArrayLike | None = None,
        *,
        per_width: bool = True,
        same_losses: bool | None = None,
    ) -> Derived:
        r"""Turn events into a flux.

        $$
        \Phi_j = \frac{f_j}{A_j \, T \, \Omega \, \Delta_j}
        $$

        Here f is the values, A the area, T the live time, Omega the solid angle and Delta the width of bin j. The
        values are already corrected for the response's efficiency, so the area must not correct for it again.

        | The response was built from | Pass |
        |---|---|
        | All generated events, with `detected` | The area over which they were generated, as one number |
        | The same | Or the effective area, with `same_losses=True` |
        | Selected events only | The effective area, with `same_losses=False` |

        With `same_losses=True` the values are multiplied by the efficiency first. The area must then count the events
        that the response counts: those detected inside the reco range, without fakes and at nominal nuisances. The
        first two rows then agree in every method, also where a nuisance has moved the efficiency. Over merged bins the
        efficiency is averaged with the simulated spectrum, as the area is.

        The errors of an `effective_area` are added as the source "area". With `same_losses=True` they are left out if
        they would count twice: if the area is in proportion to the efficiency, and so from the same events, and the
        result has the source "simulation".

        Args:
            area: one number, one for each bin, or what `effective_area` gives. A bin of zero area is unmeasured. An
                area with a unit is converted to m2, and gives the flux its `unit`.
            live_time: the time of observation. With a unit, it is converted to s.
            solid_angle: leave it out for a point source. With a unit, it is converted to sr.
            per_width: False does not divide by the bin widths.
            same_losses: whether `area` holds the losses of the response too (True), or only others (False). An area
                that varies by bin is refused without it, unless the response loses nothing.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> print(ju.fit(ju.Model(response), [150, 150]).flux(area=10, live_time=5).values.round(1))
            [2. 4.]
        """
        return Derived.of(self, operations.flux(self, area, live_time, solid_angle, per_width, same_losses))

    @by_row
    def compare(
        self, theory: CountsLike, covariance: ArrayLike | None = None, *, smear: bool = True, fitted_parameters: int = 0
    ) -> comparison.Comparison:
        r"""Test a theory against this result with a chi2.

        The theory is smeared as the data were, so it shares the bias of the regularisation, and only the scatter
        between experiments is left.

        $$
        \chi^2 = r^\top \left(C + S T S^\top\right)^{-1} r, \qquad r = f - S t - b
        $$

        Here f is the values, t the theory and T its covariance. S is `smearing`, b is `smearing_offset`, and C is
        `comparison_covariance()`. The HEPData and ROOT exports hold all that is needed to repeat the test.

        - The degrees of freedom are the rank of the covariance. A normalised result has one fewer. Unmeasured bins,
          and combinations that the smoothing fixes entirely, do not count.
        - A bin at zero adds Pearson's chi2 for no events seen.
        - After `rebin`, `project` or `select`, what the theory leaves open (the shape inside a bin, the other species)
          is taken from the result.
        - The p-value is exact for a linear method with normal errors. For a logarithmic penalty it holds to first
          order: it is too small for a merged or normalised result that is smoothed far too strongly, and rough where
          bins hold few events.
        - Strict bounds have no covariance, and are refused. See whether the theory lies inside `interval()`.

        Args:
            theory: in the bins and units of `values`, as an array or a histogram. If `normalise` was the last
                operation, the theory is normalised for you.
            covariance: the theory's own, as a matrix or a vector of variances. By default a histogram of weighted
                events brings its variances, unless each of its bins was filled only once.
            smear: False takes the theory as it is, with the result's `covariance` for C. So does a result without
                `smearing`, such as a posterior.
            fitted_parameters: how many of the theory's parameters were fitted to these data. Each takes away one
                degree of freedom.

        Returns:
            A `Comparison`, with `chi2`, `ndof` and `p_value`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> comparison = ju.fit(ju.Model(response), [150, 150]).compare([110, 190])
            >>> print(comparison.chi2.round(2), comparison.ndof, comparison.p_value.round(2))
            0.48 2 0.79
        """
        return comparison.compare(self, theory, covariance, smear, fitted_parameters)

    @property
    def shared_bias(self) -> Float[Array, "bin bin"] | None:
        """What `covariance` holds only because joined results are taken to have one bias."""
        return None

    @property
    def normalisation(self) -> Step | None:
        """The step that normalised this result, which a theory must take too."""
        return None

    def facts(self) -> dict[str, str]:
        """The method's own lines of the summary."""
        return dict(self.labels.facts)

    def summary(self) -> dict[str, str]:
        return tables.summary(self, self.facts() if self.values.ndim == 1 else {})

    def table(self) -> Rows:
        return tables.table(self)

    def plot(self, truth: CountsLike | None = None, **options: Any) -> Axes:
        """Draw the spectrum with `ju.plot.spectrum`, and return the axes.

        Args:
            truth: a spectrum to draw beside it, or several in a dict by name.
            **options: those of `ju.plot.spectrum`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ax = ju.fit(ju.Model(response), [150, 150]).plot([110, 190], xlabel="energy / GeV")
        """
        from jaxunfold.plot import spectrum

        return spectrum(self, truth, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole result with `ju.save`, so that `ju.load` gives it back.

        Args:
            path: the file to write.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.fit(ju.Model(response), [150, 150]).save("result.npz")
            >>> print(ju.load("result.npz").values.round())
            [100. 200.]
        """
        from jaxunfold.io.storage import save

        save(self, path)

    def to_hist(self) -> hist.Hist:
        """A histogram of the values and their variances, from `ju.io.to_hist`.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> print(result.to_hist().variances())
            [ 9. 16.]
        """
        from jaxunfold.io.export import to_hist

        return to_hist(self)

    def to_pandas(self) -> pandas.DataFrame:
        """A table with a row for each bin, from `ju.io.to_pandas`.

        Examples:
            >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
            >>> result.to_pandas()["error"].tolist()
            [3.0, 4.0]
        """
        from jaxunfold.io.export import to_pandas

        return to_pandas(self)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write a table with a row for each bin, with `ju.io.to_csv`.

        Args:
            path: the file to write.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.fit(ju.Model(response), [150, 150]).to_csv("result.csv")
        """
        from jaxunfold.io.export import to_csv

        to_csv(self, path)

    def to_root(self, path: str | PathLike[str]) -> None:
        """Write the spectrum and its matrices as ROOT histograms, with `ju.io.to_root`.

        Args:
            path: the file to write.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.fit(ju.Model(response), [150, 150]).to_root("result.root")
        """
        from jaxunfold.io.export import to_root

        to_root(self, path)

    def to_hepdata(self, folder: str | PathLike[str], **options: Any) -> Path:
        """Write a HEPData submission with `ju.io.to_hepdata`.

        Args:
            folder: the folder to write it into.
            **options: those of `ju.io.to_hepdata`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> path = ju.fit(ju.Model(response), [150, 150]).to_hepdata("submission", name="Energy spectrum")
        """
        from jaxunfold.io.hepdata import to_hepdata

        return to_hepdata(self, folder, **options)

    def to_yoda(self, path: str | PathLike[str], analysis: str = "ANALYSIS", *, density: bool = True) -> None:
        """Write Rivet's reference data with `ju.io.to_yoda`.

        Args:
            path: the file to write.
            analysis: Rivet's name for the analysis.
            density: whether to divide by the bin widths, as Rivet does, unless that has been done.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> ju.fit(ju.Model(response), [150, 150]).to_yoda("result.yoda", "MY_ANALYSIS")
        """
        from jaxunfold.io.yoda import to_yoda

        to_yoda(self, path, analysis, density=density)


class Derived(Estimate):
    """`step` applied to `parent`. `area_variance` is what an uncertain area adds to each bin, and `source`
    holds the shifts of `with_source`.
    """

    parent: Estimate
    step: Step
    area_variance: Float[Array, "... bin"] | None
    source: Float[Array, "row bin"] | None = None

    @classmethod
    def of(cls, parent: Estimate, derivation: Derivation) -> Derived:
        step = derivation.step
        extra = derivation.area_variance
        if parent.covariance is None:
            covariance = parent.covariance_of(step.matrix) if step.merges else None
        else:
            covariance = step.transform(parent.values, parent.covariance)
            covariance = covariance if extra is None else add_diagonal(covariance, extra)
            if parent.shared_bias is not None:
                covariance = covariance + operations.shared_bias(parent, step)[1]
            if derivation.source is not None:
                covariance = covariance + derivation.source.T @ derivation.source
        labels = derivation.labels
        record = operations.mapped_record(parent, derivation, covariance)
        derived = cls(
            step(parent.values),
            covariance,
            derivation.bins,
            parent.covariance_kind,
            parent,
            step,
            extra,
            derivation.source,
            labels=labels._replace(title=labels.quantity[:1].upper() + labels.quantity[1:]),
            record=record,
        )
        if record.intervals is None or (own := record.intervals.covariance()) is None:
            return derived
        return replace(derived, covariance=derived._added + (own if extra is None else add_diagonal(own, extra)))

    def _rows(self, key: ArrayLike) -> Self:
        if self._is_mapped:
            return rows_of(self, key)
        step = replace(self.step, **own_rows(vars(self.step), key))
        return replace(super()._rows(key), parent=self.parent._rows(key), step=step)

    @property
    def _is_mapped(self) -> bool:
        return self.parent._is_mapped

    def _part_labels(self, species: str) -> Labels:
        return self.labels._replace(resolution=self.parent._part_labels(species).resolution)

    @property
    def _added(self) -> Scalar:
        """The covariance from every `with_source` since the `origin`."""
        first = len(self.origin.labels.nuisances)
        return 0.0 if first == len(self.labels.nuisances) else (rows := self.shift_rows[first:]).T @ rows

    @property
    def origin(self) -> Estimate:
        """The unfolded result at the start of the chain of operations."""
        return self.parent.origin if isinstance(self.parent, Derived) else self.parent

    @property
    def nuisance_draws(self) -> dict[str, Float[Array, "chain draw"]]:
        return self.parent.nuisance_draws

    @memoized
    @by_row
    def shared_bias(self) -> Float[Array, "bin bin"] | None:
        return None if self.parent.shared_bias is None else xp.add(*operations.shared_bias(self.parent, self.step))

    @property
    def normalisation(self) -> Step | None:
        if self.source is not None:
            return self.parent.normalisation
        return None if self.step.total_weights is None else self.step

    def density(self) -> Derived:
        # The last step must be the one that normalises, for a theory to take it too.
        return super().density() if self.step.total_weights is None else self.parent.density().normalise()

    @property
    def errors(self) -> Float[Array, "... bin"]:
        if self.covariance is not None or self.step.mixes:
            return super().errors
        return (self.step.reach(self.parent.errors) ** 2 + self._own_variance) ** 0.5

    @property
    def _own_variance(self) -> Scalar:
        if self.source is not None:
            return (self.source**2).sum(axis=0)
        return 0.0 if self.area_variance is None else self.area_variance

    def covariance_of(self, matrix: Float[Array | Sparse, "row bin"]) -> Float[Array, "... row row"]:
        if self.covariance is not None:
            return super().covariance_of(matrix)
        rows = dense(self._checked_matrix(matrix))
        covariance = self.parent.covariance_of(self.step.pull(self.parent.values, rows))
        if self.source is not None:
            return covariance + rows @ self.source.T @ (self.source @ rows.T)
        if self.area_variance is None:
            return covariance
        unmeasured = rows**2 @ (1.0 * (self.area_variance == np.inf)) > 0
        covariance = covariance + (rows * finite_part(self.area_variance)) @ rows.T
        return add_diagonal(covariance, xp.where(unmeasured, np.inf, 0.0))

    @at_once
    def interval(self, level: float = ONE_SIGMA) -> Ends:
        parent = self.parent
        step = self.step
        z = sigmas(level)
        if self.is_strict:
            # A bound may be reached by the bias alone, so nothing is gained in quadrature.
            low, high = super().interval(level)
            reach = z * diagonal(self._added + 0 * finite_part(self.full_covariance)) ** 0.5
            return xp.maximum(low - reach, 0.0), high + reach
        if (self.record.intervals is None and step.shift is not None) or (step.mixes and parent.covariance is None):
            return super().interval(level)
        if self.record.intervals is not None and (self.draws is None or AREA not in self.linearisation.sources):
            return super().interval(level)
        ends = parent.interval(level)
        if self.draws is None:
            down, up = carried(step, parent.values, parent.errors if step.mixes else None, ends, self.errors, z)
            extra = self._own_variance
        else:
            low, high = super().interval(level)
            down, up = self.values - low, high - self.values
            extra = diagonal(self.linearisation.sources[AREA])
        down, up = (xp.copysign(xp.sqrt(half**2 + z**2 * extra), half) for half in (down, up))
        low = xp.where(self.errors == np.inf, -np.inf, self.values - down)
        # An end that was zero must stay so, whatever the rounding.
        low = xp.where(step.reach(xp.abs(ends[0])) == 0, xp.minimum(low, 0.0), low)
        high = xp.where(self.errors == np.inf, np.inf, self.values + up)
        return xp.where(step.keeps_sign(ends[0] < 0), xp.maximum(low, 0.0), low), high

    @property
    @at_once
    def significance(self) -> Float[Array, "... bin"]:
        if self.step.mixes or (self.source is not None and isinstance(self.record.intervals, CountIntervals)):
            return super().significance
        if self.source is not None:
            # 1 / significance is a relative error, to which that of the source adds.
            before = self.parent.significance
            return before / (1 + before**2 * ratio(self._own_variance, self.values**2)) ** 0.5
        # The evidence for a signal does not depend on what it is divided by.
        return ratio(self.step.reach(self.parent.significance), self.step.reach(0 * self.parent.values + 1))

    @memoized
    @at_once
    def linearisation(self) -> Linearisation:
        if self.parent.covariance is None:
            return super().linearisation
        found = self.step.linearised(self.parent.values, self.parent.linearisation)
        if self.parent.shared_bias is not None:
            found = found.adding(REGULARISATION, operations.shared_bias(self.parent, self.step)[1])
        if self.source is not None:
            return operations.with_shifts(found, self.source, len(self.parent.labels.nuisances))
        if self.area_variance is None:
            return found
        if "total" in found.sources:
            found = found._replace(sources={"unfolding": found.sources["total"]})
        area = add_diagonal(np.zeros(self.values.shape[-1:] * 2), self.area_variance)
        return found.adding(AREA, area)._replace(scatter=None if found.scatter is None else found.scatter + area)

    @property
    @by_row
    def shift_rows(self) -> Float[Array, "nuisance bin"]:
        rows = self.parent.shift_rows
        if not len(rows):
            return super().shift_rows
        return self.step.push(self.parent.values, rows) if self.source is None else xp.concatenate([rows, self.source])

    @by_row
    def comparison_covariance(self) -> Float[Array, "bin bin"]:
        """What a theory in these bins leaves open is taken from the original result, with its noise and its bias.

        That is other species, the shape inside a bin, or the total.
        """
        if self.smearing is None or (smearing := self.origin.smearing) is None:
            return super().comparison_covariance()
        jacobian, lift = self._to_origin()
        seen = jacobian @ smearing
        leak = seen - seen @ lift @ jacobian
        noise = finite_part(self.origin.propagated())
        covariance = transform_covariance(jacobian - leak, finite_part(self.origin.comparison_covariance()))
        covariance = covariance + self._added
        covariance = covariance + transform_covariance(leak, finite_part(self.origin.full_covariance) - noise)
        area = self.linearisation.sources.get(AREA)
        return covariance if area is None else covariance + transform_covariance(seen @ lift, finite_part(area))

    def facts(self) -> dict[str, str]:
        return {"from": self.origin.title} | self.origin.facts()

    def _to_origin(self) -> tuple[Array, Array]:
        """d values / d origin, and the matrix that takes a change of the values back to the origin."""
        at = self.parent.values
        jacobian = self.step.push(at, np.eye(at.shape[-1])).mT
        lift = self.step.lift(at)
        if not isinstance(self.parent, Derived):
            return jacobian, lift
        earlier_jacobian, earlier_lift = self.parent._to_origin()
        return jacobian @ earlier_jacobian, earlier_lift @ lift


class Batch(Estimate):
    """Results that were made one by one, and are kept whole as its `rows`."""

    rows: tuple[Estimate, ...]

    @classmethod
    def of(cls, rows: Sequence[Estimate]) -> Batch:
        first = rows[0]
        values, covariance, record = stacked(
            [(row.values, row.covariance, row.record._replace(linearisation=None, intervals=None)) for row in rows]
        )
        record = record._replace(reco_bins=first.record.reco_bins, modes=first.record.modes)
        labels = first.labels._replace(title=first.title, facts=())
        return cls(values, covariance, first.bins, first.covariance_kind, tuple(rows), labels=labels, record=record)

    def _rows(self, key: Any) -> Any:
        return Batch.of([self.rows[k] for k in key]) if np.ndim(key) else self.rows[key]

    _is_mapped = _rows_are_alike = False
    interval = by_row(Estimate.interval)
    comparison_covariance = by_row(Estimate.comparison_covariance)
    significance = property(by_row(vars(Estimate)["significance"].fget))
    linearisation = property(by_row(vars(Estimate)["linearisation"].fget))

    @property
    def is_strict(self) -> bool:
        return self.rows[0].is_strict

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this batch has no {name!r}: ask one of its rows, result[k]")
