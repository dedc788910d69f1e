"""Published data, from the files as they were released to the published numbers."""

import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold import io

# Nigro et al. 2019, A&A 625, A10: energy range in TeV, then N / 1e-11, a and b, and their errors.
CRAB = {
    "fact/pha_stacked.fits": ((0.4, 30), [3.491, 2.542, 0.425], [0.305, 0.225, 0.313]),
    "fermi/pha_obs0.fits": ((0.03, 2), [4.044, 2.372, 0.137], None),
}


def crab(public_data, name, **options):
    return io.read_ogip(public_data / "crab" / name, energy_range=CRAB[name][0], unit="TeV", **options)


def test_the_fact_files_equal_their_arrays(public_data):
    data, arrays = crab(public_data, "fact/pha_stacked.fits"), public_data / "crab/fact.npz"
    np.testing.assert_allclose(data.response.matrix, io.read_matrix(f"{arrays}:response"), rtol=1e-6)
    found = {
        "on": data.counts,
        "off": data.background.counts,
        "alpha": data.background.alpha,
        "exposure": data.exposure,
        "true_edges": data.response.true_bins.edges,
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, io.read_vector(f"{arrays}:{name}"), rtol=1e-6)


# FACT's first three channels lie at threshold, and hold 2 events where the published curve gives 20.
@pytest.mark.filterwarnings("ignore:poor goodness of fit")
@pytest.mark.parametrize("name", CRAB)
def test_the_crab_s_published_log_parabola(public_data, name):
    data, (_, published, errors) = crab(public_data, name, grouped=False), CRAB[name]
    scale = np.array([1e-11 * data.exposure, 1, 1])
    spectrum = ju.ShapedSplines(ju.shapes.LogParabola(), scale * [1, 2, 0], breaks=None)
    fit = ju.fit(ju.Model(data.response, spectrum=spectrum, background=data.background), data.counts)
    np.testing.assert_allclose(fit.shape_params / scale, published, atol=0.003)
    if errors:
        np.testing.assert_allclose(np.sqrt(np.diag(fit.shape_covariance)) / scale, errors, rtol=0.02)


def test_fact_unfolds_with_poisson_off_counts(public_data):
    data = crab(public_data, "fact/pha_stacked.fits")
    edges = data.response.true_bins.edges
    ends = [np.argmin(np.abs(edges - energy)) for energy in (1, 2, 4, 10)]
    result = ju.unfold(data.response, data.counts, background=data.background).rebin(edges[ends])
    published = np.add.reduceat(io.read_vector(public_data / "crab/fact.npz:published"), ends)[:-1]
    assert np.all(np.abs(result.values - published) < 2 * result.errors)
    # The channels at the threshold lack events, and the default allows for a line or an edge that could explain it.
    assert np.all(result.errors < [0.6, 0.4, 0.45] * published)


def test_miniboone_nce_unfolds_with_its_covariance(public_data):
    folder = public_data / "miniboone-nce"
    response = io.read_response(folder / "response_mat.txt", true_axis="rows")
    counts, *backgrounds = io.read_matrix(folder / "input_data.txt")
    covariance = io.read_matrix(folder / "ErrorMatrix.tab")
    assert counts.sum() == 69_151 and io.read_matrix(folder / "abs_corr.txt").shape[1] == 3
    with pytest.raises(ju.InputError, match="not symmetric"):
        ju.Gaussian(covariance)
    result = ju.unfold(response, counts, sum(backgrounds), likelihood=ju.Gaussian((covariance + covariance.T) / 2))
    assert result.converged and result.p_value > 0.01
    assert np.all(np.abs(result.expected - counts) < 2 * np.sqrt(np.diag(covariance)))


def test_half_of_miniboone_s_events_unfold_with_the_other_half(public_data):
    folder = public_data / "miniboone-events"
    reco, true, _, weights = io.read_table(folder / "miniboone_numunuefullosc_ntuple.txt").values()
    reco_bins = io.read_vector(folder / "miniboone_binboundaries_nue_lowe.txt")
    true_bins = [250, 475, 675, 950, 1250, 1500, 3000]
    response = ju.Response.from_events(
        true[::2], reco[::2], true_bins=true_bins, reco_bins=reco_bins, weights=weights[::2]
    )
    result = ju.unfold(response, response.count(reco[1::2], weights[1::2]))
    truth = np.histogram(true[1::2], true_bins, weights=weights[1::2])[0]
    assert np.all(np.abs(result.values - truth) < 2.5 * result.errors)


