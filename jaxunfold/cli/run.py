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
from jaxunfold.validation.report import Validation
from jaxunfold.validation.validate import LEAST_TOYS

DEFAULTS: dict[str, Any] = {"assume": "resolved", "bayes_iterations": 4, "non_closure": [], "toys": 300}
DEFAULTS |= {"folder": "results", "figures": "pdf", "rivet": "ANALYSIS", "luminosity": None, "unit": ""}
DEFAULTS |= {"method": "unfold", "math": False, "stamp": True, "arrows": True, "fixed_prior": False}


def run(options: Namespace) -> None:
    """Write everything into a draft, which becomes a new folder once all has succeeded."""
    analysis = Analysis(options.analysis)
    settings = Namespace(**DEFAULTS | analysis.keys.get("unfolding", {}) | analysis.keys.get("output", {}))
    if settings.method == "reweight":
        settings.toys = analysis.keys["unfolding"].get("toys", LEAST_TOYS)
    settings.expected = options.expected
    with reading(options.analysis, "an analysis"):
        _check(settings, analysis)
        stresses = [each if each == "data" else analysis.reweighted(each) for each in np.ravel(settings.non_closure)]
        if not (options.expected or "data" in analysis.keys):
            raise InputError("the key 'data' is needed, except with --expected")
        measured = None if options.expected else analysis.events("data", **analysis.keys["data"]).simulation
    folder = Path(options.output or analysis.path.parent / (settings.folder + "-expected" * options.expected)).resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        shutil.copyfile(analysis.path, draft / "analysis.toml")
        signal = analysis.signal.simulation
        backgrounds = {name: each.simulation for name, each in analysis.backgrounds.items()}
        observables = analysis.bins["bins"]
        weights = None
        if settings.method == "reweight":
            weights = ju.reweight(signal, measured, backgrounds, analysis.systematics)
            located = {name: (bins.axis_labels, bins) for name, bins in observables.items()}
            unfolded = ju.join({name: weights.histogram(*each) for name, each in located.items()})
        else:
            prior = {"assume": settings.assume, "fixed_prior": settings.fixed_prior}
            unfolded = ju.unfold_events(
                signal,
                measured,
                observables,
                backgrounds,
                analysis.systematics,
                reco_bins=analysis.bins["reco_bins"],
                **prior,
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
                _write_observable(name, part, None if weights else unfolded.select(name), settings, draft)
            if weights:
                print(weights)
                weights.save(draft / "weights.npz")
                weights.publish(draft / "weights.parquet")
                if settings.toys:
                    given = {
                        name: bins if name in weights.names else (axes, bins) for name, (axes, bins) in located.items()
                    }
                    _write_validation("weights", ju.validate(weights, n=settings.toys, observables=given), draft)
        names = (folder.with_name(folder.name + f"-{number}" * (number > 1)) for number in itertools.count(1))
        folder = draft.rename(next(name for name in names if not name.exists()))
    print(f"Wrote {folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder}")


def _check(settings: Namespace, analysis: Analysis) -> None:
    """What would otherwise fail only after the events have been read."""
    with io_extra():
        import babyyoda  # noqa: F401
        import yaml  # noqa: F401
    binned = analysis.keys.get("unfolding", {}).keys() - {"method", "toys"} or analysis.bins["reco_bins"]
    for key, is_right, need in (
        ("unfolding.method", settings.method in ("unfold", "reweight"), '"unfold" or "reweight"'),
        (
            "unfolding.method",
            settings.method == "unfold" or not binned,
            '"unfold" beside reco_bins or any key but toys',
        ),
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
    """Its table, figures and checks. `unfolded` is what `unfold` returned for it, if that was the method."""
    print(f"{name}: {result}")
    result.to_csv(folder / f"spectrum_{name}.csv")
    theories = {}
    figures = {"errors": ju.plot.breakdown(result)}
    if unfolded is not None:
        print(f"Goodness of fit: {unfolded.refolding.goodness}")
        model = unfolded.model
        counts = unfolded.experiment.measured
        inputs = {"background": model.background, "systematics": model.systematics}
        theories["simulation"] = model.response.simulated / (settings.luminosity or 1) / np.asarray(widths(result.bins))
        if settings.bayes_iterations:
            bayes = _published(
                ju.iterative_bayes(model.response, counts, settings.bayes_iterations, **inputs), settings
            )
            bayes.save(folder / f"bayes_{name}.npz")
            theories["iterative Bayes"] = bayes.values
            print(
                f"Iterative Bayes: within {ratio(np.abs(bayes.values - result.values), result.errors).max():.2f} errors"
            )
        figures |= {"pulls": ju.plot.pulls(unfolded)} if model.systematics else {}
        if settings.toys:
            fixed = expected_counts(model.response, model.background) if settings.fixed_prior else None
            inputs |= {"assume": settings.assume, "prior_counts": fixed}
            _write_validation(name, ju.validate(model.response, counts, n=settings.toys, **inputs), folder)
    figures["spectrum"] = result.plot(theories or None, statistical=True, color="black")
    for kind, ax in figures.items():
        save_figure(ax, folder / f"{kind}_{name}.{settings.figures}")
    print(flush=True)


def _write_validation(name: str, validation: Validation, folder: Path) -> None:
    validation.save(folder / f"validation_{name}.html")
    print(f"Validation: {validation.verdict}")
    if not validation.passed:
        warn(f"the validation of {name} did not pass; see validation_{name}.html")


def _write_whole(result: ju.Estimate, settings: Namespace, folder: Path) -> None:
    result.save(folder / "result.npz")
    for by in ("source", "group"):
        ju.io.to_error_table(result, folder / f"errors_by_{by}.csv", by)
    save_figure(ju.plot.correlations(result), folder / f"correlations.{settings.figures}")
    result.to_hepdata(folder / "hepdata")
    result.to_yoda(folder / f"{settings.rivet}.yoda", settings.rivet)
