"""The result of `unfold`."""

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, name_bins
from jaxunfold.detector.measured import Measured
from jaxunfold.detector.response import Response
from jaxunfold.methods.unfold.averaging import Average
from jaxunfold.model.likelihoods import Poisson
from jaxunfold.model.model import Model
from jaxunfold.model.systematics.priors import Prior
from jaxunfold.results.estimate import ONE_SIGMA, Estimate, sigmas, variances
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.pulls import Pulls


class Unfolding(Pulls, Estimate):
    """The posterior of a spectrum, averaged over smoothness priors.

    `values` are medians, and `interval` gives quantiles, which are lopsided where events are few.
    `response` is on the bins of the result. `model` holds the response as it was given and the most
    probable prior, for `fit`, `scan` and `sample`; alone, that prior leaves out the doubt about its choice.
    """

    model: Model
    response: Response
    measured: Measured
    average: Average
    fitted_bins: int = eqx.field(static=True)

    @property
    def counts(self) -> Array:
        return self.measured.counts

    @property
    def expected(self) -> Array:
        """The refolded counts, background included."""
        return self.average.expected

    @property
    def weights(self) -> Array:
        """The probability of each prior, given the counts."""
        return self.average.weights

    @property
    def failures(self) -> Array:
        """The number of priors whose fit failed, and which were left out."""
        return self.average.failures

    @property
    def converged(self) -> Array:
        """False if the fit failed under more than half of the priors."""
        converged = (2 * self.failures <= self.weights.shape[-1]) & np.isfinite(self.errors).all(axis=-1)
        return converged if converged.ndim else bool(converged)

    @property
    def unmeasured(self) -> Array:
        """The true bins whose column of the response is zero. Only the priors fill them."""
        return self.response.efficiency == 0

    @property
    def at_zero(self) -> Array:
        """All measured bins if the counts show no signal at one standard deviation, else none."""
        return (self.average.significance < 1)[..., None] & ~self.unmeasured

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        """Central quantiles. They start at zero where, at this level, the counts allow no signal at all.

        With no counts nothing shows the spectrum's shape, so each bin has at least its own Poisson limit.
        """
        absent = self.average.significance < sigmas(level)
        low, high = self.average.mixture.quantiles(0.5 - level / 2, 0.5 + level / 2)
        empty = ~self.counts.any(axis=-1) & isinstance(self.model.likelihood, Poisson)
        limit = -np.log1p(-level) / np.where(self.unmeasured, np.inf, self.response.efficiency)
        return np.where(absent[..., None], 0.0, low), np.maximum(high, empty[..., None] * limit)

    @property
    def deviance(self) -> Array:
        return self.average.deviance

    @property
    def goodness(self) -> Goodness:
        return Goodness(self.deviance, self.average.fitted_dof, self.average.effective_counts)

    @property
    def ndof(self) -> Array:
        """The reco bins in which anything is expected, less the degrees of freedom that were fitted."""
        return self.goodness.ndof

    @property
    def p_value(self) -> Array:
        """The goodness of fit: the chance of a larger deviance if the response is right."""
        return self.goodness.p_value

    @property
    def smearing(self) -> Array:
        """d values / d truth, with the priors' weights held fixed."""
        return self.average.smearing

    @property
    def smearing_offset(self) -> Array:
        """To first order a truth unfolds, on average, to `smearing @ truth + smearing_offset`."""
        return self.average.smearing_offset

    @property
    def effective_dof(self) -> Array:
        """The trace of the smearing matrix."""
        return self.smearing.trace(axis1=-2, axis2=-1)

    def propagated(self) -> Array:
        """The scatter of the values over experiments, with the priors' weights fixed and without bias."""
        return self.average.scatter

    def _per_nuisance(self, standard: Array) -> list[tuple[str, Prior, Array]]:
        named = zip(self.model.nuisance_names, self.model.priors, np.moveaxis(standard, -1, 0), strict=True)
        return [(name, prior, each * prior.width) for name, prior, each in named]

    @property
    def nuisances(self) -> dict[str, Array]:
        """The mean of each nuisance parameter."""
        moves = self._per_nuisance(self.average.standard_nuisances)
        return {name: prior.centre + move for name, prior, move in moves}

    @property
    def nuisance_errors(self) -> dict[str, Array]:
        errors = self._per_nuisance(variances(self.average.nuisance_covariance) ** 0.5)
        return {name: error for name, _, error in errors}

    def breakdown(self) -> dict[str, Array]:
        """Covariances that add up to `covariance`.

        "choice of prior" is the spread between the priors, and "bin width" the doubt about the shape inside
        a bin. Then come "simulation" and each nuisance. "statistical" is what remains.
        """
        average = self.average
        parts = {"choice of prior": average.prior_covariance}
        if average.width_shift is not None:
            parts["bin width"] = _square(average.width_shift)
        if average.simulation_covariance is not None:
            parts["simulation"] = average.simulation_covariance
        for k, name in enumerate(self.model.nuisance_names):
            label = f"{name} (nuisance)" if name in ("statistical", *parts) else name
            parts[label] = _square(average.nuisance_shifts[..., k, :])
        return {"statistical": self.covariance - sum(parts.values()), **parts}

    def summary(self) -> dict[str, str]:
        if self.values.ndim > 1:
            return {"unfoldings": f"{len(self.values)}, of which {np.sum(~self.converged)} failed"}
        priors, failures = len(self.weights), int(self.failures)
        status = "converged" if self.converged else "FAILED"
        chosen = getattr(self.model.regularizer, "description", "")
        fit = str(self.goodness)
        facts = {
            "status": status + f"; {failures} of {priors} fits failed and were left out" * (failures > 0),
            "priors": f"{priors}, of which about {1 / np.sum(self.weights**2):.0f} share the weight",
            "most probable": f"{self.weights.max():.0%}: {chosen}",
            "effective dof": f"{self.effective_dof:.1f}",
            "goodness of fit": fit,
            **super().summary(),
        }
        if self.fitted_bins != len(self.values):
            facts["fitted on"] = f"{self.fitted_bins} true bins"
        if self.unmeasured.any():
            facts["unmeasured"] = f"true {name_bins(self.unmeasured)}, which only the priors fill"
        if self.measured.left_out:
            facts["left out"] = f"{self.measured.left_out:.6g} measured events outside the reco bins"
        for (name, value), error in zip(self.nuisances.items(), self.nuisance_errors.values(), strict=True):
            facts[f"nuisance {name}"] = f"{value:.3g} +- {error:.2g}"
        return facts


def _square(shift: Array) -> Array:
    return shift[..., None] * shift[..., None, :]
