"""The nearest spectrum without negative bins, for a fit that is linear in the counts."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxunfold._core.arrays import Array, is_traced
from jaxunfold._core.compiling import compiled
from jaxunfold._core.objective import Domain, Expansion, Objective, Operator, add_diagonal
from jaxunfold.results.covariances import LIMIT_LEVEL, finite_part, sigmas, variances
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.outcome import Outcome
from jaxunfold.solver.implicit import minimum

# Past this many bins, finding those at zero one by one takes longer than conjugate gradients do.
MOST_DENSE_BINS = 200
# Keeps the problem convex where bins are fully correlated, and leaves a bin at zero within 1e-4 errors of it.
RIDGE = 1e-6


class _Forces(Objective):
    """The dual problem: the forces that hold bins at zero. All is in units of the bins' errors."""

    pulls: Float[Array, " bin"]
    correlation: Float[Array, "bin bin"]

    @property
    def domain(self) -> Domain:
        endless = np.full(len(self.pulls), np.inf)
        return Domain(np.zeros(len(endless)), endless, endless, np.zeros(len(endless), bool))

    def expand(self, x: Float[Array, " bin"], exact: Bool[Array, ...] | bool) -> Expansion:
        moved = self.correlation @ x
        large = len(x) > MOST_DENSE_BINS
        hessian = Operator(lambda v: self.correlation @ v, jnp.ones_like(x)) if large else self.correlation
        return Expansion(x @ (self.pulls + moved / 2), self.pulls + moved, hessian)


def nonnegative(found: Outcome, folding: Float[Array, "reco bin"]) -> Outcome:
    """With the values that are nearest, as the covariance measures it, among those that are not negative.

    The covariance and the intervals stay those of the linear fit.
    """
    return _project(found, folding) if is_traced(found) or (found.values < 0).any() else found


@compiled
def _project(found: Outcome, folding: Float[Array, "reco bin"]) -> Outcome:
    assert found.covariance is not None and found.intervals is not None
    centre = found.values
    measured = jnp.isfinite(variances(found.covariance))
    errors = jnp.sqrt(jnp.where(measured, variances(found.covariance), 1.0) + 1e-300)
    covariance = finite_part(found.covariance)
    if found.normalisation is not None:
        # Or the cheapest way to zero would be to shrink the whole spectrum.
        covariance -= found.normalisation.T @ found.normalisation
    correlation = covariance * (measured & measured[:, None]) / errors / errors[:, None]
    correlation = add_diagonal(correlation, RIDGE + ~measured)
    forces = minimum(_Forces(centre / errors, correlation), jnp.zeros_like(centre)).x
    moves = correlation @ forces
    values = jnp.where(forces > 0, 0.0, jnp.maximum(centre + errors * moves, 0.0))

    # Raising bins to zero would bias the total, so other bins that are only limits give those events back.
    efficiency = folding.sum(axis=0)
    is_limit = found.intervals.significance(values, errors) < sigmas(LIMIT_LEVEL)
    spare = (efficiency * is_limit) @ values
    share = jnp.clip(efficiency @ (values - centre) / jnp.where(spare > 0, spare, 1.0), 0.0, 1.0)
    values *= 1 - is_limit * share
    change = jnp.array([forces @ moves, 0, 0, 0, -jnp.sum(forces > 0)])
    return found._replace(
        values=values,
        expected=found.expected + folding @ (values - centre),
        goodness=Goodness(found.goodness.numbers + change),
    )
