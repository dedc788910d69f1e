"""The result of a fit."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, assembled, is_traced, memoized, namespace
from jaxunfold._core.compiling import compiled
from jaxunfold._core.linalg import weigh
from jaxunfold._core.sparse import Sparse
from jaxunfold.errors import InputError, warn
from jaxunfold.model.model import Model
from jaxunfold.model.spectra.base import Spectrum
from jaxunfold.model.trial import Trial
from jaxunfold.results import laplace
from jaxunfold.results.covariances import (
    LIMIT_LEVEL,
    ONE_SIGMA,
    add_variance,
    along_last_axis,
    sigmas,
    square_root,
    variances,
)
from jaxunfold.results.estimate import TOO_LARGE, Estimate
from jaxunfold.results.intervals import Ends
from jaxunfold.results.limits import Minima, bounded_interval, limits
from jaxunfold.results.linearisation import Linearisation
from jaxunfold.results.outcome import Outcome
from jaxunfold.results.record import FittedNuisances, Labels, Record, Refolding
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.newton import ADVICE, Status

# Splines that inflate the variance of a shape's parameter this much leave it without meaning.
DEGENERATE_INFLATION = 30.0
# Their covariance takes 200 MB.
MOST_PROJECTIONS = 5_000


class Fit(Estimate):
    """The minimum of a model's objective.

    Attributes:
        model: fitted to the same counts, it gives this result again.
        params: the model's own parameters, with their `parameter_covariance`.
        status: how the search ended; see `converged`.
        objective: its value at the minimum.
    """

    model: Model
    trial: Trial
    params: Float[Array, "... parameter"]
    parameter_covariance: Float[Array, "... parameter parameter"] | None
    status: Int[Array, ...]
    objective: Float[Array, ...]

    @classmethod
    def of(cls, model: Model, trial: Trial, found: Outcome) -> Fit:
        sources = model.sources
        reporting = model.spectrum.reporting
        efficiency = model.efficiency if reporting is None else reporting.folding.sum(axis=0)
        unmeasured = efficiency == 0 if reporting is None else reporting.unmeasured
        empty = found.values <= 0
        if found.intervals is not None and found.covariance is not None:
            empty = empty | (found.intervals.significance(found.values, variances(found.covariance) ** 0.5) == 0)
        nuisances = None
        if sources.size:
            errors = None if found.nuisance_errors is None else found.nuisance_errors * sources.widths
            spreads = sources.widths * sources.spread
            nuisances = FittedNuisances(model.nuisances(found.params), errors, sources.centres, spreads)
        record = Record(
            converged=found.status == Status.CONVERGED.value,
            unmeasured=unmeasured,
            at_zero=empty
            & ~unmeasured
            & (reporting is not None or (model.spectrum.is_binned and model.spectrum.nonnegative_values)),
            efficiency=efficiency,
            refolding=Refolding(trial.measured.counts, found.expected, found.variance, found.goodness),
            reco_bins=model.response.reco_bins,
            nuisances=nuisances,
            intervals=found.intervals,
        )
        assume = model.spectrum.assumption
        kind = "inverse Hessian" + ", on request" * model.hessian_free
        return assembled(
            cls,
            values=found.values,
            covariance=found.covariance,
            bins=model.bins,
            covariance_kind="scatter, and the bias that the assumption allows" if assume else kind,
            labels=Labels("Unfolding" if assume else "", assume=assume, nuisances=sources.labels),
            record=record,
            model=model,
            trial=trial,
            params=found.params,
            parameter_covariance=found.parameter_covariance,
            status=found.status[()],
            objective=found.objective[()],
        )

    def errors_of(self, bins: ArrayLike) -> Float[Array, " chosen"]:
        """The errors of the true bins with these numbers. Without a Hessian each takes one linear solve."""
        size = self.values.shape[-1]
        numbers = np.atleast_1d(bins)
        if numbers.dtype.kind not in "iu" or numbers.ndim != 1 or not ((-size <= numbers) & (numbers < size)).all():
            raise InputError(f"bins must be a list of bin numbers below {size}")
        chosen = Sparse(np.ones(len(numbers)), np.arange(len(numbers)), numbers % size, (len(numbers), size))
        return variances(self.covariance_of(chosen)) ** 0.5

    def covariance_of(self, matrix: Float[Array | Sparse, "row bin"]) -> Float[Array, "... row row"]:
        if self.covariance is not None:
            return super().covariance_of(matrix)
        matrix = self._checked_matrix(matrix)
        if matrix.shape[0] > MOST_PROJECTIONS:
            raise InputError(f"{matrix.shape[0]:,} errors at once are past the limit of {MOST_PROJECTIONS:,}")
        shared = (self.model.bare, self._single(), self.params, matrix)
        lanes = lanes_for(self.model.floats_per_fit)
        covariance = map_batched(_covariance_row, shared, np.arange(matrix.shape[0]), lanes=lanes, progress="errors")
        if not is_traced(covariance) and np.isnan(covariance).any():
            warn(f"the errors could not be computed: {ADVICE[Status.SINGULAR]}")
        blind = along_last_axis(matrix**2, 1.0 * (self.unmeasured & (self.model.regularizer is None))) > 0
        return add_variance((covariance + covariance.T) / 2, namespace(blind).where(blind, np.inf, 0.0))

    @property
    def _parameter_covariance(self) -> Float[Array, "... parameter parameter"]:
        if self.parameter_covariance is None:
            raise InputError(TOO_LARGE)
        return self.parameter_covariance

    @property
    def _minima(self) -> Minima:
        parameter_errors = variances(self._parameter_covariance) ** 0.5
        converged = namespace(self.status).asarray(self.converged)
        return Minima(self.trial, self.params, parameter_errors, self.values, self.errors, converged)

    def interval(self, level: float = ONE_SIGMA) -> Ends:
        """As for any result. A model of your own gives `values` -+ z `errors`, cut at zero.

        A bin within its error of zero then gets its upper end from the profile likelihood.
        """
        if self.record.intervals is not None:
            return super().interval(level)
        return bounded_interval(self.model, self._minima, level)

    @property
    def is_limit(self) -> Bool[Array, "... bin"]:
        if self.record.intervals is not None:
            return super().is_limit
        # The upper ends, which may need a profile, have no say in this.
        measured = (self.errors > 0) & (self.errors < np.inf)
        return (self.values <= sigmas(LIMIT_LEVEL) * self.errors) & measured & self.model.spectrum.nonnegative_values

    def profile_interval(self, level: float = ONE_SIGMA, nuisance: str | None = None) -> Ends:
        """Where the objective, minimised over all else, rises by z^2 / 2: for each bin, or for one `nuisance`.

        Sources that are not profiled are added in quadrature.
        """
        self._single()
        if self.assume:
            raise InputError("the intervals of unfold follow the counts' skew already: use interval(level)")
        size = len(self.values)
        z = sigmas(level)
        names = [self.model.nuisance_names[k] for k in self.model.sources.free]
        if nuisance is not None and nuisance not in names:
            raise InputError(f"the model has no nuisance {nuisance!r} that it profiles, only {tuple(names)}")
        which = np.arange(size) if nuisance is None else np.array([size + names.index(nuisance)])
        low, high = self._profiled(which, z)
        if nuisance is not None:
            return low[0], high[0]
        if (shifts := self.unfitted_shifts()) is None:
            return low, high
        low, high = _widened(self.values, (low, high), z * shifts)
        return (namespace(low).maximum(low, 0.0) if self.model.spectrum.nonnegative_values else low), high

    def _profiled(self, which: Int[np.ndarray, " quantity"], z: float) -> Ends:
        found = limits(self.model, self._minima, None, np.tile(which, 2), np.repeat([-1.0, 1.0], len(which)), z**2 / 2)
        if not is_traced(found) and np.isnan(found).any():
            warn(f"{np.isnan(found).sum()} of the profile's limits are NaN, since their fits failed")
        return found[: len(which)], found[len(which) :]

    @memoized
    def _unfitted(self) -> _Shifts | None:
        model = self.model
        if not (len(model.sources.fixed) or model.likelihood.signed or self.assume):
            return None
        if self.params.ndim == 1:
            return _unfitted_shifts(model.bare, (self.trial, self.params))
        return map_batched(
            _unfitted_shifts, model.bare, (self.trial, self.params), lanes=lanes_for(model.floats_per_fit)
        )

    def unfitted_shifts(self) -> Float[Array, "... source bin"] | None:
        """What one standard deviation of each source that is propagated, and not fitted, does to the values."""
        return None if self._unfitted is None else self._unfitted.values

    @property
    def _whole_parameter_covariance(self) -> Float[Array, "... parameter parameter"]:
        """With the sources that are not fitted."""
        shifts = self._unfitted
        return self._parameter_covariance + (0.0 if shifts is None else shifts.params.mT @ shifts.params)

    @memoized
    def linearisation(self) -> Linearisation:
        own = variances(self.full_covariance)
        found = _linearise(self.model.bare, self._single(), self.params, self.values)
        assert found.scatter is not None
        xp = namespace(own, found)
        # A bin that is at zero or unmeasured does not scatter to first order, and keeps its variance.
        least = xp.where(self.at_zero | xp.isinf(own), own, 0.0)
        return found._replace(scatter=add_variance(found.scatter, xp.maximum(least - variances(found.scatter), 0.0)))

    @memoized
    def _shape(self) -> tuple[Array, Array]:
        """The shape's parameters, and their derivatives with respect to the model's."""
        if not self.model.spectrum.shape_names:
            raise InputError("this fit has no shape: that takes a Model with ShapedSplines")
        return _shape(self.model.spectrum, self.params)

    @property
    def shape_params(self) -> Float[Array, "... shape"]:
        """The fitted parameters of a `ShapedSplines` shape, species after species."""
        return self._shape[0]

    @property
    def shape_covariance(self) -> Float[Array, "... shape shape"]:
        """That of `shape_params`, with all systematics; zero for those that are frozen."""
        return self._shape[1] @ self._whole_parameter_covariance @ self._shape[1].mT

    def _by_shape_name(self, numbers: Float[Array, "... shape"]) -> dict[str, Array]:
        return {name: numbers[..., k][()] for k, name in enumerate(self.model.spectrum.shape_names)}

    @property
    def shape_values(self) -> dict[str, Array]:
        """`shape_params` by name. With several species, a name starts with that of its species."""
        return self._by_shape_name(self.shape_params)

    @property
    def shape_errors(self) -> dict[str, Array]:
        """The error of each of `shape_values`, from the curvature at the minimum."""
        return self._by_shape_name(square_root(variances(self.shape_covariance)))

    def shape_intervals(self, level: float = ONE_SIGMA) -> dict[str, Ends]:
        """For each of `shape_values`, where the objective, minimised over all else, has risen by z^2 / 2.

        An interval stops at a bound, and is endless on a side where the counts set no limit. Sources that are not
        profiled are added in quadrature.
        """
        self._single()
        values, slopes = self._shape
        z = sigmas(level)
        low, high = self._profiled(len(self.values) + len(self.model.sources.free) + np.arange(len(values)), z)
        if (shifts := self._unfitted) is not None:
            low, high = _widened(values, (low, high), z * shifts.params @ slopes.T)
            least, most = self.model.spectrum.shape_bounds
            low, high = low.clip(min=least), high.clip(max=most)
        return {name: (low[k], high[k]) for k, name in enumerate(self.model.spectrum.shape_names)}

    @property
    def shape_is_degenerate(self) -> bool:
        """Whether the splines can mimic the shape, as when its tail holds few events.

        The spectrum is then still sound, but the shape's parameters mean little.
        """
        own = self.model.spectrum.shape_indices
        if not len(own) or len(own) == self.model.spectrum.size or not self.converged:
            return False
        slopes = self._shape[1][:, own]
        precision = np.linalg.inv(self._parameter_covariance)
        alone = slopes @ np.linalg.solve(precision[own[:, None], own], slopes.T)
        together = self._shape[1] @ self._parameter_covariance @ self._shape[1].T
        return bool((variances(together) > DEGENERATE_INFLATION * variances(alone)).any())

    def curve(self, x: ArrayLike) -> tuple[Float[Array, "... point"], Float[Array, "... point"]]:
        """The density of a spline or shaped spectrum at x, and its error; [species, x] for several."""
        self._single()
        points = as_floats("x", x, unit=self.model.response.true_bins.axis_units[0], per_bin=False)
        found = _curve(self.model.spectrum, self.params, self._whole_parameter_covariance, points.ravel())
        density, error = (each.reshape((*each.shape[:-1], *points.shape)) for each in found)
        return density, error

    def _single(self) -> Trial:
        if self.params.ndim > 1:
            raise InputError("this needs a single fit, not a stack of them")
        return self.trial

    def facts(self) -> dict[str, str]:
        if self.params.ndim > 1:
            return {"fits": f"{np.size(self.status)}, of which {np.sum(self.status != Status.CONVERGED)} failed"}
        facts = {"status": "converged" if self.converged else f"FAILED: {ADVICE[Status(int(self.status))]}"}
        if not self.assume:
            facts["regularizer"] = self.model.summary()["regularizer"]
        if self.trial.measured.left_out:
            facts["left out"] = f"{self.trial.measured.left_out:.6g} measured events outside the reco bins"
        return facts | self._shape_facts() if self.model.spectrum.shape_names else facts

    def _shape_facts(self) -> dict[str, str]:
        facts = {"shape": "nearly degenerate with the splines"} if self.shape_is_degenerate else {}
        errors = self.shape_errors
        bounds = self.model.spectrum.shape_bounds.T
        for (name, value), slopes, ends in zip(self.shape_values.items(), self._shape[1], bounds, strict=True):
            error = f" +- {errors[name]:.2g}" + " (at its bound)" * (value in ends)
            facts[f"shape {name}"] = f"{value:.4g}" + (error if slopes.any() else " (frozen)")
        return facts


class _Shifts(NamedTuple):
    """What one standard deviation of each source that is not fitted does."""

    values: Float[Array, "... source bin"]
    params: Float[Array, "... source parameter"]


def _widened(centre: Float[Array, " quantity"], ends: Ends, shifts: Float[Array, "source quantity"]) -> Ends:
    """With the shifts added in quadrature on both sides."""
    down, up = (((end - centre) ** 2 + (shifts**2).sum(axis=0)) ** 0.5 for end in ends)
    return centre - down, centre + up


@compiled
def _linearise(model: Model, trial: Trial, x: Array, values: Array) -> Linearisation:
    return laplace.linearise(trial.problem(model), x, values)


@compiled
def _unfitted_shifts(model: Model, minimum: tuple[Trial, Array]) -> _Shifts | None:
    trial, x = minimum
    problem = trial.problem(model)
    expected = problem.model.expected(x)
    if (unfitted := laplace.unfitted_counts(problem, x, expected)) is None:
        return None
    pulls = problem.jacobian(x).T @ weigh(problem.misfit.information(expected), unfitted.T)
    shifts = -laplace.laplace(problem, x).covariance @ pulls
    return _Shifts(laplace.to_reported(problem, x, shifts).T, shifts.T)


@compiled
def _shape(spectrum: Spectrum, x: Array) -> tuple[Array, Array]:
    def params(x: Array) -> Array:
        return spectrum.shape_params(x[: spectrum.size])

    return jnp.vectorize(lambda x: (params(x), jax.jacfwd(params)(x)), signature="(p)->(s),(s,p)")(x)


@compiled
def _curve(spectrum: Spectrum, x: Array, covariance: Array, points: Array) -> tuple[Array, Array]:
    jacobian = jax.jacfwd(lambda x: spectrum.density(x[: spectrum.size], points))(x)
    return spectrum.density(x[: spectrum.size], points), jnp.sqrt((jacobian @ covariance * jacobian).sum(axis=-1))


def _covariance_row(shared: tuple[Model, Trial, Array, Array | Sparse], row: Array) -> Array:
    model, trial, x, matrix = shared
    weights = matrix.T @ (1.0 * (jnp.arange(matrix.shape[0]) == row))
    return matrix @ laplace.covariance_times(trial.problem(model), x, weights)
