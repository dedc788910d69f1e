from types import SimpleNamespace

import hist
import numpy as np
import pytest
import uproot

import jaxunfold as ju
from jaxunfold.detector.measured import as_measured

TRUE_EDGES, RECO_EDGES = [0, 1, 3, 7], [0, 2, 3, 5, 6]
_random = np.random.default_rng(0)
TRUE = _random.uniform(-1, 8, 2000)
RECO, WEIGHTS = TRUE + _random.normal(size=2000), _random.uniform(0.5, 2, 2000)


def filled(storage="Weight", **options):
    axes = (
        hist.axis.Variable(TRUE_EDGES, name="truth", **options),
        hist.axis.Variable(RECO_EDGES, name="reco"),
    )
    return hist.Hist(*axes, storage=getattr(hist.storage, storage)()).fill(TRUE, RECO, weight=WEIGHTS)


def test_histograms_give_the_response_of_their_events(tmp_path):
    with uproot.recreate(tmp_path / "file.root") as file:
        file["migrations"] = filled()
    with uproot.open(tmp_path / "file.root") as file:
        from_root = file["migrations"]
    events = ju.Response.from_events(TRUE, RECO, TRUE_EDGES, RECO_EDGES, WEIGHTS)
    for histogram, axis in [(filled(), "truth"), (filled().project(1, 0), 1), (from_root, "x")]:
        response = ju.Response.from_histogram(histogram, true_axis=axis)
        for field in ("matrix", "variance", "simulated", "generated_variance"):
            np.testing.assert_allclose(getattr(response, field), getattr(events, field))
        np.testing.assert_allclose(response.outside.columns, events.outside.columns)
        np.testing.assert_allclose(response.reco_bins.edges, RECO_EDGES)
    assert ju.Response.from_histogram(filled(underflow=False), 0).outside.names == ("overflow",)


def test_several_true_axes():
    axes = [hist.axis.Regular(n, 0, 6) for n in (3, 4, 2)]
    histogram = hist.Hist(*axes).fill(TRUE, RECO, 4 * WEIGHTS)
    response = ju.Response.from_histogram(histogram, true_axis=(0, 2))
    events = ju.Response.from_events((TRUE, 4 * WEIGHTS), RECO, [axes[0].edges, axes[2].edges], axes[1].edges)
    np.testing.assert_allclose(response.matrix, events.matrix)
    np.testing.assert_allclose(response.outside.columns, events.outside.columns)


def test_generated_as_a_histogram_or_an_array():
    generated = 2 * filled().project("truth")
    for given in (generated, generated.values()):
        response = ju.Response.from_histogram(filled(), 0, given)
        np.testing.assert_allclose(response.matrix, ju.Response.from_histogram(filled(), 0).matrix / 2)


@pytest.mark.parametrize("axis", [None, 2, "energy", (0, 1), (0, 0)])
def test_the_true_axis_is_never_guessed(axis):
    with pytest.raises(ju.InputError, match="true_axis"):
        ju.Response.from_histogram(filled(), axis)


def test_a_histogram_is_no_matrix():
    with pytest.raises(ju.InputError, match="from_histogram"):
        ju.Response(filled())


def test_missing_variances_are_said():
    with pytest.warns(ju.UnfoldingWarning, match="no variances"):
        assert ju.Response.from_histogram(filled("Double"), 0).variance is None
    with pytest.warns(ju.UnfoldingWarning, match="no variances"):
        as_measured("counts", filled("Double").project("reco"), ju.Grid(RECO_EDGES))
    with pytest.warns(ju.UnfoldingWarning, match="no variances"):
        assert ju.Response.from_migrations([[1.5]], [3]).variance is None


def test_counts_from_a_histogram():
    grid = ju.Grid(RECO_EDGES)
    measured, counts = as_measured("counts", filled().project("reco"), grid), grid.count(RECO, WEIGHTS)
    np.testing.assert_allclose([measured.counts, measured.variance], [counts, counts.variance])
    assert measured.left_out == pytest.approx(counts.left_out)
    assert as_measured("counts", hist.Hist(hist.axis.Variable(RECO_EDGES)).fill(RECO), grid).variance is None
    with pytest.raises(ju.InputError, match="other bin edges"):
        as_measured("counts", hist.Hist(hist.axis.Regular(4, 0, 6)), grid)


