"""One file at a time: the spectrum (OGIP/92-007), the redistribution and the effective area (CAL/GEN/92-002)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csc_array

from jaxunfold._core import Bool, Float, InputError, ratio
from jaxunfold.detector import Grid, Response
from jaxunfold.io.files import FilePath, check_size, io_extra, locate, reading

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU, HDUList

# A file; None for the one that the PHA's header names; False for none.
Link: TypeAlias = FilePath | Literal[False] | None

ROUNDING = 1e-5  # relative: energies are often stored in single precision
MOST_DENSE_CELLS = 25_000_000  # 200 MB; a larger response stays sparse

# Calibrated probabilities sum to as much as 1.03, so only larger sums show an area.
_MOST_PROBABILITY = 1.1
# An ARF that only corrects a full response, for vignetting or the like, stays below this.
_MOST_FACTOR = 2.0
# Fitted matrices undershoot zero: XMM-Newton's EPIC-pn by 12% of a true bin's sum. Far more is damage.
_MOST_NEGATIVE = 0.5
# Older missions wrote their headers in capitals.
_ENERGY_UNITS = {unit.upper(): unit for unit in ("eV", "keV", "MeV", "GeV", "TeV")}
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
        variance: of a background that is modelled; None for Poisson counts.
    """

    path: Path
    counts: Float[np.ndarray, " channel"]
    good: Bool[np.ndarray, " channel"]
    seconds: Float[np.ndarray, " channel"]
    region: Float[np.ndarray, " channel"]
    systematic: Float[np.ndarray, " channel"]
    links: dict[str, str]
    holds_background: bool
    variance: Float[np.ndarray, " channel"] | None

    def linked(self, key: str, given: Link) -> Path | None:
        """The `given` file, or the one that the header names. Archives pack files but leave the names in headers."""
        if given is not None:
            return None if given is False else existing(given)
        if (name := self.links.get(key)) is None:
            return None
        for candidate in (name, f"{name}.gz", name.removesuffix(".gz")):
            if (self.path.parent / candidate).is_file():
                return self.path.parent / candidate
        remedy = "give that file's path" + ", or say background=False to go without" * (key == "BACKFILE")
        raise InputError(f"{self.path} has the {key} {name!r}, which is not beside it: {remedy}")


def read_spectrum(path: Path, *, off: bool = False) -> Spectrum:
    """The spectrum of a file; where it has two, the one of class BKG is the `off` counts."""
    with _opened(path, "spectrum") as file:
        tables = [hdu for hdu in file if hdu.name == "SPECTRUM"]
        backgrounds = [hdu for hdu in tables if _keyword(hdu, "HDUCLAS2") == "BKG"]
        holds_background = len(tables) == 2 and len(backgrounds) == 1
        if holds_background:
            tables = [hdu for hdu in tables if (hdu is backgrounds[0]) == off]
        if len(tables) != 1:
            raise InputError(
                "it must have one SPECTRUM extension, or a second with HDUCLAS2 = BKG, "
                f"but has {[hdu.name for hdu in file]}"
            )
        return _from_table(path, tables[0], holds_background, off)


def _from_table(path: Path, table: BinTableHDU, holds_background: bool, off: bool) -> Spectrum:
    columns = _column_names(table)
    content = "COUNTS" if "COUNTS" in columns else "RATE"
    if table.data[content].ndim > 1 and len(table.data) > 1:
        raise InputError(f"it holds {len(table.data)} spectra (PHA type II); save each one to unfold as type I")

    order = _channel_order(table)

    def stored(name: str, default: float | str) -> np.ndarray:
        """What is the same in every channel may be a keyword. In type II a keyword may be a column."""
        return np.ravel(table.data[name] if name in columns else table.header.get(name, default))

    def per_channel(name: str, default: float) -> Float[np.ndarray, " channel"]:
        return np.broadcast_to(stored(name, default).astype(np.float64), table.data[content].size)[order]

    exposure = per_channel("EXPOSURE", 0)
    if not (exposure > 0).all():
        raise InputError("its EXPOSURE must be a positive number of seconds")
    seconds = exposure * per_channel("AREASCAL", 1)
    good = (per_channel("QUALITY", 0) == 0) & (seconds > 0)
    counts, errors = (per_channel(name, 0) * (exposure if content == "RATE" else 1) for name in (content, "STAT_ERR"))
    variance = None
    if _keyword(table, "HDUCLAS2") == "NET":
        raise InputError("it is background-subtracted (HDUCLAS2 = NET), so holds no Poisson counts")
    # POISSERR false often means only that the errors were written out. Rates are in single precision.
    if np.allclose(counts[good], np.round(counts[good]), rtol=1e-6, atol=0):
        counts = np.round(counts)
    elif not table.header.get("POISSERR", content == "COUNTS"):
        if not (off and errors.any()):
            raise InputError(
                "it has POISSERR false and fractional counts, so holds no Poisson counts" + ", and no STAT_ERR" * off
            )
        # A fitted polynomial can dip below zero where there is hardly any background.
        counts, variance = counts.clip(0), errors**2
    if not (counts[good] >= 0).all():
        raise InputError("it has negative or undefined counts in good channels, so holds no Poisson counts")
    names = {key: str(stored(key, "")[0]).strip() for key in _LINKS}
    links = {key: name for key, name in names.items() if name.lower() not in ("", "none")}
    if "CORRFILE" in links and per_channel("CORRSCAL", 1).any():
        raise InputError(
            f"its CORRFILE {links['CORRFILE']!r} cannot be subtracted from Poisson counts: set it to 'none', "
            "and give the correction as a background"
        )
    region = per_channel("BACKSCAL", 1)
    return Spectrum(path, counts, good, seconds, region, per_channel("SYS_ERR", 0), links, holds_background, variance)


