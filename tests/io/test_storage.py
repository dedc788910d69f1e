import functools
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxunfold as ju
from jaxunfold.io import storage
from jaxunfold.model.regularizers.base import Regularizer

TRUE_EDGES, RECO_EDGES = np.linspace(1, 5, 5), np.linspace(1, 5, 9)
FORMAT = {
    name: fields
    for name, *fields in map(str.split, Path(__file__).with_name("stored_fields.txt").read_text().splitlines())
}


@functools.cache
def events():
    rng = np.random.default_rng(0)
    true = 0.8 + rng.exponential(2, 20_000)
    return true, rng.normal(true, 0.2)


@functools.cache
def response():
    return ju.Response.from_events(*events(), true_bins=ju.Grid(TRUE_EDGES, labels=["E"]), reco_bins=RECO_EDGES)


def counts():
    return response().count(events()[1][:2000])


def model():
    return ju.Model(response(), ju.LogTikhonov(0.1, 1), systematics=[ju.Systematic.rate("lumi", 0.05)])


def round_trip(obj, folder, **options):
    ju.save(obj, folder / "saved")
    assert [path.name for path in folder.iterdir()] == ["saved"]
    classes = re.findall(r'"class": "(\w+)"', np.load(folder / "saved")["jaxunfold_description"].item().decode())
    assert set(classes) <= set(FORMAT), "list these in stored_fields.txt"
    return ju.load(folder / "saved", **options)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    np.testing.assert_equal(*(list(map(np.asarray, jax.tree.leaves(tree))) for tree in (found, expected)))


PARTS = {
    "response": response,
    "sparse": lambda: ju.Response(scipy.sparse.eye(3)),
    "joined": lambda: ju.Response.join_datasets({"b": response(), "a": response()}),
    "tree": lambda: ju.TreeBinning.fit(np.column_stack(events()), events()[0], leaves=5),
    "merged": lambda: ju.MergedGrid.fit(events()[1], RECO_EDGES),
    "area": lambda: ju.effective_area(events()[0], TRUE_EDGES, 2.0, detected=events()[1] > 1),
    "model": model,
    "shaped": lambda: ju.Model(
        response(),
        ju.MaxEnt(1.0),
        ju.ShapedSplines(ju.shapes.Exponential(), [1000, 0.5], [1, 2, 3, 4, 5]),
        background=ju.OffRegion(np.ones(8), 0.2),
    ),
    "splines": lambda: ju.Model(response(), ju.Tikhonov(1.0), ju.Splines([1, 5]), ju.Gaussian(np.eye(8))),
    "toys": lambda: ju.toys(model(), response().simulated / 10, n=4),
    "containers": lambda: {"counts": [counts(), None], "more": (np.float32(1), np.inf, "text")},
}
RESULTS = {
    "fit": lambda: ju.fit(model(), counts()),
    "flux": lambda: ju.fit(model(), counts()).rebin([1, 2, 5]).flux(3.0, 10.0),
    "unfold": lambda: ju.unfold(response(), counts()),
    "posterior": lambda: ju.sample(model(), counts(), seed=0, chains=2, draws=1000),
    "bayes": lambda: ju.iterative_bayes(response(), counts()),
}


@pytest.mark.parametrize("name", PARTS)
def test_parts_come_back_whole(tmp_path, name):
    part = PARTS[name]()
    assert_same(round_trip(part, tmp_path), part)


@pytest.mark.parametrize("name", RESULTS)
def test_results_come_back_whole(tmp_path, name):
    result = RESULTS[name]()
    loaded = round_trip(result, tmp_path)
    assert_same(loaded, result)
    assert str(loaded) == str(result)
    np.testing.assert_equal(loaded.interval(0.9), result.interval(0.9))
    np.testing.assert_equal(loaded.breakdown(), result.breakdown())
    np.testing.assert_equal(np.load(tmp_path / "saved")["values"], result.values)


