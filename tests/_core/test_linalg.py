import jax
import numpy as np
import pytest

from jaxunfold._core import band_of, banded_gram, linalg
from tests.problems import slope


@pytest.mark.parametrize("size", [5, linalg.LARGEST_IN_LANES + 1])
def test_nested_batches_match_numpy_and_mark_indefinite_lanes(size):
    random = np.random.default_rng(size)
    roots = random.normal(size=(2, 3, size, 2 * size)) * np.geomspace(1e-6, 1e6, size)[:, None]
    matrices, vector = roots @ roots.swapaxes(-1, -2), random.normal(size=size)
    matrices[1, 2, -1, -1] *= -1
    both = jax.jit(jax.vmap(jax.vmap(lambda m: (linalg.solve(m, vector), *linalg.inverse_and_logdet(m)))))
    solution, inverse, logdet = (np.asarray(x).reshape(6, *x.shape[2:]) for x in both(matrices))
    good = matrices.reshape(6, size, size)[:5]
    scale = np.sqrt(np.einsum("kii->ki", good))
    scale = scale[:, None] * scale[:, :, None]
    expected = np.linalg.inv(good / scale)
    np.testing.assert_allclose(inverse[:5] * scale, expected, atol=1e-10)
    np.testing.assert_allclose(solution[:5], expected / scale @ vector, rtol=1e-8)
    np.testing.assert_allclose(logdet[:5], np.linalg.slogdet(good)[1], atol=1e-6)
    assert np.isnan(solution[5]).all() and np.isnan(logdet[5])


def test_the_greatest_entries_take_the_whole_derivative():
    x = np.random.default_rng(0).normal(size=(5, 3))
    value, slope = jax.value_and_grad(lambda x: linalg.greatest(x).sum())(x)
    assert np.isclose(value, x.max(axis=0).sum())
    np.testing.assert_array_equal(slope, x == x.max(axis=0))


@pytest.mark.parametrize("size", [5, linalg.LARGEST_IN_LANES + 1])
def test_inverse_forms_match_numpy_alone_and_in_batches(size):
    random = np.random.default_rng(size)
    roots, columns, vector = (random.normal(size=shape) for shape in [(2, size, 2 * size), (size, 3), size])
    matrices = roots @ roots.mT
    solved = np.linalg.solve(matrices, columns)
    expected = np.array([vector @ solved, (columns * solved).sum(axis=1)])

    def forms(matrix):
        return linalg.inverse_forms(matrix, columns, vector)

    np.testing.assert_allclose(jax.jit(jax.vmap(forms))(matrices), expected)
    np.testing.assert_allclose(jax.jit(forms)(matrices[0]), expected[:, 0])


def test_the_derivative_of_a_cholesky_factor_is_that_of_numpy_s():
    root, change = np.random.default_rng(0).normal(size=(2, 4, 8))
    matrix, change = root @ root.T, change @ change.T
    found = jax.jit(lambda: jax.jvp(linalg.cholesky, (matrix,), (change,))[1])()
    np.testing.assert_allclose(found, slope(lambda t: np.linalg.cholesky(matrix + t * change)), atol=1e-9)


def test_a_large_inverse_by_halves_matches_numpy():
    roots = np.random.default_rng(0).normal(size=(191, 300))
    inverse, _ = jax.jit(linalg.inverse_and_logdet)(roots @ roots.T)
    np.testing.assert_allclose(inverse, np.linalg.inv(roots @ roots.T), atol=1e-14)


@pytest.mark.parametrize(("reach", "stray", "banded"), [(3, 0.0, True), (3, 1e-9, False), (20, 0.0, False)])
def test_a_band_is_found_and_gives_the_whole_product(reach, stray, banded):
    random = np.random.default_rng(0)
    matrix = random.random((101, 67)) * (abs(np.linspace(0, 66, 101)[:, None] - np.arange(67)) < reach)
    matrix[40:50] = 0
    matrix[-1, 0] = stray
    weights = random.random(101)
    band = jax.jit(band_of)(matrix)
    assert (band.min() >= 0) == banded
    np.testing.assert_allclose(jax.jit(banded_gram)(matrix, weights, band), matrix.T * weights @ matrix, rtol=1e-13)
