"""ROOT files, through uproot: histograms, trees and RNTuples."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxunfold._core import InputError, Shaped
from jaxunfold.io.columns import Table, is_numeric
from jaxunfold.io.files import Address, io_extra, pick

if TYPE_CHECKING:
    import awkward
    import uproot

_CLASSES = {"histogram": r"TH[123][A-Z]$", "tree": r"TTree|TNtuple|ROOT::(Experimental::)?RNTuple"}
_PLAIN = re.compile(r"(std::)?(bool|float|double|u?int\d+_t|Float16_t|Double32_t)|ROOT::.*Cardinality<.*>")


def open_object(address: Address, stack: contextlib.ExitStack, noun: str) -> uproot.Model:
    """The named "histogram" or "tree", or the file's only one."""
    with io_extra():
        import uproot

    file = stack.enter_context(uproot.open(address.path))
    classes = {name: kind for name, kind in file.classnames(cycle=False).items() if not kind.startswith("TDirectory")}
    names = [name for name, kind in classes.items() if re.match(_CLASSES[noun], kind)]
    wanted, semicolon, cycle = (address.name or "").strip("/").partition(";")
    # Names are matched among all objects, so that one of another class is refused as what it is.
    name = pick(wanted or None, names if names and not wanted else classes, "object" if wanted or not names else noun)
    if name not in names:
        raise InputError(f"{name!r} is a {classes[name]}, not a {noun}")
    return file[name + semicolon + cycle]


def tree_names(address: Address) -> list[str]:
    """Those of a ROOT file. Other files have none."""
    if address.format != "root":
        return []
    import uproot

    with uproot.open(address.path) as file:
        return [name for name, kind in file.classnames(cycle=False).items() if re.match(_CLASSES["tree"], kind)]


class Tree(Table):
    """A TTree or RNTuple. The leaves of a leaf list are the columns `branch.leaf`."""

    def __init__(self, address: Address, stack: contextlib.ExitStack) -> None:
        self.tree = open_object(address, stack, "tree")
        self.length = int(self.tree.num_entries)  # Geant4 stores it as a float
        self.places: dict[str, tuple[str, str | None]] = {}
        for branch in self.tree.keys():  # noqa: SIM118 - iterating over a tree gives branches, not names
            if self.tree[branch].typename.startswith("struct {"):
                leaves = self.tree[branch].array(entry_stop=0).fields
                self.places |= {f"{branch}.{leaf}": (branch, leaf) for leaf in leaves}
            else:
                self.places[branch] = branch, None
        self.names = list(self.places)

    def find(self, column: str | int) -> str:
        """A leaf or a nested branch may also go by the end of its path, where that is unique."""
        ending = "." + str(column).replace("/", ".")
        nested = [name for name in self.names if f".{name}".replace("/", ".").endswith(ending)]
        return nested[0] if len(nested) == 1 else super().find(column)

    def numeric(self) -> list[str]:
        return [name for name in self.names if self._is_flat(name)]

    def chunks(self, names: list[str], rows: int) -> Iterator[list[Shaped[np.ndarray, " row"]]]:
        for name in names:
            if not self._is_flat(name):
                kind = self.tree[self.places[name][0]].typename or "a collection"
                raise InputError(f"column {name!r} holds {kind}, not one number per event")
        for start in range(0, self.length or 0, rows):
            yield [np.asarray(self._read(name, start, start + rows)) for name in names]

    def _read(self, name: str, start: int, stop: int) -> awkward.Array:
        # Branch by branch, since uproot would evaluate a list of names as expressions.
        branch, leaf = self.places[name]
        array = self.tree[branch].array(entry_start=start, entry_stop=stop)
        return array if leaf is None else array[leaf]

    def _is_flat(self, name: str) -> bool:
        """Judged by the first entry, since a C++ type does not tell: a member of a collection is a plain float."""
        branch, leaf = self.places[name]
        if leaf is None and not _PLAIN.fullmatch(self.tree[branch].typename):
            return False  # uproot cannot read every class
        layout = self._read(name, 0, 1).layout
        return layout.is_numpy and layout.data.ndim == 1 and is_numeric(layout.dtype)
