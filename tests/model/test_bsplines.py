import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline

import jaxunfold as ju
from jaxunfold.model import bspline_basis, bspline_integrals, clamped_knots

X = np.linspace(0, 5, 41)


def elements(knots, degree):
    return [BSpline(knots, weights, degree) for weights in np.eye(len(knots) - degree - 1)]


@pytest.mark.parametrize("degree", [0, 1, 3, 5])
def test_values_derivatives_and_integrals_match_scipy(degree):
    knots = clamped_knots([0, 0.7, 2.1, 2.1, 3.3, 5], degree)
    splines = elements(knots, degree)
    for derivative in (0, 1, 2):
        expected = np.stack([spline(X, derivative) for spline in splines], axis=1)
        np.testing.assert_allclose(bspline_basis(X, knots, degree, derivative), expected, atol=1e-11)
    expected = [[spline.integrate(0, x) for spline in splines] for x in X]
    np.testing.assert_allclose(bspline_integrals(X, knots, degree), expected, atol=1e-12)


def test_autodiff_in_x_agrees_with_the_derivative_and_the_integrand():
    knots = clamped_knots([0, 0.7, 2.1, 2.1, 3.3, 5])
    in_x = lambda function: jax.vmap(jax.jacfwd(lambda x: function(x, knots)))(X)  # noqa: E731
    np.testing.assert_allclose(in_x(bspline_basis), bspline_basis(X, knots, 3, 1), atol=1e-11)
    np.testing.assert_allclose(in_x(bspline_integrals), bspline_basis(X, knots), atol=1e-11)


def test_splines_vanish_outside_their_knots():
    assert not np.any(bspline_basis([-1.0, 5.1], clamped_knots([0, 2, 5])))


def test_knots_out_of_order_are_refused():
    with pytest.raises(ju.InputError, match="knots are out of order"):
        bspline_basis(X, [0, 1, 3, 2, 4, 5])
