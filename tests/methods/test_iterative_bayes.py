import equinox as eqx
import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold import Counts
from jaxunfold.detector.outside import Outside
from jaxunfold.results import ONE_SIGMA, EmptyBinIntervals

BASE = ju.Response([[0.9, 0.3], [0.1, 0.7]])
RNG = np.random.default_rng(0)
MATRIX = 0.8 * RNG.dirichlet(np.ones(5), 3).T
COUNTS, BACKGROUND, PRIOR = RNG.uniform(50, 200, 5), RNG.uniform(5, 20, 5), np.array([3.0, 2, 1])


def slopes(function, at):
    steps = 1e-6 * np.diag(at.ravel()).reshape(-1, *at.shape)
    return np.array([(function(at + step) - function(at - step)) / (2 * step.sum()) for step in steps]).T


def values(matrix=MATRIX, counts=COUNTS, background=BACKGROUND):
    return ju.iterative_bayes(ju.Response(matrix), counts, 3, background, PRIOR).values


def test_many_iterations_reach_the_inverse():
    result = ju.iterative_bayes(BASE, [150, 150], 200)
    np.testing.assert_allclose([result.values, result.errors], [[100, 200], [15.55, 18.48]], rtol=3e-4)
    np.testing.assert_allclose(result.smearing, np.eye(2), atol=1e-9)
    np.testing.assert_allclose(ju.iterative_bayes(BASE, [180, 160], 200, [30, 10]).values, [100, 200])


@pytest.mark.parametrize("name", ["prompt", "sparse", "cutoff", "peaks", "line"])
def test_the_stored_coverage_and_score(stored, name):
    data = stored(name)
    response, truth = ju.Response(data["response"], simulated=data["simulated"]), data["truth"]
    results = jax.vmap(lambda toy: ju.iterative_bayes(response, toy))(data["toys"])
    # The stored numbers are those of normal ends, which at few counts lie below the classical limit.
    low, high = np.array(EmptyBinIntervals(results.at_zero).ends(results.values, results.errors, ONE_SIGMA))
    distance = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    np.testing.assert_allclose((distance == 0).mean(axis=0), data["ibu_coverage"])
    np.testing.assert_allclose((high - low + 2 / 0.3173 * distance).mean(axis=0), data["ibu_score"], rtol=1e-4)


def test_errors_of_weighted_counts_and_background_match_finite_differences():
    # The background has so many events that neither its neighbours nor the counts change a bin's variance.
    result = ju.iterative_bayes(
        ju.Response(MATRIX), Counts(COUNTS, 2 * COUNTS), 3, Counts(BACKGROUND, BACKGROUND / 1e7), PRIOR
    )
    gain, by_background = (
        slopes(lambda g: values(counts=g), COUNTS),
        slopes(lambda b: values(background=b), BACKGROUND),
    )
    parts = result.breakdown()
    np.testing.assert_allclose(parts["statistical"], gain * 2 * COUNTS @ gain.T, rtol=1e-6)
    np.testing.assert_allclose(parts["background"], by_background * BACKGROUND / 1e7 @ by_background.T, rtol=1e-6)
    np.testing.assert_allclose(result.smearing, gain @ MATRIX, rtol=1e-6)


def test_simulation_errors_match_finite_differences_in_the_simulated_events():
    events = 500 * np.vstack([MATRIX, 1 - MATRIX.sum(axis=0)])
    independent = ju.Response(MATRIX, variance=MATRIX / 500)
    subset = ju.Response(MATRIX, variance=MATRIX / 500, generated_variance=np.full(3, 1 / 500))
    for response, generated in ((independent, lambda n: 500), (subset, lambda n: n.sum(axis=0))):
        slope = slopes(lambda n, generated=generated: values(n[:-1] / generated(n)), events)
        found = ju.iterative_bayes(response, COUNTS, 3, BACKGROUND, PRIOR).breakdown()["simulation"]
        np.testing.assert_allclose(found, slope * events.ravel() @ slope.T, rtol=1e-5)


def test_outside_events_are_modelled_with_their_uncertainty():
    column, anchor = np.array([0.1, 0.03, 0, 0, 0]), np.array([1.0, 0, 0])
    outside = Outside(column[None], anchor[None], np.zeros((1, 5)), np.array(0.5), ("underflow",))
    result = ju.iterative_bayes(ju.Response(MATRIX, outside=outside), COUNTS, 3, BACKGROUND, PRIOR)
    shift = 0.5 * slopes(lambda k: values(MATRIX + k * np.outer(column, anchor)), np.ones(1))
    np.testing.assert_allclose(result.values, values(MATRIX + np.outer(column, anchor)))
    np.testing.assert_allclose(result.breakdown()["outside"], shift @ shift.T, rtol=1e-5)


def test_empty_counts_rows_and_columns():
    nothing = ju.iterative_bayes(BASE, [0, 0])
    np.testing.assert_allclose(nothing.interval(0.95), [[0, 0], [2.996, 2.996]], rtol=1e-3)
    padded = ju.Response(np.pad(BASE.matrix, (0, 1)))
    result = ju.iterative_bayes(padded, [150, 150, 0])
    np.testing.assert_allclose(result.errors, [*ju.iterative_bayes(BASE, [150, 150]).errors, np.inf])
    with pytest.raises(ju.InputError, match="bin 2, which nothing can fill"):
        ju.iterative_bayes(padded, [150, 150, 40])
    assert (ju.iterative_bayes(BASE, [5, 5], background=[20, 20]).values >= 0).all()


def test_under_jit():
    response = ju.Response(MATRIX, variance=MATRIX / 500)
    traced = jax.jit(ju.iterative_bayes)(response, COUNTS)
    assert eqx.tree_equal(jax.device_get(traced.covariance), ju.iterative_bayes(response, COUNTS).covariance, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"iterations": 0}, "iterations"),
        ({"prior": [1, 0]}, "prior must be positive"),
        ({"counts": [1, -1]}, "counts"),
    ],
)
def test_bad_input_is_refused_by_name(options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.iterative_bayes(BASE, **{"counts": [150, 150]} | options)
