"""From an analysis file to the arguments of `unfold_events`."""

from __future__ import annotations

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

import jaxunfold as ju
from jaxunfold._core import InputError
from jaxunfold.io.expressions import Expression
from jaxunfold.io.files import Layout, locate, nearest, reading

# The keys, and what they hold. A kind in a list may be repeated, ! marks a key that is needed, and * is any name.
_SAMPLE = {"files!": [str], "weight": str, "selection": str, "decimal": str}
KEYS = {
    "selection": str,
    "missing": [float],
    "data": _SAMPLE,
    "signal!": _SAMPLE | {"generated!": [str], "reco_weight": str, "fiducial": str},
    "backgrounds": {"*": _SAMPLE},
    "observables!": {
        "*": {"true!": [str], "reco!": [str], "bins!": [float], "reco_bins": [float], "label": [str], "unit": [str]}
    },
    "variations": {
        "*": dict.fromkeys(("column", "up", "down", "universes"), str)
        | {"files": [str], "generated": [str], "scale": float, "of": [str], "profiled": bool}
    },
    "unfolding": {
        "method": str,
        "assume": str,
        "fixed_prior": bool,
        "bayes_iterations": int,
        "non_closure": [str],
        "toys": int,
    },
    "output": dict.fromkeys(("folder", "unit", "figures", "rivet"), str)
    | {"luminosity": float, "math": bool, "stamp": bool, "arrows": bool},
}
_KINDS = {str: "a text in quotes", float: "a number", int: "a whole number", bool: "true or false", dict: "a [table]"}
SIGNAL = "signal"


