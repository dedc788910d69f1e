import numpy as np
import pytest
from scipy import optimize, stats

from jaxunfold.methods.unfold.mixture import Mixture


def cdf(mixture, f, bin_):
    modes, widths, powers = (x[:, bin_] for x in (np.exp(mixture.log_modes), mixture.widths, mixture.powers))
    return mixture.weights @ stats.norm.cdf(((f / modes) ** powers - 1) / powers / widths)


@pytest.mark.parametrize("seed", range(8))
def test_quantiles_invert_the_distribution(seed):
    random, shape = np.random.default_rng(seed), (12, 6)
    scale = 10 ** random.uniform(-4, 0.5, 6)
    mixture = Mixture(
        random.dirichlet(np.full(12, 0.3)),
        random.normal(0, 30, 6) + scale * random.normal(0, 3, shape),
        scale * random.lognormal(0, 1, shape),
        random.uniform(0.001, 1, shape) ** 2,
    )
    chances = (1e-6, 0.025, 0.5, 0.84, 1 - 1e-6)
    for chance, ends in zip(chances, mixture.quantiles(*chances), strict=True):
        for bin_, end in enumerate(ends):
            if end == 0:
                assert cdf(mixture, np.exp(mixture.log_modes[:, bin_].min() - 40), bin_) >= chance
            else:
                assert abs(cdf(mixture, end, bin_) - chance) < 2e-4 * min(chance, 1 - chance)


def test_a_power_of_one_is_a_normal_distribution_cut_at_zero():
    mixture = Mixture(np.ones(1), np.log([[10.0, 10.0]]), np.array([[0.1, 2.0]]), np.ones((1, 2)))
    ends = mixture.quantiles(*stats.norm.cdf([-1, 1]))
    np.testing.assert_allclose(ends, [[9, 0], [11, 30]], rtol=1e-6)


def test_a_power_of_a_third_follows_the_poisson_likelihood():
    mixture = Mixture(np.ones(1), np.log([[4.0]]), np.array([[0.5]]), np.array([[1 / 3]]))
    exact = [optimize.brentq(lambda f: f - 4 - 4 * np.log(f / 4) - 0.5, *side) for side in ((1, 4), (4, 9))]
    np.testing.assert_allclose(mixture.quantiles(*stats.norm.cdf([-1, 1]))[:, 0], exact, rtol=0.005)
