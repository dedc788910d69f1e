"""Unfolding without bins. All cases have the same shapes, so that they share their compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import scipy.interpolate

import jaxunfold as ju
from jaxunfold.methods.reweight.basis import CORE, uniform_splines
from jaxunfold.solver import chunks

SIZE = 12_000
DATA = 3_000
EDGES = [-np.inf, -1, -0.3, 0.3, 1, np.inf]
RANDOM = np.random.default_rng(0)
TRUE = RANDOM.normal(size=(SIZE, 2))
NOISE = RANDOM.normal(size=(SIZE, 2))
NATURE = RANDOM.normal([0.2, 0], [1, 0.9], (DATA, 2))
MEASURED = NATURE + 0.3 * RANDOM.normal(size=(DATA, 2))


def named(events):
    return {"x": events[:, 0], "y": events[:, 1]}


SIMULATION = ju.Simulation(named(TRUE), named(TRUE + 0.3 * NOISE))


def counted(values, weights=None):
    return np.histogram(values, EDGES, weights=weights)[0]


def assert_agrees(result, truth, sigmas=2.5):
    assert result.converged and (abs(result.values - truth) < sigmas * result.errors).all()


@pytest.fixture(scope="module")
def weights():
    return ju.reweight(SIMULATION, named(MEASURED))


@pytest.fixture(scope="module")
def varied():
    shifted = [SIMULATION.replace(reco={"x": SIMULATION.reco["x"] + step}) for step in (0.02, -0.02)]
    universes = 1 + 0.03 * np.array([1, -1, 1, -1]) * np.ones((SIZE, 1))
    systematics = [
        ju.Variation("scale", *shifted, group="detector"),
        ju.Variation("efficiency", SIMULATION.replace(reco_weights=np.full(SIZE, 1.05)), group="detector"),
        ju.Variation("spectrum", SIMULATION.replace(weights=np.exp(0.2 * TRUE[:, 0]))),
        ju.Variation("trigger", SIMULATION.replace(reco_weights=universes)),
        ju.Systematic.rate("luminosity", 0.02),
    ]
    return ju.reweight(SIMULATION, MEASURED, systematics=systematics)


def test_the_splines_are_scipys():
    scores = np.linspace(-3, 3, 50)
    place = scores / np.hypot(scores, CORE) * np.hypot(3, CORE) / 3
    expected = scipy.interpolate.BSpline.design_matrix(place.clip(-1, 1), np.arange(-3, 10) / 3 - 1, 3, True)
    np.testing.assert_allclose(uniform_splines(scores, np.array(3.0), 9).T, expected.toarray(), atol=1e-12)


def test_chunks_give_the_sums_and_rows_of_all_events(monkeypatch):
    monkeypatch.setattr(chunks, "SLAB", 4096)
    assert chunks.sum_chunks(lambda k, x: k * x.sum(axis=0), 2.0, TRUE) == pytest.approx(2 * TRUE.sum(axis=0))
    np.testing.assert_array_equal(chunks.map_chunks(jnp.multiply, 2.0, TRUE), 2 * TRUE)


def test_histograms_and_means_are_sums_of_the_weights_and_find_nature(weights):
    result = weights.histogram("x", EDGES)
    np.testing.assert_allclose(result.values, counted(TRUE[:, 0], weights.weights))
    assert_agrees(result, counted(NATURE[:, 0]))
    assert list(result.breakdown()) == ["statistical", "simulation", "hidden variables", "regularisation"]
    np.testing.assert_allclose(sum(result.breakdown().values()), result.covariance)
    assert_agrees(weights.histogram(TRUE.sum(axis=1), EDGES), counted(NATURE.sum(axis=1)))
    mean = weights.mean(TRUE**2)
    np.testing.assert_allclose(mean.values, np.average(TRUE**2, axis=0, weights=weights.weights))
    assert_agrees(mean, [1.04, 0.81])
    assert weights.p_value > 0.01 and "effective" not in repr(weights)


def test_the_errors_of_a_total_and_a_mean_have_their_closed_forms(weights):
    total = weights.histogram("x", [-50, 50]).breakdown()
    # The prior smooths the outermost events, so a little of their variance is called regularisation.
    assert 0.95 * DATA < total["statistical"][0, 0] < DATA < sum(total.values())[0, 0] < 1.1 * DATA
    assert total["simulation"][0, 0] < 0.01 * DATA
    mean = weights.mean("x").breakdown()
    assert mean["statistical"][0, 0] == pytest.approx(1.09 / DATA, rel=0.1)
    # Only the smearing of the simulated events is noise, since their truth is fitted.
    assert mean["simulation"][0, 0] == pytest.approx(0.09 / weights.effective_events, rel=0.3)


def test_joined_estimates_have_their_cross_covariance_even_after_operations_and_saving(weights, tmp_path):
    grid = weights.histogram(("x", "y"), [EDGES, EDGES])
    margins = np.vstack([np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), 2 * np.eye(5))])
    weights.histogram("y", EDGES).scale(2).save(tmp_path / "y.npz")
    both = ju.join({"x": weights.histogram("x", EDGES), "y": ju.load(tmp_path / "y.npz")})
    np.testing.assert_allclose(both.covariance, grid.covariance_of(margins), rtol=1e-8)
    nested = ju.join({"both": both.transform(lambda values: values[:5]), "again": weights.histogram("x", EDGES)})
    np.testing.assert_allclose(np.diag(nested.correlation, 5), 1)
    other = ju.reweight(SIMULATION, MEASURED[::-1] + 0.01).histogram("x", EDGES)
    assert not ju.join({"x": both.select("x"), "other": other}).breakdown()["statistical"][:5, 5:].any()


def test_toys_scatter_as_the_errors_say(weights):
    observables = {"x": EDGES, "sum": (TRUE.sum(axis=1), [-np.inf, 0, np.inf])}
    study = ju.toys(weights, lambda true: 1 + 0.2 * np.tanh(true["y"]), 40, simulation=True, observables=observables)
    np.testing.assert_allclose(study.truth[:5], counted(TRUE[:, 0], weights.weights * (1 + 0.2 * np.tanh(TRUE[:, 1]))))
    parts = weights.histogram("x", EDGES).breakdown()
    expected = np.diag(parts["statistical"] + parts["simulation"]) ** 0.5
    assert (study.spread[:5] / expected).mean() == pytest.approx(1, abs=0.15)
    assert not study.failures and study.coverage.min() > 0.55 and abs(study.bias_in_errors).max() < 0.5


def test_validate_passes_the_right_response_and_fails_another(weights, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxunfold.validation.validate.LEAST_TOYS", 4)
    report = ju.validate(weights, independent=ju.Simulation(NATURE, MEASURED), stresses={"own": weights.weights})
    status = {check.name: check.status for check in report.checks}
    assert {status[name] for name in ("convergence", "goodness of fit", "closure", "overlap", "basis")} == {"pass"}
    assert list(report.studies) == ["nominal", "tilt", "bump", "own"]
    report.save(tmp_path / "report.html")
    assert "stress: bump" in (tmp_path / "report.html").read_text()
    assert "closure" in ju.validate(weights, independent=ju.Simulation(NATURE, MEASURED + 0.3)).verdict


def test_systematics_shift_what_they_should(varied):
    total = varied.histogram("x", [-50, 50])
    relative = {name: shift[0] / total.values[0] for name, shift in total.shifts.items()}
    assert relative["efficiency"] == pytest.approx(-0.05, rel=0.02)
    assert relative["luminosity"] == pytest.approx(-0.02, rel=0.02)
    assert total.breakdown()["trigger"][0, 0] ** 0.5 == pytest.approx(DATA * 0.03 * (4 / 3) ** 0.5, rel=0.03)
    mean = varied.mean("x")
    assert mean.shifts["scale"] == pytest.approx(-0.02, rel=0.05)
    # The simulated spectrum is fitted, so another one is no other response.
    assert abs(mean.shifts["spectrum"]) < 0.002
    assert "detector" in mean.breakdown(by="group")


def test_a_prior_s_centre_moves_the_result(weights):
    rate = ju.Systematic.rate("efficiency", 0.1, ju.Normal(2, 1))
    assert ju.reweight(SIMULATION, MEASURED, systematics=rate).weights.sum() == pytest.approx(DATA / 1.2, rel=0.01)


def test_lost_events_negative_weights_and_a_background_leave_the_truth():
    random = np.random.default_rng(1)

    def passes(true):
        return random.random(len(true)) < 0.85 + 0.15 * np.tanh(true[:, 0])

    signs = np.where(random.random(SIZE) < 0.1 + 0.05 * np.tanh(TRUE[:, 1]), -1, 1)
    simulation = SIMULATION.replace(weights=1e-30 * signs, detected=passes(TRUE))
    background = ju.Simulation(None, random.normal(0.5, 1, (3000, 2)), 0.2)
    data = np.vstack([MEASURED[passes(NATURE)], random.normal(0.5, 1, (600, 2))])
    rate = ju.Systematic.background("top rate", 0.1, of="top")
    found = ju.reweight(simulation, data, {"top": background}, rate).histogram("x", EDGES)
    assert_agrees(found, counted(NATURE[:, 0]))
    assert found.shifts["top rate"].sum() == pytest.approx(-60 / 0.89, rel=0.1)


def test_a_background_alone_gives_limits():
    background = ju.Simulation(None, TRUE[:4000] + 0.3 * NOISE[:4000], 0.75)
    found = ju.reweight(SIMULATION, np.random.default_rng(2).normal(0, 1.09**0.5, (DATA, 2)), background)
    result = found.histogram("x", [-50, 0, 50])
    assert result.is_limit.all() and (result.upper_limits > 50).all()


def test_fakes_follow_the_data_and_generated_events_may_come_apart():
    seen = np.arange(SIZE) % 5 > 0
    reco = TRUE + 0.3 * NOISE
    generated = ju.Simulation(TRUE[:4000], None, 3.0, fiducial=TRUE[:4000, 1] < 0.8)
    data = MEASURED[np.arange(DATA) % 5 > 0]
    truth = counted(NATURE[NATURE[:, 1] < 0.8, 0])
    together = ju.reweight(ju.Simulation(TRUE, reco, None, seen, fiducial=TRUE[:, 1] < 0.8), data)
    assert not together.weights[TRUE[:, 1] >= 0.8].any()
    assert_agrees(together.histogram("x0", EDGES), truth)
    apart = ju.reweight(ju.Simulation(TRUE[seen], reco[seen], fiducial=TRUE[seen, 1] < 0.8, generated=generated), data)
    assert_agrees(apart.histogram(TRUE[:4000, 0], EDGES), truth)


def test_weighted_data_have_the_variance_of_their_weights():
    prescales = np.where(MEASURED[:, 0] > 0, 1.5, 0.5)
    with pytest.warns(ju.UnfoldingWarning, match="goodness of fit"):
        ju.reweight(SIMULATION, ju.Simulation(None, MEASURED, prescales**3))
    smooth = 1 + 0.8 * np.tanh(MEASURED[:, 0])
    total = ju.reweight(SIMULATION, ju.Simulation(None, MEASURED, smooth)).histogram("y", [-50, 50])
    assert total.values == pytest.approx(smooth.sum(), rel=0.01)
    assert total.breakdown()["statistical"][0, 0] == pytest.approx(smooth @ smooth, rel=0.03)


def test_without_data_the_simulation_keeps_its_weights():
    expected = ju.reweight(SIMULATION.replace(weights=0.25), None)
    np.testing.assert_allclose(expected.weights, 0.25, rtol=1e-6)
    assert expected.histogram("x", [-50, 50]).errors == pytest.approx(DATA**0.5, rel=0.03)


def test_it_says_when_it_is_not_to_be_trusted(weights):
    with pytest.warns(ju.UnfoldingWarning, match="finer than the basis"):
        assert "FINER" in repr(weights.histogram(np.sin(40 * TRUE[:, 0]), [-1, 0, 1]))
    outside = np.where(np.arange(DATA)[:, None] < 60, MEASURED + 12, MEASURED)
    with pytest.warns(ju.UnfoldingWarning) as caught:
        assert ju.reweight(SIMULATION, outside).stray_share == pytest.approx(0.02, abs=0.002)
    assert "where the simulation has none" in str(caught[0].message)
    with pytest.warns(ju.UnfoldingWarning) as caught:
        ju.reweight(SIMULATION, 0.5 * NATURE + 1.8)
    assert any("effective events" in str(each.message) for each in caught)
    empty = weights.histogram("x", [-np.inf, 0, 50, 60])
    assert empty.unmeasured.tolist() == [False, False, True] and np.isinf(empty.errors[2])


def test_a_feature_resolves_what_the_basis_does_not():
    def radius(columns):
        return {"radius": jnp.hypot(columns["x"], columns["y"])}

    found = ju.reweight(SIMULATION, MEASURED, features=radius)
    edges = np.linspace(0, 2.4, 7)
    assert_agrees(found.histogram("radius", edges), np.histogram(np.hypot(*NATURE.T), edges)[0])


@pytest.mark.parametrize("suffix", ["parquet", "h5"])
def test_an_outsider_gets_our_errors_from_the_published_table(varied, tmp_path, suffix):
    import h5py

    varied.publish(path := tmp_path / f"weights.{suffix}", {"sum": TRUE.sum(axis=1)})
    table = pyarrow.parquet.read_table(path).to_pandas() if suffix == "parquet" else h5py.File(path)
    filled = {name: counted(table["sum"][:], np.float64(table[name][:])) for name in table}
    ours = varied.histogram(TRUE.sum(axis=1), EDGES)
    np.testing.assert_allclose(filled["weight"], ours.values)
    for source, covariance in ours.breakdown().items():
        modes = np.array([row for name, row in filled.items() if name.startswith(f"mode:{source}:")])
        np.testing.assert_allclose(modes.T @ modes, covariance, atol=1e-4 * ours.errors.min() ** 2)


def test_saved_weights_give_the_same_estimates(varied, tmp_path):
    varied.save(tmp_path / "weights.npz")
    loaded = ju.load(tmp_path / "weights.npz")
    assert repr(loaded) == repr(varied)
    np.testing.assert_equal(loaded.histogram("y", EDGES).breakdown(), varied.histogram("y", EDGES).breakdown())
    with pytest.raises(ju.InputError, match="call reweight"):
        ju.toys(loaded, loaded.weights)


def test_events_from_files_give_the_same_weights(weights):
    columns = {"x": TRUE[:, 0], "y": TRUE[:, 1], "u": SIMULATION.reco["x"], "v": SIMULATION.reco["y"]}
    tables = [{name: each[start : start + 5000] for name, each in columns.items()} for start in range(0, SIZE, 5000)]
    streamed = ju.Simulation({"x": "x", "y": "y"}, {"x": "u", "y": "v"}, source=lambda: tables)
    np.testing.assert_allclose(ju.reweight(streamed, named(MEASURED)).weights, weights.weights)


def test_the_gradient_by_the_data_and_the_simulation_is_that_of_finite_differences():
    def mean_and_error(steps):
        simulation = ju.Simulation(TRUE, TRUE + 0.3 * NOISE, 1 + steps[1] * np.tanh(NOISE[:, 0]))
        mean = ju.reweight(simulation, MEASURED * (1 + steps[0])).mean(TRUE[:, 0] ** 2)
        return mean.values[0] + 10 * mean.errors[0]

    value, gradient = jax.jit(jax.value_and_grad(mean_and_error))(np.zeros(2))
    assert value == pytest.approx(mean_and_error(np.zeros(2)), rel=1e-6)
    expected = [(mean_and_error(step) - mean_and_error(-step)) / 2e-7 for step in 1e-7 * np.eye(2)]
    np.testing.assert_allclose(gradient, expected, rtol=1e-3)


def test_a_histogram_refuses_a_derivative_by_its_values(weights):
    with pytest.raises(ju.InputError, match="no derivative"):
        jax.grad(lambda scale: weights.histogram(scale * TRUE[:, 0], EDGES).values[0])(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ju.reweight(TRUE, MEASURED), "needs a Simulation"),
        (lambda _: ju.reweight(SIMULATION, MEASURED[:, 0]), "measured: reco must have .* 2 columns"),
        (lambda _: ju.reweight(SIMULATION, {"x": MEASURED[:, 0]}), r"lacks the columns \['y'\]"),
        (lambda _: ju.reweight(SIMULATION, MEASURED * np.nan), "measured: .* must be finite"),
        (lambda _: ju.reweight(SIMULATION, MEASURED, np.ones(5)), "background must be events"),
        (lambda _: ju.reweight(SIMULATION.replace(generated=[1, 2]), MEASURED), "generated must be events"),
        (lambda _: ju.reweight(SIMULATION.replace(weights=np.ones((SIZE, 2))), MEASURED), "go into a Variation"),
        (lambda _: ju.reweight(ju.Simulation(TRUE[:50], TRUE[:50]), MEASURED), "100 or more"),
        (lambda _: ju.reweight(SIMULATION, MEASURED[:5]), "20 or more"),
        (lambda _: ju.reweight(SIMULATION.soft(0.1), MEASURED), "no edges to soften"),
        (lambda _: ju.reweight(ju.Simulation(np.ones((200, 41)), TRUE[:200]), MEASURED), "up to 40"),
        (lambda _: ju.reweight(SIMULATION, MEASURED, features=lambda t: np.nan * t["x"]), "feature0.* finite"),
        (lambda _: ju.reweight(SIMULATION, MEASURED, systematics=ju.Systematic.rate("a", [0.1, 0.2])), "Variation"),
        (lambda weights: weights.histogram("z", EDGES), "no true column 'z'"),
        (lambda weights: weights.histogram(NATURE[:, 0], EDGES), "each of 12000 events"),
        (lambda weights: weights.histogram("x", np.arange(9000)), "up to 4,096 bins"),
        (lambda weights: weights.publish("weights.csv"), "must end in"),
        (lambda weights: ju.validate(weights, MEASURED), "takes no counts"),
    ],
)
def test_bad_input_is_refused_by_name(weights, call, message):
    with pytest.raises(ju.InputError, match=message):
        call(weights)


def test_a_tail_that_is_harder_than_the_simulation_s_is_followed():
    """The simulation has ample events everywhere, but its weights leave a tenth of the data's above 30."""
    random = np.random.default_rng(1)
    edges = np.array([1, 10, 30, 100, 1000])
    energy, nature = 1000 ** random.random(SIZE), 1 / random.uniform(1e-3, 1, DATA)
    true, measured = np.c_[energy, TRUE[:, 1]], np.c_[nature * random.lognormal(0, 0.1, DATA), TRUE[:DATA, 0]]
    simulation = ju.Simulation(named(true), named(true * np.exp(NOISE * [0.1, 0])), energy**-1.7)
    assert_agrees(ju.reweight(simulation, named(measured)).histogram("x", edges), np.histogram(nature, edges)[0])


