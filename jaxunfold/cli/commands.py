"""What each command does."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from typing import TYPE_CHECKING, Protocol, TypeVar

import jaxunfold as ju
from jaxunfold.cli.inputs import Problem, read_problem
from jaxunfold.cli.outputs import Outputs
from jaxunfold.errors import InputError, warn

if TYPE_CHECKING:
    from jaxunfold.validation.report import Validation


class _Minimised(Protocol):
    @property
    def converged(self) -> object: ...


_Result = TypeVar("_Result", bound=_Minimised)


class FailedFit(Exception):
    """The fit gave no result that can be used."""


def example(options: Namespace) -> None:
    """Unfold simulated muons, print the spectrum and draw it against the truth."""
    seed = options.seed or 0
    if seed < 0:
        raise InputError(f"--seed must be zero or more, but is {seed}")
    outputs = Outputs(options.output or [], options.plot or "example.png")
    muons = ju.datasets.muons(seed=seed)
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
    """Unfold the user's files, print the spectrum and write the outputs."""
    results = options.output or ["unfolded.npz"]
    plot = options.plot or os.path.splitext(results[0])[0] + ".png"
    outputs = Outputs(results, plot, options.validate, options.hepdata)
    problem = read_problem(options)
    outputs.protect(problem.files)
    result, validation = _default(problem, options) if options.tau is None else _fixed_penalty(problem, options)
    result = problem.in_units(result)
    outputs.write(result, result.plot, validation)
    print(*filter(None, [result, validation, outputs]), sep="\n\n")
    if validation and not validation.passed:
        warn(f"the validation did not pass; see {options.validate}")


def _default(problem: Problem, options: Namespace) -> tuple[ju.Estimate, Validation | None]:
    response, counts, background, likelihood, bins, *_ = problem
    result = _converged(ju.unfold(response, counts, background, bins=bins, likelihood=likelihood))
    if not options.validate:
        return result, None
    return result, ju.validate(response, counts, background=background, likelihood=likelihood)


def _fixed_penalty(problem: Problem, options: Namespace) -> tuple[ju.Estimate, Validation | None]:
    model = ju.Model(
        problem.response, _regularizer(options), background=problem.background, likelihood=problem.likelihood
    )
    fit = _converged(ju.fit(model, problem.counts))
    result = fit if problem.bins is None else fit.rebin(*problem.bins.axes)
    return result, ju.validate(model, problem.counts) if options.validate else None


def _regularizer(options: Namespace) -> ju.Tikhonov | ju.LogTikhonov | None:
    if options.tau == math.inf:
        return None
    return ju.Tikhonov(options.tau) if options.offset is None else ju.LogTikhonov(options.tau, options.offset)


def _converged(result: _Result) -> _Result:
    if not result.converged:
        raise FailedFit("the fit did not converge, so nothing was written; try fewer true bins or more smoothing")
    return result
