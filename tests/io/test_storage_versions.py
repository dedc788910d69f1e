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
FEW_COUNTS = ("fit_at_zero", "fits_mapped", "own_regularizer")


@functools.cache
def all_readings(version):
    return dict(np.load(SAVED / version / "readings.npz"))


def was_wrong(name, reading):
    """Numbers that are computed on loading, and that versions 1 and 2 got wrong; test_limits.py has the right ones.

    Their significance was no likelihood ratio. In three fits a bin holds one or two events, and its limit of
    value + z errors covered too seldom: see `test_an_old_fit_with_few_counts_only_gains_in_its_upper_ends`.
    """
    return reading == "significance" or (name in FEW_COUNTS and reading.startswith(("interval", "is_limit")))


def expected_of(file):
    version, name = file.split("/")
    own = {key.partition("/")[2]: value for key, value in all_readings(version).items() if key.startswith(f"{name}/")}
    if file == "version1/fits_mapped":
        del own["unmeasured"]  # It was summed over the wrong axis.
    if int(version[-1]) < 3:
        own = {key: value for key, value in own.items() if not was_wrong(name, key)}
    return {re.sub("breakdown/(statistics|counts)", "breakdown/statistical", key): value for key, value in own.items()}


def assert_reads(found, expected):
    for name, value in expected.items():
        if value.dtype.kind == "f":
            tolerance = TOLERANCES.get(name.split()[0], 1e-7)
            np.testing.assert_allclose(found[name], value, tolerance, 1e-7, err_msg=name, strict=True)
        else:
            np.testing.assert_equal(found[name], value, err_msg=name)
    sources = [{name for name in each if name.startswith("breakdown/")} for each in (found, expected)]
    if sources[0] and not sources[1] and found["values"].ndim > 1:
        # A batch of fits had no breakdown when these files were written.
        np.testing.assert_allclose(sum(found[name] for name in sources[0]), expected["covariance"], 1e-5, 1e-7)
    else:
        assert sources[0] == sources[1]


@pytest.mark.parametrize("file", FILES)
def test_a_file_reads_back_and_survives_being_saved_again(tmp_path, file):
    expected = expected_of(file)
    refit = expected.pop("refit", None)
    loaded = ju.load(SAVED / f"{file}.npz", own=make.OWN)
    assert expected
    assert_reads(make.readings(loaded), expected)
    if refit is not None:
        # A simulated background's variance is now that of its pooled mean, which moves this fit by 0.001 errors.
        tolerance = 1e-4 if file == "version1/varied_model" else TOLERANCES["refit"]
        np.testing.assert_allclose(make.refitted(loaded), refit, tolerance, 1e-7)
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


@pytest.mark.parametrize("file", [f"version{version}/{name}" for version in (1, 2) for name in FEW_COUNTS])
def test_an_old_fit_with_few_counts_only_gains_in_its_upper_ends(file):
    version, name = file.split("/")
    fit = ju.load(SAVED / f"{file}.npz", own=make.OWN)
    old, new = all_readings(version)[f"{name}/interval 0.95"], np.array(fit.interval(0.95))
    kept = (fit.values < fit.errors) | (fit.values > 7 * fit.errors)
    np.testing.assert_allclose([new[0], kept * new[1]], [old[0], kept * old[1]], 2e-4, 1e-7)
    assert (new[1] > old[1] * (1 - 2e-4)).all() and (new[1] > 1.4 * old[1]).any()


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
