"""Whole experiments of `reweight`: `python -m benchmarks.unbinned [CASE ...] [--events N] [--toys N] [--seed N]`.

Each toy draws the data, and a simulation three times as large, anew. The cases on jets need `JAXUNFOLD_DATA`.
"""

import argparse
import functools
import json
import os
import runpy
import warnings
from pathlib import Path

import numpy as np

import jaxunfold as ju
from benchmarks.measure import Row, new_process, once, seconds
from benchmarks.scale import peak_gib

QUANTILES = [0.02, 0.07, 0.16, 0.3, 0.5, 0.7, 0.84, 0.93, 0.98]


@functools.cache
def jet_pool(name):
    with np.load(Path(os.environ["JAXUNFOLD_DATA"]) / "jets" / f"{name}.npz") as file:
        return file["true"].astype(float), file["reco"].astype(float)


class Jets:
    """Two tunes of a parton shower. With `tilt`, nature is the simulation times exp(tilt(standardised columns))."""

    def __init__(self, tilt=None):
        self.tilt = tilt

    @staticmethod
    def observables(true):
        mass, _, width, _, _, energy = true.T
        return [*true.T[:5], mass / energy / width]

    @functools.cached_property
    def edges(self):
        edges = np.quantile(self.observables(jet_pool("simulation")[0]), QUANTILES, axis=1).T
        edges[1] += 0.5
        return edges

    @functools.cached_property
    def chances(self):
        true = jet_pool("simulation")[0]
        factors = np.exp(self.tilt(*((true - true.mean(axis=0)) / true.std(axis=0)).T))
        return factors / factors.sum()

    def events(self, random, size, nature):
        true, reco = jet_pool("nature" if nature and not self.tilt else "simulation")
        chances = self.chances if nature and self.tilt else None
        rows = random.choice(len(true), size, nature or bool(self.tilt), chances)
        return true[rows], reco[rows]


class Generated:
    """`draw(random, size, nature)` gives true events, and `detect(random, true)` their reco values."""

    def __init__(self, draw, detect, edges=None, quantiles=QUANTILES, known=None):
        self.draw, self.detect, self.known = draw, detect, known
        self.edges = edges or np.quantile(draw(np.random.default_rng(0), 200_000, 0), quantiles, axis=0).T[:known]

    @staticmethod
    def observables(true):
        return list(true.T)

    def events(self, random, size, nature):
        true = self.draw(random, size, nature)
        return true[:, : self.known], self.detect(random, true)[:, : self.known]


def smeared(width):
    return lambda random, true: true + random.normal(0, width, true.shape)


def gaussian(random, size, nature):
    """Andreassen et al., arXiv:2105.04448."""
    return random.normal(0.2 * nature, 1 - 0.2 * nature, (size, 1))


def correlated(count):
    """Means, widths and correlations all differ, as in Desai et al., arXiv:2504.14072."""

    def draw(random, size, nature):
        rho = 0.4 - 0.25 * nature
        normal = (1 - rho) ** 0.5 * random.normal(size=(size, count)) + rho**0.5 * random.normal(size=(size, 1))
        widths, means = np.resize([-0.2, 0.1, -0.1, 0.15], count), np.resize([0.2, -0.3, 0, 0.1], count)
        return normal * (1 + nature * widths) + nature * means

    return draw


def energy_and_tracks(random, size, nature):
    return np.c_[random.exponential(1 + 0.2 * nature, size), random.poisson(3 + 0.5 * nature, size)]


def with_threshold(random, true):
    reco = np.c_[true[:, 0] * random.lognormal(0, 0.2, len(true)), random.binomial(true[:, 1].astype(int), 0.85)]
    return np.where(reco[:, :1] > 0.4, reco, np.nan)


def heavy_tails(random, size, nature):
    return np.c_[1 + random.pareto(2.7 - nature, size), random.standard_t(5 - 2 * nature, size)]


def relative_and_absolute(random, true):
    return np.c_[true[:, 0] * random.lognormal(0, 0.2, len(true)), random.normal(true[:, 1], 0.4)]


def bump(share):
    def draw(random, size, nature):
        true = np.c_[random.exponential(2, size), random.normal(size=size)]
        return np.where(random.random((size, 1)) < share * nature, random.normal([3, 0.5], [0.3, 0.7], (size, 2)), true)

    return Generated(draw, smeared(0.25), [np.arange(0.5, 6.1, 0.5), np.arange(-2, 2.1, 0.5)])


def with_second(random, size, nature):
    return random.normal([0.1 * nature, 0.4 * nature], 1, (size, 2))


def following_second(random, true):
    first, second = true.T
    return np.c_[random.normal(first + 0.25 * second, 0.3 * np.exp(0.3 * second)), random.normal(second, 0.4)]


