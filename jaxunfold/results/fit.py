"""The result of a fit."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, memoized, namespace, to_host
from jaxunfold._core.compiling import compiled
from jaxunfold._core.sparse import Sparse
from jaxunfold.errors import InputError, warn
from jaxunfold.model.model import Model
from jaxunfold.model.spectra.base import Bins
from jaxunfold.model.spectra.smooth import SmoothSpectrum
from jaxunfold.model.trial import Trial
from jaxunfold.results import uncertainty
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, add_variance, along_last_axis, sigmas, variances
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.outcome import Outcome
from jaxunfold.results.pulls import Pulls
from jaxunfold.solver import profile
from jaxunfold.solver.batching import map_batched
from jaxunfold.solver.newton import ADVICE, Status

# Splines that inflate the variance of a shape's parameter this much leave it without meaning.
DEGENERATE_INFLATION = 30.0
MOST_PROJECTIONS = 5_000


class Fit(Pulls, Estimate):
    """The minimum of a model's objective.

    `deviance` is twice the objective without the penalty. `expected` are the refolded counts. `params`
    and `parameter_covariance` are in the model's own parameters.
    """

    model: Model
    trial: Trial
    params: Array
    parameter_covariance: Array | None
    status: Array
    objective: Array
    deviance: Array
    fitted_dof: Array
    expected: Array
    effective_counts: Array

    @classmethod
    def of(cls, model: Model, trial: Trial, outcome: Outcome) -> "Fit":
        kind = "inverse Hessian" + (", on request" if model.hessian_free else "")
        numbers = {name: x[()] if isinstance(x, np.ndarray) else x for name, x in outcome._asdict().items()}
        return cls(bins=model.response.true_bins, covariance_kind=kind, model=model, trial=trial, **numbers)

    @property
    def converged(self) -> Array:
        converged = self.status == Status.CONVERGED.value
        return bool(converged) if isinstance(converged, np.bool_) else converged

    @property
    def counts(self) -> Array:
        return self.trial.measured.counts

    @property
    def goodness(self) -> Goodness:
        return Goodness(self.deviance, self.fitted_dof, self.effective_counts)

    @property
    def ndof(self) -> Array:
        """The reco bins in which anything is expected, less the degrees of freedom that were fitted."""
        return self.goodness.ndof

    @property
    def p_value(self) -> Array:
        """The goodness of fit: the chance of a larger deviance if the model is right."""
        return self.goodness.p_value

    @property
    def unmeasured(self) -> Array:
        """The true bins whose column of the response is zero."""
        return self.model.response.efficiency == 0

    @property
    def at_zero(self) -> Array:
        """The bins that the bound at zero holds; `interval` gives their upper limits."""
        bounded = self.model.spectrum.lower == 0
        return (self.values <= 0) & ~self.unmeasured & bounded

    @property
    def errors(self) -> Array:
        return namespace(self.covariance).sqrt(variances(self._held(self.covariance)))

    def _held(self, matrix: Array | None) -> Array:
        if matrix is None:
            raise InputError(
                "this fit is too large to hold a covariance: use errors_of(bins), covariance_of(matrix), "
                "project or rebin"
            )
        return matrix

    def errors_of(self, bins: ArrayLike) -> Array:
        """The errors of the true bins with these numbers. Without a Hessian each takes one linear solve."""
        size, bins = self.values.shape[-1], np.atleast_1d(bins)
        if bins.dtype.kind not in "iu" or bins.ndim != 1 or not ((-size <= bins) & (bins < size)).all():
            raise InputError(f"bins must be a list of bin numbers below {size}")
        chosen = Sparse(np.ones(len(bins)), np.arange(len(bins)), bins % size, (len(bins), size))
        return variances(self.covariance_of(chosen)) ** 0.5

    def covariance_of(self, matrix: Array | Sparse) -> Array:
        if self.covariance is not None:
            return super().covariance_of(matrix)
        matrix = self._checked_matrix(matrix)
        if matrix.shape[0] > MOST_PROJECTIONS:
            raise InputError(f"{matrix.shape[0]:,} errors at once are past the limit of {MOST_PROJECTIONS:,}")
        shared = (self.model.bare(), self._single(), self.params, matrix)
        covariance = map_batched(_covariance_row, shared, np.arange(matrix.shape[0]), lanes=1, progress="errors")
        if not is_traced(covariance) and np.isnan(covariance).any():
            warn(f"the errors could not be computed: {ADVICE[Status.SINGULAR]}")
        blind = self.unmeasured & (self.model.regularizer is None)
        blind = along_last_axis(matrix**2, 1.0 * blind) > 0
        return add_variance((covariance + covariance.T) / 2, namespace(blind).where(blind, np.inf, 0.0))

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        """`values` -+ z `errors`, cut at zero.

        A bin within its error of zero gets its upper end from the profile likelihood, at a rise of at
        least -ln(1 - level): with no counts that is the classical Poisson limit.
        """
        low, high = super().interval(level)
        spectrum, xp = self.model.spectrum, namespace(low)
        if not spectrum.nonnegative_values:
            return low, high
        if isinstance(spectrum, Bins):
            near = (self.values < self.errors) & xp.isfinite(self.errors) & xp.asarray(self.converged)[..., None]
            places = np.nonzero(near if xp is np else np.ones(near.shape))
            if len(places[0]):
                rise = max(sigmas(level) ** 2 / 2, -math.log1p(-level))
                toys = places[0] if self.trial.is_stacked else None
                limits = self._limits(toys, places[-1], np.ones(len(places[0])), rise)
                if xp is np:
                    high[places] = np.where(np.isnan(limits), high[places], limits)
                else:
                    high = jnp.where(near & ~jnp.isnan(limits.reshape(near.shape)), limits.reshape(near.shape), high)
        return xp.maximum(low, 0.0), high

    def profile_interval(self, level: float = ONE_SIGMA, nuisance: str | None = None) -> tuple[Array, Array]:
        """Where the objective, minimised over all else, rises by z^2 / 2: for each bin, or for one nuisance."""
        self._single()
        size, names = len(self.values), self.model.nuisance_names
        if nuisance is not None and nuisance not in names:
            raise InputError(f"the model has no nuisance {nuisance!r}, only {names}")
        which = np.arange(size) if nuisance is None else np.array([size + names.index(nuisance)])
        sides = np.repeat([-1.0, 1.0], len(which))
        limits = self._limits(None, np.tile(which, 2), sides, sigmas(level) ** 2 / 2)
        if not is_traced(limits) and np.isnan(limits).any():
            warn(f"{np.isnan(limits).sum()} of the profile's limits are NaN, since their fits failed")
        low, high = limits.reshape(2, -1) if nuisance is None else limits
        return low, high

    def _limits(self, toys: Array | None, which: Array, sides: Array, rise: float) -> Array:
        covariance = self._held(self.parameter_covariance)
        return profile.limits(self.model, self.trial, self.params, covariance, toys, which, sides, rise)

    def _by_nuisance(self, values: Array) -> dict[str, Array]:
        return {name: values[..., k][()] for k, name in enumerate(self.model.nuisance_names)}

    @property
    def nuisances(self) -> dict[str, Array]:
        """The fitted value of each nuisance parameter."""
        return self._by_nuisance(self.model.nuisances(self.params))

    @property
    def nuisance_errors(self) -> dict[str, Array]:
        standard = variances(self._held(self.parameter_covariance))[..., self.model.spectrum.size :] ** 0.5
        errors = zip(self._by_nuisance(standard).items(), self.model.priors, strict=True)
        return {name: error * prior.width for (name, error), prior in errors}

    @property
    def _shape_indices(self) -> np.ndarray:
        spectrum = self.model.spectrum
        return spectrum.shape_indices if isinstance(spectrum, SmoothSpectrum) else np.arange(0)

    @memoized
    def _shape(self) -> tuple[Array, Array]:
        """The shape's parameters, and their derivatives with respect to the model's."""
        if not len(self._shape_indices):
            raise InputError("this fit has no shape: that takes a Model with ShapedSplines")
        return to_host(_shape(self.model.spectrum, self.params))

    @property
    def shape_params(self) -> Array:
        """The fitted parameters of a `ShapedSplines` shape, species after species."""
        return self._shape[0]

    @property
    def shape_covariance(self) -> Array:
        return self._shape[1] @ self.parameter_covariance @ self._shape[1].mT

    @property
    def shape_is_degenerate(self) -> bool:
        """Whether the splines can mimic the shape, as when its tail holds few events.

        The spectrum is then still sound, but the shape's parameters mean little.
        """
        own = self._shape_indices
        if not len(own) or not self.converged:
            return False
        slopes, precision = self._shape[1][:, own], np.linalg.inv(self._held(self.parameter_covariance))
        alone = slopes @ np.linalg.solve(precision[own[:, None], own], slopes.T)
        return bool((variances(self.shape_covariance) > DEGENERATE_INFLATION * variances(alone)).any())

    def curve(self, x: ArrayLike) -> tuple[Array, Array]:
        """The density of a spline or shaped spectrum at x, and its error; [species, x] for several."""
        if not isinstance(self.model.spectrum, SmoothSpectrum):
            raise InputError("a binned spectrum has no curve: use density(), or a Model with Splines")
        self._single()
        points = as_floats("x", x)
        found = to_host(_curve(self.model.spectrum, self.params, self.parameter_covariance, points.ravel()))
        density, error = (each.reshape((*each.shape[:-1], *points.shape)) for each in found)
        return density, error

    def _single(self) -> Trial:
        if self.params.ndim > 1:
            raise InputError("this needs a single fit, not a stack of them")
        return self.trial

    @memoized
    def _linear(self) -> uncertainty.Linearization:
        self._held(self.covariance)
        return to_host(_linearize(self.model.bare(), self._single(), self.params))

    @property
    def smearing(self) -> Array:
        """d values / d truth: how the regularisation mixes the true bins."""
        return self._linear.smearing

    @property
    def smearing_offset(self) -> Array:
        """To first order a truth unfolds, on average, to `smearing @ truth + smearing_offset`."""
        return self._linear.offset

    @property
    def effective_dof(self) -> Array:
        """The trace of the smearing matrix."""
        return self.smearing.trace()

    def propagated(self) -> Array:
        """The sandwich covariance: the scatter of the values over experiments, without their bias.

        A bin that is at zero or unmeasured does not scatter to first order, and keeps its variance.
        """
        own = variances(self._held(self.covariance))
        xp = namespace(own)
        return add_variance(self._linear.propagated, xp.where(self.at_zero | xp.isinf(own), own, 0.0))

    def breakdown(self) -> dict[str, Array]:
        """Covariances that add up to `covariance`: "statistical", "simulation" and one for each nuisance.

        "statistical" is what remains with the nuisances fixed and an endless simulation.
        """
        covariance = self._held(self.parameter_covariance)
        shifts, simulation = to_host(_sources(self.model.bare(), self._single(), self.params, covariance))
        parts = {"simulation": simulation} if self.model.has_prediction_variance else {}
        for name, shift in zip(self.model.nuisance_names, shifts, strict=True):
            parts[f"{name} (nuisance)" if name in ("statistical", "simulation") else name] = shift[:, None] * shift
        return {"statistical": self.covariance - sum(parts.values()), **parts}

    def summary(self) -> dict[str, str]:
        if self.params.ndim > 1:
            return {"fits": f"{np.size(self.status)}, of which {np.sum(~self.converged)} failed"}
        status = "converged" if self.converged else f"FAILED: {ADVICE[Status(int(self.status))]}"
        facts = {
            "status": status,
            "regularizer": self.model.summary()["regularizer"],
            "goodness of fit": str(self.goodness),
            **super().summary(),
        }
        if self.trial.measured.left_out:
            facts["left out"] = f"{self.trial.measured.left_out:.6g} measured events outside the reco bins"
        if len(self._shape_indices):
            pairs = zip(self.shape_params, variances(self.shape_covariance) ** 0.5, strict=True)
            facts["shape"] = ", ".join(f"{value:.4g} +- {error:.2g}" for value, error in pairs)
            facts["shape"] += " (nearly degenerate with the splines)" * self.shape_is_degenerate
        for name, value in self.nuisances.items():
            error = "" if self.covariance is None else f" +- {self.nuisance_errors[name]:.2g}"
            facts[f"nuisance {name}"] = f"{value:.3g}{error}"
        return facts


@compiled
def _linearize(model: Model, trial: Trial, x: Array) -> uncertainty.Linearization:
    return uncertainty.linearize(trial.problem(model), x)


@compiled
def _sources(model: Model, trial: Trial, x: Array, covariance: Array) -> tuple[Array, Array]:
    return uncertainty.sources(trial.problem(model), x, covariance)


@compiled
def _shape(spectrum: SmoothSpectrum, x: Array) -> tuple[Array, Array]:
    def params(x: Array) -> Array:
        return spectrum.shape_params(x[: spectrum.size])

    return jnp.vectorize(lambda x: (params(x), jax.jacfwd(params)(x)), signature="(p)->(s),(s,p)")(x)


@compiled
def _curve(spectrum: SmoothSpectrum, x: Array, covariance: Array, points: Array) -> tuple[Array, Array]:
    jacobian = jax.jacfwd(lambda x: spectrum.density(x[: spectrum.size], points))(x)
    return spectrum.density(x[: spectrum.size], points), jnp.sqrt((jacobian @ covariance * jacobian).sum(axis=-1))


def _covariance_row(shared: Any, row: Array) -> Array:
    model, trial, x, matrix = shared
    weights = matrix.T @ (1.0 * (jnp.arange(matrix.shape[0]) == row))
    return matrix @ uncertainty.covariance_times(trial.problem(model), x, weights)
