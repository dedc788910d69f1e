"""Fits, scans, toys and gradients, against loops in NumPy and against other minimisers."""

import itertools
import json

import jax
import numpy as np
from scipy.linalg import cho_factor, cho_solve

import jaxunfold as ju
from benchmarks import peers, scenarios
from benchmarks.gauss_newton import gauss_newton_fit
from benchmarks.measure import ROOT, Row, log_model, once, one_thread, seconds, stored
from benchmarks.newton import newton_fit
from benchmarks.spline_newton import shaped_scan


def scan_seconds(problem):
    model = log_model(problem)
    return seconds(lambda: ju.scan(model, problem["counts"], tau=problem["tau"], d=problem["d"])) / (
        len(problem["tau"]) * len(problem["d"])
    )


def newton_seconds(problem):
    points = list(itertools.product(problem["tau"], problem["d"]))
    inputs = problem["response"], problem["counts"], problem["acceptance"]
    return one_thread(lambda: [newton_fit(*inputs, tau, d) for tau, d in points]) / len(points)


def peaked(resolution):
    """1000x200: a peak on a falling spectrum, smeared by a Gaussian of so many true bins that ends at five sigma."""
    x, y = ((np.arange(size) + 0.5) / size for size in (200, 1000))
    distance = (y[:, None] - x) * 200 / resolution
    matrix = np.exp(-(distance**2) / 2) * (abs(distance) < 5)
    matrix /= matrix.sum(axis=0)
    truth = 5e3 * (np.exp(-6 * x) + 0.2 * np.exp(-(((x - 0.4) / 0.03) ** 2) / 2))
    counts = 1.0 * np.random.default_rng(1).poisson(matrix @ truth)
    grid = {"tau": np.geomspace(1e-6, 1e-2, 16), "d": np.geomspace(0.1, 10, 4)}
    return {"response": matrix, "counts": counts, "acceptance": np.ones(200), **grid}


def scans():
    targets = {"small": 80, "low_counts": None, "medium": 25, "large": 10}
    problems = [(name, stored(name), target) for name, target in targets.items()]
    for name, problem, target in [*problems, ("large, broad", peaked(12), 10), ("large, banded", peaked(2), 10)]:
        yield Row(f"scan, {name}, per fit | NumPy Newton", scan_seconds(problem), newton_seconds(problem), target)


def funfolding_scan():
    problem = stored("small")
    points = list(itertools.product(problem["tau"][::16], problem["d"][::16]))
    theirs = once(lambda: [peers.funfolding_fit(problem, tau, d) for tau, d in points]) / len(points)
    yield Row("scan, small, per fit | funfolding", scan_seconds(problem), theirs, 5000)


def single_fits():
    for name, target in {"small": 2, "medium": 2, "large": 3}.items():
        problem = stored(name)
        model, inputs = log_model(problem), (problem["response"], problem["counts"], problem["acceptance"])
        ours = seconds(lambda model=model, inputs=inputs: ju.fit(model, inputs[1]), 51)
        theirs = one_thread(lambda inputs=inputs: newton_fit(*inputs, 1e-2, 1.0), 51)
        yield Row(f"one fit with covariance, {name} | NumPy Newton without", ours, theirs, target)


def toys():
    problem, n = stored("small"), 4000
    model = log_model(problem)
    counts = np.random.default_rng(0).poisson(problem["response"] @ problem["truth"], (400, 60)).astype(float)
    theirs = one_thread(lambda: [newton_fit(problem["response"], c, problem["acceptance"], 1e-2, 1.0) for c in counts])
    ours = seconds(lambda: ju.toys(model, problem["truth"], n).coverage)
    yield Row("toys with errors, 60x15, per toy | NumPy Newton", ours / n, theirs / len(counts), 30)


def default_unfolding():
    problem = stored("prompt")
    matrix, efficiency, toys = problem["response"], problem["response"].sum(axis=0), problem["toys"][:30]
    response = ju.Response(matrix, problem["true_edges"], problem["reco_edges"], problem["simulated"])
    ours = seconds(lambda: [ju.unfold(response, counts).interval() for counts in toys])
    theirs = one_thread(lambda: [newton_fit(matrix / efficiency, 1.0 * c, efficiency, 1e-2, 1.0) for c in toys], 7)
    yield Row("unfold with intervals, 45x15 | one NumPy Newton fit", ours / len(toys), theirs / len(toys), 5, True)