def test_a_matrix_of_event_counts():
    response = ju.Response.from_migrations([[90, 30], [10, 70]], [100, 200])
    np.testing.assert_allclose(response.matrix, [[0.9, 0.15], [0.1, 0.35]])
    np.testing.assert_allclose(response.variance, response.matrix / [100, 200])
    np.testing.assert_allclose(ju.Response.from_migrations([[90, 0], [10, 0]]).efficiency, [1, 0])


def test_the_measured_spectrum_beyond_the_matrix_is_fakes():
    true = np.where(np.arange(2000) % 4 == 0, np.nan, TRUE)
    real = np.isfinite(true)
    migrations = filled().reset().fill(true[real], RECO[real], weight=WEIGHTS[real])
    response = ju.Response.from_histogram(migrations, "truth", measured=filled().project("reco"))
    events = ju.Response.from_events(true, RECO, TRUE_EDGES, RECO_EDGES, WEIGHTS)
    for field in ("columns", "anchors", "variance", "uncertainty"):
        np.testing.assert_allclose(getattr(response.outside, field), getattr(events.outside, field))
    assert "fakes" not in ju.Response.from_histogram(filled(), 0, measured=filled().project("reco")).outside.names
    with pytest.raises(ju.InputError, match="measured must hold at least"):
        ju.Response.from_histogram(filled(), 0, measured=migrations.project("reco"))


def test_histograms_fill_open_bins_and_slices():
    for bins, histogram, events in [
        (ju.Grid([*RECO_EDGES, np.inf]), filled().project("reco"), RECO),
        (ju.Slices([0, 1, 7], [[0, 3, 6], [-np.inf, 2, 5]]), filled(), (TRUE, RECO)),
    ]:
        measured, counts = as_measured("counts", histogram, bins), bins.count(events, WEIGHTS)
        np.testing.assert_allclose([measured.counts, measured.variance], [counts, counts.variance])
        assert measured.left_out == pytest.approx(counts.left_out)


class PyRoot:
    """The interface of a TH1 or TH2 in ROOT 6.38, around a `hist.Hist`. Its cells count along x first."""

    def __init__(self, histogram):
        self.axes = histogram.axes
        self.values = lambda: histogram.values()
        self.cells = histogram.values(flow=True).ravel("F")
        is_weighted = histogram.storage_type is hist.storage.Weight
        self.squares = histogram.variances(flow=True).ravel("F") if is_weighted else []
        self.GetNcells = self.cells.__len__
        self.GetBinContent = self.cells.__getitem__
        self.GetSumw2N = self.squares.__len__
        self.GetSumw2 = lambda: SimpleNamespace(At=self.squares.__getitem__)

    def variances(self):
        raise ValueError("cannot reshape, as ROOT says of a weighted TH2")


@pytest.mark.parametrize("weighted", [False, True])
def test_pyroot_histograms_keep_their_flow_bins_and_weights(weighted):
    histogram = filled() if weighted else hist.Hist(*filled().axes).fill(TRUE, RECO)
    response = ju.Response.from_histogram(PyRoot(histogram), true_axis="x")
    events = ju.Response.from_events(TRUE, RECO, TRUE_EDGES, RECO_EDGES, WEIGHTS if weighted else None)
    np.testing.assert_allclose(response.matrix, events.matrix)
    np.testing.assert_allclose(response.variance, events.variance)
    counts = as_measured("counts", PyRoot(histogram.project(1)), response.reco_bins)
    wanted = events.count(RECO, WEIGHTS if weighted else None)
    np.testing.assert_allclose(counts.variances(), wanted.variances())
    assert counts.left_out == pytest.approx(wanted.left_out)
    np.testing.assert_allclose(ju.Counts(PyRoot(histogram)).variances(), histogram.variances())
