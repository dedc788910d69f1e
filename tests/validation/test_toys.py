import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold.validation import toys as module
from jaxunfold.validation.draws import PseudoData

MATRIX, TRUTH = np.array([[0.7, 0.2], [0.1, 0.6]]), np.array([2000.0, 4000])
RESPONSE = ju.Response(MATRIX)
MODEL, INVERSE = ju.Model(RESPONSE), np.linalg.inv(MATRIX)


def invert(counts):
    return INVERSE @ counts, INVERSE * counts @ INVERSE.T


def test_an_unbiased_fit_covers_as_it_says():
    study = ju.toys(MODEL, TRUTH, 4000, levels=[0.95])
    errors = np.sqrt(np.diag(invert(MATRIX @ TRUTH)[1]))
    np.testing.assert_allclose([study.coverage, study.coverage_at(0.95)], [[0.683] * 2, [0.95] * 2], atol=0.025)
    np.testing.assert_allclose([study.pull_mean, study.bias / errors, study.pull_width - 1], 0, atol=0.05)
    # For a normal estimate the score is 4 phi(1) / (1 - 0.6827) standard deviations.
    np.testing.assert_allclose([study.spread, study.score / 3.050], [errors] * 2, rtol=0.05)
    assert study.pulls.shape == (4000, 2) and study.failures == 0 and "none failed" in str(study)
    with pytest.raises(ju.InputError, match=r"levels=\[0.9\]"):
        study.coverage_at(0.9)


def test_every_kind_of_method_sees_the_same_toys(monkeypatch):
    fitted = ju.toys(MODEL, TRUTH, 50, seed=3)
    monkeypatch.setattr(module, "_BATCH_NUMBERS", 700)
    for study in (
        ju.toys(invert, TRUTH, 50, seed=3, expected=MATRIX @ TRUTH),
        ju.toys(RESPONSE, TRUTH, 50, seed=3, using=ju.iterative_bayes, iterations=100),
        ju.toys(RESPONSE, TRUTH, 50, seed=3, using=lambda response, counts: invert(counts)),
    ):
        np.testing.assert_allclose([study.values, study.errors], [fitted.values, fitted.errors], rtol=1e-4)


def test_counts_keep_the_poisson_variance_at_a_large_mean():
    study = ju.toys(ju.Response(np.eye(2)), [1e8, 1e8], 20_000, using=ju.iterative_bayes)
    np.testing.assert_allclose(study.spread**2, 1e8, rtol=0.03)


def test_failures_are_counted_and_reported():
    def fragile(counts):
        if counts[0] % 4 == 0:
            raise np.linalg.LinAlgError
        return invert(counts if counts[0] % 4 > 1 else counts * np.nan)

    with pytest.warns(ju.UnfoldingWarning, match="of 200 toys failed"):
        study = ju.toys(fragile, TRUTH, 200, expected=MATRIX @ TRUTH)
    assert 70 < study.failures < 130 and f"{study.failures} FAILED" in str(study)
    assert np.isfinite([study.bias, study.coverage]).all() and np.isnan(study.pulls[~study.converged]).all()


def test_nuisances_are_drawn_from_their_priors():
    model = ju.Model(RESPONSE, systematics=[ju.Systematic.rate("rate", 0.1)])
    drawn, fixed = (ju.toys(model, TRUTH, 1000, nuisances=each) for each in (True, False))
    np.testing.assert_allclose(drawn.coverage, 0.683, atol=0.05)
    assert (fixed.coverage > 0.95).all()


def test_off_counts_are_drawn_anew():
    background = ju.OffRegion([3000, 5000], 2.0)
    variance = MATRIX @ TRUTH + (2 + 4) * background.counts
    for study in (
        ju.toys(ju.Model(RESPONSE, background=background), TRUTH, 1000),
        ju.toys(RESPONSE, TRUTH, 1000, using=ju.iterative_bayes, iterations=500, background=background),
    ):
        np.testing.assert_allclose(study.spread, np.sqrt(np.diag(invert(variance)[1])), rtol=0.07)
        np.testing.assert_allclose(study.coverage, 0.683, atol=0.05)


def test_gaussian_toys_follow_the_covariance():
    covariance = np.array([[400.0, -300], [-300, 900]])
    counts, _ = PseudoData(ju.Model(RESPONSE, likelihood=ju.Gaussian(covariance)), TRUTH, TRUTH, 0, False, False).draw(
        20_000
    )
    np.testing.assert_allclose(np.cov(counts.T), covariance, rtol=0.05)


@pytest.mark.parametrize("subset", [False, True])
def test_a_fluctuating_simulation_adds_its_covariance(subset):
    response = ju.Response(MATRIX, variance=MATRIX / 400, generated_variance=[1 / 400] * 2 if subset else None)
    counts, _ = PseudoData(ju.Model(response), TRUTH, MATRIX @ TRUTH, 0, False, True).draw(40_000)
    simulation = np.diag(MATRIX @ TRUTH**2) - subset * MATRIX * TRUTH**2 @ MATRIX.T
    np.testing.assert_allclose(np.cov(counts.T), np.diag(MATRIX @ TRUTH) + simulation / 400, rtol=0.04, atol=300)


def test_the_strength_is_chosen_in_each_toy(stored):
    data, taus = stored("sparse"), np.geomspace(2e-3, 5e-2, 9)
    model = ju.Model(ju.Response(data["response"]), ju.LogTikhonov(1.0, 1.0))
    study = ju.toys(model, data["truth"], 20, expected=data["expected"], grid={"tau": taus})
    counts, _ = PseudoData(model, data["truth"], data["expected"], 0, False, False).draw(20)
    scores = ju.scan_each(model, counts, tau=taus).criterion()
    np.testing.assert_array_equal(study.strengths["tau"], taus[scores.argmin(axis=1)])
    assert len(set(study.strengths["tau"])) > 1 and "chosen tau" in str(study)


def test_a_response_means_unfold(stored):
    data = stored("sparse")
    response = ju.Response(data["response"], data["true_edges"], simulated=data["simulated"])
    study = ju.toys(response, data["truth"], 8, expected=data["expected"])
    counts, _ = PseudoData(None, data["truth"], data["expected"], 0, False, False).draw(8)
    assert study.method == "unfold" and study.failures == 0
    np.testing.assert_allclose(study.values, [ju.unfold(response, toy).values for toy in counts], rtol=1e-6)


def test_a_bin_that_the_simulation_left_empty_is_flagged():
    response = ju.Response(np.pad(MATRIX, ((0, 0), (0, 1))), simulated=[1, 1, 0])
    for method in (response, ju.Model(response), ju.Model(response, ju.LogTikhonov(1, 1))):
        study = ju.toys(method, [*TRUTH, 50], 16)
        assert study.measured.tolist() == [True, True, False] and not study.failures and "unmeasured" in str(study)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 0}, "n must be"),
        ({"n": 10**10}, "past the limit"),
        ({"truth": [1, 2, 3]}, "truth must"),
        ({"expected": [-1, 1]}, "expected counts"),
        ({"nuisances": True}, "needs a model with systematics"),
        ({"simulation": True}, "needs a response with a variance"),
        ({"criterion": "l_curve"}, "needs a Model and a grid"),
        ({"background": [1, 1]}, "cannot take background"),
        ({"method": invert}, "pass the expected counts"),
        ({"method": MATRIX}, "method must be"),
        ({"method": np.sqrt, "expected": TRUTH}, "must return"),
    ],
)
def test_bad_input_is_refused_by_name(options, cause):
    with pytest.raises(ju.InputError, match=cause):
        ju.toys(**{"method": MODEL, "truth": TRUTH} | options)
