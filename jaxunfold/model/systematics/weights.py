"""Per-bin weight functions of nuisance parameters, and their fits to simulation."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, Scalar, jit_for_users, ratio, xp
from jaxunfold.model.systematics.priors import Normal, Uniform

# No simulation set changes a bin twentyfold, so real weights are never altered.
SAFELY_POSITIVE = 0.05


@jit_for_users
def keep_positive(weights: Float[Array, "*bin"]) -> Float[Array, "*bin"]:
    """The weights themselves from 0.05 up; below that, a smooth continuation that never reaches zero."""
    below = jnp.minimum(weights / SAFELY_POSITIVE - 1, 0.0)
    return jnp.where(below < 0, SAFELY_POSITIVE / (1 - below + below**2), weights)


@jit_for_users
def polynomial_weights(
    xi: ArrayLike, coefficients: Float[Array, "parameter power bin"], offset: Scalar = 1.0
) -> Float[Array, " bin"]:
    """offset + the sum of `coefficients[k, p - 1, bin] * xi[k]**p`, kept positive."""
    point = jnp.atleast_1d(jnp.asarray(xi, float))
    terms = (point[k] ** (p + 1) * coefficients[k, p] for k, p in np.ndindex(coefficients.shape[:2]))
    return keep_positive(jnp.asarray(offset + sum(terms)))


def monomials(points: Array, degree: int) -> Array:
    """[point, term]: 1, then the powers 1 to `degree` of each parameter of `points[point, parameter]`."""
    powers = [points[:, k] ** p for k in range(points.shape[1]) for p in range(1, degree + 1)]
    return xp.stack([xp.ones(len(points)), *powers], axis=1)


def fit_sets(points: Array, contents: Array, variances: Array, degree: int) -> Array:
    """Coefficients of the polynomial through each bin of `contents[point, bin]`, scaled to 1 at zero.

    A bin that too few sets fill to determine its polynomial has no effect.
    """
    reach = xp.abs(points).max(axis=0)
    terms = monomials(points / reach, degree)
    # An empty entry is as uncertain as one of the bin's typical events.
    event = ratio(variances.sum(axis=0), contents.sum(axis=0))
    precision = 1 / xp.where(variances > 0, variances, xp.where(event > 0, event**2, 1.0))
    normal = xp.einsum("pb,pi,pj->bij", precision, terms, terms)
    fitted = xp.linalg.solve(normal, xp.einsum("pb,pi->bi", precision * contents, terms)[..., None])[..., 0]
    known = (contents > 0).sum(axis=0) >= terms.shape[1]
    return _relative(fitted.T / monomials(reach[None], degree).T, known, degree)


def fit_events(sums: Array, events: Array, sampled: Normal | Uniform, nominal: Array, degree: int) -> Array:
    """Coefficients, scaled to 1 at `nominal`, from events whose parameter was drawn from `sampled`.

    `sums[term, bin]` adds up each event's weight times the powers of (parameter - nominal) / width.
    Their expectation is the polynomial's overlap with those powers.
    """
    z, weights = sampled.standard_nodes(degree + 1)
    terms = monomials((z + (sampled.centre - nominal) / sampled.width)[:, None], degree)
    fitted = xp.linalg.solve((terms.T * weights) @ terms, sums)
    return _relative(fitted / sampled.width ** np.arange(degree + 1)[:, None], events > 2 * degree, degree)


def _relative(fitted: Array, known: Array, degree: int) -> Array:
    relative = xp.where(known & (fitted[0] > 0), ratio(fitted[1:], fitted[0]), 0.0)
    return relative.reshape(-1, degree, fitted.shape[1])