CASES = {
    "jets": Jets(),
    "jets-smooth": Jets(lambda m, k, w, p, c, e: np.tanh(m) / 4 - k / 5 + np.sin(2 * c) / 7 + np.tanh(k * w) / 10),
    "jets-bump": Jets(lambda m, k, w, p, c, e: np.log1p(np.exp(-8 * (m - 0.5) ** 2) / 2) + np.tanh(k * p * c) / 5),
    "jets-step": Jets(lambda m, k, w, p, c, e: np.log1p((k > 0.4) / 4) - 0.3 * np.tanh(w - 0.8 * m)),
    "gaussian": Generated(gaussian, smeared(0.5)),
    **{f"gaussian-{count}": Generated(correlated(count), smeared(0.5)) for count in (2, 4, 6)},
    "threshold": Generated(energy_and_tracks, with_threshold, [[0.2, 0.4, 0.6, 1, 1.5, 2, 3, 4, 6], np.arange(0.5, 8)]),
    "tails": Generated(
        heavy_tails, relative_and_absolute, quantiles=[0.002, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 0.998]
    ),
    "bump": bump(0.05),
    "faint-bump": bump(0.01),
    "hidden-given": Generated(with_second, following_second),
    "hidden-left-out": Generated(with_second, following_second, known=1),
}


def toy(case, random, events):
    """The simulation's true and reco values, and the measured ones."""
    measured = case.events(random, random.poisson(events), True)[1]
    return *case.events(random, 3 * events, False), measured[np.isfinite(measured[:, 0])]


def measure(case, true, reco, measured):
    weights = ju.reweight(ju.Simulation(true, reco), measured)
    pairs = enumerate(zip(case.observables(true), case.edges, strict=True))
    return weights, ju.join({str(k): weights.histogram(x, np.r_[-np.inf, e, np.inf]) for k, (x, e) in pairs})


def score(name, events, toys, seed):
    case, random = CASES[name], np.random.default_rng(seed)
    nature = case.observables(case.events(random, 4_000_000, True)[0])
    truth = np.concatenate([np.bincount(np.digitize(*pair)) for pair in zip(nature, case.edges, strict=True)])
    truth = truth * events / 4_000_000
    rows, tests = [], []
    for _ in range(toys):
        with warnings.catch_warnings(action="ignore"):
            weights, result = measure(case, *toy(case, random, events))
        covered = [(low <= truth) & (truth <= high) for low, high in map(result.interval, (0.6827, 0.95))]
        rows.append([result.values / truth - 1, result.errors / truth, *covered])
        tests.append([not weights.converged, weights.p_value < 0.05, weights.stray_share > 0])
    misses, errors, narrow, wide = np.moveaxis(rows, 1, 0)
    bias = abs((misses / errors).mean(axis=0))
    failed, poor, stray = np.mean(tests, axis=0)
    return (
        f"| {name} | {np.mean(misses**2) ** 0.5:.2%} | {np.mean(errors**2) ** 0.5:.2%} "
        f"| {narrow.mean():.2f}, {wide.mean():.2f} | {narrow.mean(axis=0).min():.2f}, {wide.mean(axis=0).min():.2f} "
        f"| {bias.max():.1f} (bin {bias.argmax()}) | {poor:.2f} | {stray:.2f} | {failed:.2f} |"
    )


def many_events(size):
    """Seconds, and GiB beyond the input, for so many simulated events of six variables."""
    random = np.random.default_rng(0)
    true, reco, measured = (random.standard_normal((count, 6)) for count in (size, size, size // 3))
    reco *= 0.5
    reco += true
    measured *= 1.1
    before = peak_gib()

    def work():
        return ju.reweight(ju.Simulation(true, reco), measured).histogram("x0", np.linspace(-3, 3, 21)).errors

    # The first call compiles.
    return min(once(work), once(work)), peak_gib() - before


def unbinned():
    """`PROTOTYPE` may name a script whose `reweight(true, reco, measured).sums(indicators)` is the NumPy baseline."""
    if "PROTOTYPE" in os.environ:
        case, baseline = CASES["jets"], runpy.run_path(os.environ["PROTOTYPE"])["reweight"]
        true, *others = toy(case, np.random.default_rng(0), 20_000)
        inside = np.hstack(
            [np.eye(10)[np.digitize(*pair)] for pair in zip(case.observables(true), case.edges, strict=True)]
        )
        with warnings.catch_warnings(action="ignore"):
            ours = seconds(lambda: measure(case, true, *others)[1].errors)
        yield Row(
            "reweight and 60 bins, 60,000 jets | NumPy", ours, seconds(lambda: baseline(true, *others).sums(inside)), 4
        )
    (some, _), (many, memory) = (
        json.loads(new_process(f"from benchmarks.unbinned import *\nprint(json.dumps(many_events({size})))"))
        for size in (2_500_000, 10_000_000)
    )
    yield Row("reweight, 1e7 events of six variables | a quarter of them", many, some, 4.4, at_most=True)
    yield Row("its peak memory beyond the input, GiB | 2 GiB", memory, 2, 1, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for option, default in (("--events", 20_000), ("--toys", 100), ("--seed", 2027)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    print("| Case | Rms miss | Rms error | Coverage | Worst bin | Worst bias | p < 0.05 | Strays | Failed |")
    for name in options.cases:
        print(score(name, options.events, options.toys, options.seed), flush=True)
