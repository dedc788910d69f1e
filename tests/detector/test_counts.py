import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxunfold as ju

GRID = ju.Grid([0, 1, 2, 3, 4])
_random = np.random.default_rng(0)
X, W = _random.uniform(0, 5, 400), _random.uniform(0.5, 2, 400)


def assert_same(counts, other):
    assert isinstance(counts, ju.Counts)
    np.testing.assert_allclose([counts.values(), counts.variances()], [other.values(), other.variances()])


def accumulated():
    total = np.zeros(4)
    for part in np.split(np.arange(400), 4):
        total += GRID.count(X[part], W[part])
    return total


@pytest.mark.parametrize(
    "same",
    [
        copy.copy,
        copy.deepcopy,
        np.copy,
        ju.Counts,
        jax.jit(lambda counts: 2 * counts / 2),
        lambda counts: counts.copy().astype(float).reshape(2, 2).T.T.ravel(),
        lambda counts: pickle.loads(pickle.dumps(counts)),
        lambda counts: np.concatenate([counts[:1], counts[[1, 2]], counts[np.arange(4) == 3]]),
        lambda counts: np.maximum(-np.negative(counts), 0),
        lambda counts: np.stack([counts, 0 * counts]).sum(axis=0),
        lambda _: sum(GRID.count(X[k::3], W[k::3]) for k in range(3)),
        lambda _: accumulated(),
    ],
)
def test_counts_keep_their_variances(same):
    assert_same(same(GRID.count(X, W)), GRID.count(X, W))


def test_arithmetic_equals_counting_the_same_events():
    counts = GRID.count(X, W)
    factors = np.array([1.0, 2, 3, 4])
    assert_same(3 * GRID.count(X), GRID.count(X, np.full(400, 3)))
    assert_same(np.multiply(factors, counts), GRID.count(X, W * (np.floor(X) + 1)))
    assert_same(counts - GRID.count(X[:50]), GRID.count(np.append(X, X[:50]), np.append(W, -np.ones(50))))
    assert_same(counts + np.histogram(X, GRID.edges)[0], GRID.count(np.append(X, X), np.append(W, np.ones(400))))
    assert_same(np.add.reduceat(counts, [0, 2]), ju.Grid([0, 2, 4]).count(X, W))
    assert_same(np.array([[1, 1, 0, 0], [0, 0, 1, 1]]) @ counts, ju.Grid([0, 2, 4]).count(X, W))
    assert_same(GRID.count(X) - 5, ju.Counts(np.asarray(GRID.count(X)) - 5, GRID.count(X)))
    assert (GRID.count(X) + GRID.count(X)).variance is None
    assert (2 * counts + counts).left_out == pytest.approx(3 * W[X > 4].sum())
    counts[0] = 0
    assert_same(counts, GRID.count(X[X >= 1], W[X >= 1]))


def test_counts_serve_as_an_array():
    counts = GRID.count(X)
    array = np.histogram(X, GRID.edges)[0]
    uses = [np.diag, np.sqrt, np.sum, np.mean, np.argmax, list, len, pd.Series, jnp.log, jnp.asarray, np.shape]
    uses += [lambda c: c.sum(), lambda c: c.max(), lambda c: c[1], lambda c: c > 80, lambda c: c / c.sum()]
    uses += [lambda c: 1 / c, lambda c: c**2, lambda c: c @ c, lambda c: jnp.ones(4) * c, lambda c: c.astype(int)]
    uses += [lambda c: np.where(c > 80, c, 0), lambda c: np.random.default_rng(0).poisson(c), lambda c: c.any()]
    for use in uses:
        np.testing.assert_allclose(use(counts), use(array))
    assert type(np.sqrt(counts)) is type(counts / counts) is np.ndarray
    ax = Figure().subplots()
    ax.stairs(counts, GRID.edges)
    ax.errorbar(GRID.centers, counts, np.sqrt(counts))
    np.testing.assert_array_equal(ax.plot(counts)[0].get_ydata(), array)
    with pytest.raises(ValueError, match="read-only"):
        counts.sort()


def test_gradients_reach_weights_and_scale_factors():
    np.testing.assert_allclose(jax.grad(lambda w: GRID.count(X, w).variance.sum())(W), 2 * W * (X <= 4))
    counts = GRID.count(X, W)
    assert jax.grad(lambda a: (counts * a).variance.sum())(3.0) == pytest.approx(6 * counts.variance.sum())


def test_a_fit_of_scaled_counts_has_scaled_errors():
    model = ju.Model(ju.Response([[0.9, 0.3], [0.1, 0.7]]))
    np.testing.assert_allclose(ju.fit(model, 2 * ju.Counts([150, 150])).errors, [31.10, 36.97], rtol=1e-3)
