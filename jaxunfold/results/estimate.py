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
    """True events per bin, corrected for efficiency, with their covariance.

    An unmeasured bin has an infinite variance. The operations return new estimates, and carry along the
    covariance, the intervals, the smearing matrix and the breakdown by source.

    A batch, as from `unfold_each`, `fit_each` or `jax.vmap`, has a leading axis. `result[k]` is one of its rows, and
    a slice, a mask or a list gives a smaller batch. Its operations act on each row.

    Attributes:
        values: one for each of `bins`.
        covariance: None for a fit that is too large to hold one.
        covariance_kind: says which covariance it is.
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
        """The `assume` of `unfold`, or "" for other methods."""
        return self.labels.assume

    @property
    def converged(self) -> Bool[Array, ...] | bool:
        """False if the method failed, and the numbers are not to be used."""
        converged = self.record.converged
        return converged if isinstance(converged, jax.core.Tracer) or np.ndim(converged) else bool(converged)

    @property
    def unmeasured(self) -> Bool[Array, "... bin"]:
        """The bins that the detector sees hardly or not at all. Their value is zero unless a regularizer fills them."""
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
        """The roots of the variances."""
        return xp.sqrt(diagonal(self.full_covariance))

    @property
    def correlation(self) -> Float[Array, "... bin bin"]:
        """The correlation matrix. A bin that is unmeasured, or exactly known, correlates with no other."""
        scale = ratio(1.0, self.errors)
        correlation = finite_part(self.full_covariance) * scale[..., None] * scale[..., None, :]
        return xp.where(np.eye(scale.shape[-1], dtype=bool), 1.0, correlation)

    def covariance_of(self, matrix: Float[Array | Sparse, "row bin"]) -> Float[Array, "... row row"]:
        """The covariance of `matrix @ values`."""
        return transform_covariance(self._checked_matrix(matrix), self.full_covariance)

    def errors_of(self, bins: ArrayLike) -> Float[Array, " chosen"]:
        """The errors of the true bins with these numbers. For a fit without a Hessian each takes one linear solve."""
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
        """The lower and upper end of each bin's central interval, which holds the truth with the chance `level`."""
        if self.record.intervals is not None:
            return self.record.intervals.ends(self.values, self.errors, level)
        half = sigmas(level) * self.errors
        return self.values - half, self.values + half

    @property
    def significance(self) -> Float[Array, "... bin"]:
        """The evidence for any signal in each bin, in standard deviations; zero for a deficit."""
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
        """A posterior's draws of its nuisances, and of a sampled strength, by name."""
        return {}

    @property
    def draws(self) -> Float[Array, "chain draw bin"] | None:
        """A posterior's draws, or None."""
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
        """The goodness of fit: the chance of a larger deviance if the model is right."""
        return self.refolding.goodness.p_value

    def _by_nuisance(self, column: Callable[[FittedNuisances], Array | None]) -> dict[str, Array]:
        if self.record.nuisances is None:
            return {}
        if (numbers := column(self.record.nuisances)) is None:
            raise InputError(TOO_LARGE)
        return {label.name: numbers[..., k][()] for k, label in enumerate(self.labels.nuisances)}

    @property
    def nuisances(self) -> dict[str, Array]:
        """The value of each nuisance parameter, in its own units."""
        return self._by_nuisance(lambda fitted: fitted.values)

    @property
    def nuisance_errors(self) -> dict[str, Array]:
        """The error of each nuisance parameter, in its own units."""
        return self._by_nuisance(lambda fitted: fitted.errors)

    @property
    def pulls(self) -> dict[str, Array]:
        """Each nuisance's distance from its prior's centre, in the prior's standard deviations."""
        return self._by_nuisance(lambda fitted: (fitted.values - fitted.centres) / fitted.sigmas)

    @property
    def constraints(self) -> dict[str, Array]:
        """Each nuisance's error over its prior's standard deviation: below 1 where the counts constrain it."""
        return self._by_nuisance(lambda fitted: None if fitted.errors is None else fitted.errors / fitted.sigmas)

    @property
    def linearisation(self) -> Linearisation:
        """The record from which the smearing, the scatter and the breakdown follow."""
        return self.record.linearisation or Linearisation({"total": self.full_covariance}, scatter=self.covariance)

    @property
    def smearing(self) -> Float[Array, "bin bin"] | None:
        """d values / d truth: how the method mixes the true bins. A posterior has none."""
        return self.linearisation.smearing

    @property
    def smearing_offset(self) -> Float[Array, " bin"] | None:
        """To first order a truth unfolds, on average, to `smearing @ truth + smearing_offset`."""
        return self.linearisation.offset

    @property
    def effective_dof(self) -> Float[Array, ...] | None:
        """The trace of the smearing matrix."""
        return None if self.smearing is None else self.smearing.trace(axis1=-2, axis2=-1)

    def propagated(self) -> Float[Array, "bin bin"]:
        """The scatter of the values over experiments, without their bias; `covariance` if there is no other."""
        scatter = self.linearisation.scatter
        return self.full_covariance if scatter is None else scatter

    def comparison_covariance(self) -> Float[Array, "bin bin"]:
        """The covariance of the values less a smeared theory."""
        return self.propagated()

    def breakdown(self, by: str = "source") -> dict[str, Float[Array, "bin bin"]]:
        """Covariances that add up to `covariance`, by "source" or by "group".

        "statistical" is the scatter of the counts at fixed nuisances, and "regularisation" the bias that a prior or
        penalty allows. Counts with a covariance matrix have "input covariance", and zero for "statistical".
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
        """How the values move if a nuisance is one standard deviation higher. The squares make up `breakdown`."""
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
        """Each nuisance's shift of a `bin`, in that bin's errors. By default: the bin it moves most.

        The largest come first, but under a trace they are in the model's order.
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
        """Multiply by one factor, or by one for each bin. `quantity` names the outcome."""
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
        """Add one more source of error, shift' shift, such as `result.with_source("non-closure", bias)`.

        It is a nuisance that the counts do not constrain. Strict bounds grow by z times its error.

        Args:
            shift: one standard deviation, in the bins and units of `values`; or rows of independent shifts, which
                are named "name 1" and so on.
            covariance: in place of `shift`. The rows of its root become the shifts.
            group: the name under which `breakdown(by="group")` adds it to others.
        """
        return Derived.of(self, operations.with_source(self, name, shift, covariance, group))

    @at_once
    def density(self) -> Derived:
        """Divide by the bin widths (cell volumes in several dimensions).

        An open bin keeps all its events, and is taken to be as wide as its neighbour, as it is drawn.
        """
        return Derived.of(self, operations.density(self))

    @at_once
    def normalise(self) -> Derived:
        """Divide by the total of the measured bins, or by the integral of a density."""
        return Derived.of(self, operations.normalise(self))

    @at_once
    def rebin(self, *edges: BinsLike | Mapping[str, BinsLike]) -> Derived:
        """Merge bins. Give a binning, or one array of edges for each axis, chosen from the present edges.

        For species or joined results the edges serve all; a dict gives those of some, and the others keep theirs.
        """
        return Derived.of(self, operations.rebin(self, edges))

    @at_once
    def project(self, *axes: int | str) -> Derived:
        """Keep these axes, given by position or label, and sum over the others."""
        return Derived.of(self, operations.project(self, axes))

    @at_once
    def select(self, species: str) -> Estimate:
        """One species of a joint fit, or one of several joined results."""
        return Derived.of(self, operations.select(self, species))

    @by_row
    def combine(self) -> Derived:
        """The best linear unbiased mean of joined results that measure one spectrum, in equal bins and units.

        That is (U' C^-1 U)^-1 U' C^-1 values, where U repeats a spectrum for each part (Valassi, NIM A 500 (2003) 391).
        For these weights the nuisances' shifts are scaled to the mean, or a common factor would pull it down.
        """
        return Derived.of(self, operations.combine(self))

    @by_row
    def transform(
        self, function: Callable[[Array], Array], *, bins: BinsLike | None = None, quantity: str = "value"
    ) -> Derived:
        """Any JAX function of the values, such as a ratio or an asymmetry, with its errors to first order.

        A posterior's draws are transformed themselves.

        Args:
            bins: of the outcome. By default the present ones if there are as many, and otherwise numbers.
            quantity: names the outcome.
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
        """Divide by area, live time, solid angle and, if `per_width`, the bin widths.

        Args:
            area: one number (the area over which events were generated), one for each bin, or an `EffectiveArea`,
                whose errors are added. With a unit, it is converted to m2, `live_time` to s, and `solid_angle` to sr.
            same_losses: the values are already corrected for the response's efficiency. Where that is below one and
                `area` varies by bin, say whether `area` holds those losses too (True) or only others (False).
        """
        return Derived.of(self, operations.flux(self, area, live_time, solid_angle, per_width, same_losses))

    @by_row
    def compare(
        self, theory: CountsLike, covariance: ArrayLike | None = None, *, smear: bool = True, fitted_parameters: int = 0
    ) -> comparison.Comparison:
        """Test a theory: chi2 = r' (C + S T S')^-1 r, with r = values - S theory - `smearing_offset`.

        S is `smearing`, and C is `comparison_covariance()`.

        Args:
            theory: in the bins and units of `values`, as an array or a histogram.
            covariance: T, the theory's own, as a matrix or a vector of variances. By default, the variances of a
                histogram of weighted events.
            smear: False takes the theory as it is, with `covariance` for C. So does a result without `smearing`.
            fitted_parameters: how many of the theory's were fitted to these data.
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
        """Draw the spectrum; see `jaxunfold.plot.spectrum`."""
        from jaxunfold.plot import spectrum

        return spectrum(self, truth, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `jaxunfold.load` reads back."""
        from jaxunfold.io.storage import save

        save(self, path)

    def to_hist(self) -> hist.Hist:
        """A histogram of the values and their variances."""
        from jaxunfold.io.export import to_hist

        return to_hist(self)

    def to_pandas(self) -> pandas.DataFrame:
        """A table with a row for each bin."""
        from jaxunfold.io.export import to_pandas

        return to_pandas(self)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write a table with a row for each bin."""
        from jaxunfold.io.export import to_csv

        to_csv(self, path)

    def to_root(self, path: str | PathLike[str]) -> None:
        """Write the spectrum and its matrices as ROOT histograms."""
        from jaxunfold.io.export import to_root

        to_root(self, path)

    def to_hepdata(self, folder: str | PathLike[str], **options: Any) -> Path:
        """Write a HEPData submission; see `jaxunfold.io.to_hepdata`."""
        from jaxunfold.io.hepdata import to_hepdata

        return to_hepdata(self, folder, **options)

    def to_yoda(self, path: str | PathLike[str], analysis: str = "ANALYSIS", *, density: bool = True) -> None:
        """Write Rivet's reference data; see `jaxunfold.io.to_yoda`."""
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
