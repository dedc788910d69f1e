"""Combines the fits under many priors into one spectrum with its uncertainty."""

from typing import NamedTuple

import jax
import numpy as np

from jaxunfold._core.arrays import Array, replace
from jaxunfold.methods.unfold import skew
from jaxunfold.methods.unfold.components import Common, Components
from jaxunfold.methods.unfold.mixture import Mixture
from jaxunfold.methods.unfold.wide_bins import Borders
from jaxunfold.model.likelihoods import weigh
from jaxunfold.model.model import Model
from jaxunfold.results.estimate import ONE_SIGMA, variances
from jaxunfold.results.uncertainty import FLAT_PRIOR_PRECISION

# No prior of the family is the truth, so the evidence is trusted a little less than fully.
EVIDENCE_POWER = 0.9
MOST_COMPONENTS, LEAST_WEIGHT = 40, 1e-3
# Real counts have the wide-bin bias, and counts folded with the matrix itself do not. With this much of
# it taken off the values, and this much added to the errors, the intervals hold for both.
BIAS_REMOVED, BIAS_DOUBTED, LARGEST_BIAS = 0.6, 0.6, 0.3
# In the covariance, no prior counts as further off than this many half-widths of the 68% interval.
FURTHEST = 4.0


class Average(NamedTuple):
    """The numbers of one unfolding. `weights` has an entry for each prior; nuisances are standard."""

    values: Array
    covariance: Array
    mixture: Mixture
    weights: Array
    failures: Array
    expected: Array
    effective_counts: Array
    deviance: Array
    fitted_dof: Array
    significance: Array
    smearing: Array
    smearing_offset: Array
    scatter: Array
    standard_nuisances: Array
    nuisance_covariance: Array
    nuisance_shifts: Array
    simulation_covariance: Array | None
    prior_covariance: Array
    width_shift: Array | None


class _Posteriors(NamedTuple):
    """The reported bins under each prior. `coupling` is their covariance with x; `gain` is d / d counts."""

    mixture: Mixture
    covariance: Array
    coupling: Array
    gain: Array
    width_shift: Array | None


