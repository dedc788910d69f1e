"""Scores of a fit by which to choose its regularisation. Lower is better."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.linalg import inverse_and_logdet
from jaxunfold.model.likelihoods import weigh
from jaxunfold.model.problem import Problem
from jaxunfold.model.regularizers.maxent import MaxEnt
from jaxunfold.results.uncertainty import laplace, values_covariance
from jaxunfold.solver.optimum import exact_hessian
from jaxunfold.solver.steps import hessian_diagonal, solve_free


def multiplier(problem: Problem) -> Array:
    """What multiplies the penalty: alpha, or 1 / tau."""
    regularizer = problem.model.penalizer
    return (
        jnp.ones(())
        if regularizer.strength is None
        else getattr(regularizer, regularizer.strength) ** regularizer.power
    )


def marginal_likelihood(problem: Problem, x: Array) -> Array:
    """Minus the log evidence, in Laplace's approximation and up to a constant, with the penalty as prior."""
    model = problem.model
    rank = model.spectrum.penalty_rank(model.penalizer)
    return problem.value(x) + (laplace(problem, x).logdet - rank * jnp.log(multiplier(problem))) / 2


def global_correlation(problem: Problem, x: Array) -> Array:
    """The mean, over the spectrum's parameters, of the correlation with the best combination of the others."""
    size = problem.model.spectrum.size
    covariance = laplace(problem, x).covariance[:size, :size]
    inflation = hessian_diagonal(covariance) * hessian_diagonal(inverse_and_logdet(covariance)[0])
    return jnp.sqrt(jnp.maximum(1 - 1 / inflation, 0.0)).mean()


def cross_validation(problem: Problem, x: Array) -> Array:
    """The misfit of each reco bin to the fit without it, from one Newton step."""
    expected = problem.model.expected(x)
    weights = problem.misfit.information(expected)
    own = weights if weights.ndim == 1 else hessian_diagonal(weights)
    weighted = weigh(weights, jax.jacfwd(problem.model.expected)(x))
    leverage = (weighted @ laplace(problem, x).covariance * weighted).sum(axis=1) / own
    growth = 1 / jnp.maximum(1 - leverage, 1e-9) ** 2 - 1
    return problem.misfit(expected) + jnp.sum(problem.misfit.slope(expected) ** 2 / own * growth) / 2


def errors(problem: Problem, x: Array) -> Array:
    return jnp.sqrt(hessian_diagonal(values_covariance(problem, x, laplace(problem, x))))


def l_curve(problem: Problem, x: Array) -> Array:
    """The point (x, y) of the L-curve, and its slope and second derivative there.

    x is the logarithm of the misfit. y is -ln(entropy) for `MaxEnt`, and else ln(roughness). As the
    multiplier m grows the misfit rises by m times what the roughness loses, which gives the derivatives
    exactly, on any grid.
    """
    model, m = problem.model, multiplier(problem)
    penalty, push = jax.value_and_grad(model.penalty)(x)
    misfit, roughness = problem.value(x) - penalty, penalty / m
    hessian, free = exact_hessian(problem, x)
    give = push @ solve_free(hessian, push, free) / m**2
    if isinstance(model.regularizer, MaxEnt):
        entropy = -sum(share @ jnp.log(share) for share in model.regularizer.shares) - roughness
        y, first, second = -jnp.log(entropy), 1 / entropy, 1 / entropy**2
    else:
        y, first, second = jnp.log(roughness), 1 / roughness, -1 / roughness**2
    slope = -misfit * first / m
    return jnp.stack([jnp.log(misfit), y, slope, slope + misfit**2 * (second / m**2 + first / (m**3 * give))])


def l_curve_curvature(points: Array) -> Array:
    return points[..., 3] / (1 + points[..., 2] ** 2) ** 1.5


def l_curve_score(problem: Problem, x: Array) -> Array:
    return -l_curve_curvature(l_curve(problem, x))


def peak(strengths: Array, heights: Array) -> Array:
    """The top of a parabola in ln(strength) through the highest point and its neighbours; else NaN."""
    xp = namespace(strengths, heights)
    if len(strengths) < 3:
        return xp.full(heights.shape[:-1], np.nan)
    order = xp.argsort(strengths)
    logs, heights = xp.log(xp.asarray(strengths)[order]), xp.asarray(heights)[..., order]
    top = xp.where(xp.isnan(heights), -np.inf, heights).argmax(axis=-1)
    around = xp.clip(top, 1, len(logs) - 2)[..., None] + np.arange(-1, 2)
    t, h = logs[around], xp.take_along_axis(heights, around, axis=-1)
    with np.errstate(all="ignore"):
        left, right = xp.moveaxis(xp.diff(h) / xp.diff(t), -1, 0)
        peak = (t[..., 0] + t[..., 1]) / 2 + left / (left - right) * (t[..., 2] - t[..., 0]) / 2
        return xp.where((top == around[..., 1]) & (h[..., 1] > 0), xp.exp(peak), np.nan)


def knee(misfit: Array, roughness: Array, parameters: int, axis: int) -> Array:
    """The sum of an L-curve's coordinates, each scaled from 0 to 1 along `axis`; failed fits are NaN.

    The misfit counts from its least value, plus what noise alone gives the parameters. That removes the
    constant that grows with the number of reco bins, and moves the plain L-curve's corner.
    """
    xp = namespace(misfit, roughness)

    def above_least(z: Array) -> Array:
        return z - xp.where(xp.isnan(z), xp.inf, z).min(axis, keepdims=True)

    def scaled(z: Array) -> Array:
        return above_least(z) / (xp.nan_to_num(above_least(z)).max(axis, keepdims=True) + 1e-300)

    return scaled(xp.log(above_least(misfit) + parameters / 2)) + scaled(roughness)


SCORES = {
    "marginal_likelihood": marginal_likelihood,
    "cross_validation": cross_validation,
    "global_correlation": global_correlation,
    "l_curve": l_curve_score,
}
