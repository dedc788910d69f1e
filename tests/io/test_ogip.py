import gzip
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.integrate
import scipy.stats
from astropy import units
from astropy.io import fits

import jaxunfold as ju
from jaxunfold.io import read_ogip, read_rmf, write_ogip

EDGES = np.array([1.0, 2, 4, 8, 16])
CHANNELS = np.array([1.0, 2, 3, 5, 8, 16])
AREA = np.array([10.0, 20, 40, 0])
RMF = np.array([[0.5, 0.25, 0, 0.25, 0], [0, 0.5, 0.5, 0, 0], [0.125, 0, 0, 0.5, 0.375], [0, 0, 0, 0, 1]]).T


def table(name, header=(), **columns):
    hdu = fits.BinTableHDU.from_columns([fits.Column(k, v[0], array=v[1]) for k, v in columns.items()], name=name)
    hdu.header.update(header)
    return hdu


def write(folder, first_channel=1, packed=True, **on_header):
    """An observation with channels from 1 and keywords in place of columns, as X-ray missions write them."""
    energies = {"ENERG_LO": ("E", EDGES[:-1]), "ENERG_HI": ("E", EDGES[1:])}
    starts = np.array([[0, 3], [1, 0], [0, 3], [4, 0]]) + first_channel
    entries = [column[column > 0] for column in RMF.T]
    matrix = table(
        "MATRIX",
        {} if first_channel == 1 else {"TLMIN4": first_channel},
        **energies,
        N_GRP=("I", [2, 1, 2, 1]),
        F_CHAN=("2I", starts),
        N_CHAN=("2I", [[2, 1], [2, 0], [1, 2], [1, 0]]),
        MATRIX=("PE()", entries) if packed else ("3E", [np.resize(row, 3) for row in entries]),
    )
    header = {
        "EXPOSURE": 100,
        "BACKSCAL": 0.5,
        "RESPFILE": "r.rmf",
        "ANCRFILE": "a.arf",
        "BACKFILE": "off.pha",
    }
    contents = {
        "r.rmf": [matrix, table("EBOUNDS", E_MIN=("E", CHANNELS[:-1]), E_MAX=("E", CHANNELS[1:]))],
        "a.arf": [table("SPECRESP", **energies, SPECRESP=("E", AREA))],
        "on.pha": [
            table("SPECTRUM", header | on_header, COUNTS=("J", [9, 8, 7, 6, 5]), QUALITY=("I", [5, 0, 0, 0, 0]))
        ],
        "off.pha": [table("SPECTRUM", {"EXPOSURE": 200, "BACKSCAL": 2}, COUNTS=("J", [1, 2, 3, 4, 5]))],
    }
    for name, tables in contents.items():
        fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(folder / name)
    return folder / "on.pha"


