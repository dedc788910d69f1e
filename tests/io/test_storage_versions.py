"""The files of every format version open with what the code that wrote them read back; see saved/make.py."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold.io import storage
from tests.io.saved import make

SAVED = Path(make.__file__).parent
FILES = sorted(f"{path.parent.name}/{path.stem}" for path in SAVED.glob("version*/*.npz") if path.stem != "readings")
# Version 1 found its quantiles only to 1e-4 of their chance, and its p-values from a table with other ends.
TOLERANCES = {"interval": 2e-4, "p_value": 1e-3, "refit": 1e-5}


@functools.cache
def all_readings(version):
    return dict(np.load(SAVED / version / "readings.npz"))


def expected_of(file):
    version, name = file.split("/")
    own = {key.partition("/")[2]: value for key, value in all_readings(version).items() if key.startswith(f"{name}/")}
    if file == "version1/fits_mapped":
        del own["unmeasured"]  # It was summed over the wrong axis.
    return {re.sub("breakdown/(statistics|counts)", "breakdown/statistical", key): value for key, value in own.items()}


def assert_reads(found, expected):
    for name, value in expected.items():
        if value.dtype.kind == "f":
            tolerance = TOLERANCES.get(name.split()[0], 1e-7)
            np.testing.assert_allclose(found[name], value, tolerance, 1e-7, err_msg=name, strict=True)
        else:
            np.testing.assert_equal(found[name], value, err_msg=name)
    sources = [{name for name in each if name.startswith("breakdown/")} for each in (found, expected)]
    assert sources[0] == sources[1]


@pytest.mark.parametrize("file", FILES)
def test_a_file_reads_back_and_survives_being_saved_again(tmp_path, file):
    expected = expected_of(file)
    refit = expected.pop("refit", None)
    loaded = ju.load(SAVED / f"{file}.npz", own=make.OWN)
    assert expected
    assert_reads(make.readings(loaded), expected)
    if refit is not None:
        np.testing.assert_allclose(make.refitted(loaded), refit, TOLERANCES["refit"], 1e-7)
    ju.save(loaded, tmp_path / "again")
    again = ju.load(tmp_path / "again", own=make.OWN)
    assert_reads(make.readings(again), expected)
    assert str(again) == str(loaded)


@pytest.mark.parametrize("file", [file for file in FILES if "/own_" in file])
def test_a_result_reads_back_without_its_code(tmp_path, file):
    expected = expected_of(file)
    expected.pop("refit", None)
    loaded = ju.load(SAVED / f"{file}.npz")
    if file.endswith("regularizer"):
        # Its last bin has a limit, which at a level that was not recorded needs a fit.
        with pytest.raises(ju.InputError, match="your own 'Springs'"):
            loaded.interval(0.8)
        expected = {key: value for key, value in expected.items() if not re.match(r"interval 0.(3|8|9999)", key)}
    assert_reads(make.readings(loaded), expected)
    ju.save(loaded, tmp_path / "again")
    assert_reads(make.readings(ju.load(tmp_path / "again")), expected)
    assert "goodness of fit" in str(loaded)
    with pytest.raises(ju.InputError, match="your own"):
        ju.fit(loaded.model, loaded.counts)


def test_every_version_has_files():
    assert {file.split("/")[0] for file in FILES} == {f"version{k + 1}" for k in range(storage.VERSION)}


def test_an_old_unfolding_has_the_newer_attributes_too():
    result = ju.load(SAVED / "version1" / "unfold_few.npz")
    for level, z in ((0.6827, 1.0), (0.9545, 2.0), (0.9973, 3.0)):
        np.testing.assert_equal(result.interval(level)[0] > 0, result.significance > z)
    assert ju.load(SAVED / "version1" / "unfold_empty.npz").is_limit.all()
    result = ju.load(SAVED / "version1" / "unfold.npz")
    np.testing.assert_allclose(np.outer(result.shifts["lumi"], result.shifts["lumi"]), result.breakdown()["lumi"])


def test_an_old_response_unfolds_as_a_new_one_does():
    old = ju.unfold(ju.load(SAVED / "version1" / "response.npz"), make.counts())
    new = expected_of(f"version{storage.VERSION}/unfold")
    assert (abs(old.values - new["values"]) < 0.5 * new["errors"]).all()
