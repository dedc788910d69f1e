"""Strict bounds, against exact intervals, linear programs and toys."""

from __future__ import annotations

import jax
import numpy as np
import pytest
from scipy import optimize, stats

from benchmarks.strict import CELLS, CENTRES, LEVELS, REPORT, Problem, measure, one_at_a_time, smearing, toy
from jaxunfold._core.arrays import replace
from jaxunfold.errors import InputError, UnfoldingWarning
from jaxunfold.methods.unfold import interior_point, strict
from jaxunfold.methods.unfold.strict import StrictBounds

SQUARE = np.array([[0.9, 0.3], [0.1, 0.7]])
FALLING = 1e3 * np.exp(-CENTRES / 5)
CLIFF = 300.0 * (CENTRES < 7)
RUN = [np.arange(CELLS)]


def garwood(counts, level):
    tail = (1 - level) / 2
    return np.nan_to_num(stats.chi2.ppf(tail, 2 * counts) / 2), stats.chi2.isf(tail, 2 * counts + 2) / 2


@pytest.mark.parametrize("level", [0.3, 0.6827, 0.95, 0.9999])
@pytest.mark.parametrize("cells", [1, 4])
def test_a_perfect_detector_gives_garwood_intervals(level, cells):
    sums = np.array([0, 1, 2, 10, 275, 10**8])
    counts = np.random.default_rng(0).multinomial(sums, np.full(cells, 1 / cells)).ravel()
    report = np.kron(np.eye(6), np.ones(cells))
    ends = StrictBounds(np.eye(len(counts)), counts, report).interval(level)
    assert np.all(np.abs(np.subtract(ends, garwood(sums, level))) < 0.01 * np.sqrt(sums + 1))


def test_weighted_counts_scale_the_interval():
    ends = StrictBounds([[0.5]], [12.0], [[1]], dispersion=[3]).interval(0.95)
    np.testing.assert_allclose(np.ravel(ends), 6 * np.array(garwood(4, 0.95)), rtol=1e-2)


@pytest.mark.parametrize("covariance", [[150.0, 150.0], [[150.0, 60.0], [60.0, 100.0]]])
def test_gaussian_counts_far_from_zero_give_the_errors_of_the_inverse(covariance):
    shifts = np.array([[4.0, -3.0]])
    noise = {"covariance": covariance, "extra_variance": [5, 9], "shifts": shifts, "proportional": [False]}
    bounds = StrictBounds(SQUARE, [180, 160], np.eye(2), background=[30, 10], **noise)
    total = (np.diag(covariance) if np.ndim(covariance) == 1 else covariance) + np.diag([5, 9]) + shifts.T @ shifts
    errors = np.sqrt(np.diag(np.linalg.inv(SQUARE) @ total @ np.linalg.inv(SQUARE).T))
    np.testing.assert_allclose(bounds.best(), [100, 200], rtol=1e-5)
    np.testing.assert_allclose(bounds.interval(), np.array([100, 200]) + np.outer([-1, 1], errors), rtol=1e-3)


def test_a_rate_error_reaches_the_end_that_the_lowest_rate_needs():
    low, high = StrictBounds([[1]], [1e8], [[1]], shifts=[[2e7]]).interval()
    assert low <= 1e8 / 1.2
    assert high == pytest.approx(1e8 / 0.8, rel=1e-3)


@pytest.mark.parametrize("falling", [False, True])
def test_without_noise_the_bounds_are_those_of_a_linear_program(falling):
    random = np.random.default_rng(1)
    matrix = random.random((4, 12))
    widths = random.uniform(1, 3, 12)
    report = np.kron(np.eye(3), np.ones(4))
    # Two runs, one of them backwards, and a cell in neither.
    runs = [np.arange(7), np.arange(11, 7, -1)] * falling
    counts = matrix @ (widths * np.append(np.linspace(3, 1, 8), np.linspace(1, 2, 4)))
    rises = np.vstack([np.zeros(12), *(np.diff(np.diag(1 / widths)[run], axis=0) for run in runs)])
    exact = [
        [sign * optimize.linprog(sign * row, rises, np.zeros(len(rises)), matrix, counts).fun for row in report]
        for sign in (1, -1)
    ]
    bounds = StrictBounds(matrix, 1e11 * counts, report, runs=runs, widths=widths)
    np.testing.assert_allclose(np.array(bounds.interval()) / 1e11, exact, atol=2e-3)


@pytest.mark.parametrize("falling", [False, True])
def test_the_bounds_are_little_wider_than_those_of_a_chi2_profile(falling):
    problem = Problem("smooth", smearing(0.4), 10 * FALLING)
    bounds = toy(problem, falling, np.random.default_rng(2))
    low, high = bounds.interval()
    assert 0.95 < np.median((high - low)[:16] / one_at_a_time(problem, bounds)) < 1.6


@pytest.mark.parametrize(
    ("problem", "falling"),
    [
        (Problem("empty cells over a background", smearing(0), 0 * CLIFF, 100), False),
        (Problem("lines at bin edges", smearing(0.2), 1e5 * np.isin(np.arange(CELLS) % 8, (0, 3)), 1e4), False),
        (Problem("a cliff", smearing(0.8), CLIFF, 5), True),
        (Problem("few events", smearing(0.4), FALLING / 200), True),
    ],
    ids=lambda value: value.name if isinstance(value, Problem) else str(value),
)
def test_the_worst_bin_covers(problem, falling):
    toys = 150
    row = measure(problem, falling, toys, np.random.default_rng(3))
    levels = np.array(LEVELS)
    assert np.all(row.worst > levels - 2.5 * np.sqrt(levels * (1 - levels) / toys))
    assert row.rejected < 0.08


