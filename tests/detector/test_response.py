import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure

import jaxunfold as ju
from jaxunfold._core.sparse import dense
from jaxunfold.detector.measured import as_measured

BASE = np.array([[0.9, 0.3], [0.1, 0.7]])


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.float32, pd.DataFrame, scipy.sparse.csr_array])
def test_any_array_is_taken_as_float64(convert):
    response = ju.Response(convert(BASE), pd.Series([0, 1, 3]), range(3), simulated=[1, 2])
    np.testing.assert_allclose(dense(response.matrix), BASE, rtol=1e-7)
    assert response.efficiency.dtype == response.simulated.dtype == response.true_bins.edges.dtype == np.float64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BASE.T,), "sums to 1.2 in true bin 0.*transpose"),
        ((scipy.sparse.csr_array(BASE.T),), "transpose"),
        ((100 * BASE,), "from_migrations"),
        (([[0.5, -0.1]],), r"zero or more.*\(0, 1\)"),
        ((scipy.sparse.csr_array([[0.5, np.nan]]),), r"nan in bin \(0, 1\)"),
        (([0.5, 0.5],), "shape"),
        ((np.zeros((0, 2)),), "at least one"),
        ((np.zeros((2, 3)), [0, 1, 2], [0, 1, 2, 3]), "transpose"),
        ((BASE, [0, 1]), "true_bins makes 1 bins"),
        ((BASE, None, [0, 2, 1]), "reco_bins must increase"),
        ((BASE, None, None, [1, 2, 3]), "simulated"),
    ],
)
def test_bad_matrices_are_refused(arguments, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Response(*arguments)


def test_rounding_may_lift_a_column_above_one():
    rounded = np.random.default_rng(0).dirichlet(np.ones(60), 200).T.round(3)
    assert ju.Response(rounded).efficiency.max() > 1.004
    assert ju.Response.with_units(100 * BASE).efficiency[0] == 100


def test_a_response_is_built_from_traced_arrays():
    def efficiency(matrix, edges):
        return ju.Response(matrix, edges, edges, simulated=matrix[0], variance=matrix**2).efficiency[1]

    np.testing.assert_array_equal(jax.jit(jax.grad(efficiency))(BASE, np.arange(3.0)), [[0, 1], [0, 1]])


def test_the_summary_flags_unmeasured_bins():
    assert ju.Response([[1e-30, 0.0]]).summary()["unmeasured"] == "true bin 1"


def test_counts_are_checked_against_the_bins():
    grid = ju.Grid([0, 1, 2], [0, 1, 2, 3])
    assert as_measured("counts", np.arange(6).reshape(2, 3), grid).counts.tolist() == list(range(6))
    for counts in (np.zeros((3, 2)), np.zeros(5), [np.nan] * 6, {"a": np.zeros(6)}):
        with pytest.raises(ju.InputError, match="background"):
            as_measured("background", counts, grid)
    measured = ju.Response(BASE, reco_bins=[0, 1, 2]).count([-1, 0.5, 2, 3])
    assert (np.asarray(measured).tolist(), measured.variance, measured.left_out) == ([1, 1], None, 2)


def test_a_response_saves_and_plots_itself(tmp_path):
    true = np.linspace(-1, 3, 900)
    response = ju.Response.from_events(true, true + 0.3, [0, 1, 2], [0, 1, 2])
    response.save(tmp_path / "response.npz")
    jax.tree.map(np.testing.assert_array_equal, ju.load(tmp_path / "response.npz"), response)
    ax = Figure().subplots()
    assert response.plot(ax=ax) is ax and ax.has_data()
