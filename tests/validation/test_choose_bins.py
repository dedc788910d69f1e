import numpy as np
import pytest

import jaxunfold as ju
from benchmarks import scenarios

PROMPT = scenarios.stored("prompt")
RESPONSE = ju.Response(PROMPT.matrix, PROMPT.true_edges, PROMPT.reco_edges, PROMPT.simulated)


def test_a_perfect_detector_gets_bins_of_enough_counts():
    counts = np.array([400.0, 120, 60, 30, 20, 60, 50, 5])
    edges = ju.choose_bins(ju.Response(np.eye(8), np.arange(9), simulated=counts), counts, 0.1)
    np.testing.assert_array_equal(edges, [0, 1, 2, 5, 8])


def test_the_chosen_bins_have_the_precision_and_more_counts_give_more():
    few, many = (ju.choose_bins(RESPONSE, scale * PROMPT.expected, 0.2) for scale in (0.02, 1))
    result = ju.unfold(RESPONSE, 0.02 * PROMPT.expected, bins=few)
    assert 2 < len(few) < len(many) and (result.errors < 0.2 * result.values).all()


def test_ends_that_are_hardly_seen_are_left_out():
    efficiency = np.array([1e-6, 1, 1, 1e-6])
    response = ju.Response(np.diag(efficiency), np.arange(5), simulated=np.ones(4))
    assert ju.choose_bins(response, 200 * efficiency, 0.1).tolist() == [1, 2, 3]


def test_what_cannot_be_done_is_named():
    with pytest.warns(ju.UnfoldingWarning, match="even the total"):
        assert ju.choose_bins(RESPONSE, 1e-4 * PROMPT.expected, 0.01).tolist() == [4, 7]
    with pytest.raises(ju.InputError, match="true edges along one axis"):
        ju.choose_bins(ju.Response(np.eye(2)), [1, 1])
    with pytest.raises(ju.InputError, match="precision"):
        ju.choose_bins(RESPONSE, PROMPT.expected, 0)