@pytest.mark.parametrize(("first_channel", "packed"), [(1, True), (0, False)])
def test_an_observation_is_area_times_redistribution_times_time(tmp_path, first_channel, packed):
    data = read_ogip(write(tmp_path, first_channel, packed), energy_range=(0, 9000), unit="eV")
    np.testing.assert_allclose(data.response.matrix * data.exposure, (100 * RMF * AREA)[1:4, :3])
    np.testing.assert_allclose(data.response.true_bins.edges, 1000 * EDGES[:4])
    np.testing.assert_allclose(data.response.reco_bins.edges, 1000 * CHANNELS[1:5])
    np.testing.assert_equal((data.counts, data.background.counts), ([8, 7, 6], [2, 3, 4]))
    np.testing.assert_allclose(data.background.alpha, 100 * 0.5 / (200 * 2))
    photons = ju.Estimate(np.full(3, data.exposure), np.eye(3), data.response.true_bins, "given")
    np.testing.assert_allclose(data.flux(photons).values, 1 / np.diff(1000 * EDGES[:4]))


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ({"ANCRFILE": "none"}, {}, "give the ARF"),
        ({"RESPFILE": "lost.rmf"}, {}, "RESPFILE 'lost.rmf'"),
        ({"RESPFILE": "a.arf"}, {}, "one MATRIX extension"),
        ({"HDUCLAS2": "NET"}, {}, "background-subtracted"),
        ({}, {"energy_range": (0.1, 0.5)}, "span 1 to 16 keV"),
        ({"SYS_ERR": 0.02}, {}, "SYS_ERR"),
        ({"CORRFILE": "more.pha"}, {}, "CORRFILE 'more.pha'"),
        ({"BACKFILE": "lost.pha"}, {}, "BACKFILE 'lost.pha'.*background=False"),
        ({"BACKFILE": "on.pha"}, {}, "its own background"),
        ({"BACKSCAL": 0}, {}, "BACKSCAL must be positive"),
        ({"EXPOSURE": 0}, {}, "EXPOSURE must be a positive"),
        ({}, {"energy_range": (9, 2)}, "low < high"),
        ({}, {"energy_range": [(1, 9), (1, 9)]}, "each of the 1 PHA"),
        ({}, {"energy_range": (1 * units.m, 2 * units.m)}, "must hold energies"),
        ({}, {"arf": [None, None]}, "each of the 1 PHA"),
        ({}, {"unit": "m"}, "unit must be one of energy"),
    ],
)
def test_unusable_observations_are_refused(tmp_path, header, options, message):
    with pytest.raises(ju.InputError, match=message):
        read_ogip(write(tmp_path, **header), **options)


def replace(path, *tables):
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(path, overwrite=True)


def edit(path):
    return fits.open(path, "update")


def assert_as_written(data):
    np.testing.assert_allclose(data.response.matrix * data.exposure, (100 * RMF * AREA)[1:, :3], atol=1e-5)
    np.testing.assert_equal((data.counts, data.background.counts), ([8, 7, 6, 5], [2, 3, 4, 5]))
    np.testing.assert_allclose(data.background.alpha, 0.125)


def test_poisserr_false_is_read_if_the_counts_are_whole(tmp_path):
    assert_as_written(read_ogip(write(tmp_path, POISSERR=False)))
    header = {"EXPOSURE": 200, "BACKSCAL": 2, "POISSERR": False}
    replace(tmp_path / "off.pha", table("SPECTRUM", header, RATE=("E", np.arange(1, 6) / 200)))
    assert_as_written(read_ogip(tmp_path / "on.pha"))
    replace(tmp_path / "off.pha", table("SPECTRUM", header, RATE=("E", np.arange(1, 6) / 300)))
    with pytest.raises(ju.InputError, match=r"off\.pha.*fractional counts"):
        read_ogip(tmp_path / "on.pha")


@pytest.mark.parametrize("backfile", ["on.pha", "none"])
def test_a_background_in_a_second_extension_and_packed_siblings(tmp_path, backfile):
    with edit(write(tmp_path, BACKFILE=backfile)) as file:
        file.append(table("SPECTRUM", {"EXPOSURE": 200, "BACKSCAL": 2, "HDUCLAS2": "BKG"}, COUNTS=("J", range(1, 6))))
    for path in list(tmp_path.iterdir()):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert_as_written(read_ogip(tmp_path / "on.pha.gz"))


def test_a_type_ii_file_is_read_if_it_has_one_row(tmp_path):
    def type_ii(rows):
        columns = {
            "COUNTS": ("5J", [[9, 8, 7, 6, 5]] * rows),
            "QUALITY": ("5I", [[5, 0, 0, 0, 0]] * rows),
            "EXPOSURE": ("E", [100] * rows),
            "BACKSCAL": ("E", [0.5] * rows),
            "BACKFILE": ("20A", ["off.pha"] * rows),
        }
        replace(tmp_path / "rows.pha", table("SPECTRUM", {"RESPFILE": "r.rmf", "ANCRFILE": "a.arf"}, **columns))
        return tmp_path / "rows.pha"

    write(tmp_path)
    assert_as_written(read_ogip(type_ii(1)))
    with pytest.raises(ju.InputError, match="2 spectra"):
        read_ogip(type_ii(2))


