import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import EDGES, MATRIX, TRUTH

RANDOM = np.random.default_rng(0)
TRUE = RANDOM.exponential(2.0, 60_000) % 6
ANGLE = RANDOM.random(len(TRUE))
RECO = RANDOM.normal(TRUE, 0.3)
DETECTED = RANDOM.random(len(TRUE)) < 0.9 - 0.5 * ANGLE
SIMULATION = ju.Simulation(TRUE, RECO, detected=DETECTED)
FORWARD = SIMULATION.replace(weights=2 * ANGLE)
RESPONSE = SIMULATION.response(EDGES, np.linspace(0, 6, 13))
COUNTS = RESPONSE.count(RECO[DETECTED]).counts / 4


def test_a_column_that_is_not_unfolded_shows_its_bias():
    """The efficiency is 0.65 in the simulation, and 0.567 with these weights."""
    result = ju.unfold(RESPONSE, COUNTS)
    bias = ju.non_closure(result, FORWARD)
    assert np.allclose(bias / result.values, 1 - 0.65 / 0.5667, atol=0.03)
    assert np.array_equal(ju.non_closure(ju.join({"a": result, "b": result}), FORWARD), np.tile(bias, 2))
    assert np.abs(ju.non_closure(result, SIMULATION) / result.errors).max() < 0.2


def test_validate_shows_the_bias_of_the_events_unfolded_by_hand():
    validation = ju.validate(RESPONSE, COUNTS, stresses={"forward": FORWARD}, using=ju.iterative_bayes, n=64)
    counts = np.histogram(RECO[DETECTED], RESPONSE.reco_bins.edges, weights=ANGLE[DETECTED])[0]
    scale = COUNTS.sum() / counts.sum()
    bias = ju.iterative_bayes(RESPONSE, scale * counts).values - scale * np.histogram(TRUE, EDGES, weights=ANGLE)[0]
    assert np.allclose(ju.non_closure(RESPONSE, FORWARD, COUNTS, using=ju.iterative_bayes), bias)
    assert np.allclose(validation.studies["forward"].bias, bias, rtol=0.2) and "forward" in validation.verdict


def test_reweighting_to_the_data_finds_the_pull_towards_the_simulation():
    response = ju.Response(MATRIX, simulated=TRUTH)
    truth = TRUTH * [1, 1.4, 1.5, 1, 0.7, 0.7]
    options = {"using": ju.iterative_bayes, "iterations": 1}
    bias = ju.iterative_bayes(response, MATRIX @ truth, 1).values - truth
    assert np.allclose(ju.non_closure(response, "data", MATRIX @ truth, **options), bias, atol=0.25 * abs(bias).max())
    with pytest.raises(ju.InputError, match="needs the counts"):
        ju.non_closure(response, **options)
    with pytest.raises(ju.InputError, match="before any operation"):
        ju.non_closure(ju.iterative_bayes(response, MATRIX @ truth))


@pytest.mark.parametrize("others", [{"counts": 2 * COUNTS}, {"assume": "smooth"}, {"using": ju.iterative_bayes}])
def test_a_result_takes_no_other_counts_or_options(others):
    with pytest.raises(ju.InputError, match="holds its own"):
        ju.non_closure(ju.unfold(RESPONSE, COUNTS), FORWARD, **others)
