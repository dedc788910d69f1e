"""Searches along curved valleys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.special import xlogy

import jaxunfold as ju
from jaxunfold._core import Domain, Expansion, Objective
from jaxunfold.methods.minimum import optimum
from jaxunfold.model import Experiment
from jaxunfold.solver.newton import Status, minimize
from tests.problems import smearing


@jax.jit
def search(model, experiment):
    found = optimum(experiment.problem(model))
    return found, model.values(found.x)


@pytest.mark.parametrize("tau", [None, 1e-2])
def test_weights_that_the_spectrum_can_absorb(tau):
    random = np.random.default_rng(0)
    matrix, truth = smearing(np.linspace(0, 6, 61), 120, sigma=0.06), 1e6 * np.exp(-np.arange(60) / 10)
    slopes = 0.02 * np.cos(np.arange(1, 11)[:, None] * np.linspace(0, np.pi, 120))

    def expected(values, xi):
        return np.prod(1 + slopes * xi[:, None], axis=0) * (matrix @ values)

    def residuals(x):
        values, xi = truth * np.exp(x[:60]), x[60:]
        ratio = expected(values, xi) / counts
        deviances = 2 * (counts * (ratio - 1) - xlogy(counts, ratio))
        roughness = np.diff(np.log10(values + 1), 2) / np.sqrt(tau or np.inf)
        return np.concatenate([np.sign(ratio - 1) * np.sqrt(np.abs(deviances)), xi, roughness])

    counts = random.poisson(expected(truth, random.normal(size=10)))
    systematics = [ju.Systematic.rate(f"source {k}", row) for k, row in enumerate(slopes)]
    model = ju.Model(ju.Response(matrix), tau and ju.LogTikhonov(tau, 1.0), systematics=systematics)
    found, values = search(model.bare, Experiment.single(model, counts))
    assert found.status == Status.CONVERGED and found.iterations < 10
    theirs = least_squares(residuals, np.zeros(70), "3-point", ftol=1e-14, xtol=1e-14).x
    np.testing.assert_allclose(found.x[60:], theirs[60:], atol=1e-4)
    np.testing.assert_allclose(values, truth * np.exp(theirs[:60]), rtol=1e-5)


class Parabola(Objective):
    """Rosenbrock's valley, `steepness` (y - x^2)^2 + (1 - x)^2, on a shelf that is `shelf` higher from x = 0 on."""

    steepness: float
    shelf: float

    @property
    def domain(self):
        return Domain.between(-np.inf, np.inf, 2)

    def expand(self, x, exact):
        def residuals(x):
            return jnp.array([jnp.sqrt(self.steepness) * (x[1] - x[0] ** 2), 1 - x[0]])

        def value(x):
            return jnp.sum(residuals(x) ** 2) + self.shelf * (x[0] > 0)

        jacobian = jax.jacfwd(residuals)(x)
        hessian = jnp.where(exact, jax.hessian(value)(x), 2 * jacobian.T @ jacobian)
        return Expansion(value(x), jax.grad(value)(x), hessian)


@jax.jit
def descend(steepness, shelf):
    return minimize(Parabola(steepness, shelf), jnp.array([-1.0, 1.0]))[0]


@pytest.mark.parametrize("steepness", [1e2, 1e5, 1e8])
def test_steps_do_not_grow_with_the_steepness_of_the_walls(steepness):
    found = descend(steepness, 0.0)
    assert found.status == Status.CONVERGED and found.iterations < 6
    np.testing.assert_allclose(found.x, 1, atol=1e-8)


def test_a_minimum_above_the_best_point_does_not_pass():
    found = descend(1e2, 10.0)
    assert found.status != Status.CONVERGED and found.x[0] <= 0
