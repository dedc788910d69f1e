import os
import subprocess
import sys

import awkward
import h5py
import hist
import numpy as np
import pandas as pd
import pytest
import uproot

import jaxunfold as ju
from jaxunfold import io
from jaxunfold.io import files

EDGES = {"true_bins": [0, 1, 3, 7], "reco_bins": [0, 1, 2, 4, 7]}
TABLES = [
    "events.csv",
    "events.npz",
    "records.npy",
    "events.parquet",
    "columns.h5",
    "columns.h5:run/events",
    "records.h5",
    "records.h5:events",
    "events.root",
    "events.root:events",
    "ntuple.root",
]
MATRIX = np.array([[0.5, 0.25], [0.25, 0.5], [0.0, 0.125]])


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    true = rng.uniform(-0.5, 7, 900)
    reco = true + rng.normal(0, 0.5, 900)
    return {"true": true, "reco": reco, "weight": rng.uniform(1, 2, 900), "seen": rng.random(900) < 0.8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, events):
    folder = tmp_path_factory.mktemp("run") / "12:30"
    folder.mkdir()
    frame = pd.DataFrame(events)
    frame.to_csv(folder / "events.csv")
    frame.to_parquet(folder / "events.parquet")
    np.savez(folder / "events.npz", **events)
    np.save(folder / "records.npy", frame.to_records(index=False))
    with h5py.File(folder / "columns.h5", "w") as file:
        file.create_group("run/events").update(events)
    with h5py.File(folder / "records.h5", "w") as file:
        file["events"] = frame.to_records(index=False)
    with uproot.recreate(folder / "events.root") as file:
        file.mktree("events", {name: column.dtype for name, column in events.items()}).extend(events)
    with uproot.recreate(folder / "ntuple.root") as file:
        file.mkrntuple("events", events)

    np.save(folder / "matrix.npy", MATRIX)
    np.savez(folder / "binned.npz", matrix=MATRIX, vector=MATRIX[:, 0])
    pd.DataFrame(MATRIX, columns=["a", "b"]).to_parquet(folder / "binned.parquet")
    with h5py.File(folder / "binned.h5", "w") as file:
        file.update(matrix=MATRIX, vector=MATRIX[:, 0])
    with uproot.recreate(folder / "binned.root") as file:
        file["matrix"] = MATRIX, np.arange(4.0), np.array([0.0, 1, 5])
        file["deep/vector"] = MATRIX[:, 0], np.arange(4.0)
    return folder


@pytest.mark.parametrize("name", TABLES)
def test_tables_read_alike_whole_and_in_chunks(folder, events, name):
    np.testing.assert_equal(io.read_table(folder / name), events)
    chunks = list(io.iter_table(folder / name, ["RECO"], rows=400))
    assert [len(chunk["RECO"]) for chunk in chunks] == [400, 400, 100]
    np.testing.assert_equal(np.concatenate([chunk["RECO"] for chunk in chunks]), events["reco"])
    with pytest.raises(ju.InputError, match=r"no column 'energy', only .*'reco'"):
        io.read_table(folder / name, ["energy"])


@pytest.mark.parametrize(
    "name", ["matrix.npy", "binned.npz:matrix", "binned.parquet", "binned.h5:matrix", "binned.root:matrix"]
)
def test_matrices(folder, name):
    np.testing.assert_equal(io.read_matrix(folder / name), MATRIX)
    with pytest.raises(ju.InputError, match="one row or one column"):
        io.read_vector(folder / name)


@pytest.mark.parametrize(
    "name", ["binned.npz:vector", "binned.parquet:a", "binned.h5:vector", "binned.root:deep/vector;1"]
)
def test_vectors(folder, name):
    np.testing.assert_equal(io.read_vector(folder / name), MATRIX[:, 0])


@pytest.mark.parametrize("name", ["binned.npz", "binned.h5", "binned.root"])
def test_one_of_several_is_never_guessed(folder, name):
    with pytest.raises(ju.InputError, match=r"say which.*'matrix'"):
        io.read_matrix(folder / name)


@pytest.mark.parametrize("name", ["events.npz", "records.npy", "events.parquet", "columns.h5", "events.root"])
def test_truncated_and_oversized_files_are_refused(folder, tmp_path, name, monkeypatch):
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:300])
    with pytest.raises(ju.InputError, match=name):
        io.read_table(tmp_path / name)
    monkeypatch.setattr(files, "MAX_NUMBERS", 1000)
    with pytest.raises(ju.InputError, match="3,600 numbers"):
        io.read_table(folder / name)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz"])
