"""Whole experiments from events: each toy draws every simulated sample, the nuisances and the data anew.

python -m benchmarks.experiments [--toys 200] [--seed 100] [--sizes 0.1:10 1:3] [collider collider_events muons on_off]

A size is the number of simulated events over that of the data, and the number of reco bins for each true bin. The seed
also sets the true spectrum's departure from the simulated one. collider_events goes through `unfold_events`, which
chooses the reco bins if their number is 0.
"""

import argparse
import functools
import warnings
from typing import ClassVar, NamedTuple

import numpy as np

import jaxunfold as ju
from benchmarks.coverage import header, row
from jaxunfold import Systematic, datasets

SIZES = ["100:3", "10:1", "1:3", "0.1:10"]


class Toy(NamedTuple):
    """The arguments of `unfold`, or of the experiment's own `method`, and what nature was."""

    arguments: tuple
    truth: np.ndarray
    nuisances: dict[str, float]


class Density:
    """Draws from, and integrates, a function on a fine grid."""

    def __init__(self, function, grid):
        self.grid = grid
        values = function((grid[1:] + grid[:-1]) / 2) * np.diff(grid)
        self.below = np.append(0, np.cumsum(values)) / values.sum()

    def draw(self, random, mean):
        return np.interp(random.random(random.poisson(mean)), self.below, self.grid)

    def shares(self, edges):
        return np.diff(np.interp(edges, self.grid, self.below))


def departure(seed, place):
    """A factor on the simulated spectrum: a tilt, and a bump or a dip, for places from 0 to 1."""
    tilt, height, centre = np.random.default_rng(seed).uniform([-0.6, -0.2, 0.2], [0.6, 0.3, 0.7])
    return np.exp(tilt * place) * (1 + height * np.exp(-(((place - centre) / 0.15) ** 2) / 2))


