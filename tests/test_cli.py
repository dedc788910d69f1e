import os
import subprocess
import sys

import equinox as eqx
import hist
import numpy as np
import pandas as pd
import pytest
import uproot
from astropy.table import Table

import jaxunfold as ju
from jaxunfold.cli import main

BASE = "unfold --response matrix.csv --true-axis columns --counts counts.csv"
PLAIN = f"{BASE} --tau inf"
EVENTS = "unfold --simulation mc.csv --measured data.csv --true energy --reco charge --true-bins 0,1,2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, frames):
    """Runs a command among files that all describe R = [[.9, .3], [.1, .7]] and f = (100, 200)."""
    monkeypatch.chdir(tmp_path)
    true = np.repeat([0.5, 1.5], 10)
    reco = np.repeat([0.5, 1.5, 0.5, 1.5], [9, 1, 3, 7])
    contents = {
        "matrix.csv": "0.9,0.3\n0.1,0.7\n",
        "migrations.csv": "9e6,1e6\n3e6,7e6\n",
        "densities.csv": "0.045,0.015\n0.005,0.035\n",
        "counts.csv": "150\n150\n",
        "both.csv": "all;fakes\n180;30\n160;10\n",
        "commas.csv": "150,0\n150,0\n",
        "thousands.csv": "15.000\n7.250\n",
        "fakes.csv": "30.000\n10.000\n",
        "covariance.csv": "600,0\n0,600\n",
        "mc.csv": "energy,charge\n" + "".join(f"{x},{y}\n" for x, y in zip(true, reco, strict=True)),
        "data.csv": "charge\n" + "0.5\n1.5\n" * 150,
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    with uproot.recreate("mc.root") as file:
        file["migrations"] = hist.Hist.new.Reg(2, 0, 2).Reg(2, 0, 2).Double().fill(true, reco)
        file["data"] = np.array([150.0, 150]), np.arange(3.0)
    pd.DataFrame({"counts": [150, 150]}, pd.Index([3, 7], name="bin")).to_parquet("counts.parquet")
    ju.save(ju.Response([[0.9, 0.3], [0.1, 0.7]]), "response.npz")

    def run(command):
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "command",
    [
        BASE,
        "unfold --response migrations.csv --true-axis rows --entries events --counts counts.csv",
        "unfold --response mc.root:migrations --true-axis x --counts mc.root:data",
        "unfold --response response.npz --counts both.csv:all --background both.csv:fakes",
        "unfold --response response.npz --counts commas.csv --decimal ,",
        "unfold --response response.npz --counts both.csv:all --background fakes.csv",
        "unfold --response response.npz --counts counts.parquet",
        "unfold --response frames.h5:matrix --true-axis columns --counts frames.h5:counts",
        f"{EVENTS} --reco-bins lin:0:2:2",
    ],
)
def test_every_kind_of_input_gives_the_known_spectrum(run, tmp_path, command):
    status, out, err = run(f"{command} --tau inf")
    assert (status, err) == (0, "")
    np.testing.assert_allclose(ju.load("unfolded.npz").values, [100, 200], rtol=1e-6)
    assert "68% interval" in out and (tmp_path / "unfolded.png").read_bytes().startswith(b"\x89PNG")


def test_a_covariance_coarser_bins_and_other_formats(run, tmp_path):
    options = "--covariance covariance.csv --true-bins 0,1,2 --bins 0,2 -o f.csv -o f.root --plot f.svg"
    assert run(f"{PLAIN} {options} --hepdata record")[0] == 0
    table = ju.io.read_table("f.csv")
    np.testing.assert_allclose([table["value"], table["error"]], [[300], [1200**0.5]])
    np.testing.assert_allclose(ju.io.read_vector("f.root:values"), [300])
    assert b"<svg" in (tmp_path / "f.svg").read_bytes() and (tmp_path / "record/spectrum.yaml").exists()


