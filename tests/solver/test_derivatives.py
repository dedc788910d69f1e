"""Derivatives through the optimum, against finite differences, for every kind of model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core.compiling import compiled
from tests.problems import COUNTS, EDGES, MATRIX, slope

INPUTS = {
    "counts": COUNTS + 10,
    "matrix": MATRIX,
    "strength": 1.0,
    "d": 1.0,
    "background": np.full(12, 10.0),
    "tilt": np.linspace(-0.1, 0.1, 12),
}
TAIL_AT_ZERO = INPUTS | {"counts": np.append(COUNTS[:9] + 10, [6, 1, 1]), "strength": 1e4}


def response(p, **options):
    return ju.Response(p["matrix"], EDGES, **options)


def systematics(p):
    return [
        ju.Systematic.from_slopes("tilt", p["tilt"], prior=ju.Uniform(-3, 3 * p["d"])),
        ju.Systematic.from_function("wave", lambda xi, size: jnp.exp(xi * size**2), arguments=[p["tilt"]]),
        ju.Systematic.background("noise", 0.2),
        ju.Systematic.from_responses("other", MATRIX * 1.02),
    ]


MODELS = {
    "log": lambda p: ju.Model(response(p), ju.LogTikhonov(1e-3 * p["strength"], p["d"]), background=p["background"]),
    "maxent, off region, finite simulation": lambda p: ju.Model(
        response(p, variance=MATRIX / 1e3, generated_variance=np.full(6, 1e-3)),
        ju.MaxEnt(9 * p["strength"]),
        background=ju.OffRegion(5 * p["background"], 0.2 * p["d"]),
    ),
    "gaussian": lambda p: ju.Model(
        response(p),
        ju.Tikhonov(1e5 * p["strength"]),
        likelihood=ju.Gaussian(jnp.diag(p["counts"]) + 9 * p["d"]),
    ),
    "systematics": lambda p: ju.Model(
        response(p), ju.Tikhonov(1e5 * p["strength"]), background=p["background"], systematics=systematics(p)
    ),
    "splines": lambda p: ju.Model(response(p), ju.MaxEnt(9 * p["strength"]), ju.Splines([0, 3, 6])),
    "shaped": lambda p: ju.Model(
        response(p),
        ju.MaxEnt(90 * p["strength"]),
        ju.ShapedSplines(ju.shapes.Exponential(), [1e3, 0.5], [0, 2, 4]),
    ),
    "hessian-free": lambda p: ju.Model(response(p), ju.LogTikhonov(1e-3 * p["strength"], p["d"]), hessian_free=True),
}


def outputs(build):
    def function(p):
        fit = ju.fit(build(p), p["counts"])
        return jnp.stack([jnp.log1p(fit.values).sum(), jnp.log(fit.errors_of([1, 3])).sum()])

    return function


def assert_matches_finite_differences(function, jacobian, inputs):
    random = np.random.default_rng(0)
    for name, value in inputs.items():
        change = value * random.uniform(0.5, 1.5, np.shape(value))
        expected = slope(lambda t, name=name, change=change: function(inputs | {name: inputs[name] + t * change}), 1e-3)
        found = (np.asarray(jacobian[name]) * change).reshape(len(expected), -1).sum(axis=1)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("kind", MODELS)
def test_gradients_of_values_and_errors(kind):
    function = outputs(MODELS[kind])
    both = compiled(lambda p: jax.jacrev(lambda p: (function(p),) * 2, has_aux=True)(p))
    for inputs in [INPUTS, TAIL_AT_ZERO] if kind == "log" else [INPUTS]:
        assert_matches_finite_differences(lambda p: both(p)[1], both(inputs)[0], inputs)


def test_the_tail_case_has_a_bin_at_zero():
    assert ju.fit_each(MODELS["log"](TAIL_AT_ZERO), TAIL_AT_ZERO["counts"][None]).at_zero[0, -1]


def test_an_empty_reco_bin_has_its_one_sided_derivative():
    counts, model = np.append(COUNTS[:-1], 0), MODELS["log"](INPUTS)
    last = jax.jit(jax.value_and_grad(lambda extra: ju.fit(model, counts + extra * np.eye(12)[-1]).values[-1]))
    assert last(0.0)[1] == pytest.approx(float(last(1e-5)[0] - last(0.0)[0]) / 1e-5, rel=1e-4)


def test_second_derivatives_under_vmap():
    def function(p):
        return outputs(MODELS["log"])(INPUTS | {"strength": p[0], "d": p[1]}).sum()

    both = jax.jit(jax.vmap(jax.jacfwd(lambda p: (jax.grad(function)(p),) * 2, has_aux=True)))
    points = np.array([[1.0, 1.0], [3.0, 9.0]])
    expected = slope(lambda t: both(points + t * np.array([1, 2]))[1], 1e-3)
    np.testing.assert_allclose(both(points)[0] @ np.array([1, 2]), expected, rtol=1e-5)


def test_gradients_through_a_scan_and_its_criterion():
    def function(p):
        scan = ju.scan(MODELS["log"](p), p["counts"], tau=p["strength"] * np.array([1e-2, 1e-4, 1e-3]))
        return jnp.stack([jnp.log(scan.values).sum(), scan.criterion("marginal_likelihood").sum()])

    both = compiled(jax.jacrev(lambda p: (function(p),) * 2, has_aux=True))
    assert_matches_finite_differences(lambda p: both(p)[1], both(INPUTS)[0], INPUTS)


def test_grad_needs_no_jit_around_it():
    matrix = np.array([[0.9, 0.3], [0.1, 0.7]])
    by_counts = jax.grad(lambda counts: ju.fit(ju.Model(ju.Response(matrix)), counts).values[0])(np.full(2, 150.0))
    np.testing.assert_allclose(by_counts, np.linalg.inv(matrix)[0])
