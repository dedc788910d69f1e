"""Pseudo-data."""

from __future__ import annotations

import itertools

import jax
import numpy as np

from jaxunfold._core import Array, Float, InputError, Scalar, Sparse, along_last_axis, compiled, ratio, replace
from jaxunfold.detector import Counts, Response, entries
from jaxunfold.model import POISSON, Effect, Model, OffRegion, fold_at
from jaxunfold.model.likelihoods.poisson import LARGEST_MEAN
from jaxunfold.model.systematics.denoising import without_noise
from jaxunfold.model.systematics.effects import Bound, Sampled
from jaxunfold.model.systematics.nuisances import bound_effects
from jaxunfold.solver.random import generator

# Points of the nuisances that are folded at once.
FOLDS_AT_ONCE = 64


class PseudoData:
    """Draws counts around `expected`. `model`, if there is one, says how they and the detector fluctuate.

    Each source has its own random stream, so the draws do not depend on how they are split into batches.
    """

    def __init__(
        self, model: Model | None, truth: Array, expected: Array, seed: int, nuisances: bool, simulation: bool
    ):
        if nuisances and not (model is not None and len(model.nuisance_names)):
            raise InputError("nuisances=True needs a model with systematics")
        if simulation and (model is None or not model.has_prediction_variance):
            raise InputError(
                "simulation=True needs a response with a variance, as one from events has, or such a background or "
                "variation"
            )
        self.model = model
        self.truth = truth
        self.expected = expected
        self.simulation = simulation
        self.counts, self.off, self.events, self.others, priors = generator(seed).spawn(5)
        self.priors = priors.spawn(len(model.nuisance_names)) if model is not None and nuisances else []
        self.nominal = model.fold(truth) if model is not None and nuisances else expected
        self.likelihood = POISSON if model is None else model.likelihood
        if not self.likelihood.signed and not ((expected >= 0) & (expected < LARGEST_MEAN)).all():
            raise InputError(f"Poisson toys need expected counts from 0 to {LARGEST_MEAN:g}: check the truth")

    @property
    def numbers_per_toy(self) -> int:
        variance = self.model.response.variance if self.model is not None and self.simulation else None
        return len(self.priors) + (0 if variance is None else 4 * len(entries(variance).data))

    def draw(self, n: int, weights: Scalar = 1.0) -> tuple[Float[Array, "toy reco"], Float[Array, "toy reco"] | None]:
        """Numbers of events that have these `weights`, and off counts where the background has an off region."""
        means = self.expected
        if (model := self.model) is None:
            return self.likelihood.draw(self.counts, means, n), None
        shape = (n, len(means))
        if self.priors:
            pairs = zip(model.priors, self.priors, strict=True)
            points = np.stack([prior.draw(random, n) for prior, random in pairs], axis=1)
            # Where the samples are drawn anew, nature has only what passes their noise.
            varied = np.asarray(_fold_each((model if self.simulation else model.as_given).bare, self.truth, points))
            means = np.where(self.nominal != 0, ratio(means, self.nominal) * varied, means + varied)
        if self.simulation and (rest := model.response.signal_variance(self.truth)) is not None:
            if model.response.variance is not None:
                means = means + _simulation_shifts(model.response, self.truth, self.events, n)
                rest = rest - model.response.variance @ self.truth**2
            # Events from outside the true range, and fakes.
            means = means + np.sqrt(np.maximum(rest, 0)) * self.others.standard_normal(shape)
        counts = self.likelihood.draw(self.counts, means / weights, n)
        return counts, None if model.off is None else self.off.poisson(model.off.counts, shape).astype(float)


class Samples:
    """Draws a model's simulated backgrounds, and the samples behind its systematics, anew."""

    def __init__(self, model: Model, seed: int):
        self.model = model
        self.random = np.random.default_rng([seed, 1])
        self.bound = [
            bound_effects(each, range(len(each.names)), model.response, model.backgrounds) for each in model.systematics
        ]
        passed = iter(without_noise(list(itertools.chain(*self.bound)), None)[0])
        self.bound = [list(itertools.islice(passed, len(own))) for own in self.bound]

    @staticmethod
    def are_in(model: Model) -> bool:
        return model.sources.noise is not None or (
            model.backgrounds is not None and model.backgrounds.squares is not None
        )

    def draw(self) -> dict[str, object]:
        """As the arguments of a method."""
        model = self.model
        given = model.background
        background = (
            {name: self._background(part) for name, part in given.items()}
            if isinstance(given, dict)
            else self._background(given)
        )
        systematics = []
        for systematic, bound in zip(model.systematics, self.bound, strict=True):
            effects = tuple(map(self._effect, bound))
            systematics.append(
                replace(systematic, effect=effects if isinstance(systematic.effect, tuple) else effects[0])
            )
        return {"background": background} | ({"systematics": systematics} if systematics else {})

    def _background(self, part: Counts | OffRegion | None) -> Counts | OffRegion | None:
        if not isinstance(part, Counts) or part.variance is None:
            return part
        weights = np.maximum(ratio(part.variance, part.counts), 0.0)
        events = self.random.poisson(ratio(part.counts, weights))
        return Counts(*np.where(weights > 0, [events * weights, events * weights**2], [part.counts, part.variance]))

    def _effect(self, bound: Bound) -> Effect:
        effect, context, *_ = bound
        if not isinstance(effect, Sampled) or effect.noise is None:
            return effect
        matrices, amounts, rates, noise = effect.terms(context)
        change = ratio(self.random.normal(0.0, np.sqrt(noise)), rates @ amounts)
        return effect.with_matrices(matrices + change[..., None] * rates, context)


@compiled
def _fold_each(model: Model, truth: Array, points: Float[Array, "toy nuisance"]) -> Float[Array, "toy reco"]:
    return jax.lax.map(lambda point: fold_at(model, truth, point), points, batch_size=FOLDS_AT_ONCE)


def _simulation_shifts(response: Response, truth: Array, random: np.random.Generator, n: int) -> Array:
    """How the expected counts move if the simulation is redone: each cell is a gamma variable."""
    assert response.variance is not None
    variance = entries(response.variance)
    rows, columns = response.shape
    matrix = response.matrix.to_scipy() if isinstance(response.matrix, Sparse) else response.matrix
    means = np.asarray(matrix[variance.rows, variance.columns])
    variances = variance.data
    index = np.arange(len(variances))
    if response.generated_variance is not None:
        # The events that are lost fluctuate too, and all cells of a column share the generated total.
        means = np.append(means, 1 - response.efficiency)
        variances = np.append(variances, response.generated_variance - variance.sum(axis=0))
    varies = (means > 0) & (variances > 0)
    shape = np.where(varies, ratio(means**2, variances), 0)
    scale = np.where(varies, ratio(variances, means), 0)
    changes = random.gamma(shape, scale, (n, len(means))) - varies * means
    fold = Sparse(truth[variance.columns], variance.rows, index, (rows, len(index)))
    if response.generated_variance is None:
        return along_last_axis(fold, changes)
    by_column = Sparse(np.ones(len(index)), variance.columns, index, (columns, len(index)))
    totals = 1 + along_last_axis(by_column, changes[:, index]) + changes[:, len(index) :]
    totals = np.where(totals > 0, totals, 1.0)
    shifts = along_last_axis(fold, changes[:, index] / totals[:, variance.columns])
    return shifts + along_last_axis(response.matrix, truth * (1 / totals - 1))
