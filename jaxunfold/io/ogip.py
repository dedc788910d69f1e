"""OGIP spectra (PHA) with their effective area (ARF), redistribution (RMF) and off counts."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxunfold.detector.binning import Grid
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.io.files import FilePath, check_size, locate, reading, require
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.results.estimate import Estimate

_MOST_DENSE_CELLS = 25_000_000
_ROUNDING = 1e-5  # energies are often stored in single precision


class Observation(NamedTuple):
    """What `unfold` and `Model` take. Unfolded values are photons per true bin on `exposure`, in cm2 s."""

    response: Response
    counts: np.ndarray
    background: OffRegion | None
    exposure: float
    unit: str
    files: tuple[Path, ...]

    def flux(self, result: Estimate) -> Estimate:
        """A result of these data as dN/dE, per cm2, second and `unit`."""
        return result.density().scale(1 / self.exposure, f"photons / (cm2 s {self.unit})")


class _Spectrum(NamedTuple):
    counts: np.ndarray
    good: np.ndarray
    seconds: np.ndarray
    region: np.ndarray
    header: Any


def read_ogip(
    pha: FilePath,
    *,
    arf: FilePath | None = None,
    rmf: FilePath | None = None,
    background: FilePath | None = None,
    energy_range: tuple[float, float] | None = None,
    unit: str = "keV",
) -> Observation:
    """One observation; the files that are not given are those named in the PHA's header.

    It keeps the channels of QUALITY 0 that lie wholly inside `energy_range`, and the true bins that can
    reach them. `energy_range` and the bins are in `unit`.
    """
    units = require("astropy.units")
    if not units.Unit(unit, parse_strict="silent").is_equivalent(units.keV):
        raise InputError(f"unit must be one of energy, such as 'keV' or 'TeV', but is {unit!r}")
    path = locate(pha).path
    on = _read_spectrum(path)
    arf_path, rmf_path, off_path = (
        _linked(given, path, on.header, key)
        for given, key in ((arf, "ANCRFILE"), (rmf, "RESPFILE"), (background, "BACKFILE"))
    )
    if rmf_path is None:
        raise InputError(f"{path} names no RESPFILE: give the RMF")
    matrix, true_edges, low, high = _read_response(rmf_path, arf_path, unit)
    off = _read_spectrum(off_path) if off_path else None
    for other, channels in ((rmf_path, len(low)), (off_path, len((off or on).counts))):
        if channels != len(on.counts):
            raise InputError(f"{path} has {len(on.counts)} channels, but {other} has {channels}")

    least, most = energy_range or (0, np.inf)
    used = on.good & (off or on).good & (low >= least * (1 - _ROUNDING)) & (high <= most * (1 + _ROUNDING))
    if not used.any():
        raise InputError(
            f"{path} has no good channel from {least:g} to {most:g} {unit}; "
            f"its channels span {low.min():.4g} to {high.max():.4g} {unit}"
        )
    matrix = matrix[used].multiply(on.seconds[used, None]).tocsc()
    acceptance = matrix.sum(axis=0)
    if not acceptance.any():
        raise InputError(f"{path}: the response is zero in every chosen channel")
    first, last = np.flatnonzero(acceptance)[[0, -1]]
    exposure = float(acceptance.max())
    matrix = matrix[:, first : last + 1] / exposure
    labels = [f"energy / {unit}"]
    reco_edges = _joined(low[used], high[used])
    response = Response(
        matrix.toarray() if np.prod(matrix.shape) <= _MOST_DENSE_CELLS else matrix,
        Grid(true_edges[first : last + 2], labels=labels),
        None if reco_edges is None else Grid(reco_edges, labels=[f"measured {labels[0]}"]),
    )
    off_region = None
    if off:
        alpha = (on.seconds * on.region)[used] / (off.seconds * off.region)[used]
        off_region = OffRegion(off.counts[used], alpha)
    files = tuple(filter(None, (path, arf_path, rmf_path, off_path)))
    return Observation(response, on.counts[used], off_region, exposure, unit, files)


def _linked(given: FilePath | None, pha: Path, header: Any, keyword: str) -> Path | None:
    if given is not None:
        return locate(given).path
    name = str(header.get(keyword, "")).strip()
    if name.lower() in ("", "none"):
        return None
    if not (pha.parent / name).is_file():
        raise InputError(f"{pha} has the {keyword} {name!r}, which is not beside it: give that file's path")
    return pha.parent / name


def _open(path: Path) -> Any:
    return require("astropy.io.fits").open(path, memmap=False)


def _extension(file: Any, *names: str) -> Any:
    found = [hdu for hdu in file if hdu.name in names]
    if len(found) != 1:
        raise InputError(f"it must have one {names[0]} extension, but has {[hdu.name for hdu in file]}")
    return found[0]


def _columns(table: Any) -> list[str]:
    return [name.upper() for name in table.columns.names]


def _quantity(table: Any, name: str, default_unit: str, unit: str) -> np.ndarray:
    stored = table.columns[name].unit or default_unit
    return np.array(table.data[name], np.float64) * require("astropy.units").Unit(stored).to(unit)


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
    """The edges of bins that follow one another upward without gaps, else None."""
    is_chain = np.allclose(low[1:], high[:-1], rtol=_ROUNDING, atol=0) and (high > low).all()
    return np.append(low, high[-1]) if is_chain else None


def _read_spectrum(path: Path) -> _Spectrum:
    with reading(path, "an OGIP spectrum"), _open(path) as file:
        table = _extension(file, "SPECTRUM")
        header, columns = table.header, _columns(table)

        def per_channel(name: str, default: float) -> np.ndarray:
            stored = table.data[name] if name in columns else header.get(name, default)
            return np.ones(len(table.data)) * np.asarray(stored, np.float64)

        if table.data["COUNTS" if "COUNTS" in columns else "RATE"].ndim > 1:
            raise InputError("it holds several spectra (PHA type II); save the one to unfold as type I")
        if header.get("HDUCLAS2") == "NET" or not header.get("POISSERR", "COUNTS" in columns):
            raise InputError("it is background-subtracted or has POISSERR false, so holds no Poisson counts")
        seconds = float(header["EXPOSURE"])
        counts = per_channel("COUNTS", 0) if "COUNTS" in columns else per_channel("RATE", 0) * seconds
        good = per_channel("QUALITY", 0) == 0
        return _Spectrum(counts, good, seconds * per_channel("AREASCAL", 1), per_channel("BACKSCAL", 1), header)


def _read_response(rmf: Path, arf: Path | None, unit: str) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """The sparse matrix [channel, true] in cm2, the true edges, and each channel's ends."""
    with reading(rmf, "an OGIP RMF"), _open(rmf) as file:
        table, bounds = _extension(file, "MATRIX", "SPECRESP MATRIX"), _extension(file, "EBOUNDS")
        low, high = (_quantity(bounds, name, "keV", unit) for name in ("E_MIN", "E_MAX"))
        edges = _true_edges(table, unit)
        matrix = _unpack(table, len(low))
        has_area = table.name == "SPECRESP MATRIX" or table.header.get("HDUCLAS3") == "FULL"
        if arf is None and not (has_area or matrix.sum(axis=0).max() > 1.1):
            raise InputError("it holds no effective area, and the PHA names no ANCRFILE: give the ARF")
    if arf is not None:
        with reading(arf, "an OGIP ARF"), _open(arf) as file:
            table = _extension(file, "SPECRESP")
            rmf_edges, edges = edges, _true_edges(table, unit)
            if edges.shape != rmf_edges.shape or not np.allclose(edges, rmf_edges, rtol=_ROUNDING, atol=0):
                raise InputError(f"its true energies differ from those of {rmf}")
            matrix = matrix.multiply(_quantity(table, "SPECRESP", "cm2", "cm2"))
    return matrix.tocsr(), edges, np.minimum(low, high), np.maximum(low, high)


