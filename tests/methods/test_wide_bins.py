import numpy as np
import pytest
from jaxunfold.methods.unfold.wide_bins import Borders

import jaxunfold as ju
from benchmarks import coverage, scenarios
from jaxunfold.methods.unfold.unfold import unfold_each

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


def test_the_apparent_change_explains_the_counts():
    case = scenario(1, 1e6)
    change = Borders.of(response_of(case)).apparent_change(case.truth[None])[0]
    before, after = (case.matrix @ f - case.expected for f in (case.truth, case.truth * (1 + change)))
    assert np.sum(after**2 / case.expected) < 0.15 * np.sum(before**2 / case.expected)


def test_nothing_changes_without_migration():
    borders = Borders.of(ju.Response(np.eye(6), EDGES, simulated=np.ones(6)))
    assert not borders.apparent_change(np.arange(1.0, 7)[None]).any()


def test_finer_bins_cover_at_ten_million_events():
    fine, truth = scenario(4, 1e7), scenario(1, 1e7).truth
    results = unfold_each(response_of(fine), fine.toys, bins=EDGES)
    assert coverage.coverage(results.interval(), truth).mean() > 0.62
    assert coverage.coverage(results.interval(0.95), truth).min() > 0.85
    assert (results.errors < 0.02 * truth).all()
    assert np.median(results.p_value) > 0.1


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
    assert result.summary()["fitted on"] == "24 true bins"
    assert result.model.response is response
    plain = np.linalg.lstsq(response.matrix / counts.counts[:, None] ** 0.5, counts.counts**0.5)[0]
    assert (abs(plain - truth) / result.errors).max() > 5


def test_an_alternative_response_carries_over_to_the_fine_bins(events):
    simulation, (_, reco) = events
    response = ju.Response.from_events(*simulation, EDGES, RECO_EDGES)
    lossy = ju.Systematic.from_responses("losses", 0.95 * response.matrix)
    result = ju.unfold(response, response.count(reco), systematics=lossy)
    np.testing.assert_allclose(np.diag(result.breakdown()["losses"]) ** 0.5 / result.values, 0.05, rtol=0.05)
