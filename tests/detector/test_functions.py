import jax
import numpy as np
import pytest
from scipy import integrate, interpolate, stats

import jaxunfold as ju

TRUE_EDGES, RECO_EDGES = np.array([1.0, 2, 4]), np.linspace(0, 5, 11)


@pytest.mark.parametrize(
    "resolution",
    [lambda x: 0.05 * x, lambda x: stats.norm(x, 0.05 * x), lambda x: stats.norm(x, 0.05 * x).cdf],
    ids=["sigma", "distribution", "cdf"],
)
def test_bins_are_averaged_over_the_spectrum(resolution):
    response = ju.Response.from_functions(np.tanh, resolution, TRUE_EDGES, RECO_EDGES, spectrum=lambda x: x**-3.0)
    expected, _ = integrate.quad_vec(
        lambda x: x**-3 * np.tanh(x) * np.diff(stats.norm.cdf(RECO_EDGES, x, 0.05 * x)), 2, 4
    )
    np.testing.assert_allclose(response.simulated, [3 / 8, 3 / 32])
    np.testing.assert_allclose(response.matrix[:, 1], expected / (3 / 32), atol=1e-7)
    np.testing.assert_allclose(response.fine.rebin(TRUE_EDGES).matrix, response.matrix)


def test_both_tails_keep_their_digits():
    response = ju.Response.from_functions(1.0, 1.0, [-0.5, 0.5], [-31, -30, 30, 31], points=1)
    np.testing.assert_allclose(response.matrix[[0, 2], 0], stats.norm.sf(30) - stats.norm.sf(31), rtol=1e-12)


def test_gradients_reach_the_resolution():
    def leak(sigma):
        return ju.Response.from_functions(0.5, sigma, TRUE_EDGES, RECO_EDGES, points=2).matrix[1, 0]

    assert jax.jit(jax.grad(leak))(0.4) == pytest.approx((leak(0.4001) - leak(0.3999)) / 2e-4, rel=1e-5)


@pytest.mark.parametrize(
    ("efficiency", "resolution", "message"),
    [
        (80, 1, "efficiency must be at most 1"),
        (lambda x: 1 - x, 1, "efficiency must be zero or more"),
        (1, 0, "resolution must be positive"),
        (1, lambda x: stats.norm(x).sf, "must rise"),
    ],
)
def test_bad_functions_are_refused(efficiency, resolution, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Response.from_functions(efficiency, resolution, TRUE_EDGES, RECO_EDGES)


def test_open_reco_bins_take_the_tails():
    def matrix(sigma):
        return ju.Response.from_functions(1.0, sigma, [0, 2], [-np.inf, 0, 3, np.inf], points=1).matrix[:, 0]

    np.testing.assert_allclose(matrix(1.0), np.diff(stats.norm.cdf([-np.inf, -1, 2, np.inf])))
    np.testing.assert_allclose(jax.jit(jax.jacobian(matrix))(1.0)[0], stats.norm.pdf(1))
    with pytest.raises(ju.InputError, match="open true bin"):
        ju.Response.from_functions(1.0, 1.0, [0, 2, np.inf], [0, 1])


EDGES = np.geomspace(1, 100, 11)


def manual(resolution=lambda x: stats.lognorm(0.2, scale=x), efficiency=lambda x: x / (x + 2), **options):
    return ju.Response.from_functions(efficiency, resolution, EDGES, EDGES, **options)


def test_the_spectrum_goes_on_beyond_the_range():
    def counts_from(low, high):
        def density(x):
            return 1e6 * x**-2.7 * x / (x + 2) * np.diff(stats.norm.cdf(np.log(EDGES / x) / 0.2))

        return integrate.quad_vec(density, low, high, points=[1, 10, 100])[0]

    response, truth = manual(spectrum=lambda x: x**-2.7), -np.diff(1e6 * EDGES**-1.7 / 1.7)
    outside = response.outside
    fed = outside.columns * (outside.anchors @ truth)[:, None]
    np.testing.assert_allclose(fed, [counts_from(0.1, 1), counts_from(100, 1000)], rtol=1e-4, atol=1e-2)
    counts = counts_from(0.1, 1000)
    assert np.linalg.solve(response.matrix, counts)[0] > 1.3 * truth[0]
    for result in ju.unfold(response, counts), ju.fit(ju.Model(response), counts):
        np.testing.assert_allclose(result.values, truth, rtol=0.01)


def test_the_spectrum_stops_where_it_must():
    def sides(response):
        return response.outside and response.outside.names

    assert sides(manual(spectrum_ends=True)) is None
    assert sides(manual(spectrum_ends=(False, True))) == ("underflow",)
    assert sides(ju.Response.from_functions(1.0, 0.5, [0, 1, 2], [0, 1, 2])) == ("overflow",)
    assert sides(manual(efficiency=interpolate.interp1d([1, 150], [0.5, 0.5]))) == ("overflow",)
    assert sides(manual(spectrum=lambda x: np.sqrt(100 - x))) == ("underflow",)
    assert sides(manual(efficiency=lambda x: 1.0 * (x > 1))) == ("overflow",)
    # With an even resolution this spectrum would give infinitely many counts.
    assert manual(0.5, 1.0, spectrum=lambda x: x**-2.7).outside.columns.sum() < 10
    with pytest.raises(ju.InputError, match="spectrum_ends"):
        manual(spectrum_ends=(1, 100))


def test_gradients_reach_the_events_from_outside():
    def fed(index):
        edges = np.arange(1.0, 5)
        response = ju.Response.from_functions(0.5, lambda x: 0.3 * x, edges, edges, spectrum=lambda x: x**-index)
        return response.outside.columns.sum()

    assert jax.jit(jax.grad(fed))(1.5) == pytest.approx((fed(1.5001) - fed(1.4999)) / 2e-4, rel=1e-5)


def test_a_trace_fills_only_the_shells_that_a_concrete_call_keeps():
    """`unfold` makes a cell of each, however faint, so others would change its errors and their derivatives."""

    def shells(resolution):
        return ju.Response.from_functions(0.8, resolution, TRUE_EDGES, RECO_EDGES, points=1).outside.shells.counts

    traced, slopes = map(np.asarray, jax.jit(lambda at: jax.jvp(shells, (at,), (1.0,)))(0.1))
    filled = traced.any(axis=1)
    np.testing.assert_allclose(traced[filled], shells(0.1), atol=1e-15)
    np.testing.assert_allclose(slopes[filled], (shells(0.1 + 1e-6) - shells(0.1 - 1e-6)) / 2e-6, atol=1e-8)
