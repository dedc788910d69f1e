import contextlib

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.linalg import null_space

import jaxunfold as ju
from tests.problems import COUNTS, MATRIX, TRUTH, smearing, workload_model

TAUS = np.geomspace(1e2, 1e8, 13)
VARIANCE = MATRIX @ TRUTH
CURVATURE = np.diff(np.eye(6), 2, axis=0)


@pytest.fixture(scope="module")
def linear():
    return ju.scan(ju.Model(ju.Response(MATRIX), ju.Tikhonov(1), likelihood=ju.Gaussian(VARIANCE)), COUNTS, tau=TAUS)


def closed_form(tau, kept=slice(None)):
    weighted = MATRIX[kept].T / VARIANCE[kept]
    covariance = np.linalg.inv(weighted @ MATRIX[kept] + CURVATURE.T @ CURVATURE / tau)
    return covariance @ weighted @ COUNTS[kept], covariance


@pytest.mark.parametrize("name", ["small", "low_counts", "medium", "large"])
def test_every_point_of_a_workload_reaches_the_stored_minimum(stored, name):
    problem = stored(name)
    scan = ju.scan(workload_model(problem), problem["counts"], tau=problem["tau"], d=problem["d"])
    assert scan.converged.all()
    np.testing.assert_allclose(scan.objective, problem["objective"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(scan.values, problem["values"], rtol=2e-3, atol=2e-3)


def test_axes_follow_the_keywords_in_any_order_of_values():
    model, taus, offsets = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(1, 1)), [1e-2, 5, 1e-4], [3, 0.1]
    scan = ju.scan(model, COUNTS, d=offsets, tau=taus)
    traced = jax.jit(lambda taus: ju.scan(model, COUNTS, d=offsets, tau=taus).values)(np.array(taus))
    np.testing.assert_allclose(traced, scan.values, rtol=1e-7)
    for i, j in np.ndindex(2, 3):
        fit = ju.fit(ju.Model(ju.Response(MATRIX), ju.LogTikhonov(taus[j], offsets[i])), COUNTS)
        np.testing.assert_allclose(scan.values[i, j], fit.values, rtol=1e-7)
        np.testing.assert_allclose(scan.errors[i, j], fit.errors, rtol=1e-6)


def test_marginal_likelihood_is_exact_for_a_linear_model(linear):
    def evidence(tau):
        # The part of the counts that no straight line affects is normal about zero.
        across = null_space((MATRIX @ null_space(CURVATURE)).T).T
        bends = MATRIX @ np.linalg.pinv(CURVATURE)
        covariance = across @ (np.diag(VARIANCE) + tau * bends @ bends.T) @ across.T
        return stats.multivariate_normal(cov=covariance).logpdf(across @ COUNTS)

    assert np.ptp(linear.criterion("marginal_likelihood") + [evidence(tau) for tau in TAUS]) < 1e-6
    assert linear.best().model.regularizer.tau == max(TAUS, key=evidence)


def test_cross_validation_equals_leaving_out_each_bin(linear):
    def score(tau):
        misses = [COUNTS[i] - MATRIX[i] @ closed_form(tau, np.arange(12) != i)[0] for i in range(12)]
        return np.sum(np.square(misses) / VARIANCE) / 2

    np.testing.assert_allclose(linear.criterion("cross-validation"), [score(tau) for tau in TAUS], rtol=1e-8)


def test_global_correlation(linear):
    def mean(covariance):
        return np.sqrt(1 - 1 / (np.diag(covariance) * np.diag(np.linalg.inv(covariance)))).mean()

    gains = [closed_form(tau)[1] @ MATRIX.T / VARIANCE for tau in TAUS]
    wanted = [mean(gain * VARIANCE @ gain.T) for gain in gains]
    np.testing.assert_allclose(linear.criterion("global_correlation"), wanted)


def test_chi2_to_the_truth_over_toys(linear):
    study = linear.against(TRUTH, toys=2000)
    covariance = closed_form(TAUS[4])[1]
    gain = covariance @ MATRIX.T / VARIANCE
    bias = gain @ VARIANCE - TRUTH
    assert study.chi2[4] == pytest.approx(np.sum((bias**2 + gain**2 @ VARIANCE) / np.diag(covariance)), rel=0.05)
    np.testing.assert_allclose(study.bias[4], bias, atol=4)
    np.testing.assert_allclose(study.coverage[-1], 0.683, atol=0.04)
    assert not study.failures.any()


def test_l_curve_curvature_matches_differences(linear):
    def point(log_tau):
        f = closed_form(np.exp(log_tau))[0]
        return np.log([np.sum((MATRIX @ f - COUNTS) ** 2 / VARIANCE) / 2, np.sum((CURVATURE @ f) ** 2) / 2])

    before, at, after = (point(np.log(TAUS[5]) + step) for step in (-1e-3, 0, 1e-3))
    (dx, dy), (ddx, ddy) = (after - before) / 2e-3, (after - 2 * at + before) / 1e-6
    curve = linear.l_curve()
    np.testing.assert_allclose([curve.x[5], curve.y[5]], at)
    assert curve.curvature[5] == pytest.approx((dx * ddy - dy * ddx) * np.sign(dx) / np.hypot(dx, dy) ** 3, rel=1e-4)


def test_a_best_point_at_the_edge_or_a_missing_corner_warns(linear):
    scan = ju.scan(linear.model, COUNTS, tau=TAUS * 1e4)
    with pytest.warns(ju.UnfoldingWarning, match="scan's edge"):
        assert scan.best().model.regularizer.tau == TAUS[0] * 1e4
    with pytest.warns(ju.UnfoldingWarning, match="no corner"):
        ju.scan(linear.model, MATRIX @ TRUTH, tau=TAUS * 1e4).best("l_curve")


def test_failed_fits_are_counted_and_never_chosen(linear):
    with pytest.warns(ju.UnfoldingWarning, match="1 of 13 fits of the scan failed"):
        scan = ju.scan(linear.model, COUNTS, tau=np.append(1e-310, TAUS[1:]))
    assert np.isnan(scan.criterion()[0]) and "1 failed" in str(scan)
    np.testing.assert_allclose(scan.best().values, linear.best().values)


def test_toys_choose_their_own_strength(linear):
    counts = np.stack([COUNTS, MATRIX @ np.linspace(900, 100, 6)])
    best = ju.scan_each(linear.model, counts, tau=TAUS).best()
    np.testing.assert_allclose(best.values[0], linear.best().values)
    assert best.experiment.fields["tau"][1] == TAUS[0] and best.converged.all()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"alpha": [1]}, "no field 'alpha' to scan, only tau"),
        ({"tau": [1, -1]}, "tau must be positive"),
        ({"tau": []}, "one or more"),
        ({}, "give the values"),
    ],
)
def test_bad_grids_are_named(linear, fields, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.scan(linear.model, COUNTS, **fields)


def test_a_grid_past_the_limit_is_refused_at_once():
    with pytest.raises(ju.InputError, match="limit"):
        ju.scan(ju.Model(ju.Response(MATRIX), ju.LogTikhonov(1, 1)), COUNTS, tau=np.ones(10**5), d=np.ones(10**5))


@pytest.mark.parametrize("events", [30, 3000])
def test_steps_that_share_a_hessian_end_where_a_fit_does(stored, events):
    problem, taus = stored("medium"), np.geomspace(1e-8, 1e3, 23)
    counts = np.random.default_rng(0).poisson(problem["counts"] * events / problem["counts"].sum())
    model = ju.Model(ju.Response(problem["response"]), ju.LogTikhonov(1, 0.01))
    scan = ju.scan(model, counts, tau=taus)
    fits = [ju.fit(model.with_regularizer(tau=np.array(tau)), counts) for tau in taus[8::2]]
    assert scan.converged.all()
    np.testing.assert_allclose(scan.objective[8::2], [fit.objective for fit in fits], atol=1e-7)
    assert (
        max((abs(row - fit.values) / fit.errors).max() for row, fit in zip(scan.values[8::2], fits, strict=True)) < 1e-3
    )


@pytest.mark.filterwarnings("ignore:poor goodness")
@pytest.mark.parametrize(("sigma", "has_corner"), [(1.2, True), (0.3, False)])
def test_the_unregularised_tip_of_an_l_curve_is_no_corner(sigma, has_corner):
    matrix = smearing(sigma=sigma)
    counts = np.random.default_rng(0).poisson(matrix @ TRUTH)
    scan = ju.scan(ju.Model(ju.Response(matrix), ju.MaxEnt(1.0)), counts, alpha=np.geomspace(1e-6, 1e6, 61))
    curve = scan.l_curve()
    # At the sharpest turn the penalty has taken next to nothing from the fit.
    tip = np.nanargmax(curve.curvature)
    assert scan.deviance[tip] - scan.deviance[0] < 0.01
    with contextlib.nullcontext() if has_corner else pytest.warns(ju.UnfoldingWarning, match="no corner"):
        best = scan.best("l_curve")
    assert np.isfinite(curve.corner) == has_corner
    assert best.model.regularizer.alpha > 10 * curve.strengths[tip] and best.effective_dof < 5
