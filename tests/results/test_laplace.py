import numpy as np
import pytest

import jaxunfold as ju


@pytest.mark.parametrize("hessian_free", [False, True])
def test_a_bin_at_zero_that_alone_feeds_a_reco_bin_spoils_no_error(hessian_free):
    response = ju.Response.from_migrations([[9e8, 1e8], [0, 8e8]], [1e9, 1e9])
    weighted = ju.Counts([900, 0], [1800, 0])
    errors = ju.fit(ju.Model(response, hessian_free=hessian_free), weighted).errors_of([0, 1])
    assert errors[0] == pytest.approx(np.sqrt(1800) / 0.9, rel=1e-3)
    assert 1 < errors[1] < 3