def _true_edges(table: Any, unit: str) -> np.ndarray:
    edges = _joined(*(_quantity(table, name, "keV", unit) for name in ("ENERG_LO", "ENERG_HI")))
    if edges is None:
        raise InputError("its true energy bins must rise, without gaps")
    return edges


def _unpack(table: Any, channels: int) -> Any:
    """Each row holds N_GRP runs of channels, which start at F_CHAN and are N_CHAN long."""
    import scipy.sparse

    check_size(table.size // 4)
    first_channel = int(table.header.get(f"TLMIN{_columns(table).index('F_CHAN') + 1}", 1))
    packed = zip(*(table.data[name] for name in ("N_GRP", "F_CHAN", "N_CHAN", "MATRIX")), strict=True)
    rows, values = [], []
    for number, (groups, starts, lengths, entries) in enumerate(packed):
        starts, lengths = (np.atleast_1d(x)[:groups].astype(np.int64) for x in (starts, lengths))
        starts -= first_channel
        entries = np.atleast_1d(entries)[: lengths.sum()]
        if len(entries) < lengths.sum() or ((lengths > 0) & ((starts < 0) | (starts + lengths > channels))).any():
            raise InputError(f"row {number + 1} does not fit {channels} channels that start at {first_channel}")
        rows.append(np.repeat(starts + lengths - np.cumsum(lengths), lengths) + np.arange(len(entries)))
        values.append(entries)
    pointers = np.cumsum([0, *map(len, rows)])
    parts = np.concatenate(values).astype(np.float64), np.concatenate(rows), pointers
    return scipy.sparse.csc_array(parts, shape=(channels, len(rows)))