def test_pickles_are_not_opened(tmp_path, name):
    (np.save if name.endswith("y") else np.savez)(tmp_path / name, np.array([{}], dtype=object))
    with pytest.raises(ju.InputError, match=r"(?i)object"):
        io.read_vector(tmp_path / name)


@pytest.mark.parametrize(
    "index", [pd.Index([3, 5, 9], name="bin"), pd.Index([3, 5, 9]), pd.Index([0.5, 2, 9], name="e")]
)
def test_the_index_of_a_parquet_frame_is_no_data(tmp_path, index):
    frame = pd.DataFrame(MATRIX, index, ["a", "b"])
    frame.to_parquet(tmp_path / "matrix.parquet")
    frame[["a"]].to_parquet(tmp_path / "counts.parquet")
    np.testing.assert_equal(io.read_matrix(tmp_path / "matrix.parquet"), MATRIX)
    np.testing.assert_equal(io.read_counts(tmp_path / "counts.parquet"), MATRIX[:, 0])
    assert list(io.read_table(tmp_path / "matrix.parquet")) == ["a", "b"]
    if index.name:
        np.testing.assert_equal(io.read_table(tmp_path / "matrix.parquet", [index.name])[index.name], index.values)


def test_counts_that_are_sorted_by_their_size_are_refused(tmp_path, frames):
    pd.Series([2, 2, 2, 0, 0, 1]).value_counts().to_frame().to_parquet(tmp_path / "counts.parquet")
    for source in (tmp_path / "counts.parquet", f"{frames}:unsorted"):
        with pytest.raises(ju.InputError, match="sort_index"):
            io.read_counts(source)


@pytest.mark.parametrize("layout", ["fixed", "table", "levels"])
def test_a_pandas_hdf5_frame_gives_its_columns_of_numbers(frames, layout):
    table = io.read_table(f"{frames}:{layout}")
    expected = {"true": [0.5, 1.5, 2.5], "hits": [3, 4, 5], "reco energy": [0.25, 1.75, 2], "seen": [1, 0, 1]}
    np.testing.assert_equal(table, expected)
    assert list(table) == list(expected) and table["true"][table["seen"]].tolist() == [0.5, 2.5]
    assert [chunk["true"].tolist() for chunk in io.iter_table(f"{frames}:{layout}", rows=2)] == [[0.5, 1.5], [2.5]]
    with pytest.raises(ju.InputError, match="'time' does not hold one plain number"):
        io.read_table(f"{frames}:{layout}", ["time"])


