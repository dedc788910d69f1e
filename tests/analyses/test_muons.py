"""The IceCube muon analysis, from event arrays to a flux."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxunfold as ju

EDGES = np.geomspace(1e4, 10**6.4, 13)[[0, 1, 2, 3, 4, 5, 6, 7, 12]]


@pytest.fixture(scope="module")
def muons():
    return ju.datasets.muons()


def tree_response(muons, names):
    """The tree grows on one simulation, and the response comes from another."""
    energy, proxies, weights, detected = muons.simulation
    tree = ju.TreeBinning.fit({name: proxies[name] for name in names}, energy, weights, 60, detected=detected)
    energy, proxies, weights, detected = muons.simulation_set()
    return ju.Response.from_events(energy, proxies, EDGES, tree, weights, detected)


def test_intervals_cover_only_with_the_systematics(muons):
    simulated = tree_response(muons, ["entry_energy", "zenith"])
    # The toys are folded with this very matrix, so it has no error of its own.
    response, truth = ju.Response(simulated.matrix, EDGES), muons.truth(EDGES)
    systematics = muons.systematics(simulated.reco_bins)
    random = np.random.default_rng(0)
    expected = np.tile(response.matrix @ truth, (500, 1))
    for systematic, prior in zip(systematics, muons.priors.values(), strict=True):
        expected *= [systematic.weights(value) for value in prior.draw(random, 500)]
    toys = random.poisson(expected)

    def coverage(model):
        fits = ju.fit_each(model, toys)
        assert fits.converged.all()
        low, high = fits.interval(0.6827)
        return np.mean((low <= truth) & (truth <= high))

    assert 0.64 <= coverage(ju.Model(response, systematics=systematics)) <= 0.80
    assert coverage(ju.Model(response)) < 0.5


def test_two_proxies_give_smaller_errors_than_one(muons):
    one, two = (
        ju.fit(ju.Model(response), response.matrix @ response.simulated).errors
        for response in (tree_response(muons, names) for names in (["entry_energy"], ["entry_energy", "zenith"]))
    )
    assert np.all(two < one) and np.mean(two / one) < 0.85


def test_from_events_to_a_flux_plot_in_a_few_lines(muons):
    energy, proxies, weights, detected = muons.simulation
    tree = ju.TreeBinning.fit(proxies, energy, weights, detected=detected)
    response = ju.Response.from_events(energy, proxies, muons.true_edges, tree, weights, detected)
    result = ju.unfold(response, tree.count(muons.measured.proxies), systematics=muons.systematics(tree))
    flux = result.flux(muons.area, muons.live_time, muons.solid_angle)
    ax = flux.plot(power=3.7)

    assert ax.has_data()
    plt.close(ax.figure)
    exposure = muons.area * muons.live_time * muons.solid_angle * np.diff(muons.true_edges)
    assert np.all(np.abs(flux.values - muons.truth() / exposure) < 3 * flux.errors)
    assert np.all(flux.errors[:5] < 0.15 * flux.values[:5])
