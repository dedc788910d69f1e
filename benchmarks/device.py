"""A GPU against the CPU of the same machine: `python -m benchmarks.device [NAME ...]`.

Each side runs in a new process. A time is the median of three calls after the one that compiles.
"""

import json
import sys

import jax
import numpy as np

import jaxunfold as ju
from benchmarks import scenarios
from benchmarks.calls import Inputs
from benchmarks.measure import log_model, new_process, once, seconds, stored
from jaxunfold.solver.threads import cores


def scan_of(name, taus, ds):
    problem = stored(name)
    grid = {"tau": np.geomspace(*problem["tau"][[0, -1]], taus), "d": np.geomspace(0.01, 10, ds)}
    model = log_model(problem)

    def run():
        assert ju.scan(model, problem["counts"], progress=False, **grid).converged.all()

    return run


def toys_of(method, truth, n):
    def run():
        assert not ju.toys(method, truth, n).failures

    return run


def prompt():
    case = scenarios.stored("prompt")
    return ju.Response(case.matrix, case.true_edges, case.reco_edges, case.simulated), case


def large_toys():
    inputs = Inputs(150, 600, 10**6, ".")
    return toys_of(inputs.model, inputs.truth, 4096)


def one(function, method, counts):
    return lambda: function(method, counts)


WORKS = {
    "million": ("A scan of a million fits, 60x15", lambda: scan_of("small", 1000, 1000)),
    "medium": ("A scan of 100,000 fits, 200x50", lambda: scan_of("medium", 400, 250)),
    "large": ("A scan of 4,096 fits, 1000x200", lambda: scan_of("large", 64, 64)),
    "toys": ("100,000 toys of a fit, 60x15", lambda: toys_of(log_model(p := stored("small")), p["truth"], 10**5)),
    "large_toys": ("4,096 toys of a fit, 600x150", large_toys),
    "unfold_toys": ("32,768 toys of `unfold`, 45x15", lambda: toys_of(prompt()[0], prompt()[1].truth, 2**15)),
    "fit": ("One fit, 60x15", lambda: one(ju.fit, log_model(p := stored("small")), p["counts"])),
    "large_fit": ("One fit, 1000x200", lambda: one(ju.fit, log_model(p := stored("large")), p["counts"])),
    "unfold": ("One `unfold`, 45x15", lambda: one(ju.unfold, prompt()[0], prompt()[1].toys[0])),
}


def timed(names):
    """The device's name, and each work's first and warm seconds."""
    works = (WORKS[name][1]() for name in names)
    times = [(once(work), seconds(work, 3)) for work in works]
    return jax.devices()[0].device_kind, jax.__version__, times


if __name__ == "__main__":
    names = sys.argv[1:] or list(WORKS)
    code = f"from benchmarks.device import *; print(json.dumps(timed({names})))"
    device, version, on_device = json.loads(new_process(code))
    *_, on_cpu = json.loads(new_process(code, JAX_PLATFORMS="cpu"))
    print(f"{device} and {cores()} CPU cores, JAX {version}; seconds\n")
    print("| Work | GPU, first | Warm | CPU, first | Warm | Times faster |\n" + "|---" * 6 + "|")
    for name, ours, theirs in zip(names, on_device, on_cpu, strict=True):
        cells = " | ".join(f"{number:.3g}" for number in (*ours, *theirs, theirs[1] / ours[1]))
        print(f"| {WORKS[name][0]} | {cells} |")
