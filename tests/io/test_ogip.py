import numpy as np
import pytest
from astropy.io import fits

import jaxunfold as ju
from jaxunfold.io import read_ogip

EDGES = np.array([1.0, 2, 4, 8, 16])
CHANNELS = np.array([1.0, 2, 3, 5, 8, 16])
AREA = np.array([10.0, 20, 40, 0])
RMF = np.array([[0.5, 0.25, 0, 0.25, 0], [0, 0.5, 0.5, 0, 0], [0.125, 0, 0, 0.5, 0.375], [0, 0, 0, 0, 1]]).T


def table(name, header=(), **columns):
    hdu = fits.BinTableHDU.from_columns([fits.Column(k, v[0], array=v[1]) for k, v in columns.items()], name=name)
    hdu.header.update(header)
    return hdu


def write(folder, first_channel=1, packed=True, **on_header):
    """An observation with channels from 1 and keywords in place of columns, as X-ray missions write them."""
    energies = {"ENERG_LO": ("E", EDGES[:-1]), "ENERG_HI": ("E", EDGES[1:])}
    starts = np.array([[0, 3], [1, 0], [0, 3], [4, 0]]) + first_channel
    entries = [column[column > 0] for column in RMF.T]
    matrix = table(
        "MATRIX",
        {} if first_channel == 1 else {"TLMIN4": first_channel},
        **energies,
        N_GRP=("I", [2, 1, 2, 1]),
        F_CHAN=("2I", starts),
        N_CHAN=("2I", [[2, 1], [2, 0], [1, 2], [1, 0]]),
        MATRIX=("PE()", entries) if packed else ("3E", [np.resize(row, 3) for row in entries]),
    )
    header = {
        "EXPOSURE": 100,
        "BACKSCAL": 0.5,
        "RESPFILE": "r.rmf",
        "ANCRFILE": "a.arf",
        "BACKFILE": "off.pha",
    }
    contents = {
        "r.rmf": [matrix, table("EBOUNDS", E_MIN=("E", CHANNELS[:-1]), E_MAX=("E", CHANNELS[1:]))],
        "a.arf": [table("SPECRESP", **energies, SPECRESP=("E", AREA))],
        "on.pha": [
            table("SPECTRUM", header | on_header, COUNTS=("J", [9, 8, 7, 6, 5]), QUALITY=("I", [5, 0, 0, 0, 0]))
        ],
        "off.pha": [table("SPECTRUM", {"EXPOSURE": 200, "BACKSCAL": 2}, COUNTS=("J", [1, 2, 3, 4, 5]))],
    }
    for name, tables in contents.items():
        fits.HDUList([fits.PrimaryHDU(), *tables]).writeto(folder / name)
    return folder / "on.pha"


@pytest.mark.parametrize(("first_channel", "packed"), [(1, True), (0, False)])
def test_an_observation_is_area_times_redistribution_times_time(tmp_path, first_channel, packed):
    data = read_ogip(write(tmp_path, first_channel, packed), energy_range=(0, 9000), unit="eV")
    np.testing.assert_allclose(data.response.matrix * data.exposure, (100 * RMF * AREA)[1:4, :3])
    np.testing.assert_allclose(data.response.true_bins.edges, 1000 * EDGES[:4])
    np.testing.assert_allclose(data.response.reco_bins.edges, 1000 * CHANNELS[1:5])
    np.testing.assert_equal((data.counts, data.background.counts), ([8, 7, 6], [2, 3, 4]))
    np.testing.assert_allclose(data.background.alpha, 100 * 0.5 / (200 * 2))
    photons = ju.Estimate(np.full(3, data.exposure), np.eye(3), data.response.true_bins, "given")
    np.testing.assert_allclose(data.flux(photons).values, 1 / np.diff(1000 * EDGES[:4]))


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ({"ANCRFILE": "none"}, {}, "give the ARF"),
        ({"RESPFILE": "lost.rmf"}, {}, "RESPFILE 'lost.rmf'"),
        ({"RESPFILE": "a.arf"}, {}, "one MATRIX extension"),
        ({"HDUCLAS2": "NET"}, {}, "background-subtracted"),
        ({}, {"energy_range": (0.1, 0.5)}, "span 1 to 16 keV"),
        ({}, {"unit": "m"}, "unit must be one of energy"),
    ],
)
def test_unusable_observations_are_refused(tmp_path, header, options, message):
    with pytest.raises(ju.InputError, match=message):
        read_ogip(write(tmp_path, **header), **options)
