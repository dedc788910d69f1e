"""Event files as a `Simulation`, and their columns and trees as its variations."""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxunfold._core import InputError
from jaxunfold.detector import Simulation, placeholder
from jaxunfold.io.columns import EventColumns
from jaxunfold.io.expressions import Expression
from jaxunfold.io.files import FilePath, Layout, locate, nearest, reading
from jaxunfold.io.root import tree_names
from jaxunfold.io.tables import CHUNK_ROWS, iter_table, open_table
from jaxunfold.model import Variation

# Of all columns together, in one chunk: 64 MB.
CHUNK_NUMBERS = 8_000_000


@dataclasses.dataclass(eq=False)
class EventFiles:
    """Events in files of any length, described by formulas of their columns.

    It gives the `Simulation` and the variations that `unfold_events` needs, for the signal, a background or the data.
    The files are read in chunks, and only when the events are needed. The formulas and patterns are those of the
    analysis file of `jaxunfold run`, whose page in the manual lists them.

    Args:
        files: one or several, as `file` or `file:tree`. A file's name may have wildcards.
        reco: formulas of the measured quantities by name, such as `{"pt": "jet_pt / 1000"}`.
        true: likewise, for the signal. Backgrounds and measured events have none.
        weight: the formula of each event's weight.
        reco_weight: the formula of a selected event's whole weight at the reco level, such as `"w * sf"`.
        selection: the formula that an event must pass to count as detected, such as `"triggered and pt > 20"`.
        fiducial: the formula that an event must pass to belong to the signal.
        generated: the files with all generated events, selected or not: a truth tree, or `files` again. The signal
            must have them, and they need the columns of `true`, `weight` and `fiducial`.
        missing: the numbers that stand for no value, and become NaN. Any other placeholder such as -999 is refused,
            unless this is empty.
        layout: for text, a dict with any of `decimal`, `header` and `index`, as in `Layout`.

    Attributes:
        simulation: the events as a `Simulation`. That of the data goes to `unfold_events` as the measured events.

    Examples:
        >>> np.savez("mc.npz", pt=[15, 25, 35, 45], true_pt=[22, 24, 37, 44])
        >>> mc = ju.io.EventFiles("mc.npz", {"pt": "pt"}, {"pt": "true_pt"}, selection="pt > 20", generated="mc.npz")
        >>> response = mc.simulation.response({"pt": [20, 30, 50]}, {"pt": [20, 30, 50]})
        >>> print(response.efficiency)
        [0.5 1. ]
    """

    files: FilePath | Sequence[FilePath]
    reco: Mapping[str, str]
    true: Mapping[str, str] | None = None
    weight: str | None = None
    reco_weight: str | None = None
    selection: str | None = None
    fiducial: str | None = None
    generated: FilePath | Sequence[FilePath] | None = None
    missing: float | Sequence[float] | None = None
    layout: Layout = dataclasses.field(default_factory=Layout)

    def __post_init__(self) -> None:
        found: list[str] = []
        for source in map(
            os.path.expanduser, [self.files] if isinstance(self.files, str | os.PathLike) else self.files
        ):
            path, *name = re.split(r"(?<=\.root|.\.hdf|\.hdf5|.\.npz|..\.h5)(?=:)", source, maxsplit=1, flags=re.I)
            paths = [path] if os.path.exists(path) else sorted(glob.glob(path)) or [path]
            found += [os.path.realpath(each) + "".join(name) for each in paths]
        if not found or len(set(found)) < len(found):
            raise InputError("files must name at least one file, and none twice")
        self.sources = found
        with open_table(found[0], self.layout) as table:
            self.names = table.names
        self.columns: set[str] = set()
        fields = self._fields({})
        self.simulation = Simulation(**{"true": None, "reco": None} | fields, source=self._tables)
        self.truth: EventFiles | None = None
        if self.true and self.reco:
            # Nothing in a file tells whether it holds only selected events, so the user must.
            if not self.generated:
                raise InputError(
                    "generated is needed: the files with all generated events, selected or not, such as a truth tree. "
                    "If these files hold them all, name them again"
                )
            with reading("generated", "events"):
                self.truth = dataclasses.replace(self, files=self.generated, reco={}, reco_weight=None)
            if self.truth.sources != found:
                self.simulation = self.simulation.replace(generated=self.truth.simulation)

    def variations(
        self, name: str, up: str, down: str | None = None, *, column: str | None = None, **options: Any
    ) -> list[Variation]:
        """Make a `Variation` for each column or ROOT tree that matches a pattern.

        A pattern has one `*`, or none. Each variation is named after what the `*` stands for.

        Args:
            name: the start of each variation's name, and the name of their group.
            up: the pattern of the columns that take the place of `column` in every formula. Without `column`, that of
                the ROOT trees that take the place of this one, and have the same generated events.
            down: likewise, with a match for each one of `up`. By default `up` is mirrored.
            column: the nominal column, which may be a weight or a measured value.
            **options: those of `Variation`, such as `of` for the name of a background.

        Examples:
            >>> np.savez("top.npz", pt=[25, 35], sf=[1.0, 1.0], sf_id_up=[1.1, 1.2], sf_trigger_up=[1.0, 1.1])
            >>> top = ju.io.EventFiles("top.npz", {"pt": "pt"}, weight="sf")
            >>> [each.name for each in top.variations("lepton", "sf_*_up", column="sf", of="top")]
            ['lepton id', 'lepton trigger']
        """
        ups = self._matches(up, column)
        downs = self._matches(down, column) if down else dict.fromkeys(ups)
        if lone := sorted(ups.keys() ^ downs.keys()):
            raise InputError(f"of {up!r} and {down!r}, only one has a match for {lone[0]!r}")
        options = {"group": name} | options
        return [Variation(f"{name} {key}".strip(), ups[key], downs[key], **options) for key in ups]

    def universes(self, name: str, pattern: str, *, column: str | None = None, **options: Any) -> Variation:
        """Make one `Variation`, in which each column or ROOT tree that matches a pattern is a universe.

        Args:
            name: of the variation.
            pattern: like `up` in `variations`.
            column: the nominal column, whose place each match takes. Without it, the pattern is matched to trees.
            **options: those of `Variation`.

        Examples:
            >>> np.savez("top.npz", pt=[25, 35], w=[1.0, 1.0], w_1=[1.1, 1.2], w_2=[0.9, 1.0], w_3=[1.0, 0.8])
            >>> top = ju.io.EventFiles("top.npz", {"pt": "pt"}, weight="w")
            >>> len(top.universes("flux", "w_*", column="w", of="top").up)
            3
        """
        return Variation(name, list(self._matches(pattern, column).values()), **options)

    def _matches(self, pattern: str, column: str | None) -> dict[str, Simulation]:
        names = self.names if column else tree_names(locate(self.sources[0]))
        matches = filter(None, map(re.compile("(.*)".join(map(re.escape, pattern.split("*", 1)))).fullmatch, names))
        nominal = column or locate(self.sources[0]).name
        if not (found := {"".join(each.groups()): each[0] for each in matches if each[0] != nominal}):
            raise InputError(f"no {'column' if column else 'tree'} matches {pattern!r}{nearest(pattern, names)}")
        if column is None:
            files = {key: [f"{locate(each).path}:{tree}" for each in self.sources] for key, tree in found.items()}
            truth = self.truth and self.truth.simulation
            return {
                key: dataclasses.replace(self, files=own).simulation.replace(generated=truth)
                for key, own in files.items()
            }
        if column not in self.columns:
            raise InputError(f"no formula uses the column {column!r}{nearest(column, sorted(self.columns))}")
        return {key: self._with({column: new}) for key, new in found.items()}

    def _with(self, renamed: dict[str, str]) -> Simulation:
        fields = self._fields(renamed)
        if self.simulation.truth and self.truth and self.truth.columns >= renamed.keys():
            fields["generated"] = self.truth._with(renamed)
        return self.simulation.replace(**fields)

    def _fields(self, renamed: dict[str, str]) -> dict[str, Any]:
        """Those of the simulation; or only those that a `renamed` column changes, so that the others stay shared."""
        fields: dict[str, Any] = {}
        for field, formulas, condition in (
            ("true", self.true, "fiducial"),
            ("reco", self.reco, "selection"),
            ("weights", {"weight": self.weight}, ""),
            ("reco_weights", {"reco_weight": self.reco_weight}, ""),
        ):
            for key, text in (formulas or {}).items():
                if text is None:
                    continue
                own = self._expression(f"{field} {key}" if condition else key, text, renamed)
                if flags := getattr(self, condition, None):
                    own.keep_where(self._expression(condition, flags, renamed))
                if own.columns >= set(renamed.values()):
                    fields[field] = fields.get(field, {}) | {key: own} if condition else own
        return fields

    def _expression(self, key: str, text: str, renamed: dict[str, str]) -> Expression:
        with reading(key, "a formula"):
            expression = Expression(text, renamed)
            for column in expression.columns - set(self.names):
                with open_table(self.sources[0], self.layout) as table:
                    table.find(column)
        self.columns |= expression.columns
        return expression

    def _tables(self) -> Iterator[EventColumns]:
        rows = min(CHUNK_ROWS, 1 + CHUNK_NUMBERS // (1 + len(self.columns)))
        # A file of single precision has rounded them.
        given = np.ravel([] if self.missing is None else self.missing)
        missing = np.append(given, given.astype(np.float32))
        for source in self.sources:
            for table in iter_table(source, sorted(self.columns), rows, **self.layout):
                for name, column in table.items():
                    table[name] = column = np.where(np.isin(column, missing), np.nan, column)
                    if (self.missing is None or missing.size) and (value := placeholder(column[~np.isnan(column)])):
                        raise InputError(
                            f"{source}: column {name!r} holds {value}, which looks like a placeholder: "
                            f"say missing = [{value}] if it stands for no value, or missing = [] if it is one"
                        )
                yield table
