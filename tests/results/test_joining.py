import numpy as np
import pytest
from scipy.linalg import block_diag

import jaxunfold as ju
from jaxunfold.results import stack
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX, EDGES)
ZIGZAG = 0.03 * (-1) ** np.arange(12)
SYSTEMATICS = [ju.Systematic.rate("luminosity", 0.05), ju.Systematic.rate("zigzag", ZIGZAG + 0.02)]
LATER = np.random.default_rng(4).poisson(3 * MATRIX @ TRUTH).astype(float)


@pytest.fixture(scope="module")
def years():
    first, second = (ju.unfold(RESPONSE, counts, systematics=SYSTEMATICS) for counts in (COUNTS, LATER))
    return {"2017": first, "2018": second.scale(1 / 3, "events")}


def least_eigenvalue(covariance):
    errors = np.sqrt(np.diag(covariance))
    return np.linalg.eigvalsh(covariance / np.outer(errors, errors))[0]


def test_fits_share_what_the_centres_of_their_priors_do_to_them():
    def fitted(counts, centres=(0.0, 0.0)):
        rates = zip(("luminosity", "zigzag"), (0.05, ZIGZAG + 0.02), centres, strict=True)
        systematics = [ju.Systematic.rate(name, size, ju.Normal(centre)) for name, size, centre in rates]
        return ju.fit(ju.Model(RESPONSE, systematics=systematics), counts)

    counts = MATRIX @ TRUTH, 3 * MATRIX @ TRUTH
    first, second = map(fitted, counts)
    assert 0.3 < second.constraints["zigzag"] < first.constraints["zigzag"] < 0.7
    a, b = (
        np.array([fitted(n, 0.01 * z).values - fitted(n, -0.01 * z).values for z in np.eye(2)]) / 0.02 for n in counts
    )
    joined = ju.join({"a": first, "b": second})
    assert np.allclose(joined.covariance[:6, 6:], a.T @ b, rtol=1e-3)
    assert joined.constraints["zigzag"] == second.constraints["zigzag"]


def test_each_part_is_kept(years, tmp_path):
    joined = ju.join(years)
    joined.save(tmp_path / "joined.npz")
    for result in (joined, ju.load(tmp_path / "joined.npz"), joined.scale(1.0)):
        for name, span in result.bins.slices.items():
            part = years[name]
            assert np.allclose(result.covariance[span, span], part.covariance)
            assert np.allclose(np.array(result.interval(0.95))[:, span], part.interval(0.95))
            assert np.allclose(result.significance[span], part.significance)
            assert np.allclose(result.select(name).errors, part.errors)
        assert np.allclose(result.smearing, block_diag(*(part.smearing for part in years.values())))
        assert np.allclose(sum(result.breakdown().values()), result.covariance)
        assert list(result.shifts) == list(result.shift_noise) == ["luminosity", "zigzag"]
        assert min(map(least_eigenvalue, (result.covariance, result.comparison_covariance()))) > 0
        assert result.compare(np.tile(TRUTH, 2)).p_value > 0.01
        assert "2018 [" in str(result) and result.assume == "resolved" and result.converged


def test_a_ratio_loses_the_luminosity_but_not_the_bias_and_a_sum_keeps_both(years):
    joined = ju.join(years)
    a, b = (np.diag(part.linearisation.sources["regularisation"]) ** 0.5 for part in years.values())
    ratio = joined.transform(lambda values: values[6:] / values[:6])
    assert np.abs(ratio.shifts["luminosity"]).max() < 0.003
    relative = np.hypot(a / joined.values[:6], b / joined.values[6:])
    assert (np.diag(ratio.linearisation.sources["regularisation"]) ** 0.5 > 0.999 * ratio.values * relative).all()
    total = joined.transform(lambda values: values[6:] + values[:6])
    assert np.allclose(np.diag(total.linearisation.sources["regularisation"]) ** 0.5, a + b, rtol=0.05)
    for result in (ratio, total, ratio.scale(2.0)):
        assert np.allclose(sum(result.breakdown().values()), result.covariance)


def test_joining_in_steps_and_across_methods(years):
    bayes = ju.iterative_bayes(RESPONSE, COUNTS).rebin(EDGES[::2])
    plain = ju.Estimate(np.ones(2), np.diag([1.0, np.inf]), None, "given")
    at_once = ju.join(years | {"bayes": bayes, "plain": plain})
    in_steps = ju.join({"years": ju.join(years), "bayes": bayes, "plain": plain})
    assert np.allclose(at_once.covariance, in_steps.covariance)
    assert not at_once.covariance[:12, 12:].any() and np.isinf(at_once.errors[-1])
    assert at_once.compare(np.concatenate([TRUTH, TRUTH, bayes.values, [1, 1]])).ndof == 16
    assert np.allclose(ju.join({"years": ju.join(years)}).density().values, at_once.values[:12])
    failed = ju.Estimate(np.ones(2), np.eye(2), None, "given", record=plain.record._replace(converged=False))
    assert not ju.join({"bayes": bayes, "failed": failed}).converged


def test_results_of_the_same_events_take_their_cross_covariance():
    part = ju.iterative_bayes(RESPONSE, COUNTS)
    twice = stack({"a": part, "b": part}, {"statistical": np.tile(part.covariance, (2, 2))})
    assert np.allclose(twice.covariance, np.tile(part.covariance, (2, 2)))
    assert twice.compare(np.tile(TRUTH, 2)).ndof == part.compare(TRUTH).ndof


def test_the_combination_is_that_of_least_squares():
    random = np.random.default_rng(0)
    roots = random.normal(size=(3, 4, 4))
    covariances = roots @ roots.mT
    values = random.normal(size=(3, 4))
    covariances[2, 0], covariances[2, :, 0] = 0, 0
    covariances[2, 0, 0] = 1e14
    precisions = np.linalg.inv(covariances)
    covariances[2, 0, 0] = np.inf
    mean = ju.join({k: ju.Estimate(values[k], covariances[k], None, "given") for k in range(3)}).combine()
    assert np.allclose(mean.covariance, np.linalg.inv(precisions.sum(axis=0)))
    assert np.allclose(mean.values, mean.covariance @ np.einsum("kij,kj->i", precisions, values))


def test_what_cannot_be_joined_or_combined_is_refused(years):
    first = years["2017"]
    for results, words in (
        ([first], "a dict"),
        ({"a": first.values}, "single result"),
        ({"a": first, "b": first.density()}, "bin widths"),
    ):
        with pytest.raises(ju.InputError, match=words):
            ju.join(results)
    for other in (first.rebin(EDGES[::2]), first.normalise()):
        with pytest.raises(ju.InputError, match="equal bins, of one quantity"):
            ju.join({"a": first, "b": other}).combine()


def test_one_simulation_for_both_years_is_not_averaged_away():
    def year(simulated):
        return ju.iterative_bayes(ju.Response(MATRIX, simulated=simulated, variance=MATRIX / 1000), COUNTS)

    first = year(TRUTH)
    same, other = (ju.join({"a": first, "b": year(each)}) for each in (2 * TRUTH, TRUTH + 1))
    assert np.allclose(same.covariance[:6, 6:], first.breakdown()["simulation"]) and not other.covariance[:6, 6:].any()