@pytest.mark.parametrize("name", ["SPECRESP MATRIX", "RSP_MATRIX"])
def test_a_matrix_of_probabilities_needs_its_arf_whatever_its_name(tmp_path, name):
    path = write(tmp_path)
    fits.setval(tmp_path / "r.rmf", "EXTNAME", value=name, ext=1)
    assert_as_written(read_ogip(path))
    fits.setval(path, "ANCRFILE", value="none", ext=1)
    with pytest.raises(ju.InputError, match="give the ARF"):
        read_ogip(path)


def test_an_area_is_never_applied_twice(tmp_path):
    path = write(tmp_path, packed=False)
    with edit(tmp_path / "r.rmf") as file:
        file[1].data["MATRIX"] *= AREA[:, None]
    with pytest.raises(ju.InputError, match="holds an effective area already"):
        read_ogip(path)
    assert_as_written(read_ogip(path, arf=False))


def test_without_tlmin_the_channels_are_numbered_as_in_ebounds(tmp_path):
    path = write(tmp_path, first_channel=0)
    fits.delval(tmp_path / "r.rmf", "TLMIN4", ext=1)
    assert_as_written(read_ogip(path))


def test_a_missing_background_can_be_skipped(tmp_path):
    data = read_ogip(write(tmp_path, BACKFILE="lost.pha"), background=False)
    assert data.background is None and data.counts.tolist() == [8, 7, 6, 5]


def test_negative_entries_a_bin_of_zero_width_and_an_edge_of_zero_do_no_harm(tmp_path):
    edges = np.array([0.0, 1, 1, 2])
    energies = {"ENERG_LO": ("E", edges[:-1]), "ENERG_HI": ("E", edges[1:])}
    rows = {"N_GRP": ("I", [1] * 3), "F_CHAN": ("I", [1] * 3), "N_CHAN": ("I", [3] * 3)}
    entries = [[0.9, 0.1, -1e-9], [0.5, 0.5, 0], [0.3, 0.7, 0]]
    bounds = table("EBOUNDS", E_MIN=("E", [0, 1, 2]), E_MAX=("E", [1, 2, 2]))
    replace(tmp_path / "r.rmf", table("MATRIX", **energies, **rows, MATRIX=("3E", entries)), bounds)
    replace(tmp_path / "on.pha", table("SPECTRUM", {"EXPOSURE": 10}, COUNTS=("J", [150, 150, 0])))
    data = read_ogip(tmp_path / "on.pha", rmf=tmp_path / "r.rmf", arf=False)
    np.testing.assert_allclose(data.flux(ju.fit(ju.Model(data.response), data.counts)).values, [10, 20], rtol=1e-5)
    np.testing.assert_allclose(read_rmf(tmp_path / "r.rmf").matrix, [[0.9, 0.3], [0.1, 0.7], [0, 0]], rtol=1e-6)


def photons(edges):
    """Per cm2 and second, of 1e-11 (E / TeV)^-2.5 per TeV."""
    return -1e-11 * np.diff(edges**-1.5) / 1.5


def simulate(folder, name, true_edges, channels, area, live_time, alpha=None):
    """A run without noise, with a resolution of 20% in ln E, and 3 off counts in every second channel."""
    channel_edges = np.geomspace(*channels)
    centers = np.sqrt(true_edges[1:] * true_edges[:-1])
    matrix = np.diff(scipy.stats.norm.cdf(np.log(channel_edges[:, None] / centers) / 0.2), axis=0)
    off = ju.OffRegion(np.resize([3, 0], len(matrix)), alpha) if alpha else None
    counts = area * live_time * matrix @ photons(true_edges) + (off.mean if off else 0)
    response = ju.Response(matrix, true_edges, channel_edges)
    return write_ogip(folder, response, counts, off, area=area, live_time=live_time, unit="TeV", name=name)


