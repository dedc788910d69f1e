"""Variations and backgrounds from finite samples: their noise measures nothing, and counts in the errors."""

import jax
import numpy as np
import pytest
from scipy.special import ndtr

import jaxunfold as ju
from jaxunfold import Systematic
from jaxunfold.model import Experiment
from jaxunfold.validation.analyses import quietly

TRUE_EDGES, RECO_EDGES = np.linspace(0, 10, 11), np.linspace(0, 10, 61)
MATRIX = 0.8 * np.diff(ndtr((RECO_EDGES[:, None] - np.arange(10) - 0.5) / 0.5), axis=0)
SHAPE = np.exp(-np.arange(10) / 5) / np.exp(-np.arange(10) / 5).sum()
RESPONSE = ju.Response(MATRIX, TRUE_EDGES, simulated=SHAPE)
TRUTH = 1e6 * SHAPE
SIGNAL = MATRIX @ TRUTH
BACKGROUND = 0.3 * SIGNAL
PATTERN = 0.03 * np.cos(2.1 * np.arange(60))


def sampled(random, factors, events=1e5):
    generated = np.round(events * SHAPE)
    return ju.Response.from_migrations(random.poisson((MATRIX.T * factors).T * generated), generated)


def histogram(random, means, weight):
    return weight * ju.Counts(random.poisson(means / weight))


def per_event(random, slope, events=100_000):
    reco = random.choice(60, events, p=SIGNAL / SIGNAL.sum()) / 6 + 0.01
    return Systematic.from_events("x", random.normal(slope, 1, events), reco, RECO_EDGES, ju.Normal())


# Each is a 5% rate, of the signal or of a background that looks like it, which no counts can measure.
VARIATIONS = {
    "responses": lambda random: Systematic.from_responses("x", sampled(random, 1.05)),
    "both sides": lambda random: Systematic.from_responses("x", sampled(random, 1.05), sampled(random, 0.95)),
    "sets": lambda random: Systematic.from_sets("x", [0, 1], [histogram(random, k * SIGNAL, 10) for k in (1, 1.05)]),
    "events": lambda random: per_event(random, 0.05),
    "backgrounds": lambda random: Systematic.from_backgrounds("x", histogram(random, BACKGROUND + 0.05 * SIGNAL, 10)),
}


def unfolded(counts, systematics, response=RESPONSE):
    return ju.unfold(response, counts, BACKGROUND, systematics)


def fitted(counts, systematics, response=RESPONSE, regularizer=None):
    return ju.fit(ju.Model(response, regularizer, background=BACKGROUND, systematics=systematics), counts)


def total_and_error(result):
    return result.values.sum(), result.covariance.sum() ** 0.5


@pytest.mark.parametrize(
    ("method", "kind"), [(unfolded, "responses"), (unfolded, "sets"), *((fitted, kind) for kind in VARIATIONS)]
)
def test_noise_does_not_measure_a_rate(method, kind):
    random = np.random.default_rng(1)
    results = [method(random.poisson(1.05 * SIGNAL + BACKGROUND), VARIATIONS[kind](random)) for _ in range(20)]
    assert sum(result.constraints["x"] > 0.9 for result in results) >= 19
    totals, errors = np.transpose(list(map(total_and_error, results)))
    assert np.median(totals) == pytest.approx(1.05e6, rel=0.005)
    assert np.median(errors) == pytest.approx(52_000, rel=0.1)


