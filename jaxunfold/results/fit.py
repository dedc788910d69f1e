"""The result of a fit."""

from __future__ import annotations

import abc
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Int,
    Sparse,
    add_diagonal,
    along_last_axis,
    as_floats,
    compiled,
    diagonal,
    diagonal_of,
    is_traced,
    memoized,
    name_bins,
    replace,
    square_root,
    warn,
    weigh,
    xp,
)
from jaxunfold.model import Experiment, Model, Problem, Spectrum
from jaxunfold.results.batches import at_once, by_row, stacked
from jaxunfold.results.estimate import TOO_LARGE, Estimate
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.intervals import LIMIT_LEVEL, ONE_SIGMA, Ends, sigmas
from jaxunfold.results.laplace import Laplace, fitted_dof, laplace, probed_dof
from jaxunfold.results.limits import Minima, bounded_interval, detected, limits, significance
from jaxunfold.results.linearisation import STATISTICAL, Linearisation, noise_of, unfitted_step
from jaxunfold.results.operations import with_unseen_flagged
from jaxunfold.results.propagation import Propagation, covariance_times, nuisance_errors, to_values, unfitted_counts
from jaxunfold.results.record import Labels, Record, Refolding
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.newton import ADVICE, Status

# Splines that inflate the variance of a shape's parameter this much leave it without meaning.
DEGENERATE_INFLATION = 30.0
# Their covariance takes 200 MB.
MOST_PROJECTIONS = 5_000
PROPAGATED = "propagated (no bias term)"


class Fitted(Estimate):
    """What a model gives for some counts.

    Attributes:
        model: fitted to the same counts, it gives this result again.
        status: how the search ended; see `converged`.
        objective: its value at the minimum.
    """

    # Compiled code leaves these two to `labelled`.
    model: Model = eqx.field(kw_only=True, default=None)
    experiment: Experiment = eqx.field(kw_only=True, default=None)
    status: Int[Array, ...]
    objective: Float[Array, ...]

    @abc.abstractmethod
    def labelled(self, model: Model, experiment: Experiment) -> Self:
        """What compiled code returned, with the bins, names and inputs that it does without."""

    @abc.abstractmethod
    def checked(self) -> Self:
        """Warns of all that is wrong with a concrete result."""

    @abc.abstractmethod
    def _linearised(self) -> tuple[Linearisation, Linearisation]:
        """The record of the whole covariance; and that of the scatter, with the gain."""

    def _rows(self, key: ArrayLike) -> Self:
        found = super()._rows(key)
        if found.values.ndim > 1:
            return found
        # A row's model is one that gives it again, with its own strength and off counts.
        own = found.experiment
        return replace(found, model=own.applied(found.model), experiment=Experiment(own.measured, None, {}))

    @memoized
    def linearisation(self) -> Linearisation:
        if (saved := self.record.linearisation) is not None and saved.scatter is not None:
            return saved
        own = diagonal(self.full_covariance)
        whole, found = self._linearised()
        # A bin that is at zero or unmeasured does not scatter to first order, and keeps its variance.
        missing = xp.where(self.at_zero | xp.isinf(own), own, 0.0) - diagonal(found.covariance())
        found = found.adding(STATISTICAL, add_diagonal(np.zeros(own.shape[-1:] * 2), xp.maximum(missing, 0.0)))
        whole = (found if self.covariance_kind == PROPAGATED else whole).named_for(self.model.likelihood)
        return whole._replace(gain=found.gain, smearing=found.smearing, offset=found.offset, scatter=found.covariance())

    def facts(self) -> dict[str, str]:
        facts = {"status": "converged" if self.converged else f"FAILED: {ADVICE[Status(int(self.status))]}"}
        if self.experiment.measured.left_out:
            facts["left out"] = f"{self.experiment.measured.left_out:.6g} measured events outside the reco bins"
        return facts


