"""From the options of `jaxunfold unfold` to the arguments of `unfold`."""

import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxunfold as ju
from jaxunfold import io
from jaxunfold.errors import InputError
from jaxunfold.io.files import locate, reading
from jaxunfold.io.storage import is_saved

MAX_BINS = 100_000

_BINNED = "true_bins reco_bins generated background alpha counts"
_BELONG_TO = {
    "response": f"true_axis entries {_BINNED}",
    "simulation": f"measured true reco weight detected measured_weight {_BINNED}",
    "pha": "arf rmf bkg energy_range energy_unit",
}
_FILES = "response counts simulation measured generated background covariance true_bins reco_bins bins"


class Problem(NamedTuple):
    response: Any
    counts: Any
    background: Any
    likelihood: Any
    bins: Any
    files: list[Path]
    in_units: Callable[[Any], Any]


def read_problem(options: Namespace) -> Problem:
    kind = _kind_of_input(options)
    layout = {"decimal": options.decimal, "header": options.header, "index": options.index}
    bins = _bins(options, "bins", layout)
    files = _input_files(options)
    likelihood: Any = ju.Poisson()
    if options.covariance:
        covariance = io.read_matrix(options.covariance, **layout)
        with reading(options.covariance, "a covariance"):
            likelihood = ju.Gaussian(covariance)
    if kind == "pha":
        data = io.read_ogip(
            options.pha,
            arf=options.arf,
            rmf=options.rmf,
            background=options.bkg,
            energy_range=options.energy_range,
            unit=options.energy_unit or "keV",
        )
        return Problem(data.response, data.counts, data.background, likelihood, bins, [*files, *data.files], data.flux)
    response = _response(options, layout)
    if bins is not None and not isinstance(response.true_bins, ju.Grid):
        raise InputError("--bins needs --true-bins, since this response has no edges")
    if options.counts:
        counts = io.read_counts(options.counts, **layout)
    else:
        counts = io.count_events(options.measured, options.reco, response, weights=options.measured_weight, **layout)
    background = options.background and io.read_counts(options.background, **layout)
    if options.alpha is not None:
        background = ju.OffRegion(background, options.alpha)
    return Problem(response, counts, background, likelihood, bins, files, lambda result: result)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind_of_input(options: Namespace) -> str:
    """Checks, too, that no option is missing, and that none would be ignored."""
    given = {name for name, value in vars(options).items() if value is not None}
    for name in given:
        if getattr(options, name) == "":
            raise InputError(f"{_flag(name)} is empty")
    kinds = given & set(_BELONG_TO)
    if len(kinds) != 1:
        raise InputError("give one of --response, --simulation and --pha (see jaxunfold unfold --help)")
    kind = kinds.pop()
    for name in " ".join(_BELONG_TO.values()).split():
        if name in given and name not in _BELONG_TO[kind].split():
            raise InputError(f"{_flag(name)} does not go with {_flag(kind)}")
    needs = {
        "response": "counts",
        "simulation": "true reco true_bins reco_bins" + " measured" * ("counts" not in given),
        "alpha": "background",
        "offset": "tau",
        "measured_weight": "measured",
    }
    for name, others in needs.items():
        if name in given and (missing := [other for other in others.split() if other not in given]):
            raise InputError(f"{_flag(name)} needs {', '.join(map(_flag, missing))}")
    if {"counts", "measured"} <= given:
        raise InputError("give --counts or --measured, not both")
    for axis in ("true", "reco") if kind == "simulation" else ():
        if len(getattr(options, axis)) != len(getattr(options, f"{axis}_bins")):
            raise InputError(f"give --{axis}-bins once for each --{axis}")
    return kind


def _input_files(options: Namespace) -> list[Path]:
    files = []
    for name in _FILES.split():
        value = getattr(options, name) or []
        sources = [value] if isinstance(value, str) else filter(_names_a_file, value)
        files += [locate(source).path for source in sources]
    return files


def _response(options: Namespace, layout: dict[str, Any]) -> Any:
    if options.response and is_saved(options.response):
        for name in ("true_axis", "entries", "generated", "true_bins", "reco_bins"):
            if getattr(options, name):
                raise InputError(f"{_flag(name)} does not go with a saved response, which is complete")
        response = ju.load(options.response)
        if not isinstance(response, ju.Response):
            raise InputError(f"{options.response} holds a saved {type(response).__name__}, not a response")
        return response
    common = {
        "true_bins": _bins(options, "true_bins", layout, options.true),
        "reco_bins": _bins(options, "reco_bins", layout, options.reco),
        "generated": options.generated and io.read_counts(options.generated, **layout),
        **layout,
    }
    if options.response:
        return io.read_response(options.response, true_axis=options.true_axis, entries=options.entries, **common)
    return io.response_from_events(
        options.simulation,
        options.true,
        options.reco,
        weights=options.weight,
        detected=options.detected,
        **common,
    )


def _bins(options: Namespace, name: str, layout: dict[str, Any], labels: list[str] | None = None) -> Any:
    if getattr(options, name) is None:
        return None
    labels = labels and [f"column {label}" if label.isdigit() else label for label in labels]
    with reading(_flag(name), "bins"):
        return ju.Grid(*(_edges(text, layout) for text in getattr(options, name)), labels=labels)


def _names_a_file(bins: str) -> bool:
    return os.path.isfile(bins) or not re.fullmatch(r"(lin|log):.*|([-+.,\de ]|inf)+", bins, re.IGNORECASE)


def _edges(text: str, layout: dict[str, Any]) -> np.ndarray:
    if _names_a_file(text):
        return io.read_vector(text, **layout)
    spacing, *fields = text.lower().split(":")
    try:
        if not fields:
            return np.array(text.split(","), np.float64)
        low, high, number = (kind(field) for kind, field in zip((float, float, int), fields, strict=True))
    except ValueError:
        raise InputError(f"{text!r} is none of 0,1,3,7 (edges), lin:LOW:HIGH:N and log:LOW:HIGH:N") from None
    if not 1 <= number <= MAX_BINS:
        raise InputError(f"the number of bins must lie from 1 to {MAX_BINS:,}, but is {number}")
    if not (0 if spacing == "log" else -np.inf) < low < high < np.inf:
        raise InputError(f"{text} needs {'0 < ' * (spacing == 'log')}LOW < HIGH, both finite")
    return (np.geomspace if spacing == "log" else np.linspace)(low, high, number + 1)
