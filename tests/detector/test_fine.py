"""Fine bins and shells, for every way of making and combining responses."""

import hist
import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core.sparse import dense

EDGES = np.geomspace(1, 100, 6)
RECO = np.geomspace(0.7, 150, 13)
BINNINGS = {
    "one axis": ju.Grid([0, 1, 2, 3]),
    "open": ju.Grid([0, 1, 2, np.inf]),
    "grid": ju.Grid([0, 1, 2, 3], [0, 1, 2, 4]),
    "slices": ju.Slices([0, 1, 2, 3], [[0, 1, 2, 4], [0, 2, 3], [0.5, 2, np.inf]]),
}


def power_law_events(count=200_000, seed=0):
    """From E^-2 between 0.3 and 300."""
    random = np.random.default_rng(seed)
    true = 1 / random.uniform(1 / 300, 1 / 0.3, count)
    return true, true * random.lognormal(0, 0.3, count), random.uniform(size=count) < 0.6 * true / (true + 2)


def build(bins, count=30_000, seed=0, selected_only=False):
    random = np.random.default_rng(seed)
    true = random.exponential(1, (count, bins.ndim)) - 0.4
    reco = true + random.normal(0, 0.4, true.shape)
    weights = random.uniform(0.5, 2, count)
    detected = random.uniform(size=count) < 0.7
    reco_bins = [np.linspace(-1, 4, 6)] * bins.ndim
    if not selected_only:
        return ju.Response.from_events(true, reco, bins, reco_bins, weights, detected)
    selected = true[detected], reco[detected], bins, reco_bins, weights[detected]
    return ju.Response.from_events(*selected, generated=bins.count(true, weights))


def assert_consistent(response, merges_back=True):
    """The fine response merges back to the coarse one, and the shells of both add up to their rows."""
    fine = response.fine
    members = dense(response.true_bins.overlap(fine.true_bins))
    assert fine.shape[1] > response.shape[1]
    np.testing.assert_allclose(members @ fine.simulated, response.simulated)
    if merges_back:
        np.testing.assert_allclose(fine.matrix * fine.simulated @ members.T, response.matrix * response.simulated)
        variance = fine.variance * fine.simulated**2 @ members.T
        np.testing.assert_allclose(variance, response.variance * response.simulated**2)
    for each in (response, fine):
        outside = each.outside
        scale = (outside.anchors @ each.simulated)[:, None]
        rows = outside.shells.row == np.arange(len(outside.names))[:, None]
        np.testing.assert_allclose(rows @ outside.shells.counts, outside.columns * scale)
        np.testing.assert_allclose(rows @ outside.shells.variance, outside.variance * scale**2)


@pytest.mark.parametrize("selected_only", [False, True])
@pytest.mark.parametrize("name", BINNINGS)
def test_fine_bins_merge_back_exactly(name, selected_only):
    response = build(BINNINGS[name], selected_only=selected_only)
    assert_consistent(response)
    assert (response.fine.simulated > 0).all() and (response.fine.efficiency <= 1 + 1e-12).all()
    whole = build(BINNINGS[name])
    np.testing.assert_allclose(response.matrix, whole.matrix)
    ratios = response.fine.simulated / whole.fine.simulated
    assert np.abs(ratios - 1)[whole.fine.simulated > 500].max() < 0.15


def test_a_thin_cell_of_a_grid_hands_its_column_to_its_parts():
    response = build(BINNINGS["grid"], count=5000)
    members = dense(response.true_bins.overlap(response.fine.true_bins)) > 0
    assert members[8].sum() > 1 and np.ptp(response.fine.matrix[:, members[0]], axis=1).max() > 0.1
    for column in response.fine.matrix.T[members[8]]:
        np.testing.assert_allclose(column, response.matrix[:, 8])


@pytest.mark.parametrize(("shape", "fine"), [((256,), 1024), ((512,), 1024), ((4, 4), 256), ((16, 16), 1024)])
def test_the_number_of_fine_bins(shape, fine):
    true = np.random.default_rng(0).uniform(size=(60_000, len(shape)))
    response = ju.Response.from_events(true, true[:, 0], [np.linspace(0, 1, n + 1) for n in shape], [0, 1])
    assert response.fine.shape[1] == fine


