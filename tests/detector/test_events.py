import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core.sparse import Sparse
from jaxunfold.detector.events import ResponseBuilder

TRUE_EDGES, RECO_EDGES = np.geomspace(0.3, 5, 7), np.linspace(0, 6, 11)


def simulate(count, seed=0):
    random = np.random.default_rng(seed)
    true = random.lognormal(0, 0.8, count)
    detected = random.uniform(size=count) < 0.7
    reco = np.where(detected, true * random.lognormal(0, 0.2, count), np.nan)
    return true, reco, random.uniform(0.5, 2, count), detected


def build(true, reco, weights, detected, **options):
    return ju.Response.from_events(true, reco, TRUE_EDGES, RECO_EDGES, weights, detected, **options)


def test_matrix_and_variances_equal_numpy_histograms():
    true, reco, weights, detected = simulate(150_000)
    coarse = build(true, reco, weights, detected)
    assert coarse.fine.shape == (10, 24)
    np.testing.assert_allclose(coarse.fine.true_bins.edges, np.geomspace(0.3, 5, 25))
    for response in (coarse, coarse.fine):
        edges = response.true_bins.edges
        sums, squares = (
            np.histogram2d(reco[detected], true[detected], (RECO_EDGES, edges), weights=weights[detected] ** k)[0]
            for k in (1, 2)
        )
        generated, generated_squares = (np.histogram(true, edges, weights=weights**k)[0] for k in (1, 2))
        np.testing.assert_allclose(response.simulated, generated)
        np.testing.assert_allclose(response.matrix, sums / generated)
        np.testing.assert_allclose(response.variance, squares / generated**2)
        np.testing.assert_allclose(response.generated_variance, generated_squares / generated**2)
        outside = response.outside
        folded = response.matrix @ generated + (outside.anchors @ generated) @ outside.columns
        np.testing.assert_allclose(folded, np.histogram(reco[detected], RECO_EDGES, weights=weights[detected])[0])
        assert outside.names == ("underflow", "overflow")
        np.testing.assert_array_equal(outside.anchors, np.eye(len(generated))[[0, -1]])


def test_overflow_and_lost_events_lower_the_efficiency_and_an_empty_bin_is_a_zero_column():
    reco = [0.5] * 7 + [9, np.nan, np.nan]
    response = ju.Response.from_events([0.5] * 10, reco, [0, 1, 2], [0, 1], detected=[1] * 8 + [0] * 2)
    np.testing.assert_allclose(response.efficiency, [0.7, 0])
    assert response.outside is None and response.fine is None


def test_negative_weights_add_up_and_a_negative_cell_is_named():
    response = ju.Response.from_events([0.5] * 3, [0.5] * 3, [0, 1], [0, 1], [1, 1, -1])
    assert (response.simulated[0], response.matrix[0, 0], response.variance[0, 0]) == (1, 1, 3)
    with pytest.warns(ju.UnfoldingWarning, match=r"cell \(1, 0\)"):
        response = ju.Response.from_events([0.5] * 3, [0.5, 1.5, 9], [0, 1], [0, 1, 2], [4, -1, 3])
    np.testing.assert_allclose(response.matrix[:, 0], [0.5, 0])
    with pytest.raises(ju.InputError, match="less than zero in true bin 0"):
        ju.Response.from_events([0.5] * 2, [0.5] * 2, [0, 1], [0, 1], [1, -2])


def test_chunks_give_the_response_of_all_events():
    events = simulate(9000)
    builder = ResponseBuilder(TRUE_EDGES, RECO_EDGES)
    for part in (slice(0, 0), slice(0, 100), slice(100, None)):
        builder.add(*(column[part] for column in events))
    jax.tree.map(np.testing.assert_allclose, builder.response(), build(*events))


def test_selected_events_with_generated_totals():
    true, reco, weights, detected = events = simulate(9000)
    selected = true[detected], reco[detected], weights[detected], None
    response, whole = build(*selected, generated=ju.Grid(TRUE_EDGES).count(true, weights)), build(*events)
    for field in ("matrix", "variance", "generated_variance", "simulated"):
        np.testing.assert_allclose(getattr(response, field), getattr(whole, field))
    with pytest.raises(ju.InputError, match="generated must hold at least"):
        build(*selected, generated=np.ones(6))


def test_thin_bins_are_split_less():
    true = np.concatenate([np.linspace(k, k + 1, n, endpoint=False) for k, n in enumerate([400, 30, 5])])
    fine = ju.Response.from_events(true, true, [0, 1, 2, 3], [0, 3]).fine
    np.testing.assert_allclose(fine.true_bins.edges, [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])