def test_runs_keep_their_own_exposures_channels_backgrounds_and_true_bins(tmp_path):
    paths = [
        simulate(tmp_path, "ground", np.geomspace(0.1, 100, 61), (0.3, 30, 13), 1e9, 1e5, alpha=0.2),
        simulate(tmp_path, "space", np.geomspace(0.003, 3, 44), (0.01, 1, 7), 1e4, 1e7),
    ]
    data = read_ogip(paths, energy_range=[(300 * units.GeV, 10 * units.TeV), None], unit="TeV")
    assert data.names == ("ground", "space") and data.response.reco_bins.slices["space"] == slice(9, 15)
    np.testing.assert_allclose(data.background.alpha, [0.2] * 9 + [0] * 6)
    np.testing.assert_equal(data.background.counts, [3, 0] * 4 + [3] + [0] * 6)
    signal = data.response.matrix @ photons(data.response.true_bins.edges) * data.exposure
    np.testing.assert_allclose(signal + data.background.mean, data.counts, rtol=3e-3)

    scale = np.array([1e-11 * data.exposure, 1])
    spectrum = ju.ShapedSplines(ju.shapes.PowerLaw(), scale * [2, 2])
    fit = ju.fit(ju.Model(data.response, spectrum=spectrum, background=data.background), data.counts)
    np.testing.assert_allclose(fit.shape_params / scale, [1, 2.5], rtol=1e-3)


def test_a_dict_of_off_regions_serves_joined_runs_and_grouped_reaches_them(tmp_path):
    edges = np.geomspace(0.1, 100, 31)
    paths = [simulate(tmp_path, name, edges, (0.3, 30, 9), 1e9, 1e4, alpha) for name, alpha in (("a", 0.2), ("b", 2))]
    data = read_ogip(paths, unit="TeV", grouped=False)
    regions = {name: read_ogip(path, grouped=False).background for name, path in zip("ba", paths[::-1], strict=True)}
    joined = ju.Model(data.response, background=regions).background
    np.testing.assert_equal((joined.counts, joined.alpha), (data.background.counts, [0.2] * 8 + [2] * 8))
    assert not joined.grouped and not data.background.grouped and read_ogip(paths).background.grouped


def test_counts_that_no_true_energy_reaches_are_background(tmp_path):
    response = ju.Response([[0.9, 0.3], [0.1, 0.7], [0, 0]], [1, 2, 3], [1, 2, 3, 4])
    path = write_ogip(tmp_path, response, [150, 150, 4], ju.OffRegion([0, 0, 9], 0.5), area=1, live_time=1)
    assert read_ogip(path).counts.tolist() == [150, 150, 4]
    with pytest.warns(ju.UnfoldingWarning, match="4 counts in channels that no true energy reaches"):
        assert read_ogip(path, background=False).counts.tolist() == [150, 150]


def test_edges_keep_their_own_unit_when_they_are_written(tmp_path):
    data = read_ogip(write(tmp_path), unit="eV")
    again = read_ogip(write_ogip(tmp_path, data.response, data.counts, area=data.exposure, live_time=1))
    np.testing.assert_allclose(again.response.true_bins.edges, EDGES[:4])


