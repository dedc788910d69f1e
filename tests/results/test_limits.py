"""Significances and upper limits, against Li and Ma's formula, the Poisson distribution and SciPy's minimiser."""

from __future__ import annotations

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jaxunfold as ju

ONE = ju.Response(np.eye(1))
MIXING = np.array([[0.8, 0.1, 0], [0.1, 0.7, 0.2], [0, 0.1, 0.6]])
Z = stats.norm.isf(0.025)
METHODS = {
    "fit": lambda counts, off=None: ju.fit(ju.Model(ONE, background=off), counts),
    "unfold": lambda counts, off=None: ju.unfold(ONE, counts, off),
    "bayes": lambda counts, off=None: ju.iterative_bayes(ONE, counts, 50, off),
}


def li_ma(on, off, alpha):
    mean = (on + off) / (1 + alpha)
    return np.sqrt(2 * (special.xlogy(on, on / alpha / mean) + special.xlogy(off, off / mean)))


@pytest.mark.parametrize("method", METHODS)
def test_one_on_off_bin_has_the_significance_of_li_and_ma(method, tmp_path):
    for on, off, alpha in [(5, 0, 1), (30, 10, 0.2), (130, 500, 0.2), (14, 1, 3), (8, 3, 1), (1e5, 1e3, 0.5)]:
        result = METHODS[method]([on], ju.OffRegion([off], alpha))
        # The prior of unfold adds a hundredth of a count to the variance.
        expected = pytest.approx([li_ma(on, off, alpha)], abs=0.015 if method == "unfold" else 1e-3)
        assert result.significance == expected and result.scale(3).significance == expected
        assert result.is_limit == result.scale(3).is_limit == (result.significance < Z)
        assert result.is_limit == (result.interval(0.95)[0] == 0)
    result.save(tmp_path / "result")
    assert ju.load(tmp_path / "result").significance == expected


def test_a_fit_empties_one_bin_and_fits_the_others_again():
    counts, background = np.array([40.0, 22, 9]), np.array([2.0, 3, 4])

    def least(empty):
        def deviance(values):
            return 2 * special.kl_div(counts, MIXING @ values + background).sum()

        bounds = [(0, 0 if bin == empty else None) for bin in range(3)]
        return optimize.minimize(deviance, np.full(3, 9.0), bounds=bounds, tol=1e-12).fun

    fit = ju.fit(ju.Model(ju.Response(MIXING), background=background), counts)
    assert fit.significance == pytest.approx([(least(bin) - least(None)) ** 0.5 for bin in range(3)], rel=1e-4)


def test_a_background_that_is_not_profiled_still_lowers_the_significance():
    doubt = ju.Systematic.background("rate", 0.05, profiled=False)
    fit = ju.fit(ju.Model(ONE, background=[1e4], systematics=[doubt]), [1.1e4])
    assert fit.significance == pytest.approx(1000 / np.hypot(100, 500), rel=0.01)


def test_what_the_prior_of_iterative_bayes_adds_is_no_evidence():
    result = ju.iterative_bayes(ONE, [1e4], background=[1e4])
    assert result.values > 10 * result.errors and result.significance == 0 and result.is_limit


@pytest.mark.parametrize("grouped", [False, True])
def test_bins_without_a_source_are_seldom_significant(grouped):
    random = np.random.default_rng(0)
    response = ju.Response(np.eye(40))
    results = [
        ju.unfold(response, on, ju.OffRegion(off, alpha, grouped))
        for mean in (0.2, 1, 3, 10, 100)
        for alpha in (0.1, 1, 3)
        for on, off in random.poisson([[alpha * mean], [mean]], (5, 2, 40))
    ]
    found = np.array([result.significance for result in results])
    assert np.mean(found > 3) <= 0.002 and found.max() < 4.5
    assert min(result.ndof for result in results) > 0 and np.mean([result.p_value < 0.05 for result in results]) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_limits_rise_with_the_count_and_cover(method):
    counts = np.arange(50.0)
    results = [METHODS[method]([count]) for count in counts]
    limits = np.ravel([result.interval(0.95)[1] for result in results])
    assert (np.diff(limits) > 0).all() and (limits > stats.gamma.ppf(0.95, counts + 1) - 1e-3).all()
    means = np.linspace(0, 20, 2001)[:, None]
    assert (stats.poisson.pmf(counts, means) * (limits >= means)).sum(axis=1).min() > 0.949
    assert [bool(result.is_limit[0]) for result in results[:4]] == [True, True, False, False]


def test_limits_above_a_background_rise_and_cover():
    counts = np.arange(60.0)
    fits = [METHODS["fit"]([count], ju.OffRegion([3e6], 1e-6)) for count in counts]
    low, high = np.hstack([fit.interval(0.95) for fit in fits])
    means = np.linspace(0, 20, 2001)[:, None]
    assert (np.diff(high) > 0).all() and ((low == 0) == [fit.significance[0] < Z for fit in fits]).all()
    assert (stats.poisson.pmf(counts, means + 3) * (high >= means)).sum(axis=1).min() > 0.949


def test_a_limit_goes_on_where_a_flat_profile_meets_the_bound_of_another_bin():
    fit = ju.fit(ju.Model(ju.Response([[0.8, 0, 0], [0.1, 1e-6, 0], [0, 0.5, 0.5]])), [80000, 9950, 5000])
    # Once the last bin is empty, the middle one alone fills the last reco bin.
    limit = optimize.brentq(lambda value: special.kl_div(5000, value / 2) + np.log(0.05), 1e4, 2e4)
    assert fit.upper_limits[1] == pytest.approx(limit, rel=1e-4)


def test_a_limit_falls_with_the_efficiency_and_refuses_a_second_derivative():
    def log_limit(log_efficiency):
        response = ju.Response(jax.numpy.exp(log_efficiency) * np.eye(1))
        return jax.numpy.log(ju.fit(ju.Model(response), [0.0]).interval(0.95)[1][0])

    assert jax.jit(jax.grad(log_limit))(-1.0) == pytest.approx(-1)
    with pytest.raises(ju.InputError, match="only first derivatives"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(log_limit)), -1.0)