class Averager(NamedTuple):
    """`model` is on the bins that are fitted; `report`, unless None, sums them into those of the result."""

    model: Model
    log_weights: Array
    report: Array | None
    borders: Borders | None

    def __call__(self, components: Components, common: Common, counts: Array) -> Average:
        all_weights, kept = self._weights(components.log_evidence)
        weights, fits = all_weights[kept], jax.tree.map(lambda leaf: leaf[kept], components)
        model, size = self.model, self.model.spectrum.size

        def mean(each: Array) -> Array:
            return (weights @ each.reshape(len(weights), -1)).reshape(each.shape[1:])

        noise = common.covariance if fits.variance is None else mean(fits.variance)
        each = self._posteriors(weights, fits, noise)
        low, values, high = each.mixture.quantiles(0.5 - ONE_SIGMA / 2, 0.5, 0.5 + ONE_SIGMA / 2)
        stretch, distance = _fair_shares(each.mixture, values, (high - low) / 2)
        prior_covariance = distance.T * weights @ distance
        cut = np.minimum(stretch, 1.0)[..., None]
        gain, fitted, deviance = mean(each.gain * cut), mean(fits.values), mean(fits.deviance)

        nuisances, within = fits.x[:, size:], mean(fits.covariance[:, size:, size:])
        apart, whiten = nuisances - mean(nuisances), _inverse_root(within)
        # Shifts whose squares add up to what fixing all nuisances would remove, shared out symmetrically.
        shifts, simulation = mean(each.coupling[..., size:] * cut) @ whiten, None
        if model.has_prediction_variance:
            held = gain - shifts @ whiten @ mean(fits.covariance[:, size:] @ fits.weighted.mT)
            simulation = self.model.simulation_covariance(fitted, held)
        moves = gain @ mean(fits.jacobian[..., size:]) / np.where(model.flat, FLAT_PRIOR_PRECISION, 1) ** 0.5
        smearing, unreported = self._smearing(gain @ common.matrix, fitted)
        expected = mean(fits.expected)
        return Average(
            values=values,
            covariance=mean(each.covariance * stretch[..., None] * stretch[:, None]) + prior_covariance,
            mixture=_padded(each.mixture, min(MOST_COMPONENTS, len(all_weights))),
            weights=all_weights,
            failures=np.isinf(components.log_evidence).sum(),
            expected=expected,
            effective_counts=np.full_like(counts, np.inf) if common.share is None else common.share * expected,
            deviance=deviance,
            fitted_dof=self._fitted_dof(mean(np.einsum("kij,kij->ki", fits.covariance, fits.information))),
            significance=np.sqrt(np.maximum(common.deviance_without_signal - deviance, 0.0)),
            smearing=smearing,
            smearing_offset=values - gain @ (counts - common.background) + unreported,
            scatter=self._scatter(fitted, gain, noise) + moves @ moves.T,
            standard_nuisances=mean(nuisances),
            nuisance_covariance=within + apart.T * weights @ apart,
            nuisance_shifts=shifts.T,
            simulation_covariance=simulation,
            prior_covariance=prior_covariance,
            width_shift=None if self.borders is None else mean(each.width_shift * stretch),
        )

    def _posteriors(self, weights: Array, fits: Components, noise: Array) -> _Posteriors:
        size = self.model.spectrum.size
        modes = self._reported(fits.values[..., None])[..., 0]
        coupling = self._reported(fits.values[..., None] * fits.covariance[:, :size])
        gain = coupling @ fits.weighted.mT
        covariance = self._reported(fits.values[..., None] * coupling[..., :size].mT)
        paths, widths = (coupling / modes[..., None]).mT, variances(covariance) ** 0.5 / modes
        powers = skew.powers(fits, self.report, paths, widths)
        if self.model.has_prediction_variance:
            # The likelihood takes the simulation's errors as independent between reco bins; they are not.
            noises = [noise] * len(gain) if fits.variance is None else fits.variance
            covariance -= coupling @ fits.information @ coupling.mT
            covariance += list(map(self._scatter, fits.values, gain, noises))
        doubt = None
        if self.borders is not None:
            pull = fits.information[..., :size] @ self.borders.apparent_change(fits.values)[..., None]
            bias = np.clip((coupling @ pull)[..., 0] / modes, -LARGEST_BIAS, LARGEST_BIAS)
            modes, doubt = modes * np.exp(-BIAS_REMOVED * bias), BIAS_DOUBTED * bias * modes
            covariance += doubt[..., None] * doubt[:, None]
        mixture = Mixture(weights, np.log(modes), variances(covariance) ** 0.5 / modes, powers)
        return _Posteriors(mixture, covariance, coupling, gain, doubt)

    def _weights(self, log_evidence: Array) -> tuple[Array, Array]:
        """Each prior's probability, and the priors that matter. If every fit failed, the first stands in."""
        scores = EVIDENCE_POWER * log_evidence + self.log_weights
        weights = np.exp(scores - scores.max()) if np.isfinite(scores).any() else np.eye(1, len(scores))[0]
        order = np.argsort(-weights)[:MOST_COMPONENTS]
        kept = order[weights[order] >= LEAST_WEIGHT]
        return np.bincount(kept, weights[kept] / weights[kept].sum(), len(weights)), kept

    def _reported(self, rows: Array) -> Array:
        return rows if self.report is None else self.report @ rows

    def _scatter(self, values: Array, gain: Array, noise: Array) -> Array:
        """The covariance of `gain @ counts`, from the counts and the simulation."""
        from_counts = gain @ weigh(noise, gain.T)
        return from_counts + self.model.simulation_covariance(values, gain)

    def _fitted_dof(self, leverages: Array) -> Array:
        """A nuisance with a normal prior brings its own measurement, so it takes nothing."""
        size = self.model.spectrum.size
        return leverages[:size].sum() + leverages[size:] @ self.model.flat

    def _smearing(self, by_fitted: Array, fitted: Array) -> tuple[Array, Array]:
        """The smearing of the reported bins, whose parts keep their fitted shares, and what others add."""
        if self.report is None:
            return by_fitted, np.zeros(len(fitted))
        shares = self.report * fitted / (self.report @ fitted)[:, None]
        return by_fitted @ shares.T, by_fitted @ (fitted * ~self.report.any(axis=0))


def _fair_shares(mixture: Mixture, values: Array, half_width: Array) -> tuple[Array, Array]:
    """Per prior and bin: a factor on its linear error, and its distance from `values`.

    The factor turns the linear error into half the skewed interval. Both are cut back for an unlikely
    prior with an enormous value or error, which would otherwise be all that the covariance shows.
    """
    modes, spread = np.exp(mixture.log_modes), mixture.powers * mixture.widths
    up, down = (np.log(np.maximum(1 + side * spread, 1e-300)) / mixture.powers for side in (1, -1))
    linear = modes * mixture.widths
    error = np.maximum(modes * (np.exp(np.minimum(up, 200)) - np.exp(down)) / 2, linear)
    cut = np.minimum(FURTHEST * half_width / np.hypot(error, modes - values), 1.0)
    return cut * error / linear, cut * (modes - values)


def _inverse_root(covariance: Array) -> Array:
    strengths, directions = np.linalg.eigh(np.nan_to_num(covariance))
    return directions / np.sqrt(strengths) @ directions.T


def _padded(mixture: Mixture, count: int) -> Mixture:
    """With `count` components, the extra ones without weight, so that mixtures can be stacked."""
    places = np.arange(count) % len(mixture.weights)
    weights = np.where(places == np.arange(count), mixture.weights[places], 0.0)
    return replace(jax.tree.map(lambda leaf: leaf[places], mixture), weights=weights)