def default_toys():
    case = scenarios.build(
        lambda x: np.exp(-x / 3),
        lambda x: np.exp(-x / 2.5),
        np.arange(15.0),
        np.linspace(-1, 15, 49),
        lambda x: 0.7,
        3e4,
    )
    response, n = ju.Response(case.matrix, case.true_edges, case.reco_edges, case.simulated), 2000
    efficiency = response.efficiency
    ours = seconds(lambda: ju.toys(response, case.truth, n).coverage)
    theirs = one_thread(lambda: [newton_fit(case.matrix / efficiency, c, efficiency, 1e-2, 1.0) for c in case.toys])
    yield Row("toys of unfold, 48x14, per toy | one NumPy Newton fit", ours / n, theirs / len(case.toys), 1, True)


def nuisance_fit():
    problem, slopes = peers.problem_with_nuisances()
    model = log_model(problem, systematics=peers.systematics(slopes))
    minuit, fit = peers.minuit_fit(problem, slopes), ju.fit(model, problem["counts"])
    assert abs(minuit.fval - fit.objective) < 1e-2, "the two minimise different objectives"
    theirs = one_thread(lambda: peers.minuit_fit(problem, slopes))
    yield Row(
        "fit, 200x15, five nuisances | iminuit",
        seconds(lambda: ju.fit(model, problem["counts"]), 101),
        theirs,
        20,
    )


def valley_fit():
    random = np.random.default_rng(0)
    x, y = ((np.arange(size) + 0.5) / size for size in (250, 500))
    matrix = np.exp(-(((y[:, None] - x) * 250 / 0.6) ** 2) / 2)
    matrix *= 0.8 / matrix.sum(axis=0).max()
    slopes = 0.02 * np.cos(20 * random.random((375, 1)) * y + 2 * np.pi * random.random((375, 1)))
    expected = np.prod(1 + slopes * random.normal(size=(375, 1)), axis=0) * (matrix @ np.exp(-3 * x))
    counts = 1.0 * random.poisson(expected * 1e7 / expected.sum())
    systematics = [ju.Systematic.rate(f"source {k}", slope) for k, slope in enumerate(slopes)]
    model = ju.Model(ju.Response(matrix), systematics=systematics)
    fit, (found, _) = ju.fit(model, counts), gauss_newton_fit(matrix, slopes, counts)
    assert fit.converged and (abs(fit.values - found[:250]) < 1e-4 * fit.errors).all(), "the two minima differ"
    theirs = one_thread(lambda: gauss_newton_fit(matrix, slopes, counts), 7)
    ours = seconds(lambda: ju.fit(model, counts))
    yield Row("fit and covariance, 500x250, 375 weights | NumPy Gauss-Newton", ours, theirs, 2)


def spline_scans():
    capture, alphas = ju.datasets.muon_capture(), 10 ** (6 - np.arange(71) / 10)
    model = ju.Model(capture.response, ju.MaxEnt(1), ju.ShapedSplines(capture.shape, capture.initial, capture.breaks))
    counts = np.random.default_rng(0).poisson(capture.expected, (256, len(capture.expected))).astype(float)
    counts[0] = json.loads((ROOT / "benchmarks/data/muon_capture.json").read_text())["toy_seed_0"]["counts"]
    matrix = capture.response.matrix
    same = np.allclose(
        shaped_scan(matrix, counts[0], alphas), ju.scan_each(model, counts, alpha=alphas).values[0], 1e-3
    )
    assert same, "the two minimise different objectives"
    theirs = one_thread(lambda: [shaped_scan(matrix, each, alphas) for each in counts[:8]]) / 8
    ours = seconds(lambda: ju.scan_each(model, counts, alpha=alphas)) / len(counts)
    yield Row("71-point spline scan, per toy | NumPy Newton with continuation", ours, theirs, 15)


def gaussian_scan():
    problem, taus = stored("large"), np.geomspace(1e-2, 1e4, 100)
    matrix, counts, variances = problem["response"], problem["counts"], problem["counts"] + 1
    model = ju.Model(ju.Response(matrix), ju.Tikhonov(1), likelihood=ju.Gaussian(np.diag(variances)))
    curvature = np.diff(np.eye(matrix.shape[1]), 2, axis=0)
    gram = curvature.T @ curvature

    def closed_form(tau):
        weighted = matrix.T / variances
        return cho_solve(cho_factor(weighted @ matrix + gram / tau), weighted @ counts)

    ours = seconds(lambda: ju.scan(model, counts, tau=taus))
    yield Row(
        "Gaussian scan, 1000x200, 100 strengths | NumPy closed form",
        ours,
        one_thread(lambda: list(map(closed_form, taus))),
        2,
    )


def response_gradient():
    problem = stored("medium")

    def value(matrix):
        return ju.fit(log_model(problem | {"response": matrix}), problem["counts"]).values[25]

    gradient, alone = (
        seconds(lambda f=f: f(problem["response"]), 101) for f in (jax.jit(jax.grad(value)), jax.jit(value))
    )
    yield Row("gradient by the whole 200x50 response | the fit", gradient, alone, 3, True)
