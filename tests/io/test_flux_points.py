import matplotlib.pyplot as plt
import numpy as np
import pytest
from astropy import units
from astropy.table import Table
from scipy import special

import jaxunfold as ju

EDGES = np.array([1.0, 4, 16, 64, 256])
EXPOSURE = 2e12
COUNTS = np.array([1600.0, 400, 100, 0])
FLUX = COUNTS / np.diff(EDGES) / EXPOSURE


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    response = ju.Response(np.eye(4), EDGES, EDGES)
    path = ju.io.write_ogip(tmp_path_factory.mktemp("run"), response, COUNTS, area=1e9, live_time=2000, unit="TeV")
    return ju.io.read_ogip(path, unit="TeV")


@pytest.fixture(scope="module")
def points(data):
    return data.flux(ju.fit(ju.Model(data.response), data.counts))


def test_points_have_units_significances_and_limits(points):
    np.testing.assert_allclose(points.values, FLUX, rtol=1e-6)
    assert units.Unit(points.unit) == units.Unit("1 / (cm2 s TeV)")
    # Without a background, the likelihood ratio is that against a tenth of a count.
    np.testing.assert_allclose(points.significance, [*np.sqrt(2 * special.kl_div(COUNTS[:3], 0.1)), 0], rtol=1e-4)
    np.testing.assert_allclose(points.upper_limits, [np.nan] * 3 + [-np.log(0.05) / 192 / EXPOSURE], rtol=1e-4)
    assert "significance" in str(points) and "166.7" in str(points)


def test_weighted_points_keep_their_limits_in_any_unit(points):
    weighted = points.weighted(2, "erg cm-2 s-1")
    factors = np.array([2, 8, 32, 128]) ** 2 * 1.602176634
    np.testing.assert_allclose(weighted.values, factors * FLUX, rtol=1e-6)
    np.testing.assert_allclose(weighted.upper_limits, factors * points.upper_limits)
    for power in (0, 1, 2, 2.5, 3):
        assert units.Unit(points.weighted(power).unit) == units.TeV**power * units.Unit(points.unit)
    with pytest.raises(ju.InputError, match="cannot be converted to Jy"):
        points.weighted(2, "Jy")


@pytest.mark.parametrize("name", ["points.fits", "points.ecsv"])
def test_the_table_follows_the_convention(points, tmp_path, name):
    points.save(tmp_path / "points.npz")
    ju.load(tmp_path / "points.npz").write(tmp_path / name)
    table = Table.read(tmp_path / name)
    assert (table.meta["SED_TYPE"], table.meta["UL_CONF"], list(table["is_ul"])) == ("dnde", 0.95, [0, 0, 0, 1])
    np.testing.assert_allclose(table["e_ref"].to("GeV").value, [2e3, 8e3, 32e3, 128e3])
    np.testing.assert_allclose(table["dnde"].to("m-2 s-1 GeV-1").value, 10 * FLUX, rtol=1e-6)
    np.testing.assert_allclose(table["e2dnde"].quantity, table["dnde"].quantity * table["e_ref"].quantity ** 2)
    np.testing.assert_allclose(table["flux_errn"].to("cm-2 s-1").value * EXPOSURE, [40, 20, 10, 0], rtol=1e-4)
    np.testing.assert_allclose(table["flux_ul"] * EXPOSURE, [1678.4, 439.2, 119.6, 2.996], rtol=1e-3)
    np.testing.assert_allclose(table["significance"], points.significance)
    with pytest.raises(ju.InputError, match=r"\.fits or \.ecsv"):
        points.write(tmp_path / "points.txt")


def test_merged_points_are_still_points(points):
    table = points.rebin([1000, 16000, 256000] * units.GeV).to_table()
    np.testing.assert_allclose(table["flux"] * EXPOSURE, [2000, 100], rtol=1e-6)


def test_the_plot_has_log_axes_a_limit_a_band_and_residuals(data, points):
    fit = data.fit(ju.shapes.CutoffPowerLaw(), [1e-9, 2, 0.01])
    ax = points.plot(power=2, model=fit, unit="GeV cm-2 s-1")
    residuals = ax.figure.axes[1]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log") and "GeV cm$^{-2}$" in ax.get_ylabel()
    heights = 1000 * points.energies**2 * np.append(FLUX[:3], points.upper_limits[3])
    np.testing.assert_allclose(ax.lines[0].get_ydata()[:3], heights[:3], rtol=1e-6)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines if line.get_marker() == "v"], [heights[3:]])
    energies, curve = ax.lines[-1].get_data()
    norm, index, inverse_cutoff = fit.shape_params
    np.testing.assert_allclose(curve, 1000 * norm * energies ** (2 - index) * np.exp(-inverse_cutoff * energies))
    band = ax.collections[-1].get_paths()[0].vertices
    assert np.ptp(band[band[:, 0] == energies[0], 1]) == pytest.approx(
        2000 * energies[0] ** 2 * fit.curve(energies[0])[1] / EXPOSURE, rel=1e-3
    )
    np.testing.assert_allclose(residuals.lines[0].get_ydata()[:3], (COUNTS / fit.values - 1)[:3], atol=1e-5)

    residuals = points.plot(model=lambda energy: 1e-9 / energy**2).figure.axes[1]
    np.testing.assert_allclose(residuals.lines[0].get_ydata()[:3], 1600 / 1500 - 1, rtol=1e-5)
    other = data._replace(counts=COUNTS / 2 // 3).fit(ju.shapes.CutoffPowerLaw(), [1e-9, 2, 0.01])
    with pytest.raises(ju.InputError, match="a fit of other data"):
        points.plot(model=other)
    plt.close("all")


def test_equal_bins_are_drawn_with_the_weights_of_the_table(data):
    points = data.flux(ju.Estimate(np.array([900.0, 400]), 100 * np.eye(2), ju.Grid([1, 3, 5]), "given"))
    heights = points.plot(power=2).lines[0].get_ydata()
    np.testing.assert_allclose([heights, points.to_table()["e2dnde"]], [np.array([1350, 3000]) / EXPOSURE] * 2)
    plt.close("all")