class Fit(Fitted):
    """The minimum of a model's objective, as `fit` and `Scan.best` return it.

    It has all that an `Estimate` has. Its `covariance` is the inverse of the exact Hessian, which allows for the bias
    of the penalty; `propagated()` is the scatter between experiments alone. `converged` is false where no minimum was
    found, or the data cannot tell some bins apart, and the printed result then says what to do.

    Attributes:
        model: the model that gives this result again, with the strength that a scan has chosen.
        status: how the search ended. 0: it converged; 1: it ran out of iterations; 2: no step lowered the objective;
            3: the objective is not finite; 4: the data cannot tell some bins or parameters apart.
        objective: its value at the minimum. Twice that, without the penalty, is the `deviance`.
        params: the model's own parameters: those of the spectrum, and then the profiled nuisances.
        parameter_covariance: that of `params`, or None for a fit that is too large to hold one.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> fit = ju.fit(ju.Model(response), [150, 150])
        >>> print(fit.converged, fit.values.round(), fit.expected.round())
        True [100. 200.] [150. 150.]
    """

    params: Float[Array, "... parameter"]
    parameter_covariance: Float[Array, "... parameter parameter"] | None

    @classmethod
    def at(cls, problem: Problem, x: Array, status: Array, normal: Laplace | None = None) -> Fit:
        """The numbers of the minimum x, in compiled code. Pass its `normal` approximation if that is at hand."""
        model = problem.model
        misfit = problem.misfit
        values = model.values(x)
        expected = model.expected(x)
        terms = problem.terms(x, expected)
        deviance = misfit.deviance(expected)
        statistic = deviance.value + 2 * terms.constraint
        covariance = errors = None
        if model.hessian_free:
            dof = probed_dof(problem, x)
        else:
            normal = normal or laplace(problem, x)
            propagation = Propagation(problem, x, normal)
            covariance = propagation.covariance()
            dof = fitted_dof(problem, x, normal)
            status = jnp.where((status == Status.CONVERGED) & normal.singular, Status.SINGULAR, status)
            errors = nuisance_errors(problem, normal)
            if propagation.unfitted is not None:
                linear = (misfit.information(expected), propagation.jacobian, normal.covariance)
                step, cost = unfitted_step(propagation.unfitted, misfit.slope(expected), *linear)
                moved = expected + (step if misfit.is_quadratic else jnp.maximum(step, -0.9 * jnp.abs(expected)))
                statistic = jnp.clip(misfit.deviance(moved).value + 2 * terms.constraint + cost, 0.0, statistic)
        variance = sum(map(diagonal_of, noise_of(model, misfit, values, expected).values()), jnp.zeros(()))
        record = Record(
            converged=status == Status.CONVERGED,
            refolding=Refolding(
                misfit.counts, misfit.total(expected), variance, Goodness.of(deviance._replace(value=statistic), dof)
            ),
            nuisances=model.sources.fitted(model.nuisances(x), errors),
        )
        kind = "inverse Hessian" + ", on request" * model.hessian_free
        return cls(values, covariance, None, kind, status, terms.total, x, normal and normal.covariance, record=record)

    def labelled(self, model: Model, experiment: Experiment) -> Self:
        unmeasured = model.efficiency == 0
        record = self.record._replace(
            unmeasured=unmeasured,
            at_zero=(self.values <= 0) & ~unmeasured & (model.spectrum.is_binned and model.spectrum.nonnegative_values),
            efficiency=model.efficiency,
            simulated=model.response.simulated,
            reco_bins=model.response.reco_bins,
            modes=model.modes,
        )
        named = replace(
            self,
            bins=model.bins,
            labels=Labels(nuisances=model.sources.labels),
            record=record,
            model=model,
            experiment=experiment,
            status=self.status[()],
            objective=self.objective[()],
        )
        return with_unseen_flagged(named, model.spectrum.profiles_limits) if model.spectrum.is_binned else named

    def checked(self) -> Self:
        if is_traced(self.status, self.record.unmeasured, self.refolding.goodness):
            return self
        if self.model.spectrum.is_binned and (blind := self.model.efficiency == 0).any():
            how = "nothing is known of it" if self.model.regularizer is None else "only the regularizer fills it"
            warn(f"true {name_bins(blind)} unmeasured: the response's column is zero, so {how}")
        self.refolding.goodness.warn_unless_good(self.status)
        return self

    def covariance_of(self, matrix: Float[Array | Sparse, "row bin"]) -> Float[Array, "... row row"]:
        if self.covariance is not None:
            return super().covariance_of(matrix)
        if self.values.ndim > 1:
            return stacked([row.covariance_of(matrix) for row in self])
        matrix = self._checked_matrix(matrix)
        if matrix.shape[0] > MOST_PROJECTIONS:
            raise InputError(f"{matrix.shape[0]:,} errors at once are past the limit of {MOST_PROJECTIONS:,}")
        shared = (self.model.bare, self.experiment, self.params, matrix)
        lanes = lanes_for(self.model.floats_per_fit)
        covariance = map_batched(_covariance_row, shared, np.arange(matrix.shape[0]), lanes=lanes, progress="errors")
        if not is_traced(covariance) and np.isnan(covariance).any():
            warn(f"the errors could not be computed: {ADVICE[Status.SINGULAR]}")
        blind = along_last_axis(matrix**2, 1.0 * (self.unmeasured & (self.model.regularizer is None))) > 0
        return add_diagonal((covariance + covariance.T) / 2, xp.where(blind, np.inf, 0.0))

    @property
    def _parameter_covariance(self) -> Float[Array, "... parameter parameter"]:
        if self.parameter_covariance is None:
            raise InputError(TOO_LARGE)
        return self.parameter_covariance

    @property
    def minima(self) -> Minima:
        parameter_errors = diagonal(self._parameter_covariance) ** 0.5
        converged = self.status == Status.CONVERGED
        return Minima(
            self.experiment, self.params, parameter_errors, self.values, self.errors, converged, self.record.efficiency
        )

    def interval(self, level: float = ONE_SIGMA) -> Ends:
        """Each bin's interval: the value plus or minus z errors, cut at zero, and reaching higher at few counts.

        A bin within one error of zero gets its upper end from the profile likelihood, at a rise of at least
        -ln(1 - level). With no counts, that is the classical Poisson limit. See "Intervals, significance and limits"
        in the manual for the cases in between.

        Args:
            level: the chance that the interval holds the truth. The default, 68.27%, has z = 1.

        Returns:
            The lower ends and the upper ends.

        Examples:
            >>> low, high = ju.fit(ju.Model(ju.Response(np.eye(2))), [0, 100]).interval(0.95)
            >>> print(low.round(1), high.round(1))
            [ 0.  80.4] [  3.  119.6]
        """
        return bounded_interval(self.model, self.minima, level)

    @memoized
    def significance(self) -> Float[Array, "... bin"]:
        """The root of twice the objective's rise, if each bin in turn is empty and all else is fitted again."""
        return significance(self.model, self.minima)

    @property
    def is_limit(self) -> Bool[Array, "... bin"]:
        # The upper ends, which may need a profile, have no say in this.
        measured = (self.errors > 0) & (self.errors < np.inf)
        return (
            ~detected(self.model, self.minima, sigmas(LIMIT_LEVEL)) & measured & self.model.spectrum.nonnegative_values
        )

    @by_row
    def profile_interval(self, level: float = ONE_SIGMA, nuisance: str | None = None) -> Ends:
        r"""The interval of the profile likelihood, for each bin or for one nuisance.

        It follows a likelihood that is not a parabola, at the cost of more fits. Its ends x are where

        $$
        \min_\theta F(x, \theta) - F_\mathrm{min} = \frac{z^2}{2}
        $$

        Here F is the objective, theta stands for all other parameters, and z is 1 at 68.27% and 1.96 at 95%. Sources
        that are not profiled are added in quadrature. An end whose fit fails is NaN, with a warning.

        Args:
            level: the chance that the interval holds the truth.
            nuisance: the name of a profiled nuisance, to get its interval in place of those of the bins.

        Returns:
            The lower ends and the upper ends.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> low, high = ju.fit(ju.Model(response), [150, 150]).profile_interval()
            >>> print(low.round(), high.round())
            [ 85. 182.] [116. 219.]
        """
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
        return (xp.maximum(low, 0.0) if self.model.spectrum.nonnegative_values else low), high

    def _profiled(self, which: Int[np.ndarray, " quantity"], z: float) -> Ends:
        found = limits(self.model, self.minima, None, np.tile(which, 2), np.repeat([-1.0, 1.0], len(which)), z**2 / 2)
        if not is_traced(found) and np.isnan(found).any():
            warn(f"{np.isnan(found).sum()} of the profile's limits are NaN, since their fits failed")
        return found[: len(which)], found[len(which) :]

    @memoized
    @at_once
    def _unfitted(self) -> _Shifts | None:
        model = self.model
        if not (len(model.sources.fixed) or model.likelihood.signed or model.sources.noise):
            return None
        if self.params.ndim == 1:
            return _unfitted_shifts(model.bare, (self.experiment, self.params))
        return map_batched(
            _unfitted_shifts, model.bare, (self.experiment, self.params), lanes=lanes_for(model.floats_per_fit)
        )

    def unfitted_shifts(self) -> Float[Array, "... source bin"] | None:
        """What one standard deviation of each source that is propagated, and not fitted, does to the values."""
        return None if self._unfitted is None else self._unfitted.values

    @property
    def _whole_parameter_covariance(self) -> Float[Array, "... parameter parameter"]:
        """With the sources that are not fitted."""
        shifts = self._unfitted
        return self._parameter_covariance + (0.0 if shifts is None else shifts.params.mT @ shifts.params)

    @by_row
    def _linearised(self) -> tuple[Linearisation, Linearisation]:
        return _linearise(self.model.bare, self.experiment, self.params)

    @memoized
    @at_once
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
        """The covariance of `shape_params`, with all systematics; zero for those that are frozen."""
        return self._shape[1] @ self._whole_parameter_covariance @ self._shape[1].mT

    def _by_shape_name(self, numbers: Float[Array, "... shape"]) -> dict[str, Array]:
        return {name: numbers[..., k][()] for k, name in enumerate(self.model.spectrum.shape_names)}

    @property
    def shape_values(self) -> dict[str, Array]:
        """`shape_params` by name. With several species a name starts with its species, as in "protons index"."""
        return self._by_shape_name(self.shape_params)

    @property
    def shape_errors(self) -> dict[str, Array]:
        """The error of each of `shape_values`, from the curvature at the minimum and with all systematics.

        Near a bound, quote `shape_intervals` instead.
        """
        return self._by_shape_name(square_root(diagonal(self.shape_covariance)))

    @by_row
    def shape_intervals(self, level: float = ONE_SIGMA) -> dict[str, Ends]:
        """The interval of the profile likelihood for each of `shape_values`, as in `profile_interval`.

        An interval stops at a bound, and is endless on a side where the counts set no limit. Sources that are not
        profiled are added in quadrature.

        Args:
            level: the chance that the interval holds the truth.

        Returns:
            The lower and the upper end, by name.

        Examples:
            The spectrum doubles from one bin to the next, so the slope is -ln 2 = -0.69.

            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, spectrum=ju.ShapedSplines(ju.shapes.Exponential(), [100, 0]))
            >>> print(np.round(ju.fit(model, [150, 150]).shape_intervals()["slope"], 2))
            [-0.92 -0.48]
        """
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

        The spectrum is then still sound, but the shape's parameters mean little, and the printed result says so.
        """
        own = self.model.spectrum.shape_indices
        if not len(own) or len(own) == self.model.spectrum.size or not self.converged:
            return False
        slopes = self._shape[1][:, own]
        precision = np.linalg.inv(self._parameter_covariance)
        conditional = slopes @ np.linalg.solve(precision[own[:, None], own], slopes.T)
        together = self._shape[1] @ self._parameter_covariance @ self._shape[1].T
        return bool((diagonal(together) > DEGENERATE_INFLATION * diagonal(conditional)).any())

    @by_row
    def curve(self, x: ArrayLike) -> tuple[Float[Array, "... point"], Float[Array, "... point"]]:
        """The fitted density of a `Splines` or `ShapedSplines` spectrum at any points, with its error.

        The errors in a tail are only as good as the shape that continues it.

        Args:
            x: the points on the true axis.

        Returns:
            The density, in events per unit of x, and its error. With several species, each is `[species, x]`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> model = ju.Model(response, spectrum=ju.ShapedSplines(ju.shapes.Exponential(), [100, 0]))
            >>> density, error = ju.fit(model, [150, 150]).curve([0.5, 1.5])
            >>> print(density.round(), error.round())
            [ 98. 196.] [16. 16.]
        """
        points = as_floats("x", x, unit=self.model.response.true_bins.axis_units[0], per_bin=False)
        found = _curve(self.model.spectrum, self.params, self._whole_parameter_covariance, points.ravel())
        density, error = (each.reshape((*each.shape[:-1], *points.shape)) for each in found)
        return density, error

    def facts(self) -> dict[str, str]:
        facts = super().facts()
        facts["regularizer"] = self.model.summary()["regularizer"]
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
def _linearise(model: Model, experiment: Experiment, x: Array) -> tuple[Linearisation, Linearisation]:
    problem = experiment.problem(model)
    propagation = Propagation(problem, x, laplace(problem, x))
    return propagation.by_source(), propagation.scatter()


@compiled
def _unfitted_shifts(model: Model, minimum: tuple[Experiment, Array]) -> _Shifts | None:
    experiment, x = minimum
    problem = experiment.problem(model)
    expected = problem.model.expected(x)
    if (unfitted := unfitted_counts(problem, x, expected)) is None:
        return None
    pulls = problem.jacobian(x).T @ weigh(problem.misfit.information(expected), unfitted.T)
    shifts = -laplace(problem, x).covariance @ pulls
    return _Shifts(to_values(problem, x, shifts).T, shifts.T)


@compiled
def _shape(spectrum: Spectrum, x: Array) -> tuple[Array, Array]:
    def params(x: Array) -> Array:
        return spectrum.shape_params(x[: spectrum.size])

    return jnp.vectorize(lambda x: (params(x), jax.jacfwd(params)(x)), signature="(p)->(s),(s,p)")(x)


@compiled
def _curve(spectrum: Spectrum, x: Array, covariance: Array, points: Array) -> tuple[Array, Array]:
    jacobian = jax.jacfwd(lambda x: spectrum.density(x[: spectrum.size], points))(x)
    return spectrum.density(x[: spectrum.size], points), jnp.sqrt((jacobian @ covariance * jacobian).sum(axis=-1))


def _covariance_row(shared: tuple[Model, Experiment, Array, Array | Sparse], row: Array) -> Array:
    model, experiment, x, matrix = shared
    weights = matrix.T @ (1.0 * (jnp.arange(matrix.shape[0]) == row))
    return matrix @ covariance_times(experiment.problem(model), x, weights)
