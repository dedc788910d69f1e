import io
import itertools
from types import SimpleNamespace

import hist
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse
from matplotlib.text import Text

import jaxunfold as ju
from jaxunfold import plot
from jaxunfold._core.arrays import replace
from jaxunfold.detector.binning import Stacked
from jaxunfold.results import Linearisation, Record

# Older versions of Matplotlib call names that pyparsing has since deprecated.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*deprecated.* use :DeprecationWarning")

AWKWARD = r"_$\oops$"
EDGES = np.geomspace(1, 1e4, 5)
TRUTH = np.array([9000.0, 900, 90, 9])
RESPONSE = ju.Response(0.5 * np.eye(6, 4) + 0.2 * np.eye(6, 4, -1) + 0.1 * np.eye(6, 4, -2), EDGES)
MODEL = ju.Model(RESPONSE, ju.LogTikhonov(0.1, 1.0), systematics=[ju.Systematic.rate(AWKWARD, 0.1)])
# The last bin is too faint to be detected.
COUNTS = np.random.default_rng(0).poisson(RESPONSE.matrix @ (TRUTH * [1, 1, 1, 0.05]))


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


@pytest.fixture(scope="module")
def fitted():
    return ju.fit(MODEL, COUNTS)


def estimate(bins, values):
    return ju.Estimate(np.array(values, float), np.diag(values).astype(float), bins, "given")


def legend_of(ax):
    return [text.get_text().replace(r"\$", "$").strip() for text in ax.get_legend().get_texts()]


def test_a_spectrum_with_its_ratio_panel(fitted):
    ax = fitted.plot(TRUTH)
    ratio = ax.figure.axes[1]
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_ylabel()) == ("log", "log", "events")
    assert fitted.is_limit.tolist() == [False, False, False, True]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [*fitted.values[:3], np.nan])
    bars = np.array(ax.collections[0].get_segments()[:3])
    np.testing.assert_allclose(bars[..., 1].T, np.array(fitted.interval())[:, :3])
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), fitted.interval(0.95)[1][3:])
    np.testing.assert_allclose(ratio.lines[0].get_ydata()[:3], (fitted.values / TRUTH)[:3])
    assert "NOT CONVERGED" in replace(fitted, record=fitted.record._replace(converged=False)).plot().get_title()


def test_weighting_on_the_callers_axes():
    _, ax = plt.subplots()
    for result in (estimate(ju.Grid(EDGES), TRUTH), estimate(ju.Grid(EDGES), TRUTH).density()):
        assert plot.spectrum(result, ax=ax, power=2, label=AWKWARD, xlabel=AWKWARD) is ax
        np.testing.assert_allclose(ax.lines[-1].get_ydata(), TRUTH * EDGES[1:] * EDGES[:-1] / np.diff(EDGES))
    assert len(ax.figure.axes) == 1 and legend_of(ax) == [AWKWARD] * 2
    unequal = estimate(ju.Grid([0, 1, 3, 7]), [10, 20, 40]).plot()
    np.testing.assert_allclose(unequal.lines[0].get_ydata(), 10)


def test_upper_limits_and_unmeasured_bins_are_not_drawn_as_points():
    result = ju.iterative_bayes(ju.Response(np.diag([1.0, 1, 0, 1]), EDGES), [900, 5, 0, 0])
    ax = result.plot()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [900, 5, np.nan, np.nan])
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), result.interval(0.95)[1][-1:])
    assert len(ax.patches) == 1 and ju.iterative_bayes(RESPONSE, np.zeros(6)).plot(TRUTH).has_data()


def test_species_and_several_dimensions():
    species = estimate(Stacked({AWKWARD: [0, 1, 2], "d": [1, 2, 3]}), TRUTH)
    assert legend_of(species.plot()) == [AWKWARD, "d"]
    np.testing.assert_allclose(plot.correlations(species).collections[0].get_array(), np.eye(4))
    slices = estimate(ju.Grid([0, 1, 2], [0, 1, 2], labels=["z", AWKWARD]), TRUTH).plot()
    assert legend_of(slices) == ["z in [0, 1)", "z in [1, 2)"]
    cells = np.arange(1.0, 101)
    mesh = estimate(ju.Grid(np.arange(11), np.arange(11)), cells).plot().collections[0]
    np.testing.assert_allclose(mesh.get_array(), cells.reshape(10, 10).T)
    assert estimate(ju.Grid(np.arange(6), np.arange(6), np.arange(5)), cells).plot().get_xlabel() == "true bin"


