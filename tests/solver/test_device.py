"""The routes that a GPU takes, forced on whatever device there is."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxunfold as ju
from jaxunfold.methods.scan import grid
from jaxunfold.solver.random import OnDevice, generator
from tests.problems import COUNTS, MATRIX, TRUTH

MEANS = np.array([0, 1e-3, 0.1, 1, 9.99, 10, 30, 1e3, 99_999, 1e5, 1e6, 1e9, 1e12, 1e17])
DRAWS = 2**16


def off_cpu(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "accelerator")
    monkeypatch.setattr(grid, "RESIDENT", range(2**26))


def test_poisson_counts_have_scipys_moments_and_frequencies(monkeypatch):
    off_cpu(monkeypatch)
    counts = generator(0).poisson(MEANS, (DRAWS, len(MEANS)))
    assert not counts[:, 0].any()
    np.testing.assert_array_equal(counts, np.round(counts))
    for mean, drawn in zip(MEANS[1:], counts.T[1:], strict=True):
        centre, variance, skew, excess = stats.poisson.stats(mean, moments="mvsk")
        z = (drawn - centre) / np.sqrt(variance)
        # The variances of z, its square and its cube, from the cumulants.
        spreads = [1, 2 + excess, 15 + 15 * excess + 9 * skew**2 + mean**-2]
        for power, (moment, spread) in enumerate(zip([0, 1, skew], spreads, strict=True), 1):
            assert abs((z**power).mean() - moment) < 4 * np.sqrt(spread / DRAWS), (mean, power)
        if mean < 100:
            expected = DRAWS * stats.poisson.pmf(np.arange(100), mean)
            seen = np.bincount(drawn.astype(int), minlength=100)
            chi2 = ((seen - expected)[expected > 10] ** 2 / expected[expected > 10]).sum()
            assert stats.chi2.sf(chi2, (expected > 10).sum()) > 1e-4, mean
    assert abs(np.corrcoef(counts.T[1:]) - np.eye(len(MEANS) - 1)).max() < 5 / np.sqrt(DRAWS)

    random = generator(0)
    parts = [random.poisson(means, (32, len(MEANS))) for means in (MEANS, np.tile(MEANS, (32, 1)))]
    np.testing.assert_array_equal(np.concatenate(parts)[:, :-1], counts[:64, :-1])
    with pytest.raises(ValueError, match="lam"):
        random.poisson(-MEANS, (32, len(MEANS)))


def test_toys_draw_on_the_device(monkeypatch):
    off_cpu(monkeypatch)
    study = ju.toys(lambda counts: (counts, np.sqrt(counts)), TRUTH, 32, expected=TRUTH)
    counts = OnDevice(np.random.default_rng(0).spawn(1)[0].bit_generator).poisson(TRUTH, (32, len(TRUTH)))
    np.testing.assert_array_equal(study.values, counts)


@pytest.mark.filterwarnings("ignore:.*the scan.s edge")
def test_a_scan_stays_on_the_device_until_it_is_read(monkeypatch, tmp_path):
    model = ju.Model(ju.Response(MATRIX), ju.LogTikhonov(1, 1))
    fields = {"tau": np.geomspace(1e-5, 10, 7), "d": [1.0, 10.0]}
    usual = ju.scan(model, COUNTS, **fields)
    best = usual.best()
    off_cpu(monkeypatch)
    scan = ju.scan(model, COUNTS, **fields)
    assert isinstance(scan.held_values, jax.Array) and isinstance(scan._rows, jax.Array)
    with monkeypatch.context() as unread:
        for name in ("params", "values"):
            unread.delattr(type(scan), name)
        np.testing.assert_allclose(scan.best().values, best.values, rtol=1e-6)
        np.testing.assert_allclose(scan.at(**best.model.regularizer.numbers()).values, best.values, rtol=1e-6)
    scan.save(tmp_path / "scan.npz")
    for each in (scan, ju.load(tmp_path / "scan.npz")):
        for name in ("values", "params", "objective", "converged"):
            found = getattr(each, name)
            assert type(found) is np.ndarray and found.flags.writeable
            np.testing.assert_allclose(found, getattr(usual, name), rtol=1e-5)
