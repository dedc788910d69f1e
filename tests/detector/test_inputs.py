"""Users' own arrays, tables, quantities and histograms."""

import astropy.units as u
import hist
import jax
import numpy as np
import pandas as pd
import pytest
import uproot

import jaxunfold as ju
from jaxunfold._core.arrays import as_floats
from jaxunfold.detector.binning import Numbered
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.soft import soft_cut, soft_histogram

BASE = np.array([[0.9, 0.3], [0.1, 0.7]])
TRUE_EDGES, RECO_EDGES = np.array([1.0, 2, 4, 8]), np.array([1.0, 1.5, 2, 3, 5, 8])


def table(seed=0, count=2000):
    random = np.random.default_rng(seed)
    true = random.lognormal(1, 0.6, count)
    columns = {"true": true, "reco": true * random.lognormal(0, 0.1, count), "weights": random.uniform(1, 2, count)}
    return pd.DataFrame(columns | {"detected": random.uniform(size=count) < 0.8})


def filled(axes, *columns, weight):
    return hist.Hist(*map(hist.axis.Variable, axes), storage=hist.storage.Weight()).fill(*columns, weight=weight)


def test_edges_remember_their_units():
    grid = ju.Grid([0, 1, 2] * u.TeV, [0, 1])
    assert grid.units == grid.subdivided(2).units == ("TeV", None)
    assert grid.count(([500, 1500, 1600] * u.GeV, np.full(3, 0.5))).tolist() == [1, 2]
    assert grid.count([[1.5, 0.5]]).tolist() == [0, 1]
    slices = ju.Slices([0, 90] * u.deg, [[0, 1, 2] * u.TeV])
    assert slices.index({"a": [1.0, 2] * u.rad, "b": [1500, 1] * u.GeV}).tolist() == [1, -1]
    response = ju.Response(BASE, [1, 2, 4] * u.TeV, simulated=[1, 1])
    assert response.rebin([2000, 4000] * u.GeV).true_bins.edges.tolist() == [2, 4]
    other = ju.Response(BASE, [1000, 2000, 4000] * u.GeV)
    assert ju.Response.join_datasets({"a": response, "b": other}).true_bins.units == ("TeV",)
    with pytest.raises(ju.InputError, match="same true_bins"):
        ju.Response.join_datasets({"a": response, "b": ju.Response(BASE, [1, 2, 4] * u.GeV)})


def test_functions_soft_edges_trees_and_areas_convert_units():
    in_gev = ju.Response.from_functions(1.0, 0.2, TRUE_EDGES, RECO_EDGES)
    mixed = ju.Response.from_functions(1.0, 200 * u.MeV, TRUE_EDGES * u.GeV, RECO_EDGES / 1e3 * u.TeV)
    np.testing.assert_allclose(mixed.matrix, in_gev.matrix)
    assert soft_cut(1 * u.TeV, 900 * u.GeV, 100 * u.GeV) == pytest.approx(1 / (1 + np.exp(-1)))
    soft = soft_histogram([1500.0] * u.MeV, TRUE_EDGES * u.GeV, 300 * u.MeV)
    np.testing.assert_allclose(soft, soft_histogram([1.5], TRUE_EDGES, 0.3))
    true, reco, _, detected = (column.to_numpy() for _, column in table().items())
    tree = ju.TreeBinning.fit(reco * u.GeV, true * u.GeV, leaves=4)
    assert tree.count(reco * 1e3 * u.MeV).tolist() == tree.count(reco).tolist() and tree.target_unit == "GeV"
    area = ju.effective_area(true, TRUE_EDGES, 2 * u.m**2, detected=detected)
    assert area.unit == "m2" and area.values == pytest.approx(1.6, rel=0.05)
    np.testing.assert_allclose(as_floats("area", area, unit="cm2"), 1e4 * area.values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ju.Grid([0, 1]).count([0.5] * u.TeV), "events is in TeV"),
        (lambda: ju.Grid([0, 1] * u.GeV).count([0.5] * u.s), "cannot be converted to GeV"),
        (lambda: ju.Grid([0, 1]).count([0.5], [2.0] * u.Hz), "weights is in Hz"),
        (lambda: ju.Grid([0, 1]).count(pd.Series(pd.to_timedelta([1], "s"))), "events is in s"),
        (lambda: ju.Response.with_units(BASE * u.cm**2), "matrix is in cm2"),
        (lambda: ju.Response(BASE, [0, 1, 2], simulated=[1, 1]).rebin([0, 2] * u.GeV), "is in GeV"),
        (lambda: ju.Response.join_datasets({"a": ju.Response(BASE)}, {"a": 2 * u.h}), "exposures is in h"),
        (lambda: ju.Slices([0, 1, 2], [[0, 1], [0, 1] * u.GeV]), "unit in some slices"),
    ],
)
def test_a_unit_that_nothing_takes_up_is_refused(call, message):
    with pytest.raises(ju.InputError, match=message):
        call()


