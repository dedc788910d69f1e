import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxunfold as ju
from jaxunfold import Counts
from jaxunfold.model import gaussian_nll, poisson_nll
from tests.problems import BASE, COUNTS, MATRIX, half_deviance


def test_poisson_matches_scipy_and_has_a_gradient_in_empty_bins():
    expected, counts = np.array([3.0, 0.5, 0, 40]), np.array([2.0, 0, 0, 51])
    assert poisson_nll(expected, counts) == pytest.approx(
        np.sum(stats.poisson.logpmf(counts, counts) - stats.poisson.logpmf(counts, expected))
    )
    np.testing.assert_allclose(jax.grad(poisson_nll)(expected, counts), [1 / 3, 1, 1, -11 / 40])


def test_poisson_keeps_its_digits_at_huge_counts():
    assert poisson_nll([1e14 + 1e7], [1e14]) == pytest.approx(0.5, abs=1e-6)


def test_gaussian_matches_scipy():
    covariance = np.array([[2.0, 0.5], [0.5, 1]])
    normal = stats.multivariate_normal([1, 2], covariance)
    assert gaussian_nll([1, 2], [0, -1], covariance) == pytest.approx(normal.logpdf([1, 2]) - normal.logpdf([0, -1]))


@pytest.mark.parametrize(
    ("covariance", "cause"),
    [([[1, 0.5], [0.4, 1]], "not symmetric"), ([[1, 1], [1, 1]], "not positive definite"), ([1, 0], "bin 1")],
)
def test_bad_covariances_are_named(covariance, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.Gaussian(covariance)


def test_tunfold_is_reproduced(stored):
    peer = stored("tunfold")
    regularizer, likelihood = ju.Tikhonov(peer["tunfold_tau"] ** -2), ju.Gaussian(np.diag(peer["counts"]))
    model = ju.Model(ju.Response(peer["response"]), regularizer, likelihood=likelihood)
    fit = ju.fit(model, peer["counts"], covariance="propagated")
    np.testing.assert_allclose(fit.values, peer["values"], rtol=1e-9)
    np.testing.assert_allclose(fit.covariance, peer["covariance"], rtol=1e-9)
    assert "propagated" in fit.covariance_kind


def test_a_full_covariance_gives_the_linear_solution_unless_bounded():
    counts = COUNTS - 60
    covariance = np.diag(COUNTS) + 0.01 * np.outer(COUNTS, COUNTS)
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    rows = np.vstack([whitener @ MATRIX, np.diff(np.eye(6), 2, axis=0) / 100])
    goal = np.append(whitener @ counts, np.zeros(4))
    parts = {"regularizer": ju.Tikhonov(1e4), "likelihood": ju.Gaussian(covariance)}
    fit = ju.fit(ju.Model(ju.Response(MATRIX), **parts), counts)
    assert fit.values.min() < 0
    np.testing.assert_allclose(fit.values, np.linalg.lstsq(rows, goal)[0], rtol=1e-9)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(rows.T @ rows), rtol=1e-8)
    with pytest.warns(ju.UnfoldingWarning, match="goodness"):
        bounded = ju.fit(ju.Model(ju.Response(MATRIX), spectrum=ju.Bins(nonnegative=True), **parts), counts)
    np.testing.assert_allclose(bounded.values, optimize.nnls(rows, goal)[0], atol=1e-7)


def test_weighted_events_get_the_errors_of_their_squared_weights():
    fit = ju.fit(ju.Model(ju.Response(BASE)), Counts([150, 150], [600, 300]))
    inverse = np.linalg.inv(BASE)
    np.testing.assert_allclose(fit.covariance, inverse @ np.diag([600, 300]) @ inverse.T)


def test_an_off_region_equals_a_fit_of_every_background_bin():
    off, alpha = np.array([900.0, 0, 400, 380, 0, 200, 90, 0, 40, 3, 0, 1]), 0.2
    on = COUNTS + np.round(alpha * off)
    fit = ju.fit(ju.Model(ju.Response(MATRIX), background=ju.OffRegion(off, alpha, grouped=False)), on)

    def objective(x):
        return half_deviance(MATRIX @ (x[:6] ** 2) + alpha * x[6:] ** 2, on) + half_deviance(x[6:] ** 2, off)

    full = optimize.minimize(objective, np.sqrt(np.append(fit.values + 5, off + 1)), method="BFGS", jac="3-point")
    assert fit.objective == pytest.approx(full.fun, abs=1e-6)
    np.testing.assert_allclose(fit.values, full.x[:6] ** 2, rtol=1e-4)


def test_an_off_region_adds_its_poisson_error():
    fit = ju.fit(ju.Model(ju.Response([[1.0]]), background=ju.OffRegion([400], 0.5)), [300])
    np.testing.assert_allclose([fit.values[0], fit.errors[0]], [100, np.sqrt(300 + 100)])
