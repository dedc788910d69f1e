"""Traced weights give the response and the unfolding of a plain call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunfold as ju

EDGES, RECO_EDGES = np.linspace(1, 9, 5), np.linspace(0, 10, 21)
RNG = np.random.default_rng(4)
TRUE = np.column_stack([RNG.exponential(2.0, 1500), RNG.random(1500) ** 3])
RECO = TRUE[:, 0] + RNG.normal(0, 0.5, 1500)
DETECTED = RNG.random(1500) < 0.8
STEP = 1e-6


def weights(slope):
    """So even that no count of effective events crosses a threshold."""
    return 2 + slope * np.tanh(TRUE[:, 0] / 4)


def response(slope, kind, bins):
    true = TRUE[:, : bins.ndim]
    if kind == "weights":
        return ju.Response.from_events(true, RECO, bins, RECO_EDGES, weights(slope), DETECTED)
    if kind == "reco weights":
        return ju.Simulation(true, RECO, None, DETECTED, reco_weights=weights(slope) / 3).response(bins, RECO_EDGES)
    totals = (bins.index(true) == np.arange(bins.size)[:, None]) @ weights(slope)
    generated = totals if kind == "totals" else ju.Simulation(true, None, weights(slope))
    selected = ju.Simulation(true[DETECTED], RECO[DETECTED], weights(slope)[DETECTED], generated=generated)
    return selected.response(bins, RECO_EDGES)


def assert_like_a_plain_call(function, slope=0.1):
    value, gradient = jax.jit(jax.value_and_grad(function), compiler_options=ju.compiler_options())(slope)
    assert value == pytest.approx(float(function(slope)), rel=1e-8)
    assert gradient == pytest.approx(float(function(slope + STEP) - function(slope - STEP)) / (2 * STEP), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "bins"),
    [
        ("reco weights", ju.Grid([1, 2, 4, np.inf])),
        ("events", ju.Grid(EDGES)),
        ("totals", ju.Grid([1, 2, 3, 4, np.inf])),
        ("weights", ju.Grid(EDGES, [0, 0.5, 1])),
        ("totals", ju.Slices([1, 2, 4], [[0, 0.3, 1], [0, 0.5, 0.9]])),
    ],
)
def test_fine_bins_and_shells(kind, bins):
    def figure(slope):
        found = response(slope, kind, bins)
        parts = found.fine.matrix, found.fine.variance, found.fine.simulated / 100, found.outside.shells.counts / 100
        return sum((part**2).sum() for part in parts)

    assert_like_a_plain_call(figure)


def test_weights_of_zero_leave_the_gradient_finite():
    def figure(slope):
        kept = weights(slope) * (abs(TRUE[:, 0] - 3) < 2.3)
        found = ju.Response.from_events(TRUE[:, 0], RECO, EDGES, RECO_EDGES, kept, DETECTED)
        return (found.fine.signal(found.fine.simulated) ** 2).sum()

    assert_like_a_plain_call(figure)


def test_an_unfolding_with_a_thin_simulation():
    counts = np.histogram(RNG.exponential(1.8, 3000) + RNG.normal(0, 0.5, 3000), RECO_EDGES)[0]

    def unfolded(slope):
        return ju.unfold(response(slope, "weights", ju.Grid(EDGES)), counts)

    def figure(slope):
        result = unfolded(slope)
        return jnp.log(result.values * result.errors).sum()

    assert unfolded(0.1).model.groups is not None
    assert_like_a_plain_call(figure)
