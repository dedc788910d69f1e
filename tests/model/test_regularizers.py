import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import entropy

import jaxunfold as ju
from jaxunfold._core.sparse import dense
from jaxunfold.model import log_tikhonov_penalty, maxent_penalty, tikhonov_penalty
from jaxunfold.model.regularizers.differences import Differences

F = np.array([900.0, 410, 260, 75, 31, 0])
REFERENCE = np.linspace(0.2, 0.9, 6)
FREE = np.diff(np.eye(6), 2, axis=0)
FLAT = np.vstack([[-1, 1, 0, 0, 0, 0], FREE, [0, 0, 0, 0, 1, -1]])


def penalty(regularizer, edges, f, simulated=None):
    return ju.Model(ju.Response(np.eye(len(f)), edges, simulated=simulated), regularizer).regularizer.penalty(f)


@pytest.mark.parametrize(("ends", "matrix"), [("free", FREE), ("flat", FLAT)])
def test_penalties_follow_their_formulas(ends, matrix):
    assert tikhonov_penalty(F, 3, ends) == pytest.approx(np.sum((matrix @ F) ** 2) / 6)
    logarithms = np.log10((F + 2) / REFERENCE)
    assert log_tikhonov_penalty(F, 3, 2, REFERENCE, ends) == pytest.approx(np.sum((matrix @ logarithms) ** 2) / 6)


@pytest.mark.parametrize("order", [0, 1, 3])
def test_orders_about_a_bias(order):
    expected = np.sum(np.diff(F - REFERENCE, order) ** 2) / 4
    assert ju.Tikhonov(2, order=order, bias=REFERENCE)(F) == pytest.approx(expected)


def test_maxent_is_the_cross_entropy_and_keeps_tiny_values():
    assert maxent_penalty(F, 7, REFERENCE) == pytest.approx(7 * entropy(F, REFERENCE))
    assert maxent_penalty(1 + 1e-7 * np.array([1, -1, 1, -1, 1, -1]), 1) == pytest.approx(5e-15, rel=1e-6)


def test_a_flat_density_on_unequal_bins_has_no_curvature():
    f, edges = np.array([10.0, 20, 40]), [0, 1, 3, 7]
    for regularizer in (ju.Tikhonov(1), ju.Tikhonov(1, "flat"), ju.LogTikhonov(1, 0), ju.MaxEnt(1)):
        assert penalty(regularizer, edges, f) < 1e-20


def test_widths_are_divided_out_once_whatever_the_reference():
    edges = np.array([1, 1.5, 4, 5, 20, 30, 200])
    f, acceptance = -np.diff(edges**-0.3), np.sqrt(edges[1:] * edges[:-1]) ** 0.2
    assert penalty(ju.LogTikhonov(1, 0), edges, f) < 1e-4 < 0.1 < ju.LogTikhonov(1, 0)(f)
    assert penalty(ju.LogTikhonov(1, 0, acceptance), edges, f * acceptance) < 1e-4
    assert penalty(ju.LogTikhonov(1, 0, f), edges, 3 * f) < 1e-20
    assert penalty(ju.LogTikhonov(1, 0, REFERENCE), edges, REFERENCE, simulated=5 * REFERENCE) < 1e-20


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 3), st.sampled_from(["free", "flat"]))
def test_gram_matrix_and_rank_on_any_grid(shape, order, ends):
    grid = ju.Grid(*(np.cumsum(np.random.default_rng(n).uniform(0.5, 2, n + 1)) - 3 for n in shape))
    differences = Differences.over(grid, order, ends)
    matrix = dense(differences.matrix)
    np.testing.assert_allclose(dense(differences.gram), matrix.T @ matrix, atol=1e-10)
    assert differences.rank == (np.linalg.matrix_rank(matrix) if len(matrix) else 0)


def test_two_dimensions_are_smoothed_along_each_axis():
    f = np.random.default_rng(0).uniform(size=(4, 5))
    expected = sum(np.sum(np.diff(f, 2, axis) ** 2) for axis in (0, 1)) / 2
    assert penalty(ju.Tikhonov(1), [np.arange(5), np.arange(6)], f.ravel()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ju.Tikhonov(0), "tau must be positive"),
        (lambda: ju.Tikhonov(1, ends="open"), "ends"),
        (lambda: ju.LogTikhonov(1, -1), "d must be zero or more"),
        (lambda: ju.LogTikhonov(1, 1, [1, 0]), "reference must be positive, but is 0 in bin 1"),
        (lambda: ju.MaxEnt(np.nan), "alpha must be finite"),
        (lambda: ju.Model(ju.Response(np.eye(3)), ju.MaxEnt(1, [1, 2])), "each of the 3 true bins"),
    ],
)
def test_bad_fields_are_named(build, cause):
    with pytest.raises(ju.InputError, match=cause):
        build()