def test_generated_totals_on_fine_bins():
    true, reco, detected = power_law_events()
    power_law = ju.GeneratedPowerLaw(2, (0.3, 300), len(true))
    finer = hist.Hist(hist.axis.Variable(np.geomspace(100**-0.2, 100, 49))).fill(true)

    def fine(generated):
        return ju.Response.from_events(true[detected], reco[detected], EDGES, RECO, generated=generated).fine

    edges = np.geomspace(1, 100, 21)
    exact = -np.diff(1 / edges) * len(true) / (1 / 0.3 - 1 / 300)
    np.testing.assert_allclose(fine(power_law).simulated, exact)
    np.testing.assert_allclose(fine(power_law.totals(EDGES)).simulated, exact)
    np.testing.assert_allclose(fine(finer).simulated, np.histogram(true, edges)[0])
    with pytest.raises(ju.InputError, match="generated has other bin edges"):
        fine(finer[::3j])


def test_generated_parts_never_fall_below_the_selected_events():
    true = np.concatenate([np.linspace(0, 3, 600, endpoint=False), np.full(100, 1.1)])
    fine = ju.Response.from_events(true, true, [0, 1, 2, 3], [0, 3], generated=[320, 320, 320]).fine
    assert fine.simulated[4] == 150 and fine.simulated[4:8].sum() == pytest.approx(320) and fine.efficiency.max() == 1


def test_shells_double_in_the_logarithm_and_equal_numpy_histograms():
    true, reco, detected = power_law_events()
    shells = ju.Response.from_events(true, reco, EDGES, RECO, detected=detected).outside.shells
    step = 100 ** (1 / 20)
    below = np.histogram2d(true[detected], reco[detected], (step ** -np.array([7.0, 3, 1, 0]), RECO))[0][::-1]
    np.testing.assert_array_equal(shells.counts[shells.row == 0], below)
    np.testing.assert_allclose(shells.positions[shells.row == 0, 0], step ** -np.array([0.5, 2, 5]))
    assert (shells.positions[shells.row == 1] > 100).all() and (shells.counts.sum(axis=1) >= 10).all()


def test_shells_of_a_grid_and_of_the_same_bins_as_slices_agree():
    grid = BINNINGS["grid"]
    response = build(grid)
    shells = response.outside.shells
    jax.tree.map(np.testing.assert_allclose, shells, build(ju.Slices(grid.axes[0], [grid.axes[1]] * 3)).outside.shells)
    lowest = shells.positions[shells.row == 0]
    assert set(lowest[:, 1]) == {0.5, 1.5, 3} and set(lowest[:, 0]) == {-0.125, -0.5}
    enough = shells.counts.sum(axis=1) ** 2 >= 10 * shells.variance.sum(axis=1)
    assert (enough | (np.bincount(shells.row)[shells.row] == 1)).all()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("one axis", ju.Grid([0.5, 1, 2])),
        ("open", ju.Grid([1, np.inf])),
        ("grid", ju.Grid([0, 2, 3], [1, 2, 4])),
        ("grid", ju.Slices([0, 1, 3], [[0, 1, 4], [0, 2]])),
        ("slices", ju.Slices([0, 1, 2], [[1, 4], [0, 2]])),
    ],
)
def test_rebinning_keeps_fine_bins_and_makes_shells_of_what_is_cut_off(old, new):
    rebinned = build(BINNINGS[old]).rebin(new)
    anew = build(new)
    assert_consistent(rebinned)
    np.testing.assert_allclose(rebinned.matrix, anew.matrix)
    np.testing.assert_allclose(rebinned.outside.shells.counts.sum(axis=0), anew.outside.shells.counts.sum(axis=0))
    assert (new.index(rebinned.outside.shells.positions) == -1).all()


def test_rebinning_thousands_of_bins_keeps_a_few_fine_ones():
    edges = np.linspace(0, 3, 3001)
    rebinned = ju.Response(np.full((1, 3000), 0.5), edges, simulated=np.ones(3000)).rebin([1, 2, 3])
    np.testing.assert_allclose(rebinned.fine.true_bins.edges, np.linspace(1, 3, 9))
    assert rebinned.outside.shells.counts.sum() == pytest.approx(500)


