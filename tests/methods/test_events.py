import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from benchmarks import events as toys
from jaxunfold.methods.events.inputs import BinnedEvents

# One shape for all observables, so that they are compiled once.
BINS = {name: toys.BINS[name] for name in ("pt", "y")}
RECO_BINS = {name: toys.RECO_BINS[name] for name in BINS}


def simulated(random, count=20_000):
    true = toys.true_events(random, count)
    return ju.Simulation(true, toys.smeared(random, true), random.uniform(0.5, 1.5, count), random.random(count) < 0.6)


def binned(simulation, systematics=(), background=None, bins=BINS, reco_bins=RECO_BINS):
    return BinnedEvents(simulation, None, bins, background, systematics, reco_bins).inputs


def variations_of(simulation):
    w, true, pt = simulation.weights, simulation.true["pt"], simulation.reco["pt"]
    rough = 1 + 0.2 * np.sin(1e4 * true)
    return [
        ju.Variation("both", simulation.replace(weights=1.3 * w * rough)),
        ju.Variation("reco", simulation.replace(reco_weights=w * rough), simulation.replace(reco_weights=w / rough)),
        ju.Variation("scale", simulation.replace(reco={"pt": 1.02 * pt}), simulation.replace(reco={"pt": 0.97 * pt})),
        ju.Variation("universes", simulation.replace(weights=np.column_stack([w * rough, w / rough**2]))),
    ]


def test_varied_responses_are_those_of_their_own_events():
    simulation = simulated(np.random.default_rng(0), 70_000)
    simulation = simulation.replace(fiducial=simulation.true["y"] < 2)
    bins = {"pt": BINS["pt"][1:]}
    variations = [*variations_of(simulation)[:3], ju.Variation("other", simulated(np.random.default_rng(1)))]
    found = binned(simulation, variations, None, bins, {"pt": RECO_BINS["pt"]})["pt"]
    for variation, systematic in zip(variations, found.systematics, strict=True):
        varied, alone = systematic.effects[0][0].up, variation.up.response(bins, RECO_BINS["pt"])
        np.testing.assert_allclose(varied.folding.matrix, alone.folding.matrix, atol=1e-12)
        np.testing.assert_allclose(varied.outside.columns, alone.outside.columns, atol=1e-12)
    given = ju.Model(found.response, systematics=variations).fold(found.response.simulated, np.ones(5))
    np.testing.assert_allclose(
        given, ju.Model(found.response, systematics=found.systematics).fold(found.response.simulated, np.ones(5))
    )


def test_the_noise_of_a_shift_is_its_scatter_over_simulations():
    random = np.random.default_rng(0)
    shifts, noises = [], []
    for _ in range(120):
        simulation = simulated(random, random.poisson(6000))
        background = ju.Simulation(None, simulation.reco, simulation.weights)
        moved = ju.Variation("moved", background.replace(reco={"pt": 1.05 * simulation.reco["pt"]}))
        sources = [*variations_of(simulation), moved]
        response, _, others, systematics = binned(
            simulation, sources, background, {"pt": BINS["pt"]}, {"pt": RECO_BINS["pt"]}
        )["pt"]
        context = ju.model.systematics.effects.Context("", 0, 1, response, ju.model.backgrounds.Backgrounds.of(others))
        terms = [effect.bind(context).terms(context) for each in systematics for effect, _ in each.effects]
        shifts.append(np.concatenate([each.matrices @ each.amounts for each in terms]))
        noises.append(np.concatenate([each.noise for each in terms]))
    shares = (np.var(shifts, axis=0) / np.mean(noises, axis=0)).mean(axis=1)
    # Where the true weights vary too, the totals take a little of the noise, which is not counted on.
    assert len(shares) == 8 and (shares > 0.65).all() and (shares < 1.15).all()


def test_files_are_read_once_for_all_variations():
    simulation = simulated(np.random.default_rng(0))
    columns = {f"{level} {name}": getattr(simulation, level)[name] for level in ("true", "reco") for name in BINS}
    columns |= {"w": simulation.weights, "seen": simulation.detected}
    passes = []

    def source():
        passes.append(1)
        return ({name: column[k : k + 7000] for name, column in columns.items()} for k in (0, 7000, 14_000))

    levels = ({name: f"{level} {name}" for name in BINS} for level in ("true", "reco"))
    stream = ju.Simulation(*levels, "w", "seen", source=source)
    shifted = stream.replace(reco={"pt": lambda table: 1.02 * table["reco pt"]})
    found = binned(stream, [ju.Variation("scale", shifted), ju.Variation("w", stream.replace(weights="true y"))])
    whole = binned(simulation, ju.Variation("scale", simulation.replace(reco={"pt": 1.02 * simulation.reco["pt"]})))
    assert len(passes) == 1
    np.testing.assert_allclose(found["pt"].systematics[0].effect[0].noise, whole["pt"].systematics[0].effect[0].noise)
    np.testing.assert_allclose(found["y"].counts, whole["y"].counts)


