"""One counting experiment with every kind of source, whose answers can be worked out by hand, through each method."""

import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold import Systematic

RESPONSE = ju.Response.join_datasets({"signal": ju.Response(np.eye(2)), "control": ju.Response(np.zeros((1, 2)))})
TRUTH = np.array([10_000.0, 5_000])
TOP = np.array([1000.0, 2000])
FAKES = np.array([500.0, 200])
PARTS = {
    "background": {
        "top": {"signal": TOP, "control": [4000]},
        "fakes": {"signal": ju.Counts(FAKES, 4 * FAKES)},
    },
    "systematics": [
        Systematic.normalisation("top", of="top", group="backgrounds"),
        Systematic.background("fakes", 0.2, of="fakes", group="backgrounds"),
        Systematic.from_responses("scale", {"signal": np.diag([1.02, 0.99])}, {"signal": np.diag([0.98, 1.01])}),
        Systematic.from_backgrounds("scale", {"fakes": {"signal": FAKES + 50}}),
        Systematic.rate("luminosity", 0.03, profiled=False),
    ],
}
MODEL = ju.Model(RESPONSE, **PARTS)
SIGNAL = TRUTH + 1.5 * TOP + FAKES
COUNTS = {"signal": SIGNAL, "control": [6000]}
TOP_ERROR = np.sqrt(6000) / 4000
SHIFTS = {
    "top": -TOP_ERROR * TOP,
    "fakes": -0.2 * FAKES,
    "scale": -np.array([0.02, -0.01]) * TRUTH - 50,
    "luminosity": -0.03 * TRUTH,
}
COVARIANCE = np.diag(SIGNAL + 4 * FAKES) + sum(np.outer(shift, shift) for shift in SHIFTS.values())
METHODS = {"fit": lambda counts: ju.fit(MODEL, counts), "unfold": lambda counts: ju.unfold(RESPONSE, counts, **PARTS)}


@pytest.mark.parametrize("method", METHODS)
def test_each_source_has_its_signed_shift_and_its_group(method):
    result = METHODS[method](COUNTS)
    np.testing.assert_allclose(result.values, TRUTH, rtol=1e-4)
    np.testing.assert_allclose(result.covariance, COVARIANCE, rtol=5e-3)
    assert (result.nuisances["top"], result.nuisance_errors["top"]) == pytest.approx((1.5, TOP_ERROR), rel=1e-3)
    for name, shift in SHIFTS.items():
        np.testing.assert_allclose(result.shifts[name], shift, atol=1.0)
    groups = result.breakdown(by="group")
    together = sum(np.outer(SHIFTS[name], SHIFTS[name]) for name in ("top", "fakes"))
    np.testing.assert_allclose(groups["backgrounds"], together, rtol=0.02)
    np.testing.assert_allclose(np.diag(groups["simulation"]), 4 * FAKES, rtol=0.02)
    np.testing.assert_allclose(sum(groups.values()), result.covariance)
    assert list(result.impacts(0)) == ["luminosity", "scale", "fakes", "top"]


@pytest.mark.parametrize("method", METHODS)
def test_the_luminosity_cancels_in_a_ratio_and_a_theory_brings_its_covariance(method):
    result = METHODS[method](COUNTS)
    ratio = result.transform(lambda values: values[1] / values[0])
    slope = np.array([-TRUTH[1], TRUTH[0]]) / TRUTH[0] ** 2
    assert ratio.errors[0] == pytest.approx(np.sqrt(slope @ COVARIANCE @ slope), rel=5e-3)
    assert abs(ratio.shifts["luminosity"][0]) < 1e-4
    own = 0.01 * np.outer(TRUTH, TRUTH)
    residual = np.array([500, -400])
    chi2 = residual @ np.linalg.solve(COVARIANCE + own, residual)
    assert result.compare(TRUTH + residual, own).chi2 == pytest.approx(chi2, rel=0.01)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("control", [0, 80, 4e7])
def test_a_control_region_fixes_a_normalisation_of_any_size(method, control):
    factor = control / 4000
    result = METHODS[method]({"signal": TRUTH + factor * TOP + FAKES, "control": [control]})
    assert result.nuisances["top"] == pytest.approx(factor, rel=1e-6, abs=1e-6)
    assert result.nuisance_errors["top"] == pytest.approx(
        np.sqrt(max(control, 1)) / 4000, rel=0.01 if control > 100 else 0.3
    )
    assert (abs(result.values - TRUTH) < 0.05 * result.errors).all()


def test_unfold_measures_no_rate_however_many_events_there_are():
    result = METHODS["unfold"]({"signal": 1e9 * TRUTH, "control": [6000]})
    assert result.constraints["scale"] == pytest.approx(1, abs=0.03)


def test_a_scan_ends_at_the_same_fit():
    weak = ju.scan(ju.Model(RESPONSE, ju.Tikhonov(1, order=1), **PARTS), COUNTS, tau=[1e3, 1e14])
    np.testing.assert_allclose(weak.values[1], TRUTH, rtol=1e-4)
    np.testing.assert_allclose(weak.errors[1], np.sqrt(np.diag(COVARIANCE)), rtol=5e-3)


def test_the_posterior_has_the_same_sources():
    posterior = ju.sample(MODEL, COUNTS, progress=False)
    np.testing.assert_allclose(posterior.covariance, COVARIANCE, rtol=0.12)
    for name, shift in SHIFTS.items():
        np.testing.assert_allclose(posterior.shifts[name], shift, atol=25)


def test_toys_with_the_nuisances_drawn_from_their_priors_cover():
    study = ju.toys(RESPONSE, TRUTH, 1000, nuisances=True, simulation=True, levels=[0.95], **PARTS)
    np.testing.assert_allclose(study.coverage, 0.68, atol=0.04)
    np.testing.assert_allclose(study.coverage_at(0.95), 0.95, atol=0.02)


def test_variations_of_the_same_sign_give_an_error_and_a_source_that_is_not_profiled_is_not_constrained():
    matrix = np.array([[0.5], [0.5]])
    systematics = [
        Systematic.from_responses("model", 0.8 * matrix, 0.8 * matrix),
        Systematic.from_slopes("tilt", [0.1, -0.05], profiled=False),
    ]
    fit = ju.fit(ju.Model(ju.Response(matrix), systematics=systematics), [55_000, 47_500])
    assert fit.values[0] == pytest.approx(102_500)
    assert fit.shifts["model"][0] == pytest.approx(0.25 * 102_500, rel=1e-3)
    assert fit.shifts["tilt"][0] == pytest.approx(-0.025 * 102_500, rel=1e-3)
    assert (fit.pulls["tilt"], fit.constraints["tilt"]) == (0, 1)
