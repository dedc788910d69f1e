"""Where plain inversion is well conditioned and the bins have no edges, `unfold` is close to it."""

import functools

import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold.methods.unfold.classes import has_classes


def readout(qubits, flip_up, flip_down):
    return functools.reduce(np.kron, [np.array([[1 - flip_up, flip_down], [flip_up, 1 - flip_down]])] * qubits)


@pytest.mark.parametrize("flips", [(0.02, 0.05), (0.15, 0.2)])
@pytest.mark.parametrize("kind", ["ends", "one", "rough", "far apart"])
def test_a_readout_matrix_is_inverted(flips, kind):
    matrix = readout(5, *flips)
    assert np.linalg.cond(matrix) < 10
    random = np.random.default_rng(0)
    classes = np.eye(32)
    truth = {
        "ends": 4096 * (classes[0] + classes[31]),
        "one": 500 * classes[11],
        "rough": random.exponential(1000, 32),
        "far apart": 1e8 * classes[0] + 3000 * classes[31],
    }[kind]
    response = ju.Response(matrix)
    inverse = np.linalg.inv(matrix)
    for counts in random.poisson(matrix @ truth, (10, 32)):
        result = ju.unfold(response, counts)
        values, errors = inverse @ counts, np.sqrt(inverse**2 @ counts)
        seen = values > 4 * np.maximum(errors, 2)
        np.testing.assert_allclose((result.values - values)[seen] / errors[seen], 0, atol=0.1)
        np.testing.assert_allclose(result.errors[seen], errors[seen], rtol=0.05)
        assert result.converged and result.values.min() >= 0 and result.p_value > 1e-3


def test_counts_that_no_classes_can_give_are_a_poor_fit():
    with pytest.warns(ju.UnfoldingWarning, match="poor goodness"):
        ju.unfold(ju.Response(readout(5, 0.02, 0.05)), 4096 * np.eye(32)[0])


def test_only_bins_without_edges_that_the_counts_tell_apart_are_classes():
    matrix = readout(3, 0.1, 0.1)
    assert has_classes(ju.Response(matrix * np.geomspace(1e-3, 1, 8)))
    assert jax.jit(lambda matrix: has_classes(ju.Response(matrix)))(matrix)
    for other in (ju.Response(matrix, np.arange(9)), ju.Response(matrix[:7]), ju.Response(readout(3, 0.3, 0.3))):
        assert not has_classes(other)