@pytest.mark.parametrize("bins", [4, 70])
def test_two_dimensions_dense_and_sparse(bins):
    random = np.random.default_rng(0)
    true = random.uniform([-0.1, 0], [1, 1.1], (40_000, 2))
    reco = true + random.normal(0, 0.02, true.shape)
    axes = [np.linspace(0, 1, bins + 1)] * 2
    response = ju.Response.from_events(true, reco, ju.Grid(*axes, labels=["x", "y"]), axes)
    assert isinstance(response.matrix, Sparse) == isinstance(response.variance, Sparse) == (bins == 70)
    inside = (true[:, 0] >= 0) & (true[:, 1] <= 1)
    folded = response.matrix @ response.simulated
    np.testing.assert_allclose(folded, np.histogramdd(reco[inside], axes)[0].ravel())
    outside = response.outside
    assert outside.names == ("x underflow", "y overflow")
    anchors = outside.anchors.reshape(2, bins, bins)
    assert anchors[0, 0].sum() == anchors[0].sum() > 0 and anchors[1, :, -1].sum() == anchors[1].sum() > 0
    beyond = (outside.anchors @ response.simulated) @ outside.columns
    np.testing.assert_allclose(beyond, np.histogramdd(reco[~inside], axes)[0].ravel())


def test_gradients_reach_the_event_weights():
    true, reco, weights, detected = simulate(500)

    def figure(weights, reco=reco):
        response = build(true, reco, weights, detected)
        return (response.matrix**2).sum() + response.variance.sum() + response.outside.columns.sum()

    step = 1e-6 * np.random.default_rng(1).normal(size=500)
    value, gradient = jax.jit(jax.value_and_grad(figure))(weights, reco)
    assert value == pytest.approx(figure(weights))
    assert gradient @ step == pytest.approx((figure(weights + step) - figure(weights - step)) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reco": [0.5, np.nan]}, "reco must be finite.*event 1.*detected"),
        ({"true": [np.inf, 0.5]}, "true must be finite"),
        ({"weights": [1, np.nan]}, "weights must be finite"),
        ({"weights": [1]}, "weights must have one value"),
        ({"reco": [0.5]}, "same events"),
        ({"detected": [0, 2]}, "boolean mask"),
        ({"reco": [500, 500]}, "units"),
        ({"true": [], "reco": []}, "no detected event"),
    ],
)
def test_bad_events_are_refused(changes, message):
    good = {"true": [0.5, 0.5], "reco": [0.5, 0.5], "true_bins": [0, 1], "reco_bins": [0, 1]}
    with pytest.raises(ju.InputError, match=message):
        ju.Response.from_events(**good | changes)


def test_effective_area_has_binomial_errors():
    true, detected = np.repeat([0.5, 1.5], 100), np.arange(200) % 100 < np.repeat([20, 100], 100)
    for area in (
        ju.effective_area(true, [0, 1, 2], 50.0, detected=detected),
        ju.effective_area(true[detected], [0, 1, 2], 50.0, generated=[100, 100]),
    ):
        np.testing.assert_allclose(np.asarray(area), [10, 50])
        np.testing.assert_allclose(area.errors, [50 * np.sqrt(0.2 * 0.8 / 100), 0], atol=1e-6)
    with pytest.raises(ju.InputError, match="`detected` or `generated`"):
        ju.effective_area(true, [0, 1, 2], 50.0)


def test_reco_weights_fill_the_matrix_and_true_weights_its_denominator():
    true, reco, weights, detected = simulate(9000)
    at_reco = np.where(detected, weights * (1 + 0.1 * true), np.nan)
    response = build(true, reco, weights, detected, reco_weights=at_reco)
    sums, squares = (
        np.histogram2d(reco[detected], true[detected], (RECO_EDGES, TRUE_EDGES), weights=at_reco[detected] ** k)[0]
        for k in (1, 2)
    )
    generated = np.histogram(true, TRUE_EDGES, weights=weights)[0]
    np.testing.assert_allclose(response.simulated, generated)
    np.testing.assert_allclose([response.matrix, response.variance], [sums / generated, squares / generated**2])
    same = build(true, reco, weights, detected, reco_weights=weights)
    jax.tree.map(np.testing.assert_allclose, same, build(true, reco, weights, detected))


