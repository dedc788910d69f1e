"""Spectra: the SPECTRUM extension of OGIP/92-007."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxunfold.errors import InputError
from jaxunfold.io.ogip.extensions import column_names, keyword, opened

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU

_LINKS = ("ANCRFILE", "RESPFILE", "BACKFILE", "CORRFILE")


class Spectrum(NamedTuple):
    """Counts per channel, with what the file says about them.

    Attributes:
        good: where QUALITY is 0 and the channel was exposed at all.
        seconds: EXPOSURE x AREASCAL.
        region: BACKSCAL, the size of the region that the counts come from.
        systematic: SYS_ERR, a relative error.
        links: the names of other files, by keyword, where one is set.
        holds_background: whether the same file has the off counts in another extension.
    """

    path: Path
    counts: Float[np.ndarray, " channel"]
    good: Bool[np.ndarray, " channel"]
    seconds: Float[np.ndarray, " channel"]
    region: Float[np.ndarray, " channel"]
    systematic: Float[np.ndarray, " channel"]
    links: dict[str, str]
    holds_background: bool

    def linked(self, key: str, remedy: str) -> Path | None:
        """The file that the header names. Archives pack files without changing the names in their headers."""
        if (name := self.links.get(key)) is None:
            return None
        for candidate in (name, f"{name}.gz", name.removesuffix(".gz")):
            if (self.path.parent / candidate).is_file():
                return self.path.parent / candidate
        raise InputError(f"{self.path} has the {key} {name!r}, which is not beside it: {remedy}")


def read_spectrum(path: Path, *, off: bool = False) -> Spectrum:
    """The spectrum of a file; where it has two, the one of class BKG is the `off` counts."""
    with opened(path, "spectrum") as file:
        tables = [hdu for hdu in file if hdu.name == "SPECTRUM"]
        backgrounds = [hdu for hdu in tables if keyword(hdu, "HDUCLAS2") == "BKG"]
        holds_background = len(tables) == 2 and len(backgrounds) == 1
        if holds_background:
            tables = [hdu for hdu in tables if (hdu is backgrounds[0]) == off]
        if len(tables) != 1:
            raise InputError(
                "it must have one SPECTRUM extension, or a second with HDUCLAS2 = BKG, "
                f"but has {[hdu.name for hdu in file]}"
            )
        return _from_table(path, tables[0], holds_background)


def _from_table(path: Path, table: BinTableHDU, holds_background: bool) -> Spectrum:
    columns = column_names(table)
    content = "COUNTS" if "COUNTS" in columns else "RATE"
    if table.data[content].ndim > 1 and len(table.data) > 1:
        raise InputError(f"it holds {len(table.data)} spectra (PHA type II); save each one to unfold as type I")

    def stored(name: str, default: float | str) -> np.ndarray:
        """What is the same in every channel may be a keyword. In type II a keyword may be a column."""
        return np.ravel(table.data[name] if name in columns else table.header.get(name, default))

    def per_channel(name: str, default: float) -> Float[np.ndarray, " channel"]:
        return np.broadcast_to(stored(name, default).astype(np.float64), table.data[content].size)

    exposure = per_channel("EXPOSURE", 0)
    if not (exposure > 0).all():
        raise InputError("its EXPOSURE must be a positive number of seconds")
    seconds = exposure * per_channel("AREASCAL", 1)
    good = (per_channel("QUALITY", 0) == 0) & (seconds > 0)
    counts = per_channel(content, 0) * (exposure if content == "RATE" else 1)
    if keyword(table, "HDUCLAS2") == "NET":
        raise InputError("it is background-subtracted (HDUCLAS2 = NET), so holds no Poisson counts")
    # POISSERR false often means only that the errors were written out. Rates are in single precision.
    if np.allclose(counts[good], np.round(counts[good]), rtol=1e-6, atol=0):
        counts = np.round(counts)
    elif not table.header.get("POISSERR", content == "COUNTS"):
        raise InputError("it has POISSERR false and fractional counts, so holds no Poisson counts")
    if not (counts[good] >= 0).all():
        raise InputError("it has negative or undefined counts in good channels, so holds no Poisson counts")
    names = {key: str(stored(key, "")[0]).strip() for key in _LINKS}
    links = {key: name for key, name in names.items() if name.lower() not in ("", "none")}
    if "CORRFILE" in links:
        raise InputError(
            f"its CORRFILE {links['CORRFILE']!r} cannot be subtracted from Poisson counts: set it to 'none', "
            "and give the correction as a background"
        )
    region = per_channel("BACKSCAL", 1)
    return Spectrum(path, counts, good, seconds, region, per_channel("SYS_ERR", 0), links, holds_background)
