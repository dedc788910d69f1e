"""Scores of a fit by which to choose its regularisation. Lower is better."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    ROUNDING,
    TINY,
    Array,
    Bool,
    Float,
    add_diagonal,
    diagonal,
    diagonal_of,
    inverse_and_logdet,
    sandwich,
    weigh,
    xp,
)
from jaxunfold.model import Problem
from jaxunfold.results import Propagation
from jaxunfold.results.laplace import laplace
from jaxunfold.solver.implicit import exact_hessian
from jaxunfold.solver.steps import solve_free

# Where the penalty has moved the fit by less than this chi2, a tenth of a standard deviation, the curve has all but
# reached its unregularised end. It turns sharply there, but that is no corner.
LEAST_EFFECT = 0.1**2


def marginal_likelihood(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, ""]:
    """Minus the log evidence, in Laplace's approximation and up to a constant, with the penalty as prior."""
    model = problem.model
    prior = model.penalizer.log_precision(x[: model.spectrum.size], model.spectrum.penalty_rank(model.penalizer))
    return problem.terms(x).total + (laplace(problem, x).logdet - prior) / 2


def global_correlation(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, ""]:
    """The mean of sqrt(1 - 1 / (V_jj V^-1_jj)) over the spectrum's parameters, as in TUnfold (arXiv:1205.6201).

    V = C J' W J C, with the nuisances' priors, is the propagated covariance. It holds no bias, as C does.
    """
    model = problem.model
    size = model.spectrum.size
    rows = laplace(problem, x).covariance[:size]
    scatter = sandwich(rows @ problem.jacobian(x).T, problem.misfit.information(model.expected(x)))
    scatter += sandwich(rows[:, size:], model.sources.precision[model.sources.free])
    # V is singular with fewer reco bins than parameters, and a parameter that no count moves has no variance.
    scatter = add_diagonal(scatter, ROUNDING * diagonal(scatter) + (diagonal(scatter) == 0))
    inflation = diagonal(scatter) * diagonal(inverse_and_logdet(scatter)[0])
    return jnp.sqrt(jnp.maximum(1 - 1 / inflation, 0.0)).mean()


def cross_validation(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, ""]:
    """The misfit of each reco bin to the fit without it, from one Newton step."""
    expected = problem.model.expected(x)
    weights = problem.misfit.information(expected)
    own = diagonal_of(weights)
    weighted = weigh(weights, problem.jacobian(x))
    leverage = (weighted @ laplace(problem, x).covariance * weighted).sum(axis=1) / own
    growth = 1 / jnp.maximum(1 - leverage, 1e-9) ** 2 - 1
    return problem.misfit(expected) + jnp.sum(problem.misfit.slope(expected) ** 2 / own * growth) / 2


def errors(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, " bin"]:
    return jnp.sqrt(diagonal(Propagation(problem, x, laplace(problem, x)).covariance()))


def l_curve(problem: Problem, x: Float[Array, " parameter"]) -> Float[Array, " 4"]:
    """The L-curve's point (ln misfit, height), its curvature, and the chi2 by which the penalty moves the fit.

    As the penalty's multiplier m grows, the misfit rises by m times what the roughness loses, which gives the
    derivatives exactly, on any grid. With the penalty's gradient g and the Hessian H, that chi2 is about g' H^-1 g.
    """
    model = problem.model
    multiplier = model.penalizer.multiplier
    terms = problem.terms(x)
    misfit = terms.unpenalised
    roughness = terms.penalty / multiplier
    push = jax.grad(model.penalty)(x)
    hessian, free = exact_hessian(problem, x)
    give = push @ solve_free(hessian, push, free) / multiplier**2
    height, first = jax.value_and_grad(model.penalizer.l_curve_height)(roughness)
    second = jax.grad(jax.grad(model.penalizer.l_curve_height))(roughness)
    slope = -misfit * first / multiplier
    turn = slope + misfit**2 * (second / multiplier**2 + first / (multiplier**3 * give))
    return jnp.stack([jnp.log(misfit), height, turn / (1 + slope**2) ** 1.5, multiplier**2 * give])


def corners(points: Float[Array, "... 4"], strengths: Float[Array, " point"], axis: int) -> Bool[Array, ...]:
    """The points of `l_curve` at which the curvature peaks along `axis`, other than at the unregularised end."""
    order = xp.argsort(strengths)
    curvature = xp.moveaxis(xp.nan_to_num(points[..., 2], nan=-np.inf), axis, -1)[..., order]
    padded = xp.pad(curvature, [(0, 0)] * (curvature.ndim - 1) + [(1, 1)], constant_values=np.inf)
    peaks = (curvature > 0) & (curvature >= padded[..., :-2]) & (curvature >= padded[..., 2:])
    return xp.moveaxis(peaks[..., xp.argsort(order)], -1, axis) & (points[..., 3] > LEAST_EFFECT)


def corner(points: Float[Array, "... point 4"], strengths: Float[Array, " point"]) -> Float[Array, ...]:
    """The strength at the top of a parabola in its logarithm, through the sharpest of `corners`; else NaN."""
    if len(strengths) < 3:
        return xp.full(points.shape[:-2], np.nan)
    order = xp.argsort(strengths)
    candidates = corners(points, strengths, -1)[..., order]
    heights = points[..., 2][..., order]
    top = xp.where(candidates, heights, -np.inf).argmax(axis=-1)
    around = xp.clip(top, 1, len(order) - 2)[..., None] + np.arange(-1, 2)
    logs = xp.take(xp.log(strengths[order]), around)
    with np.errstate(all="ignore"):
        left, right = xp.moveaxis(xp.diff(xp.take_along_axis(heights, around, axis=-1)) / xp.diff(logs), -1, 0)
        peak = (logs[..., 0] + logs[..., 1]) / 2 + left / (left - right) * (logs[..., 2] - logs[..., 0]) / 2
        return xp.where(candidates.any(axis=-1), xp.exp(peak), np.nan)


def knee(misfit: Array, roughness: Array, parameters: int, axis: int) -> Array:
    """The sum of an L-curve's coordinates, each scaled from 0 to 1 along `axis`; failed fits are NaN.

    The misfit counts from its least value, plus what noise alone gives the parameters. That removes the
    constant that grows with the number of reco bins, and moves the plain L-curve's corner.
    """

    def above_least(z: Array) -> Array:
        return z - xp.where(xp.isnan(z), np.inf, z).min(axis, keepdims=True)

    def scaled(z: Array) -> Array:
        return above_least(z) / (xp.nan_to_num(above_least(z)).max(axis, keepdims=True) + TINY)

    return scaled(xp.log(above_least(misfit) + parameters / 2)) + scaled(roughness)


SCORES = {
    "marginal_likelihood": marginal_likelihood,
    "cross_validation": cross_validation,
    "global_correlation": global_correlation,
}
