import numpy as np
import pytest
import scipy.linalg

import jaxunfold as ju

RNG = np.random.default_rng(0)
MATRIX = np.exp(-((np.linspace(0, 5, 9)[:, None] - np.arange(6)) ** 2) / 2) / 5
SIGNAL = 400 * np.exp(-np.arange(6) / 2)
COVARIANCE = np.diag(MATRIX @ SIGNAL) + 0.01 * np.outer(MATRIX @ SIGNAL, MATRIX @ SIGNAL)
RESPONSE = ju.Response(MATRIX, simulated=SIGNAL)
COUNTS = RNG.multivariate_normal(MATRIX @ SIGNAL, COVARIANCE)
CURVATURE = np.diag(1e-6 - np.array([1, 2, 2, 2, 2, 1])) + np.eye(6, k=1) + np.eye(6, k=-1)


@pytest.mark.parametrize(("order", "c"), [(0, np.eye(6)), (1, np.eye(6, k=1) - np.eye(6)), (2, CURVATURE)])
def test_it_is_a_filtered_least_squares_solution(order, c):
    information = MATRIX.T @ np.linalg.solve(COVARIANCE, MATRIX)
    # The modes are those of the generalised eigenproblem, in which the filter is diagonal.
    modes = scipy.linalg.eigh(c.T @ c, information)[1]
    significance = np.linalg.solve(modes, SIGNAL) ** 2
    smearing = modes * (significance / (significance + 1)) @ np.linalg.inv(modes)
    plain = np.linalg.solve(information, MATRIX.T @ np.linalg.solve(COVARIANCE, COUNTS))
    result = ju.wiener_svd(RESPONSE, COUNTS, COVARIANCE, order=order)
    np.testing.assert_allclose(result.smearing, smearing, atol=1e-6)
    np.testing.assert_allclose(result.values, smearing @ plain, rtol=1e-5)
    np.testing.assert_allclose(result.covariance, smearing @ np.linalg.solve(information, smearing.T), atol=1e-2)
    np.testing.assert_allclose(ju.wiener_svd(RESPONSE, COUNTS, COVARIANCE, order=c).values, result.values)


def test_a_diagonal_response_gets_the_scalar_wiener_filter():
    result = ju.wiener_svd(ju.Response(np.diag([0.5, 1])), [9, -1], [4, 9], [4, 3], 0, background=[1, 1])
    np.testing.assert_allclose(result.values, [0.5 * 8 / 0.5, 0.5 * -2])


def test_chi2_through_the_smearing_matrix_is_calibrated():
    truth = SIGNAL * [1, 1, 1.5, 1, 0.5, 1]
    toys = np.random.default_rng(1).multivariate_normal(MATRIX @ truth, COVARIANCE, 300)
    comparisons = [ju.wiener_svd(RESPONSE, toy, COVARIANCE).compare(truth) for toy in toys]
    assert np.mean([each.chi2 / each.ndof for each in comparisons]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"order": 3}, "order must"),
        ({"order": np.ones((6, 6))}, "singular"),
        ({"covariance": np.eye(4)}, "4 rows"),
        ({"covariance": np.triu(COVARIANCE)}, "not symmetric"),
        ({"response": ju.Response(MATRIX)}, "pass signal"),
    ],
)
def test_bad_input_is_refused_by_name(options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.wiener_svd(**{"response": RESPONSE, "counts": COUNTS, "covariance": COVARIANCE} | options)
