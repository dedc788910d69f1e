"""B-spline bases of any degree, with their derivatives and integrals."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, name_bins, namespace
from jaxunfold._core.compiling import compiled
from jaxunfold.errors import InputError


def clamped_knots(breaks: ArrayLike, degree: int = 3) -> Array:
    """`breaks` with both ends repeated, so that the basis spans every spline between them."""
    return namespace(breaks).pad(as_floats("breaks", breaks, (None,), per_bin=False), degree, mode="edge")


def bspline_basis(x: ArrayLike, knots: ArrayLike, degree: int = 3, derivative: int = 0) -> Array:
    """The `len(knots) - degree - 1` B-splines, or a derivative of them, at x: [*x.shape, spline].

    Knots may repeat. The splines are zero outside the knots, and take their left limit at the last.
    """
    knots = _checked_knots(knots, degree)
    if derivative not in range(100):
        raise InputError(f"derivative must be a whole number, zero or more, not {derivative!r}")
    return _jitted_basis(as_floats("x", x, per_bin=False), knots, degree, derivative)


def bspline_integrals(x: ArrayLike, knots: ArrayLike, degree: int = 3) -> Array:
    """The integral of each B-spline from the first knot up to x: [*x.shape, spline]."""
    return _jitted_integrals(as_floats("x", x, per_bin=False), _checked_knots(knots, degree), degree)


def evaluate_basis(x: Array, knots: Array, degree: int, derivative: int = 0) -> Array:
    """`bspline_basis` without checks, and in NumPy for NumPy input."""
    xp = namespace(x, knots)
    x, low, high = x[..., None], knots[:-1], knots[1:]
    closes = (high == knots[-1]) & (low < high)
    basis = xp.where((low <= x) & ((x < high) | (closes & (x == high))), 1.0 * (derivative <= degree), 0.0)
    for order in range(1, degree + 1):
        spans = knots[order:] - knots[:-order]
        scaled = basis * _reciprocal(xp, spans)
        if order > degree - derivative:
            basis = order * (scaled[..., :-1] - scaled[..., 1:])
        else:
            basis = (x - knots[: -order - 1]) * scaled[..., :-1] + (knots[order + 1 :] - x) * scaled[..., 1:]
    return basis


def _reciprocal(xp: ModuleType, spans: Array) -> Array:
    return xp.where(spans > 0, 1 / xp.where(spans > 0, spans, 1.0), 0.0)


_jitted_basis = compiled(evaluate_basis, static_argnums=(2, 3))


def _integrals(x: Array, knots: Array, degree: int) -> Array:
    # The integral of a spline is the sum of the splines of the next degree, from its own onwards.
    count = len(knots) - degree - 1
    inside = jnp.where(x < knots[0], knots[0], jnp.where(x > knots[-1], knots[-1], x))
    higher = evaluate_basis(inside, jnp.pad(knots, (0, degree + 1), mode="edge"), degree + 1)
    onwards = jnp.cumsum(higher[..., ::-1], axis=-1)[..., ::-1]
    return onwards[..., :count] * (knots[degree + 1 :] - knots[:count]) / (degree + 1)


_jitted_integrals = compiled(_integrals, static_argnums=(2,))


def _checked_knots(knots: ArrayLike, degree: int) -> Array:
    knots = as_floats("knots", knots, (None,), per_bin=False)
    if degree not in range(100):
        raise InputError(f"degree must be a whole number, zero or more, not {degree!r}")
    if len(knots) < degree + 2:
        raise InputError(f"knots must number at least {degree + 2} for degree {degree}, not {len(knots)}")
    if not is_traced(knots) and (backward := np.diff(knots) < 0).any():
        raise InputError(f"knots are out of order in {name_bins(backward)}")
    return knots
