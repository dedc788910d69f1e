"""Other bins for joined species."""

import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import COUNTS, EDGES, MATRIX

SPECIES = ju.Response.join_species(
    {"p": ju.Response(MATRIX[:, :3], EDGES[:4]), "He": ju.Response(MATRIX[:, 3:], EDGES[:4])}
)
COVARIANCE = np.eye(6) + 0.3
RESULT = ju.Estimate(np.arange(1.0, 7), COVARIANCE, SPECIES.true_bins, "given")


def test_rebin_merges_within_each_species():
    merging = np.array([[1, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 1]])
    merged = RESULT.rebin([0, 2, 3])
    np.testing.assert_allclose(merged.values, [3, 3, 9, 6])
    np.testing.assert_allclose(merged.covariance, merging @ COVARIANCE @ merging.T)
    np.testing.assert_allclose(RESULT.density().rebin({"He": [1, 3]}).values, [1, 2, 3, 5.5])
    with pytest.raises(ju.InputError, match=r"2\.5 is not one of its edges"):
        RESULT.rebin({"He": [1, 2.5]})
    with pytest.raises(ju.InputError, match="names the species 'Fe'"):
        RESULT.rebin({"Fe": [1, 2]})


def test_unfold_reports_each_species_on_its_own_bins():
    result = ju.unfold(SPECIES, COUNTS, bins={"He": [0, 1, 3]})
    np.testing.assert_array_equal(result.select("He").bins.edges, [0, 1, 3])
    truth = 2000 * np.exp(-0.7 * np.arange(6))
    assert (abs(result.values - [*truth[:4], truth[4:].sum()]) < 3 * result.errors).all()
    with pytest.raises(ju.InputError, match="only for joined species"):
        ju.unfold(ju.Response(MATRIX, EDGES), COUNTS, bins={"He": [0, 1, 3]})
