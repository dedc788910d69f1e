import jax
import numpy as np
import pytest
from scipy import integrate, stats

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
