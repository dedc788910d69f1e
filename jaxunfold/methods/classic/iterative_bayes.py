"""Iterative Bayes (D'Agostini), with the errors carried through every iteration."""

from typing import Any, NamedTuple

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.sparse import dense
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.methods.classic.direct import (
    DirectEstimate,
    direct_estimate,
    folding_matrix,
    known_background,
    outside_covariance,
    sandwich,
)
from jaxunfold.results.derived import times
from jaxunfold.results.estimate import add_variance

MOST_ITERATIONS = 10_000
# Simulation errors need the derivatives of every iteration at once.
MOST_STORED = 200_000_000


def iterative_bayes(
    response: Response,
    counts: ArrayLike,
    iterations: int = 4,
    background: Any = None,
    prior: ArrayLike | None = None,
) -> DirectEstimate:
    """Unfold by a fixed number of Bayesian updates of `prior`, for cross-checks.

    `prior` is a spectrum of any normalisation: by default the simulated one, or else the same in each bin.
    The covariance holds the counts, the background, the simulation's size and the events from outside the
    true range, but not the pull towards the prior, so its intervals cover less often than they say.
    """
    folding_matrix(response)
    measured = as_measured("counts", counts, response.reco_bins, nonnegative=True)
    return iterative_bayes_each(response, measured.counts, iterations, background, prior, measured.variance)


def iterative_bayes_each(
    response: Response,
    counts: ArrayLike,
    iterations: int = 4,
    background: Any = None,
    prior: ArrayLike | None = None,
    variance: Array | None = None,
) -> DirectEstimate:
    """`iterative_bayes` for `counts[..., reco]`: a result with the same leading axes."""
    matrix, counts = folding_matrix(response), as_floats("counts", counts, nonnegative=True)
    offset, offset_variance = known_background(background, response)
    _check(response, matrix, counts, offset, iterations)
    start = _checked_prior(response, prior)
    xp = namespace(matrix, counts, offset, start)

    efficiency = matrix.sum(axis=0)
    per_efficiency = _reciprocal(efficiency)
    signal = counts.sum(axis=-1, keepdims=True) - offset.sum(axis=-1, keepdims=True)
    share = start * _reciprocal(efficiency @ start)
    values, updates = xp.maximum(signal, 1.0) * share, []
    for _ in range(iterations):
        per_expected = _reciprocal(values @ matrix.T + offset)
        ratio = counts * per_expected
        updates.append(_Update(values, per_expected, ratio, ratio @ matrix * per_efficiency))
        values = values * updates[-1].factor

    gain, by_offset, by_matrix = _differentiate(updates, matrix, signal > 1.0, _has_matrix_errors(response))
    at_zero = (values == 0) & (efficiency > 0)
    statistics = sandwich(gain, counts if variance is None else variance)
    sources = {"statistics": add_variance(statistics, at_zero * per_efficiency**2)}
    if offset_variance is not None:
        sources["background"] = sandwich(by_offset, offset_variance)
    if response.variance is not None:
        sources["simulation"] = _simulation_covariance(response, by_matrix)
    if response.outside is not None:
        sources["outside"] = outside_covariance(response.outside, by_matrix.along)
    method = f"iterative Bayes, {iterations} iteration{'s' * (iterations != 1)}"
    return direct_estimate(method, response, counts, variance, offset, values, gain, sources, at_zero)


class _Update(NamedTuple):
    """One iteration: `values` become `values * factor`, with `ratio` = counts / expected."""

    values: Array
    per_expected: Array
    ratio: Array
    factor: Array


class _MatrixDerivative:
    """d result / d matrix, kept as a sum over the iterations instead of a [true, reco, true] array."""

    def __init__(self) -> None:
        self.terms: list[tuple[_Update, Array, Array]] = []

    def along(self, direction: Array) -> Array:
        """d result / d x[reco], where x[i] adds `direction` to row i of the matrix."""
        return sum(
            by_expected * (update.values @ direction)[..., None, None]
            + (by_factor @ direction)[..., None] * update.ratio[..., None, :]
            - times(by_factor, update.factor * direction)[..., None]
            for update, by_expected, by_factor in self.terms
        )


