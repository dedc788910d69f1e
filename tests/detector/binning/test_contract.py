import jax
import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Numbered, Stacked, finite_edges, is_logarithmic

INF = np.inf
SLICES = ju.Slices([0, 1, 3, INF], [[0, 1, 2, 4], [1, 4], [-INF, 0, 4]], labels=["y", "pt"])


def test_slices_count_each_slice_on_its_own_edges():
    random = np.random.default_rng(0)
    y, pt = np.round(random.uniform(-1, 5, (2, 5000)), 1)
    spans = zip(SLICES.outer, SLICES.outer[1:], SLICES.inner, strict=False)
    expected = np.concatenate([np.histogram(pt[(y >= low) & (y < high)], edges)[0] for low, high, edges in spans])
    counts = SLICES.count({"pt": pt, "y": y})
    np.testing.assert_array_equal(counts, expected)
    assert counts.left_out == 5000 - expected.sum()
    np.testing.assert_array_equal(jax.jit(ju.Slices.index)(SLICES, (y, pt)), SLICES.index((y, pt)))


@pytest.mark.parametrize(
    ("inner", "message"), [([[0, 1]], "each of the 2 slices"), ([0, 1], "list"), ([[0, 1], [1, 0]], r"edges\[1\] must")]
)
def test_bad_slices_are_refused(inner, message):
    with pytest.raises(ju.InputError, match=message):
        ju.Slices([0, 1, 2], inner)


def test_every_binning_describes_its_bins():
    assert [SLICES.label(k) for k in (2, 4)] == ["[0, 1) x [2, 4)", "[3, inf) x [-inf, 0)"]
    assert SLICES.widths.tolist() == [1, 1, 2, 6, INF, INF] and SLICES.axis_labels == ("y", "pt")
    assert [end[3].tolist() for end in SLICES.ends] == [[1, 1], [3, 4]]
    assert [numbers.tolist() for numbers, _ in SLICES.lines()] == [[[0, 1, 2]], [[3]], [[4, 5]]]
    grid = ju.Grid([0, 1, 2], [0, 1, 2, 4])
    assert [numbers.tolist() for numbers, _ in grid.lines()] == [[[0, 3], [1, 4], [2, 5]], [[0, 1, 2], [3, 4, 5]]]
    mixed = Stacked({"a": [0, 1, 3], "b": 2})
    assert [(n.tolist(), e.tolist()) for n, e in mixed.lines()] == [([[0, 1]], [0, 1, 3]), ([[2, 3]], [0, 1, 2])]
    assert (mixed.widths, mixed.ends, mixed.label(3), mixed.species[1].size) == (None, None, "b 1", 2)
    both = Stacked({"a": [0, 1, 3], "b": [5, 9]})
    assert both.widths.tolist() == [1, 2, 4] and both.ends[1].tolist() == [[1], [3], [9]]
    merged = ju.MergedGrid(grid, [0, 0, 1, 1, 2, 2])
    assert merged.species == (merged,) and merged.widths is None and merged.lines()[0][1].tolist() == [0, 1, 2, 3]


def test_an_open_bin_has_a_neighbours_size_for_drawing_and_is_never_split():
    assert finite_edges([-INF, 0, 100, 300, INF]).tolist() == [-100, 0, 100, 300, 500]
    edges = np.array([-INF, 1, 10, 100, INF])
    np.testing.assert_allclose([finite_edges(edges), jax.jit(finite_edges)(edges)], [[0.1, 1, 10, 100, 1000]] * 2)
    assert is_logarithmic(edges) and finite_edges([-INF, 0, INF]).tolist() == [-1, 0, 1]
    grid = ju.Grid([0, 100, 300, INF])
    assert grid.subdivided(2).edges.tolist() == [0, 50, 100, 200, 300, INF]
    assert (grid.centers.tolist(), grid.widths[-1], grid.label(2)) == ([50, 200, 400], INF, "[300, inf)")


@pytest.mark.parametrize(
    ("bins", "parts"),
    [
        (ju.Grid([1, 10, 100, INF], [0, 1, 3]), 30 + 12),
        (SLICES, 27 + 9 + 4),
        (Stacked({"a": [0, 1, 3], "b": 2}), 12),
        (Numbered(2), 6),
    ],
)
def test_each_part_of_a_subdivided_binning_lies_in_one_bin(bins, parts):
    fine = bins.subdivided(3)
    members = dense(bins.overlap(fine))
    assert fine.size == parts and set(members.ravel()) == {0, 1} and (members.sum(axis=0) == 1).all()
    np.testing.assert_allclose(jax.jit(lambda a, b: dense(a.overlap(b)))(bins, fine), members)


