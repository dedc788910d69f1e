import csv

import babyyoda
import numpy as np
import pytest
import uproot
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import jaxunfold as ju
from jaxunfold import io
from jaxunfold._core.arrays import replace
from jaxunfold.detector.binning import Numbered, Stacked
from jaxunfold.results import Labels, Linearisation, Record
from tests.problems import COUNTS, MATRIX, TRUTH

VALUES = np.array([4e-39, 3e-39, 2e-39, 1e-39])
COVARIANCE = 1e-80 * (np.diag([3.0, 8, 15, 24]) + 1)
BINS = {
    "line": ju.Grid([0, 1, 3, 7, 15], labels=["=energy"]),
    "plane": ju.Grid([0, 1, 3], [5, 6, 9]),
    "numbered": Numbered(4),
    "species": Stacked({"=p": ju.Grid([0, 1, 2]), "d": 2}),
}


class Skewed(ju.Estimate):
    @property
    def smearing(self):
        return np.triu(np.ones((4, 4)))

    @property
    def smearing_offset(self):
        return np.zeros(4)

    def interval(self, level=0.6827):
        return self.values - self.errors, self.values + 2 * self.errors

    def breakdown(self, by="source"):
        return {"counts": 0.36 * self.covariance, "ice": 0.64 * self.covariance}


def result(bins="line", covariance=COVARIANCE, converged=True):
    return Skewed(VALUES, covariance, BINS[bins], "given", record=Record(converged=converged))


def test_a_frame_has_the_cells_in_the_order_of_the_values():
    frame = result("plane").to_pandas()
    assert frame["true0 high"].tolist() == [1, 1, 3, 3] and frame["true1 low"].tolist() == [5, 6, 5, 6]
    np.testing.assert_allclose(frame["interval high"], VALUES + 2e-40 * np.arange(2, 6))


@pytest.mark.parametrize("bins", BINS)
def test_csv_keeps_every_digit_and_holds_no_formula(tmp_path, bins):
    io.to_csv(result(bins), tmp_path / "out.csv")
    np.testing.assert_equal(io.read_vector(tmp_path / "out.csv:value"), VALUES)
    rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert not any(cell.startswith("=") for row in rows for cell in row)


@pytest.mark.parametrize("bins", BINS)
def test_histograms_and_root_files(tmp_path, bins):
    result(bins).to_root(tmp_path / "out.root")
    with uproot.open(tmp_path / "out.root") as file:
        for histogram in (file["values"], result(bins).to_hist()):
            np.testing.assert_equal(histogram.values().ravel(), VALUES)
            np.testing.assert_allclose(histogram.variances().ravel(), np.diag(COVARIANCE))
        np.testing.assert_equal(file["covariance"].values(), COVARIANCE)
        np.testing.assert_equal(file["smearing"].values(), result().smearing)
        if bins == "plane":
            assert file["values"].axes[1].edges().tolist() == [5, 6, 9]


def submission(folder, name):
    validator = FullSubmissionValidator()
    assert validator.validate(directory=str(folder)), validator.get_messages()
    return yaml.safe_load((folder / f"{name}.yaml").read_text())


