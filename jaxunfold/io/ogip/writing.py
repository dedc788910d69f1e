"""Simulated observations as OGIP files, for examples and tests."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxunfold._core import ArrayLike, InputError, as_floats, dense, ratio
from jaxunfold.detector import CountsLike, Grid, Response, as_measured
from jaxunfold.io.files import FilePath, replacing
from jaxunfold.io.ogip.reading import check_unit
from jaxunfold.model import OffRegion

if TYPE_CHECKING:
    from astropy.io.fits import BinTableHDU


def write_ogip(
    folder: FilePath,
    response: Response,
    counts: CountsLike,
    background: OffRegion | None = None,
    *,
    area: ArrayLike,
    live_time: ArrayLike,
    unit: str = "keV",
    name: str = "run",
) -> Path:
    """Write `name.pha`, `name.rmf`, `name.arf` and, with a background, `name_bkg.pha`; return the first.

    Args:
        folder: made if it does not exist.
        response: with edges on both sides, in their own unit or else in `unit`.
        counts: the on counts.
        background: the off counts, and their alpha.
        area: in cm2, or a quantity; the effective area is this times the response's efficiency.
        live_time: in seconds, or a quantity or span of time.
    """
    check_unit(unit)
    from astropy import units
    from astropy.io import fits

    if not (isinstance(response.true_bins, Grid) and isinstance(response.reco_bins, Grid)):
        raise InputError("response must have true and reco edges")
    sides = (response.true_bins, response.reco_bins)
    true, reco = (bins.edges * units.Unit(bins.units[0] or unit).to("keV") for bins in sides)
    size, true_size = response.shape
    area = as_floats("area", area, positive=True, unit="cm2")
    live_time = float(as_floats("live_time", live_time, (), positive=True, unit="s"))
    on = as_measured("counts", counts, response.reco_bins, nonnegative=True)
    if not np.array_equal(on.variances(), on.counts):
        raise InputError("counts are weighted, but an OGIP spectrum holds Poisson counts")
    efficiency = response.efficiency
    energies = {"ENERG_LO": true[:-1] * units.keV, "ENERG_HI": true[1:] * units.keV}
    channels = {"CHANNEL": np.arange(1, size + 1, dtype=np.int32)}
    ones = np.ones(true_size, np.int32)  # each row is one run of all channels
    rows = {"N_GRP": ones, "F_CHAN": ones, "N_CHAN": size * ones}
    matrix = ratio(dense(response.matrix), efficiency).T

    def spectrum(kind: str, values: ArrayLike, region: ArrayLike, **links: str) -> list[BinTableHDU]:
        columns = {"COUNTS": as_floats("counts", values, (size,), nonnegative=True), "BACKSCAL": np.full(size, region)}
        header = {"HDUCLAS1": "SPECTRUM", "HDUCLAS2": kind, "EXPOSURE": live_time, "POISSERR": True, "DETCHANS": size}
        return [_table("SPECTRUM", channels | columns, header | links)]

    links = {
        "RESPFILE": f"{name}.rmf",
        "ANCRFILE": f"{name}.arf",
        "BACKFILE": f"{name}_bkg.pha" if background else "none",
    }
    files = {
        f"{name}.pha": spectrum("TOTAL", on.counts, background.alpha if background else 1.0, **links),
        f"{name}.arf": [_table("SPECRESP", energies | {"SPECRESP": area * efficiency * units.cm**2}, {})],
        f"{name}.rmf": [
            _table("MATRIX", energies | rows | {"MATRIX": matrix}, {"TLMIN4": 1, "DETCHANS": size}),
            _table("EBOUNDS", channels | {"E_MIN": reco[:-1] * units.keV, "E_MAX": reco[1:] * units.keV}, {}),
        ],
    }
    if background:
        files[f"{name}_bkg.pha"] = spectrum("BKG", background.counts, 1.0)
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for file, tables in files.items():
        with replacing(folder / file) as draft:
            fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(draft)
    return folder / f"{name}.pha"


def _table(name: str, columns: Mapping[str, ArrayLike], header: Mapping[str, object]) -> BinTableHDU:
    from astropy.io import fits
    from astropy.table import Table

    return fits.table_to_hdu(Table(dict(columns), meta={"EXTNAME": name, "HDUCLASS": "OGIP", **header}))
