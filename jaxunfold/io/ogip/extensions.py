"""What the OGIP files share: FITS tables, found by name, and columns with units."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxunfold.errors import InputError
from jaxunfold.io.files import FilePath, io_extra, locate, reading

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, HDUList

ROUNDING = 1e-5  # relative: energies are often stored in single precision


def check_unit(unit: str) -> None:
    """Refuse a unit that is not one of energy."""
    with io_extra():
        from astropy import units

    if not units.Unit(unit, parse_strict="silent").is_equivalent(units.keV):
        raise InputError(f"unit must be one of energy, such as 'keV' or 'TeV', but is {unit!r}")


def existing(source: FilePath) -> Path:
    """The path of a file that exists."""
    address = locate(source)
    if address.name:
        raise InputError(f"{address}: give an OGIP file without a name after it")
    return address.path


@contextlib.contextmanager
def opened(path: Path, kind: str) -> Iterator[HDUList]:
    """An open FITS file; complaints inside the block get its name."""
    from astropy.io import fits

    with reading(path, f"an OGIP {kind}"), fits.open(path, memmap=False) as file:
        yield file


def extension(file: HDUList, *names: str) -> BinTableHDU:
    """The one extension that has any of these names."""
    found = [hdu for hdu in file if hdu.name in names]
    if len(found) != 1:
        raise InputError(f"it must have one {names[0]} extension, but has {[hdu.name for hdu in file]}")
    return found[0]


def column_names(table: BinTableHDU) -> list[str]:
    """In capitals, since FITS ignores their case."""
    return [name.upper() for name in table.columns.names]


def keyword(table: BinTableHDU, name: str) -> str:
    """A text in the header, in capitals; empty where it is missing."""
    return str(table.header.get(name, "")).strip().upper()


def quantity(table: BinTableHDU, name: str, default_unit: str, unit: str) -> Float[np.ndarray, " row"]:
    """A column in `unit`. The memos' `default_unit` holds where the file states none."""
    from astropy import units

    stored = table.columns[name].unit or default_unit
    stored = "keV" if stored.lower() == "kev" else stored  # older missions wrote headers in capitals
    return np.array(table.data[name], np.float64).ravel() * units.Unit(stored).to(unit)


def as_edges(low: Float[np.ndarray, " bin"], high: Float[np.ndarray, " bin"]) -> Float[np.ndarray, " edge"] | None:
    """The edges of bins that follow one another upward without gaps, else None."""
    edges = np.append(low, high[-1])
    is_chain = np.allclose(low[1:], high[:-1], rtol=ROUNDING, atol=0) and (np.diff(edges) > 0).all()
    return edges if is_chain else None
