"""Combines the fits under many priors into one spectrum with its uncertainty."""

from typing import NamedTuple

import jax
import numpy as np

from jaxunfold.arrays import Array, replace
from jaxunfold.estimate import ONE_SIGMA, variances
from jaxunfold.inference import skew
from jaxunfold.inference.components import Common, Components
from jaxunfold.inference.mixture import Mixture
from jaxunfold.inference.wide_bins import Borders
from jaxunfold.model.model import Model
from jaxunfold.sparse import dense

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


class Averager(NamedTuple):
    """`model` is on the bins that are fitted; `report`, unless None, sums them into those of the result."""

    model: Model
    log_weights: Array
    report: Array | None
    borders: Borders | None

    def __call__(self, components: Components, common: Common, counts: Array) -> Average:
        all_weights, kept = self._weights(components.log_evidence)
        weights, fits = all_weights[kept], jax.tree.map(lambda leaf: leaf[kept], components)
        size = self.model.spectrum.size

        def mean(each: Array) -> Array:
            return (weights @ each.reshape(len(weights), -1)).reshape(each.shape[1:])

        # Per prior: the reported bins, their covariance with x, and their derivative by the counts.
        modes = self._reported(fits.values[..., None])[..., 0]
        coupling = self._reported(fits.values[..., None] * fits.covariance[:, :size])
        gain = coupling @ fits.weighted.mT
        covariance = self._reported(fits.values[..., None] * coupling[..., :size].mT)
        powers = skew.powers(
            fits, self.report, (coupling / modes[..., None]).mT, variances(covariance) ** 0.5 / modes
        )
        scatter = assumed = coupling @ fits.information @ coupling.mT
        if fits.scatter is not None:
            # The likelihood takes the simulation's errors as independent between reco bins, and they are not.
            scatter = coupling @ fits.scatter @ coupling.mT + self._simulation_part(fits.values, gain)
            covariance = covariance + scatter - assumed
        doubt = np.zeros_like(modes)
        if self.borders is not None:
            pull = fits.information[..., :size] @ self.borders.apparent_change(fits.values)[..., None]
            bias = np.clip((coupling @ pull)[..., 0] / modes, -LARGEST_BIAS, LARGEST_BIAS)
            modes, doubt = modes * np.exp(-BIAS_REMOVED * bias), BIAS_DOUBTED * bias * modes
            covariance = covariance + doubt[..., None] * doubt[:, None]

        mixture = Mixture(weights, np.log(modes), np.sqrt(variances(covariance)) / modes, powers)
        low, values, high = mixture.quantiles(0.5 - ONE_SIGMA / 2, 0.5, 0.5 + ONE_SIGMA / 2)
        stretch, distance = _fair_shares(mixture, values, (high - low) / 2)
        stretches = stretch[..., None] * stretch[:, None]
        prior_covariance = distance.T * weights @ distance
        gain, by_nuisance = mean(gain * stretch[..., None]), mean(coupling[..., size:] * stretch[..., None])

        fitted, expected, deviance = mean(fits.values), mean(fits.expected), mean(fits.deviance)
        nuisances, within = fits.x[:, size:], mean(fits.covariance[:, size:, size:])
        apart = nuisances - mean(nuisances)
        # Shifts whose squares add up to what fixing all nuisances would remove, shared out symmetrically.
        strengths, directions = np.linalg.eigh(within) if np.isfinite(within).all() else (within[0], within)
        whiten = directions / np.sqrt(strengths) @ directions.T
        shifts, simulation = by_nuisance @ whiten, None
        if fits.scatter is not None:
            held = gain - shifts @ whiten @ mean(fits.covariance[:, size:] @ fits.weighted.mT)
            simulation = self._simulation_part(fitted, held)
        smearing, unreported = self._smearing(gain @ common.matrix, fitted)
        return Average(
            values=values,
            covariance=mean(covariance * stretches) + prior_covariance,
            mixture=_padded(mixture, min(MOST_COMPONENTS, len(all_weights))),
            weights=all_weights,
            failures=np.isinf(components.log_evidence).sum(),
            expected=expected,
            effective_counts=np.full(len(counts), np.inf)
            if common.share is None
            else common.share * expected,
            deviance=deviance,
            fitted_dof=self._fitted_dof(mean(np.einsum("kij,kij->ki", fits.covariance, fits.information))),
            significance=np.sqrt(np.maximum(common.deviance_without_signal - deviance, 0.0)),
            smearing=smearing,
            smearing_offset=values - gain @ (counts - common.background) + unreported,
            scatter=mean(scatter * stretches) + by_nuisance * ~self.model.flat @ by_nuisance.T,
            standard_nuisances=mean(nuisances),
            nuisance_covariance=within + apart.T * weights @ apart,
            nuisance_shifts=shifts.T,
            simulation_covariance=simulation,
            prior_covariance=prior_covariance,
            width_shift=None if self.borders is None else mean(doubt * stretch),
        )

    def _weights(self, log_evidence: Array) -> tuple[Array, Array]:
        """Each prior's probability, and the priors that matter. If every fit failed, the first stands in."""
        scores = EVIDENCE_POWER * log_evidence + self.log_weights
        weights = np.exp(scores - scores.max()) if np.isfinite(scores).any() else np.eye(1, len(scores))[0]
        order = np.argsort(-weights)[:MOST_COMPONENTS]
        kept = order[weights[order] >= LEAST_WEIGHT]
        return np.bincount(kept, weights[kept] / weights[kept].sum(), len(weights)), kept

    def _reported(self, rows: Array) -> Array:
        return rows if self.report is None else self.report @ rows

    def _simulation_part(self, values: Array, gain: Array) -> Array:
        """What the simulation's finite size gives to `gain @ counts`; both may have a leading axis."""
        response = self.model.response
        variance = np.apply_along_axis(self.model.prediction_variance, -1, values)
        covariance = gain * variance[..., None, :] @ gain.mT
        if response.variance is None or response.generated_variance is None:
            return covariance
        folded = gain @ dense(response.matrix)
        scaled = folded * values[..., None, :] ** 2
        shared = gain @ dense(response.variance) @ scaled.mT
        return covariance + scaled * response.generated_variance @ folded.mT - shared - shared.mT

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


def _padded(mixture: Mixture, count: int) -> Mixture:
    """With `count` components, the extra ones without weight, so that mixtures can be stacked."""
    places = np.arange(count) % len(mixture.weights)
    weights = np.where(places == np.arange(count), mixture.weights[places], 0.0)
    return replace(jax.tree.map(lambda leaf: leaf[places], mixture), weights=weights)
