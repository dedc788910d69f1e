import h5py
import numpy as np

import jaxunfold as ju


def test_a_tree_on_fact_events_resolves_the_energy_of_events_it_never_saw(public_data):
    with h5py.File(public_data / "fact-events" / "gamma_predictions_dl2.hdf5") as file:
        events = file["events"]
        energy = events["corsika_event_header_total_energy"][:]
        names = ("gamma_energy_prediction", "size", "width", "length", "leakage1")
        even, odd = ({name: events[name][start::2] for name in names} for start in (0, 1))
    tree = ju.TreeBinning.fit(even, energy[::2], leaves=12, min_events=10)
    assert tree.size >= 8 and tree.count(even).min() >= 10
    _, by_tree, by_estimator = np.corrcoef(np.log([energy[1::2], tree.predict(odd), odd[names[0]]]))[0]
    assert by_tree > by_estimator
    edges = np.quantile(energy, [0, 0.4, 0.8, 1])
    fit = ju.fit(ju.Model(ju.Response.from_events(energy[::2], even, edges, tree)), tree.count(odd))
    assert np.all(np.abs(fit.values - np.histogram(energy[1::2], edges)[0]) < 2.5 * fit.errors)


def test_half_of_miniboone_unfolds_with_the_other_half(public_data):
    folder = public_data / "miniboone-events"
    events = np.loadtxt(folder / "miniboone_numunuefullosc_ntuple.txt")
    reco_edges = np.loadtxt(folder / "miniboone_binboundaries_nue_lowe.txt")
    true_edges = [250, 450, 650, 850, 1100, 1500, 2000]
    (reco, true, _, weights), (measured, hidden, _, measured_weights) = events[::2].T, events[1::2].T
    response = ju.Response.from_events(true, reco, true_edges, reco_edges, weights)
    assert response.outside.names == ("underflow", "overflow")
    counts = response.count(measured, measured_weights)
    truth = np.histogram(hidden, true_edges, weights=measured_weights)[0]
    for result in (ju.fit(ju.Model(response), counts), ju.unfold(response, counts)):
        assert np.all(np.abs(result.values - truth) < 2 * result.errors)
        assert np.all(result.errors[1:-1] < 0.15 * truth[1:-1])


def test_the_power_law_in_the_headers_of_fact_events(public_data):
    with h5py.File(public_data / "fact-events" / "gamma_predictions_dl2.hdf5") as file:
        events = file["events"]
        slope, low, high = (
            events[f"corsika_run_header_{k}"][0] for k in ("slope_spectrum", "energy_min", "energy_max")
        )
        true, reco = events["corsika_event_header_total_energy"][:], events["gamma_energy_prediction"][:]
    # The file lacks the number of showers, which only scales the efficiency.
    generated = ju.GeneratedPowerLaw(-slope, (low, high), 100_000)
    edges = np.geomspace(low, high, 5)
    response = ju.Response.from_events(true, reco, edges, np.geomspace(100, 1e5, 9), generated=generated)
    for each in (response, response.fine):
        cuts = each.true_bins.edges
        np.testing.assert_allclose(each.simulated, 1e5 * np.diff(cuts**-1.7) / (5e4**-1.7 - 200**-1.7), rtol=1e-5)
        np.testing.assert_allclose(each.efficiency * each.simulated, np.histogram(true, cuts)[0])
    assert response.fine.shape[1] > 8 and (np.diff(response.efficiency[:3]) > 0).all()
