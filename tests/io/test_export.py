import csv

import numpy as np
import pytest
import uproot
import yaml
from hepdata_validator.full_submission_validator import FullSubmissionValidator

import jaxunfold as ju
from jaxunfold import io
from jaxunfold.detector.binning import Numbered, Stacked
from jaxunfold.results.record import Record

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


def test_hepdata_leaves_an_unmeasured_bin_blank_and_can_be_rewritten(tmp_path):
    result().to_hepdata(tmp_path)
    result(covariance=np.diag([1e-80, np.inf, 1e-80, 1e-80])).to_hepdata(tmp_path, matrices=False)
    assert submission(tmp_path, "spectrum")["dependent_variables"][0]["values"][1] == {"value": "-"}


def test_a_failed_fit_or_a_batch_does_not_leave_unnoticed():
    with pytest.warns(ju.UnfoldingWarning, match="did not converge"):
        result(converged=False).to_pandas()
    with pytest.raises(ju.InputError, match="many results"):
        ju.Estimate(np.ones((3, 4)), np.ones((3, 4, 4)), Numbered(4), "given").to_hist()
