"""Pseudo-data. NumPy draws them, since JAX's Poisson sampler loses the variance at large means."""

from typing import Any

import jax
import numpy as np

from jaxunfold._core.arrays import Array
from jaxunfold._core.compiling import compiled
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.matrices import entries, ratio
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.likelihoods import Poisson
from jaxunfold.results.estimate import along_last_axis

_LARGEST_MEAN = 1e18


class PseudoData:
    """Draws counts around `expected`. `model`, if there is one, says how they and the detector fluctuate.

    Each source has its own random stream, so the draws do not depend on how they are split into batches.
    """

    def __init__(self, model: Any, truth: Array, expected: Array, seed: int, nuisances: bool, simulation: bool):
        if nuisances and not (model is not None and len(model.nuisance_names)):
            raise InputError("nuisances=True needs a model with systematics")
        if simulation and (model is None or model.response.variance is None):
            raise InputError("simulation=True needs a response with a variance, such as one built from events")
        self.model, self.truth, self.expected = model, truth, expected
        self.nuisances, self.simulation = nuisances, simulation
        self.counts, self.off, self.events, self.others, priors = np.random.default_rng(seed).spawn(5)
        self.priors = priors.spawn(len(model.nuisance_names)) if nuisances else []
        self.likelihood = Poisson() if model is None else model.likelihood
        if isinstance(self.likelihood, Poisson) and not ((expected >= 0) & (expected < _LARGEST_MEAN)).all():
            raise InputError(f"Poisson toys need expected counts from 0 to {_LARGEST_MEAN:g}: check the truth")

    @property
    def numbers_per_toy(self) -> int:
        return 4 * len(entries(self.model.response.variance).data) if self.simulation else 0

    def draw(self, n: int) -> tuple[Array, Array | None]:
        """`counts[toy, reco]`, and the off counts where the background has an off region."""
        shape = (n, len(self.expected))
        means, background = self.expected, getattr(self.model, "background", None)
        if self.nuisances:
            pairs = zip(self.model.priors, self.priors, strict=True)
            points = np.stack([prior.draw(random, n) for prior, random in pairs], axis=1)
            varied, nominal = (
                np.asarray(_fold_each(self.model, self.truth, points)),
                self.model.fold(self.truth),
            )
            means = np.where(nominal != 0, ratio(means, np.asarray(nominal)) * varied, means + varied)
        if self.simulation:
            means = means + _simulation_shifts(self.model.response, self.truth, self.events, n)
            # Simulated backgrounds, and events from outside the true range.
            rest = self.model.prediction_variance(self.truth) - self.model.response.variance @ self.truth**2
            means = means + np.sqrt(np.maximum(rest, 0)) * self.others.standard_normal(shape)
        counts = self.likelihood.draw(self.counts, means, n)
        if isinstance(background, OffRegion):
            return counts, self.off.poisson(background.counts, shape).astype(float)
        return counts, None


@compiled
def _fold_each(model: Any, truth: Array, points: Array) -> Array:
    return jax.vmap(lambda point: model.fold(truth, point))(points)


def _simulation_shifts(response: Response, truth: Array, random: np.random.Generator, n: int) -> Array:
    """How the expected counts move if the simulation is redone: each cell is a gamma variable."""
    variance, (rows, columns) = entries(response.variance), response.shape
    matrix = response.matrix.to_scipy() if isinstance(response.matrix, Sparse) else response.matrix
    cells, index = np.asarray(matrix[variance.rows, variance.columns]), np.arange(len(variance.data))
    means, variances = cells, variance.data
    if response.generated_variance is not None:
        # The events that are lost fluctuate too, and all cells of a column share the generated total.
        means = np.append(cells, 1 - response.efficiency)
        variances = np.append(variances, response.generated_variance - variance.sum(axis=0))
    varies = (means > 0) & (variances > 0)
    shape, scale = (
        np.where(varies, ratio(means**2, variances), 0),
        np.where(varies, ratio(variances, means), 0),
    )
    changes = random.gamma(shape, scale, (n, len(means))) - varies * means
    fold = Sparse(truth[variance.columns], variance.rows, index, (rows, len(index)))
    if response.generated_variance is None:
        return along_last_axis(fold, changes)
    by_column = Sparse(np.ones(len(index)), variance.columns, index, (columns, len(index)))
    totals = 1 + along_last_axis(by_column, changes[:, index]) + changes[:, len(index) :]
    totals = np.where(totals > 0, totals, 1.0)
    shifts = along_last_axis(fold, changes[:, index] / totals[:, variance.columns])
    return shifts + along_last_axis(response.matrix, truth * (1 / totals - 1))
