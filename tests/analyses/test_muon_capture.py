"""Gaponenko's toy study (arXiv:1906.07918), with a reconstructed efficiency and binning."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxunfold as ju

REFERENCE = json.loads((Path(__file__).parents[2] / "benchmarks/data/muon_capture.json").read_text())
ALPHAS = 10 ** (6 - np.arange(71) / 10)


def model_of(capture, form):
    shaped = ju.ShapedSplines(capture.shape, capture.initial, capture.breaks)
    return ju.Model(capture.response, ju.MaxEnt(1), ju.Splines(capture.breaks) if form == "plain" else shaped)


@pytest.mark.filterwarnings("ignore:poor goodness of fit")
@pytest.mark.parametrize("form", ["plain", "improved"])
def test_stored_fits(form):
    model = model_of(ju.datasets.muon_capture(), form)
    for stored in REFERENCE[form]["fits"]:
        fit = ju.fit(model.with_regularizer(alpha=np.array(stored["alpha"])), REFERENCE["counts"])
        assert fit.objective == pytest.approx(stored["F_shifted"], abs=1e-6)
        np.testing.assert_allclose(fit.curve(REFERENCE["p"])[0], stored["spectrum"], rtol=1e-5)
    if form == "improved":
        np.testing.assert_allclose(fit.shape_params, stored["theta"][:2], rtol=1e-5)
        assert fit.shape_is_degenerate


def test_the_corner_of_the_stored_toy():
    scan = ju.scan(model_of(ju.datasets.muon_capture(), "improved"), REFERENCE["toy_seed_0"]["counts"], alpha=ALPHAS)
    assert scan.best("l_curve").model.regularizer.alpha == pytest.approx(33.8, rel=0.01)


@pytest.mark.filterwarnings("ignore:the L-curve has no corner", "ignore:poor goodness of fit")
def test_the_l_curve_never_chooses_a_fit_that_is_all_but_unregularised():
    capture = ju.datasets.muon_capture()
    model = model_of(capture, "improved")
    for counts in np.random.default_rng(0).poisson(capture.expected, (30, len(capture.expected))):
        scan = ju.scan(model, counts, alpha=ALPHAS)
        assert scan.best("l_curve").deviance - scan.deviance[-1] > 0.005


def best_spectra(capture, form, toys):
    counts = np.random.default_rng(1).poisson(capture.expected, (toys, len(capture.expected)))
    scans = ju.scan_each(model_of(capture, form), counts, alpha=ALPHAS)
    assert scans.converged.all() and scans.values.min() >= 0
    return scans.values[np.arange(toys), scans.criterion().argmin(axis=1)]


@pytest.mark.parametrize("width", [1, 5, 10])
def test_the_default_criterion_holds_the_tail_at_any_reco_binning(width):
    capture = ju.datasets.muon_capture(width)
    spectra = best_spectra(capture, "improved", 500)
    assert (np.diff(spectra[:, 130:]) < 0).all()
    assert np.median(spectra[:, 149:151].sum(axis=1)) / capture.truth[149:151].sum() == pytest.approx(1, abs=0.15)


def test_plain_splines_spike_at_the_end():
    capture = ju.datasets.muon_capture(10)
    spectra = best_spectra(capture, "plain", 200)
    assert np.median(spectra[:, 149]) > 3 * capture.truth[149]
    assert np.mean(spectra[:, 149] > spectra[:, 148]) > 0.5


def test_a_plain_spline_that_touches_zero_stays_positive_between_the_cells():
    capture = ju.datasets.muon_capture()
    fit = ju.fit(model_of(capture, "plain"), np.where(np.arange(250) < 140, capture.counts, 0))
    density = fit.curve(np.linspace(80, 230, 30_001))[0]
    assert fit.converged and 0 <= density.min() < 5e-3 and np.isfinite(fit.errors).all()