def test_a_curve_has_its_band():
    response = ju.Response(np.eye(12), np.arange(13))
    fit = ju.fit(ju.Model(response, spectrum=ju.Splines([0, 12])), 200 - 10 * response.true_bins.centers)
    line, truth = plot.curve(fit, truth=lambda x: 200 - 10 * x).lines
    np.testing.assert_allclose(line.get_ydata(), truth.get_ydata(), rtol=1e-3)


def test_the_diagnostics_of_a_fit(fitted):
    deviations = plot.residuals(fitted).patches[-1].get_data().values
    np.testing.assert_allclose(deviations, (COUNTS - fitted.expected) / np.sqrt(fitted.expected))
    assert plot.pulls(fitted).containers[0][0].get_xdata() == pytest.approx(fitted.pulls[AWKWARD])
    ax = plot.breakdown(fitted)
    assert legend_of(ax) == ["total", "statistical", "regularisation", AWKWARD]
    np.testing.assert_allclose(ax.patches[-1].get_data().values, [10, 10, 10, np.nan], rtol=0.1)


def test_scans_mark_the_best_and_the_failed():
    taus = np.geomspace(1e-3, 10, 5)
    line = ju.scan(MODEL, COUNTS, tau=taus[::-1])
    assert line.plot().lines[-1].get_xdata() == [taus[::-1][np.argmin(line.criterion())]]
    np.testing.assert_allclose(plot.l_curve(line).lines[0].get_xdata(), line.l_curve().x)
    scores = np.add.outer((np.arange(5) - 2.0) ** 2, [1, 0, 1])
    plane = SimpleNamespace(
        grid={"tau": taus, "d": np.arange(3)},
        experiment=line.experiment,
        converged=scores < 5,
        choices=lambda name: scores,
    )
    assert legend_of(plot.scan(plane, "chi2")) == ["4 failed", "best: tau = 0.1, d = 1"]
    scores[0, 1] = -1
    assert "on the edge" in legend_of(plot.scan(plane, "chi2"))[1]


def test_trace_and_corner():
    draws = np.random.default_rng(0).normal(TRUTH, 1, (2, 200, 4))
    posterior = SimpleNamespace(
        draws=draws, nuisance_draws={AWKWARD: draws[..., 0]}, nuisances={AWKWARD: 0}, bins=ju.Grid(EDGES)
    )
    np.testing.assert_allclose(plot.trace(posterior)[1].lines[1].get_ydata(), draws[1, :, 1])
    assert plot.corner(posterior, [-1, AWKWARD])[1, 0].get_xlabel() == "bin [1000, 1e+04)"
    with pytest.raises(ju.InputError, match="neither"):
        plot.trace(posterior, [4])


def test_responses_and_binnings():
    np.testing.assert_allclose(plot.response(RESPONSE).collections[0].get_array().filled(0), RESPONSE.matrix)
    assert plot.response(ju.Response(scipy.sparse.eye(40_000, 10_000))).collections[0].get_array().size <= 500**2
    features = np.random.default_rng(0).uniform(size=(2000, 2))
    grid = ju.Grid([0, 0.2, 1], [0, 0.5, 0.6, 1], labels=[AWKWARD, "y"])
    cells = plot.binning(grid, features).collections[0].get_array()
    np.testing.assert_allclose(cells.T.ravel(), grid.count(features))
    tree = ju.TreeBinning.fit(features, features.sum(axis=1), leaves=8)
    assert len(np.unique(plot.binning(tree).collections[0].get_array())) == tree.size
    shares = plot.tree_estimate(tree, features, features.sum(axis=1)).collections[0].get_array()
    np.testing.assert_allclose(shares.sum(axis=0).compressed(), 1)
    with pytest.raises(ju.InputError, match="two features"):
        plot.binning(ju.Grid(EDGES))


def test_coverage_of_toys():
    study = ju.toys(RESPONSE, TRUTH, 50, using=ju.iterative_bayes)
    np.testing.assert_allclose(study.plot(label=AWKWARD).lines[-1].get_ydata(), study.coverage)


def texts_of(ax):
    ax.figure.draw_without_rendering()
    return " ".join(text.get_text() for text in ax.figure.findobj(Text) if text.get_visible())


@pytest.mark.parametrize("draw", ["spectrum", "correlations", "residuals", "breakdown", "pulls", "impacts"])
def test_the_assumption_stays_under_the_callers_title(fitted, draw):
    ax = getattr(plot, draw)(replace(fitted, labels=fitted.labels._replace(assume="smooth")))
    ax.set_title("mine")
    assert "assumes a smooth spectrum" in texts_of(ax)


