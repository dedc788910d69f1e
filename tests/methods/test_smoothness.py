import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from jaxunfold.methods.unfold import smoothness
from jaxunfold.methods.unfold.prior_family import RECIPES, affordable


def stiffest_cost(edges, values):
    response = ju.Response(np.eye(len(values)), edges)
    prior = smoothness.member(smoothness.family(response, RECIPES[:1]).priors, 0, values.sum(), "")
    return float(prior.penalty(values))


@pytest.mark.parametrize(
    ("edges", "integral"),
    [
        (np.geomspace(1, 1e4, 13), lambda x: -(x**-1.7)),
        (np.linspace(0, 5, 11), lambda x: -np.exp(-x)),
        (np.array([0, 1, 2, 3, 5, 7, 10, 14, 20.0]), lambda x: -np.exp(-x / 8)),
        (np.array([-9, -4, -2, -1, 0, 1, 2, 4, 9.0]), lambda x: x),
    ],
)
def test_plain_spectra_cost_little_on_any_bins(edges, integral):
    values = np.diff(integral(edges))
    bumped = values * np.where(np.arange(len(values)) == 4, 1.3, 1.0)
    assert stiffest_cost(edges, values) < 0.01 * stiffest_cost(edges, bumped)


def test_penalty_and_normalisation_make_a_normal_density():
    random = np.random.default_rng(0)
    response = ju.Response(np.eye(8), np.arange(9.0), simulated=random.uniform(1, 9, 8))
    family = smoothness.family(response, RECIPES)
    for k in (7, 25, 47):
        prior = smoothness.member(family.priors, k, 50.0, "")
        normal = stats.multivariate_normal(prior.log_reference, np.linalg.inv(prior.precision))
        point = normal.rvs(random_state=random)
        ours = family.log_normalisations[k] - prior.penalty(np.exp(point)) - 4 * np.log(2 * np.pi)
        assert ours == pytest.approx(normal.logpdf(point), rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_priors_exist_for_any_edges_and_simulation(seed):
    random = np.random.default_rng(seed)
    size = random.integers(4, 25)
    edges = np.cumsum(random.lognormal(0, seed, size + 1)) - seed % 2 * 5
    simulated = random.lognormal(0, 3 * seed, size) * (random.random(size) > 0.2)
    family = smoothness.family(ju.Response(np.eye(size), edges, simulated=simulated), RECIPES)
    assert np.isfinite(family.priors.precision).all()
    np.testing.assert_allclose(np.exp(family.priors.log_reference).sum(axis=1), 1)


def test_large_problems_get_fewer_priors_in_whole_groups():
    counts = [len(affordable(*shape)) for shape in ((45, 15), (1000, 200), (4000, 2000))]
    assert counts == [112, 48, 8]
