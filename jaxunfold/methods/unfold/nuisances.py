"""How the counts measure the nuisances of `unfold`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import Array, add_diagonal, cholesky, for_flat_priors, inverse_and_logdet, weigh
from jaxunfold.methods.unfold.design import Designed, Plan, designed
from jaxunfold.methods.unfold.linear import LeastSquares
from jaxunfold.methods.unfold.prior import mode_covariance
from jaxunfold.model import Misfit

# Each round squares the error of the nuisances; what is left after the last is added to their covariance.
ROUNDS = 4
# While nuisances are measured, each cell is free by so many times its content and its prior's width. A change of the
# spectrum by 100% in a thousand cells then adds a tenth to a nuisance's precision.
FREEDOM = 100.0


def with_fitted_nuisances(plan: Plan, misfit: Misfit, unfitted_root: Array) -> Designed:
    """The design at the profiled nuisances' best values. `unfitted_root` holds the errors of the others."""
    _, rounds = lax.scan(lambda held, _: _round(plan, misfit, held), jnp.zeros(len(unfitted_root)), length=ROUNDS)
    last = jax.tree.map(lambda leaf: leaf[-1], rounds)
    return last._replace(design=last.design._replace(held_root=last.design.held_root + unfitted_root))


def _round(plan: Plan, misfit: Misfit, held: Array) -> tuple[jax.Array, Designed]:
    """One Gauss-Newton step of the profiled nuisances, on only that part of the counts which no spectrum can give.

    The prior must not take part: with many events it would measure any nuisance that makes a spectrum less smooth.
    """
    sources = plan.model.sources
    free = sources.free
    found = designed(plan, misfit, held, np.zeros((sources.size,) * 2))
    design, matrix, prior, _ = found
    fit = LeastSquares.of(plan.model, design, misfit)
    weights = fit.weights

    columns = matrix * FREEDOM * jnp.sqrt(prior.mean**2 + (prior.modes[:, : len(prior.mean)] ** 2).sum(axis=1))
    weighted = weigh(weights, columns)
    moves = jnp.concatenate([plan.model.nuisance_jacobian(*fit.spectrum), (fit.excess - fit.expected)[None]]).T
    inverse = mode_covariance(columns.T @ weighted)[0]
    absorbed = inverse @ (weighted.T @ moves)
    # The inverse has about four digits. With many events, what its rounding leaves would pass for a measurement.
    for _ in range(2):
        absorbed += inverse @ (weighted.T @ (moves - columns @ absorbed) - absorbed)
    left = moves - columns @ absorbed
    products = left.T @ weigh(weights, left) + absorbed.T @ absorbed

    # Sources that are never constrained still blur what the counts say of the others.
    precision = np.where(sources.profiled, sources.precision, sources.spread**-2.0)
    hessian = add_diagonal(products[:-1, :-1], precision)
    covariance = inverse_and_logdet(add_diagonal(hessian, for_flat_priors(hessian, sources.flat_precision)))[0]
    step = (covariance @ (products[:-1, -1] - precision * held))[free]
    moved = jnp.clip(held[free] + step, *sources.bounds)
    remainder = moved - held[free]
    root = cholesky(covariance[free][:, free] + jnp.outer(remainder, remainder))
    place = np.eye(sources.size)[free]
    return moved @ place, found._replace(design=design._replace(held_root=place.T @ root @ place))