def test_an_open_bin_shows_its_events_or_its_density_and_a_histogram_is_a_theory():
    result = estimate(ju.Grid([0, 100, 300, np.inf]), [50, 40, 30])
    theory = hist.Hist(hist.axis.Variable([0, 100, 300, np.inf]), data=[25, 20, 15])
    ax = result.plot(theory)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[50, 50], [200, 40], [400, 30]])
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), 2)
    assert "∞" in texts_of(ax) and "500" not in texts_of(ax)
    for ax in (result.plot(density=True), result.density().plot()):
        np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.5, 0.2, 0.15])


def test_slices_are_series_or_panels_or_a_map():
    result = estimate(ju.Slices([0, 1, 2], [[0, 1, 2, 3], [0, 2]], labels=[AWKWARD, "pT"]), TRUTH)
    assert legend_of(result.plot()) == [f"{AWKWARD} in [0, 1)", f"{AWKWARD} in [1, 2)"]
    first, second = plot.slices(result, TRUTH, density=True)
    np.testing.assert_allclose(first.lines[0].get_ydata(), TRUTH[:3])
    np.testing.assert_allclose(second.lines[0].get_xydata(), [[1, TRUTH[3] / 2]])
    many = estimate(ju.Slices(np.arange(8), [[0, 1, 2]] * 6 + [[0, 1]]), np.arange(1, 14))
    np.testing.assert_allclose(many.plot().collections[0].get_array().filled(0).T.ravel(), [*range(1, 14), 0])


def test_150_sources_fit_on_a_page():
    sizes = np.random.default_rng(0).permutation(np.geomspace(0.1, 1e-4, 150))
    names = [f"{AWKWARD} effective nuisance parameter of the jet energy scale {k}" for k in range(150)]
    systematics = [*map(ju.Systematic.rate, names, sizes), ju.Systematic.normalisation("free")]
    model = ju.Model(ju.Response(np.eye(3, 2)), background=[10, 10, 100], systematics=systematics)
    fit = ju.fit(model, [1e4, 4e3, 121])
    assert len(str(fit).splitlines()) < 30 and "nuisance free" in str(fit)
    parts, pulls, impacts = plot.breakdown(fit), plot.pulls(fit), plot.impacts(fit, 0)
    total, *drawn = (patch.get_data().values for patch in parts.patches)
    np.testing.assert_allclose(sum(np.square(drawn)), total**2)
    assert legend_of(parts)[-1] == "144 others" and "free: 1.210 ± 0.110" in texts_of(pulls)
    bars = [bar.get_width() for bar in impacts.patches]
    np.testing.assert_allclose(bars, -np.sort(sizes)[:-21:-1] * fit.values[0] / fit.errors[0], rtol=1e-6)
    assert impacts.get_yticklabels()[0].get_text().endswith(f"scale {sizes.argmax()}")
    for ax in (parts, pulls, impacts):
        ax.figure.draw_without_rendering()
        assert (ax.figure.get_size_inches() < (8, 11)).all() and ax.get_position().width > 0.35
        rows = [label.get_window_extent() for label in ax.get_yticklabels()]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(rows))


def test_an_effective_area_and_the_weights_of_a_systematic():
    area = ju.effective_area([0.5] * 4 + [1.5] * 4, [0, 1, 2], 100, detected=np.array([1, 0, 0, 0, 1, 1, 1, 0], bool))
    np.testing.assert_allclose(plot.effective_area(area).lines[0].get_ydata(), [25, 75])
    systematic = ju.Systematic.from_slopes(AWKWARD, [1, -2], nominal=1, prior=ju.Uniform(0.9, 1.2))
    curves = np.array(plot.systematic_weights(systematic).collections[0].get_segments())
    np.testing.assert_allclose(curves[:, [0, -1]], [[[0.9, 0.9], [1.2, 1.2]], [[0.9, 1.2], [1.2, 0.6]]])
    with pytest.raises(ju.InputError, match="does not weight the signal"):
        plot.systematic_weights(ju.Systematic.background("top", 0.1))


@pytest.mark.parametrize("labels", [None, ("energy", "cos(zenith)")])
@pytest.mark.parametrize("order", [1, -1])
def test_the_power_falls_on_the_energy_whichever_axis_it_is(labels, order):
    grid = ju.Grid(*([1, 100, 1e4], [-1, 0, 1])[::order], labels=labels and labels[::order])
    ax = plot.spectrum(ju.Estimate(np.ones(4), 0.01 * np.eye(4), grid, "given"), power=2.7, density=False)
    heights = np.array([line.get_ydata() for line in ax.lines])
    np.testing.assert_allclose(heights.T if order == 1 else heights, [[10**2.7, 1000**2.7]] * 2)


