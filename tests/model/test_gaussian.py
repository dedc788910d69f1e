"""Covariances with multiplicative errors: Peelle's puzzle."""

import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import COUNTS, MATRIX, TRUTH

STRENGTHS = np.geomspace(1e-5, 10, 4)


def assert_total_is_kept(result, counts, covariance):
    error = np.sqrt(covariance.sum())
    assert abs(result.values.sum() - counts.sum()) < 0.4 * error
    assert np.sqrt(result.covariance.sum()) == pytest.approx(error, rel=0.1)


def smoothed(counts, covariance, strength):
    regularizer = ju.Tikhonov(strength * counts.mean() ** 2)
    model = ju.Model(ju.Response(np.eye(len(counts))), regularizer, likelihood=ju.Gaussian(covariance))
    return ju.fit(model, counts)


def test_two_measurements_with_a_common_error_average_to_between_them():
    """D'Agostini's example, in which plain least squares gives 7.87."""
    counts = np.array([8.0, 8.5])
    covariance = np.diag((0.02 * counts) ** 2) + 0.01 * np.outer(counts, counts)
    fit = ju.fit(ju.Model(ju.Response.with_units(np.ones((2, 1))), likelihood=ju.Gaussian(covariance)), counts)
    assert fit.values[0] == pytest.approx(np.average(counts, weights=counts**-2), abs=0.01)
    assert fit.errors[0] == pytest.approx(np.hypot(0.1 * fit.values[0], 0.117), rel=1e-3)


@pytest.mark.filterwarnings("ignore:poor goodness of fit")
@pytest.mark.parametrize("scale", [0.02, 1, 1000])
def test_a_normalisation_error_lowers_no_total_under_any_penalty(scale):
    counts = scale * TRUTH
    covariance = np.diag(counts) + 0.04 * np.outer(counts, counts)
    for strength in STRENGTHS:
        assert_total_is_kept(smoothed(counts, covariance, strength), counts, covariance)


def test_unfold_gives_back_what_a_perfect_detector_measured():
    covariance = np.diag(TRUTH) + 0.04 * np.outer(TRUTH, TRUTH)
    result = ju.unfold(ju.Response(np.eye(6), np.arange(7)), TRUTH, likelihood=ju.Gaussian(covariance))
    np.testing.assert_allclose(result.values, TRUTH, rtol=0.01)
    np.testing.assert_allclose(result.covariance, covariance, rtol=0.02)


def test_correlated_neighbours_give_plain_least_squares():
    covariance = np.sqrt(np.outer(COUNTS, COUNTS)) * 0.5 ** abs(np.subtract.outer(*[np.arange(12)] * 2))
    fit = ju.fit(ju.Model(ju.Response(MATRIX), likelihood=ju.Gaussian(covariance)), COUNTS)
    weighted = np.linalg.solve(covariance, MATRIX)
    np.testing.assert_allclose(fit.values, np.linalg.solve(weighted.T @ MATRIX, weighted.T @ COUNTS), rtol=1e-9)


@pytest.mark.filterwarnings("ignore:poor goodness of fit")
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("microboone_numu_cc_inclusive", ("xsec_data", "covariance_matrix")),
        ("CCNp_data_MC_cov_dataRelease", ("DataXsec_thetamup", "CovarianceMatrix_thetamup")),
    ],
)
def test_microboone_s_totals_are_kept(public_data, file, names):
    counts = ju.io.read_vector(f"{public_data}/microboone/{file}.root:{names[0]}")
    covariance = ju.io.read_matrix(f"{public_data}/microboone/{file}.root:{names[1]}")
    for strength in STRENGTHS[1:]:
        assert_total_is_kept(smoothed(counts, covariance, strength), counts, covariance)
    response = ju.Response(np.eye(len(counts)), np.arange(len(counts) + 1))
    assert_total_is_kept(ju.unfold(response, counts, likelihood=ju.Gaussian(covariance)), counts, covariance)