class Analysis:
    """An analysis file, checked against the columns and trees of its simulation. It does not open the data."""

    def __init__(self, path: str) -> None:
        self.path = locate(path).path
        with reading(path, "TOML"):
            self.keys = keys = tomllib.loads(self.path.read_text("utf-8-sig"))
            _check(keys, KEYS, "")
            self.formulas: dict[str, dict[str, str]] = {"true": {}, "reco": {}}
            self.bins: dict[str, dict[str, ju.Grid | ju.Slices]] = {"bins": {}, "reco_bins": {}}
            for name, given in keys["observables"].items():
                with reading(f"observables.{name}", "an observable"):
                    self._add_observable(name, **given)
            if SIGNAL in keys.setdefault("backgrounds", {}) or not keys["observables"]:
                raise InputError(f"it needs an observable, and no background may be called {SIGNAL}")
            with reading("selection", "a formula"):
                Expression(keys.get("selection") or "1")
            self.signal = self.events(SIGNAL, true=self.formulas["true"], **keys[SIGNAL])
            self.backgrounds = {
                name: self.events(f"backgrounds.{name}", **given) for name, given in keys["backgrounds"].items()
            }
            self.systematics: list[ju.Variation | ju.Systematic] = []
            for name, given in keys.get("variations", {}).items():
                with reading(f"variations.{name}", "a variation"):
                    self._add_variation(name, **given)

    def events(self, key: str, files: str | list[str], decimal: str | None = None, **given: Any) -> ju.io.EventFiles:
        """A sample's own selection holds beside the common one."""
        with reading(key, "events"):
            cuts = filter(None, [self.keys.get("selection"), given.pop("selection", None)])
            given |= {"selection": " and ".join(map("({})".format, cuts)), "missing": self.keys.get("missing")}
            given |= {"generated": self._paths(given.get("generated", [])), "layout": Layout(decimal=decimal)}
            return ju.io.EventFiles(self._paths(files), self.formulas["reco"], **given)

    def reweighted(self, factor: str) -> ju.Simulation:
        """The signal, with both of its weights times a formula."""
        signal = self.signal
        reco_weight = signal.reco_weight and f"({signal.reco_weight}) * ({factor})"
        with reading("unfolding.non_closure", "a formula"):
            weight = f"({signal.weight or 1}) * ({factor})"
            return dataclasses.replace(signal, weight=weight, reco_weight=reco_weight).simulation

    def _paths(self, files: str | list[str]) -> list[Path]:
        return [self.path.parent / Path(each).expanduser() for each in _listed(files)]

    def _add_observable(self, name: str, **given: Any) -> None:
        """The labels of the axes are the names of the simulation's columns."""
        if not re.fullmatch(r"[\w-]{1,20}", name):
            raise InputError("files are named after it, so its name must be up to 20 letters, digits, _ and -")
        reco = _listed(given["reco"])
        labels = _listed(given.get("label", reco if reco[1:] else name))
        units = _listed(given.get("unit", [""] * len(reco)))
        if not len(reco) == len(labels) == len(units) == len(_listed(given["true"])):
            raise InputError("true, reco, label and unit must each have one entry for each axis")
        for side, formulas in self.formulas.items():
            for label, formula in zip(labels, _listed(given[side]), strict=True):
                if formulas.setdefault(label, formula) != formula:
                    raise InputError(f"the label {label!r} stands for {formulas[label]!r} already: give another")
        for key in self.bins.keys() & given.keys():
            with reading(key, "bins"):
                axes = given[key] if reco[1:] else [given[key]]
                kind: Any = ju.Slices if np.ndim(axes[-1][0]) else ju.Grid
                self.bins[key][name] = kind(*axes, labels=labels, units=[unit or None for unit in units])

    def _add_variation(self, name: str, of: str | list[str] | None = None, profiled: bool = True, **given: Any) -> None:
        samples = {SIGNAL: self.signal, **self.backgrounds}
        column = given.get("column")
        # By default every sample that it can vary. A column that none uses is then reported for the signal.
        users = [key for key, each in samples.items() if "files" not in given and column in {None, *each.columns}]
        for key in _listed(of or users or SIGNAL):
            if key not in samples:
                raise InputError(f"of: there is no sample {key!r}{nearest(key, samples)}")
            events = samples[key]
            options: dict[str, Any] = {"profiled": profiled} | ({} if key == SIGNAL else {"of": key})
            with reading(f"in {key}", "a variation"):
                match sorted(given.keys() - {"column"}):
                    case ["up"] | ["down", "up"]:
                        found = events.variations(name, **given, **options)
                    case ["universes"]:
                        found = [events.universes(name, given["universes"], column=column, **options)]
                    case ["files"] | ["files", "generated"] if not column:
                        paths: dict = {key: self._paths(given.get(key, [])) for key in ("files", "generated")}
                        other = dataclasses.replace(events, **paths)
                        found = [ju.Variation(name, other.simulation, **options)]
                    case ["scale"] if not column:
                        scaled: Any = ju.Systematic.rate if key == SIGNAL else ju.Systematic.background
                        found = [scaled(name, given["scale"], **options)]
                    case _:
                        raise InputError("give one of up (and down), universes, files and scale")
            self.systematics += found


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _check(given: object, kind: Any, key: str) -> None:
    """Refuse a key that is unknown, absent, or of the wrong kind."""
    if isinstance(kind, list):
        for each in _listed(given):
            _check(each, kind if isinstance(each, list) and kind == [float] else kind[0], key)
    elif isinstance(kind, dict) and isinstance(given, dict):
        known = {name.rstrip("!"): own for name, own in kind.items()}
        for name, value in given.items():
            if name not in known and "*" not in known:
                raise InputError(f"there is no key {key + name!r}{nearest(name, known)}")
            _check(value, known.get(name) or known["*"], f"{key}{name}.")
        if absent := [name[:-1] for name in kind if name.endswith("!") and name[:-1] not in given]:
            raise InputError(f"the key {key + absent[0]!r} is needed")
    elif type(given) is not kind and (type(given), kind) != (int, float):
        raise InputError(f"{key[:-1]} must be {_KINDS[dict if isinstance(kind, dict) else kind]}, not {given!r}")
