import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import BASE, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX)


@pytest.mark.filterwarnings("ignore:poor goodness of fit")
def test_subtracted_counts_give_an_unbiased_total_and_cover():
    truth, background = np.full(6, 40.0), 100.0
    mean = MATRIX @ truth + background
    toys = [ju.Counts(on) - background for on in np.random.default_rng(0).poisson(mean, (200, 12))]
    toys = [toy for toy in toys if toy.min() < 0]
    # The best estimate knows the variances. Against it, the toys' scatter cancels.
    covariance = np.linalg.inv(MATRIX.T / mean @ MATRIX)
    best = np.array(toys) / mean @ MATRIX @ covariance
    results = [ju.unfold(RESPONSE, toy) for toy in toys]
    assert len(toys) > 100 and all(result.converged for result in results)
    # Weights from each bin's own variance would lose 0.16 of the error.
    assert (
        abs(np.mean([result.values.sum() for result in results]) - best.sum(axis=1).mean())
        < 0.1 * covariance.sum() ** 0.5
    )
    low, high = np.transpose([result.interval(0.95) for result in results], (1, 0, 2))
    assert np.mean((low <= truth) & (truth <= high)) > 0.93


def test_a_fit_is_that_of_least_squares_and_strict_bounds_hold_it():
    counts = ju.Counts(np.append((MATRIX @ TRUTH)[:-1], -3), np.full(12, 400))
    wanted = np.linalg.lstsq(MATRIX, counts.counts)[0]
    errors = 20 * np.linalg.inv(MATRIX.T @ MATRIX).diagonal() ** 0.5
    fit = ju.fit(ju.Model(RESPONSE), counts)
    np.testing.assert_allclose((fit.values - wanted) / errors, 0, atol=0.01)
    np.testing.assert_allclose(fit.errors, errors, rtol=0.01)
    low, high = ju.unfold(RESPONSE, counts, assume="nothing").interval()
    assert ((low < wanted) & (wanted < high)).all()


def test_iterative_bayes_keeps_a_negative_bin_and_its_error():
    result = ju.iterative_bayes(ju.Response(0.5 * np.eye(2)), ju.Counts([260, -4], [400, 100]))
    np.testing.assert_allclose([result.values, result.errors], [[520, -8], [40, 20]])


def test_negative_counts_need_their_variances_and_no_off_region():
    response = ju.Response(BASE)
    for counts in ([5, -1], ju.Counts([5, -1])):
        with pytest.raises(ju.InputError, match="counts must be zero or more"):
            ju.unfold(response, counts)
    with pytest.raises(ju.InputError, match="beside an OffRegion"):
        ju.unfold(response, ju.Counts([5, -1], [9, 3]), ju.OffRegion([1, 1], 1))