class Collider:
    """A transverse momentum with an open last bin, feed-in, 15% fakes, 10% negative weights and a control region."""

    EVENTS = 6000
    EDGES = np.array([30, 45, 65, 90, 130, 190, np.inf])
    GRID = np.geomspace(20, 2000, 4001)
    BACKGROUNDS: ClassVar = {"top": (600, 1500, 70.0), "multijet": (300, 0, 35.0)}
    # Parameters of the detector: those that shift the same events, reweight them, or come from other events.
    SHIFTS = ("scale", "offset", "resolution")
    WEIGHTS = tuple(f"efficiency {k}" for k in range(8))
    SAMPLES = ("shower", "generator", "pile-up")
    SHAPES = ("top shape", "multijet shape")
    RATES = tuple(f"rate {k}" for k in range(12))

    def __init__(self, seed, size, per_bin):
        self.size = size
        self.simulated = Density(lambda x: (x + 40) ** -4.5, self.GRID)
        self.nature = Density(lambda x: (x + 40) ** -4.5 * departure(seed, np.log(x / 30) / np.log(10)), self.GRID)
        inner = ju.Grid(np.append(self.EDGES[:-1], 400)).subdivided(per_bin).edges
        self.reco_edges = np.append(inner[:-1], np.inf)

    def smeared(self, true, noise, z):
        scale = 1 + 0.01 * z.get("scale", 0) + 0.01 * z.get("shower", 0) * np.log(true / 60)
        width = 0.12 * (1 + 0.1 * z.get("resolution", 0) + 0.1 * z.get("pile-up", 0))
        return true * scale * np.exp(width * noise) + 0.5 * z.get("offset", 0)

    def efficiency(self, true, reco, z):
        waves = sum(z.get(name, 0) * self.wave(k, reco) for k, name in enumerate(self.WEIGHTS))
        return 0.6 * (1 - 8 / true) * (1 + 0.05 * z.get("generator", 0)) * (1 + waves)

    @staticmethod
    def wave(k, reco):
        return 0.012 * np.cos(0.5 * k * np.log(np.maximum(reco, 1)) + k)

    def signs(self, random, count):
        return np.where(random.random(count) < 0.1, -1.0, 1.0) / 0.8 / self.size

    def sample(self, random, z):
        """A function that gives the response of one sample, with the same events at any other parameters."""
        true = self.simulated.draw(random, self.size * self.EVENTS / 0.35)
        noise = random.standard_normal(len(true))
        weights = self.signs(random, len(true))
        detected = random.random(len(true)) < self.efficiency(true, true, z)
        labelled = np.where(random.random(len(true)) < 0.15, np.nan, true)

        def response(moved, wave=None):
            reco = self.smeared(true, noise, z | moved)
            factors = {} if wave is None else {"reco_weights": weights * (1 + self.wave(wave, reco))}
            return ju.Response.from_events(labelled, reco, self.EDGES, self.reco_edges, weights, detected, **factors)

        return response

    def background(self, random, name, size, factor=1.0, shape=0.0):
        signal_region, control, slope = self.BACKGROUNDS[name]
        reco = 30 + random.exponential(slope * (1 + 0.1 * shape), random.poisson(size * factor * signal_region))
        counts = ju.Grid(self.reco_edges).count(reco, np.full(len(reco), 1 / size))
        events = random.poisson(size * factor * control, 1)
        return {"signal": counts, "control": ju.Counts(events / size, events / size**2)}

    def __call__(self, random):
        names = (*self.SHIFTS, *self.WEIGHTS, *self.SAMPLES, *self.SHAPES, *self.RATES, "top rate", "multijet rate")
        z = dict(zip(names, random.standard_normal(len(names)), strict=True))
        nominal = self.sample(random, {})
        control = ju.Response(np.zeros((1, 6)), self.EDGES)
        response = ju.Response.join_datasets({"signal": nominal({}), "control": control})
        middles = np.minimum(self.reco_edges[1:], 400)
        rates = {name: 0.01 * np.sin(0.2 * k * np.log(middles) + 1) for k, name in enumerate(self.RATES)}

        def varied(name, *sides):
            return Systematic.from_responses(name, *({"signal": side} for side in sides))

        systematics = [varied(name, nominal({name: 1}), nominal({name: -1})) for name in self.SHIFTS]
        systematics += [varied(name, nominal({}, k)) for k, name in enumerate(self.WEIGHTS)]
        systematics += [varied(name, self.sample(random, {name: 1})({})) for name in self.SAMPLES]
        systematics += [Systematic.rate(name, np.append(rate, 0)) for name, rate in rates.items()]
        backgrounds = {name: self.background(random, name, self.size) for name in self.BACKGROUNDS}
        for name in self.BACKGROUNDS:
            other = {name: self.background(random, name, self.size, shape=1)}
            systematics += [Systematic.from_backgrounds(f"{name} shape", other)]
            systematics += [Systematic.background(f"{name} rate", 0.2, of=name)]

        true = self.nature.draw(random, self.EVENTS / 0.35)
        reco = self.smeared(true, random.standard_normal(len(true)), z)
        bins = np.searchsorted(self.reco_edges, reco, "right").clip(1, len(middles)) - 1
        factors = np.prod([1 + z[name] * rate for name, rate in rates.items()], axis=0)[bins]
        seen = random.random(len(true)) < self.efficiency(true, reco, z) * factors
        counts = {"signal": np.histogram(reco[seen], self.reco_edges)[0], "control": 0}
        for name in self.BACKGROUNDS:
            real = self.background(random, name, 1, max(1 + 0.2 * z[f"{name} rate"], 0), z[f"{name} shape"])
            counts = {region: counts[region] + real[region].counts for region in counts}
        truth = 0.85 * self.EVENTS / 0.35 * self.nature.shares(self.EDGES)
        return Toy((response, counts, backgrounds, systematics), truth, z)