@pytest.mark.parametrize("runs", [[], RUN])
@pytest.mark.parametrize("events", [0, 1e-3, 1, 1e5])
def test_intervals_are_finite_nested_and_hold_the_best_fit(runs, events):
    matrix = smearing(1.5)
    bounds = StrictBounds(matrix, np.random.default_rng(4).poisson(events * matrix @ CLIFF), REPORT, runs=runs)
    best = bounds.best()
    (low, high), (lower, higher) = (bounds.interval(level) for level in LEVELS)
    assert np.all(np.diff([0 * low, lower, low, REPORT @ best, high, higher], axis=0) >= 0)
    assert np.all(np.isfinite(higher) & (high - low > 0.1))
    assert np.all(best >= 0) and all(np.all(np.diff(best[run]) <= 0) for run in runs)


def test_counts_below_the_background_leave_an_upper_limit():
    low, high = StrictBounds([[1]], [0], [[1]], background=[10]).interval(0.95)
    assert low == 0
    assert high == pytest.approx(garwood(0, 0.95)[1], rel=1e-2)


def test_only_unseen_cells_are_unbounded():
    matrix = np.diag([1e-20, 1, 1, 0])
    report = [[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    low, high = StrictBounds(matrix, [0, 100, 50, 0], report).interval()
    np.testing.assert_allclose(low, garwood(np.array([100, 50, 50]), 0.6827)[0], rtol=0.02)
    np.testing.assert_allclose(high, [1.841e20, 58.12, np.inf], rtol=1e-2)
    # A falling density cannot hide more in the last cell than it shows in the one before.
    _, high = StrictBounds(matrix, [0, 100, 50, 0], report, runs=[[1, 2, 3]]).interval()
    assert high[2] == pytest.approx(2 * 58.12, rel=1e-2)


def test_other_rows_give_what_they_would_as_the_report():
    counts = np.random.default_rng(5).poisson(smearing(0.4) @ FALLING)
    rows = np.vstack([REPORT[16:], np.zeros(CELLS)])
    other = StrictBounds(smearing(0.4), counts, REPORT[:16], runs=RUN)
    rebuilt = jax.tree.map(np.array, other)
    np.testing.assert_allclose(
        replace(rebuilt, report=rows).interval(0.9), StrictBounds(smearing(0.4), counts, rows, runs=RUN).interval(0.9)
    )


def test_the_best_falling_fit_pools_a_rise():
    counts = np.array([50, 20, 40, 5])
    bounds = StrictBounds(np.eye(4), counts, np.eye(4), runs=[range(4)])
    np.testing.assert_allclose(bounds.best(), [50, 30, 30, 5], rtol=1e-5)
    assert bounds.goodness().deviance == pytest.approx(2 * counts @ np.log(counts / [50, 30, 30, 5]), rel=1e-4)


def test_a_bump_is_flagged_as_not_falling():
    matrix = smearing(0.4)
    counts = np.random.default_rng(6).poisson(matrix @ (FALLING + 400 * (np.abs(CENTRES - 9) < 1)))
    assert StrictBounds(matrix, counts, REPORT).goodness().p_value > 0.05
    bounds = StrictBounds(matrix, counts, REPORT, runs=RUN)
    assert bounds.goodness().p_value < 1e-6
    low, high = bounds.interval()
    assert np.all(high - low > np.sqrt(REPORT @ bounds.best()))


def test_many_sparse_reco_bins_are_not_flagged():
    counts = np.random.default_rng(7).poisson(1.4, 3000)
    assert StrictBounds(np.ones((3000, 1)), counts, [[1]]).goodness().p_value > 0.01


def test_a_search_that_stops_early_warns_and_is_wide(monkeypatch):
    matrix = smearing(0.4)
    low, high = StrictBounds(matrix, matrix @ FALLING, REPORT).interval()
    monkeypatch.setattr(interior_point, "MOST_STEPS", 3)
    with pytest.warns(UnfoldingWarning, match="stopped early"):
        lower, higher = StrictBounds(matrix, matrix @ FALLING, REPORT).interval()
    assert np.all((lower <= low) & (high <= higher))


def test_wrong_weights_still_bound_the_truth(monkeypatch):
    random = np.random.default_rng(8)
    monkeypatch.setattr(strict, "_tightest", lambda folded, floors, *_: random.normal(size=(len(floors), len(folded))))
    bounds = StrictBounds(smearing(0.4), 1e6 * smearing(0.4) @ CLIFF, REPORT)
    low, high = bounds.interval()
    assert np.all((low <= 1e6 * REPORT @ CLIFF) & (high >= 1e6 * REPORT @ CLIFF))
    assert np.all(bounds._weights @ bounds.matrix >= np.vstack([REPORT, -REPORT]) - 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"runs": [[0, 1], [1]]}, "at most once"),
        ({"runs": [[1, 2]]}, "from 0 to 1"),
        ({"matrix": np.ones((2, 5000)), "report": np.ones((1, 5000))}, "too many"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        StrictBounds(**{"matrix": SQUARE, "counts": [150, 150], "report": np.eye(2)} | change)