def test_nor_does_it_in_a_scan_a_posterior_or_replicas():
    random = np.random.default_rng(2)
    counts = random.poisson(1.05 * SIGNAL + BACKGROUND)
    model = ju.Model(RESPONSE, ju.LogTikhonov(1e-3, 1.0), background=BACKGROUND, systematics=VARIATIONS["sets"](random))
    replicas = Systematic.from_replicas("x", [sampled(random, 1 + 0.05 * k) for k in (1, -1) * 5])
    # The truth is an exponential, which the strongest penalty suits best.
    with pytest.warns(ju.UnfoldingWarning, match="edge"):
        best = ju.scan(model, counts, tau=np.geomspace(1e-7, 1e-1, 7)).best("marginal_likelihood")
    for result in (best, ju.sample(model, counts, draws=400), fitted(counts, replicas)):
        total, error = total_and_error(result)
        # The two sets of 80,000 events know their 5% to a tenth of itself.
        assert total == pytest.approx(1.05e6, rel=0.02) and error == pytest.approx(53_000, rel=0.25)


def test_a_parameter_without_an_effect_keeps_its_prior():
    random = np.random.default_rng(3)
    for _ in range(10):
        assert fitted(random.poisson(SIGNAL + BACKGROUND), per_event(random, 0.0)).constraints["x"] > 0.9


@pytest.mark.parametrize("method", [unfolded, fitted])
def test_a_real_pattern_is_still_measured(method):
    random = np.random.default_rng(4)
    counts = random.poisson(SIGNAL * (1.05 + PATTERN) + BACKGROUND)
    exact = method(counts, Systematic.from_responses("x", (MATRIX.T * (1.05 + PATTERN)).T))
    noisy = method(counts, Systematic.from_responses("x", sampled(random, 1.05 + PATTERN, 1e7)))
    assert exact.constraints["x"] < noisy.constraints["x"] < 1.3 * exact.constraints["x"] < 0.2
    assert abs(noisy.nuisances["x"] - 1) < 3 * noisy.nuisance_errors["x"]


def test_noise_does_not_tell_two_nuisances_with_one_pattern_apart():
    random = np.random.default_rng(5)
    pair = [
        Systematic.from_responses(name, sampled(random, k + 3 * PATTERN, 1e6)) for name, k in (("a", 1.05), ("b", 1))
    ]
    result = fitted(random.poisson(SIGNAL + BACKGROUND), pair)
    # Their sum is measured, and their difference is not.
    assert result.constraints["a"] == pytest.approx(0.5**0.5, rel=0.12)


def test_the_noise_of_a_shift_is_its_scatter_over_samples():
    random = np.random.default_rng(6)
    results = [fitted(SIGNAL + BACKGROUND, VARIATIONS["responses"](random)) for _ in range(100)]
    scatter = np.std([result.shifts["x"] for result in results], axis=0)
    told = np.mean([result.shift_noise["x"] for result in results], axis=0)
    assert (scatter < 1.2 * told).all() and told == pytest.approx(
        results[0].breakdown()["simulation"].diagonal() ** 0.5, rel=0.1
    )
    exact = fitted(SIGNAL + BACKGROUND, Systematic.from_responses("x", 1.05 * MATRIX))
    assert not exact.shift_noise["x"].any()


def test_samples_that_share_their_events_have_less_noise():
    random = np.random.default_rng(7)

    def events():
        true = random.exponential(5, 100_000)
        return true, random.normal(true, 0.5)

    def response(true, reco, **weights):
        return ju.Response.from_events(true, reco, TRUE_EDGES, RECO_EDGES, **weights)

    true, reco = events()
    nominal = response(true, reco)
    varied = {
        "weights": response(true, reco, reco_weights=1 + 0.004 * reco),
        "shifted": response(true, 1.002 * reco),
        "other": response(*events()),
    }
    sources = ju.Model(nominal, systematics=[Systematic.from_responses(*pair) for pair in varied.items()]).sources
    events_per_bin = nominal.count(reco).counts
    weights, shifted, other = np.mean(sources.noise.relative[:3] * events_per_bin / 2, axis=1)
    # Of each bin's events, a share of 0.002 reco / width leaves it, and as many come in.
    moved = np.mean(0.002 * (RECO_EDGES[1:] + RECO_EDGES[:-1]) / 2 * 6)
    assert weights < 1e-3 and 0.7 * moved < shifted < 3 * moved and other == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("events", [1.5, 15])
