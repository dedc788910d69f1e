"""Several observables of the same events: their correlations and chi2 against toys, and the speed of the one pass.

python -m benchmarks.events [--toys 2000] [--events 10000000] [toys speed files]

Each toy draws the simulation, the background's sample, the nuisances and the data anew.
"""

import argparse
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxunfold as ju
from benchmarks.coverage import header, row
from jaxunfold.methods.events.inputs import BinnedEvents

BINS = {"pt": np.array([0, 15, 35, 70, 150.0]), "mass": np.array([0, 20, 45, 85, 200.0]), "y": np.linspace(0, 2.4, 5)}
# They are open, so that every observable counts every event.
RECO_BINS = {name: np.r_[-np.inf, ju.Grid(edges).subdivided(3).edges[1:-1], np.inf] for name, edges in BINS.items()}
RESOLUTION = {"pt": 4.0, "mass": 5.0, "y": 0.15}


def true_events(random, count):
    """Three correlated observables, which all lie inside their bins."""
    pt = -45 * np.log1p(-random.random(count) * -np.expm1(-150 / 45))
    mass = pt * random.uniform(0.8, 1.2, count) + random.uniform(0, 20, count)
    return {"pt": pt, "mass": mass, "y": 2.4 * random.random(count) ** (1 + pt / 100)}


def smeared(random, true):
    return {name: random.normal(column, RESOLUTION[name]) for name, column in true.items()}


def scaled(reco, z):
    return reco | {name: (1 + 0.02 * z) * reco[name] for name in ("pt", "mass")}


class Case(NamedTuple):
    """One kind of experiment.

    Attributes:
        size: the simulated events over the data's.
        background: its share of the data. It alone reaches the sidebands of pt and y, so both fits measure its rate.
        shifted: with an energy scale from shifted columns, and an efficiency from another sample.
    """

    size: float
    efficiency: float = 0.6
    weighted: bool = False
    background: float = 0.0
    shifted: bool = False
    events: int = 10_000

    def detected(self, random, true, z=0.0):
        slope = 0.0 if self.efficiency == 1 else 0.3
        chance = self.efficiency * (1 + slope * np.tanh(true["pt"] / 50 - 1)) * self.scale_factor(true, z)
        return random.random(len(chance)) < chance

    @staticmethod
    def scale_factor(true, z):
        return 1 + 0.02 * z * (0.5 + true["y"] / 2)

    def others(self, random, mean):
        reco = smeared(random, true_events(random, random.poisson(mean * self.background * self.events)))
        lots = random.random(len(reco["pt"]))
        return reco | {name: np.where(lots < share, 300.0, reco[name]) for name, share in (("pt", 0.03), ("y", 0.02))}

    def simulation(self, random, z=0.0):
        true = true_events(random, random.poisson(self.size * self.events))
        weights = np.full(len(true["pt"]), 1 / self.size)
        return ju.Simulation(true, smeared(random, true), weights, self.detected(random, true, z))

    def __call__(self, random, bins=BINS):
        simulation = self.simulation(random)
        true, weights = simulation.true, simulation.weights
        background, systematics, z = None, [], np.zeros(3)
        if self.background:
            z[:2] = random.standard_normal(2)
            sample = self.others(random, self.size)
            background = ju.Simulation(None, sample, np.full(len(sample["pt"]), 1 / self.size))
            varied = simulation.replace(reco_weights=weights * self.scale_factor(true, 1.0))
            systematics = [ju.Variation("efficiency", varied), ju.Systematic.background("rate", 0.15)]
        if self.shifted:
            z[::2] = random.standard_normal(2)
            sides = (simulation.replace(reco=scaled(simulation.reco, side)) for side in (1, -1))
            systematics = [ju.Variation("scale", *sides), ju.Variation("generator", self.simulation(random, 1.0))]
        true = true_events(random, random.poisson(self.events))
        seen = self.detected(random, true, z[0])
        others = self.others(random, 1 + 0.15 * z[1])
        reco = scaled(smeared(random, true), z[2])
        measured = {name: np.append(column[seen], others[name]) for name, column in reco.items()}
        if self.weighted:
            # Prescaled: one in three of the soft events is kept, with the weight 3.
            weights = np.where(measured["pt"] < 30, 3.0, 1.0)
            measured = ju.Simulation(None, measured, weights, random.random(len(weights)) < 1 / weights)
        sideband = [250.0] if self.background else []
        reco_bins = {name: np.r_[RECO_BINS[name][:-1], sideband, np.inf] for name in bins}
        return ju.unfold_events(simulation, measured, bins, background, systematics, reco_bins=reco_bins)

    def truth(self, bins=BINS):
        true = true_events(np.random.default_rng(0), 4_000_000)
        return np.concatenate([np.histogram(true[name], edges)[0] for name, edges in bins.items()]) * self.events / 4e6


CASES = {
    "plain": Case(10),
    "weighted data": Case(10, weighted=True),
    "small simulation": Case(0.5),
    "background and nuisances": Case(5, background=0.4),
    "no losses": Case(10, efficiency=1),
    "shifts and another sample": Case(5, shifted=True),
}


def correlation(covariance):
    errors = np.sqrt(np.diag(covariance))
    return covariance / errors / errors[:, None]


class Outcome(NamedTuple):
    """`misses` are the correlations between observables that the results give, less those of their values."""

    misses: np.ndarray
    largest: float
    chi2: np.ndarray
    ndof: np.ndarray
    p_values: np.ndarray


