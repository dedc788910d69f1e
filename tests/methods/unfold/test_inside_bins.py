import numpy as np
import pytest

import jaxunfold as ju
from benchmarks import scenarios, trials

EDGES, RECO_EDGES = np.linspace(0, 6, 7), np.linspace(-1, 7, 25)


def scenario(parts, events):
    return scenarios.build(
        lambda x: np.exp(-0.5 * x - 0.04 * x**2),
        lambda x: np.exp(-0.4 * x),
        scenarios.subdivide(EDGES, parts),
        RECO_EDGES,
        lambda x: 0.6,
        events,
        toys=40,
    )


def response_of(case):
    return ju.Response(case.matrix, case.true_edges, case.reco_edges, case.simulated)


def test_finer_bins_cover_at_ten_million_events():
    fine, truth = scenario(4, 1e7), scenario(1, 1e7).truth
    study = ju.toys(response_of(fine), fine.truth, 200, expected=fine.expected, levels=[0.95], bins=EDGES)
    np.testing.assert_allclose(study.truth, truth, rtol=1e-4)
    assert study.coverage.mean() > 0.62
    assert study.coverage_at(0.95).min() > 0.85
    assert (study.errors < 0.02 * truth).all(axis=1).mean() > 0.95 and (study.errors < 0.05 * truth).all()
    assert np.median([ju.unfold(response_of(fine), toy, bins=EDGES).p_value for toy in fine.toys]) > 0.1


def test_every_kind_of_response_covers_for_another_slope():
    for trial in list(trials.other_slopes(0))[1::2]:
        study = ju.toys(trial.response, trial.truth, 200, expected=trial.expected, levels=[0.95])
        assert study.coverage.min() > 0.45 and study.coverage_at(0.95).min() > 0.85, trial.name


def test_bins_need_not_be_edges_of_the_response():
    edges = np.array([0.3, 1.1, 2.5, 4.75])
    case = scenario(1, 1e5)
    result = ju.unfold(response_of(case), case.expected, bins=edges)
    cumulative = np.append(0, scenario(20, 1e5).truth.cumsum())
    assert (abs(result.values - np.diff(cumulative[np.round(20 * edges).astype(int)])) < result.errors).all()


def test_bins_may_cover_part_of_the_range():
    case = scenario(4, 1e5)
    whole, part = (ju.unfold(response_of(case), case.toys[0], bins=edges) for edges in (EDGES, EDGES[1:4]))
    np.testing.assert_allclose(part.covariance, whole.covariance[1:3, 1:3], rtol=1e-6)
    np.testing.assert_array_equal(part.bins.edges, EDGES[1:4])
    assert part.compare(scenario(1, 1e5).truth[1:3]).p_value > 1e-3


@pytest.fixture(scope="module")
def events():
    random = np.random.default_rng(0)

    def draw(slope, count):
        true = -np.log1p(random.random(count) * np.expm1(-6 * slope)) / slope
        return true, random.normal(true, 0.6)

    return draw(0.2, 4_000_000), draw(0.7, 1_000_000)


def test_a_response_from_events_is_fitted_on_its_fine_bins(events):
    simulation, (true, reco) = events
    response = ju.Response.from_events(*simulation, EDGES, RECO_EDGES)
    truth, counts = np.histogram(true, EDGES)[0], response.count(reco)
    result = ju.unfold(response, counts)
    assert (abs(result.values - truth) < 3 * result.errors).all()
    assert result.model.response is response
    plain = np.linalg.lstsq(response.matrix / counts.counts[:, None] ** 0.5, counts.counts**0.5)[0]
    assert (abs(plain - truth) / result.errors).max() > 5


def test_an_alternative_response_carries_over_to_the_fine_bins(events):
    simulation, (_, reco) = events
    response = ju.Response.from_events(*simulation, EDGES, RECO_EDGES)
    lossy = ju.Systematic.from_responses("losses", 0.95 * response.matrix)
    result = ju.unfold(response, response.count(reco), systematics=lossy)
    # A matrix holds the simulated shape inside its bins, which is far from this truth's. So it takes 5% of the total,
    # but moves a little of that between neighbours.
    np.testing.assert_allclose(result.shifts["losses"].sum() / result.values.sum(), 0.05, rtol=0.01)
    np.testing.assert_allclose(np.diag(result.breakdown()["losses"]) ** 0.5 / result.values, 0.05, rtol=0.07)


OPEN_EDGES, OPEN_RECO = np.r_[0:6, np.inf], np.r_[np.linspace(-1, 8, 24), np.inf]


@pytest.mark.parametrize("sign", [1, -1], ids=["last", "first"])
def test_an_open_bin_may_have_a_harder_tail_than_the_simulation(sign):
    edges, reco = np.sort(sign * OPEN_EDGES), np.sort(sign * OPEN_RECO)
    random = np.random.default_rng(0)
    true = random.exponential(1.5, 2_000_000)
    response = ju.Response.from_events(sign * true, sign * random.normal(true, 0.5), edges, reco)
    x = np.arange(0.005, 60, 0.01)
    events = 2000 * np.exp(-np.minimum(x, 5) / 1.5 - np.maximum(x - 5, 0) / 3)
    counts, truth = trials.smeared(reco, sign * x, 0.5) @ events, np.histogram(sign * x, edges, weights=events)[0]
    for result in ju.unfold(response, counts), ju.fit(ju.Model(response), counts):
        np.testing.assert_allclose(result.values, truth, rtol=0.015)
        assert (result.errors < 0.05 * truth).all()
    matrix = ju.Response(response.matrix, edges, reco, response.simulated)
    assert (abs(np.linalg.lstsq(matrix.matrix, counts)[0] / truth - 1) > 0.1).any()
    result = ju.fit(ju.Model(matrix), counts)
    assert (abs(result.values - truth) < 2 * result.errors).all()


@pytest.mark.parametrize("kind", ["steep", "dead zone", "uneven"])
def test_a_matrix_alone_covers_at_a_hundred_million_events(kind):
    random = np.random.default_rng(0)
    for _ in range(10):
        edges = np.append(0, np.cumsum(np.exp(random.uniform(-1.2, 1, 6) * (kind == "uneven"))))
        edges *= 6 / edges[-1]
        steps = scenarios.subdivide(edges, 100)
        x = (steps[1:] + steps[:-1]) / 2
        alive = (abs(x - random.uniform(1, 5)) > 0.25) | (kind != "dead zone")
        kernel = trials.smeared(RECO_EDGES, x, random.uniform(0.2, 0.6)) * 0.8 * alive
        slope = 3 if kind == "steep" else random.uniform(0.2, 0.9)
        events = np.exp(-slope * x + 0.1 * np.sin(x + random.uniform(0, 6))) * np.diff(steps)
        events *= 1e8 / events.sum()
        response = ju.Response(kernel.reshape(-1, 6, 100).mean(axis=2), edges, RECO_EDGES)
        result = ju.unfold(response, random.poisson(kernel @ events))
        assert (abs(result.values - events.reshape(6, 100).sum(axis=1)) < 4 * result.errors).all()
