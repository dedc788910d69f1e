import datetime

import astropy.table
import astropy.time
import astropy.units as u
import numpy as np
import pandas as pd
import pytest

import jaxunfold as ju
from jaxunfold._core.arrays import as_floats
from jaxunfold._core.units import split_unit

TWO_MINUTES = [
    2 * u.min,
    datetime.timedelta(minutes=2),
    np.timedelta64(2, "m"),
    pd.Timedelta(minutes=2),
    pd.Series([pd.Timedelta(minutes=2)]),
    pd.to_timedelta([2], "min"),
    [datetime.timedelta(minutes=2)],
    [[2] * u.min, [120] * u.s],
    astropy.table.Column([2], unit="min"),
    astropy.table.MaskedColumn([2], unit="min"),
]


@pytest.mark.parametrize("value", TWO_MINUTES, ids=lambda value: type(value).__name__)
def test_a_unit_is_converted_on_request_and_else_refused(value):
    np.testing.assert_allclose(as_floats("live_time", value, unit="s"), 120)
    np.testing.assert_allclose(as_floats("live_time", value, unit="h"), 1 / 30)
    with pytest.raises(ju.InputError, match=r"live_time is in (s|min), but plain numbers"):
        as_floats("live_time", value)
    with pytest.raises(ju.InputError, match="cannot be converted to m2"):
        as_floats("area", value, unit="m2")


@pytest.mark.parametrize(
    "value",
    [
        datetime.datetime(2020, 1, 1),
        np.datetime64("2020-01-01"),
        pd.Timestamp("2020-01-01"),
        pd.Series(pd.date_range("2020", periods=2, tz="UTC")),
        astropy.time.Time("2020-01-01"),
        astropy.time.TimeDelta(2 * u.min),
        [1.0, 2 * u.min],
    ],
    ids=lambda value: type(value).__name__,
)
def test_dates_and_mixtures_are_refused(value):
    with pytest.raises(ju.InputError, match="live_time"):
        as_floats("live_time", value, unit="s")


def test_plain_numbers_ratios_and_counts_need_no_unit():
    assert as_floats("x", 3, unit="s") == 3 and as_floats("x", 5 * u.percent) == 0.05 and as_floats("x", 4 * u.ct) == 4
    assert split_unit(3 * u.m**2) == (3, "m2") and split_unit([1, 2]) == ([1, 2], None)
    assert as_floats("x", pd.DataFrame({"unit": [1.0]})) == 1
    assert as_floats("x", 2 * u.dex(u.GeV), unit="TeV") == pytest.approx(0.1)


def test_pint_quantities():
    quantity = pytest.importorskip("pint").UnitRegistry().Quantity
    assert as_floats("area", quantity(1, "m**2"), unit="cm2") == pytest.approx(1e4)
    assert as_floats("x", quantity(5, "percent")) == 0.05
    grid = ju.Grid(quantity([0, 1000, 2000], "GeV"))
    assert (
        grid.count(quantity([0.5, 1.5, 1.6], "TeV")).tolist() == grid.count([0.5, 1.5, 1.6] * u.TeV).tolist() == [1, 2]
    )
    for value, unit in [(quantity(1, "degree"), None), (quantity(1, "m"), "s")]:
        with pytest.raises(ju.InputError, match="x is in"):
            as_floats("x", value, unit=unit)
