"""`jaxunfold run`, on the toy analysis."""

import re

import numpy as np
import pytest
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import jaxunfold as ju
from jaxunfold.cli import main
from jaxunfold.cli.analysis import Analysis

SMALL = """
selection = "triggered and pt > 20"
missing = -999
data.files = "data.root"
signal.files = "signal.root:nominal"
signal.generated = "signal.root:truth"
signal.weight = "w_mc"
signal.reco_weight = "w_mc * sf"
signal.fiducial = "true_pt > 20"
backgrounds.top = { files = "top.root:nominal", weight = "w_mc * sf" }
observables.y = { true = "abs(true_y)", reco = "abs(y)", bins = [0, 1, 2.5], reco_bins = [0, 0.5, 1, 1.5, 2.5] }
variations.trigger = { column = "sf", up = "sf_trigger_0_up" }
variations.luminosity.scale = 0.02
unfolding = { toys = 0, bayes_iterations = 0 }
output = { luminosity = 2, unit = "pb", figures = "svg" }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    assert main(["example", "--analysis", str(folder)]) == 0
    return folder


def run(folder, text, *options):
    (folder / "own.toml").write_text(text)
    return main(["run", str(folder / "own.toml"), *options])


def spectrum(file, level=""):
    y, pt = ju.io.read_table(file, [f"{level}y", f"{level}pt"]).values()
    return np.histogram(abs(y[pt > 20]), [0, 1, 2.5])[0] / [1, 1.5]


def test_the_example_is_short_and_has_100_variations(folder, capsys):
    text = (folder / "analysis.toml").read_text()
    analysis = Analysis(str(folder / "analysis.toml"))
    assert len(text.splitlines()) < 60 and len({each.name for each in analysis.systematics}) == 100
    assert (len(analysis.bins["bins"]), len(analysis.backgrounds)) == (3, 2)
    assert main(["example", "--analysis", str(folder)]) == 2 and "not empty" in capsys.readouterr().err


def test_a_run_gives_the_cross_section_and_replaces_nothing(folder):
    (folder / "results").mkdir()
    (folder / "results/result.npz").write_text("earlier")
    assert run(folder, SMALL.replace("bayes_iterations = 0", 'non_closure = "1 + cos_theta ** 2"')) == 0
    assert (folder / "results/result.npz").read_text() == "earlier"

    # Hardly any event changes its bin, so a factor for each bin gives the same.
    wanted = spectrum(folder / "signal.root:truth", "true_") / spectrum(folder / "signal.root:nominal")
    wanted *= spectrum(folder / "data.root") - spectrum(folder / "top.root:nominal") / 5
    out = folder / "results-2"
    result = ju.load(out / "result.npz")
    np.testing.assert_allclose(result.values, wanted / 2, rtol=0.01)
    # The efficiency is 0.85 - 0.15 cos^2, so the reweighting lowers its mean from 0.8 to 0.79.
    np.testing.assert_allclose(result.shifts["non-closure"] / result.values, -0.0125, atol=0.005)
    # The luminosity scales the background too, which is a twentieth of the signal.
    np.testing.assert_allclose(result.shifts["luminosity"] / result.values, -0.021, atol=5e-4)
    np.testing.assert_allclose(ju.load(out / "bayes_y.npz").values, result.values, rtol=0.01)
    assert FullSubmissionValidator().validate(directory=str(out / "hepdata"))
    assert {"errors_by_source.csv", "spectrum_y.svg", "ANALYSIS.yoda"} < {path.name for path in out.iterdir()}


def test_a_run_without_bins_agrees_and_publishes_its_weights(folder):
    text = SMALL.replace("bayes_iterations = 0", 'method = "reweight"').replace(
        ", reco_bins = [0, 0.5, 1, 1.5, 2.5]", ""
    )
    out = folder / "unbinned"
    assert run(folder, text, "-o", str(out)) == 0
    wanted = spectrum(folder / "signal.root:truth", "true_") / spectrum(folder / "signal.root:nominal")
    wanted *= spectrum(folder / "data.root") - spectrum(folder / "top.root:nominal") / 5
    result = ju.load(out / "result.npz")
    np.testing.assert_allclose(result.values, wanted / 2, rtol=0.01)
    np.testing.assert_allclose(result.shifts["luminosity"] / result.values, -0.021, atol=5e-4)
    y, weights = ju.io.read_table(out / "weights.parquet", ["y", "weight"]).values()
    np.testing.assert_allclose(np.histogram(y, [0, 1, 2.5], weights=weights)[0] / [2, 3], result.values)


def test_the_expected_result_needs_no_data(folder):
    assert run(folder, SMALL.replace("data.root", "sealed.root"), "--expected") == 0
    result = ju.load(folder / "results-expected/result.npz")
    np.testing.assert_allclose(result.values, spectrum(folder / "signal.root:truth", "true_") / 5 / 2, rtol=5e-3)
    assert result.quantity.startswith("expected")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("fiducial", "fiducal", "no key 'signal.fiducal'.*did you mean 'fiducial'"),
        ('reco = "abs(y)",', "", "'observables.y.reco' is needed"),
        ("scale = 0.02", 'scale = "2%"', "variations.luminosity.scale must be a number"),
        ("scale = 0.02", "of = 'top'", "variations.luminosity.*give one of"),
        ('"w_mc"', '"w_mv"', "signal: weight: .*no column 'w_mv'.*did you mean 'w_mc'"),
        ('signal.generated = "signal.root:truth"', "", "'signal.generated' is needed"),
        ("variations.luminosity.scale = 0.02", "variations.other.files = 'top.root:nominal'", "generated is needed"),
        ("abs(y)", "abz(y)", "no function 'abz'.*did you mean 'abs'"),
        ("0_up", "*_upp", "variations.trigger: in signal: no column matches.*did you mean"),
        ('column = "sf"', 'column = "sf", of = "tpo"', "no sample 'tpo'.*did you mean 'top'"),
        ("[0, 1, 2.5]", "[0, 2.5, 1]", "observables.y: bins: "),
        ("observables.y", 'observables."../y"', "letters"),
        ("missing = -999", "", "holds -999"),
        ("luminosity = 2", "luminosity = 0", "output.luminosity must be positive"),
        ("data.root", "dat.root", "data: .*no such file"),
        ("toys = 0", "method = 'reweight'", 'unfolding.method must be "unfold" beside'),
        ("toys = 0", "toys = ", "line 14"),
    ],
)
def test_an_error_names_its_key_and_writes_nothing(folder, tmp_path, capsys, right, wrong, message):
    assert run(folder, SMALL.replace(right, wrong), "-o", str(tmp_path / "out")) == 2
    assert re.search(message, capsys.readouterr().err) and not list(tmp_path.iterdir())
