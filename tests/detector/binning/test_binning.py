import jax
import numpy as np
import pandas as pd
import pyarrow
import pytest

import jaxunfold as ju
from jaxunfold.detector.binning import Numbered, Stacked, as_binning, is_logarithmic, subdivide

EDGES = {
    "equal": np.linspace(-3, 7, 41),
    "logarithmic": np.geomspace(1e-3, 1e6, 31),
    "zero, then logarithmic": np.append(0, np.geomspace(1e-3, 1e6, 31)),
    "clustered": np.array([-1e9, -1, -1e-12, 0, 1e-12, 2e-12, 1, 1 + 1e-13, 5]),
    "negative": -np.geomspace(100, 0.1, 12),
    "many": np.sort(np.random.default_rng(0).normal(size=5000)),
    "open ends": np.array([-1e308, 0, 1, 2, 1e308]),
    "open bins": np.array([-np.inf, -3, 0, 1, 2, np.inf]),
    "logarithmic, then open": np.append(np.geomspace(1e-3, 1e3, 13), np.inf),
    "two open bins": np.array([-np.inf, 0, np.inf]),
    "far from zero": 1e15 + np.arange(20.0),
    "one bin": np.array([1.0, 2.0]),
}


@pytest.mark.parametrize("edges", EDGES.values(), ids=EDGES)
def test_counts_equal_numpy_even_on_and_beside_edges(edges):
    random = np.random.default_rng(1)
    spread = random.choice([-1, 1], 70_000) * random.lognormal(0, 6, 70_000)
    x = np.concatenate([spread, edges, *(np.nextafter(edges, end) for end in (-np.inf, np.inf)), [-1e308, 1e308]])
    x = x[np.isfinite(x)]
    for events in (x, x[-100:], x[::2]):
        np.testing.assert_array_equal(ju.Grid(edges).count(events), np.histogram(events, edges)[0])


def test_grids_count_in_c_order_from_any_table():
    points = np.random.default_rng(0).normal(size=(3000, 2))
    axes = [np.linspace(-2, 2, 5), np.array([-1, 0, 3.0])]
    grid = ju.Grid(*axes, labels=["a", "b"])
    named = {"other": np.full(3000, np.nan), "b": points[:, 1], "a": points[:, 0]}
    for table in (points, points.tolist(), tuple(points.T), named, pd.DataFrame(named), pyarrow.table(named)):
        np.testing.assert_array_equal(grid.count(table), np.histogramdd(points, axes)[0].ravel())
    np.testing.assert_array_equal(jax.jit(ju.Grid.index)(grid, points), grid.index(points))
    np.testing.assert_array_equal(grid.widths, [1, 3] * 4)


def test_weighted_counts_keep_their_variance():
    counts = ju.Grid([0, 1, 2]).count([0.5, 0.5, 0.5, 1.5, 9], [1, 1, -1, 2, 5])
    assert (counts.tolist(), counts.variance.tolist(), counts.left_out) == ([1, 2], [3, 4], 5)
    counts *= 2
    assert counts.variance.tolist() == [12, 16]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (np.zeros((5, 3)), "2 columns"),
        (np.zeros(2), "2 columns"),
        ({"a": [1.0], "c": [1.0]}, r"lacks the columns \['b'\]"),
        ({"a": [1.0, 2], "b": [1.0]}, "one value for each"),
        ({"a": [1.0, 2], "b": [1.0, np.inf]}, r"\['b'\] must be finite, but is inf in event 1"),
        (np.ma.masked_equal([[1, 2]], 2), "finite"),
        ([["x", "y"]], "numbers"),
    ],
)
def test_bad_events_are_refused_by_name(events, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Grid([0, 1], [0, 1], labels=["a", "b"]).index(events)


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ([0, 2, 1], "my_bins must increase.*bin 1"),
        ([0, 1, 1], "increase"),
        ([-np.inf, np.inf], "finite"),
        ([0, np.nan], "must be a number"),
        ([0, np.inf, np.inf], "increase"),
        ([0], "two edges"),
        (10, "edges or a binning"),
        ([np.arange(1000)] * 3, "limit"),
    ],
)
def test_bad_edges_are_refused(bins, message):
    with pytest.raises(ju.InputError, match=message):
        as_binning("my_bins", bins)


def test_stacked_bins_count_each_part():
    bins = Stacked({"north": [0, 1, 2], "south": 3})
    assert bins.slices == {"north": slice(0, 2), "south": slice(2, 5)}
    counts = bins.count({"south": [2, 2], "north": [0.5, 7]}, {"north": [2, 1], "south": [1, 3]})
    assert (counts.tolist(), counts.left_out) == ([2, 0, 0, 0, 4], 1)
    with pytest.raises(ju.InputError, match="bin numbers"):
        Numbered(3).count([0.5])


def test_logarithmic_edges_are_recognised_and_split_in_the_logarithm():
    assert is_logarithmic([1, 2, 5, 10, 20]) and jax.jit(is_logarithmic)(np.geomspace(1, 2, 9))
    assert not any(map(is_logarithmic, ([1, 2, 3], [0, 1, 10, 100], [-5, -2, -1], [1, 10])))
    np.testing.assert_allclose(subdivide(np.array([1.0, 4, 16]), 2), [1, 2, 4, 8, 16])
    np.testing.assert_allclose(subdivide(np.array([0.0, 1, 3]), 2), [0, 0.5, 1, 2, 3])