@pytest.mark.parametrize("method", ["unfold", "fit"])
def test_a_background_from_few_weighted_events_covers(method, events):
    random = np.random.default_rng(8)
    truth = 10_000 * SHAPE
    pulls = []
    for _ in range(150):
        background = histogram(random, np.full(60, 200.0), 200 / events)
        counts = random.poisson(MATRIX @ truth + 200)
        model = ju.Model(RESPONSE, spectrum=ju.ShapedSplines(ju.shapes.Exponential(), [7, 0.2]), background=background)
        with quietly():
            result = ju.unfold(RESPONSE, counts, background) if method == "unfold" else ju.fit(model, counts)
        total, error = total_and_error(result)
        pulls.append((total - truth.sum()) / error)
    assert abs(np.mean(pulls)) < 0.35 and np.mean(np.abs(pulls) < 1.96) > 0.9 and 0.7 < np.std(pulls) < 1.15


def test_toys_draw_the_samples_anew_and_validate_fails_a_method_that_takes_them_for_exact():
    random = np.random.default_rng(9)
    inputs = {"background": BACKGROUND, "systematics": VARIATIONS["responses"](random)}

    def trusting(response, counts, background, systematics):
        return ju.fit(ju.Model(response, background=background, systematics=systematics).as_given, counts)

    study = ju.toys(ju.Model(RESPONSE, **inputs), TRUTH, 128, nuisances=True, simulation=True)
    assert study.coverage.min() > 0.6
    assert ju.toys(RESPONSE, TRUTH, 50, nuisances=True, simulation=True, using=trusting, **inputs).coverage.max() < 0.4
    assert ju.validate(RESPONSE, truth=TRUTH, n=50, using=trusting, **inputs).verdict.startswith("FAILED: coverage")


def test_validate_fails_a_method_that_takes_an_empty_bin_of_a_background_for_zero():
    background = histogram(np.random.default_rng(10), np.full(60, 200.0), 130)

    def trusting(response, counts, background):
        """Least squares, with each bin's own sum of squared weights for its variance."""
        weights = 1 / (np.maximum(counts, 1) + background.variance)
        covariance = np.linalg.inv(MATRIX.T * weights @ MATRIX)
        return covariance @ (MATRIX.T * weights) @ (counts - background.counts), covariance

    assert ju.toys(RESPONSE, 1e4 * SHAPE, 64, simulation=True, background=background).coverage.min() > 0.5
    assert ju.validate(RESPONSE, truth=1e4 * SHAPE, background=background, n=50, using=trusting).verdict.startswith(
        "FAILED: coverage"
    )


def test_unfold_keeps_the_counts_of_reco_bins_that_a_small_simulation_left_empty():
    random = np.random.default_rng(11)
    generated = np.round(150 * SHAPE).astype(int)
    fates = random.multinomial(generated, np.c_[MATRIX.T, 1 - MATRIX.sum(axis=0)], (40, 10))
    responses = [ju.Response.from_migrations(each[:, :-1].T, generated) for each in fates]
    with quietly():
        results = [ju.unfold(response, random.poisson(3000 * MATRIX @ SHAPE)) for response in responses]
    totals, errors = np.transpose(list(map(total_and_error, results)))
    assert abs(np.mean((totals - 3000) / errors)) < 0.5


def test_a_simulated_background_event_in_an_empty_bin_leaves_the_misfit_true_to_its_slope():
    background = 0.2 * ju.Counts(1.0 * (np.arange(60) % 20 == 7))
    model = ju.Model(RESPONSE, background=background)
    expected = model.fold(300 * SHAPE)
    misfit = Experiment.single(model, np.round(expected) * (background.counts == 0)).prepared(model)[1]
    assert (misfit.counts + misfit.padding.counts).min() < 0
    np.testing.assert_allclose(jax.grad(misfit)(expected), misfit.slope(expected), atol=1e-9)
