"""Each source of the one record, against its closed form."""

import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH

VARIANCES = MATRIX @ TRUTH + 1
RESPONSE = ju.Response(
    MATRIX, EDGES, simulated=TRUTH, variance=(0.02 * MATRIX) ** 2, generated_variance=np.full(6, 1e-4)
)
SYSTEMATICS = [
    ju.Systematic.rate("tilt", np.linspace(-0.1, 0.1, 12)),
    ju.Systematic.rate("held", 0.03, prior=ju.Uniform(-1, 1), profiled=False),
    ju.Systematic.from_responses("both ways", 0.95 * MATRIX, 0.97 * MATRIX),
]
MODEL = ju.Model(RESPONSE, ju.LogTikhonov(1e-3, 1.0), systematics=SYSTEMATICS)


def test_a_linear_fit_has_the_textbook_scatter_and_bias():
    model = ju.Model(ju.Response(MATRIX), ju.Tikhonov(1e6, order=1), likelihood=ju.Gaussian(VARIANCES))
    record = ju.fit(model, COUNTS).linearisation
    differences = np.diff(np.eye(6), axis=0)
    penalty = differences.T @ differences / 1e6
    inverse = np.linalg.inv(MATRIX.T / VARIANCES @ MATRIX + penalty)
    gain = inverse @ MATRIX.T / VARIANCES
    np.testing.assert_allclose(record.gain, gain, atol=1e-10)
    np.testing.assert_allclose(record.sources["statistical"], gain * VARIANCES @ gain.T, atol=1e-8)
    np.testing.assert_allclose(record.sources["regularisation"], inverse @ penalty @ inverse, atol=1e-8)


def test_the_statistical_source_of_unfold_is_the_scatter_under_its_prior():
    result = ju.unfold(ju.Response(MATRIX, EDGES, simulated=TRUTH), 30 * COUNTS)
    toys = ju.fit_each(result.model, np.random.default_rng(0).poisson(result.expected, (4000, 12)))
    np.testing.assert_allclose(np.diag(result.linearisation.sources["statistical"]), toys.values.var(axis=0), rtol=0.08)


@pytest.mark.parametrize(
    "method",
    [
        lambda: ju.unfold(RESPONSE, COUNTS, systematics=SYSTEMATICS),
        lambda: ju.fit(MODEL, COUNTS),
        lambda: ju.fit(MODEL, COUNTS, covariance="propagated"),
        lambda: ju.iterative_bayes(RESPONSE, COUNTS),
        lambda: ju.wiener_svd(RESPONSE, COUNTS, VARIANCES),
    ],
    ids=["unfold", "fit", "propagated", "bayes", "wiener"],
)
def test_the_sources_are_variances_that_add_up_through_any_operation(method):
    result = method()
    for each in (result, result.rebin(EDGES[::2]).density().normalise()):
        parts = each.breakdown()
        np.testing.assert_allclose(sum(parts.values()), each.covariance, atol=1e-9 * each.covariance.max())
        assert all(np.diag(part).min() >= -1e-9 * each.covariance.max() for part in parts.values())
    np.testing.assert_allclose(result.scale(3.0).linearisation.gain, 3 * result.linearisation.gain)


def test_the_breakdown_has_the_regularisation_apart():
    parts = ju.unfold(RESPONSE, COUNTS).breakdown()
    assert next(iter(parts)) == "statistical" and np.diag(parts["regularisation"]).min() > 0


@pytest.mark.parametrize(
    "method",
    [
        lambda given: ju.unfold(RESPONSE, COUNTS, likelihood=ju.Gaussian(given)),
        lambda given: ju.fit(ju.Model(ju.Response(MATRIX), likelihood=ju.Gaussian(given)), COUNTS),
        lambda given: ju.wiener_svd(RESPONSE, COUNTS, given),
    ],
    ids=["unfold", "fit", "wiener"],
)
def test_a_covariance_matrix_of_the_counts_is_a_source_of_its_own(method):
    given = 0.2 ** abs(np.subtract.outer(range(12), range(12))) * np.sqrt(np.outer(VARIANCES, VARIANCES))
    result = method(given)
    parts, gain = result.breakdown(), result.linearisation.gain
    np.testing.assert_allclose(parts["input covariance"], gain @ given @ gain.T, atol=1e-6 * result.covariance.max())
    np.testing.assert_allclose(sum(parts.values()), result.covariance, atol=1e-9 * result.covariance.max())
    assert not parts["statistical"].any()


def test_a_posterior_has_the_sources_of_its_mode():
    model = ju.Model(ju.Response(MATRIX), ju.Tikhonov(1e6, order=1), likelihood=ju.Gaussian(VARIANCES))
    posterior = ju.sample(model, COUNTS)
    parts = posterior.breakdown()
    np.testing.assert_allclose(sum(parts.values()), posterior.covariance, atol=1e-9 * posterior.covariance.max())
    for name, part in posterior.mode.breakdown().items():
        np.testing.assert_allclose(np.diag(parts[name]), np.diag(part), rtol=0.25)