def _differentiate(
    updates: list[_Update], matrix: Array, start_scales: Array, keep_terms: bool
) -> tuple[Array, Array, _MatrixDerivative]:
    """The result's derivatives by the counts, the background and the matrix, from the last update back."""
    efficiency = matrix.sum(axis=0)
    per_efficiency, by_values = _reciprocal(efficiency), np.eye(len(efficiency))
    gain, by_offset, by_matrix = 0.0, 0.0, _MatrixDerivative()
    for update in reversed(updates):
        by_factor = by_values * (update.values * per_efficiency)[..., None, :]
        by_counts = by_factor @ matrix.T * update.per_expected[..., None, :]
        by_expected = -by_counts * update.ratio[..., None, :]
        gain, by_offset = gain + by_counts, by_offset + by_expected
        by_values = by_values * update.factor[..., None, :] + by_expected @ matrix
        if keep_terms:
            by_matrix.terms.append((update, by_expected, by_factor))
    # The prior was scaled to the counts above the background.
    start = updates[0].values
    by_total = (times(by_values, start) * _reciprocal(start @ efficiency)[..., None])[..., None]
    by_matrix.terms.append((updates[0], -by_total, 0 * by_values))
    by_signal = by_total * start_scales[..., None]
    return gain + by_signal, by_offset - by_signal, by_matrix


def _simulation_covariance(response: Response, by_matrix: _MatrixDerivative) -> Array:
    matrix, variance, covariance = dense(response.matrix), dense(response.variance), 0.0
    for j, direction in enumerate(np.eye(response.shape[1])):
        slope = by_matrix.along(direction)
        covariance = covariance + sandwich(slope, variance[:, j])
        if response.generated_variance is not None:
            # The migrating events are part of the generated ones, so both fluctuate together.
            cells, column = (slope @ variance[:, j])[..., None], (slope @ matrix[:, j])[..., None]
            cross = (cells - response.generated_variance[j] * column / 2) * column.swapaxes(-1, -2)
            covariance = covariance - cross - cross.swapaxes(-1, -2)
    return covariance


def _reciprocal(x: Array) -> Array:
    """1 / x, and 0 where x is too small to invert."""
    xp = namespace(x)
    return xp.where(x > 1e-150, 1 / xp.where(x > 1e-150, x, 1.0), 0.0)


def _checked_prior(response: Response, prior: ArrayLike | None) -> Array:
    prior = response.simulated if prior is None else prior
    if prior is None:
        return np.ones(response.shape[1])
    prior = as_measured("prior", prior, response.true_bins, nonnegative=True).counts
    if not is_traced(prior, response) and (stuck := (prior == 0) & (response.efficiency > 0)).any():
        raise InputError(f"prior must be positive, but is 0 in {name_bins(stuck)}, where it would stay")
    return prior


def _check(response: Response, matrix: Array, counts: Array, background: Array, iterations: int) -> None:
    if not isinstance(iterations, int | np.integer) or not 1 <= iterations <= MOST_ITERATIONS:
        raise InputError(f"iterations must be a whole number from 1 to {MOST_ITERATIONS:,}, not {iterations}")
    if counts.shape[-1:] != matrix.shape[:1]:
        raise InputError(f"counts must end in an axis of {len(matrix)} reco bins, but has shape {counts.shape}")
    stored = iterations * counts.size // len(matrix) * matrix.shape[1] * sum(matrix.shape)
    if _has_matrix_errors(response) and stored > MOST_STORED:
        raise InputError(
            f"simulation errors through {iterations} iterations need {stored:,} numbers, past the limit of "
            f"{MOST_STORED:,}: use fewer iterations, or fit"
        )
    if not is_traced(matrix, counts, background):
        filled = counts.reshape(-1, len(matrix)).max(axis=0) > 0
        if (stranded := filled & (matrix.sum(axis=1) + background == 0)).any():
            raise InputError(f"counts has events in reco {name_bins(stranded)}, which nothing can fill")


def _has_matrix_errors(response: Response) -> bool:
    return response.variance is not None or response.outside is not None
