import jax
import numpy as np
import pytest
import scipy.sparse

import jaxunfold as ju
from jaxunfold._core.arrays import replace
from jaxunfold._core.sparse import dense
from jaxunfold.detector.measured import as_measured

EDGES = np.arange(7.0)


def build(true_edges=EDGES, count=5000, seed=0):
    random = np.random.default_rng(seed)
    true = random.exponential(2, count) - 0.5
    reco, weights = true + random.normal(0, 0.5, count), random.uniform(1, 2, count)
    return ju.Response.from_events(true, reco, true_edges, EDGES, weights, random.uniform(size=count) < 0.8)


def fold(response):
    outside = response.outside
    return response.matrix @ response.simulated + (outside.anchors @ response.simulated) @ outside.columns


@pytest.mark.parametrize("edges", [[0, 2, 6], [1, 2, 4], [0.5, 1, 3]])
def test_rebinning_equals_binning_anew(edges):
    rebinned, anew = build().rebin(edges), build(edges)
    for field in ("matrix", "variance", "simulated", "generated_variance"):
        np.testing.assert_allclose(getattr(rebinned, field), getattr(anew, field))
    jax.tree.map(np.testing.assert_allclose, *(replace(each.outside, shells=None) for each in (rebinned, anew)))
    np.testing.assert_allclose(fold(rebinned.fine), fold(anew))


def test_rebinning_needs_known_edges_and_a_spectrum():
    with pytest.raises(ju.InputError, match=r"2\.1 is not one"):
        build().rebin([0, 2.1, 6])
    plain = ju.Response(scipy.sparse.csr_array([[0.2, 0.6]]), [0, 1, 2])
    with pytest.raises(ju.InputError, match="spectrum"):
        plain.rebin([0, 2])
    assert dense(plain.rebin([0, 2], [3, 1]).matrix)[0, 0] == pytest.approx(0.3)


def test_data_sets_stack_their_reco_bins():
    one, two = build(), build(count=500, seed=1)
    joined = ju.Response.join_datasets({"one": one, "two": two}, exposures={"two": 3, "one": 1})
    np.testing.assert_allclose(joined.matrix, np.vstack([one.matrix, 3 * two.matrix]))
    np.testing.assert_allclose(joined.variance, np.vstack([one.variance, 9 * two.variance]))
    np.testing.assert_allclose(fold(joined)[:6], fold(one))
    np.testing.assert_array_equal(joined.fine.true_bins.edges, two.fine.true_bins.edges)
    counts = as_measured("counts", {"two": two.count([0.5, 9], [2, 1]), "one": np.ones(6)}, joined.reco_bins)
    assert (counts.variance[5:8].tolist(), counts.left_out) == ([1, 4, 0], 1)
    with pytest.raises(ju.InputError, match="same true_bins"):
        ju.Response.join_datasets({"one": one, "two": build(EDGES / 2)})


def test_species_stack_their_true_bins():
    protons, deuterons = build(), build([1, 2, 4], seed=1)
    joined = ju.Response.join_species({"p": protons, "d": deuterons})
    np.testing.assert_allclose(fold(joined), fold(protons) + fold(deuterons))
    assert joined.true_bins.slices["d"] == slice(6, 8) and joined.outside.names[-1] == "d overflow"
    banded = ju.Response(scipy.sparse.eye_array(6), reco_bins=EDGES)
    mixed = ju.Response.join_species({"p": protons, "b": banded})
    np.testing.assert_array_equal(dense(mixed.matrix), np.hstack([protons.matrix, np.eye(6)]))