@pytest.mark.parametrize("name", ["one axis", "grid", "slices"])
def test_joined_data_sets_keep_fine_bins_shells_and_exposures(name):
    bins = BINNINGS[name]
    thin = build(bins, count=600, seed=1)
    rich = build(bins)
    control = ju.Response(np.zeros((2, bins.size)))
    exposures = {"control": 1, "thin": 2, "rich": 5}
    joined = ju.Response.join_datasets({"control": control, "thin": thin, "rich": rich}, exposures)
    assert_consistent(joined, merges_back=False)
    assert joined.exposures.tolist() == joined.fine.exposures.tolist() == [1, 2, 5] and rich.exposures is None
    assert joined.efficiency.max() > 1 and not joined.fine.matrix[:2].any()
    rows = joined.reco_bins.slices
    np.testing.assert_allclose(joined.fine.matrix[rows["rich"]], 5 * rich.fine.matrix)
    np.testing.assert_allclose(
        joined.fine.matrix[rows["thin"]] @ joined.fine.simulated, 2 * thin.matrix @ thin.simulated
    )
    assert joined.rebin(bins).exposures.tolist() == [1, 2, 5]
    assert set(joined.rebin(bins).outside.names) == set(joined.outside.names)


def test_joined_species_keep_fine_bins_and_shells():
    reco = np.linspace(-1, 4, 6)
    plain = ju.Response(np.full((5, 2), 0.1), None, reco, [3, 4])
    line = build(BINNINGS["one axis"])
    true = np.random.default_rng(1).uniform(-0.5, 2, (5000, 2))
    plane = ju.Response.from_events(true, true.sum(axis=1), [[0, 1, 2], [0, 2]], reco)
    species = {"line": line, "plane": plane}
    assert_consistent(ju.Response.join_species(species))
    joined = ju.Response.join_species({"plain": plain, **species})
    assert [part.size for part in joined.fine.true_bins.species] == [2, 12, 32]
    shells = joined.fine.outside.shells
    assert [joined.outside.names[row].split()[0] for row in shells.row] == [["", *species][k] for k in shells.part]
    np.testing.assert_array_equal(shells.positions[shells.part == 1, :1], line.outside.shells.positions)


@pytest.mark.parametrize(
    "bins",
    [
        ju.Grid([-np.inf, 0, 1, 2, np.inf]),
        ju.Grid([0, 1, 2, np.inf], [-np.inf, 0, 1, 2]),
        ju.Slices([0, 1, 2, np.inf], [[0, 1, 2, np.inf], [-np.inf, 0, 1, 2], [0, 1, 3]]),
    ],
    ids=["one axis", "grid", "slices"],
)
def test_open_bins_have_fine_bins(bins):
    response = build(bins)
    is_open = np.isinf(bins.widths)
    joined = ju.Response.join_datasets({"a": build(bins, 300), "b": response}, {"a": 1, "b": 2})
    for each in response, response.rebin(bins), joined:
        members = dense(bins.overlap(each.fine.true_bins))
        assert (members @ np.isfinite(each.fine.true_bins.widths))[is_open].min() > 0
        np.testing.assert_allclose(members @ each.fine.simulated, each.simulated)
    selected = build(bins, selected_only=True).fine
    np.testing.assert_allclose(selected.efficiency @ selected.simulated, response.efficiency @ response.simulated)
    # The slope inside them moves events, and makes none.
    every = np.linspace(-4, 12, 5).repeat(bins.ndim).reshape(5, -1).T
    true = np.random.default_rng(0).exponential(1, (20_000, bins.ndim)) - 0.4
    model = ju.Model(ju.Response.from_events(true, np.minimum(true, 11), bins, list(every)))
    slopes = {name: 1.0 for name in model.nuisance_names if name.endswith("slope")}
    nominal, steeper = (model.fold(model.response.simulated, xi) for xi in (None, slopes))
    assert steeper.sum() == pytest.approx(nominal.sum(), rel=1e-4) and abs(steeper - nominal).max() > 10