def test_an_energy_scale_moves_its_own_runs_and_another_instrument_measures_it(tmp_path):
    edges = np.geomspace(0.3, 30, 81)
    paths = [simulate(tmp_path, name, edges, (0.3, 30, 13), 1e9, 1e6) for name in ("low", "high")]
    data = read_ogip(paths, unit="TeV")
    scale = data.energy_scale("scale", 0.1, "high")
    model = ju.Model(data.response, systematics=scale)
    for xi in (-1, 0.5, 1):
        # For E^-2.5. Without the photons from below the true range, the first channel would be far off.
        ratios = model.fold(photons(edges), [xi]) / model.fold(photons(edges))
        np.testing.assert_allclose(ratios, np.repeat([1, 1.1 ** (1.5 * xi)], 12), rtol=0.01)

    shifted = data._replace(counts=data.counts * np.repeat([1, 1.08**1.5], 12))
    fit = shifted.fit(ju.shapes.PowerLaw(), {"norm": 2e-11, "index": 2}, systematics=scale)
    assert 1.1 ** fit.nuisances["scale"] == pytest.approx(1.08, abs=0.003)
    np.testing.assert_allclose(fit.shape_params, [1e-11, 2.5], rtol=3e-3)
    for arguments, cause in (((15,), "at most 0.5"), ((0.1, "lost"), "'low', 'high'"), ((0.1, [0, 2]), "numbers")):
        with pytest.raises(ju.InputError, match=cause):
            data.energy_scale("scale", *arguments)


def test_many_grids_make_no_slivers(tmp_path):
    edges = np.geomspace(0.1, 100, 61)
    shifts = [1, 1 + 1e-7, *np.random.default_rng(0).uniform(0.9, 1.1, 8)]
    paths = [simulate(tmp_path / str(k), "run", edges * s, (0.3, 30, 9), 1e9, 1e3) for k, s in enumerate(shifts)]
    assert read_ogip(paths[:2]).response.shape[1] == read_ogip(paths[0]).response.shape[1]
    data = read_ogip(paths, unit="TeV")
    common = data.response.true_bins.edges
    assert len(set(data.names)) == 10 and np.diff(np.log(common)).min() > 0.2 * np.log(edges[1] / edges[0])
    np.testing.assert_allclose(data.response.matrix @ photons(common) * data.exposure, data.counts, rtol=3e-3)
    with pytest.raises(ju.InputError, match="given twice"):
        read_ogip([paths[0], paths[1], paths[0]])


def test_thousands_of_true_bins_stay_as_they_are(tmp_path):
    edges = np.linspace(0.5, 10, 2401)
    data = read_ogip(simulate(tmp_path, "fine", edges, (0.5, 10, 9), 1e9, 1e3), unit="TeV")
    np.testing.assert_allclose(data.response.true_bins.edges, edges)
    np.testing.assert_allclose(data.response.matrix @ photons(edges) * data.exposure, data.counts)


# Nigro et al. 2019, A&A 625, A10: the range in TeV, then N / 1e-11, a and b, and their errors.
CRAB = {
    "fact": ((0.4, 30), [3.491, 2.542, 0.425], [0.305, 0.225, 0.313]),
    "fermi": ((0.03, 2), [4.044, 2.372, 0.137], [1.009, 0.239, 0.127]),
    "magic": ((0.08, 30), [4.145, 2.600, 0.442], [0.297, 0.095, 0.112]),
    "veritas": ((0.15, 30), [3.760, 2.441, 0.259], [0.363, 0.095, 0.169]),
}


@pytest.mark.filterwarnings("ignore:poor goodness of fit")  # FACT's first channels lie at its threshold
@pytest.mark.parametrize("instrument", CRAB)
def test_the_published_log_parabolas_of_the_crab(public_data, instrument):
    energy_range, published, errors = CRAB[instrument]
    paths = sorted((public_data / "crab" / instrument).glob("pha*"))
    data = read_ogip(paths, energy_range=energy_range, unit="TeV", grouped=False)
    scale = np.array([1e-11 * data.exposure, 1, 1])
    spectrum = ju.ShapedSplines(ju.shapes.LogParabola(), scale * [1, 2, 0])
    fit = ju.fit(ju.Model(data.response, spectrum=spectrum, background=data.background), data.counts)
    np.testing.assert_allclose((fit.shape_params / scale - published) / errors, 0, atol=0.05)
    np.testing.assert_allclose(np.sqrt(np.diag(fit.shape_covariance)) / scale, errors, rtol=0.02)


