import jax
import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from jaxunfold._core.arrays import replace
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH, workload_model

LEVELS = [0.1587, 0.5, 0.8413]


def assert_quantiles(draws, cdf, ess):
    """The share of probability below each sample quantile, within four of its Monte Carlo errors."""
    np.testing.assert_allclose(
        cdf(np.quantile(draws, LEVELS)), LEVELS, atol=4 * 0.5 / np.sqrt(min(ess, draws.size) / 2)
    )


@pytest.mark.parametrize("method", ["nuts", "hmc"])
def test_quantiles_agree_with_funfolding(stored, method):
    peer = stored("funfolding")
    model = workload_model(peer).with_regularizer(tau=peer["tau"], d=peer["d"])
    posterior = ju.sample(model, peer["counts"], draws=2000, method=method)
    assert posterior.converged and posterior.draws.shape == (4, 2000, 15)
    found, expected = (
        np.vstack([posterior.median, *posterior.interval()]),
        np.vstack([peer["median"], peer["interval"]]),
    )
    assert np.abs((found - expected) / posterior.errors).max() < 4 * 1.5 * np.sqrt(1 / 4000 + 1 / peer["ess"].min())


def test_the_prior_is_flat_in_f_up_to_the_bound_and_in_a_uniform_nuisance():
    idle = ju.Systematic.from_slopes("idle", 0.0, prior=ju.Uniform(-0.1, 0))
    model = ju.Model(ju.Response(np.diag([0.5, 0.5, 0.5])), ju.LogTikhonov(1e9, 0.1), systematics=[idle])
    posterior = ju.sample(model, [0, 2, 10], upper=20, draws=2000)
    for j, count in enumerate([0, 2, 10]):
        gamma = stats.gamma(count + 1, scale=2)
        assert_quantiles(posterior.draws[..., j], lambda f, gamma=gamma: gamma.cdf(f) / gamma.cdf(20), posterior.ess[j])
    assert_quantiles(posterior.nuisance_draws["idle"], stats.uniform(-0.1, 0.1).cdf, posterior.nuisance_ess[0])
    assert posterior.draws.max() < 20

    data = posterior.to_arviz()
    np.testing.assert_array_equal(data.posterior["spectrum"], posterior.draws)
    assert data.posterior["idle"].shape == data.sample_stats["diverging"].shape == (4, 2000)

    stuck = replace(posterior, r_hat=posterior.r_hat + 1, diverging=~posterior.diverging)
    assert not stuck.converged and "not mixed" in str(stuck) and "8000 transitions diverged" in str(stuck)
    with pytest.warns(ju.UnfoldingWarning, match="take more draws"):
        assert not ju.sample(model, [0, 2, 10], upper=20, draws=6).converged


def test_a_nuisance_that_the_data_cannot_constrain_keeps_its_prior():
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.01, 0.1), systematics=[ju.Systematic.rate("rate", 0.15)])
    posterior = ju.sample(model, COUNTS)
    assert_quantiles(posterior.nuisance_draws["rate"], stats.norm.cdf, posterior.nuisance_ess[0])


def test_a_sampled_strength_follows_the_marginal_likelihood():
    model = ju.Model(ju.Response(MATRIX), ju.Tikhonov(1), likelihood=ju.Gaussian(MATRIX @ TRUTH))
    posterior, taus = ju.sample(model, COUNTS, strength=(1e2, 1e8)), np.geomspace(1e2, 1e8, 400)
    weights = np.exp(-ju.scan(model, COUNTS, tau=taus).criterion("marginal_likelihood"))
    cdf = lambda tau: np.interp(tau, taus, (np.cumsum(weights) - weights / 2) / weights.sum())  # noqa: E731
    assert_quantiles(posterior.nuisance_draws["tau"], cdf, posterior.nuisance_ess[0])


def test_chains_bounce_off_the_walls_of_a_spline():
    # Steps of degree zero are bins again, whose posterior is known.
    model = ju.Model(ju.Response(np.eye(6), EDGES), spectrum=ju.Splines([0, 3, 6], degree=0))
    posterior = ju.sample(model, [2, 1, 2, 0, 0, 0])
    for j, count in ((0, 5), (5, 0)):
        assert_quantiles(posterior.draws[..., j], stats.gamma(count + 1, scale=1 / 3).cdf, posterior.ess[j])


def test_a_shaped_spline_has_a_proper_posterior_close_to_its_fit():
    spectrum = ju.ShapedSplines(ju.shapes.Exponential(), [1e3, 0.5], [0, 2, 4, 5.5])
    model = ju.Model(ju.Response(MATRIX, EDGES), ju.MaxEnt(30), spectrum)
    posterior, fit = ju.sample(model, COUNTS, draws=500), ju.fit(model, COUNTS)
    assert np.abs((posterior.values - fit.values) / fit.errors).max() < 0.4
    np.testing.assert_allclose(posterior.errors, fit.errors, rtol=0.2)


def test_the_exported_density_is_the_objective_with_its_jacobian():
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.1, 1))
    density = ju.log_density(model, COUNTS)

    @jax.jit
    def remainder(y):
        f = density.values(y)
        objective = ju.Poisson()(MATRIX @ f, COUNTS) + model.regularizer.penalty(f)
        return density(y) + objective - jax.numpy.linalg.slogdet(jax.jacfwd(density.values)(y))[1]

    points = np.random.default_rng(0).multivariate_normal(density.start, 9 * density.covariance, 5)
    assert np.ptp([remainder(y) for y in points]) < 1e-8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "gibbs"}, "method"),
        ({"chains": 0}, "chains"),
        ({"draws": 10**9}, "limit"),
        ({"strength": (1, 2)}, "regularizer"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.sample(ju.Model(ju.Response(MATRIX)), COUNTS, **options)


@pytest.mark.parametrize(
    ("matrix", "counts", "fault"),
    [([[0.9, 0.3], [0.1, 0.7]], [5, 500], "poor goodness of fit"), (np.full((2, 2), 0.5), [150, 150], "cannot tell")],
)
def test_a_posterior_warns_as_its_fit_would(matrix, counts, fault):
    with pytest.warns(ju.UnfoldingWarning, match=fault):
        ju.sample(ju.Model(ju.Response(matrix)), counts)
