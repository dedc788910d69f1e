import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import jaxunfold as ju
from jaxunfold.model import Regularizer
from tests.problems import (
    BASE,
    COUNTS,
    MATRIX,
    TRUTH,
    half_deviance,
    numerical_hessian,
    slope,
    workload_model,
)


def plain(matrix, counts, **parts):
    return ju.fit(ju.Model(ju.Response(matrix), **parts), counts)


@pytest.mark.parametrize("counts", [[150, 150], np.float32([150, 150]), pd.Series([150, 150], index=[7, 3])])
def test_the_base_case_in_any_form(counts):
    fit = plain(BASE.tolist(), counts)
    np.testing.assert_allclose(fit.values, [100, 200])
    np.testing.assert_allclose(fit.errors, [15.55, 18.48], atol=0.005)
    assert fit.converged is True and "inverse Hessian" in str(fit)


def test_funfolding_minimum_is_reproduced(stored):
    peer = stored("funfolding")
    fit = ju.fit(workload_model(peer).with_regularizer(tau=peer["tau"], d=peer["d"]), peer["counts"])
    assert np.abs((fit.values - peer["values"]) / fit.errors).max() < 1e-3


class Ridge(Regularizer):
    weight: float

    def penalty(self, f):
        return self.weight * jnp.sum(jnp.sqrt(1 + jnp.diff(f) ** 2))


@pytest.mark.parametrize(
    ("regularizer", "penalty"),
    [
        (ju.Tikhonov(100_000), lambda f: np.sum(np.diff(f, 2) ** 2) / 2e5),
        (ju.LogTikhonov(1e-3, 2), lambda f: np.sum(np.diff(np.log10(f + 2), 2) ** 2) / 2e-3),
        (ju.MaxEnt(30), lambda f: 30 * stats.entropy(f, np.ones(6))),
        (Ridge(0.01), lambda f: 0.01 * np.sum(np.sqrt(1 + np.diff(f) ** 2))),
    ],
)
def test_minimum_and_covariance_match_scipy(regularizer, penalty):
    objective = lambda f: half_deviance(MATRIX @ f, COUNTS) + penalty(f)  # noqa: E731
    scale = np.sqrt(TRUTH)
    best = optimize.minimize(lambda y: objective(TRUTH + scale * y), np.zeros(6), jac="3-point")
    fit = plain(MATRIX, COUNTS, regularizer=regularizer)
    assert fit.objective == pytest.approx(best.fun, abs=1e-8)
    np.testing.assert_allclose(fit.values, TRUTH + scale * best.x, rtol=1e-5)
    hessian = numerical_hessian(objective, fit.values, 1e-2 * scale)
    np.testing.assert_allclose(np.linalg.inv(fit.covariance), hessian, atol=1e-6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 10**6), st.floats(-0.5, 9))
def test_an_unregularised_fit_meets_the_conditions_for_a_minimum(seed, size):
    random = np.random.default_rng(seed)
    matrix = random.dirichlet(np.full(12, 0.3), 6).T * 10 ** random.uniform(-4, 0, 6)
    counts = random.poisson(matrix @ (10**size * random.gamma(0.3, size=6) / matrix.sum(axis=0))).astype(float)
    fit = ju.fit_each(ju.Model(ju.Response(matrix)), counts[None])
    # The `values` show zero for a bin that the detector hardly sees.
    found = fit.params[0]
    gradient = (1 - counts / np.maximum(matrix @ found, 1e-300)) @ matrix / matrix.sum(axis=0)
    assert fit.converged[0] and (fit.values >= 0).all()
    assert gradient.min() > -1e-6 and np.abs(gradient[found > 0]).max(initial=0) < 1e-6


def test_an_empty_row_changes_nothing_and_a_filled_one_is_refused():
    matrix = np.vstack([BASE, [0, 0]])
    np.testing.assert_allclose(plain(matrix, [150, 150, 0]).values, [100, 200])
    gradients = jax.jit(jax.grad(lambda m, c: plain(m, c).errors.sum(), (0, 1)))(matrix, np.array([150.0, 150, 0]))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    with pytest.raises(ju.InputError, match="40 events in reco bin 2"):
        plain(matrix, [150, 150, 40])


def test_a_zero_column_is_unmeasured():
    with pytest.warns(ju.UnfoldingWarning, match="bin 2 unmeasured"):
        fit = plain(np.hstack([BASE, [[0], [0]]]), [150, 150])
    np.testing.assert_allclose(fit.errors, [15.55, 18.48, np.inf], atol=0.005)
    assert fit.converged and fit.unmeasured.tolist() == [False, False, True]


def test_no_counts_give_the_poisson_upper_limit():
    fit = plain(BASE / 2, [0, 0])
    assert fit.at_zero.all() and np.isfinite(fit.covariance).all()
    np.testing.assert_allclose(fit.interval(0.95), [[0, 0], [2 * 2.9957] * 2], rtol=1e-4)


@pytest.mark.parametrize("regularizer", [ju.Tikhonov(1), ju.LogTikhonov(1, 1), ju.LogTikhonov(1, 0), ju.MaxEnt(1)])
def test_no_counts_under_a_penalty(regularizer):
    fit = plain(MATRIX, np.zeros(12), regularizer=regularizer)
    assert fit.converged and fit.values.max() < 1e-6
    assert (fit.interval()[1] > 0.1).all() and (fit.interval()[1] < 3).all()


def test_backgrounds():
    np.testing.assert_allclose(plain(BASE, [180, 160], background=[30, 10]).values, [100, 200])
    fit = plain(BASE, [50, 10], background=[0, 12])
    assert fit.converged and fit.values[0] > 0 and fit.at_zero[1] and fit.interval()[1][1] > 0


