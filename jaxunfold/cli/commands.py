"""What each command does."""

from __future__ import annotations

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any, TypeVar

import jaxunfold as ju
from jaxunfold._core import InputError, warn
from jaxunfold.cli import bins
from jaxunfold.cli.example import write_analysis
from jaxunfold.cli.inputs import AUTO, Problem, read_problem
from jaxunfold.cli.outputs import FailedFit, Outputs
from jaxunfold.validation.report import Validation

# X-ray responses have true bins far narrower than their resolution, and so does any response with this many.
MOST_OGIP_BINS = 200
MOST_BINS = 1000

_Result = TypeVar("_Result", bound=ju.Estimate)


def example(options: Namespace) -> None:
    """Unfold simulated muons, print the spectrum and draw it against the truth."""
    seed = options.seed or 0
    if seed < 0:
        raise InputError(f"--seed must be zero or more, but is {seed}")
    if options.analysis is not None:
        if options.output or options.plot:
            raise InputError("--analysis does not go with --output or --plot")
        write_analysis(Path(options.analysis), seed)
        print(f"Wrote a toy analysis. Now try: jaxunfold run {Path(options.analysis, 'analysis.toml')}")
        return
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
    outputs = Outputs(results, plot, options.validate, options.hepdata, flux_points=bool(options.pha))
    problem = read_problem(options)
    outputs.protect(problem.files)
    if options.bins == [AUTO] or (not options.bins and _is_too_fine(problem, options)):
        problem = problem._replace(bins=bins.automatic(problem))
    result, validation = _solved(problem, options)
    power = options.power or 0
    if problem.observation is not None:
        result = problem.observation.flux(result)
        power = 2 if options.power is None else power
    outputs.write(result, lambda: result.plot(power=power), validation)
    print(*filter(None, [result, validation, outputs]), sep="\n\n")
    if validation and not validation.passed:
        warn(f"the validation did not pass; see {options.validate}")


def _is_too_fine(problem: Problem, options: Namespace) -> bool:
    """Whether the response's own true bins are too many to report on."""
    own = problem.response.true_bins
    if problem.observation is not None:
        return own.size > MOST_OGIP_BINS
    return options.tau is None and isinstance(own, ju.Grid) and own.ndim == 1 and own.size > MOST_BINS


def _solved(problem: Problem, options: Namespace) -> tuple[ju.Estimate, Validation | None]:
    """By `unfold`, or with --tau by a fit with that penalty."""
    response, counts = problem.response, problem.counts
    settings: dict[str, Any] = {"background": problem.background, "likelihood": problem.likelihood}
    if options.tau is None:
        settings |= {"bins": problem.bins, "assume": options.assume or "resolved"}
        result = _converged(ju.unfold(response, counts, **settings))
        return result, ju.validate(response, counts, **settings) if options.validate else None
    model = ju.Model(response, _regularizer(options), **settings)
    fit = _converged(ju.fit(model, counts))
    result = fit if problem.bins is None else bins.regrouped(fit, problem.bins)
    return result, ju.validate(model, counts) if options.validate else None


def _regularizer(options: Namespace) -> ju.Tikhonov | ju.LogTikhonov | None:
    if options.tau == math.inf:
        return None
    return ju.Tikhonov(options.tau) if options.offset is None else ju.LogTikhonov(options.tau, options.offset)


def _converged(result: _Result) -> _Result:
    if not result.converged:
        raise FailedFit("the fit did not converge, so nothing was written; try fewer true bins, or a smaller --tau")
    return result
