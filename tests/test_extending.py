"""A new regularizer, likelihood, spectrum or systematic is one class, outside the package."""

from __future__ import annotations

import functools

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxunfold as ju
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX, EDGES)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
ALPHA = 2.0
SIZE = 400.0


class RootSteps(ju.model.Regularizer):
    """Penalises steps in the root of the spectrum."""

    alpha: float
    strength = "alpha"

    def penalty(self, f):
        return self.alpha * jnp.sum(jnp.diff(jnp.sqrt(f + 1), 2) ** 2) / 100


class NegativeBinomial(ju.model.Likelihood):
    """Counts with the variance mu + mu^2 / size."""

    size: float

    def terms(self, expected, counts):
        return (counts + self.size) * jnp.log(expected + self.size) - counts * jnp.log(expected)


class Decay(ju.model.Spectrum):
    """exp(x0 - x1 t) at the bins' centres."""

    centres: np.ndarray

    @property
    def size(self):
        return 2

    def values(self, x, regularizer):
        return jnp.exp(x[0] - x[1] * self.centres)

    def start(self, estimate, efficiency, regularizer):
        return jnp.array([jnp.log(estimate.max()), 0.5])


class Leak(ju.model.Effect):
    """A share of one true bin is also seen in every reco bin."""

    share: float
    source: int = eqx.field(static=True)

    def change(self, xi, values):
        return ju.model.Change(signal=self.share * xi[0] * values[self.source] * jnp.ones(len(MATRIX)))


MODEL = ju.Model(RESPONSE, RootSteps(ALPHA), likelihood=NegativeBinomial(SIZE))


OWN = {each.__name__: each for each in (RootSteps, NegativeBinomial, Decay, Leak)}


def deviance(f):
    def log_chance(mean):
        return stats.nbinom.logpmf(COUNTS, SIZE, SIZE / (SIZE + mean)).sum()

    return 2 * (log_chance(COUNTS) - log_chance(MATRIX @ f))


def minimum(alpha):
    def objective(logarithms):
        f = np.exp(logarithms)
        return deviance(f) / 2 + alpha * np.sum(np.diff(np.sqrt(f + 1), 2) ** 2) / 100

    return np.exp(optimize.minimize(objective, np.log(TRUTH), method="BFGS", jac="3-point").x)


@functools.cache
def fit():
    return ju.fit(MODEL, COUNTS)


@functools.cache
def scan():
    return ju.scan(MODEL, COUNTS, alpha=[0.2, ALPHA, 20.0])


@functools.cache
def posterior():
    return ju.sample(MODEL, COUNTS, chains=2, draws=600)


def test_they_fit_with_their_own_p_value():
    np.testing.assert_allclose(fit().values, minimum(ALPHA), rtol=1e-4)
    assert fit().deviance == pytest.approx(deviance(fit().values))
    assert len(MATRIX) - len(TRUTH) < fit().ndof < len(MATRIX)
    assert fit().p_value == pytest.approx(stats.chi2.sf(fit().deviance, fit().ndof))


def test_they_scan():
    np.testing.assert_allclose(scan().values, [minimum(alpha) for alpha in scan().grid["alpha"]], rtol=1e-4)


def test_they_sample():
    assert (abs(posterior().values - fit().values) < 0.5 * fit().errors).all()
    np.testing.assert_allclose(posterior().errors, fit().errors, rtol=0.2)


@pytest.mark.parametrize("make", [fit, scan, posterior])
def test_they_are_saved_and_found_again(tmp_path, make):
    make().save(tmp_path / "saved.npz")
    loaded = ju.load(tmp_path / "saved.npz", own=OWN)
    assert eqx.tree_equal(loaded, make(), typematch=False)
    np.testing.assert_allclose(ju.fit(loaded.model, COUNTS).values, fit().values, rtol=1e-6)


@pytest.mark.parametrize("make", [fit, scan, posterior])
def test_without_them_the_numbers_are_still_there(tmp_path, make):
    make().save(tmp_path / "saved.npz")
    loaded = ju.load(tmp_path / "saved.npz")
    np.testing.assert_equal(loaded.values, make().values)
    assert str(loaded).splitlines()[-1] == str(make()).splitlines()[-1]
    assert (loaded.model.regularizer.alpha, loaded.model.likelihood.size) == (ALPHA, SIZE)
    with pytest.raises(ju.InputError, match="your own"):
        ju.fit(loaded.model, COUNTS)


def test_a_new_spectrum_and_a_new_effect_fit_and_are_saved(tmp_path):
    def objective(x):
        f = np.exp(x[0] - x[1] * CENTRES)
        return x[2] ** 2 / 2 - stats.poisson.logpmf(COUNTS, MATRIX @ f + 1e-3 * x[2] * f[0]).sum()

    leak = ju.Systematic("leak", ju.Normal(), Leak(1e-3, 0))
    result = ju.fit(ju.Model(RESPONSE, spectrum=Decay(CENTRES), systematics=[leak]), COUNTS)
    best = optimize.minimize(objective, [8, 0.7, 0], method="BFGS", jac="3-point").x
    np.testing.assert_allclose(result.params, best, atol=1e-4)
    result.save(tmp_path / "saved.npz")
    np.testing.assert_equal(ju.fit(ju.load(tmp_path / "saved.npz", own=OWN).model, COUNTS).values, result.values)


def test_a_function_is_compiled_again_when_what_it_reads_has_changed():
    def weight(xi):
        return 1 + size * xi

    def shape(x, params):
        return params[0] * size

    response = ju.Response([[1.0]], [0, 1])
    for size in (0.1, 0.2):
        varied = ju.fit(ju.Model(response, systematics=ju.Systematic.from_function("rate", weight)), [100])
        shaped = ju.fit(ju.Model(response, spectrum=ju.ShapedSplines(shape, [500.0])), [100])
        np.testing.assert_allclose([varied.errors[0], shaped.shape_params[0]], [np.hypot(10, 100 * size), 100 / size])