def test_reco_bins_follow_where_the_true_ones_are_measured():
    random = np.random.default_rng(0)
    true = {"e": random.uniform(0, 12, 30_000), "jets": random.poisson(1.5, 30_000)}
    reco = {"e": 0.5 * random.normal(true["e"], 0.1) + 20, "jets": true["jets"] + (random.random(30_000) < 0.1)}
    bins = {"e": [3, 6, 9], "jets": np.arange(5) - 0.5, "both": {"e": [3, 6, 9], "jets": [-0.5, 1.5, np.inf]}}
    found = {name: each.response for name, each in binned(ju.Simulation(true, reco), (), None, bins, None).items()}
    inner = found["e"].reco_bins.edges
    assert all(abs(inner - edge).min() < 0.03 for edge in (22, 22.5, 23, 23.5, 24)) and len(inner) <= 9
    assert found["jets"].reco_bins.index(np.arange(4.0)).tolist() == [0, 1, 2, 3]
    assert all((each.matrix.sum(axis=1) > 0).all() and each.efficiency.min() > 0.85 for each in found.values())


@pytest.mark.parametrize("case", [toys.Case(1, weighted=True), toys.Case(3, efficiency=1)], ids=["weighted", "whole"])
def test_correlations_and_chi2_match_toys(case):
    found = toys.measure(case, 60, 0, BINS)
    assert found.largest > 0.25 and np.sqrt(np.mean(found.misses**2)) < 1.5 / 60**0.5
    assert (found.ndof[:, 0] == 8 - (case.efficiency == 1)).all()
    assert stats.kstest(found.p_values[:, 0], "uniform").pvalue > 0.001


@pytest.fixture(scope="module")
def twins():
    """One observable twice, with a background whose rate a sideband measures."""
    random = np.random.default_rng(0)
    case = toys.Case(2, background=0.4)
    signal, data = simulated(random, 40_000), simulated(random)
    measured = np.append(data.reco["pt"][data.detected], case.others(random, 1.1)["pt"])
    others = case.others(random, 2)["pt"]
    simulation = ju.Simulation(signal.true["pt"], signal.reco["pt"], None, signal.detected)
    background = {"top": ju.Simulation(None, others, np.full(len(others), 0.5))}
    edges = np.r_[RECO_BINS["pt"][:-1], 250, np.inf]
    rate = ju.Systematic.background("rate", 0.15)
    bins, reco_bins = (dict.fromkeys("ab", each) for each in (BINS["pt"], edges))
    result = ju.unfold_events(simulation, measured, bins, background, rate, reco_bins=reco_bins)
    grid = ju.Grid(edges)
    by_hand = (
        simulation.response(BINS["pt"], edges),
        grid.count(measured),
        {"top": grid.count(others, 0 * others + 0.5)},
    )
    return result, ju.unfold(*by_hand, rate)


def test_a_constrained_nuisance_leaves_twins_fully_correlated(twins):
    result, alone = twins
    assert alone.constraints["rate"] < 0.7
    np.testing.assert_allclose(result.covariance[:4, :4], alone.covariance, rtol=1e-6)
    allowed = sum(alone.linearisation.sources[name] for name in ("regularisation", "bin width"))
    np.testing.assert_allclose(result.covariance[:4, 4:], alone.covariance - allowed, rtol=1e-4, atol=1e-2)
    assert result.compare(np.tile(alone.values, 2)).ndof == 4


def test_the_result_keeps_each_observables_own_and_is_saved(twins, tmp_path):
    result, alone = twins
    result.save(tmp_path / "paper.npz")
    for each in (result, ju.load(tmp_path / "paper.npz")):
        assert each.converged and "b [70, 150)" in str(each)
        assert each.select("b").p_value == pytest.approx(alone.p_value)
        np.testing.assert_allclose(each.interval(0.95), np.tile(alone.interval(0.95), 2))
        np.testing.assert_allclose(each.propagated(), result.propagated())


def test_the_datas_covariance_is_that_of_the_pairs_of_reco_bins():
    random = np.random.default_rng(0)
    simulation, data = simulated(random, 40_000), simulated(random, 100_000)
    result = ju.unfold_events(simulation, data, BINS, reco_bins=RECO_BINS)
    weights = data.weights**2 * data.detected
    pairs = np.histogram2d(data.reco["pt"], data.reco["y"], list(RECO_BINS.values()), weights=weights)[0]
    a, b = (result.select(name).linearisation.gain for name in BINS)
    found = result.linearisation.sources["statistical"][:4, 4:]
    np.testing.assert_allclose(found, a @ pairs @ b.T, rtol=0.03, atol=0.01 * abs(found).max())
    assert np.linalg.eigvalsh(result.correlation).min() > 0


