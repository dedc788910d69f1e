"""The minimum as a differentiable function of the objective, by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxunfold._core import Array, Bool, Float, Objective, Operator, formed, hessian_diagonal
from jaxunfold.solver.barrier import barrier_gradient, barrier_hessian
from jaxunfold.solver.newton import EXACT_GOAL, Minimum, minimize
from jaxunfold.solver.steps import FULL_TOLERANCE, solve_free


def minimum(
    objective: Objective, start: Float[Array, " parameter"], goal: float = EXACT_GOAL, warm: bool = False
) -> Minimum:
    """`minimize`, with exact derivatives with respect to every array in the objective."""
    found, _ = minimize(lax.stop_gradient(objective), lax.stop_gradient(start), warm=warm, goal=goal)
    return found._replace(x=implicit(objective, found.x))


def exact_hessian(
    objective: Objective, x: Float[Array, " parameter"]
) -> tuple[Array | Operator, Bool[Array, " parameter"]]:
    """The Hessian that moves the minimum, and which parameters are free to move."""
    domain = objective.domain
    hessian = objective.expand(x, True).hessian
    if domain.inequalities is not None:
        hessian = formed(hessian) + barrier_hessian(domain.inequalities, x)
    return hessian, ~domain.at_bound(x) & (hessian_diagonal(hessian) != 0)


def differentiable_solve(
    product: Callable[[Array], Array],
    hessian: Array | Operator,
    vector: Float[Array, " parameter"],
    free: Bool[Array, " parameter"],
    tolerance: float = FULL_TOLERANCE,
) -> Float[Array, " parameter"]:
    """`solve_free`, with the derivatives of the matrix that `product` multiplies by."""
    return lax.custom_linear_solve(
        lambda v: jnp.where(free, product(jnp.where(free, v, 0.0)), v),
        jnp.where(free, vector, 0.0),
        lambda _, b: jnp.where(free, solve_free(hessian, b, free, tolerance), b),
        symmetric=True,
    )


def _stationarity(objective: Objective, x: Array) -> Array:
    gradient = objective.gradient(x)
    inequalities = objective.domain.inequalities
    return gradient if inequalities is None else gradient + barrier_gradient(inequalities, x)


@jax.custom_jvp
def implicit(objective: Objective, x: Float[Array, " parameter"]) -> Float[Array, " parameter"]:
    """The minimum x itself, with the derivatives, of any order, that keep it the minimum."""
    return x


@implicit.defjvp
def _implicit_jvp(primals: tuple[Objective, Array], tangents: tuple[Objective, Array]) -> tuple[Array, Array]:
    objective = primals[0]
    x = implicit(*primals)
    _, push = jax.jvp(lambda objective: _stationarity(objective, x), (objective,), (tangents[0],))
    _, product = jax.linearize(lambda x: _stationarity(objective, x), x)
    hessian, free = exact_hessian(*lax.stop_gradient((objective, x)))
    return x, -differentiable_solve(product, hessian, push, free)