@pytest.mark.parametrize("instruments", [*([name] for name in CRAB), list(CRAB)], ids="+".join)
def test_the_default_flux_points_of_the_crab_agree_with_the_published_curves(public_data, instruments):
    # FACT's first three channels lie at its threshold, and hold 2 events where its published curve gives 20.
    ranges = {name: (0.66, 30) if name == "fact" else CRAB[name][0] for name in instruments}
    runs = {path: ranges[name] for name in instruments for path in (public_data / "crab" / name).glob("pha*")}
    data = read_ogip(sorted(runs), energy_range=[runs[path] for path in sorted(runs)], unit="TeV")
    edges = data.energy_bins()
    points = data.flux(ju.unfold(data.response, data.counts, data.background, bins=edges))

    def mean_flux(norm, a, b):
        def density(energy):
            return 1e-11 * norm * energy ** (-a - b * np.log10(energy))

        return np.array([scipy.integrate.quad(density, *ends)[0] for ends in pairwise(edges)]) / np.diff(edges)

    # Together, each point must agree with the curve of an instrument that covers it.
    curves = np.array([mean_flux(*CRAB[name][1]) for name in instruments])
    covers = [(CRAB[name][0][0] < points.energies) & (points.energies < CRAB[name][0][1]) for name in instruments]
    low, high = points.interval(0.997)
    assert (covers & (low < curves) & (curves < high)).any(axis=0).all()
    assert np.count_nonzero(~points.is_limit) >= 4
    assert points.is_limit[points.energies > 20].all() and (points.is_limit[-1] or instruments == ["fermi"])


def test_the_spectra_of_x_ray_observatories(public_data):
    folder = public_data / "xray"
    quasar = read_ogip(folder / "3c273.pi")
    assert (quasar.counts.sum(), quasar.background.counts.sum()) == (736, 216)
    catalogue = read_ogip(folder / "acisf01575_001N001_r0085_pha3.fits.gz")
    assert (catalogue.counts.sum(), catalogue.background.counts.sum()) == (855, 303)
    np.testing.assert_allclose(catalogue.background.alpha, 0.0417, atol=1e-4)
    files = {"rmf": folder / "swxpc0to12s6_20130101v014.rmf.gz", "arf": folder / "target_sr.arf"}
    swift = read_ogip(folder / "target_sr.pha", **files)
    assert swift.counts.sum() == 58 and swift.background is None and swift.response.shape[1] > 2150


def test_the_responses_of_x_ray_observatories(public_data):
    folder = public_data / "xray"
    for rmf, arf in (("epn_ff20_dY9.rmf", None), ("rmf2278.fits", folder / "arf2278.fits")):
        response = read_rmf(folder / rmf, arf)
        sums = [row.sum(dtype=float) for row in fits.getdata(folder / rmf, "SPECRESP MATRIX")["MATRIX"]]
        np.testing.assert_allclose(response.efficiency, sums * (fits.getdata(arf)["SPECRESP"] if arf else np.ones(1)))
        line = np.searchsorted(response.true_bins.edges, 1.5) - 1
        assert response.reco_bins.centers[response.matrix[:, line].argmax()] == pytest.approx(1.5, abs=0.02)


def test_a_modelled_background_is_read_with_its_errors_also_beside_off_counts(tmp_path):
    path = write(tmp_path)
    header = {"EXPOSURE": 200, "BACKSCAL": 2, "POISSERR": False}
    columns = {"RATE": ("D", np.arange(1, 6) / 300), "STAT_ERR": ("D", [0.001] * 5)}
    replace(tmp_path / "model.pha", table("SPECTRUM", header, **columns))
    modelled = read_ogip(path, background=tmp_path / "model.pha").background
    np.testing.assert_allclose(modelled.counts, 0.125 * 200 * np.arange(2, 6) / 300)
    np.testing.assert_allclose(modelled.variance, (0.125 * 200 * 0.001) ** 2)
    (tmp_path / "again.pha").write_bytes(path.read_bytes())
    both = read_ogip([path, tmp_path / "again.pha"], background=[tmp_path / "model.pha", None])
    means = ju.Model(both.response, background=both.background).backgrounds.means.sum(axis=0)
    np.testing.assert_allclose(means, [*modelled.counts, *0.125 * np.arange(2, 6)])


