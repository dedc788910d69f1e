import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold.results import DrawIntervals, Record
from tests.problems import COUNTS, EDGES, MATRIX, TRUTH

RESPONSE = ju.Response(MATRIX, EDGES)
SYSTEMATICS = [ju.Systematic.rate("luminosity", 0.05), ju.Systematic.rate("zigzag", 0.03 * (-1) ** np.arange(12))]
SHIFT = TRUTH * np.linspace(0.2, -0.1, 6)
PAIRS = np.kron(np.eye(3), [1, 1])


def drawn():
    draws = np.random.default_rng(0).normal(TRUTH, TRUTH**0.5, (4, 2000, 6))
    covariance = np.cov(draws.reshape(-1, 6).T)
    return ju.Estimate(TRUTH, covariance, ju.Grid(EDGES), "draws", record=Record(intervals=DrawIntervals(draws)))


METHODS = {
    "unfold": lambda: ju.unfold(RESPONSE, COUNTS, systematics=SYSTEMATICS),
    "fit": lambda: ju.fit(ju.Model(RESPONSE, systematics=SYSTEMATICS), COUNTS),
    "bayes": lambda: ju.iterative_bayes(RESPONSE, COUNTS),
    "draws": drawn,
}


@pytest.mark.parametrize("method", METHODS)
def test_a_source_is_in_all_that_a_result_gives(method, tmp_path):
    old = METHODS[method]()
    added = np.outer(SHIFT, SHIFT)
    old.with_source("closure", SHIFT, group="method").save(tmp_path / "result.npz")
    new = ju.load(tmp_path / "result.npz")
    assert np.allclose(new.covariance, old.covariance + added)
    assert np.allclose(new.comparison_covariance(), old.comparison_covariance() + added)
    assert np.allclose(new.breakdown("group")["method"], added)
    assert all(np.allclose(new.shifts[name], shift) for name, shift in (old.shifts | {"closure": SHIFT}).items())
    widths = [np.subtract(*each.interval()) for each in (old, new)]
    assert np.allclose(-widths[1], np.hypot(widths[0], 2 * SHIFT), rtol=0.04)
    assert new.significance[0] < 5.5 < old.significance[0] and new.pulls["closure"] == 0

    merged = new.rebin(EDGES[::2])
    assert np.allclose(merged.shifts["closure"], PAIRS @ SHIFT)
    assert np.allclose(sum(merged.breakdown().values()), merged.covariance)
    assert np.allclose(np.diff(merged.interval(), axis=0), 2 * merged.errors, rtol=0.04)
    plain = old.rebin(EDGES[::2]).comparison_covariance()
    assert np.allclose(merged.comparison_covariance(), plain + PAIRS @ added @ PAIRS.T)
    other = METHODS["bayes"]().rebin(EDGES[::2]).with_source("closure", [1, 2, 3])
    assert np.allclose(ju.join({"a": new, "b": other}).covariance[:6, 6:], np.outer(SHIFT, [1, 2, 3]))


def test_rows_and_covariances():
    old = METHODS["bayes"]().normalise()
    rows = np.array([[1, -1, 0, 0, 0, 0], [0, 1, 1, -2, 0, 0]]) / 100
    for new in (old.with_source("model", rows), old.with_source("model", covariance=rows.T @ rows)):
        assert np.allclose(new.breakdown()["model"], rows.T @ rows) and "model 2" in new.shifts
        assert new.compare(TRUTH).ndof == 5
        assert np.allclose(new.density().covariance, new.covariance)


def test_strict_bounds_grow_by_the_whole_shift():
    old = ju.unfold(RESPONSE, COUNTS, assume="nothing")
    new = old.with_source("closure", SHIFT)
    for each, before, shift in ((new, old, SHIFT), (new.rebin(EDGES[::2]), old.rebin(EDGES[::2]), PAIRS @ SHIFT)):
        low, high = before.interval()
        assert np.allclose(each.interval(), [np.maximum(low - abs(shift), 0), high + abs(shift)], atol=0.1)
    with pytest.raises(ju.InputError, match="strict bounds"):
        ju.join({"a": new})


def test_bad_sources_are_refused():
    result = METHODS["bayes"]().with_source("closure", SHIFT)
    for words, arguments in {
        "does not have yet": {"name": "closure", "shift": SHIFT},
        "either a shift": {"name": "a"},
        "each of 6 bins": {"name": "a", "shift": SHIFT[1:]},
        "finite": {"name": "a", "shift": SHIFT * np.nan},
        "semidefinite": {"name": "a", "covariance": 2 - np.eye(6)},
    }.items():
        with pytest.raises(ju.InputError, match=words):
            result.with_source(**arguments)
