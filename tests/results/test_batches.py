"""Each row of a batch must be what the single call gives, before and after any operation or export."""

import jax
import numpy as np
import pandas as pd
import pytest
import uproot
import yaml

import jaxunfold as ju
from jaxunfold.validation.analyses import quietly
from tests.problems import EDGES, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX, EDGES)
MODEL = ju.Model(RESPONSE, likelihood=ju.Gaussian(MATRIX @ TRUTH))
RANDOM = np.random.default_rng(0)
# As many rows as true bins, so that no axis can be told by its length. One row has few counts.
EXPOSURE = np.array([1, 2, 0.5, 0.01, 1, 3])
BACKGROUND = RANDOM.uniform(1, 5, (6, 12))
COUNTS = 1.0 * RANDOM.poisson(EXPOSURE[:, None] * (MATRIX @ TRUTH) + BACKGROUND)


def unfolded(k):
    return ju.unfold(RESPONSE, COUNTS[k], BACKGROUND[k])


@pytest.fixture(scope="module")
def curve():
    return ju.unfold_each(RESPONSE, COUNTS, EXPOSURE, BACKGROUND)


@pytest.fixture(scope="module", params=["unfold_each", "fit_each", "vmap", "vmap of an operation"])
def batch_and_single(request, curve):
    if request.param == "unfold_each":
        return curve, lambda k: unfolded(k).scale(1 / EXPOSURE[k])
    rows = COUNTS / EXPOSURE[:, None]
    if request.param == "fit_each":
        return ju.fit_each(MODEL, rows), lambda k: quiet_fit(rows[k])

    def method(counts):
        return quiet_fit(counts) if request.param == "vmap" else quiet_fit(counts).scale(2.0)

    return jax.jit(jax.vmap(method))(rows), lambda k: method(rows[k])


def quiet_fit(counts):
    with quietly():
        return ju.fit(MODEL, counts)


def numbers(found):
    if isinstance(found, ju.Estimate):
        found = found.values, found.covariance, found.interval(0.9), found.significance, found.p_value
    return jax.tree.leaves(found)


def assert_same(found, expected):
    for one, other in zip(found, numbers(expected), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-6 * np.abs(other).max())


OPERATIONS = {
    "itself": lambda result: result,
    "shape": lambda result: result.rebin([0, 1, 3, 6]).normalise().density(),
    "flux": lambda result: result.rebin([0, 2, 6]).flux([1, 2], 3, same_losses=True),
    "source": lambda result: result.with_source("trigger", 5.0).rebin([0, 2, 6]),
    "breakdown": lambda result: result.density().breakdown(),
    "compare": lambda result: result.rebin([0, 2, 6]).compare([3000, 900]),
    "impacts": lambda result: result.with_source("trigger", 5.0).impacts(),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_operation_acts_on_each_row(batch_and_single, operation):
    batch, single = batch_and_single
    found = operation(batch)
    for k in (1, 3):
        expected = operation(single(k))
        assert_same([each[k] for each in numbers(found)], expected)
        if isinstance(found, ju.Estimate):
            assert_same(numbers(found[k]), expected)
            assert_same(numbers(found[::-1][-1 - k]), expected)


def test_a_batch_is_saved_whole(batch_and_single, tmp_path):
    batch, _ = batch_and_single
    for each in (batch, batch.with_source("trigger", 5.0)):
        each.save(tmp_path / "batch.npz")
        assert_same(numbers(ju.load(tmp_path / "batch.npz")[3]), each[3])


def test_rows_are_chosen_as_those_of_an_array(curve):
    assert len(curve) == 6 and [row.values[0] for row in curve] == list(curve.values[:, 0])
    for key in (EXPOSURE > 1, [4, 0], slice(1, None, 2), -1):
        np.testing.assert_array_equal(curve[key].values, curve.values[key])
    np.testing.assert_array_equal(curve[2].origin.model.background.counts, BACKGROUND[2])
    with pytest.raises(IndexError):
        curve[6]
    with pytest.raises(TypeError, match="a single result has no rows"):
        curve[0][0]


def test_exports_hold_every_row_and_name_those_that_failed(curve, tmp_path):
    counts = COUNTS.copy()
    counts[4] = 1e300
    with pytest.warns(ju.UnfoldingWarning, match="failed in row 4"), np.errstate(all="ignore"):
        spoilt = ju.unfold_each(RESPONSE, counts, EXPOSURE, BACKGROUND)
    assert list(spoilt.converged) == [True] * 4 + [False, True] and not spoilt.rebin([0, 6])[4].converged
    with pytest.warns(ju.UnfoldingWarning, match="did not converge"), np.errstate(all="ignore"):
        spoilt.to_csv(tmp_path / "rows.csv")
        spoilt[3:5].to_root(tmp_path / "rows.root")
    table = pd.read_csv(tmp_path / "rows.csv")
    assert set(table["row"][~table["converged"]]) == {4}
    np.testing.assert_allclose(table["interval high"][table["row"] == 5], curve.interval()[1][5])
    with uproot.open(tmp_path / "rows.root") as file:
        np.testing.assert_allclose(file["row_0/values"].values(), curve.values[3])
        assert "row_1_FAILED" in file

    folder = curve[:2].to_hepdata(tmp_path / "hepdata", matrices=False)
    (column,) = yaml.safe_load((folder / "spectrum_of_row_1.yaml").read_text())["dependent_variables"]
    np.testing.assert_allclose([cell["value"] for cell in column["values"]], curve.values[1], rtol=1e-3)
    points = ju.io.FluxPoints.on_exposure(curve.density(), 2.0, "TeV").to_table()
    np.testing.assert_allclose(points["dnde"][points["row"] == 2], curve.values[2] / 2)
    cells = spoilt.plot().collections[0].get_array()
    assert cells.mask[:, 4].all() and np.allclose(cells[:, 1], curve.values[1])
    for refused in (curve.to_hist, lambda: curve.plot(TRUTH), lambda: ju.join({"a": curve})):
        with pytest.raises(ju.InputError, match=r"result\[k\]"):
            refused()


def test_the_forms_of_a_background(curve):
    frame = pd.DataFrame(BACKGROUND)
    for background in (list(BACKGROUND), BACKGROUND.tolist(), frame, ju.Counts(BACKGROUND), {"sky": BACKGROUND}):
        np.testing.assert_allclose(ju.unfold_each(RESPONSE, COUNTS, EXPOSURE, background).values, curve.values)


def test_strict_bounds_run_row_by_row():
    bounds = ju.unfold_each(RESPONSE, COUNTS[:2], 2.0, BACKGROUND[0], assume="nothing")
    single = ju.unfold(RESPONSE, COUNTS[1], BACKGROUND[0], assume="nothing")
    assert bounds.is_strict
    np.testing.assert_allclose(np.array(bounds.interval())[:, 1], np.array(single.interval()) / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"counts": COUNTS[0]}, r"counts must have shape \(any, 12\)"),
        ({"counts": -COUNTS}, "zero or more"),
        ({"exposure": [1, 2]}, "each of 6 rows"),
        ({"exposure": 0 * EXPOSURE}, "exposure must be positive"),
        ({"background": BACKGROUND[:5]}, "each of 6, but there are 5"),
        ({"background": -BACKGROUND}, "zero or more"),
        ({"counts": np.broadcast_to(1.0, (1_200_000, 12))}, "unfold them in parts"),
    ],
)
def test_bad_rows_are_refused(arguments, message):
    with pytest.raises(ju.InputError, match=message):
        ju.unfold_each(RESPONSE, **{"counts": COUNTS} | arguments)