def test_the_pickles_in_a_pandas_hdf5_file_are_not_run(frames, tmp_path):
    with h5py.File(frames, "r+") as file:
        file["matrix"].attrs["values_cols"] = np.bytes_(f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.")
    with pytest.raises(ju.InputError, match="neither text nor whole numbers"):
        io.read_matrix(f"{frames}:matrix")
    assert not (tmp_path / "ran").exists()


def test_only_the_flat_columns_of_a_tree_are_read(tmp_path):
    with uproot.recreate(tmp_path / "events.root") as file:
        file["events"] = {"energy": np.array([1.5, 2.5]), "hits": awkward.Array([[1.0], [2.0, 3.0]])}
    assert "hits" not in io.read_table(tmp_path / "events.root")
    assert io.read_table(tmp_path / "events.root", ["energy"])["energy"].tolist() == [1.5, 2.5]
    with pytest.raises(ju.InputError, match=r"'hits' holds .*double.*, not one number per event"):
        io.read_table(tmp_path / "events.root", ["hits"])


def test_trees_as_other_programs_write_them(public_data):
    folder = public_data / "root-trees"
    for tree, length in {"Details": 1, "HitStrips": 4808, "GeneratedTracks": 1000, "TrackedRays": 224}.items():
        assert set(map(len, io.read_table(folder / f"uproot-from-geant4.root:{tree}").values())) == {length}
    muons = io.read_table(next(folder.glob("*rntuple*")))
    assert (list(muons), len(muons["nMuon"]), muons["nMuon"].sum()) == (["nMuon"], 1000, 2372)
    leaves = uproot.open(folder / "uproot-leaflist.root")["tree/leaflist"].array(library="np")
    found = io.read_table(folder / "uproot-leaflist.root", ["leaflist.x", "leaflist/y", "z"])
    np.testing.assert_equal(list(found.values()), [leaves[name] for name in "xyz"])
    packed = io.read_table(folder / "uproot-double32-float16.root")
    assert len(packed) == 10
    np.testing.assert_allclose(packed["float16_16"], packed["double32_32"], atol=2e-4)


@pytest.mark.parametrize("kind", ["TMatrixT<double>", "TEfficiency"])
def test_an_object_that_is_no_histogram_is_refused_with_its_type(root_object, kind):
    path = root_object(kind)
    for source in (path, f"{path}:m"):
        with pytest.raises(ju.InputError, match=f"'m' is a {kind}, not a histogram"):
            io.read_response(source, true_axis="x")


def test_a_missing_extra_names_its_install_command(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uproot", None)
    with pytest.raises(ImportError, match=r'uproot.*pip install "\.\[io\]"'):
        io.read_table(folder / "events.root")


def test_text_and_storage_import_no_extra(folder, tmp_path):
    program = f"""
import sys, jaxunfold as ju
ju.io.read_table({str(folder / "events.csv")!r})
ju.save(ju.Grid([0, 1]), {str(tmp_path / "grid")!r}); ju.load({str(tmp_path / "grid")!r})
print(*sorted(set(sys.modules) & {{"pandas", "uproot", "h5py", "astropy", "hist", "matplotlib", "sklearn"}}))
"""
    environment = os.environ | {"PYTHONPATH": os.path.dirname(ju.__path__[0])}
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env=environment) == "\n"


def test_chunks_give_the_response_and_counts_of_the_whole(folder, events):
    whole = ju.Response.from_events(
        events["true"], events["reco"], weights=events["weight"], detected=events["seen"], **EDGES
    )
    path = folder / "events.csv"
    response = io.response_from_events(path, "true", "reco", weights="weight", detected="seen", rows=77, **EDGES)
    np.testing.assert_allclose(response.matrix, whole.matrix)
    np.testing.assert_allclose(response.variance, whole.variance)
    measured = io.count_events(path, "reco", response, weights="weight", rows=77)
    for found, power in ((measured.counts, 1), (measured.variance, 2)):
        expected = np.histogram(events["reco"], EDGES["reco_bins"], weights=events["weight"] ** power)[0]
        np.testing.assert_allclose(found, expected)
    plain = io.count_events(path, "reco", response, rows=77)
    assert plain.variance is None and plain.left_out + plain.counts.sum() == 900
    with pytest.raises(ju.InputError, match="'weight' must hold only true and false"):
        io.response_from_events(path, "true", "reco", detected="weight", **EDGES)


def test_a_response_is_oriented_as_stated(folder, tmp_path):
    np.save(tmp_path / "rows.npy", MATRIX.T)
    np.testing.assert_equal(io.read_response(tmp_path / "rows.npy", true_axis="rows").matrix, MATRIX)
    np.testing.assert_equal(io.read_response(folder / "matrix.npy", true_axis="columns").matrix, MATRIX)
    with pytest.raises(ju.InputError, match="true_axis='x' or true_axis='y'"):
        io.read_response(folder / "binned.root:matrix", true_axis="rows")
    with pytest.raises(ju.InputError, match="say entries="):
        io.read_response(folder / "binned.root:matrix", true_axis="y")
    response = io.read_response(folder / "binned.root:matrix", true_axis="y", entries="probabilities")
    np.testing.assert_equal((response.matrix, response.true_bins.edges), (MATRIX, [0, 1, 5]))


def test_the_totals_of_a_response_may_be_named_like_its_matrix(tmp_path):
    axis, path = hist.axis.Regular(1, 0, 1), tmp_path / "mc.root"
    with uproot.recreate(path) as file:
        file["migrations"] = hist.Hist(axis, axis).fill([0.5] * 4, [0.5] * 4)
        file["all"], file["seen"] = (hist.Hist(axis).fill([0.5] * events) for events in (10, 6))
    response = io.read_response(f"{path}:migrations", true_axis="x", generated=f"{path}:all", measured=f"{path}:seen")
    np.testing.assert_allclose([response.matrix[0], ju.Model(response).fold([10])], [[0.4], [6]])


def test_flow_bins_of_a_root_response_are_misses(tmp_path):
    migrations = hist.Hist.new.Reg(1, 0, 1).Reg(2, 0, 2).Double().fill([0.5] * 8, [0.5] * 4 + [1.5] * 3 + [9])
    with uproot.recreate(tmp_path / "mc.root") as file:
        file["migrations"] = migrations
    response = io.read_response(tmp_path / "mc.root", true_axis="x", generated=[10])
    np.testing.assert_allclose(response.matrix, [[0.4], [0.3]])