def test_theories_with_bands_their_ratios_and_inner_bars():
    sources = {"statistical": np.diag(0.36 * TRUTH), "lumi": np.diag(0.64 * TRUTH)}
    result = replace(estimate(ju.Grid(EDGES), TRUTH), record=Record(linearisation=Linearisation(sources)))
    theories = {"LO": 0.5 * TRUTH, AWKWARD: 2 * TRUTH}
    ax = result.plot(theories, bands={"LO": (0.4 * TRUTH, 0.7 * TRUTH)}, ratio_to="data", statistical=True)
    assert legend_of(ax) == ["unfolded", "LO", AWKWARD]
    caps = ax.collections[1].get_offsets()[:, 1].reshape(2, -1)
    np.testing.assert_allclose(caps, TRUTH + 0.6 * np.outer([-1, 1], TRUTH**0.5), rtol=1e-5)
    line, band, other = (patch.get_data() for patch in ax.figure.axes[1].patches)
    np.testing.assert_allclose(
        np.transpose([line.values, band.baseline, band.values, other.values]), [[0.5, 0.4, 0.7, 2]] * 4
    )
    np.testing.assert_allclose(result.plot(theories).figure.axes[1].lines[0].get_ydata(), 2)
    for wrong in ({"bands": {"NLO": (0, 1)}}, {"ratio_to": "NLO"}):
        with pytest.raises(ju.InputError, match="NLO"):
            result.plot(theories, **wrong)


def test_observables_with_other_axes_get_panels_and_ranges():
    plane = ju.Grid([0, 1, 2], [0, 3], labels=["y", "m"], units=["cm2", None])
    result = estimate(Stacked({"a": ju.Grid([0, 1e4, np.inf], labels=["pT"], units=["GeV"]), "b": plane}), TRUTH)
    axes = result.plot(2 * TRUTH).figure.axes
    assert [ax.get_title() for ax in axes[:3]] == ["a", "b, y in [0, 1) cm$^{2}$", "b, y in [1, 2) cm$^{2}$"]
    assert [ax.get_xlabel() for ax in axes[3:]] == ["pT (GeV)", "m", "m"]
    np.testing.assert_allclose(np.concatenate([ax.lines[0].get_ydata() for ax in axes[3:]]), 0.5)
    assert plot.correlations(result).get_yticklabels()[1].get_text() == "a [10000, ∞)"


def test_the_style_of_a_paper(fitted):
    result = replace(fitted, labels=fitted.labels._replace(assume="smooth"))
    with plot.style(stamp=False, arrows=False, math=True), plt.rc_context({"font.size": 20}):
        ax = result.plot(xlabel="$p_T$")
    assert ax.get_xlabel() == "$p_T$" and "assumes" not in texts_of(ax) and ax.figure.get_figwidth() > 12
    np.testing.assert_allclose(ax.lines[0].get_ydata(), fitted.values)
    assert "assumes" in texts_of(result.plot())


def test_pulls_leave_out_what_did_not_move():
    systematics = [ju.Systematic.rate("unseen", 0.1), ju.Systematic.background("seen", 0.1)]
    fit = ju.fit(
        ju.Model(ju.Response(np.eye(3, 2)), background=[10, 10, 100], systematics=systematics), [1e4, 4e3, 121]
    )
    ax = plot.pulls(fit)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["seen"]
    assert ax.containers[0][0].get_xdata() == pytest.approx(fit.pulls["seen"])


def test_no_tick_runs_into_the_sign_of_an_open_bin():
    def result(edges):
        return ju.Estimate(np.ones(len(edges) - 1), np.eye(len(edges) - 1), ju.Grid(edges), "given")

    ax = ju.join({"open": result([0, 2, 4, 6.1, 8.1, np.inf]), "closed": result([0, 3, 6, 10])}).plot()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "2", "4", "6", "8", "∞"]


def test_an_empty_reco_bin_under_a_background_has_a_modest_residual():
    response = ju.Response([[0.8, 0.1], [0.2, 0.4], [0.0, 0.5]], [0, 1, 2])
    result = ju.unfold(response, [80, 12, 0], [2, 2, 2])
    assert result.values[-1] == 0 and -3 < plot.residuals(result).patches[-1].get_data().values[-1] < -1