@pytest.mark.parametrize("bins", BINS)
def test_hepdata_is_valid_and_its_errors_add_up_to_the_interval(tmp_path, bins, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result(bins).to_hepdata("record", comment='A "quoted": text\n\U0001d707', keywords={"observables": ["N"]})
    assert [path.name for path in tmp_path.iterdir()] == ["record"]
    first = submission(tmp_path / "record", "spectrum")["dependent_variables"][0]["values"][0]
    assert first["value"] == 4e-39 and [error["label"] for error in first["errors"]] == ["counts", "ice"]
    ends = [[error["asymerror"][side] for side in ("minus", "plus")] for error in first["errors"]]
    np.testing.assert_allclose(ends, np.outer([0.6, 0.8], [-2e-40, 4e-40]))
    smearing = submission(tmp_path / "record", "smearing")["dependent_variables"][0]["values"]
    assert [cell["value"] for cell in smearing] == result().smearing.ravel().tolist()


def test_hepdata_leaves_an_unmeasured_bin_blank(tmp_path):
    result(covariance=np.diag([1e-80, np.inf, 1e-80, 1e-80])).to_hepdata(tmp_path, matrices=False)
    assert submission(tmp_path, "spectrum")["dependent_variables"][0]["values"][1] == {"value": "-"}


def test_a_failed_fit_or_a_batch_does_not_leave_unnoticed():
    with pytest.warns(ju.UnfoldingWarning, match="did not converge"):
        result(converged=False).to_pandas()
    with pytest.raises(ju.InputError, match="many results"):
        ju.Estimate(np.ones((3, 4)), np.ones((3, 4, 4)), Numbered(4), "given").to_hist()


EDGES = ju.Grid([0, 1, 2, 3, 4, 5, np.inf], labels=["pT"], units=["GeV"])
SOURCES = [
    ju.Systematic.rate("lumi/2018; A", 0.03),
    *(ju.Systematic.from_slopes(f"jet {k}", 0.02 * np.cos(k * np.arange(12)), group="jets") for k in (1, 2)),
    *(ju.Systematic.from_slopes(f"small {k}", 0.002 * np.sin(k * np.arange(12))) for k in range(1, 25)),
]


@pytest.fixture(scope="module")
def measurements():
    response = ju.Response(MATRIX, EDGES)
    fit = ju.fit(ju.Model(response, ju.Tikhonov(2e4), systematics=SOURCES), COUNTS)
    sparse = ju.Response(np.diag([1.0, 1, 0.5, 0, 1, 0.5]), EDGES)
    return {
        "regularised": fit,
        "normalised density": fit.density().normalise(),
        "merged": fit.rebin([0, 2, 4, np.inf]),
        "empty and unmeasured bins": ju.iterative_bayes(sparse, [1900, 1000, 240, 0, 130, 0]),
        "no smearing": ju.Estimate(fit.values, fit.covariance, EDGES, "given"),
    }


def outsiders_chi2(theory, own, values, covariance, offset, poisson, smearing=None):
    """As the text in the files describes it."""
    smearing = np.eye(len(values)) if smearing is None else smearing
    total = covariance + np.diag(poisson * theory) + smearing @ own @ smearing.T
    used = np.isfinite(np.diag(total)) & (np.diag(total) > 0)
    errors = np.sqrt(np.diag(total)[used])
    strengths, directions = np.linalg.eigh(total[np.ix_(used, used)] / np.outer(errors, errors))
    kept = strengths > 1e-9 * strengths.max()
    pulls = (values - smearing @ theory - offset)[used] / errors @ directions[:, kept]
    return pulls**2 @ (1 / strengths[kept]), kept.sum()


def columns(table):
    def numbers(variable):
        return np.array([np.nan if cell["value"] == "-" else cell["value"] for cell in variable["values"]])

    return {variable["header"]["name"]: numbers(variable) for variable in table["dependent_variables"]}


@pytest.mark.parametrize(
    "case", ["regularised", "normalised density", "merged", "empty and unmeasured bins", "no smearing"]
)
def test_the_files_alone_give_the_chi2_of_compare(measurements, case, tmp_path):
    result = measurements[case]
    size = len(result.values)
    theory = TRUTH.reshape(size, -1).sum(axis=1)
    own = np.diag(0.1 * theory)
    if case == "normalised density":
        theory = np.append(TRUTH[:-1] / TRUTH[:-1].sum(), 0)
        own = 0 * own
    comparison = result.compare(theory, own)
    wanted = pytest.approx((comparison.chi2, comparison.ndof), rel=1e-6)

    result.to_hepdata(tmp_path, name="N")
    found = columns(submission(tmp_path, "spectrum"))
    for path in [*tmp_path.glob("comparison*.yaml"), *tmp_path.glob("smearing.yaml")]:
        found |= columns(yaml.safe_load(path.read_text()))
    covariance = found["comparison covariance"].reshape(size, size)
    smearing = found["smearing"].reshape(size, size) if "smearing" in found else None
    assert outsiders_chi2(theory, own, found["N"], covariance, found["offset"], found["poisson"], smearing) == wanted

    result.to_root(tmp_path / "out.root")
    with uproot.open(tmp_path / "out.root") as file:
        names = ["values", "comparison_covariance", "smearing_offset", "poisson", "smearing"]
        assert outsiders_chi2(theory, own, *(file[name].values() for name in names if name in file)) == wanted


def test_shifts_are_signed_and_the_groups_add_up(measurements, tmp_path):
    fit = measurements["regularised"]
    fit.to_hepdata(tmp_path)
    shifts = columns(submission(tmp_path, "shifts"))
    fit.to_root(tmp_path / "out.root")
    np.testing.assert_equal(shifts, fit.shifts)
    first = yaml.safe_load((tmp_path / "spectrum.yaml").read_text())["dependent_variables"][0]["values"][0]
    errors = {error["label"]: error["symerror"] for error in first["errors"]}
    assert errors["lumi/2018; A"] == pytest.approx(shifts["lumi/2018; A"][0], rel=1e-3) and errors["lumi/2018; A"] < 0
    tables = [yaml.safe_load(path.read_text()) for path in sorted(tmp_path.glob("covariance_part_*.yaml"))]
    groups = [table["dependent_variables"][0]["qualifiers"][0]["value"] for table in tables]
    assert groups == ["statistical", "regularisation", "jets", "ungrouped nuisances"]
    np.testing.assert_allclose(sum(sum(columns(table).values()) for table in tables), fit.covariance.ravel())
    with uproot.open(tmp_path / "out.root") as file:
        np.testing.assert_equal({each.title: each.values() for each in file["shifts"].values()}, fit.shifts)
        np.testing.assert_equal(file["covariances/jets"].values(), fit.breakdown("group")["jets"])


def test_an_open_bin_is_exported_with_its_events_and_its_density(measurements, tmp_path):
    fit = measurements["regularised"]
    last = fit.to_pandas().iloc[-1]
    assert (last["pT high (GeV)"], last["value"]) == (np.inf, fit.values[-1])
    last = fit.density().to_pandas().iloc[-1]
    assert last["value"] == fit.density().values[-1] > 0 and last["density"] in str(fit.density())
    fit.to_root(tmp_path / "out.root")
    with uproot.open(tmp_path / "out.root") as file:
        assert file["values"].axis().edges()[-1] == 6 and file["edges/high0"].values()[-1] == np.inf
    table = submission(fit.density().to_hepdata(tmp_path / "record", matrices=False), "spectrum")
    assert table["independent_variables"][0]["header"] == {"name": "pT", "units": "GeV"}
    assert table["independent_variables"][0]["values"][-1] == {"low": 5, "high": np.inf}
    assert table["dependent_variables"][0]["values"][-1]["value"] == last["value"]


def test_slices_with_several_open_bins(tmp_path):
    slices = ju.Slices([0, 1, 2], [[0, 10, np.inf], [0, 20, np.inf]], labels=["y", "pT"])
    estimate = ju.Estimate(VALUES, COVARIANCE, slices, "given")
    assert estimate.to_pandas()["pT low"].tolist() == [0, 10, 0, 20]
    estimate.to_hepdata(tmp_path)
    assert submission(tmp_path, "spectrum")["independent_variables"][1]["values"][-1] == {"value": "[20.0, inf)"}
    estimate.to_root(tmp_path / "out.root")
    with uproot.open(tmp_path / "out.root") as file:
        np.testing.assert_equal(file["slices/1"].to_numpy(), (VALUES[2:], [0, 20, 40]))


def test_a_limit_and_the_assumption_are_in_every_export(measurements, tmp_path):
    bayes = measurements["empty and unmeasured bins"]
    smooth = replace(bayes, labels=bayes.labels._replace(assume="smooth"))
    limits = [*[np.nan] * 5, -np.log(0.05) / 0.5]
    frame = smooth.to_pandas()
    np.testing.assert_allclose(frame["95% upper limit"], limits)
    assert frame["is limit"].tolist() == [False] * 5 + [True] and set(frame["assume"]) == {"smooth"}
    assert smooth.to_hist().metadata["assume"] == "smooth"
    smooth.to_root(tmp_path / "out.root")
    with uproot.open(tmp_path / "out.root") as file:
        np.testing.assert_allclose(file["upper_limit"].values(), np.nan_to_num(limits))
        assert "smooth" in file["values"].title and "smooth" in file["readme"]
    record = smooth.to_hepdata(tmp_path / "record", name="N")
    np.testing.assert_allclose(columns(submission(record, "spectrum"))["N, upper limit"], limits)
    _, *tables = yaml.safe_load_all((record / "submission.yaml").read_text())
    assert all('assume="smooth"' in table["description"] for table in tables)


def test_one_keyword_and_numpy_numbers_make_plain_yaml(tmp_path):
    keywords = {"observables": "SIG", "cmenergies": np.array([13000.0]), "phrases": (np.str_("Top"), "Jets")}
    qualifiers = {"SQRT(S)": (np.float32(13), "TeV"), "jets": np.int64(2)}
    result().to_hepdata(tmp_path, keywords=keywords, qualifiers=qualifiers)
    written = submission(tmp_path, "spectrum")["dependent_variables"][0]["qualifiers"]
    assert written == [{"name": "SQRT(S)", "value": 13, "units": "TeV"}, {"name": "jets", "value": 2}]
    table = list(yaml.safe_load_all((tmp_path / "submission.yaml").read_text()))[1]
    assert [keyword["values"] for keyword in table["keywords"]] == [["SIG"], [13000], ["Top", "Jets"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keywords": {"observable": "SIG"}}, "no keyword 'observable'"),
        ({"keywords": {"phrases": "x" * 129}}, "limit of 128"),
        ({"qualifiers": {"cut": [1, 2, 3]}}, "qualifier 'cut' must be a text or a number"),
        ({"location": "x" * 257}, "limit of 256"),
    ],
)
def test_what_hepdata_would_reject_is_refused(options, cause, tmp_path):
    with pytest.raises(ju.InputError, match=cause):
        result().to_hepdata(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_readers_pass_on_fakes_and_reco_weights(tmp_path):
    np.savez(tmp_path / "events.npz", true=[0.5, 0.5, 1.5], reco=[0.5, 1.5, 1.5], w=[2, 2, 1], v=[1, 2, 0.5])
    bins = {"true_bins": [0, 1, 2], "reco_bins": [0, 1, 2]}
    weighted = io.response_from_events(tmp_path / "events.npz", "true", "reco", weights="w", reco_weights="v", **bins)
    np.testing.assert_allclose(weighted.matrix, [[0.25, 0], [0.5, 0.5]])
    with uproot.recreate(tmp_path / "matrix.root") as file:
        file["m"] = np.array([[90.0, 30], [10, 70]]), np.arange(3.0), np.arange(3.0)
    response = io.read_response(tmp_path / "matrix.root", true_axis="y", measured=[150, 90])
    np.testing.assert_allclose(ju.Model(response).fold([100, 100]), [150, 90])
    with pytest.raises(ju.InputError, match="measured needs a histogram"):
        io.read_response(tmp_path / "matrix.root", true_axis="y", entries="units", measured=[150, 90])


def test_a_second_export_into_one_folder_loses_nothing(tmp_path):
    result().to_hepdata(tmp_path, comment="First.")
    first = {path: path.read_text() for path in tmp_path.iterdir() if path.stem != "submission"}
    for _ in range(2):
        result("plane").to_hepdata(tmp_path, comment="Second.", units="pb")
    assert first == {path: path.read_text() for path in first}
    head, *tables = yaml.safe_load_all((tmp_path / "submission.yaml").read_text())
    assert head == {"comment": "First.\nSecond."} and len(tables) == 2 * len(first)
    assert {"Spectrum", "Spectrum (2)"} < {table["name"] for table in tables}
    assert "table Spectrum (2)" in tables[len(first) + 1]["description"]
    for name, units in (("covariance", "(pb)^2"), ("covariance_part_1", "(pb)^2"), ("smearing", None)):
        assert submission(tmp_path, f"{name}-2")["dependent_variables"][0]["header"].get("units") == units


def test_a_density_with_an_open_bin_has_no_source_called_area(measurements, tmp_path):
    measurements["empty and unmeasured bins"].density().to_hepdata(tmp_path)
    assert not any("area" in path.read_text() for path in tmp_path.iterdir())


def test_labels_with_line_breaks_can_be_read_back(tmp_path):
    for bins in (ju.Grid([0, 1, 3, 7, 15], labels=["true\nenergy"]), Stacked({"p\r\nand n": 2, "d": 2})):
        ju.Estimate(VALUES, COVARIANCE, bins, "given").to_csv(tmp_path / "out.csv")
        np.testing.assert_equal(io.read_vector(tmp_path / "out.csv:value"), VALUES)


def test_a_grid_of_four_axes_goes_to_root_on_bin_numbers(tmp_path):
    ju.Estimate(VALUES, COVARIANCE, ju.Grid([0, 1, 2], [0, 1], [3, 4], [5, 6, 9]), "given").to_root(tmp_path / "4.root")
    with uproot.open(tmp_path / "4.root") as file:
        np.testing.assert_equal(file["values"].values(), VALUES)
        assert file["edges/high3"].values().tolist() == [6, 9, 6, 9]


def test_a_differential_flux_on_edges_without_a_unit_says_per_what():
    from astropy.units import m

    for flux in (result().flux(2 * m**2, 1, per_width=True), result().flux(2 * m**2, 1, per_width=False).density()):
        assert set(flux.to_pandas()["unit"]) == {"m-2 s-1 per unit of bin width"}


def observables():
    """Two of them, with a statistical error of 3% and a common one of 4% that lowers the values."""
    bins = Stacked(
        {
            "p/T": ju.Grid([0, 2, 6, np.inf], labels=["pT"], units=["GeV"]),
            "y": ju.Slices([0, 1, 3], [[0, 1, 2], [0, 4]], labels=["y", "phi"]),
        }
    )
    values = np.array([10.0, 20, 30, 15, 25, 20])
    sources = {"statistical": np.diag((0.03 * values) ** 2), '=lumi, "[a]"': 0.04**2 * np.outer(values, values)}
    record = Record(linearisation=Linearisation(sources))
    return ju.Estimate(values, sum(sources.values()), bins, "given", labels=Labels(unit="pb"), record=record)


def test_one_record_holds_each_observable_and_their_covariance(tmp_path):
    joined = observables()
    joined.density().to_hepdata(tmp_path / "joined")
    cross = submission(tmp_path / "joined", "covariance_of_p_t_and_y")
    wanted = joined.covariance[:3, 3:] / np.outer([2, 4, 4], [1, 1, 8])
    np.testing.assert_allclose(columns(cross)["covariance"], wanted.ravel())
    assert cross["dependent_variables"][0]["header"]["units"] == "(pb GeV-1) (pb per unit of bin width)"
    _, *tables = yaml.safe_load_all((tmp_path / "joined/submission.yaml").read_text())
    assert [table["name"] for table in tables[:3]] == ["Spectrum of p/T", "Spectrum of y", "Spectrum"]

    apart = {"a": joined.select("p/T").normalise(), "A": joined.select("y"), "other": result()}
    io.to_hepdata(apart, tmp_path / "apart", units={"other": "cm2"})
    fractions = (np.eye(3) - joined.values[:3, None] / 60) / 60
    cross = columns(submission(tmp_path / "apart", "covariance_of_a_and_a"))["covariance"]
    np.testing.assert_allclose(cross, (fractions @ joined.covariance[:3, 3:]).ravel(), atol=1e-15)
    assert len(list(tmp_path.glob("apart/spectrum*"))) == 3 and not list(tmp_path.glob("apart/*and_other*"))
    assert "units: cm2" in (tmp_path / "apart/spectrum_of_other.yaml").read_text()


def test_yoda_holds_densities_by_slice_with_their_errors(tmp_path):
    observables().to_yoda(tmp_path / "out.yoda.gz", "TEST_2027_I1")
    found = babyyoda.read_grogu(tmp_path / "out.yoda.gz")
    assert list(found) == [f"/REF/TEST_2027_I1/{name}" for name in ("d01-x01-y01", "d02-x01-y01", "d02-x01-y02")]
    pt, _, last = found.values()
    assert (pt.xEdges(), pt.error_labels(), last.xEdges()) == ([0, 2, 6], ["statistical", "=lumi a"], [0, 4])
    np.testing.assert_allclose([pt.values(), pt.errors_dn(1)], np.outer([1, -0.04], [np.nan, 5, 5, 7.5]), rtol=1e-4)
    np.testing.assert_allclose(last.values(), [np.nan, 2.5, np.nan])
    with pytest.raises(ju.InputError, match="letters"):
        observables().to_yoda(tmp_path / "out.yoda", "two\nlines")


def test_the_error_table_is_in_percent(tmp_path):
    io.to_error_table(observables().density(), tmp_path / "errors.csv")
    head, *rows = csv.reader((tmp_path / "errors.csv").read_text().splitlines())
    assert head[1] == "p/T [0, 2)" and [row[0][:3] for row in rows] == ["sta", "'=l", "tot"]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float).T, [[3, 4, 5]] * 6)


def test_joined_results_keep_the_covariance_of_their_shared_nuisance(tmp_path):
    a, b = (ju.Estimate(np.ones(2), np.eye(2), Numbered(2), "given").with_source("lumi", [k, 2 * k]) for k in (1, 3))
    joined = ju.join({"a": a, "b": b})
    joined.to_hepdata(tmp_path / "whole")
    io.to_hepdata({"a": joined.select("a").scale(2), "b": joined.select("b")}, tmp_path / "dict", joint=joined)
    for folder, factor in (("whole", 3), ("dict", 6)):
        cross = columns(submission(tmp_path / folder, "covariance_of_a_and_b"))["covariance"]
        np.testing.assert_allclose(cross, factor * np.array([1, 2, 2, 4]))
