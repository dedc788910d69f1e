"""Problems with a known truth, and what toys say of a method on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

import jaxunfold as ju
from benchmarks import features, scenarios


class Trial(NamedTuple):
    """`truth` is in the reported bins, and `options` are those of `unfold`."""

    name: str
    response: ju.Response
    truth: np.ndarray
    expected: np.ndarray
    options: dict


class Outcome(NamedTuple):
    """Coverage of the worst bin and on average; width and score relative to four iterations of iterative Bayes.

    `spread` is the 90th over the 10th percentile of a bin's error between toys, in the median bin and in the worst.
    """

    worst_68: float
    worst_95: float
    mean_68: float
    width: float
    score: float
    bayes_worst_68: float
    failures: int
    spread: float
    worst_spread: float


def measure(trial: Trial, toys: int, seed: int = 0, **options) -> Outcome:
    response = trial.response
    settings = trial.options | options
    nothing = np.zeros(response.shape[1])
    study = ju.toys(response, nothing, toys, seed, expected=trial.expected, levels=[0.95], **settings)
    low, high = study.intervals[:, 0], study.intervals[:, 1]
    covered = ((low <= trial.truth) & (trial.truth <= high)).mean(axis=1)

    wide = response.rebin(settings["bins"]) if "bins" in settings else response
    background = {"background": settings["background"]} if "background" in settings else {}
    bayes = ju.toys(wide, trial.truth, toys, seed, expected=trial.expected, using=ju.iterative_bayes, **background)
    ends = (bayes.values - bayes.errors, bayes.values + bayes.errors)
    with np.errstate(divide="ignore"):
        widths = np.median(high[0] - low[0], axis=0) / np.median(2 * bayes.errors, axis=0)
    scores = interval_score(low[0], high[0], trial.truth) / interval_score(*ends, trial.truth)
    spreads = np.divide(*np.percentile(study.errors, [90, 10], axis=0))
    return Outcome(
        *covered.min(axis=1),
        covered[0].mean(),
        np.median(widths),
        np.exp(np.log(scores).mean()),
        ((ends[0] <= trial.truth) & (trial.truth <= ends[1])).mean(axis=0).min(),
        study.failures,
        np.median(spreads),
        spreads.max(),
    )


def interval_score(low: np.ndarray, high: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Per bin: the mean width, plus a charge for each miss that an honest 68% interval minimises."""
    distance = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    return (high - low + 2 / (1 - 0.6827) * distance).mean(axis=0)


def of_case(case: features.Case) -> Trial:
    response = ju.Response(case.matrix, case.fine_edges, case.reco_edges, case.simulated)
    name = f"{case.kind}, {case.significance:.0f} sigma, resolution {case.resolution}"
    return Trial(name, response, case.truth, case.expected, {"bins": case.edges})


def of_scenario(name: str, scenario: scenarios.Scenario, simulated: bool = True) -> Trial:
    spectrum = scenario.simulated if simulated else None
    response = ju.Response(scenario.matrix, scenario.true_edges, scenario.reco_edges, spectrum)
    return Trial(name, response, scenario.truth, scenario.expected, {})


def smeared(reco_edges: np.ndarray, x: np.ndarray, resolution) -> np.ndarray:
    return np.diff(ndtr((reco_edges[:, None] - x) / resolution), axis=0)


def with_feature(matrix, truth, shape, significance, background=0.0):
    change = truth * shape
    size = significance / np.sqrt(np.sum((matrix @ change) ** 2 / (matrix @ truth + background + 1e-9)))
    return np.maximum(truth + size * change, 0)