def test_the_neutron_response_unfolds_simulated_readings(public_data):
    folder = public_data / "neutron"
    response = io.read_response(folder / "response_nns_he3.csv", true_axis="columns", entries="units")
    energies = io.read_vector(folder / "energy_bins.csv")
    assert response.shape == (8, len(energies)) == (8, len(io.read_vector(folder / "spectrum_step.csv")))
    thermal, fast = (np.exp(-0.5 * (np.log(energies / peak) / 1.5) ** 2) for peak in (3e-8, 0.5))
    truth = 300 * thermal + 2000 * fast + 100
    readings = np.random.default_rng(0).poisson(response.matrix @ truth)
    result = ju.unfold(response, readings)
    assert result.converged and np.all(np.abs(result.expected - readings) < 3 * np.sqrt(readings))
    assert abs(result.values.sum() - truth.sum()) < 3 * np.sqrt(result.covariance.sum())
    assert result.values.sum() == pytest.approx(truth.sum(), rel=0.15)


@pytest.mark.parametrize("variable", ["mumom", "pmom", "muangle", "pangle", "thetamup"])
def test_microboone_s_histograms_load(public_data, variable):
    file = public_data / "microboone/CCNp_data_MC_cov_dataRelease.root"
    response = io.read_response(f"{file}:SmearingMatrix_{variable}", true_axis="x", entries="events")
    data = io.read_histogram(f"{file}:DataXsec_{variable}")
    np.testing.assert_allclose(response.reco_bins.edges, data.axis().edges())
    assert io.read_matrix(f"{file}:CovarianceMatrix_{variable}").shape == response.shape
    assert np.all((response.efficiency > 0.5) & (response.efficiency < 1 + 1e-9))


def test_microboone_s_inclusive_matrix_does_not_fit_its_data(public_data):
    file = public_data / "microboone/microboone_numu_cc_inclusive.root"
    matrix, data = io.read_matrix(f"{file}:smearing_matrix"), io.read_vector(f"{file}:xsec_data")
    assert (matrix.shape, data.shape, np.count_nonzero(data < 0)) == ((43, 43), (42,), 5)


@pytest.mark.parametrize("sample", ["all_nc", "nue_cc", "numu_cc", "nutau_cc"])
def test_the_deepcore_factors_are_one_at_nominal(public_data, sample):
    table = io.read_table(public_data / f"deepcore-3y/hyperplanes_{sample}.csv.bz2")
    nominal = {
        "opt_eff_overall": 1,
        "opt_eff_lateral": 25,
        "opt_eff_headon": 0,
        "ice_scattering": 0,
        "ice_absorption": 0,
    }
    systematic = ju.Systematic.from_slopes(
        list(nominal),
        [table[name] for name in nominal],
        prior=[ju.Normal(mean, sigma) for mean, sigma in zip(nominal.values(), (0.1, 10, 1, 10, 10), strict=True)],
        offset=table["offset"],
    )
    size = len(table["offset"])
    model = ju.Model(ju.Response(np.eye(size)), systematics=[systematic])
    assert 0.9965 <= np.median(model.fold(np.ones(size), list(nominal.values()))) <= 1.0035


def test_every_other_table_loads(public_data):
    for path in (public_data / "miniboone-events").glob("*.txt"):
        np.testing.assert_equal(io.read_matrix(path), np.loadtxt(path, ndmin=2))
    for name in ("data", "muons"):
        assert io.read_table(public_data / f"deepcore-3y/{name}.csv.bz2")["count"].shape == (128,)
    folder = public_data / "fact-events"
    simulated = io.read_table(folder / "gamma_predictions_dl2.hdf5:events")
    assert simulated["corsika_event_header_total_energy"].shape == simulated["size"].shape == (1000,)
    assert len(io.read_table(folder / "crab_dl3_small.hdf5:events")["gamma_energy_prediction"]) == 10_000