class ColliderEvents(Collider):
    """The same as events and variations. The control region is a last reco bin, where the reco bins are given."""

    CONTROL = 1e6

    def __init__(self, seed, size, per_bin):
        super().__init__(seed, size, per_bin or 1)
        self.reco_bins = {"pt": np.r_[self.reco_edges[:-1], self.CONTROL, np.inf]} if per_bin else None

    def method(self, *arguments):
        return ju.unfold_events(*arguments, reco_bins=self.reco_bins).select("pt")

    def simulation(self, random, z):
        """With a function that gives the reco values of its events at other parameters."""
        true = self.simulated.draw(random, self.size * self.EVENTS / 0.35)
        smeared = functools.partial(self.smeared, true, random.standard_normal(len(true)))
        detected, fiducial = random.random(len(true)) < self.efficiency(true, true, z), random.random(len(true)) > 0.15
        return ju.Simulation(true, smeared(z), self.signs(random, len(true)), detected, fiducial=fiducial), smeared

    def others(self, random, name, size, factor=1.0, shape=0.0):
        signal_region, control, slope = self.BACKGROUNDS[name]
        reco = 30 + random.exponential(slope * (1 + 0.1 * shape), random.poisson(size * factor * signal_region))
        reco = np.append(reco, np.full(random.poisson(size * factor * control * bool(self.reco_bins)), self.CONTROL))
        return ju.Simulation(None, reco, np.full(len(reco), 1 / size))

    def rates(self, reco):
        return [0.01 * np.sin(0.2 * k * np.log(reco.clip(1, 400)) + 1) for k in range(len(self.RATES))]

    def __call__(self, random):
        names = (*self.SHIFTS, *self.WEIGHTS, *self.SAMPLES, *self.SHAPES, *self.RATES, "top rate", "multijet rate")
        z = dict(zip(names, random.standard_normal(len(names)), strict=True))
        nominal, smeared = self.simulation(random, {})
        changes = [*(self.wave(k, nominal.reco) for k in range(len(self.WEIGHTS))), *self.rates(nominal.reco)]
        systematics = [
            ju.Variation(name, nominal.replace(reco_weights=nominal.weights * (1 + change)))
            for name, change in zip(self.WEIGHTS + self.RATES, changes, strict=True)
        ]
        for name in self.SHIFTS:
            systematics += [ju.Variation(name, *(nominal.replace(reco=smeared({name: side})) for side in (1, -1)))]
        systematics += [ju.Variation(name, self.simulation(random, {name: 1})[0]) for name in self.SAMPLES]
        backgrounds = {name: self.others(random, name, self.size) for name in self.BACKGROUNDS}
        for name in self.BACKGROUNDS:
            systematics += [ju.Variation(f"{name} shape", self.others(random, name, self.size, shape=1), of=name)]
            systematics += [Systematic.background(f"{name} rate", 0.2, of=name)]

        true = self.nature.draw(random, self.EVENTS / 0.35)
        reco = self.smeared(true, random.standard_normal(len(true)), z)
        factors = np.prod([1 + z[name] * rate for name, rate in zip(self.RATES, self.rates(reco), strict=True)], axis=0)
        measured = [reco[random.random(len(true)) < self.efficiency(true, reco, z) * factors]]
        for name in self.BACKGROUNDS:
            measured += [self.others(random, name, 1, max(1 + 0.2 * z[f"{name} rate"], 0), z[f"{name} shape"]).reco]
        truth = 0.85 * self.EVENTS / 0.35 * self.nature.shares(self.EDGES)
        return Toy((nominal, np.concatenate(measured), {"pt": self.EDGES}, backgrounds, systematics), truth, z)


class Muons:
    """The built-in muon detector, with tree bins on two proxies, and five parameters that vary event by event."""

    EVENTS = 5000
    EDGES = np.geomspace(1e4, 10**6.4, 7)

    def __init__(self, seed, size, per_bin):
        self.size = size
        self.example = ju.datasets.muons(seed, 40_000, self.EVENTS)
        energy, proxies, _, detected = self.example.simulation
        self.tree = ju.TreeBinning.fit(proxies, energy, None, 6 * per_bin, detected=detected)
        self.generated = round(size * self.EVENTS / detected.mean())
        self.exposure = self.example.live_time
        self.total = self.example.truth().sum()

        def flux(x):
            place = np.log(x / self.EDGES[0]) / np.log(self.EDGES[-1] / self.EDGES[0])
            return (x**-3.7 + 0.03e-4 * x**-2.7) * departure(seed, place)

        self.nature = Density(flux, datasets._ENERGIES)

    def __call__(self, random):
        priors = self.example.priors
        energy, proxies, weights, detected = datasets._simulate(random, self.generated, self.exposure, {})
        response = ju.Response.from_events(energy, proxies, self.EDGES, self.tree, weights, detected)
        drawn = {name: prior.draw(random, self.generated) for name, prior in priors.items()}
        _, proxies, weights, detected = datasets._simulate(random, self.generated, self.exposure, drawn)
        reco = {name: column[detected] for name, column in proxies.items()}
        systematics = [
            Systematic.from_events(name, drawn[name][detected], reco, self.tree, prior, weights=weights[detected])
            for name, prior in priors.items()
        ]
        z = {name: float(prior.draw(random)) for name, prior in priors.items()}
        energy = self.nature.draw(random, self.total)
        energy = energy[random.random(len(energy)) < datasets._passes_near(energy)]
        proxies, detected = datasets._detect(random, energy, z)
        counts = self.tree.count({name: column[detected] for name, column in proxies.items()})
        return Toy((response, counts, None, systematics), self.total * self.nature.shares(self.EDGES), z)


