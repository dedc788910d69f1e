"""`jaxunfold run`: a whole analysis, from its file to a folder of results."""

from __future__ import annotations

import itertools
import math
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import jaxunfold as ju
from jaxunfold._core import InputError, ratio, replace, warn
from jaxunfold.cli.analysis import Analysis
from jaxunfold.cli.outputs import FIGURES, FailedFit, save_figure
from jaxunfold.io.export import parts
from jaxunfold.io.files import io_extra, reading
from jaxunfold.methods.events.inputs import expected_counts
from jaxunfold.results import widths
from jaxunfold.validation.validate import LEAST_TOYS

DEFAULTS: dict[str, Any] = {"assume": "resolved", "bayes_iterations": 4, "non_closure": [], "toys": 300}
DEFAULTS |= {"folder": "results", "figures": "pdf", "rivet": "ANALYSIS", "luminosity": None, "unit": ""}
DEFAULTS |= {"math": False, "stamp": True, "arrows": True, "fixed_prior": False}


def run(options: Namespace) -> None:
    """Write everything into a draft, which becomes a new folder once all has succeeded."""
    analysis = Analysis(options.analysis)
    settings = Namespace(**DEFAULTS | analysis.keys.get("unfolding", {}) | analysis.keys.get("output", {}))
    settings.expected = options.expected
    with reading(options.analysis, "an analysis"):
        _check(settings)
        stresses = [each if each == "data" else analysis.reweighted(each) for each in np.ravel(settings.non_closure)]
        if not (options.expected or "data" in analysis.keys):
            raise InputError("the key 'data' is needed, except with --expected")
        measured = None if options.expected else analysis.events("data", **analysis.keys["data"]).simulation
    folder = Path(options.output or analysis.path.parent / (settings.folder + "-expected" * options.expected)).resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        shutil.copyfile(analysis.path, draft / "analysis.toml")
        unfolded = ju.unfold_events(
            analysis.signal.simulation,
            measured,
            analysis.bins["bins"],
            {name: each.simulation for name, each in analysis.backgrounds.items()},
            analysis.systematics,
            reco_bins=analysis.bins["reco_bins"],
            assume=settings.assume,
            fixed_prior=settings.fixed_prior,
        )
        if not unfolded.converged:
            raise FailedFit("the fit did not converge, so nothing was written; try fewer bins")
        result: ju.Estimate = unfolded
        if stresses:
            result = result.with_source("non-closure", [ju.non_closure(unfolded, each) for each in stresses])
        result = _published(result, settings)
        with ju.plot.style(settings.stamp, settings.arrows, settings.math):
            _write_whole(result, settings, draft)
            for name, part in parts(result).items():
                _write_observable(name, part, unfolded.select(name), settings, draft)
        names = (folder.with_name(folder.name + f"-{number}" * (number > 1)) for number in itertools.count(1))
        folder = draft.rename(next(name for name in names if not name.exists()))
    print(f"Wrote {folder}")


def _check(settings: Namespace) -> None:
    """What would otherwise fail only after the events have been read."""
    with io_extra():
        import babyyoda  # noqa: F401
        import yaml  # noqa: F401
    for key, is_right, need in (
        ("unfolding.assume", settings.assume in ("resolved", "smooth"), '"resolved" or "smooth"'),
        ("unfolding.toys", not settings.toys or settings.toys >= LEAST_TOYS, f"0, or at least {LEAST_TOYS}"),
        ("output.figures", f".{settings.figures}" in FIGURES, '"pdf", "png" or "svg"'),
        ("output.luminosity", settings.luminosity is None or 0 < settings.luminosity < math.inf, "positive"),
        ("output.rivet", settings.rivet.isidentifier(), "made of letters, digits and _"),
    ):
        if not is_right:
            raise InputError(f"{key} must be {need}")


def _published(result: ju.Estimate, settings: Namespace) -> ju.Estimate:
    """Per unit of bin width, and of any luminosity."""
    quantity = "expected " * settings.expected + ("cross section" if settings.luminosity else "events")
    result = result.scale(1 / (settings.luminosity or 1), quantity)
    return replace(result, labels=result.labels._replace(unit=settings.unit)).density()


def _write_observable(name: str, result: ju.Estimate, unfolded: Any, settings: Namespace, folder: Path) -> None:
    """Its table, figures and checks. `unfolded` is what `unfold` returned for it, and holds the model and counts."""
    model = unfolded.model
    counts = unfolded.experiment.measured
    inputs = {"background": model.background, "systematics": model.systematics}
    print(f"{name}: {result}\nGoodness of fit: {unfolded.refolding.goodness}")
    result.to_csv(folder / f"spectrum_{name}.csv")
    factors = 1 / (settings.luminosity or 1) / np.asarray(widths(result.bins))
    theories = {"simulation": model.response.simulated * factors}
    if settings.bayes_iterations:
        bayes = _published(ju.iterative_bayes(model.response, counts, settings.bayes_iterations, **inputs), settings)
        bayes.save(folder / f"bayes_{name}.npz")
        theories["iterative Bayes"] = bayes.values
        print(f"Iterative Bayes: within {ratio(np.abs(bayes.values - result.values), result.errors).max():.2f} errors")
    figures = {"spectrum": result.plot(theories, statistical=True, color="black")}
    figures |= {"errors": ju.plot.breakdown(result)} | ({"pulls": ju.plot.pulls(unfolded)} if model.systematics else {})
    for kind, ax in figures.items():
        save_figure(ax, folder / f"{kind}_{name}.{settings.figures}")
    if settings.toys:
        fixed = expected_counts(model.response, model.background) if settings.fixed_prior else None
        inputs |= {"assume": settings.assume, "prior_counts": fixed}
        validation = ju.validate(model.response, counts, n=settings.toys, **inputs)
        validation.save(folder / f"validation_{name}.html")
        print(f"Validation: {validation.verdict}")
        if not validation.passed:
            warn(f"the validation of {name} did not pass; see validation_{name}.html")
    print(flush=True)


def _write_whole(result: ju.Estimate, settings: Namespace, folder: Path) -> None:
    result.save(folder / "result.npz")
    for by in ("source", "group"):
        ju.io.to_error_table(result, folder / f"errors_by_{by}.csv", by)
    save_figure(ju.plot.correlations(result), folder / f"correlations.{settings.figures}")
    result.to_hepdata(folder / "hepdata")
    result.to_yoda(folder / f"{settings.rivet}.yoda", settings.rivet)