def measure(case, toys, seed, bins=BINS):
    """The last three fields are [toy, 2]: for the smeared truth, and for the truth as it is."""
    random = np.random.default_rng(seed)
    truth = case.truth(bins)
    values, scatter, tests = [], [], []
    for _ in range(toys):
        result = case(random, bins)
        values.append(result.values)
        scatter.append(result.propagated())
        found = (result.compare(truth, smear=smear) for smear in (True, False))
        tests.append([(each.chi2, each.ndof, each.p_value) for each in found])
    observable = np.repeat(np.arange(len(bins)), [len(edges) - 1 for edges in bins.values()])
    between = observable[:, None] < observable
    given = correlation(np.mean(scatter, axis=0))[between]
    return Outcome(given - np.corrcoef(np.transpose(values))[between], abs(given).max(), *np.moveaxis(tests, -1, 0))


def toys(options):
    header("Case", "Largest correlation", "Rms miss", "Worst miss", "chi2 / ndof", "p < 0.05", "Unsmeared", "p < 0.05")
    for number, (name, case) in enumerate(CASES.items()):
        if options.cases and name not in options.cases:
            continue
        found = measure(case, options.toys, options.seed + number)
        tests = [
            (f"{chi2:.1f} / {ndof:.1f}", f"{rejected:.3f}")
            for chi2, ndof, rejected in zip(*(x.mean(axis=0) for x in (*found[2:4], found[4] < 0.05)), strict=True)
        ]
        misses = (f"{miss:.3f}" for miss in (np.sqrt(np.mean(found.misses**2)), abs(found.misses).max()))
        row(name, float(found.largest), *misses, *tests[0], *tests[1])


COLUMNS = 100
EDGES = np.array([0, 10, 20, 30, 45, 60, 80, 100, 125, 150.0])
RECO_EDGES = ju.Grid(EDGES).subdivided(3).edges


def weight_columns(random, count):
    pt = true_events(random, count)["pt"]
    table = {"true": pt, "reco": random.normal(pt, 4), "passed": random.random(count) < 0.6}
    table["weight"] = random.uniform(0.5, 1.5, count)
    return table | {f"w{k}": table["weight"] * (1 + 1e-5 * k * pt) for k in range(COLUMNS)}


def filled(simulation, weights):
    """The response, and a systematic for each of the `weights`."""
    variations = [ju.Variation(f"w{k}", simulation.replace(weights=each)) for k, each in enumerate(weights)]
    measured = {"pt": np.array([50.0])}
    return BinnedEvents(simulation, measured, {"pt": EDGES}, None, variations, {"pt": RECO_EDGES}).inputs["pt"]


def with_boost(table, axes):
    """A migration matrix for each column, whose underflow takes the lost events."""
    import boost_histogram as bh

    reco = np.where(table["passed"], table["reco"], -1.0)
    return [
        bh.Histogram(*axes, storage=bh.storage.Weight()).fill(reco, table["true"], weight=table[name])
        for name in table
        if name.startswith("w")
    ]


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def cost(name, function, *arguments):
    """Prints the time, and from a second run the most memory that was taken."""
    found, seconds = timed(function, *arguments)
    tracemalloc.start()
    function(*arguments)
    row(name, seconds, f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
    tracemalloc.stop()
    return found


def speed(options):
    import boost_histogram as bh

    table = weight_columns(np.random.default_rng(options.seed), options.events)
    simulation = ju.Simulation({"pt": table["true"]}, {"pt": table["reco"]}, table["weight"], table["passed"])
    header(f"{options.events:,} events, {COLUMNS} weights", "CPU seconds", "Memory beyond the input")
    found = cost("jaxunfold, a column each", filled, simulation, [table[f"w{k}"] for k in range(COLUMNS)])
    histograms, seconds = timed(with_boost, table, axes := [bh.axis.Variable(e) for e in (RECO_EDGES, EDGES)])
    row("boost-histogram, the same edges", seconds, "")
    last = histograms[-1].values(flow=True)[:, 1:-1]
    np.testing.assert_allclose(found.systematics[-1].effect[0].up.matrix, last[1:-1] / last.sum(axis=0), atol=1e-12)
    regular = [bh.axis.Regular(len(axis), 0, 150) for axis in axes]
    row("boost-histogram, as many equal bins", timed(with_boost, table, regular)[1], "")
    universes = np.empty((options.events, COLUMNS))
    for k in range(COLUMNS):
        universes[:, k] = table.pop(f"w{k}")
    cost("jaxunfold, one array of universes", filled, simulation, [universes])


def files(options):
    """One file of 500,000 events is read again and again."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    header("Events in files", "CPU seconds", "Memory")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.parquet")
        table = pa.table(weight_columns(np.random.default_rng(options.seed), 500_000))
        pq.write_table(table, path, 100_000, compression="none", use_dictionary=False)
        for count in (2, options.events // 500_000):

            def source(count=count):
                return (table for _ in range(count) for table in ju.io.iter_table(path))

            simulation = ju.Simulation({"pt": "true"}, {"pt": "reco"}, "weight", "passed", source=source)
            cost(f"{count * 500_000:,}", filled, simulation, [f"w{k}" for k in range(COLUMNS)])


def main():
    parts = {"toys": toys, "speed": speed, "files": files}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--toys", type=int, default=2000)
    parser.add_argument("--cases", nargs="+", choices=CASES)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--seed", type=int, default=100, help="those below 100 served to develop the method")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ju.UnfoldingWarning)
    for name in options.names or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