@pytest.mark.parametrize("other", [ju.Grid([1, 10, 100], [0, 1, 4]), ju.Slices([1, 10, 100], [[0, 3, 4], [0, 1, 4]])])
@pytest.mark.parametrize("bins", [ju.Grid([2, 5, 50], [0.5, 2, 4]), ju.Slices([1, 20, 70], [[0, 2], [0.5, 1, 3.5]])])
def test_overlap_is_the_share_of_evenly_spread_points(bins, other):
    random = np.random.default_rng(0)
    points = 10 ** random.uniform(0, 2, 200_000), random.uniform(0, 4, 200_000)
    edges = [np.arange(-1, bins.size + 1), np.arange(other.size + 1)]
    together = np.histogram2d(bins.index(points), other.index(points), edges)[0]
    np.testing.assert_allclose(dense(bins.overlap(other)), together[1:] / together.sum(axis=0), atol=0.01)
    np.testing.assert_allclose(jax.jit(lambda a, b: dense(a.overlap(b)))(bins, other), dense(bins.overlap(other)))


def test_rounded_edges_are_the_same_edges():
    edges = np.geomspace(0.3, 70, 13)
    for rounded in (np.float32(edges), [float(f"{edge:.4g}") for edge in edges]):
        np.testing.assert_array_equal(dense(ju.Grid(rounded).overlap(ju.Grid(edges))), np.eye(12))


@pytest.mark.parametrize(
    ("bins", "other", "message"),
    [
        (ju.Grid([0, 3]), ju.Grid([0, 1, 2]), "from 0 to 3, which is outside the range"),
        (ju.Grid([0, 5]), ju.Grid([0, 1, INF]), r"inside the open bin \[1, inf\)"),
        (ju.Grid([0, 1], [0, 1]), ju.Grid([0, 1]), "ndim 2.*ndim 1"),
        (ju.Grid([0, 1]), Numbered(1), "Numbered"),
        (Numbered(2), Numbered(3), "same bins"),
        (Stacked({"a": 1}), Stacked({"b": 1}), "the part 'a'"),
    ],
)
def test_bins_that_cannot_be_made_from_others_are_refused(bins, other, message):
    with pytest.raises(ju.InputError, match=message):
        bins.overlap(other)


@pytest.mark.parametrize(
    ("edges", "below", "tolerance"),
    [
        (np.geomspace(1, 1e4, 7), lambda x: -(x**-1.7), 1e-9),
        ([1, 2, 5, 10, 30, 100, 1000], lambda x: -(x**-1.7), 0.01),
        (np.linspace(-3.3, 3.7, 8), stats.norm.cdf, 0.01),
        (np.arange(9.0), lambda x: np.interp(x, [0, 4, 8], [0, 100, 101]), 1e-6),
        (np.arange(9.0), lambda x: np.interp(x, [0, 4, 5, 8], [0, 4, 104, 107]), 1e-6),
        (np.arange(6.0), lambda x: -np.exp(-np.minimum(x, 3)), 1e-9),
    ],
    ids=["power law", "unequal bins", "gaussian", "step", "line", "endpoint"],
)
def test_totals_are_split_like_the_spectrum_behind_them(edges, below, tolerance):
    grid = ju.Grid(edges)
    parts = grid.split(np.diff(below(grid.edges)), 4)
    np.testing.assert_allclose(parts, np.diff(below(grid.subdivided(4).edges)), rtol=tolerance)


@pytest.mark.parametrize(
    "bins", [ju.Grid(np.arange(4), np.arange(5)), ju.Slices(np.arange(4), [np.arange(5), [0, 1, 2.5, 4], [0, 2, 3, 4]])]
)
def test_totals_are_split_along_both_axes(bins):
    def integrals(boxes):
        low, high = boxes.ends
        return (np.exp(-low * [1.0, 0.5]) - np.exp(-high * [1.0, 0.5])).prod(axis=1)

    parts = bins.split(integrals(bins), 2)
    np.testing.assert_allclose(parts, integrals(bins.subdivided(2)), rtol=0.03)
    np.testing.assert_allclose(bins.overlap(bins.subdivided(2)) @ parts, integrals(bins))