def test_fakes_scale_with_the_signal():
    true, reco, weights, detected = simulate(9000)
    fake = np.arange(9000) % 5 == 0
    response = build(
        np.where(fake, np.nan, true), reco, np.where(fake, np.nan, weights), detected, reco_weights=weights
    )
    real = build(*(column[~fake] for column in (true, reco, weights, detected)))
    np.testing.assert_allclose(response.matrix, real.matrix)
    outside = response.outside
    assert outside.names == ("underflow", "overflow", "fakes") and outside.uncertainty.tolist() == [0.5, 0.5, 0]
    assert outside.anchors[2].all() and response.fine.outside.anchors[2].all() and 2 not in outside.shells.row
    counts = 3 * np.histogram(reco[detected], RECO_EDGES, weights=weights[detected])[0]
    np.testing.assert_allclose(ju.fit(ju.Model(response), counts).values, 3 * response.simulated, rtol=1e-5)
    rebinned = build(np.where(fake, np.nan, true), reco, weights, detected, fakes_uncertainty=0.2).rebin(TRUE_EDGES[1:])
    assert dict(zip(rebinned.outside.names, rebinned.outside.uncertainty, strict=True))["fakes"] == 0.2
    np.testing.assert_allclose(3 * ju.Model(rebinned).fold(rebinned.simulated), counts)


@pytest.mark.parametrize("method", ["unfold", "fit", "bayes"])
def test_fakes_follow_the_signal_of_their_reco_bin(method):
    random = np.random.default_rng(0)
    true = random.uniform(0, 5, 400_000)
    reco = random.normal(true, 0.2)
    fake = random.random(len(true)) < 0.2
    edges = np.linspace(0, 5, 6)
    response = ju.Response.from_events(np.where(fake, np.nan, true), reco, edges, np.linspace(0, 5, 16))
    nature = 1.15 - 0.107 * true
    counts = np.histogram(reco, response.reco_bins.edges, weights=nature)[0]
    methods = {"unfold": ju.unfold, "bayes": ju.iterative_bayes, "fit": lambda own, n: ju.fit(ju.Model(own), n)}
    truth = np.histogram(true[~fake], edges, weights=nature[~fake])[0]
    # Only unfold follows the slope inside the outermost bins, which sets their efficiency.
    inner = slice(None) if method == "unfold" else slice(1, -1)
    np.testing.assert_allclose(methods[method](response, counts).values[inner], truth[inner], rtol=0.005)


def test_the_fakes_uncertainty_scales_the_fakes_alone():
    true, reco, weights, detected = simulate(9000)
    true = np.where(np.arange(9000) % 5 == 0, np.nan, true.clip(TRUE_EDGES[0], TRUE_EDGES[-1]))
    response = build(true, reco, weights, detected, fakes_uncertainty=0.2)
    fakes = np.histogram(reco[detected & np.isnan(true)], RECO_EDGES, weights=weights[detected & np.isnan(true)])[0]
    up, nominal = (ju.Model(response).fold(response.simulated, {"fakes": xi}) for xi in (1, 0))
    np.testing.assert_allclose(up - nominal, np.expm1(0.2) * fakes, atol=1e-9)


def test_an_efficiency_a_little_above_one_is_accepted_from_events():
    true = np.linspace(0, 1, 10_200)
    for response in (
        ju.Response.from_events(true, true, [0, 1], [0, 1], generated=[10_000]),
        ju.Response.from_events(true, true, [0, 1], [0, 1], reco_weights=np.full(10_200, 1.02)),
        ju.Response.from_migrations([[10_200]], [10_000]),
    ):
        np.testing.assert_allclose((response.fine or response).efficiency, 1.02)
        fit = ju.fit(ju.Model(response), [510])
        assert fit.values[0] == pytest.approx(500) and fit.errors[0] == pytest.approx(510**0.5 / 1.02, rel=0.05)


@pytest.mark.parametrize("bins", [ju.Grid([0, 1, 2], [0, np.inf]), ju.Slices([0, 1, 2], [[0, 1, 3], [0, np.inf]])])
def test_traced_truth_gives_the_same_response(bins):
    true = np.random.default_rng(0).uniform(-0.5, 3.5, (300, 2))
    reco = true + 0.6
    true[::7, 1] = np.nan

    def folded(true):
        response = ju.Response.from_events(true, reco, bins, bins)
        return response.matrix, (response.outside.anchors @ response.simulated) @ response.outside.columns

    jax.tree.map(np.testing.assert_allclose, jax.jit(folded)(true), folded(true))
    assert folded(true)[1].sum() == np.sum((bins.index(np.nan_to_num(true, nan=-1)) < 0) & (bins.index(reco) >= 0))