def test_the_default_is_the_library_s_unfold_and_can_be_validated(run, tmp_path):
    assert run(f"{BASE} --validate checks.html")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, ju.unfold(ju.load("response.npz"), [150, 150]).values)
    assert "coverage" in (tmp_path / "checks.html").read_text().lower()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("unfold", "give one of --response"),
        ("unfold --response matrix.csv", "--response needs --counts"),
        ("unfold --response matrix.csv --counts counts.csv", "--true-axis rows or --true-axis columns"),
        (BASE.replace("columns", "rows"), "it would not with --true-axis columns"),
        (BASE.replace("matrix", "migrations"), "--entries events"),
        (BASE.replace("counts.csv", "commas.csv"), "--decimal ,"),
        (BASE.replace("counts.csv", "lost.csv"), "lost.csv: no such file"),
        (BASE.replace("counts.csv", "mc.csv:charge"), "2 bins"),
        (BASE.replace("counts.csv", "thousands.csv"), "count of thousands"),
        (f"{BASE} --counts commas.csv", "--counts takes one value"),
        (f"{BASE} --tau 1 --tau 2", "--tau takes one value"),
        (f"{BASE} --header --no-header", "--header takes one value"),
        ("example --seed 0 --seed 1", "--seed takes one value"),
        ("unfold --pha a.pha --pha b.pha --arf a.arf", "--arf once for each of the 2 --pha"),
        ("unfold --pha a.pha --energy-range 1 2 --energy-range 2 3", "--energy-range once"),
        ("unfold --pha a.pha --bkg b.pha --no-bkg", "not both"),
        (f"{BASE} --weight w", "--weight does not go with --response"),
        (f"{BASE} --bins 0,2", "--bins needs --true-bins"),
        (f"{BASE} --true-bins 0,1,2 --bins 0,3", "bins must lie inside"),
        (f"{PLAIN} --true-bins 0,1,2 --bins 0,3", "--bins must lie inside"),
        (f"{PLAIN} --assume smooth", "--tau or --assume, not both"),
        (f"{BASE} --assume much", "invalid choice"),
        (f"{BASE} --power nan", "invalid finite_number"),
        (f"{BASE} -o points.fits", "flux points needs --pha"),
        (BASE.replace("counts.csv", "frames.h5:unsorted"), "index"),
        (f"{BASE} --tau many", "invalid float"),
        (f"{BASE} --tau -1", "tau must be positive"),
        (f"{BASE} --true-bins log:0:1:2", "0 < LOW < HIGH"),
        (f"{BASE} --true-bins lin:0:1:1000000000", "number of bins"),
        (f"{BASE} -o result.xlsx", "must end in"),
        (f"{BASE} -o nowhere/result.npz", "does not exist"),
        (f"{BASE} -o ./counts.csv", "is an input"),
        (f"{BASE} --validate unfolded.png", "two outputs"),
        (f"{PLAIN} --hepdata counts.csv", "not a folder"),
        (EVENTS, "needs --reco-bins"),
        (f"{EVENTS} --reco-bins 0,1,2 --weight w", "no column 'w', only 'energy', 'charge'"),
    ],
)
def test_bad_input_gives_one_line_and_changes_no_file(run, tmp_path, command, message):
    (tmp_path / "unfolded.npz").write_text("an earlier result")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run(command)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("jaxunfold: error: ") and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_histogram_without_squared_weights_is_no_endless_simulation(run):
    migrations = hist.Hist.new.Reg(2, 0, 2).Reg(2, 0, 2).Weight()
    migrations.view().value = [[9, 1], [3, 7]]
    with uproot.recreate("bare.root") as file:
        file["migrations"] = migrations
    command = "unfold --true-axis x --counts counts.csv --tau inf --response {}.root:migrations -o {}.npz"
    assert run(command.format("bare", "bare"))[0] == run(command.format("mc", "filled"))[0] == 0
    np.testing.assert_allclose(ju.load("bare.npz").errors, ju.load("filled.npz").errors)


