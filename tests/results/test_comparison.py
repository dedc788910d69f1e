import numpy as np
import pytest

import jaxunfold as ju


def test_chi2_through_the_smearing_of_a_nonlinear_fit_is_calibrated(stored):
    data = stored("sparse")
    response, truth = ju.Response(data["response"], simulated=data["simulated"]), 3000 * data["truth"]
    truth = truth * (1 + 0.05 * np.sin(np.arange(15)))
    model = ju.Model(response, ju.LogTikhonov(1e-4, 1.0))
    toys = np.random.default_rng(0).poisson(response.matrix @ truth, (100, response.shape[0]))
    fits = [ju.fit(model, toy) for toy in toys]

    def reduced(operation, theory, **options):
        comparisons = [operation(fit).compare(theory, **options) for fit in fits]
        return np.mean([each.chi2 / each.ndof for each in comparisons])

    assert reduced(lambda fit: fit, truth) == pytest.approx(1, abs=0.12)
    assert reduced(lambda fit: fit.scale(40), 40 * truth) == pytest.approx(reduced(lambda fit: fit, truth))
    assert reduced(lambda fit: fit.normalise(), truth) == pytest.approx(1, abs=0.12)
    assert reduced(lambda fit: fit, 1.01 * truth) > 5


def test_a_merged_result_keeps_a_calibrated_smearing(stored):
    data = stored("prompt")
    response, edges = (
        ju.Response(data["response"], data["true_edges"], simulated=data["truth"]),
        data["true_edges"],
    )
    toys = np.random.default_rng(0).poisson(response.matrix @ data["truth"], (300, response.shape[0]))
    merged = [ju.iterative_bayes(response, toy).rebin(edges[3:13:3]) for toy in toys]
    truth = data["truth"][3:12].reshape(3, 3).sum(axis=1)
    assert np.mean([each.compare(truth).chi2 for each in merged]) == pytest.approx(3, abs=0.4)


def test_an_empty_bin_still_tests_the_theory():
    result = ju.iterative_bayes(ju.Response(np.eye(2) / 2), [50, 0])
    assert result.compare([100, 0]).chi2 == pytest.approx(0)
    assert result.compare([100, 200]).chi2 == pytest.approx(100, rel=0.02)