def power_laws(seed: int) -> Iterator[Trial]:
    """Four decades on a logarithmic axis, a simulation far from the truth, and a bump or a dip."""
    random = np.random.default_rng(seed)
    fine, reco = np.geomspace(1, 1e4, 49), np.geomspace(0.5, 2e4, 37)
    u = np.log(fine[1:] * fine[:-1]) / 2
    matrix = smeared(np.log(reco), u, 0.4) * 0.8 * ndtr(u / 1.5)
    response = ju.Response(matrix, fine, reco, np.exp(-0.3 * u))
    for events in (1e2, 1e3, 1e4, 1e6, 1e8):
        for share in (0, 3):
            truth = np.exp(-random.uniform(0.8, 1.6) * u - 0.03 * u**2)
            truth *= events / (matrix @ truth).sum()
            background = share * events * np.diff(-(reco**-0.7)) / 0.5**-0.7
            shape = random.choice([-1, 1]) * scenarios.bell(u, random.uniform(1, 5), random.uniform(0.4, 0.8))
            truth = with_feature(matrix, truth, shape, random.uniform(3, 10), background)
            options = {"bins": fine[::4]} | ({"background": background} if share else {})
            name = f"four decades, {events:.0e} events" + ", three times as much background" * bool(share)
            yield Trial(name, response, truth.reshape(-1, 4).sum(axis=1), matrix @ truth + background, options)


def grids(seed: int) -> Iterator[Trial]:
    """Two axes, with a blob or a ridge."""
    random = np.random.default_rng(seed)
    edges, fine = [np.arange(7.0), np.arange(6.0)], [np.linspace(0, 6, 13), np.linspace(0, 5, 11)]
    x, y = (grid.ravel() for grid in np.meshgrid(*((e[1:] + e[:-1]) / 2 for e in fine), indexing="ij"))
    reco = [np.linspace(-0.5, 6.5, 11), np.linspace(-0.5, 5.5, 10)]
    matrix = 0.7 * (smeared(reco[0], x, 0.5)[:, None] * smeared(reco[1], y, 0.6)).reshape(-1, len(x))
    response = ju.Response(matrix, fine, reco, np.exp(-0.3 * x - 0.2 * y))
    for events in (1e3, 1e5, 1e7):
        for kind in ("blob", "ridge"):
            truth = np.exp(-0.5 * x - 0.1 * y - 0.03 * x * y)
            truth *= events / (matrix @ truth).sum()
            shape = scenarios.bell(x, random.uniform(1, 5), 0.6)
            shape = shape * scenarios.bell(y, random.uniform(1, 4), 0.7) if kind == "blob" else shape
            truth = with_feature(matrix, truth, shape, random.uniform(4, 10))
            reported = truth.reshape(6, 2, 5, 2).sum(axis=(1, 3)).ravel()
            yield Trial(f"two axes, {events:.0e} events, a {kind}", response, reported, matrix @ truth, {"bins": edges})


def other_slopes(seed: int) -> Iterator[Trial]:
    """Each way of making a response, from a spectrum with another slope. Events feed in from outside the range."""
    random = np.random.default_rng(seed)
    edges, reco = np.linspace(1, 9, 9), np.linspace(1, 9, 25)
    steps = np.linspace(-2, 12, 1401)
    x = (steps[1:] + steps[:-1]) / 2
    inside = 1.0 * (np.digitize(x, edges) == np.arange(1, 9)[:, None])
    kernel = smeared(reco, x, 0.5)
    true = random.uniform(-2, 12, 4_000_000)
    events = (true, random.normal(true, 0.5), edges, reco, np.exp(-0.3 * true))
    simulated = np.exp(-0.3 * x)
    matrix = (kernel * simulated) @ inside.T / (inside @ simulated)
    responses = {
        "events": ju.Response.from_events(*events),
        "events with generated=": ju.Response.from_events(
            *events, generated=np.histogram(true, edges, weights=events[4])[0]
        ),
        "functions": ju.Response.from_functions(lambda x: 1 + 0 * x, lambda x: 0.5 + 0 * x, edges, reco),
        "a matrix with simulated": ju.Response(matrix, edges, reco, inside @ simulated),
        "a matrix with edges": ju.Response(matrix, edges, reco),
    }
    for name, response in responses.items():
        for count in (1e4, 1e6):
            truth = np.exp(-0.7 * x) * (1 if name.startswith(("events", "functions")) else inside.sum(axis=0))
            truth *= count / (kernel @ truth).sum()
            yield Trial(f"{name}, {count:.0e} events", response, inside @ truth, kernel @ truth, {})