def test_a_matrix_of_densities_is_named(run):
    assert "hold densities" in run(PLAIN.replace("matrix", "densities") + " --reco-bins 0,20,40")[2]


def test_an_object_that_is_no_histogram_is_named(run, root_object):
    status, _, err = run(f"unfold --response {root_object('TEfficiency')}:m --true-axis x --counts counts.csv")
    assert status == 2 and "is a TEfficiency, not a histogram" in err


def test_events_from_a_pandas_hdf5_table(run):
    tables = "--simulation frames.h5:table --measured frames.h5:fixed --true true --reco reco_energy"
    assert run(f"unfold {tables} --detected seen --true-bins 0,3 --reco-bins 0,3 --tau inf")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, [3 / (2 / 3)], rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "column", "events"),
    [
        ("uproot-from-geant4.root:GeneratedTracks", "phi", 1000),
        ("Run2012BC_DoubleMuParked_Muons_1000evts_rntuple_v1-0-0-0.root", "nMuon", 1000),
        ("uproot-double32-float16.root", "float16_10", 17),
        ("uproot-leaflist.root", "leaflist.x", 5),
    ],
)
def test_events_from_the_trees_of_other_programs(run, public_data, source, column, events):
    path = public_data / "root-trees" / source
    bins = "--true-bins=-10,99 --reco-bins=-10,99"
    assert run(f"unfold --simulation {path} --measured {path} --true {column} --reco {column} {bins} --tau inf")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, [events], rtol=1e-6)


def test_repeated_pha_files_make_one_joint_fit(run, tmp_path):
    response = ju.Response([[0.9, 0.3], [0.1, 0.7]], [1, 2, 3], [1, 2, 3])
    off = ju.OffRegion([60, 20], 0.5)
    ju.io.write_ogip(".", response, [180, 160], off, area=10, live_time=1, name="short")
    ju.io.write_ogip(".", response, [490, 490], area=10, live_time=3, name="long")
    (tmp_path / "short_bkg.pha").rename("moved.pha")
    both = "unfold --pha short.pha --pha long.pha --tau inf"
    assert "--no-bkg" in run(both)[2]
    # Without a background, the best fluxes are those of the summed counts on the summed exposure.
    assert run(f"{both} --no-bkg --energy-range 1 3")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, np.linalg.solve(40 * response.matrix, [670, 650]), 1e-6)
    ju.io.write_ogip(".", response, [450, 450], area=10, live_time=3, name="long")
    assert run(f"{both} --bkg moved.pha --bkg none --energy-range 1 3 --energy-range 1 2")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, [10, 20], rtol=1e-6)


def test_what_is_assumed_is_printed_and_an_empty_bin_is_a_limit(run, tmp_path):
    (tmp_path / "matrix.csv").write_text("1,0\n0,1\n")
    (tmp_path / "counts.csv").write_text("150\n0\n")
    status, out, _ = run(f"{BASE} --assume smooth")
    assert status == 0 and "ASSUMES" in out and "upper limit" in out.splitlines()[-3]
    assert ju.load("unfolded.npz").assume == "smooth"


@pytest.mark.parametrize("method", ["--tau inf", ""])
def test_bins_may_cut_the_true_bins(run, method):
    edges = np.geomspace(1, 100, 11)
    np.savetxt("matrix.csv", np.eye(10), delimiter=",")
    np.savetxt("counts.csv", np.round(-1e7 * np.diff(edges**-2)))
    assert run(f"{BASE} --true-bins log:1:100:10 --bins 1.3,2,7.5,50 {method}")[0] == 0
    np.testing.assert_allclose(ju.load("unfolded.npz").values, -1e7 * np.diff(np.array([1.3, 2, 7.5, 50]) ** -2), 5e-3)


