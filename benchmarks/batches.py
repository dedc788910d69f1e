"""Batches against loops in Python."""

import warnings

import numpy as np

import jaxunfold as ju
from benchmarks.measure import Row, log_model, once, seconds, stored


def light_curve(rows=512):
    problem = stored("small")
    response = ju.Response(problem["response"], np.arange(16.0))
    random = np.random.default_rng(0)
    times = random.uniform(0.1, 1, rows)
    on = random.poisson(times[:, None] * (problem["response"] @ problem["truth"]))
    off = random.poisson(0.5, on.shape)

    def loop(backgrounds):
        return [ju.unfold(response, *row).scale(1 / time) for *row, time in zip(on, backgrounds, times, strict=True)]

    for label, whole, each in [
        ("", None, [None] * rows),
        (", off counts", ju.OffRegion(off, 0.2), [ju.OffRegion(row, 0.2) for row in off]),
    ]:
        ways = (lambda b=whole: ju.unfold_each(response, on, times, b), lambda b=each: loop(b))
        yield Row(f"unfold_each, {rows} rows of 60x15{label}, first | a loop", *map(once, ways))
        yield Row("the same, warm | a loop", *map(seconds, ways))
    batch, singles = (way() for way in ways)
    for label, read in [
        ("rebin and interval", lambda result: result.rebin([0, 5, 15]).interval()),
        ("density and breakdown", lambda result: result.density().breakdown()),
        ("compare", lambda result: result.compare(problem["truth"])),
    ]:
        ways = (lambda read=read: read(batch), lambda read=read: list(map(read, singles)))
        yield Row(f"their {label} | a loop", *map(seconds, ways))


def sums_of_penalties():
    problem = stored("small")
    both = ju.LogTikhonov(1e-2, 1.0) + ju.LogTikhonov(1.0, 1.0, order=1)
    model = ju.Model(ju.Response(problem["response"]), both)
    taus = np.geomspace(1e-4, 1, 20)
    counts = problem["counts"]

    def loop():
        return [ju.fit(model.with_regularizer(tau_0=a, tau_1=b), counts) for a in taus for b in 100 * taus]

    with warnings.catch_warnings(action="ignore", category=ju.UnfoldingWarning):
        ways = (lambda: ju.scan(model, counts, tau_0=taus, tau_1=100 * taus), loop)
        yield Row("a scan of two strengths, 400 fits, first | a loop", *map(once, ways))
        yield Row("the same, warm | a loop", *map(seconds, ways))
        scan = ways[0]()
        ways = (
            lambda: scan.at(tau_0=0.01, tau_1=1.0),
            lambda: ju.fit(model.with_regularizer(tau_0=0.01, tau_1=1.0), counts),
        )
        yield Row("scan.at, first | a fit, warm", *map(once, ways))
        yield Row("scan.at | a fit", *map(seconds, ways))


def best_of_a_scan():
    problem = stored("small")
    grid = {"tau": np.geomspace(1e-4, 1, 500), "d": np.geomspace(0.01, 10, 400)}

    def scan():
        return ju.scan(log_model(problem), problem["counts"], **grid)

    with warnings.catch_warnings(action="ignore", category=ju.UnfoldingWarning):
        yield Row("best() of 200,000 fits | their scan", seconds(scan().best), seconds(scan), None, True)
