"""Saving and loading in today's format."""

from __future__ import annotations

import inspect
import json
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import replace
from jaxunfold.detector.binning import Binning
from jaxunfold.io import storage
from jaxunfold.io.storage import kinds
from jaxunfold.model.systematics.priors import Prior
from jaxunfold.results.intervals import Intervals
from tests.io.saved import make
from tests.io.saved.make import RECO_EDGES, TRUE_EDGES, counts, model, response


def subclasses(cls):
    return [each for child in cls.__subclasses__() for each in (child, *subclasses(child))]


def round_trip(obj, folder, **options):
    ju.save(obj, folder / "saved")
    assert [path.name for path in folder.iterdir()] == ["saved"]
    return ju.load(folder / "saved", **options)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    np.testing.assert_equal(*(list(map(np.asarray, jax.tree.leaves(tree))) for tree in (found, expected)))


# These take seconds to make, so test_storage_versions.py has them from files.
SLOW_PARTS = ("validation", "truth_study", "l_curve", "scans", "example", "weights")
RESULTS = ("fit", "fits", "flux", "unfold", "unfold_flux", "posterior", "bayes", "strict", "strict_density")
RESULTS += ("ratio", "flux_points")


@pytest.mark.parametrize("name", [name for name in make.PARTS if name not in SLOW_PARTS])
def test_parts_come_back_whole(tmp_path, name):
    part = make.PARTS[name]()
    assert_same(round_trip(part, tmp_path), part)


@pytest.mark.parametrize("name", RESULTS)
def test_results_come_back_whole(tmp_path, name):
    result = make.RESULTS[name]()
    loaded = round_trip(result, tmp_path)
    assert_same(loaded, result)
    assert str(loaded) == str(result)
    np.testing.assert_equal(make.readings(loaded), make.readings(result))
    np.testing.assert_equal(np.load(tmp_path / "saved")["values"], result.values)


def test_the_model_of_a_loaded_unfolding_gives_it_again(tmp_path):
    loaded = round_trip(make.unfolded(), tmp_path)
    again = ju.fit(loaded.model, counts())
    np.testing.assert_allclose(again.values, loaded.values, rtol=1e-7)
    np.testing.assert_allclose(again.interval(0.9), loaded.interval(0.9), rtol=1e-7)


def test_a_fit_keeps_the_smearing_that_was_saved(tmp_path):
    ju.save(make.fit(), tmp_path / "fit.npz")
    arrays = dict(np.load(tmp_path / "fit.npz"))
    np.testing.assert_equal(arrays["linearisation.smearing"], make.fit().smearing)
    np.savez(tmp_path / "fit.npz", **arrays | {"linearisation.smearing": np.eye(4)})
    np.testing.assert_equal(ju.load(tmp_path / "fit.npz").smearing, np.eye(4))


def test_what_vmap_returned_comes_back_whole(tmp_path):
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *(make.fit().density(),) * 3)
    assert_same(round_trip(stack, tmp_path), stack)


def test_a_model_from_a_trace_keeps_its_nuisances(tmp_path):
    true, reco = make.events()
    with_fakes = ju.Response.from_events(np.where(true > 4.5, np.nan, true), reco, TRUE_EDGES, RECO_EDGES)
    traced = jax.jit(ju.Model)(with_fakes)
    assert round_trip(traced, tmp_path).nuisance_names == traced.nuisance_names
    concrete = ju.Model(with_fakes, systematics=[ju.Systematic.rate("fakes", 0.1, ju.Uniform(0, 1))])
    assert_same(round_trip(concrete, tmp_path), concrete)


def test_fits_of_one_model_share_it_again(tmp_path):
    first, second = round_trip([make.fit(), make.fit().density()], tmp_path)
    assert second.parent.model is first.model


@pytest.mark.parametrize("kind", kinds.BY_NAME.values(), ids=kinds.BY_NAME)
def test_every_field_is_saved_or_is_known_to_be_a_cache(kind):
    """For a new field, add an entry to the table in io/storage/kinds.py and to docs/reference/format.md."""
    paths = list(kind.paths.values())
    if kind.cls is ju.Fit:  # It computes these two, and its record has no linearisation.
        paths = [path for path in paths if path not in (["answers"], ["linearisation"])] + [["record", "linearisation"]]
    assert set(kinds.field_names(kind.cls)) == {path[0] for path in paths} | set(kind.caches.split())
    for part in {path[0] for path in paths if len(path) > 1} & kinds.PARTS.keys():
        assert set(kinds.field_names(kinds.PARTS[part])) == {path[1] for path in paths if path[0] == part}


