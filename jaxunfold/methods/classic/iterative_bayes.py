"""Iterative Bayes, with the errors carried through every iteration by automatic differentiation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    TINY,
    Array,
    Float,
    InputError,
    call_padded,
    compiled,
    dense,
    is_traced,
    name_bins,
    outer,
    replace,
    sandwich,
)
from jaxunfold.detector import CountsLike, Response, as_values
from jaxunfold.methods.classic.direct import (
    Derivatives,
    background_of,
    check_size,
    classic_model,
    direct_estimate,
    folding_matrix,
    labelled,
)
from jaxunfold.model import BINS, BackgroundLike, Experiment, Model, SystematicsLike
from jaxunfold.results import Estimate

# Long before this the method has become the unregularised fit.
MOST_ITERATIONS = 10_000
# The simulation's errors need the derivatives of every iteration at once; so many numbers take 1.6 GB.
MOST_STORED = 200_000_000
# With more, padding would cost much time and memory.
MOST_PADDED_ITERATIONS = 100


class _Start(NamedTuple):
    model: Model
    prior: Float[Array, " true"]


def iterative_bayes(
    response: Response,
    counts: CountsLike,
    iterations: int = 4,
    background: BackgroundLike | None = None,
    prior: CountsLike | None = None,
    systematics: SystematicsLike = (),
) -> Estimate:
    r"""Unfold by Bayesian updates, as a cross-check.

    The method is D'Agostini's, NIM A 362 (1995) 487. Each update is

    $$
    f_j \leftarrow \frac{f_j}{\epsilon_j} \sum_i \frac{A_{ij} \, n_i}{(A f)_i + b_i}
    $$

    where f is the spectrum, A the response, ε the efficiency, n the counts and b the background. The errors of the
    counts, the background, the simulation and the events from outside the true range pass through every iteration.

    The covariance leaves out the pull towards the prior, so the intervals cover less often than they say. Add a
    `non_closure`, test theories with `compare`, and publish `smearing` with the values.

    Systematics are propagated and never fitted, so each needs a prior. A shift is how the result would move if nature
    had that variation, which is d values / d counts times the change of the counts. Unfolding again with the varied
    response gives the same where the counts follow the prior, and otherwise also changes the method's bias. The
    goodness of fit allows for the systematics.

    Args:
        response: the detector. It is used as a dense matrix, of up to 25 million entries.
        counts: as for `unfold`.
        iterations: the number of updates, up to 10,000. With more of them the bias falls and the errors grow.
        background: as for `unfold`. It is added to the expected counts, not subtracted, so that no bin goes negative.
        prior: the spectrum to start from, in any normalisation. By default it is the simulated one, or else the same
            in each bin. It must be positive in every bin that the detector sees.
        systematics: any number of `Systematic` and `Variation`.

    Examples:
        The truth is 100 and 200. Four updates leave a pull towards the flat prior.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.iterative_bayes(response, [150, 150], iterations=4).values.round())
        [109. 191.]
    """
    model = classic_model(response, background, systematics)
    start = checked_prior(model, iterations, prior)
    extra = model.room(max(response.shape), bin=len(start)) if iterations <= MOST_PADDED_ITERATIONS else {}
    # The model's own spectrum knows the number of bins, and is not used.
    shared = _Start(replace(model.bare, spectrum=BINS), start)
    found = call_padded(_compiled(iterations), extra, shared, Experiment.single(model, counts))
    return labelled(found, model, f"iterative Bayes, {iterations} iteration{'s' * (iterations != 1)}")


def checked_prior(model: Model, iterations: int, prior: CountsLike | None) -> Float[Array, " true"]:
    """The spectrum to start from, once all the arguments are known to be sound."""
    response = model.response
    check_size(response.shape)
    if not isinstance(iterations, int | np.integer) or not 1 <= iterations <= MOST_ITERATIONS:
        raise InputError(f"iterations must be a whole number from 1 to {MOST_ITERATIONS:,}, not {iterations}")
    if (stored := floats_per_run(response, iterations)) > MOST_STORED:
        raise InputError(
            f"simulation errors through {iterations} iterations need {stored:,} numbers, past the limit of "
            f"{MOST_STORED:,}: use fewer iterations, or fit"
        )
    prior = response.simulated if prior is None else prior
    if prior is None:
        return np.ones(response.shape[1])
    start = as_values("prior", prior, response.true_bins, nonnegative=True)
    if not is_traced(start, response) and (stuck := (start == 0) & (response.efficiency > 0)).any():
        raise InputError(f"prior must be positive, but is 0 in {name_bins(stuck)}, where it would stay")
    return start


def floats_per_run(response: Response, iterations: int) -> int:
    kept = iterations + 3 if response.variance is not None or response.outside is not None else 3
    return kept * response.shape[1] * sum(response.shape)


@functools.cache
def bayes_experiment(iterations: int) -> Callable[[tuple[Model, Array], Experiment], Estimate]:
    """The method as a function of (model, prior) and an experiment, for use inside compiled code."""

    def run(shared: tuple[Model, Array], experiment: Experiment) -> Estimate:
        model, misfit, _ = experiment.prepared(shared[0])
        counts = experiment.measured
        found = _differentiate(model, counts.counts, shared[1], iterations)
        deviance = misfit.deviance(model.smear(found.values, model.sources.centres))
        return direct_estimate(model, counts.counts, counts.variances(), found, deviance)

    return run


@functools.cache
def _compiled(iterations: int) -> Callable[[tuple[Model, Array], Experiment], Estimate]:
    return compiled(bayes_experiment(iterations))


def _differentiate(model: Model, counts: Array, prior: Array, iterations: int) -> Derivatives:
    response = model.response
    matrix = folding_matrix(model)
    reco, true = matrix.shape
    needs_matrix = response.variance is not None or response.outside is not None

    # The matrix enters only through products. Adding a probe to each gives the derivative by the matrix as a sum of
    # outer products, where the derivative itself would be an array [true, reco, true].
    def unfolded(
        counts: Array, background: Array, folded_probes: Array | None, pulled_probes: Array | None, sum_probe: Array
    ) -> tuple[Array, tuple[Array, Array]]:
        efficiency = matrix.sum(axis=0) + sum_probe

        def update(values: Array, probes: tuple[Array | None, Array | None]) -> tuple[Array, tuple[Array, Array]]:
            folded, pulled = (0.0 if probe is None else probe for probe in probes)
            # Negative counts can make a bin negative. It then takes its share of the residuals by its size.
            lift = jnp.where(values < 0, -2 * values, 0.0)
            values = values + lift
            ratio = (counts + matrix @ lift) * _reciprocal(matrix @ values + background + folded)
            return values * (ratio @ matrix + pulled) * _reciprocal(efficiency) - lift, (values, ratio)

        start = jnp.maximum(counts.sum() - background.sum(), 1.0) * prior * _reciprocal(efficiency @ prior)
        return lax.scan(update, start, (folded_probes, pulled_probes), iterations)

    probes = [jnp.zeros((iterations, size)) if needs_matrix else None for size in (reco, true)]
    inputs = (counts, jnp.asarray(background_of(model)), *probes, jnp.zeros(true))
    values, pull_back, history = jax.vjp(unfolded, *inputs, has_aux=True)
    spectra, ratios = history
    gain, by_background, by_folded, by_pulled, by_sum = jax.vmap(pull_back)(jnp.eye(true))

    def along(direction: Array) -> Float[Array, "true reco"]:
        """d values / d x, where x[i] adds `direction` to row i of the matrix."""
        return spectra @ direction @ by_folded + by_pulled @ direction @ ratios + (by_sum @ direction)[:, None]

    by_feed_in = None if response.outside is None else jax.vmap(along)(response.outside.anchors)
    simulation = None if response.variance is None else _simulation_covariance(response, along)
    return Derivatives(values, gain, by_background, by_feed_in, simulation, (values == 0) & (matrix.sum(axis=0) > 0))


def _simulation_covariance(response: Response, along: Callable[[Array], Array]) -> Float[Array, "true true"]:
    assert response.variance is not None
    true = response.shape[1]

    def add_column(covariance: Array, column: tuple[Array, Array, Array, Array | None]) -> tuple[Array, None]:
        direction, cells, variance, generated = column
        slope = along(direction)
        covariance += sandwich(slope, variance)
        if generated is None:
            return covariance, None
        # The migrating events are part of the generated ones, so both fluctuate together.
        cross = outer(slope @ (variance - generated * cells / 2), slope @ cells)
        return covariance - cross - cross.T, None

    columns = (jnp.eye(true), dense(response.matrix).T, dense(response.variance).T, response.generated_variance)
    nothing: Array = jnp.zeros((true, true))
    return lax.scan(add_column, nothing, columns)[0]


def _reciprocal(x: Array) -> Array:
    """1 / x, and 0 where x is too small to invert."""
    return jnp.where(x > TINY, 1 / jnp.where(x > TINY, x, 1.0), 0.0)
