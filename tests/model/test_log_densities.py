import jax
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro import infer
from scipy import stats

import jaxunfold as ju

EDGES = np.linspace(1, 6, 6)
RESPONSE = ju.Response(ju.Response.from_functions(0.8, 0.5, EDGES, np.linspace(1, 6, 9)).matrix, EDGES)
X = np.array([30.0, 22, 9, 5, 0.5])
EXPECTED = RESPONSE.matrix @ X
COUNTS = np.array([9.0, 17, 8, 5, 4, 0, 2, 0])
CURVATURE = np.diff(np.eye(5), 2, axis=0)


def test_the_poisson_likelihood_with_a_nuisance_and_an_off_region():
    off, means = COUNTS[::-1], np.linspace(1, 8, 8)
    rate = ju.Systematic.rate("rate", 0.1, ju.Normal(0, 2))
    model = ju.Model(RESPONSE, background={"off": ju.OffRegion(off, 0.2), "top": np.ones(8)}, systematics=rate)
    wanted = stats.poisson.logpmf(COUNTS, 1.1 * EXPECTED + 1 + 0.2 * means) + stats.poisson.logpmf(off, means)
    assert model.log_likelihood([*X, 0.5], COUNTS, means) == pytest.approx(wanted.sum(), 1e-12)
    with pytest.raises(ju.InputError, match="off_means"):
        model.log_likelihood([*X, 0.5], COUNTS)


def test_the_plain_poisson_likelihood():
    model = ju.Model(RESPONSE)
    assert model.log_likelihood(X, COUNTS) == pytest.approx(stats.poisson.logpmf(COUNTS, EXPECTED).sum(), 1e-12)
    assert model.log_likelihood(0 * X, 0 * COUNTS) == 0 and model.log_likelihood(0 * X, COUNTS) == -np.inf
    with pytest.raises(ju.InputError, match="weighted"):
        model.log_likelihood(X, ju.Counts(COUNTS, 2 * COUNTS))


@pytest.mark.parametrize("covariance", [EXPECTED, np.diag(EXPECTED) + 0.1 * np.outer(EXPECTED, EXPECTED)])
def test_the_gaussian_likelihood(covariance):
    found = ju.Model(RESPONSE, likelihood=ju.Gaussian(covariance)).log_likelihood(X, COUNTS)
    assert found == pytest.approx(stats.multivariate_normal(EXPECTED, covariance).logpdf(COUNTS), 1e-12)


@pytest.mark.parametrize(("regularizer", "unit"), [(ju.Tikhonov(1.0), 1), (ju.LogTikhonov(1.0, 2.0), np.log(10))])
def test_an_improper_prior_is_scipys_singular_normal(regularizer, unit):
    model = ju.Model(RESPONSE, regularizer)
    seen = np.linalg.pinv(CURVATURE) @ CURVATURE @ X
    for tau in (0.1, 1e3):
        normal = stats.multivariate_normal(None, tau * unit**2 * np.linalg.pinv(CURVATURE.T @ CURVATURE), True)
        assert model.with_regularizer(tau=tau).log_prior(X) == pytest.approx(normal.logpdf(seen), 1e-10)
    assert model.log_prior(X - 1) == -np.inf


def test_a_proper_prior_with_nuisances():
    priors = {"normal": ju.Normal(0, 2), "flat": ju.Uniform(-1, 3), "free": ju.Free()}
    systematics = [ju.Systematic.rate(name, 0.1, prior) for name, prior in priors.items()]
    penalty = ju.Tikhonov(4.0, order=0, bias=X + 1)
    model = ju.Model(RESPONSE, penalty, likelihood=ju.Gaussian(EXPECTED), systematics=systematics)
    wanted = stats.norm(X + 1, 2).logpdf(X).sum() + stats.norm.logpdf(0.3) + np.log(1 / 2)
    assert model.log_prior([*X, 0.3, -0.9, 70]) == pytest.approx(wanted)
    assert model.log_prior([*X, 0.3, -1.1, 70]) == -np.inf


@pytest.mark.parametrize("regularizer", [ju.MaxEnt(1.0), ju.Tikhonov(1.0, order=0)])
def test_priors_without_a_known_normalisation_are_refused(regularizer):
    with pytest.raises(ju.InputError, match="no known normalisation"):
        ju.Model(RESPONSE, regularizer).log_prior(X / 10)


def test_numpyro_finds_the_closed_form_posterior_of_tau():
    model = ju.Model(RESPONSE, ju.Tikhonov(1.0), likelihood=ju.Gaussian(np.full(8, 0.25)))

    def hierarchy():
        tau = numpyro.sample("tau", dist.LogUniform(1.0, 1e4))
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (5,)))
        numpyro.factor("prior", model.with_regularizer(tau=tau).log_prior(x))
        numpyro.factor("counts", model.log_likelihood(x, COUNTS))

    chain = infer.MCMC(infer.NUTS(hierarchy), num_warmup=300, num_samples=3000, progress_bar=False)
    chain.run(jax.random.key(0))
    found = np.log(np.asarray(chain.get_samples()["tau"]))

    # The counts are normal, with a very wide prior on a straight line.
    line = np.vander(np.arange(5), 2)
    logs = np.linspace(0, np.log(1e4), 200)
    priors = [np.exp(log) * np.linalg.pinv(CURVATURE.T @ CURVATURE) + 1e6 * line @ line.T for log in logs]
    covariances = RESPONSE.matrix @ np.array(priors) @ RESPONSE.matrix.T + 0.25 * np.eye(8)
    evidence = [stats.multivariate_normal(None, each).pdf(COUNTS) for each in covariances]
    mean = np.average(logs, weights=evidence)
    assert found.mean() == pytest.approx(mean, abs=0.12)
    assert found.std() == pytest.approx(np.average((logs - mean) ** 2, weights=evidence) ** 0.5, rel=0.1)


def test_a_sum_of_penalties_with_different_centres_is_one_normal():
    penalty = ju.Tikhonov(4.0, order=0, bias=X + 1) + ju.Tikhonov(2.0)
    covariance = np.linalg.inv(np.eye(5) / 4 + CURVATURE.T @ CURVATURE / 2)
    wanted = stats.multivariate_normal(covariance @ (X + 1) / 4, covariance).logpdf(X)
    assert ju.Model(RESPONSE, penalty, likelihood=ju.Gaussian(EXPECTED)).log_prior(X) == pytest.approx(wanted)
