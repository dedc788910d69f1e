import jax
import numpy as np
import pytest

import jaxunfold as ju
from jaxunfold._core import display
from jaxunfold.detector.binning import Stacked
from jaxunfold.results.intervals import EmptyBinIntervals
from jaxunfold.results.record import Record


def flagged(converged=True, bins=None):
    covariance, at_zero = np.diag([15.55**2, 1.0, np.inf]), np.array([False, True, False])
    bins = bins or ju.Grid([1, 10, 100, 1000])
    record = Record(np.array(converged), at_zero=at_zero, intervals=EmptyBinIntervals(at_zero))
    return ju.Estimate(np.array([100.0, 0, 0]), covariance, bins, "given", record=record)


def test_the_table_shows_ranges_intervals_and_flags():
    first, second, third = (" ".join(line.split()) for line in str(flagged()).splitlines()[-3:])
    assert first == "[1, 10) 100.0 15.6 [84.4, 115.6]"
    assert second.endswith("at zero: upper limit") and third == "[100, 1000) - - - unmeasured"
    assert "FAILED" in repr(flagged(False)) and "FAILED" in repr(flagged(False).density())
    assert "at zero" in str(flagged().scale(2)) and "at zero" not in str(flagged().rebin([1, 100]))


def test_long_tables_are_abridged():
    lines = str(ju.Estimate(np.ones(400), np.eye(400), ju.Grid(*[np.arange(21)] * 2), "given")).splitlines()
    assert len(lines) < 40 and "  ... 370 more" in lines and "[19, 20) x [19, 20)" in lines[-1]


def test_names_stay_text_in_html():
    page = flagged(bins=Stacked({"<script>": 2, "$a$": 1}))._repr_html_()
    assert "<script>" not in page and "&lt;script&gt; 1" in page and "$a$" not in page


def test_traced_and_batched_results_print():
    printed = []
    batch = jax.vmap(lambda x: printed.append(repr(flagged().scale(x))) or flagged().scale(x))(np.ones(5))
    assert "traced" in printed[0] and "(5," in repr(batch)
    assert "Estimate" in repr(jax.eval_shape(flagged))


@pytest.mark.parametrize(
    ("value", "error", "shown"),
    [
        (123456.7, 4321, "123457"),
        (0.012345, 0.001, "0.01235"),
        (3.4912e-11, 3e-12, "3.491e-11"),
        (0, 1e-20, "0"),
    ],
)
def test_values_are_rounded_to_their_errors(value, error, shown):
    assert display.rounded(value, error) == shown


def test_close_edges_are_told_apart():
    assert display.bin_label(ju.Grid([10000.1, 10000.2]), 0) == "[10000.1, 10000.2)"
