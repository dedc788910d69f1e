"""A bin that the detector sees hardly or not at all is flagged, and has no invented value."""

import numpy as np
import pytest

import jaxunfold as ju
from tests.problems import EDGES, MATRIX, TRUTH

pytestmark = pytest.mark.filterwarnings("ignore:true bin 5 unmeasured")

METHODS = {
    "unfold": ju.unfold,
    "strict": lambda response, counts: ju.unfold(response, counts, assume="nothing"),
    "fit": lambda response, counts: ju.fit(ju.Model(response), counts),
    "iterative_bayes": ju.iterative_bayes,
    "wiener_svd": lambda response, counts: ju.wiener_svd(response, counts, counts + 1.0, TRUTH),
}


def problem(share):
    matrix = MATRIX * [1, 1, 1, 1, 1, share]
    # An excess of one standard deviation where only the last bin can put it.
    counts = np.round(matrix @ TRUTH + [*[0] * 9, 3, 3, 3])
    return ju.Response(matrix, EDGES), counts


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("share", [0, 1e-6])
def test_it_is_flagged_and_swells_no_sum(method, share):
    result = METHODS[method](*problem(share))
    assert result.unmeasured.tolist() == [False] * 5 + [True] and "unmeasured" in str(result)
    assert result.values.sum() == pytest.approx(TRUTH[:5].sum(), rel=0.06)
    assert result.values[5] == 0 and np.isnan(result.to_pandas()["value"][5])
    assert result.interval(0.95)[1][5] * share > 3 if share else result.errors[5] == np.inf
    if method in ("unfold", "fit"):
        comparison = result.compare(TRUTH)
        assert comparison.ndof == 5 and comparison.p_value > 0.5
        assert result.normalise().errors[0] < 0.05


def test_a_faint_bin_stays_measured_if_it_shows_a_signal_or_no_bin_does():
    response, _ = problem(1e-6)
    model = ju.Model(response)
    bright = TRUTH * [1, 1, 1, 1, 1, 1e7]
    np.testing.assert_allclose(ju.fit(model, response.matrix @ bright).values, bright, rtol=1e-6)
    empty = ju.fit(model, np.zeros(len(MATRIX)))
    assert not empty.unmeasured.any() and empty.is_limit.all()