@pytest.mark.filterwarnings("ignore:poor goodness of fit")
def test_the_published_index_and_peak_energy_of_a_burst(public_data):
    src, rsp, bkg = ([public_data / "burst" / f"{n}.{end}" for n in ("me", "he")] for end in ("src", "rsp", "bkg"))
    data = read_ogip(src, rmf=rsp, background=bkg, energy_range=[(8, 900), (300, 38_000)])
    fit = data.fit(ju.shapes.CutoffPowerLaw(), {"norm": 100, "index": 1.5, "inverse_cutoff": 0.003})
    _, index, inverse_cutoff = fit.shape_params
    np.testing.assert_allclose([index, np.log10((2 - index) / inverse_cutoff)], [1.562, 2.331], atol=0.002)
    assert fit.shape_errors["index"] == pytest.approx(0.010, abs=0.001)


def test_another_lowest_edge_units_in_capitals_and_an_unused_correction_are_read(tmp_path):
    path = write(tmp_path, CORRFILE="more.pha", CORRSCAL=0)
    with edit(tmp_path / "r.rmf") as file:
        file[1].data["ENERG_LO"][0] = 0
    with edit(tmp_path / "a.arf") as file:
        file[1].header.update(TUNIT1="KEV", TUNIT3="CM**2")
    assert_as_written(data := read_ogip(path))
    assert data.response.true_bins.edges[0] == 1


def test_rows_are_put_in_the_order_of_their_channels(tmp_path):
    path = write(tmp_path)
    order = np.array([3, 0, 4, 1, 2])
    for name, extension in (("on.pha", 1), ("off.pha", 1), ("r.rmf", 2)):
        with edit(tmp_path / name) as file:
            old = file[extension]
            columns = {column.name: (column.format, old.data[column.name][order]) for column in old.columns}
            file[extension] = table(old.name, old.header.copy(strip=True), CHANNEL=("J", order + 1), **columns)
    assert_as_written(read_ogip(path))


def test_channels_whose_first_number_is_unknown_are_not_shifted_in_silence(tmp_path):
    def read(length, numbers):
        rows = {"N_GRP": ("I", [1]), "F_CHAN": ("I", [1]), "N_CHAN": ("I", [length]), "MATRIX": ("3E", [[0.25] * 3])}
        bounds = table("EBOUNDS", CHANNEL=("I", numbers), E_MIN=("E", [0, 1, 2]), E_MAX=("E", [1, 2, 3]))
        replace(tmp_path / "r.rmf", table("MATRIX", ENERG_LO=("E", [1]), ENERG_HI=("E", [2]), **rows), bounds)
        return (4 * read_rmf(tmp_path / "r.rmf").matrix[:, 0]).tolist()

    assert [read(2, [0, 1, 2]), read(2, [1, 2, 3]), read(3, [0, 0, 0])] == [[0, 1, 1], [1, 1, 0], [1, 1, 1]]
    with pytest.raises(ju.InputError, match="start at 0 or 1"):
        read(2, [0, 0, 0])