def test_value_counts_go_by_their_index():
    x = pd.Series([0.5] + [1.2] * 3 + [2.5] * 5 + [6.0] * 2)
    grid = ju.Grid(RECO_EDGES)
    cut = pd.cut(x, RECO_EDGES)
    for counts in (
        cut.value_counts(),
        cut.value_counts(dropna=False),
        x.value_counts(bins=RECO_EDGES),
        x.groupby(cut, observed=True).size(),
        pd.cut(x, RECO_EDGES, labels=False).value_counts(),
        pd.Series(grid.index(x)).value_counts(),
    ):
        assert as_measured("counts", counts, grid).tolist() == [3, 0, 5, 0, 2]
    assert as_measured("counts", pd.Series([-1, 0, 0, 1]).value_counts(sort=False), Numbered(3)).tolist() == [2, 1, 0]
    both = pd.DataFrame({"a": cut, "b": pd.cut(x, [0, 2, 9])}).value_counts()
    plane = ju.Grid(RECO_EDGES, [0, 2, 9])
    assert as_measured("counts", both, plane).tolist() == plane.count((x, x)).tolist()
    for counts, message in [
        (x.value_counts(bins=[1, 2, 3, 4, 5, 8]), "not a bin of the response"),
        (pd.cut(x, RECO_EDGES[1:]).value_counts(), "no interval for bin 0"),
        (pd.Series([1, 1, 3]).value_counts(), "does not tell which"),
        (pd.Series(list("abbcde")).value_counts(), "does not tell which"),
        (pd.Series(range(5), [9, 2, 4, 6, 7]), "out of order"),
    ]:
        with pytest.raises(ju.InputError, match=message):
            as_measured("counts", counts, grid)


def test_frames_as_matrices_go_by_their_index():
    np.testing.assert_array_equal(ju.Response(pd.DataFrame(BASE).iloc[::-1, ::-1]).matrix, BASE)
    named = pd.DataFrame([[4.0, 1], [1, 9]], ["a", "b"], ["a", "b"])
    np.testing.assert_array_equal(ju.Gaussian(named[["b", "a"]]).covariance, ju.Gaussian(named.to_numpy()).covariance)
    assert ju.Grid(pd.Series([3, 1, 2]).sort_values()).edges.tolist() == [1, 2, 3]


def test_event_columns_are_paired_by_index_or_refused():
    events = table(count=200).sample(frac=1, random_state=0)
    plane = ju.Grid(TRUE_EDGES, RECO_EDGES)
    resorted = events.weights.sort_values()
    expected = plane.count(events[["true", "reco"]].to_numpy(), events.weights)
    for x in (events[["true", "reco"]], (events.true, events.reco.sort_values())):
        np.testing.assert_allclose(plane.count(x, resorted), expected)
    area = ju.effective_area(events.true, TRUE_EDGES, 1, resorted, events.detected.sort_index())
    jax.tree.map(np.testing.assert_allclose, area, ju.effective_area(events.true, TRUE_EDGES, 1, *events.values.T[2:]))
    np.testing.assert_array_equal(soft_cut(events.true, 3, 1), soft_cut(events.true.to_numpy(), 3, 1))
    with pytest.raises(ju.InputError, match="reco has no index"):
        ju.Response.from_events(events.true, events.reco.to_numpy(), TRUE_EDGES, RECO_EDGES, resorted)
    with pytest.raises(ju.InputError, match="do not list the same events"):
        ju.Grid(TRUE_EDGES).count(events.true[:100], resorted[:100])


def test_counts_that_look_like_thousands_are_named_and_expected_counts_are_not():
    model = ju.Model(ju.Response(BASE))
    with pytest.warns(ju.UnfoldingWarning, match=r"7\.250 stands for 7250"):
        model.checked_counts([15.000, 7.250])
    for counts in (BASE @ [100, 201], BASE @ [np.pi, 7], [150.001, 150], [0.25, 3], ju.Counts([15, 7.25])):
        np.testing.assert_array_equal(model.checked_counts(counts), np.asarray(counts))


def test_a_matrix_of_densities_is_named():
    with pytest.warns(ju.UnfoldingWarning, match=r"densities.*efficiency of 0\.05"):
        ju.Response(BASE / 20, reco_bins=[0, 20, 40])
    for edges in ([0, 10, 50], [0, 0.1, 0.2]):
        with pytest.raises(ju.InputError, match="densities"):
            ju.Response(BASE / np.diff(edges)[:, None], reco_bins=edges)
    assert ju.Response(BASE * [0.05, 0.02], reco_bins=[0, 20, 40]).efficiency[0] == pytest.approx(0.05)


def test_root_histograms_whose_squares_are_all_zero(tmp_path):
    with uproot.recreate(tmp_path / "file.root") as file:
        for name, factor in (("whole", 100), ("weighted", 0.77)):
            histogram = filled([[0, 1, 2]] * 2, [], [], weight=[])
            histogram.view().value = np.round(BASE * factor, 3)
            file[name] = histogram
    with uproot.open(tmp_path / "file.root") as file:
        assert not file["whole"].variances().any()
        np.testing.assert_allclose(ju.Response.from_histogram(file["whole"], "y").variance, BASE / 100)
        with pytest.warns(ju.UnfoldingWarning, match="no variances"):
            assert ju.Response.from_histogram(file["weighted"], "y").variance is None


@pytest.mark.parametrize("kind", ["TMatrixT<double>", "TEfficiency"])
def test_other_root_objects_are_refused_with_their_type(kind):
    model = type(uproot.model.classname_encode(kind, 2), (uproot.model.Model,), {}).empty()
    for call in (ju.Response, lambda x: ju.Response.from_histogram(x, 0), lambda x: as_measured("x", x, Numbered(1))):
        with pytest.raises(ju.InputError, match=kind):
            call(model)