def test_a_value_that_is_rare_only_in_the_simulation_is_followed():
    true, measured = np.c_[TRUE[:, 0], np.arange(SIZE) < 54], np.c_[NATURE[:, 0], np.arange(DATA) < 75]
    found = ju.reweight(ju.Simulation(named(true), named(true)), named(measured))
    assert_agrees(found.histogram("y", [-0.5, 0.5, 1.5]), [DATA - 75, 75], 1)


def test_columns_go_to_the_axes_of_their_names(weights):
    edges = {"x": [-9, 0, 9], "y": [-9, 1, 9]}
    np.testing.assert_equal(*(weights.histogram(names, edges).values for names in (("y", "x"), ("x", "y"))))


def test_values_with_an_index_go_to_their_events():
    true = pd.DataFrame(named(TRUE))
    found = ju.reweight(ju.Simulation(true, named(TRUE + 0.3 * NOISE)), named(MEASURED))
    np.testing.assert_allclose(found.mean(true.x.sort_values()).values, found.mean("x").values)
    np.testing.assert_allclose(found.histogram(true.x.sort_values(), EDGES).values, found.histogram("x", EDGES).values)


def test_histograms_of_different_quantities_are_joined(weights):
    parts = {unit: weights.histogram(TRUE[:, 0], ju.Grid(EDGES, units=[unit])) for unit in ("GeV", "rad")}
    np.testing.assert_allclose(np.diagonal(ju.join(parts).correlation, 5), 1)


def test_a_variation_that_lacks_the_generated_events_warns():
    selected = ju.Simulation(named(TRUE[::2]), named((TRUE + 0.3 * NOISE)[::2]))
    simulation = selected.replace(generated=ju.Simulation(named(TRUE), None))
    with pytest.warns(ju.UnfoldingWarning, match="2.00 times the efficiency. Does it lack generated"):
        ju.reweight(simulation, named(MEASURED), systematics=ju.Variation("scale", selected))
