import json
from pathlib import Path

import numpy as np
import pytest

import jaxunfold as ju


def test_muon_capture_follows_the_stored_conventions():
    stored = json.loads((Path(__file__).parents[1] / "benchmarks/data/muon_capture.json").read_text())
    toy = ju.datasets.muon_capture()
    np.testing.assert_allclose(toy.expected, stored["counts"], rtol=1e-10)
    np.testing.assert_allclose(toy.density(stored["p"]), stored["truth"], rtol=1e-10)
    strongest = stored["improved"]["fits"][0]
    shape = toy.shape(np.array(stored["p"]), strongest["theta"][:2])
    np.testing.assert_allclose(shape, strongest["spectrum"], rtol=1e-3)
    wide = ju.datasets.muon_capture(reco_width=10, seed=1)
    np.testing.assert_allclose(wide.expected, toy.expected.reshape(25, 10).sum(axis=1))
    with pytest.raises(ju.InputError, match="divide"):
        ju.datasets.muon_capture(reco_width=7)


def test_measured_muons_are_the_truth_seen_through_the_simulated_detector():
    muons = ju.datasets.muons(seed=1)
    simulation = muons.simulation
    response = ju.Response.from_events(
        simulation.energy,
        simulation.proxies["entry_energy"],
        muons.true_edges,
        muons.reco_edges,
        simulation.weights,
        simulation.detected,
    ).fine
    truth = muons.truth(response.true_bins.edges)
    expected, counts = response.matrix @ truth, response.count(muons.measured.proxies["entry_energy"]).counts
    assert np.sum((counts - expected) ** 2 / (expected + response.variance @ truth**2)) < 60
    assert len(muons.measured.energy) == pytest.approx(50_000, rel=0.03)
    assert np.ptp(truth / response.simulated) > 0.2


def test_muons_follow_their_seed_and_each_systematic_matters():
    muons, again, other = (ju.datasets.muons(seed, 20_000, 1000) for seed in (0, 0, 1))
    np.testing.assert_array_equal(muons.measured.energy, again.measured.energy)
    assert muons.simulation.energy[0] != other.simulation.energy[0]
    systematics = muons.systematics(muons.reco_edges)
    assert [systematic.name for systematic in systematics] == list(muons.priors)
    for systematic, prior in zip(systematics, muons.priors.values(), strict=True):
        np.testing.assert_allclose(systematic.weights(prior.centre), 1)
        assert 0.005 < np.abs(systematic.weights(prior.centre + prior.width)[:20] - 1).max() < 0.3
