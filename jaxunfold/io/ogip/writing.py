"""Simulated observations as OGIP files, which Gammapy and Sherpa read too."""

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

# What the memos ask of every extension, and of every spectrum, and is the same in all that is written here.
_SHARED = {"HDUCLASS": "OGIP", "TELESCOP": "UNKNOWN", "INSTRUME": "UNKNOWN", "FILTER": "NONE", "CHANTYPE": "PI"}
_SPECTRUM = {"POISSERR": True, "AREASCAL": 1.0, "CORRFILE": "none", "CORRSCAL": 0.0, "GROUPING": 0, "HDUCLAS3": "COUNT"}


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
    """Write a simulated run as OGIP files, which `read_ogip`, Gammapy and Sherpa read.

    The files are `name.pha`, `name.rmf`, `name.arf` and, with a background, `name_bkg.pha`.

    Args:
        folder: where they go. It is made if it does not exist.
        response: with true and reco edges, in their own unit or else in `unit`.
        counts: the on counts, which must not be weighted.
        background: the off counts, and their alpha.
        area: in cm2, or a quantity. The effective area is this times the response's efficiency.
        live_time: in seconds, or a quantity or span of time.
        unit: of the edges that have none. The files hold keV.
        name: of the run and its files.

    Returns:
        The path of the PHA file.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
        >>> off = ju.OffRegion([50, 20], alpha=0.2)
        >>> pha = ju.io.write_ogip("runs", response, [160, 154], off, area=100, live_time=10, name="crab")
        >>> sorted(path.name for path in pha.parent.iterdir())
        ['crab.arf', 'crab.pha', 'crab.rmf', 'crab_bkg.pha']
    """
    check_unit(unit)
    from astropy import units
    from astropy.io import fits
    from astropy.table import Table

    if not (isinstance(response.true_bins, Grid) and isinstance(response.reco_bins, Grid)):
        raise InputError("response must have true and reco edges")
    if not isinstance(background, OffRegion | None):
        raise InputError("background must be an OffRegion, such as ju.OffRegion(off_counts, alpha=0.2)")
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
    # Gammapy counts channels from 0, and needs lists of runs: each row has one of all channels, and an unused one.
    channels = {"CHANNEL": np.arange(size, dtype=np.int32)}
    runs = np.tile(np.array([1, 0], np.int32), (true_size, 1))
    rows = {"N_GRP": runs[:, 0], "F_CHAN": 0 * runs, "N_CHAN": size * runs}
    matrix = ratio(dense(response.matrix), efficiency).T

    def table(title: str, columns: Mapping[str, ArrayLike], version: str, **header: object) -> BinTableHDU:
        usual = {"EXTNAME": title, "HDUCLAS1": "RESPONSE", "HDUCLAS2": title, "HDUVERS": version, "DETCHANS": size}
        return fits.table_to_hdu(Table(dict(columns), meta=_SHARED | usual | header))

    def bounds() -> BinTableHDU:
        return table("EBOUNDS", channels | {"E_MIN": reco[:-1] * units.keV, "E_MAX": reco[1:] * units.keV}, "1.2.0")

    def spectrum(kind: str, values: ArrayLike, region: ArrayLike, **links: str) -> list[BinTableHDU]:
        columns = {
            "COUNTS": as_floats("counts", values, (size,), nonnegative=True),
            "BACKSCAL": np.full(size, region),
            "QUALITY": np.zeros(size, np.int16),
        }
        header = {"HDUCLAS1": "SPECTRUM", "HDUCLAS2": kind, "EXPOSURE": live_time, "OBS_ID": name, "TLMIN1": 0}
        return [table("SPECTRUM", channels | columns, "1.2.1", **_SPECTRUM | header | links), bounds()]

    # Gammapy would look for a BACKFILE that is called none.
    links = {"RESPFILE": f"{name}.rmf", "ANCRFILE": f"{name}.arf"} | (
        {"BACKFILE": f"{name}_bkg.pha"} if background else {}
    )
    files = {
        f"{name}.pha": spectrum("TOTAL", on.counts, background.alpha if background else 1.0, **links),
        f"{name}.arf": [table("SPECRESP", energies | {"SPECRESP": area * efficiency * units.cm**2}, "1.1.0")],
        f"{name}.rmf": [
            table("MATRIX", energies | rows | {"MATRIX": matrix}, "1.3.0", HDUCLAS2="RSP_MATRIX", TLMIN4=0),
            bounds(),
        ],
    }
    if background:
        files[f"{name}_bkg.pha"] = spectrum("BKG", background.counts, 1.0, **dict.fromkeys(links, "none"))
    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for file, tables in files.items():
        with replacing(folder / file) as draft:
            fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(draft)
    return folder / f"{name}.pha"
