"""The nearest spectrum without negative bins, for a result that is linear in the counts."""

from __future__ import annotations

from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Bool,
    Domain,
    Expansion,
    Float,
    Objective,
    Operator,
    add_diagonal,
    compiled,
    diagonal,
    finite_part,
    ratio,
    replace,
    sandwich,
)
from jaxunfold.results import LIMIT_LEVEL, CountIntervals, Fitted, Goodness, sigmas
from jaxunfold.solver.implicit import minimum

Result = TypeVar("Result", bound=Fitted)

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
        return Domain.between(0.0, np.inf, len(self.pulls))

    def expand(self, x: Float[Array, " bin"], exact: Bool[Array, ...] | bool) -> Expansion:
        moved = self.correlation @ x
        large = len(x) > MOST_DENSE_BINS
        hessian = Operator(lambda v: self.correlation @ v, jnp.ones_like(x)) if large else self.correlation
        return Expansion(x @ (self.pulls + moved / 2), self.pulls + moved, hessian)


@compiled
def nonnegative(
    found: Result, folding: Float[Array, "reco bin"], normalisation: Array | None, classes: Array | bool
) -> Result:
    """With the values f >= 0 that minimise (f - values)' covariance^-1 (f - values).

    The covariance and the intervals stay those of the linear fit.

    Args:
        normalisation: the shifts of the counts by the errors that the likelihood keeps out of the fit.
        classes: whether the values are those of plain inversion. Negative ones then go to zero and move no others.
    """
    record = found.record
    linear = record.linearisation
    assert (
        isinstance(record.intervals, CountIntervals)
        and linear
        and linear.gain is not None
        and linear.offset is not None
    )
    centre = found.values
    measured = jnp.isfinite(diagonal(found.full_covariance))
    # Inversion fits an empty reco bin exactly, with no variance. A deficit is judged by the variance without it.
    lacking = classes * jnp.maximum(-centre, 0.0) @ record.intervals.growth
    covariance = finite_part(found.full_covariance) + sandwich(linear.gain, lacking)
    errors = jnp.sqrt(jnp.where(measured, diagonal(covariance), 1.0) + np.finfo(float).tiny)
    if normalisation is not None:
        # Or the cheapest way to zero would be to shrink the whole spectrum.
        shifts = linear.gain @ normalisation.T
        covariance -= shifts @ shifts.T
    correlation = covariance * (measured & measured[:, None]) / errors / errors[:, None]
    correlation = add_diagonal(correlation, RIDGE + ~measured)
    forces = minimum(_Forces(centre / errors, correlation), jnp.zeros_like(centre)).x
    moves = correlation @ forces
    values = jnp.where(forces > 0, 0.0, jnp.maximum(centre + errors * moves, 0.0))
    values = jnp.where(classes, jnp.maximum(centre, 0.0), values)

    # Raising bins to zero would bias the total, so other bins that are only limits give those events back.
    efficiency = folding.sum(axis=0)
    is_limit = record.intervals.significance(values, errors) < sigmas(LIMIT_LEVEL)
    spare = (efficiency * is_limit) @ values
    share = jnp.clip(ratio(efficiency @ (values - centre), spare), 0.0, 1.0)
    values *= 1 - is_limit * share
    goodness = found.refolding.goodness
    released = jnp.minimum(jnp.sum(forces > 0), goodness.fitted_dof)
    refolding = found.refolding._replace(
        expected=found.expected + folding @ (values - centre),
        # Where the refolded counts rise, so does their variance.
        variance=found.refolding.variance + jnp.maximum((values - centre) @ record.intervals.growth, 0.0),
        goodness=Goodness(goodness.numbers + jnp.array([forces @ moves, 0, 0, 0, -released])),
    )
    linear = linear._replace(offset=linear.offset + values - centre)
    return replace(found, values=values, record=record._replace(refolding=refolding, linearisation=linear))
