"""Noise must not set its own weight: sparse off counts, and weighted on counts."""

import jax
import numpy as np
import pytest

import jaxunfold as ju

EDGES = np.geomspace(1, 100, 9)
CHANNELS = 200
MATRIX = ju.Response.from_functions(np.ones_like, lambda x: 0.2 * x, EDGES, np.geomspace(1, 100, CHANNELS + 1)).matrix
RESPONSE = ju.Response(MATRIX, EDGES)
SHARES = -np.diff(EDGES**-0.5) / 0.9
PLACE = np.linspace(0, 1, CHANNELS)
BACKGROUNDS = {
    "flat": np.ones(CHANNELS),
    "peaked": 0.3 + 14 * np.exp(-(((PLACE - 0.3) / 0.02) ** 2) / 2),
    "steep": np.exp(-8 * PLACE),
}
TOYS = 400


def fit(counts, background):
    spectrum = ju.ShapedSplines(ju.shapes.PowerLaw(), [100, 1.5])
    return ju.fit(ju.Model(RESPONSE, spectrum=spectrum, background=background), counts)


def unfold(counts, background):
    return ju.unfold(RESPONSE, counts, background)


@jax.jit(static_argnums=0)
def totals(method, on, variance, off, alpha):
    def one(toy):
        on, variance, off = toy
        result = method(ju.Counts(on, variance), None if off is None else ju.OffRegion(off, alpha))
        total = result.rebin(EDGES[[0, -1]])
        return total.values[0], total.interval(), total.interval(0.95), result.p_value

    return jax.lax.map(one, (on, variance, off))


def assert_unbiased_and_covering(found, total):
    values, *intervals, p_values = jax.tree.map(np.ravel, found)
    inner, outer = (np.mean((low <= total) & (total <= high)) for low, high in intervals)
    assert values.mean() == pytest.approx(total, rel=0.03)
    assert 0.6 < inner < 0.9 and outer > 0.88
    assert np.mean(p_values < 1e-4) < 0.01


@pytest.mark.parametrize("method", [unfold, fit])
@pytest.mark.parametrize("shape", BACKGROUNDS)
@pytest.mark.parametrize(
    ("off_mean", "alpha", "total"), [(0.05, 0.05, 200), (0.05, 3, 200), (0.2, 3, 300), (5, 0.05, 200), (5, 3, 800)]
)
def test_sparse_off_counts_leave_the_total_unbiased(method, shape, off_mean, alpha, total):
    random = np.random.default_rng(0)
    means = off_mean * BACKGROUNDS[shape] / BACKGROUNDS[shape].mean()
    on = random.poisson(MATRIX @ (total * SHARES) + alpha * means, (TOYS, CHANNELS))
    off = random.poisson(means, (TOYS, CHANNELS))
    assert_unbiased_and_covering(totals(method, 1.0 * on, None, 1.0 * off, 1.0 * alpha), total)


def test_the_w_statistic_loses_signal_that_the_default_finds():
    random = np.random.default_rng(0)
    on = random.poisson(1.6, CHANNELS)
    off = random.poisson(0.2, CHANNELS)
    response = ju.Response(np.full((CHANNELS, 1), 1 / CHANNELS))
    grouped, free = (ju.fit(ju.Model(response, background=ju.OffRegion(off, 3, each)), on) for each in (True, False))
    assert abs(grouped.values[0] - 200) < 2 * grouped.errors[0] < grouped.values[0] - free.values[0]
    assert grouped.errors[0] == pytest.approx(np.sqrt(on.sum() + 9 * off.sum()), rel=0.2)


@pytest.mark.parametrize("method", [unfold, fit])
@pytest.mark.parametrize(("sigma", "follow_spectrum"), [(1.0, True), (1.5, False)])
def test_log_normal_weights_leave_the_total_unbiased(method, sigma, follow_spectrum):
    random = np.random.default_rng(0)
    expected = MATRIX @ (1000 * SHARES)
    events = 10 * (np.ones(CHANNELS) if follow_spectrum else expected / expected.mean())
    cells = np.repeat(np.arange(TOYS * CHANNELS), random.poisson(events, (TOYS, CHANNELS)).ravel())
    weights = random.lognormal(-(sigma**2) / 2, sigma, len(cells)) * (expected / events)[cells % CHANNELS]
    sums, squares = (np.bincount(cells, each, TOYS * CHANNELS).reshape(TOYS, -1) for each in (weights, weights**2))
    assert_unbiased_and_covering(totals(method, sums, squares, None, None), 1000)


def test_an_empty_tail_of_weighted_counts_has_the_error_of_about_one_event():
    matrix = np.array([[1, 1e-30], [1e-30, 0.5], [0, 0.5]])
    result = ju.fit(ju.Model(ju.Response(matrix)), ju.Counts([200, 0, 0], [400, 0, 0]))
    np.testing.assert_allclose(result.errors, [20, 2], rtol=0.01)