def test_the_stored_fields_are_those_of_format_version_1():
    """Users' files hold these. To change one, raise VERSION and have `load` convert the older files."""
    things = set(storage.catalogue())
    classes = {thing.__name__: thing for thing in things}
    assert len(classes) == len(things), "files name a class without its module, so names must be unique"
    assert storage.VERSION == 1
    assert {name: storage.field_names(classes[name]) for name in FORMAT} == FORMAT


def test_a_scan_comes_back_with_a_model_that_fits(tmp_path):
    scan = ju.scan(model(), counts(), tau=[0.01, 0.1, 1.0])
    loaded = round_trip(scan, tmp_path)
    assert_same(loaded, scan)
    assert str(loaded) == str(scan)
    np.testing.assert_equal(ju.fit(loaded.model, counts()).values, ju.fit(model(), counts()).values)


def test_weighted_counts_keep_their_variance(tmp_path):
    (loaded,) = round_trip([ju.Grid([0, 1]).count([0.5, 0.5, 7], [1, 2, 1])], tmp_path)
    np.testing.assert_equal((loaded.counts, loaded.variance), ([3], [5]))


def tilt(xi):
    return jnp.exp(0.05 * xi * jnp.linspace(-1, 1, 8))


class Ridge(Regularizer):
    weight: float

    def penalty(self, f):
        return self.weight * jnp.sum(f**2)


@pytest.mark.parametrize(
    ("own", "parts"),
    [
        (tilt, lambda: {"systematics": [ju.Systematic.from_function("t", tilt)]}),
        (Ridge, lambda: {"regularizer": Ridge(1e-6)}),
    ],
)
def test_a_user_s_code_is_missed_only_where_it_is_needed(tmp_path, own, parts):
    fit = ju.fit(ju.Model(response(), **parts()), counts())
    loaded = round_trip(fit, tmp_path)
    np.testing.assert_equal((loaded.interval(), loaded.nuisances), (fit.interval(), fit.nuisances))
    np.testing.assert_equal((loaded.smearing, loaded.breakdown()), (fit.smearing, fit.breakdown()))
    assert isinstance(loaded, ju.Fit) and str(loaded) == str(fit)
    assert loaded.density().compare(fit.density().values).p_value > 0.5
    loaded.to_root(tmp_path / "saved")
    with pytest.raises(ju.InputError, match=f"your own '{own.__name__}'"):
        ju.fit(loaded.model, counts())
    assert_same(round_trip(loaded, tmp_path, own={own.__name__: own}), fit)


def rewritten(path, version=1, change=lambda description: description):
    with np.load(path) as file:
        arrays = dict(file)
    description = np.bytes_(change(arrays["jaxunfold_description"].item()))
    np.savez(path, **arrays | {"jaxunfold_version": version, "jaxunfold_description": description})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"NUMPY", b"NUMPI")), "damaged"),
        (lambda path: np.savez(path, values=[1]), "did not save this file"),
        (lambda path: path.unlink(), "no such file"),
        (lambda path: rewritten(path, version=2), "newer jaxunfold.*version 2"),
        (lambda path: rewritten(path, change=lambda d: b'{"function": "save"}'), "has no 'save'"),
        (lambda path: rewritten(path, change=lambda d: d.replace(b'"fine":', b'"finer":')), "fields.*finer"),
    ],
)
def test_other_files_get_a_clear_error(tmp_path, spoil, message):
    ju.save(response(), tmp_path / "r.npz")
    spoil(tmp_path / "r.npz")
    with pytest.raises(ju.InputError, match=message):
        ju.load(tmp_path / "r.npz")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError("no space left")

    (tmp_path / "r.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="no space"):
        ju.save(response(), tmp_path / "r.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_cannot_be_saved_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ju.InputError, match=r"save\(obj, path\)"):
        ju.save(str(tmp_path / "r.npz"), response())
    with pytest.raises(ju.InputError, match="inside jit"):
        eqx.filter_jit(lambda r: ju.save(r, tmp_path / "r.npz"))(response())
    monkeypatch.setattr(storage, "MAX_BYTES", 100)
    with pytest.raises(ju.InputError, match="GiB"):
        ju.save(response(), tmp_path / "r.npz")