def _channel_order(table: BinTableHDU) -> np.ndarray | slice:
    """The rows by their channel numbers, to which the matrix refers."""
    return np.argsort(table.data["CHANNEL"], None, "stable") if "CHANNEL" in _column_names(table) else slice(None)


class Redistribution(NamedTuple):
    """A sparse `matrix[channel, true]`, its true `edges`, and the `low` and `high` end of each channel."""

    matrix: csc_array
    edges: Float[np.ndarray, " edge"]
    low: Float[np.ndarray, " channel"]
    high: Float[np.ndarray, " channel"]

    def response(self, unit: str, dense: bool, *, probabilities: bool = False) -> Response:
        """As a `Response`; channels that do not adjoin are numbered."""
        reco_edges = _as_edges(self.low, self.high)
        return Response(
            self.matrix.toarray() if dense else self.matrix,
            Grid(self.edges, labels="energy", units=unit),
            None if reco_edges is None else Grid(reco_edges, labels="measured energy", units=unit),
            probabilities=probabilities,
        )


def read_rmf(rmf: FilePath, arf: FilePath | None = None, *, unit: str = "keV") -> Response:
    """Read an instrument's `Response` in all its channels from OGIP files (CAL/GEN/92-002).

    Its matrix is the RMF, with each true bin multiplied by the area in the ARF. To read a spectrum together with its
    response, use `read_ogip`, which also lists how unusual files are treated.

    Args:
        rmf: the redistribution matrix file.
        arf: the file with the effective area, which is read in cm2. Without it the entries are those of the RMF.
        unit: of the bins' edges.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
        >>> pha = ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10)
        >>> print(ju.io.read_rmf("runs/run.rmf", "runs/run.arf").matrix.round(1))
        [[90. 30.]
         [10. 70.]]
    """
    check_unit(unit)
    found = read_redistribution(existing(rmf), None if arf is None else existing(arf), unit, needs_area=False)
    return found.response(unit, dense=np.prod(found.matrix.shape) <= MOST_DENSE_CELLS)


def read_redistribution(rmf: Path, arf: Path | None, unit: str, *, needs_area: bool) -> Redistribution:
    """The product of both files. With `needs_area`, an RMF without an ARF must hold the area itself."""
    with _opened(rmf, "RMF") as file:
        table = _extension(file, "MATRIX", "SPECRESP MATRIX", "RSP_MATRIX")
        bounds = _extension(file, "EBOUNDS")
        low, high = np.sort([_quantity(bounds, name, "keV", unit) for name in ("E_MIN", "E_MAX")], axis=0)
        order = _channel_order(bounds)
        low, high = low[order], high[order]
        rows, edges = _true_bins(table, unit)
        matrix = _without_negatives(_unpack(table, bounds)[:, rows])
        # The extension's name does not tell: many that are called SPECRESP MATRIX hold probabilities.
        largest = matrix.sum(axis=0).max()
        holds_area = largest > _MOST_PROBABILITY
        is_small_area = _keyword(table, "HDUCLAS3") == "FULL" and largest < 1 / _MOST_PROBABILITY
        if arf is None and needs_area and not (holds_area or is_small_area):
            raise InputError("it holds no effective area, and the PHA names no ANCRFILE: give the ARF")
    if arf is None:
        return Redistribution(matrix, edges, low, high)
    with _opened(arf, "ARF") as file:
        table = _extension(file, "SPECRESP")
        rows, area_edges = _true_bins(table, unit)
        area = _quantity(table, "SPECRESP", "cm2", "cm2")[rows]
        if not (np.isfinite(area) & (area >= -ROUNDING * area.max())).all():
            raise InputError("its areas must be finite, and zero or more")
        # XMM-Newton's software moves a lowest edge of zero up, in one of the two files.
        area_edges[0] = max(area_edges[0], edges[0])
        if area_edges.shape != edges.shape or not np.allclose(area_edges[1:], edges[1:], rtol=ROUNDING, atol=0):
            raise InputError(f"its true energies differ from those of {rmf}")
        if largest > _MOST_FACTOR and area.max() > _MOST_FACTOR:
            raise InputError(f"{rmf} holds an effective area already; to leave the ARF out, say arf=False")
    return Redistribution(matrix.multiply(area.clip(0)).tocsc(), area_edges, low, high)


