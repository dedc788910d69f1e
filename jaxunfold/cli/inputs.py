"""From the options of `jaxunfold unfold` to the arguments of `unfold`."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

import jaxunfold as ju
from jaxunfold import io
from jaxunfold._core import ArrayLike, Float, InputError
from jaxunfold.io.files import Layout, locate, reading
from jaxunfold.io.storage import is_saved
from jaxunfold.model import BackgroundLike

MAX_BINS = 100_000  # more is a slip of the keyboard, and would exhaust the memory

AUTO = "auto"

_BINNED = "true_bins reco_bins generated background alpha counts"
_BELONG_TO = {
    "response": f"true_axis entries {_BINNED}",
    "simulation": f"measured true reco weight detected measured_weight {_BINNED}",
    "pha": "arf rmf bkg no_bkg energy_range energy_unit",
}
_FILES = "response counts simulation measured generated background covariance true_bins reco_bins bins"


class Problem(NamedTuple):
    """The arguments of `unfold`, the files that they came from, and the `observation` of OGIP files."""

    response: ju.Response
    counts: ArrayLike
    background: BackgroundLike | None
    likelihood: ju.Poisson | ju.Gaussian
    bins: ju.Grid | None
    files: list[Path]
    observation: io.Observation | None = None


def read_problem(options: Namespace) -> Problem:
    """Check the options of `jaxunfold unfold`, and read the files that they name."""
    kind = _kind_of_input(options)
    layout = Layout(decimal=options.decimal, header=options.header, index=options.index)
    bins = _bins("--bins", options.bins, layout) if options.bins not in (None, [AUTO]) else None
    files = _input_files(options)
    likelihood = _likelihood(options, layout)
    if kind == "pha":
        data = _observation(options)
        return Problem(data.response, data.counts, data.background, likelihood, bins, [*files, *data.files], data)
    response = _response(options, layout)
    if options.bins and not isinstance(response.true_bins, ju.Grid):
        raise InputError("--bins needs --true-bins, since this response has no edges")
    if options.counts:
        counts = io.read_counts(options.counts, **layout)
    else:
        counts = io.count_events(options.measured, options.reco, response, weights=options.measured_weight, **layout)
    return Problem(response, counts, _background(options, layout), likelihood, bins, files)


def _likelihood(options: Namespace, layout: Layout) -> ju.Poisson | ju.Gaussian:
    if not options.covariance:
        return ju.Poisson()
    covariance = io.read_matrix(options.covariance, **layout)
    with reading(options.covariance, "a covariance"):
        return ju.Gaussian(covariance)


def _background(options: Namespace, layout: Layout) -> ArrayLike | ju.OffRegion | None:
    if not options.background:
        return None
    if options.alpha is not None:
        return ju.OffRegion(io.read_counts(options.background, **layout), options.alpha)
    # An expected background is usually fractional, so 7.250 needs no explanation there.
    if locate(options.background).format == "root":
        return io.read_histogram(options.background)
    return io.read_vector(options.background, **layout)


def _observation(options: Namespace) -> io.Observation:
    runs = len(options.pha)

    def links(name: str) -> list[str | Literal[False]] | None:
        """The word none stands for no file, as in a header."""
        given = vars(options)[name]
        if given and len(given) != runs:
            raise InputError(f"give {_flag(name)} once for each of the {runs} --pha, in the same order, or not at all")
        return given and [False if path.lower() == "none" else path for path in given]

    ranges = options.energy_range
    if ranges and len(ranges) not in (1, runs):
        raise InputError(f"give --energy-range once, or once for each of the {runs} --pha")
    return io.read_ogip(
        options.pha if runs > 1 else options.pha[0],
        arf=links("arf"),
        rmf=links("rmf"),
        background=False if options.no_bkg else links("bkg"),
        energy_range=ranges[0] if ranges and len(ranges) == 1 else ranges,
        unit=options.energy_unit or "keV",
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind_of_input(options: Namespace) -> str:
    """Checks, too, that no option is missing, and that none would be ignored."""
    given = {name for name, value in vars(options).items() if value is not None}
    for name, value in vars(options).items():
        if "" in (value if isinstance(value, list) else [value]):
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
    for one, other in (("counts", "measured"), ("bkg", "no_bkg"), ("tau", "assume")):
        if {one, other} <= given:
            raise InputError(f"give {_flag(one)} or {_flag(other)}, not both")
    for axis in ("true", "reco") if kind == "simulation" else ():
        if len(vars(options)[axis]) != len(vars(options)[f"{axis}_bins"]):
            raise InputError(f"give --{axis}-bins once for each --{axis}")
    return kind


def _input_files(options: Namespace) -> list[Path]:
    files = []
    for name in _FILES.split():
        value = vars(options)[name] or []
        sources = [value] if isinstance(value, str) else filter(_names_a_file, value)
        files += [locate(source).path for source in sources]
    return files


def _response(options: Namespace, layout: Layout) -> ju.Response:
    if options.response and is_saved(options.response):
        for name in ("true_axis", "entries", "generated", "true_bins", "reco_bins"):
            if vars(options)[name]:
                raise InputError(f"{_flag(name)} does not go with a saved response, which is complete")
        response = ju.load(options.response)
        if not isinstance(response, ju.Response):
            raise InputError(f"{options.response} holds a saved {type(response).__name__}, not a response")
        return response
    shared: dict[str, Any] = {
        "true_bins": options.true_bins and _bins("--true-bins", options.true_bins, layout, options.true),
        "reco_bins": options.reco_bins and _bins("--reco-bins", options.reco_bins, layout, options.reco),
        "generated": options.generated,
        **layout,
    }
    if options.response:
        return io.read_response(options.response, true_axis=options.true_axis, entries=options.entries, **shared)
    return io.response_from_events(
        options.simulation, options.true, options.reco, weights=options.weight, detected=options.detected, **shared
    )


def _bins(flag: str, axes: list[str], layout: Layout, labels: list[str] | None = None) -> ju.Grid:
    labels = labels and [f"column {label}" if label.isdigit() else label for label in labels]
    with reading(flag, "bins"):
        return ju.Grid(*(_edges(text, layout) for text in axes), labels=labels)


def _names_a_file(bins: str) -> bool:
    return os.path.isfile(bins) or not re.fullmatch(rf"{AUTO}|(lin|log):.*|([-+.,\de ]|inf)+", bins, re.IGNORECASE)


def _edges(text: str, layout: Layout) -> Float[np.ndarray, " edge"]:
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
