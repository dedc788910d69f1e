"""How the counts measure the nuisances of `unfold`: by only that part of them which no spectrum can give.

The prior must not take part: with many events it would measure any nuisance that makes a spectrum less smooth.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    TINY,
    Array,
    Bool,
    Domain,
    Expansion,
    Float,
    Objective,
    add_diagonal,
    cholesky,
    diagonal,
    formed,
    inverse_and_logdet,
    outer,
    ratio,
    replace,
    weigh,
)
from jaxunfold.methods.unfold.design import Designed, Plan, designed
from jaxunfold.methods.unfold.least_squares import LeastSquares, normal_counts
from jaxunfold.methods.unfold.model import Design, LinearModel
from jaxunfold.methods.unfold.prior import mode_covariance
from jaxunfold.model import Misfit
from jaxunfold.solver.implicit import minimum
from jaxunfold.solver.newton import Status

# The pilot sets the weights of the counts, and depends on the nuisances. Each is fitted so often, in turn.
PASSES = 3
# While nuisances are measured, each cell is free by so many times its content and its error. A change of the
# spectrum by 100% in a thousand cells then adds a tenth to a nuisance's precision.
FREEDOM = 100.0


class Unexplained(Objective):
    """The least chi2 / 2 of the counts for any amplitudes a of the `columns` B, as a function of the nuisances z:

        min over a of [(r(z) - B a)' W (r(z) - B a) + a' a] / 2, plus the priors of z

    r(z) is the `excess` less the expected counts of the `spectrum`.
    """

    model: LinearModel
    spectrum: tuple[Array, Array]
    excess: Float[Array, " reco"]
    weights: Array
    columns: Float[Array, "reco column"]
    covariance: Float[Array, "column column"]

    @classmethod
    def of(cls, model: LinearModel, found: Designed, misfit: Misfit) -> Unexplained:
        """About the linear fit of a design. What is propagated, and not fitted, blurs the counts too."""
        fit = LeastSquares.of(model, found.design, misfit)
        values, _, detail = fit.spectrum
        sources = model.sources
        # Not the prior's width, which follows what the nuisances leave, and so would make the passes swing.
        information = (weigh(fit.weights, found.matrix) * found.matrix).sum(axis=0)
        sizes = jnp.sqrt(found.prior.mean**2 + found.prior(fit.x) ** 2 + ratio(1.0, information) + TINY**2)
        shifts = [(found.matrix * FREEDOM * sizes).T, model.unresolved_shifts(values, detail)]
        if len(sources.fixed):
            shifts.append(model.nuisance_jacobian(*fit.spectrum)[sources.fixed] * sources.spread[sources.fixed, None])
        columns = model.merged(jnp.concatenate([rows for rows in shifts if rows is not None]).T)
        covariance = mode_covariance(columns.T @ weigh(fit.weights, columns))[0]
        return cls(model, (values, detail), fit.excess, fit.weights, columns, covariance)

    @property
    def domain(self) -> Domain:
        lower, upper = self.model.sources.bounds
        return Domain(lower, upper, np.full(len(lower), np.inf), np.zeros(len(lower), bool))

    def _products(self, moves: Float[Array, "reco move"]) -> Float[Array, "move move"]:
        """moves' (W^-1 + B B')^-1 moves."""
        moves = self.model.merged(moves)
        weighted = weigh(self.weights, self.columns).T
        absorbed = self.covariance @ (weighted @ moves)
        # The inverse has about four digits. With many events, what its rounding leaves would pass for a measurement.
        for _ in range(2):
            absorbed += self.covariance @ (weighted @ (moves - self.columns @ absorbed) - absorbed)
        left = moves - self.columns @ absorbed
        return left.T @ weigh(self.weights, left) + absorbed.T @ absorbed

    def expand(self, x: Float[Array, " free"], exact: Bool[Array, ...] | bool) -> Expansion:
        """With the Gauss-Newton matrix, unless derivatives of the minimum ask for the `exact` one."""
        sources = self.model.sources
        at = (self.spectrum[0], sources.at(x), self.spectrum[1])
        residual = self.excess - self.model.smear(*at)
        products = self._products(jnp.concatenate([self.model.nuisance_jacobian(*at)[sources.free], residual[None]]).T)
        # A flat prior counts as a normal one of its width, or weak evidence would push its parameter to a bound.
        precision = np.maximum(sources.precision, sources.flat_precision)[sources.free]
        hessian = jax.jacfwd(self.gradient)(x) if exact is True else add_diagonal(products[:-1, :-1], precision)
        return Expansion((products[-1, -1] + precision @ x**2) / 2, precision * x - products[:-1, -1], hessian)

    def gradient(self, x: Float[Array, " free"]) -> Float[Array, " free"]:
        return self.expand(x, False).gradient


def with_fitted_nuisances(plan: Plan, misfit: Misfit, unfitted_root: Array) -> Designed:
    """The design at the profiled nuisances' best values. `unfitted_root` holds the errors of the others."""
    sources = plan.model.sources
    place = np.eye(sources.size)[sources.free]

    def one_pass(start: jax.Array, unused: None) -> tuple[jax.Array, Designed]:
        found = designed(plan, misfit, start @ place, unfitted_root)
        objective = Unexplained.of(plan.model, found, misfit)
        x, status, _ = minimum(objective, start)
        covariance = inverse_and_logdet(formed(objective.expand(x, False).hessian))[0]
        # The design is for `start`. The way that is left adds to the errors, and must be less than one of them.
        left = x - start
        status = jnp.where((left**2 > diagonal(covariance)).any(), Status.OUT_OF_ITERATIONS, status)
        root = unfitted_root + place.T @ cholesky(covariance + outer(left, left)) @ place
        status = jnp.where(found.status == Status.CONVERGED, status, found.status)
        return jnp.asarray(x), found._replace(design=found.design._replace(held_root=root), status=status)

    _, passes = lax.scan(one_pass, jnp.zeros(len(place)), length=PASSES)
    return jax.tree.map(lambda leaf: leaf[-1], passes)


def stepped(model: LinearModel, found: Designed, expected: Misfit, measured: Misfit) -> Design:
    """With one Gauss-Newton step of the nuisances from the `expected` counts. It is linear in the `measured`."""
    design = found.design
    sources = model.sources
    excess = normal_counts(model, measured, design.pilot, design.least_variance, None)[0]
    objective = replace(Unexplained.of(model, found, expected), excess=excess)
    start = design.held[sources.free]
    _, gradient, hessian = objective.expand(start, False)
    moved = -inverse_and_logdet(formed(hessian))[0] @ gradient @ np.eye(sources.size)[sources.free]
    xi = sources.at(start)
    shift = moved @ model.nuisance_jacobian(objective.spectrum[0], xi, objective.spectrum[1]) / model.signal_weights(xi)
    return design._replace(in_counts=design.in_counts._replace(mean=design.in_counts.mean + shift), moved=moved)
