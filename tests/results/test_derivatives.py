"""No silent zeros: whatever can be read off a traced result has the derivative that finite differences give."""

from __future__ import annotations

import contextlib
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunfold as ju

MATRIX = np.array([[0.5, 0.1, 0.02], [0.2, 0.4, 0.05], [0.05, 0.2, 0.2], [0.01, 0.05, 0.4]])
# The last true bin is a limit.
COUNTS = np.array([45.0, 33.0, 13.5, 6.0])
WAYS = np.random.default_rng(0).normal(size=(4, 5))
# The inversion of classes is good to 1e-8, which a shorter step would show.
STEP = 2e-3
# Every property is read, and these besides.
QUESTIONS = {
    "interval": lambda result: result.interval(),
    "breakdown": lambda result: result.breakdown(),
    "propagated": lambda result: result.propagated(),
    "compare": lambda result: result.compare(np.array([70.0, 40.0, 5.0])).chi2,
}
# These hold the inputs, or what other properties show.
INNER = {"minima", "linearisation", "refolding"}


def inputs(t):
    """One number moves the matrix, the counts and the background, each entry in its own way."""
    factors = jnp.exp(t * WAYS)
    return ju.Response(MATRIX * factors[:, :3]), COUNTS * factors[:, 3], 2 * factors[:, 4]


def fit(t):
    response, counts, background = inputs(t)
    doubt = ju.Systematic.background("background", 0.2)
    return ju.fit(ju.Model(response, ju.Tikhonov(1e4 * (1 + t)), background=background, systematics=[doubt]), counts)


def unfold(t):
    return ju.unfold(*inputs(t), ju.Systematic.rate("rate", 0.1, profiled=False))


def bayes(t):
    response, counts, background = inputs(t)
    return ju.iterative_bayes(response, counts, background=ju.OffRegion(background, 0.5))


def wiener(t):
    response, counts, background = inputs(t)
    return ju.wiener_svd(response, counts, counts, np.array([70.0, 40.0, 25.0]) * (1 + t), background=background)


def readings(result):
    found = {}
    for name, _ in inspect.getmembers(type(result), inspect.isdatadescriptor):
        if not name.startswith("_") and name not in INNER:
            with contextlib.suppress(ju.InputError):
                found[name] = getattr(result, name)
    found |= {name: question(result) for name, question in QUESTIONS.items()}
    found |= {"values": result.values, "covariance": result.covariance}
    if isinstance(result, ju.Fit):
        found["profile"] = result.profile_interval(), result.profile_interval(nuisance="background")
    leaves = jax.tree.leaves_with_path(found)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if getattr(leaf, "dtype", None) == np.float64}


@pytest.mark.parametrize("method", [fit, unfold, bayes, wiener])
def test_every_reading_has_the_derivative_of_finite_differences(method):
    run = jax.jit(lambda t: jax.jvp(lambda t: readings(method(t)), (t,), (1.0,)))
    (below, _), (found, slopes), (above, _) = (run(t) for t in (-STEP, 0.0, STEP))
    assert len(slopes) > 15 and (method is wiener or found["['upper_limits']"][-1] > 0)
    differences = {name: (above[name] - below[name]) / (2 * STEP) for name in slopes}
    # The offset is a difference of two spectra, so it has the smearing's rounding times their events.
    floors = {name: 1e-3 if "smearing_offset" in name else 1e-5 for name in slopes}
    wrong = {
        name: (slopes[name], expected)
        for name, expected in differences.items()
        if not np.allclose(
            jnp.where(np.isnan(above[name]), np.nan, slopes[name]), expected, 2e-3, floors[name], equal_nan=True
        )
    }
    assert not wrong


def test_a_fit_without_a_hessian_has_the_derivative_of_its_degrees_of_freedom():
    def ndof(t):
        return ju.fit(
            ju.Model(ju.Response(MATRIX), ju.LogTikhonov(0.1 * t, 1.0), hessian_free=True), 3 * COUNTS + 9
        ).ndof

    run = jax.jit(lambda t: jax.jvp(ndof, (t,), (1.0,)))
    slope = (run(1 + STEP)[0] - run(1 - STEP)[0]) / (2 * STEP)
    assert abs(slope) > 1e-4 and float(run(1.0)[1]) == pytest.approx(float(slope), rel=0.01)


def test_what_has_no_derivative_refuses_the_trace():
    with pytest.raises(ju.InputError, match="cannot run under"):
        jax.eval_shape(lambda t: ju.sample(ju.Model(inputs(t)[0]), COUNTS), 0.0)
    with pytest.raises(ju.InputError, match="cannot run under"):
        jax.eval_shape(lambda t: ju.unfold(*inputs(t), assume="nothing"), 0.0)


def test_impacts_have_derivatives_where_nuisances_are_equally_certain():
    def impacts(t):
        doubts = [ju.Systematic.rate(name, t * size, profiled=False) for name, size in (("a", 0.1), ("b", 0.2))]
        result = ju.fit(ju.Model(ju.Response(MATRIX), systematics=doubts), MATRIX @ [300, 200, 100])
        return result.impacts()["a"] + result.impacts(1)["b"]

    run = jax.jit(jax.value_and_grad(impacts))
    (below, _), (value, slope), (above, _) = np.array([run(1 + t) for t in (-STEP, 0.0, STEP)])
    # The two rates move every bin by 10% and 20%, and the first bin has the least statistical error.
    relative = np.diag(np.linalg.inv(MATRIX.T / (MATRIX @ [300, 200, 100]) @ MATRIX)) / np.array([300, 200, 100]) ** 2
    assert value == pytest.approx(-np.array([0.1, 0.2]) @ (0.05 + relative[:2]) ** -0.5, rel=1e-4)
    assert slope == pytest.approx((above - below) / (2 * STEP), rel=1e-4)
