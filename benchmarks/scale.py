"""Many events, many fits, many bins and many devices. Most of these need a new process."""

import json
import os
import re
from pathlib import Path

import jax
import numpy as np
import scipy.sparse
from scipy.special import ndtr

import jaxunfold as ju
from benchmarks.measure import Row, log_model, new_process, once, seconds, stored


def events():
    random, edges = np.random.default_rng(0), (np.linspace(0, 5, 16), np.linspace(0, 5, 61))
    true = random.exponential(size=10**7)
    reco = true + random.normal(0, 0.3, len(true))
    ours = seconds(lambda: ju.Response.from_events(true, reco, true_bins=edges[0], reco_bins=edges[1]))
    yield Row(
        "from_events, 1e7 events | numpy.histogram2d",
        ours,
        seconds(lambda: np.histogram2d(true, reco, edges)),
        2,
    )


def peak_gib():
    """From Linux's own count: `getrusage` would report the parent's peak, where that is higher."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def _in_new_process(call, prelude="", **environment):
    return json.loads(
        new_process(f"{prelude}\nfrom benchmarks.scale import *\nprint(json.dumps({call}))", **environment)
    )


def long_scan(fits):
    """Its seconds, the process's peak memory and the size of its results, in GiB."""
    problem = stored("small")
    grid = {"tau": np.geomspace(1e-4, 10, 1000), "d": np.geomspace(0.01, 10, fits // 1000)}
    model, results = log_model(problem), []

    def run():
        scan = ju.scan(model, problem["counts"], progress=False, **grid)
        assert scan.converged.all()
        results.append(sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(scan)) / 2**30)

    return seconds(run, 3), peak_gib(), results[0]


def million_fits():
    (tenth, _, _), (whole, peak, results) = (_in_new_process(f"long_scan({fits})") for fits in (10**5, 10**6))
    yield Row("a million fits | ten times a tenth of them", whole, 10 * tenth, None, True)
    yield Row("a million fits: peak GiB beyond their results | 1 GiB", peak - results, 1, 1, True)


def two_devices():
    first, second = sorted(os.sched_getaffinity(0))[:2]
    pinned, two = (
        _in_new_process(
            "long_scan(200_000)",
            f"import os; os.sched_setaffinity(0, {cores})",
            JAX_PLATFORMS="cpu",
            JAX_NUM_CPU_DEVICES=str(len(cores)),
        )[0]
        for cores in ({first}, {first, second})
    )
    yield Row("200,000 fits on two CPU devices | one pinned core", two, pinned, 1.6)


def image_problem(side):
    """A two-dimensional spectrum on side^2 bins, seen in four times as many."""
    edges = np.arange(side + 1.0)
    chances = np.diff(ndtr((np.arange(0, side + 0.1, 0.5)[:, None] - edges[1:] + 0.5) / 0.8), axis=0)
    blur = scipy.sparse.csr_array(np.where(chances > 1e-4, chances, 0))
    matrix, (x, y) = scipy.sparse.kron(blur, blur), np.indices((side, side)) / side
    truth = (3000 * np.exp(-5 * x - 3 * y) + 300 * np.exp(-((x - 0.6) ** 2 + (y - 0.4) ** 2) / 0.005)).ravel()
    return ju.Response(matrix, [edges, edges]), np.random.default_rng(0).poisson(matrix @ truth)


def large_fit():
    response, counts = image_problem(100)
    model, fits = ju.Model(response, ju.LogTikhonov(1e-3, 0.1)), []
    elapsed = once(lambda: fits.append(ju.fit(model, counts)))
    assert fits[0].converged
    return elapsed, once(lambda: fits[0].errors_of([0, 5050, 9999])), peak_gib()


def large_problem():
    fit, errors, peak = _in_new_process("large_fit()")
    yield Row(f"40,000 x 10,000 fit in {fit:.1f} s, 3 errors in {errors:.1f} s: peak GiB | 4 GiB", peak, 4, 1, True)