def test_the_fields_that_a_constructor_spreads_are_those_that_the_table_knows():
    spectrum = make.shaped(ju.shapes.Exponential()).spectrum
    assert kinds.field_names(type(spectrum.basis)) == ["breaks", "degree", "log_x", "dropped"]
    assert kinds.field_names(type(spectrum.parameters)) == ["initial", "names", "bounds", "frozen"]


def test_every_part_that_a_user_can_hold_has_a_kind():
    bases = (ju.model.Regularizer, ju.model.Likelihood, ju.model.Spectrum, ju.model.Effect, ju.shapes.Shape)
    found = {cls for base in (*bases, Prior, Binning, Intervals, ju.Estimate) for cls in subclasses(base)}
    concrete = {cls for cls in found if kinds.is_ours(cls) and not inspect.isabstract(cls) and not cls.__subclasses__()}
    # These exist only inside a model's caches, or while `unfold` runs.
    inner = {"Unregularized", "LogModes", "FeedIn", "OpenSlope", "BackgroundShift", "Variables"}
    assert {cls.__name__ for cls in concrete - kinds.BY_CLASS.keys()} <= inner


def test_the_manual_lists_every_kind_with_its_entries():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "format.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `([^`]+)` \| (.*)", page, re.MULTILINE))
    common = page.partition("Every result has these entries")[2].partition("| Kind")[0]
    for name, kind in kinds.BY_NAME.items():
        listed = re.findall(r"`(\w+)`", rows[name] + common * issubclass(kind.cls, ju.Estimate))
        assert set(kind.paths) <= set(listed), name


def test_a_description_is_strict_json_without_python_s_names(tmp_path):
    ju.save([make.unfolded(), make.named_backgrounds(), np.inf], tmp_path / "saved.npz")
    text = np.load(tmp_path / "saved.npz")["jaxunfold_description"].item().decode()
    json.loads(text, parse_constant=pytest.fail)
    words = set(re.findall(r"\w+", text))
    assert not words & {"jaxunfold", *(cls.__name__ for cls in kinds.BY_CLASS)}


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


class Ridge(ju.model.Regularizer):
    weight: float

    def penalty(self, f):
        return self.weight * jnp.sum(f**2)


@pytest.mark.parametrize(
    ("own", "make_model"),
    [
        (tilt, lambda: ju.Model(make.plain(), systematics=[ju.Systematic.from_function("t", tilt)])),
        (Ridge, lambda: ju.Model(make.plain(), Ridge(1e-6))),
        (make.falling, lambda: make.shaped(make.falling)),
    ],
)
def test_a_user_s_code_is_missed_only_where_it_is_needed(tmp_path, own, make_model):
    fit = ju.fit(make_model(), counts())
    loaded = round_trip(fit, tmp_path)
    np.testing.assert_equal((loaded.interval(), loaded.nuisances), (fit.interval(), fit.nuisances))
    np.testing.assert_equal((loaded.smearing, loaded.breakdown()), (fit.smearing, fit.breakdown()))
    np.testing.assert_equal(make.readings(loaded), make.readings(fit))
    assert isinstance(loaded, ju.Fit) and str(loaded) == str(fit)
    assert own.__name__ in str(loaded.model)
    assert loaded.density().compare(fit.density().values).p_value > 0.5
    loaded.to_root(tmp_path / "saved")
    for question in (lambda: ju.fit(loaded.model, counts()), loaded.profile_interval, lambda: loaded.curve([2])):
        with pytest.raises(ju.InputError, match=f"your own '{own.__name__}'"):
            question()
    assert_same(round_trip(loaded, tmp_path, own={own.__name__: own}), fit)


def test_functions_of_one_name_are_numbered(tmp_path):
    functions = [lambda xi: 1 + xi, lambda xi: 1 - xi]
    systematics = [ju.Systematic.from_function(name, each) for name, each in zip("ab", functions, strict=True)]
    loaded = round_trip(systematics, tmp_path, own={"<lambda> 2": functions[1]})
    assert loaded[1].weights(0.25) == pytest.approx(0.75)
    with pytest.raises(ju.InputError, match="your own '<lambda>'"):
        loaded[0].weights(0.25)


def test_a_subclass_of_a_built_in_part_keeps_both_its_halves(tmp_path):
    class Scaled(ju.Tikhonov):
        factor: float

        def __init__(self, tau, factor):
            super().__init__(tau, order=1)
            self.factor = factor

        def penalty(self, f):
            return self.factor * super().penalty(f)

    given = ju.Model(response(), Scaled(3.0, 2.0))
    assert_same(round_trip(given, tmp_path, own={"Scaled": Scaled}), given)


