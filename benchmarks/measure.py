"""Timing, and the rows that benchmarks report."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from threadpoolctl import threadpool_limits

import jaxunfold as ju

ROOT = Path(__file__).parents[1]


class Row(NamedTuple):
    """`ours` and `theirs` are seconds, unless the work says otherwise. A ratio should reach `target`."""

    work: str
    ours: float
    theirs: float
    target: float | None = None
    at_most: bool = False

    def __str__(self):
        ratio = self.ours / self.theirs if self.at_most else self.theirs / self.ours
        verdict = ""
        if self.target is not None:
            met = ratio <= self.target if self.at_most else ratio >= self.target
            verdict = f"{'at most' if self.at_most else 'at least'} {self.target:g}: {'met' if met else 'MISSED'}"
        return f"{self.work:<68} {self.ours:>10.3g} {self.theirs:>10.3g} {ratio:>9.3g}x  {verdict}"


def seconds(work, repeats=7, budget=3.0):
    """The median time of `work()`, after one call that compiles."""
    jax.block_until_ready(work())
    times = []
    while len(times) < repeats and (len(times) < 2 or sum(times) < budget):
        times.append(once(work))
    return float(np.median(times))


def once(work):
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def one_thread(work, repeats=3):
    with threadpool_limits(1):
        return seconds(work, repeats)


def new_process(code, cache=None, **environment):
    """Runs Python code with no compiled code but what is kept under `cache`, and returns what it prints."""
    inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    inherited |= {"XDG_CACHE_HOME": str(cache)} if cache else {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=inherited | environment, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def stored(name):
    return dict(np.load(ROOT / "benchmarks" / "data" / f"{name}.npz"))


def log_model(problem, tau=1e-2, d=1.0, **parts):
    regularizer = ju.LogTikhonov(tau, d, reference=problem["acceptance"], ends="flat")
    return ju.Model(ju.Response(problem["response"]), regularizer, **parts)