def test_bins_that_nothing_tells_apart_fail():
    with pytest.warns(ju.UnfoldingWarning, match="cannot tell some bins"):
        assert not plain([[0.3, 0.3], [0.6, 0.6]], [100, 200]).converged


def test_counts_that_the_response_cannot_describe_warn():
    with pytest.warns(ju.UnfoldingWarning, match="poor goodness of fit") as caught:
        plain(MATRIX, COUNTS * np.tile([1, 3], 6))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("events", [0.01, 100])
def test_p_values_are_uniform_also_with_few_counts(events):
    model = ju.Model(ju.Response(MATRIX))
    chances = ju.fit_each(model, np.random.default_rng(0).poisson(MATRIX @ TRUTH * events, (2000, 12))).p_value
    assert 0.025 < np.mean(chances < 0.05) < 0.075 and 0.4 < np.mean(chances) < 0.6


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ([1, 2, 3], "counts must have one entry"),
        ([1, -2], "counts .* -2 in bin 1"),
        ([np.inf, 2], "counts .* bin 0"),
    ],
)
def test_bad_counts_are_named(counts, cause):
    with pytest.raises(ju.InputError, match=cause):
        plain(BASE, counts)


def test_32_bit_mode_is_refused():
    with jax.enable_x64(False), pytest.raises(ju.InputError, match="64-bit"):
        plain(BASE, [150, 150])


def test_profile_interval_of_one_poisson_count():
    ends = [
        optimize.brentq(lambda mu: half_deviance(mu, 3) - 1.959964**2 / 2, *bracket) for bracket in ((0.01, 3), (3, 30))
    ]
    np.testing.assert_allclose(np.ravel(plain([[0.5]], [3]).profile_interval(0.95)), 2 * np.array(ends), rtol=1e-4)


def test_profile_interval_under_a_penalty_matches_scipy():
    counts = np.round(COUNTS / 100)
    fit = plain(MATRIX, counts, regularizer=ju.LogTikhonov(0.5, 0.1))

    def profiled(j, value):
        def objective(rest):
            f = np.insert(rest**2, j, value)
            return half_deviance(MATRIX @ f, counts) + np.sum(np.diff(np.log10(f + 0.1), 2) ** 2)

        return optimize.minimize(objective, np.sqrt(np.delete(fit.values, j) + 0.1)).fun - fit.objective

    low, high = fit.profile_interval()
    assert [profiled(1, low[1]), profiled(1, high[1]), profiled(5, high[5])] == pytest.approx([0.5] * 3, abs=1e-3)
    assert low[5] == 0


def test_smearing_is_the_derivative_with_respect_to_the_truth():
    fit_of = lambda counts: plain(MATRIX, counts, regularizer=ju.LogTikhonov(1e-3, 2))  # noqa: E731
    fit = fit_of(COUNTS)
    columns = [slope(lambda t, column=column: fit_of(COUNTS + t * column).values, 0.1) for column in MATRIX.T]
    np.testing.assert_allclose(fit.smearing, np.transpose(columns), atol=1e-6)
    assert 2 < fit.effective_dof < 6 and fit.effective_dof == pytest.approx(fit.fitted_dof, abs=0.05)


def test_a_tenth_of_simulation_error_adds_to_the_poisson_error():
    fit = ju.fit(ju.Model(ju.Response([[0.5]], variance=[[0.05**2]])), [100])
    assert fit.errors[0] / fit.values[0] == pytest.approx(0.1414, abs=1e-4)
    assert fit.breakdown()["simulation"][0, 0] == pytest.approx(400)


def test_simulation_errors_match_the_scatter_over_new_simulations():
    random, generated = np.random.default_rng(0), 3000
    chances = np.vstack([MATRIX, 1 - MATRIX.sum(axis=0)]).T
    responses = [
        ju.Response.from_migrations(cells[:, :-1].T, cells.sum(axis=1))
        for cells in random.multinomial(generated, chances, (600, 6))
    ]
    counts = random.poisson(MATRIX @ TRUTH * 10, (600, 12))
    fits = jax.jit(jax.vmap(lambda r, c: ju.fit(ju.Model(r), c)))(
        jax.tree.map(lambda *x: np.stack(x), *responses), counts
    )
    np.testing.assert_allclose(np.mean(fits.errors, axis=0), np.std(fits.values, axis=0), rtol=0.09)
    assert np.sqrt(fits.covariance.sum(axis=(1, 2))).mean() == pytest.approx(
        np.std(fits.values.sum(axis=1).tolist()), rel=0.09
    )


def test_new_numbers_compile_nothing(caplog):
    def run(k):
        model = ju.Model(ju.Response(MATRIX * (1 - 0.01 * k)), ju.LogTikhonov([1, 0.3][k], [1.0, 2][k]))
        counts = (COUNTS + k).astype([int, np.float32][k])
        return ju.fit(model, counts), ju.scan(model, counts, tau=[0.1, 1 + k], d=[1 + k, 3])

    run(0)
    with jax.log_compiles():
        run(1)
    assert not caplog.records


@pytest.mark.parametrize("regularizer", [ju.LogTikhonov(1e3, 1), ju.MaxEnt(0.01)])
@pytest.mark.parametrize("scale", [1, 1e4])
def test_a_barely_regularised_fit_converges_and_counts_its_degrees_of_freedom(stored, regularizer, scale):
    problem = stored("medium")
    counts = np.random.default_rng(1).poisson(problem["response"] @ problem["truth"] * scale)
    fit = ju.fit(ju.Model(ju.Response(problem["response"]), regularizer), counts)
    converged, fitted, traced = fit.converged, fit.fitted_dof, fit.effective_dof
    # One rests on the observed information and the other on the expected, so they differ a little.
    assert converged and fitted == pytest.approx(traced, abs=1.5)
