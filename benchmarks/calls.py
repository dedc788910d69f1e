"""Seconds for each public call, first and warm, at two sizes: `python -m benchmarks.calls [NAME ...]`.

Each is timed in a new process, with inputs that are made here.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxunfold as ju
from benchmarks.measure import new_process, once, seconds

# True bins, reco bins and simulated events.
SIZES = [(15, 60, 10**5), (150, 600, 10**6)]
TAUS = np.geomspace(1e-7, 1, 100)


class Inputs:
    """The fit is made on first use, so that a call finds nothing compiled that it does not need."""

    def __init__(self, true_bins, reco_bins, events, folder):
        random, self.folder = np.random.default_rng(1), Path(folder)
        self.edges = np.linspace(0, 10, true_bins + 1), np.linspace(0, 10, reco_bins + 1)
        self.true, real = random.exponential(3, events) % 10, random.gamma(1.2, 2, events // 10) % 10
        self.reco, self.measured = random.normal(self.true, 0.4), random.normal(real, 0.4)
        self.features = np.column_stack([self.reco, random.normal(self.true, 1)])
        self.truth = np.histogram(real, self.edges[0])[0]
        self.response = ju.Response.from_events(self.true, self.reco, *self.edges)
        self.counts = self.response.count(self.measured)
        self.model = ju.Model(self.response, ju.LogTikhonov(1e-2 * (15 / true_bins) ** 3, 1))

    @functools.cached_property
    def fit(self):
        return ju.fit(self.model, self.counts)

    def unfold_command(self):
        for name, table in {"matrix": self.response.matrix, "counts": self.counts.counts}.items():
            np.savetxt(self.folder / f"{name}.csv", table, delimiter=",")
        files = ["--response", f"{self.folder}/matrix.csv", "--counts", f"{self.folder}/counts.csv"]
        arguments = ["unfold", *files, "--true-axis", "columns", "--output", f"{self.folder}/result.npz"]
        code = f"import sys; from jaxunfold.cli import main; sys.argv[1:] = {arguments}; sys.exit(main())"
        return lambda: new_process(code, cache=self.folder)


call = functools.partial
CALLS = {
    "from_events": lambda i: call(ju.Response.from_events, i.true, i.reco, *i.edges),
    "TreeBinning.fit": lambda i: call(ju.TreeBinning.fit, i.features, i.true),
    "unfold": lambda i: call(ju.unfold, i.response, i.counts),
    "fit": lambda i: call(ju.fit, i.model, i.counts),
    "profile_interval": lambda i: i.fit.profile_interval,
    "scan": lambda i: lambda: ju.scan(i.model, i.counts, tau=TAUS).best(),
    "sample": lambda i: call(ju.sample, i.model, i.counts, progress=False),
    "toys": lambda i: call(ju.toys, i.model, i.truth),
    "validate": lambda i: call(ju.validate, i.model, i.counts),
    "iterative_bayes": lambda i: call(ju.iterative_bayes, i.response, i.counts),
    "wiener_svd": lambda i: call(ju.wiener_svd, i.response, i.counts.counts, i.counts.counts + 1),
    "save+load": lambda i: lambda fit=i.fit, path=i.folder / "fit.npz": (fit.save(path), ju.load(path)),
    "plot": lambda i: lambda fit=i.fit: fit.plot().figure.savefig(i.folder / "fit.png"),
    "command": Inputs.unfold_command,
}


def first_and_warm(name, size):
    with tempfile.TemporaryDirectory() as folder:
        work = CALLS[name](Inputs(*size, folder))
        return f"{once(work):>10.3g} {seconds(work, 5):>10.3g}"


if __name__ == "__main__":
    print(f"{'':<18}", *(f"{f'{reco}x{true}: first':>14} {'warm':>6}" for true, reco, _ in SIZES))
    for name in sys.argv[1:] or CALLS:
        codes = [f"from benchmarks.calls import *; print(first_and_warm({name!r}, {size}), end='')" for size in SIZES]
        print(f"{name:<18}", *(new_process(code, MPLBACKEND="Agg").decode() for code in codes), flush=True)
