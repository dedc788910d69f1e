import jax
import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import COUNTS, MATRIX, TRUTH, slope, smearing

BACKGROUND = np.linspace(60, 5, 12)
WIDER = smearing(sigma=0.55)
MEANS = MATRIX @ TRUTH + BACKGROUND
SYSTEMATICS = [
    ju.Systematic.from_responses("resolution", WIDER),
    ju.Systematic.rate("luminosity", 0.05, ju.Uniform(-1, 1)),
    ju.Systematic.background("background rate", 0.3),
]


def bayes(matrix, counts, background=BACKGROUND, systematics=()):
    return ju.iterative_bayes(ju.Response(matrix, simulated=TRUTH), counts, 4, background, systematics=systematics)


def wiener(matrix, counts, background=BACKGROUND, systematics=()):
    return ju.wiener_svd(ju.Response(matrix), counts, MEANS, TRUTH, 0, background, systematics)


@pytest.mark.parametrize(("method", "tolerance"), [(bayes, 1e-6), (wiener, 0.05)])
def test_shifts_are_those_of_unfolding_again(method, tolerance):
    """A varied response also changes the filter, and so its bias."""
    result = method(MATRIX, MEANS, systematics=SYSTEMATICS)
    shifts = {
        "resolution": slope(lambda x: method(abs(MATRIX + x * (WIDER - MATRIX)), MEANS).values),
        "luminosity": slope(lambda x: method(MATRIX * (1 + 0.05 * x / 3**0.5), MEANS).values),
        "background rate": slope(lambda x: method(MATRIX, MEANS, BACKGROUND * (1 + 0.3 * x)).values),
    }
    plain = method(MATRIX, MEANS)
    for name, shift in shifts.items():
        assert np.allclose(result.shifts[name] / plain.errors, shift / plain.errors, atol=tolerance)
    rows = np.array(list(result.shifts.values()))
    assert np.allclose(result.values, plain.values) and np.allclose(result.covariance, plain.covariance + rows.T @ rows)
    assert np.allclose(list(result.constraints.values()), 1)


@pytest.mark.parametrize("method", [bayes, wiener])
def test_the_result_is_that_at_the_centres_of_the_priors(method):
    moved = [SYSTEMATICS[0], ju.Systematic.rate("luminosity", 0.05, ju.Uniform(1, 3)), SYSTEMATICS[2]]
    assert np.allclose(method(MATRIX, COUNTS, systematics=moved).values, method(1.1 * MATRIX, COUNTS).values)
    with pytest.raises(ju.InputError, match="needs a prior"):
        method(MATRIX, COUNTS, systematics=ju.Systematic.normalisation("free"))


def test_a_shift_that_a_systematic_allows_is_no_misfit():
    counts = 300 * WIDER @ TRUTH + BACKGROUND
    assert bayes(MATRIX, counts).p_value < 1e-6 and bayes(MATRIX, counts, systematics=SYSTEMATICS).p_value > 0.1


def test_noise_and_same_sign_shifts():
    noisy = ju.Response(0.8 * MATRIX, simulated=TRUTH, variance=1e-4 * MATRIX)
    result = wiener(MATRIX, MEANS, systematics=ju.Systematic.from_responses("efficiency", noisy, noisy))
    assert np.allclose(result.shifts["efficiency"], 0.25 * result.values, rtol=0.05)
    assert result.shift_noise["efficiency"].all()
    assert np.allclose(result.shift_noise["efficiency"] ** 2, np.diag(result.breakdown()["simulation"]))


def test_toys_with_drawn_nuisances_cover():
    options = {"using": ju.iterative_bayes, "background": BACKGROUND, "systematics": SYSTEMATICS}
    study = ju.toys(ju.Response(MATRIX, simulated=TRUTH), TRUTH, 1000, nuisances=True, **options)
    assert np.allclose(study.pull_width, 1, atol=0.08) and np.abs(study.pull_mean).max() < 0.15


def test_the_errors_have_derivatives_by_the_counts():
    def error(counts):
        return bayes(MATRIX, counts, systematics=SYSTEMATICS).errors[0]

    wanted = slope(lambda x: error(COUNTS * (1 + x)))
    assert np.isclose(jax.jit(lambda counts: jax.jvp(error, (counts,), (counts,))[1])(COUNTS), wanted)