def test_thousands_of_true_bins_are_reported_on_few(run):
    response = ju.Response.from_functions(
        1.0, 0.5, np.linspace(0, 10, 1201), np.linspace(-2, 12, 29), spectrum_ends=True
    )
    ju.save(response, "response.npz")
    np.savetxt("counts.csv", np.round(response.matrix @ np.ones(1200)))
    assert run("unfold --response response.npz --counts counts.csv")[::2] == (0, "")
    result = ju.load("unfolded.npz")
    assert 3 < len(result.values) < 100 and (result.errors < 0.35 * result.values).all()
    np.testing.assert_allclose(result.density().values, 120, rtol=0.1)


def test_flux_points_are_written_as_a_table(run):
    response = ju.Response([[0.9, 0.3], [0.1, 0.7]], [1, 2, 4], [1, 2, 4])
    ju.io.write_ogip(".", response, [150, 150], area=10, live_time=1)
    status, out, _ = run("unfold --pha run.pha --tau inf -o points.fits -o points.ecsv")
    assert status == 0 and "significance" in out
    for path in ("points.fits", "points.ecsv"):
        np.testing.assert_allclose(Table.read(path)["flux"], [10, 20], rtol=1e-6)


@pytest.mark.parametrize(
    "files",
    [
        "--pha {0}/3c273.pi",
        "--pha {0}/acisf01575_001N001_r0085_pha3.fits.gz",
        "--pha {0}/target_sr.pha --rmf {0}/swxpc0to12s6_20130101v014.rmf.gz --arf {0}/target_sr.arf",
    ],
)
def test_one_command_unfolds_an_x_ray_spectrum(run, public_data, files):
    words = files.format(public_data / "xray").split()
    assert run(f"unfold {' '.join(words)}")[::2] == (0, "")
    points = ju.load("unfolded.npz")
    data = ju.io.read_ogip(words[1], **dict(zip(("rmf", "arf"), words[3::2], strict=False)))
    assert 4 <= len(points.values) <= 30 and points.counts.sum() == data.counts.sum()
    # Over its area, the excess in a wide band is roughly the flux there.
    band = np.searchsorted(points.bins.edges, [0.6, 3])
    ends = points.bins.edges[band]
    area = np.interp(data.response.reco_bins.centers, data.response.true_bins.centers, data.response.efficiency)
    inside = (ends[0] < data.response.reco_bins.centers) & (data.response.reco_bins.centers < ends[1])
    excess = data.counts - (data.background.mean if data.background else 0)
    rough = np.sum(excess[inside] / area[inside]) / data.exposure
    assert points.rebin(ends).values[0] * np.ptp(ends) == pytest.approx(rough, rel=0.15)


def test_a_failed_fit_writes_nothing(run, tmp_path, monkeypatch):
    fit = ju.fit
    monkeypatch.setattr(ju, "fit", lambda *a: eqx.tree_at(lambda f: f.record.converged, fit(*a), np.False_))
    status, out, err = run(PLAIN)
    assert (status, out) == (1, "") and "did not converge" in err
    assert not list(tmp_path.glob("unfolded*"))


def test_a_warning_is_one_line(run, tmp_path):
    (tmp_path / "matrix.csv").write_text("0.5\n0.5\n")
    (tmp_path / "counts.csv").write_text("100\n900\n")
    status, _, err = run(PLAIN)
    assert status == 0 and err.startswith("jaxunfold: warning: ") and err.count("\n") == 1


def test_the_example_runs_as_a_program_without_the_extras(tmp_path):
    for extra in ("pandas", "uproot", "h5py", "astropy", "hist", "uhi", "yaml", "arviz"):
        (tmp_path / f"{extra}.py").write_text("raise ImportError")
    environment = {"PYTHONPATH": os.path.dirname(ju.__path__[0]), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-m", "jaxunfold", "example", "-o", "result.npz"],
        cwd=tmp_path,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "jaxunfold:" not in done.stderr, done.stderr
    assert "68% interval" in done.stdout and (tmp_path / "example.png").stat().st_size > 10_000
    result = ju.load(tmp_path / "result.npz")
    assert np.all(np.abs(result.values - ju.datasets.muons().truth()) < 4 * result.errors)
