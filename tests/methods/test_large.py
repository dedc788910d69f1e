import numpy as np
import pytest
import scipy.sparse

import jaxunfold as ju
from benchmarks.scale import image_problem


@pytest.mark.parametrize("regularizer", [ju.LogTikhonov(0.3, 1), ju.Tikhonov(1e3)])
def test_the_hessian_free_path_equals_the_dense_one(regularizer):
    response, counts = image_problem(9)
    counts = np.random.default_rng(0).binomial(counts, 0.01)
    rate = [ju.Systematic.rate("rate", 0.1)]
    dense, free = (
        ju.fit(ju.Model(response, regularizer, systematics=rate, hessian_free=k), counts) for k in (False, True)
    )
    assert free.converged and free.covariance is None and dense.at_zero.any()
    np.testing.assert_allclose((free.values - dense.values) / dense.errors, 0, atol=1e-4)
    np.testing.assert_allclose(free.project(0).covariance, dense.project(0).covariance, rtol=1e-4, atol=1e-4)
    assert free.ndof == pytest.approx(dense.ndof, abs=10)
    with pytest.raises(ju.InputError, match="errors_of"):
        free.errors  # noqa: B018


def test_the_path_is_chosen_by_size_and_a_huge_hessian_is_refused():
    response = ju.Response(scipy.sparse.eye_array(100_000))
    fit = ju.fit(ju.Model(response), np.full(100_000, 49))
    np.testing.assert_allclose([fit.values[7], *fit.errors_of([7])], [49, 7])
    with pytest.raises(ju.InputError, match="up to 2,000 true bins"):
        ju.Model(response, hessian_free=False)
