import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import jitted, xp
from jaxunfold.detector.soft import soft_cut, soft_histogram

_random = np.random.default_rng(0)
TRUE = _random.uniform(-0.2, 3.2, 400)
RECO, QUALITY, WEIGHTS = TRUE + _random.normal(0, 0.3, 400), *_random.uniform(0.5, 2, (2, 400))
EDGES = np.arange(4.0)
FIDUCIAL = np.arange(400) % 9 > 0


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


def simulation(p=(0, 0, 0), passing=QUALITY > 1):
    """With fakes, both weights, and lost events whose reco columns are not known."""
    reco, reco_weights = (xp.where(QUALITY > 0.6, x, np.nan) for x in (RECO + p[0] * QUALITY, QUALITY ** (1 + p[1])))
    weights = WEIGHTS ** (1 + p[2])
    generated = ju.Simulation(np.tile(TRUE[FIDUCIAL], 2), None, xp.tile(weights[FIDUCIAL], 2))
    return ju.Simulation(
        TRUE, reco, weights, passing, fiducial=FIDUCIAL, reco_weights=reco_weights, generated=generated
    )


@pytest.mark.parametrize("generated", [simulation().generated, None, [400.0, 500, 450]])
def test_a_narrow_soft_simulation_is_the_hard_one(generated):
    events = simulation().replace(weights=np.where(FIDUCIAL, WEIGHTS, np.nan), generated=generated)
    hard, soft = (each.response(EDGES, EDGES, fakes_uncertainty=0.1) for each in (events, events.soft(1e-9)))
    for field in ("matrix", "variance", "simulated", "generated_variance"):
        assert getattr(soft, field) == pytest.approx(getattr(hard, field))
    for field in ("columns", "variance", "uncertainty"):
        np.testing.assert_allclose(getattr(soft.outside, field), getattr(hard.outside, field))


def varied_counts(events, hard=False):
    """The counts of a model with each kind of systematic that events give, one standard deviation off."""
    background = events.replace(true=None, generated=None, weights=None)
    drawn = {"values": QUALITY * 1e3 % 1, "reco": events, "reco_bins": EDGES, "sampled": ju.Uniform(0, 1)}
    if hard:
        drawn |= {key: each[events.detected] for key, each in (("values", drawn["values"]), ("reco", RECO))}
        drawn["weights"] = QUALITY[events.detected]
    systematics = [
        ju.Variation(
            "scale", events.replace(reco=1.1 * events.reco), events.replace(reco=0.8 * events.reco), profiled=False
        ),
        ju.Variation("tag", events.replace(reco_weights=events.reco_weights / QUALITY), profiled=False),
        ju.Variation("shape", background, of="background", profiled=False),
        ju.Systematic.from_events("ice", **drawn, profiled=False),
    ]
    model = ju.Model(events.response(EDGES, EDGES), background=np.full(3, 100.0), systematics=systematics)
    return model.fold(np.array([300.0, 200, 100]), {"scale": 1, "tag": 0.5, "shape": 1, "ice": 0.8})


def test_narrow_soft_systematics_are_the_hard_ones():
    np.testing.assert_allclose(varied_counts(simulation().soft(1e-9)), varied_counts(simulation(), hard=True))


def test_gradients_pass_through_generated_events_both_weights_and_systematics():
    def figure(p):
        passing = soft_cut(QUALITY, 1 + p[3], 0.1) * (QUALITY > 0.6)
        return varied_counts(simulation(p, passing).soft(0.1, fraction=0.8)) @ np.array([1.0, -2, 3])

    differences = [(figure(step) - figure(-step)) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert np.abs(differences).min() > 1
    np.testing.assert_allclose(jitted(jax.grad(figure))(np.zeros(4)), differences, rtol=1e-6)


def test_a_minibatch_has_the_totals_and_the_variance_of_the_whole_sample():
    batch = ju.Simulation(TRUE, RECO, WEIGHTS).soft(0.1, fraction=1 / 5)
    whole = ju.Simulation(*(np.tile(each, 5) for each in (TRUE, RECO, WEIGHTS))).soft(0.1)
    for ours, wanted in zip(*(jax.tree.leaves(each.response(EDGES, EDGES)) for each in (batch, whole)), strict=True):
        np.testing.assert_allclose(ours, wanted)


def test_soft_and_hard_events_do_not_mix():
    hard = ju.Simulation(TRUE, RECO)
    with pytest.raises(ju.InputError, match="for training"):
        ju.unfold_events(hard.soft(0.1), RECO, {"x": EDGES}, reco_bins={"x": EDGES})
    with pytest.raises(ju.InputError, match="do not mix"):
        ju.Model(hard.response(EDGES, EDGES), systematics=ju.Variation("scale", hard.soft(0.1), hard))
    with pytest.raises(ju.InputError, match="must be soft"):
        ju.Systematic.from_events("ice", QUALITY, hard, EDGES, ju.Uniform(0, 2))
