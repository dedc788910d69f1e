"""`prior_counts`, and the resolution that a result states."""

import numpy as np
import pytest

import jaxunfold as ju
from benchmarks import features, trials

CASES = {case.resolution: case for case in features.cases(31) if case.kind == "smooth"}
CASE = CASES[0.8]
RESPONSE = trials.of_case(CASE).response
BACKGROUND = np.full(36, 300.0)
EXPECTED = CASE.expected + BACKGROUND
PLAIN = {"background": BACKGROUND}
FINITE = ju.Response(CASE.matrix, CASE.fine_edges, CASE.reco_edges, CASE.simulated, variance=(0.05 * CASE.matrix) ** 2)
ZIGZAG = ju.Systematic.rate("zigzag", 0.05 * (-1) ** np.arange(36))
RICH = {"background": ju.OffRegion(3 * BACKGROUND, 1 / 3), "systematics": ZIGZAG}


@pytest.mark.parametrize(("response", "options"), [(RESPONSE, PLAIN), (FINITE, RICH)], ids=["plain", "rich"])
def test_the_values_are_linear_in_the_counts(response, options, tmp_path):
    def unfolded(counts):
        return ju.unfold(response, counts, bins=CASE.edges, prior_counts=EXPECTED, **options)

    first, second = np.random.default_rng(0).poisson([EXPECTED, 0.8 * BACKGROUND])
    with pytest.warns(ju.UnfoldingWarning, match="goodness"):
        unfolded(first * (1 + np.arange(36) % 3))
    results = [unfolded(counts) for counts in (first, second, 0.3 * first + 0.7 * second)]
    mixed = 0.3 * results[0].values + 0.7 * results[1].values
    np.testing.assert_allclose(results[2].values, mixed, atol=1e-6 * results[2].errors.min())
    np.testing.assert_allclose(results[1].smearing, results[0].smearing, atol=1e-9)
    assert results[1].values.min() < 0 and results[1].is_limit.all()

    results[0].save(tmp_path / "fixed.npz")
    loaded = ju.load(tmp_path / "fixed.npz")
    np.testing.assert_allclose(ju.fit(loaded.model, first).values, results[0].values, rtol=1e-6)
    loaded.rebin(CASE.edges[::2]).to_csv(tmp_path / "fixed.csv")
    assert "prior_counts" in str(loaded) and "prior_counts" in (tmp_path / "fixed.csv").read_text()


def test_the_counts_still_measure_a_nuisance():
    counts = CASE.expected * (1 + 0.05 * (-1) ** np.arange(36)) + BACKGROUND
    result = ju.unfold(FINITE, counts, bins=CASE.edges, prior_counts=EXPECTED, **RICH)
    assert result.nuisances["zigzag"] == pytest.approx(1, abs=0.1) and result.p_value > 0.5


def test_on_its_own_counts_it_is_the_default():
    counts = np.random.default_rng(1).poisson(EXPECTED)
    free, fixed = (ju.unfold(RESPONSE, counts, BACKGROUND, bins=CASE.edges, prior_counts=n) for n in (None, counts))
    np.testing.assert_allclose([fixed.values, fixed.errors], [free.values, free.errors], rtol=1e-6)


def test_bad_prior_counts_are_refused():
    with pytest.raises(ju.InputError, match="prior_counts: "):
        ju.unfold(RESPONSE, EXPECTED, prior_counts=EXPECTED[1:])
    with pytest.raises(ju.InputError, match="no prior_counts"):
        ju.unfold(RESPONSE, EXPECTED, assume="nothing", prior_counts=EXPECTED)


@pytest.mark.parametrize("resolution", [0.4, 0.8, 1.5])
def test_the_result_states_the_resolution_in_its_bins(resolution):
    case = CASES[resolution]
    result = ju.unfold(trials.of_case(case).response, case.expected, bins=case.edges)
    # A reco bin is half a true one wide, and blurs too.
    assert result.labels.resolution == pytest.approx(np.hypot(resolution, 0.5 / 12**0.5), rel=0.05)
    assert f"resolution of {result.labels.resolution:.2g} bins" in str(result)