def test_each_observable_states_its_own_resolution_after_an_operation():
    result = ju.unfold_events(simulated(np.random.default_rng(0)), None, BINS, reco_bins=RECO_BINS, fixed_prior=True)
    for name in BINS:
        assert result.scale(2).select(name).labels.assumption == result.select(name).labels.assumption
    assert "prior_counts" in str(result)


def test_a_warning_names_its_observable():
    simulation = simulated(np.random.default_rng(0), 40_000)
    measured = simulation.replace(reco={"y": (simulation.reco["y"] / 0.4).round() * 0.4 + 0.1})
    with pytest.warns(ju.UnfoldingWarning, match="observable 'y': poor goodness of fit"):
        ju.unfold_events(simulation, measured, BINS, reco_bins=RECO_BINS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"observables": {"mas": [0, 1]}}, "lacks the columns .'mas'"),
        (lambda s: {"observables": {"pt": [1e4, 2e4]}}, "units"),
        (lambda s: {"reco_bins": {"y": [0, 1]}}, "some of the observables"),
        (lambda s: {"measured": {"pt": [1, np.nan]}}, "measured.*must be finite"),
        (lambda s: {"measured": s.reco["pt"], "observables": BINS}, "several observables"),
        (lambda s: {"background": s.replace(generated=np.ones(4)), "observables": BINS}, "several observables"),
        (lambda s: {"assume": "nothing"}, "strict bounds"),
        (lambda s: {"background": {"top": [1, 2]}}, "'top'.*dict by observable"),
        (lambda s: {"systematics": ju.Variation("w", s.weights)}, "takes Simulations"),
        (lambda s: {"systematics": ju.Variation("w", s.replace(weights=s.weights * np.inf))}, "'w'.*finite"),
        (lambda s: {"systematics": ju.Variation("w", s.replace(weights=0 * s.weights - 999))}, "'w'.*placeholder"),
        (lambda s: {"systematics": ju.Variation("w", [s, s], s)}, "no down"),
        (lambda s: {"systematics": ju.Variation("w", ju.Simulation(None, s.reco))}, "say of="),
        (lambda s: {"background": s, "systematics": ju.Variation("w", s)}, "several samples"),
        (lambda s: {"measured": s.replace(weights=np.ones((500, 2)))}, "one weight each"),
    ],
)
def test_bad_input_is_refused(change, message):
    simulation = simulated(np.random.default_rng(0), 500)
    good = {"measured": simulation.reco, "observables": {"pt": BINS["pt"]}}
    with pytest.raises(ju.InputError, match=message):
        ju.unfold_events(simulation, **good | change(simulation))


def test_selected_events_with_a_truth_tree_give_what_all_events_do():
    random = np.random.default_rng(0)
    whole, data = simulated(random, 40_000), simulated(random, 40_000)
    whole = whole.replace(fiducial=whole.true["mass"] > 10)
    seen, theory = whole.detected, whole.weights * (1 + 0.3 * np.sin(whole.true["mass"]))
    true, reco = ({name: column[seen] for name, column in each.items()} for each in (whole.true, whole.reco))
    truth = ju.Simulation(whole.true, None, whole.weights, fiducial=whole.fiducial)
    selected = ju.Simulation(true, reco, whole.weights[seen], fiducial=whole.fiducial[seen], generated=truth)
    varied = (
        whole.replace(weights=theory),
        selected.replace(weights=theory[seen], generated=truth.replace(weights=theory)),
    )
    wanted, found = (
        ju.unfold_events(each, data, BINS, systematics=ju.Variation("theory", up), reco_bins=RECO_BINS)
        for each, up in zip((whole, selected), varied, strict=True)
    )
    np.testing.assert_allclose(found.values, wanted.values)
    for name, covariance in wanted.breakdown().items():
        np.testing.assert_allclose(found.breakdown()[name], covariance, rtol=1e-4, atol=1e-4)
    with pytest.raises(ju.InputError, match="weights changes the generated events too"):
        selected.replace(weights=theory[seen])
    with pytest.raises(ju.InputError, match="at least the selected"):
        binned(selected.replace(generated=truth.replace(weights=whole.weights / 3)))
    with pytest.warns(ju.UnfoldingWarning, match="1.67 times the efficiency"):
        binned(whole.replace(fiducial=None), ju.Variation("tree", ju.Simulation(true, reco, whole.weights[seen])))
