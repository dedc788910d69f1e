"""Per-bin weight functions of nuisance parameters, and their fits to simulation."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, Scalar, diagonal, jit_for_users, ratio, xp
from jaxunfold.model.systematics.priors import Normal, Uniform
from jaxunfold.model.systematics.samples import noise_share

# No simulation set changes a bin twentyfold, so real weights are never altered.
SAFELY_POSITIVE = 0.05


@jit_for_users
def keep_positive(weights: Float[Array, "*bin"]) -> Float[Array, "*bin"]:
    """Weights as they are from 0.05 up, and below that a smooth continuation that never reaches zero.

    Use it in an `Effect` of your own, so that no step of a fit can make the expected counts negative.

    Args:
        weights: a NumPy or JAX array of any shape.

    Examples:
        >>> print(ju.model.keep_positive(np.array([1.0, 0.05, 0.0, -0.1])).round(3))
        [1.    0.05  0.017 0.004]
    """
    below = jnp.minimum(weights / SAFELY_POSITIVE - 1, 0.0)
    return jnp.where(below < 0, SAFELY_POSITIVE / (1 - below + below**2), weights)


@jit_for_users
def polynomial_weights(
    xi: ArrayLike, coefficients: Float[Array, "parameter power bin"], offset: Scalar = 1.0
) -> Float[Array, " bin"]:
    r"""A weight for each reco bin that is a polynomial in each parameter, passed through `keep_positive`.

    $$
    w_i = o_i + \sum_k \sum_{p \geq 1} c_{kpi} \, \xi_k^p
    $$

    Args:
        xi: the parameters, as their distances from the nominal values.
        coefficients: c, as a NumPy or JAX array [parameter, power, bin] whose powers start at 1.
        offset: the weight o where all xi are zero, for all bins or for each.

    Examples:
        >>> print(ju.model.polynomial_weights(2.0, np.array([[[0.1, -0.1], [0.01, 0.0]]])).round(2))
        [1.24 0.8 ]
    """
    point = jnp.atleast_1d(jnp.asarray(xi, float))
    terms = (point[k] ** (p + 1) * coefficients[k, p] for k, p in np.ndindex(coefficients.shape[:2]))
    return keep_positive(jnp.asarray(offset + sum(terms)))


def monomials(points: Array, degree: int) -> Array:
    """[point, term]: 1, then the powers 1 to `degree` of each parameter of `points[point, parameter]`."""
    powers = [points[:, k] ** p for k in range(points.shape[1]) for p in range(1, degree + 1)]
    return xp.stack([xp.ones(len(points)), *powers], axis=1)


def fit_sets(points: Array, contents: Array, variances: Array, degree: int) -> tuple[Array, Array]:
    """Coefficients of the polynomial through each bin of `contents[point, bin]`, scaled to 1 at zero; their variances.

    A bin that too few sets fill to determine its polynomial has no effect.
    """
    reach = xp.abs(points).max(axis=0)
    terms = monomials(points / reach, degree)
    # An empty entry is as uncertain as one of the bin's typical events.
    event = ratio(variances.sum(axis=0), contents.sum(axis=0))
    precision = 1 / xp.where(variances > 0, variances, xp.where(event > 0, event**2, 1.0))
    normal = xp.einsum("pb,pi,pj->bij", precision, terms, terms)
    inverse = xp.linalg.inv(normal)
    fitted = xp.einsum("bij,pb,pj->ib", inverse, precision * contents, terms)
    known = (contents > 0).sum(axis=0) >= terms.shape[1]
    covariance = inverse * (event > 0)[:, None, None]
    coefficients, noise = _relative(fitted, covariance, monomials(reach[None], degree)[0], known, degree)
    # The sets may share their events.
    pairs = zip(coefficients.reshape(-1, len(known)), noise.reshape(-1, len(known)), strict=True)
    shares = xp.stack([noise_share(change, variance, 1.0 * known) for change, variance in pairs])
    return coefficients, noise * shares.reshape(-1, degree, 1)


def fit_events(
    sums: Array, squares: Array, events: Array, sampled: Normal | Uniform, nominal: Array
) -> tuple[Array, Array]:
    """Coefficients, scaled to 1 at `nominal`, from events whose parameter was drawn from `sampled`; their variances.

    `sums[term, bin]` adds up each event's weight times the powers of (parameter - nominal) / width.
    Their expectation is the polynomial's overlap with those powers. `squares` adds up the squared weights times
    twice as many powers.
    """
    degree = len(sums) - 1
    powers = np.arange(degree + 1)
    z, weights = sampled.standard_nodes(degree + 1)
    terms = monomials((z + (sampled.centre - nominal) / sampled.width)[:, None], degree)
    inverse = xp.linalg.inv((terms.T * weights) @ terms)
    covariance = inverse @ xp.moveaxis(squares[powers[:, None] + powers], -1, 0) @ inverse
    return _relative(inverse @ sums, covariance, sampled.width**powers, events > 2 * degree, degree)


def _relative(fitted: Array, covariance: Array, units: Array, known: Array, degree: int) -> tuple[Array, Array]:
    """`fitted[term, bin]` over its first term and its `units`, and their variances from `covariance[bin]`."""
    scale = ratio(1.0, xp.where(known & (fitted[0] > 0), fitted[0], 0.0))
    relative = fitted[1:] * scale
    noise = diagonal(covariance).T[1:] - 2 * relative * covariance[:, 0, 1:].T + relative**2 * covariance[:, 0, 0]
    shape = (-1, degree, len(known))
    return (relative / units[1:, None]).reshape(shape), (noise * (scale / units[1:, None]) ** 2).reshape(shape)