class OnOff:
    """A gamma-ray source over a background that an off region measures, with an energy scale and an area."""

    EVENTS = 2000
    EDGES = np.geomspace(0.3, 30, 7)
    GRID = np.geomspace(0.1, 100, 3001)

    def __init__(self, seed, size, per_bin):
        self.size = size
        self.simulated = Density(lambda x: x**-2.0, self.GRID)
        self.nature = Density(lambda x: x**-2.4 * departure(seed, np.log10(x / 0.3) / 2), self.GRID)
        self.reco_edges = np.geomspace(0.3, 30, 6 * per_bin + 1)
        self.background = 3000 * Density(lambda x: x**-2.7, self.GRID).shares(self.reco_edges) / 0.15

    def observed(self, random, density, mean, area=0.0):
        true = density.draw(random, mean)
        detected = random.random(len(true)) < 0.7 * (1 + 0.1 * area) * true / (true + 0.5)
        return true, true * random.lognormal(0, 0.2, len(true)), detected

    def __call__(self, random):
        true, reco, detected = self.observed(random, self.simulated, self.size * self.EVENTS / 0.15)
        nominal, up, down = (
            ju.Response.from_events(true, scale * reco, self.EDGES, self.reco_edges, None, detected)
            for scale in (1, 1.05, 0.95)
        )
        systematics = [Systematic.from_responses("scale", up, down), Systematic.rate("area", 0.1)]
        scale, area = random.standard_normal(2)
        _, reco, detected = self.observed(random, self.nature, self.EVENTS / 0.09, area)
        on = np.histogram((1 + 0.05 * scale) * reco[detected], self.reco_edges)[0] + random.poisson(self.background)
        off = ju.OffRegion(random.poisson(self.background / 0.2), 0.2)
        truth = self.EVENTS / 0.09 * self.nature.shares(self.EDGES)
        return Toy((nominal, on, off, systematics), truth, {"scale": scale, "area": area})


EXPERIMENTS = {"collider": Collider, "collider_events": ColliderEvents, "muons": Muons, "on_off": OnOff}


class Outcome(NamedTuple):
    """`covered` is [toy, level, bin], with the total as the last bin. A toy that fails covers nothing."""

    covered: np.ndarray
    pulls: np.ndarray
    widths: np.ndarray
    nuisance_pulls: np.ndarray
    failures: list[str]


def measure(experiment, toys, seed, method=ju.unfold):
    random = np.random.default_rng(seed)
    rows, failures = [], []
    for _ in range(toys):
        try:
            toy = experiment(random)
            result = getattr(experiment, "method", method)(*toy.arguments)
            if not result.converged:
                raise ju.InputError(result.summary()["status"])
        except ju.InputError as error:
            failures.append(str(error))
            continue
        total = result.rebin(experiment.EDGES[[0, -1]])
        truth = np.append(toy.truth, toy.truth.sum())
        low, high = np.moveaxis(
            [np.hstack([result.interval(level), total.interval(level)]) for level in (0.6827, 0.95)], 1, 0
        )
        pulls = (np.append(result.values, total.values) - truth) / np.append(result.errors, total.errors)
        nuisances = [(result.nuisances[name] - z) / result.nuisance_errors[name] for name, z in toy.nuisances.items()]
        rows.append(((low <= truth) & (truth <= high), pulls, (high - low)[0] / 2 / truth, nuisances))
    covered, *others = (
        map(np.array, zip(*rows, strict=True)) if rows else [np.zeros((0, 2, 7), bool), *[np.full((1, 7), np.nan)] * 3]
    )
    return Outcome(np.pad(covered, ((0, len(failures)), (0, 0), (0, 0))), *others, failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="experiment", help=", ".join(EXPERIMENTS))
    parser.add_argument("--toys", type=int, default=200)
    parser.add_argument("--seed", type=int, default=100, help="those below 100 served to develop the method")
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--verbose", action="store_true", help="print each bin, and why toys failed")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ju.UnfoldingWarning)
    header("Experiment", "Simulation", "Reco bins", "Worst bin", "Total", "Nuisances' pulls", "Median error", "Failed")
    for name in options.names or EXPERIMENTS:
        for number, size in enumerate(options.sizes):
            share, per_bin = size.split(":")
            seed = options.seed + number
            found = measure(EXPERIMENTS[name](seed, float(share), int(per_bin)), options.toys, seed)
            coverage = found.covered.mean(axis=0)
            pairs = ("{:.2f}, {:.2f}".format(*each) for each in (coverage[:, :-1].min(axis=1), coverage[:, -1]))
            width = np.median(found.widths[:, :-1])
            row(name, share, per_bin, *pairs, float(found.nuisance_pulls.std()), f"{width:.1%}", len(found.failures))
            if options.verbose:
                show = functools.partial(np.array2string, precision=2, suppress_small=True, max_line_width=200)
                print("    bias", show(found.pulls.mean(axis=0)), "scatter", show(found.pulls.std(axis=0)))
                print(
                    "    widths",
                    show(np.median(found.widths, axis=0)),
                    "nuisances",
                    show(found.nuisance_pulls.std(axis=0)),
                )
                print(*sorted({f"    {text[:150]}" for text in found.failures})[:4], sep="\n", flush=True)


if __name__ == "__main__":
    main()
