"""What each command does."""

import math
import os
from argparse import Namespace
from typing import Any

import jaxunfold as ju
from jaxunfold.cli.inputs import Problem, read_problem
from jaxunfold.cli.outputs import Outputs
from jaxunfold.errors import InputError, warn


class FailedFit(Exception):
    """The fit gave no result that can be used."""


def example(options: Namespace) -> None:
    if options.seed < 0:
        raise InputError(f"--seed must be zero or more, but is {options.seed}")
    outputs = Outputs(options.output or [], options.plot)
    muons = ju.datasets.muons(seed=options.seed)
    simulation = muons.simulation
    response = ju.Response.from_events(
        simulation.energy,
        simulation.proxies["entry_energy"],
        true_bins=ju.Grid(muons.true_edges, labels=["muon energy at the surface / GeV"]),
        reco_bins=muons.reco_edges,
        weights=simulation.weights,
        detected=simulation.detected,
    )
    counts = response.count(muons.measured.proxies["entry_energy"])
    result = _converged(ju.unfold(response, counts))
    outputs.write(result, lambda: result.plot(truth=muons.truth()))
    print(
        f"The surface energies of {len(muons.measured.energy):,} muons, unfolded from their energies in a "
        f"deep detector\nwith a response from {len(simulation.energy):,} other events. Bins are in GeV.",
        result,
        outputs,
        sep="\n\n",
    )


def unfold(options: Namespace) -> None:
    results = options.output or ["unfolded.npz"]
    plot = options.plot or os.path.splitext(results[0])[0] + ".png"
    outputs = Outputs(results, plot, options.validate, options.hepdata)
    problem = read_problem(options)
    outputs.protect(problem.files)
    parts = {"background": problem.background, "likelihood": problem.likelihood}
    if options.tau is None:
        result = _converged(ju.unfold(problem.response, problem.counts, bins=problem.bins, **parts))
        method, settings = problem.response, parts
    else:
        method, settings = ju.Model(problem.response, _regularizer(options), **parts), {}
        result = _fit(method, problem)
    validation = ju.validate(method, problem.counts, **settings) if options.validate else None
    result = problem.in_units(result)
    outputs.write(result, result.plot, validation)
    print(*filter(None, [result, validation, outputs]), sep="\n\n")
    if validation and not validation.passed:
        warn(f"the validation did not pass; see {options.validate}")


def _regularizer(options: Namespace) -> Any:
    if options.tau == math.inf:
        return None
    return ju.Tikhonov(options.tau) if options.offset is None else ju.LogTikhonov(options.tau, options.offset)


def _fit(model: Any, problem: Problem) -> Any:
    result = _converged(ju.fit(model, problem.counts))
    return result if problem.bins is None else result.rebin(*problem.bins.axes)


def _converged(result: Any) -> Any:
    if not result.converged:
        raise FailedFit("the fit did not converge, so nothing was written; try fewer true bins or more smoothing")
    return result