def _true_bins(table: BinTableHDU, unit: str) -> tuple[np.ndarray, Float[np.ndarray, " edge"]]:
    """The rows in order of energy, and their edges. A bin of zero width holds no photons, and is left out."""
    low, high = np.sort([_quantity(table, name, "keV", unit) for name in ("ENERG_LO", "ENERG_HI")], axis=0)
    rows = np.argsort(low)
    rows = rows[high[rows] != low[rows]]
    edges = _as_edges(low[rows], high[rows])
    if edges is None:
        raise InputError("its true energy bins must follow one another, without gaps or overlaps")
    return rows, edges


def _unpack(table: BinTableHDU, bounds: BinTableHDU) -> csc_array:
    """Each row holds N_GRP runs of channels, which start at F_CHAN and are N_CHAN long."""
    check_size(table.size // 4)
    packed = zip(*(table.data[name] for name in ("N_GRP", "F_CHAN", "N_CHAN", "MATRIX")), strict=True)
    numbers = []
    values = []
    for row, (groups, starts, lengths, entries) in enumerate(packed, start=1):
        starts, lengths = (np.atleast_1d(x)[:groups].astype(np.int64) for x in (starts, lengths))
        if np.size(entries) < lengths.sum():
            raise InputError(f"row {row} of its matrix is shorter than N_CHAN says")
        numbers.append(np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(lengths.sum()))
        values.append(np.atleast_1d(entries)[: lengths.sum()])
    channels = np.concatenate(numbers)
    pointers = np.cumsum([0, *map(len, numbers)])
    first = _first_channel(table, bounds, channels)
    parts = np.concatenate(values).astype(np.float64), channels - first, pointers
    return csc_array(parts, shape=(len(bounds.data), len(numbers)))


def _first_channel(table: BinTableHDU, bounds: BinTableHDU, channels: np.ndarray) -> int:
    """The number of the first channel: F_CHAN's TLMIN, else as EBOUNDS counts, else whichever of 0 and 1 alone fits."""
    size = len(bounds.data)
    stated = table.header.get(f"TLMIN{_column_names(table).index('F_CHAN') + 1}")
    listed = np.unique(bounds.data["CHANNEL"] if "CHANNEL" in _column_names(bounds) else [])
    for choices in [[*listed[:1]] * (len(listed) == size), [0, 1]] if stated is None else [[stated]]:
        fitting = [first for first in map(int, choices) if ((channels >= first) & (channels < first + size)).all()]
        if len(fitting) > 1:
            raise InputError("neither TLMIN nor EBOUNDS says whether its channels start at 0 or 1: set F_CHAN's TLMIN")
        if fitting:
            return fitting[0]
    raise InputError(f"its channels {channels.min()} to {channels.max()} do not fit {size} that start at {choices[-1]}")


def _without_negatives(matrix: csc_array) -> csc_array:
    """Negative entries become zero, and each true bin keeps its sum."""
    if not np.isfinite(matrix.data).all():
        raise InputError("its matrix has entries that are not finite")
    positive = matrix.maximum(0)
    sums = matrix.sum(axis=0)
    positive_sums = positive.sum(axis=0)
    if (positive_sums - sums).max() > _MOST_NEGATIVE * positive_sums.max():
        raise InputError(f"its matrix has large negative entries, down to {matrix.data.min():g}")
    return positive.multiply(ratio(sums.clip(0), positive_sums)).tocsc()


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
def _opened(path: Path, kind: str) -> Iterator[HDUList]:
    """An open FITS file; complaints inside the block get its name."""
    from astropy.io import fits

    with reading(path, f"an OGIP {kind}"), fits.open(path, memmap=False) as file:
        yield file


def _extension(file: HDUList, *names: str) -> BinTableHDU:
    """The one extension that has any of these names."""
    found = [hdu for hdu in file if hdu.name in names]
    if len(found) != 1:
        raise InputError(f"it must have one {names[0]} extension, but has {[hdu.name for hdu in file]}")
    return found[0]


def _column_names(table: BinTableHDU) -> list[str]:
    """In capitals, since FITS ignores their case."""
    return [name.upper() for name in table.columns.names]


def _keyword(table: BinTableHDU, name: str) -> str:
    """A text in the header, in capitals; empty where it is missing."""
    return str(table.header.get(name, "")).strip().upper()


def _quantity(table: BinTableHDU, name: str, default_unit: str, unit: str) -> Float[np.ndarray, " row"]:
    """A column in `unit`. The memos' `default_unit` holds where the file states none."""
    from astropy import units

    stored = table.columns[name].unit or default_unit
    stored = _ENERGY_UNITS.get(stored.upper(), stored.lower() if stored.isupper() else stored)
    return np.array(table.data[name], np.float64).ravel() * units.Unit(stored).to(unit)


def _as_edges(low: Float[np.ndarray, " bin"], high: Float[np.ndarray, " bin"]) -> Float[np.ndarray, " edge"] | None:
    """The edges of bins that follow one another upward without gaps, else None."""
    edges = np.append(low, high[-1])
    is_chain = np.allclose(low[1:], high[:-1], rtol=ROUNDING, atol=0) and (np.diff(edges) > 0).all()
    return edges if is_chain else None
