import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold.detector.soft import soft_cut, soft_histogram

_random = np.random.default_rng(0)
TRUE = _random.uniform(-0.2, 3.2, 400)
RECO, QUALITY, WEIGHTS = TRUE + _random.normal(0, 0.3, 400), *_random.uniform(0.5, 2, (2, 400))
EDGES = np.arange(4.0)


@pytest.mark.parametrize("true_width", [None, 1e-9])
def test_narrow_edges_give_the_hard_response(true_width):
    reco = np.where(QUALITY > 1, RECO, np.nan)
    hard = ju.Response.from_events(TRUE, reco, EDGES, EDGES, WEIGHTS, QUALITY > 1)
    passing = soft_cut(QUALITY, 1, 1e-9)
    soft = ju.Response.from_soft_events(TRUE, reco, EDGES, EDGES, 1e-9, WEIGHTS, passing, true_width=true_width)
    for field in ("matrix", "variance", "simulated", "generated_variance"):
        np.testing.assert_allclose(getattr(soft, field), getattr(hard, field))
    np.testing.assert_allclose(soft.outside.columns, hard.outside.columns)


def test_soft_histograms_keep_the_total_and_work_on_several_axes():
    assert soft_histogram(RECO, [-50, 1, 1.1, 50], 0.5, WEIGHTS).sum() == pytest.approx(WEIGHTS.sum())
    hard = np.histogram2d(TRUE, RECO, (EDGES, EDGES[1:]))[0]
    np.testing.assert_allclose(soft_histogram((TRUE, RECO), [EDGES, EDGES[1:]], [1e-9, 1e-8]), hard.ravel())


def test_gradients_reach_cut_edges_weights_and_observable():
    def figure(p):
        reco, weights, passing = (
            RECO + p[0] * QUALITY,
            WEIGHTS ** (1 + p[1]),
            soft_cut(QUALITY, 1 + p[2], 0.1),
        )
        response = ju.Response.from_soft_events(
            TRUE, reco, EDGES + p[3], EDGES * (1 + p[4]), 0.1, weights, passing, true_width=0.05
        )
        return (response.matrix**2).sum() + response.outside.columns.sum()

    differences = [(figure(step) - figure(-step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    assert np.abs(differences).min() > 1e-3
    np.testing.assert_allclose(jax.jit(jax.grad(figure))(np.zeros(5)), differences, rtol=1e-5)


def test_too_many_shares_are_refused():
    with pytest.raises(ju.InputError, match="limited"):
        soft_histogram(np.zeros(100_000), np.arange(10_000), 0.1)


def test_slices_open_bins_and_fakes_can_be_soft():
    slices = ju.Slices([0, 1, np.inf], [[-np.inf, 1, 2], [0.5, 1.5]])
    true = np.where(np.arange(400) % 9 == 0, np.nan, TRUE)
    arguments = true, (RECO, QUALITY), [0, 1, np.inf], slices
    hard = ju.Response.from_events(*arguments)
    soft = ju.Response.from_soft_events(*arguments, 1e-9, true_width=1e-9)
    np.testing.assert_allclose(soft.matrix, hard.matrix)
    np.testing.assert_allclose(soft.outside.columns, hard.outside.columns)

    def first(width):
        return soft_histogram((RECO, QUALITY), slices, width)[0]

    assert jax.jit(jax.grad(first))(0.2) == pytest.approx((first(0.2001) - first(0.1999)) / 2e-4, rel=1e-4)