def test_a_class_is_not_guessed_among_namesakes(tmp_path):
    def define(power):
        class Twin(ju.model.Regularizer):
            weight: float

            def penalty(self, f):
                return self.weight * jnp.sum(f**power)

        return Twin

    first, second = define(2), define(4)
    loaded = round_trip(first(0.5), tmp_path)
    assert loaded.weight == 0.5 and not isinstance(loaded, first | second)
    assert type(ju.load(tmp_path / "saved", own={"Twin": first})) is first
    with pytest.raises(ju.InputError, match=r"Twin differs from yours in the fields.*weight"):
        ju.load(tmp_path / "saved", own={"Twin": ju.MaxEnt})


def rewritten(path, version=storage.VERSION, change=lambda description: description, **changed):
    with np.load(path) as file:
        arrays = dict(file) | changed
    description = np.bytes_(change(arrays["jaxunfold_description"].item()))
    np.savez(path, **arrays | {"jaxunfold_version": version, "jaxunfold_description": description})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"NUMPY", b"NUMPI")), "damaged"),
        (lambda path: np.savez(path, values=[1]), "did not save this file"),
        (lambda path: path.unlink(), "no such file"),
        (lambda path: rewritten(path, version=4), "newer jaxunfold.*version 4"),
        (lambda path: rewritten(path, 1, lambda d: b'{"function": "save"}'), "has no 'save'"),
        (lambda path: rewritten(path, 1, lambda d: b'{"class": "Path", "fields": {}}'), "has no 'Path'"),
        (lambda path: rewritten(path, change=lambda d: b'{"kind": "os.system"}'), "has no 'os.system'"),
        (lambda path: rewritten(path, change=lambda d: b'{"kind": "grid"}'), "damaged"),
        (lambda path: rewritten(path, change=lambda d: b'{"a": 1}'), "damaged"),
        (lambda path: rewritten(path, change=lambda d: b'{"array": "absent"}'), "damaged"),
        (lambda path: rewritten(path, change=lambda d: b"[" * 10**5), "damaged"),
        (lambda path: rewritten(path, matrix=np.array([None])), "damaged"),
        (lambda path: rewritten(path, matrix=np.ones((8, 3))), "true_bins makes 4 bins"),
        (lambda path: rewritten(path, matrix=np.full((8, 4), np.nan)), "matrix must be finite"),
        (lambda path: rewritten(path, change=lambda d: d.replace(b'"fine":', b'"finer":')), "fields.*finer"),
    ],
)
def test_other_files_get_a_clear_error(tmp_path, spoil, message):
    ju.save(response(), tmp_path / "r.npz")
    spoil(tmp_path / "r.npz")
    with pytest.raises(ju.InputError, match=message):
        ju.load(tmp_path / "r.npz")


def test_entries_outside_a_sparse_matrix_are_refused(tmp_path):
    ju.save(make.PARTS["sparse"](), tmp_path / "r.npz")
    rewritten(tmp_path / "r.npz", **{"matrix.rows": np.array([0, 1, 3])})
    with pytest.raises(ju.InputError, match="outside its shape"):
        ju.load(tmp_path / "r.npz")


def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    def many(description):
        node = json.loads(description)
        return json.dumps([node | {"left_out": number} for number in range(100)]).encode()

    monkeypatch.setattr(storage, "MAX_BYTES", 10**6)
    ju.save(ju.Counts(np.ones(10_000)), tmp_path / "r.npz")
    rewritten(tmp_path / "r.npz", change=many)
    with pytest.raises(ju.InputError, match="GiB"):
        ju.load(tmp_path / "r.npz")
    np.savez_compressed(tmp_path / "r.npz", jaxunfold_version=2, zeros=np.zeros(10**6))
    with pytest.raises(ju.InputError, match="GiB"):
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
    with pytest.raises(ju.InputError, match=r"dict\[0\]: it is a PosixPath"):
        ju.save({"where": tmp_path}, tmp_path / "r.npz")
    with pytest.raises(ju.InputError, match="could not be loaded: matrix must be"):
        ju.save(replace(response(), matrix=-response().matrix), tmp_path / "r.npz")
    shaped = jax.jit(lambda start: ju.Model(make.plain(), None, ju.ShapedSplines(make.falling, start, [1, 2, 3], 1)))
    with pytest.raises(ju.InputError, match="build it outside jit"):
        ju.save(shaped(np.ones(2)), tmp_path / "r.npz")
    monkeypatch.setattr(storage, "MAX_BYTES", 100)
    with pytest.raises(ju.InputError, match="GiB"):
        ju.save(response(), tmp_path / "r.npz")
