import sys

import h5py
import numpy as np
import pandas
import pytest
import uproot

import jaxunfold as ju
from jaxunfold.io.expressions import Expression

TABLE = {"a": np.array([1.0, 2, np.nan]), "jet.n": np.array([0, 1, 1]), "p|T": np.array([True, False, True])}
EVENTS = {
    "x": np.array([500.0, 500, 1500, 1500, -999, 1500]),
    "true_x": np.array([0.5, 1.5, 1.5, 1.5, 0.5, 9]),
    "w": np.array([1.0, 2, 3, 4, 5, 6]),
    "sf": np.array([1.0, 1, 1, 1, -999, 1]),
    "sf_a_up": np.array([2.0, 1, 1, 1, -999, 1]),
    "sf_b_up": np.array([1.0, 1, 3, 1, -999, 1]),
    "sf_a_down": np.array([0.5, 1, 1, 1, -999, 1]),
    "good": np.array([True, True, True, False, True, True]),
}
WITH_THEORY = EVENTS | {"w_theory": np.array([2.0, 1, 1, 5, 1, 1])}
FORMULAS = ({"x": "x / 1000"}, {"x": "true_x"}, "w", "w * sf", "good", "true_x < 5")
BINS = ({"x": [0, 1, 2]}, [0, 1, 2])


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        ("-a ** 2 + jet.n / 2", [-1, -3.5, np.nan]),
        ("a > 1 &\xa0jet.n < 2", [0, 1, np.nan]),
        ("!(a == 1) || 'p|T'", [1, 1, 1]),
        ("3 * (1 < a <= 2)", [0, 3, np.nan]),
        ("a != -999", [1, 1, np.nan]),
        ("where(missing(a), 7,\n max(a, 1.5))", [1.5, 2, 7]),
        ("log(exp(2))", [2, 2, 2]),
    ],
)
def test_formulas(formula, values):
    np.testing.assert_allclose(Expression(formula)(TABLE), values)


@pytest.mark.parametrize(
    "formula",
    [
        "open('made', 'w')",
        "a.b()",
        "[a for a in a]",
        "a[0]",
        "a ^ 2",
        "abs(a, a)",
        "max()",
        "",
        "a # b\n+ 1",
        pytest.param(
            "-" * 599 + "a", marks=pytest.mark.skipif(sys.version_info >= (3, 12), reason="not too deep there")
        ),
        "(" * 299 + "a" + ")" * 299,
    ],
    ids=lambda formula: formula[:20],
)
def test_what_is_no_formula_is_refused_and_not_run(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ju.InputError, match="no formula"):
        Expression(formula)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    frame = pandas.DataFrame(EVENTS)
    frame[:2].to_parquet(folder / "part1.parquet")
    frame[2:].to_parquet(folder / "part2.parquet")
    frame.to_csv(folder / "all.csv", index=False)
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_group("events").update(EVENTS)
    with uproot.recreate(folder / "all.root") as file:
        file.mktree("nominal", EVENTS)
        shifted = EVENTS | {"x": np.where(EVENTS["x"] > 0, 1500, -999)}
        file.mktree("scale_1", {name: column[EVENTS["good"]] for name, column in shifted.items()})
        file.mktree("selected", {name: column[[0, 1, 2, 5]] for name, column in WITH_THEORY.items()})
        file.mktree("truth", {name: WITH_THEORY[name] for name in ("true_x", "w", "w_theory")})
    return folder


def migrations(simulation):
    response = simulation.response(*BINS)
    return response.matrix * response.simulated


@pytest.mark.parametrize("files", ["part*.parquet", "all.csv", "all.h5:events", "a*.root:nominal"])
def test_every_format_gives_the_simulation_in_chunks(folder, files, monkeypatch):
    monkeypatch.setattr("jaxunfold.io.events.CHUNK_NUMBERS", 20)
    simulation = ju.io.EventFiles(folder / files, *FORMULAS, folder / files, missing=-999).simulation
    detected = np.array([1, 1, 1, 0, 0, 1], bool)
    wanted = ju.Response.from_events(
        [0.5, 1.5, 1.5, 1.5, 0.5, np.nan], EVENTS["x"] / 1000, [0, 1, 2], [0, 1, 2], EVENTS["w"], detected
    )
    assert max(len(table["w"]) for table in simulation.source()) <= 4
    np.testing.assert_allclose(simulation.response(*BINS).matrix, wanted.matrix)
    np.testing.assert_allclose(simulation.response(*BINS).simulated, [6, 9])


def test_columns_and_trees_by_pattern(folder):
    events = ju.io.EventFiles(folder / "all.root:nominal", *FORMULAS, folder / "all.root:nominal", missing=[-999])
    a, b = events.variations("lepton", "sf_*_up", column="sf")
    (tree,) = events.variations("scale", "scale_*")
    assert (a.name, b.name, b.group, tree.name) == ("lepton a", "lepton b", "lepton", "scale 1")
    assert a.up.source == events.simulation.source and a.up.reco is events.simulation.reco
    assert len(events.universes("all", "sf*", column="sf").up) == 3
    nominal = migrations(events.simulation)
    np.testing.assert_allclose(migrations(a.up)[0] - nominal[0], [1, 0], atol=1e-12)
    np.testing.assert_allclose(tree.up.response(*BINS).matrix, [[0, 0], [1 / 6, 5 / 9]], atol=1e-12)
    with pytest.raises(ju.InputError, match="only one has a match for 'b'"):
        events.variations("lepton", "sf_*_up", "sf_*_down", column="sf")


def test_a_truth_tree_gives_the_totals_and_follows_a_varied_weight(folder):
    events = ju.io.EventFiles(folder / "all.root:selected", *FORMULAS, folder / "all.root:truth", missing=-999)
    np.testing.assert_allclose(events.simulation.response(*BINS).matrix, [[1 / 6, 2 / 9], [0, 3 / 9]])
    (theory,) = events.variations("theory", "w_*", column="w")
    np.testing.assert_allclose(theory.up.response(*BINS).matrix, [[2 / 3, 1 / 7], [0, 1 / 7]])
    with pytest.raises(ju.InputError, match="generated is needed"):
        ju.io.EventFiles(folder / "all.root:selected", *FORMULAS)


def test_a_placeholder_does_not_hide_behind_a_formula(folder):
    file = folder / "all.csv"
    with pytest.raises(ju.InputError, match=r"holds -999.*missing = \[-999\]"):
        migrations(ju.io.EventFiles(file, {"x": "abs(x) / 1000"}, {"x": "true_x"}, generated=file).simulation)
    meant = ju.io.EventFiles(file, {"x": "abs(x) / 1000"}, {"x": "min(true_x, 1.5)"}, generated=file, missing=[])
    np.testing.assert_allclose(migrations(meant.simulation), [[2, 1], [0, 3]])