def test_written_files_have_what_the_memos_and_other_readers_ask_for(tmp_path):
    path = simulate(tmp_path, "run", EDGES, (1, 16, 6), 1e9, 1e3, alpha=0.2)
    shared = {"TELESCOP", "INSTRUME", "FILTER", "HDUCLASS", "HDUCLAS1", "HDUCLAS2", "HDUVERS", "CHANTYPE", "DETCHANS"}
    for file in tmp_path.iterdir():
        assert shared <= set(fits.getheader(file, 1))
    own = {"EXPOSURE", "AREASCAL", "BACKFILE", "CORRFILE", "CORRSCAL", "RESPFILE", "ANCRFILE", "POISSERR", "OBS_ID"}
    assert own <= set(fits.getheader(path, 1)) and not fits.getdata(path)["QUALITY"].any()
    assert len(fits.getdata(path, "EBOUNDS")) == 5
    assert [row["F_CHAN"][0] for row in fits.getdata(tmp_path / "run.rmf")] == [0] * 4


def gammapy_dataset(name="run", **parts):
    """The interface of a spectrum dataset in Gammapy 2, for the observation of `write`."""

    def on_axis(values, edges=CHANNELS, unit=1):
        data = np.reshape(values, (-1, 1, 1))
        axis = SimpleNamespace(edges=edges * 1000 * units.eV)
        return SimpleNamespace(data=data, quantity=data * unit, geom=SimpleNamespace(axes=[axis]))

    maps = {key: on_axis(values) for key, values in parts.items()}
    return SimpleNamespace(
        name=name,
        counts=on_axis([9, 8, 7, 6, 5]),
        mask=on_axis(np.arange(5) > 0),
        exposure=on_axis(AREA / 100, EDGES, units.m**2 * units.s),
        edisp=SimpleNamespace(get_edisp_kernel=lambda: SimpleNamespace(pdf_matrix=RMF.T)),
        npred_background=lambda: maps["background"],
        **{"background": None} | maps,
    )


def test_gammapy_datasets_stand_in_place_of_files(tmp_path):
    on_off = gammapy_dataset(counts_off=range(1, 6), alpha=[0.125] * 5)
    assert_as_written(read_ogip(on_off))
    assert read_ogip(on_off, background=False).background is read_ogip(gammapy_dataset()).background is None
    data = read_ogip([gammapy_dataset("cash", background=[0.5] * 5), write(tmp_path)], energy_range=(2, 8))
    assert data.names == ("cash", "on") and data.counts.tolist() == [8, 7, 6] * 2
    np.testing.assert_allclose(data.response.matrix[:3], data.response.matrix[3:])
    exact = data.background["modelled"]
    assert exact.counts.tolist() == [0.5] * 3 + [0] * 3 and not exact.variance.any()
    with pytest.raises(ju.InputError, match="its own response"):
        read_ogip(on_off, rmf=tmp_path / "r.rmf")


def test_energy_bins_can_be_told_apart_and_hold_all_of_the_signal(tmp_path):
    edges = np.geomspace(0.5, 50, 41)
    centers = np.sqrt(edges[1:] * edges[:-1])

    def suggested(resolution, truth, efficiency=1):
        matrix = efficiency * np.diff(scipy.stats.norm.cdf(np.log(edges[:, None] / centers) / resolution), axis=0)
        counts = np.random.default_rng(0).poisson(matrix @ truth)
        path = write_ogip(tmp_path, ju.Response(matrix, edges, edges), counts, area=1, live_time=1)
        return read_ogip(path).energy_bins()

    sizes = [len(suggested(resolution, 1e4 / centers)) - 1 for resolution in (0.05, 1, 3)]
    assert sizes[0] == 30 and 4 <= sizes[1] <= 7 and sizes[2] <= 3
    assert suggested(0.03, 1e5 * np.eye(40)[-2], 1 / (1 + (centers / 10) ** 2))[-1] >= edges[-2]
    assert suggested(0.03, 1e5 * np.eye(40)[1], 1 / (1 + (3 / centers) ** 2))[0] <= edges[1]


def test_off_counts_cannot_be_written_without_their_alpha(tmp_path):
    with pytest.raises(ju.InputError, match="must be an OffRegion"):
        write_ogip(tmp_path, ju.Response([[1.0]], [1, 2], [1, 2]), [5], [3], area=1, live_time=1)
