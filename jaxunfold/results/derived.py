"""An estimate computed from another: scaled, merged, projected or normalised."""

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold._core.sparse import Sparse, dense
from jaxunfold.errors import InputError
from jaxunfold.results.estimate import (
    ONE_SIGMA,
    Estimate,
    add_variance,
    along_last_axis,
    entrywise,
    finite_part,
    sigmas,
    transform_covariance,
    variances,
)


class Step(Pytree):
    """The map x -> `matrix @ x`, divided by `total_weights @ x` where those are given.

    Each bin of x feeds at most one row; `merges` says whether a row draws on several.
    """

    matrix: Sparse
    total_weights: Array | None = None
    merges: bool = eqx.field(static=True, default=False)

    def __call__(self, x: Array) -> Array:
        return along_last_axis(self.matrix, x) / self.total(x)

    def total(self, x: Array) -> Array:
        return 1.0 if self.total_weights is None else (x * self.total_weights).sum(axis=-1, keepdims=True)

    def reach(self, sizes: Array) -> Array:
        """|matrix| @ sizes."""
        return along_last_axis(entrywise(abs, self.matrix), sizes)

    def push(self, at: Array, rows: Array) -> Array:
        """The Jacobian at the spectrum `at`, applied to each of `rows`."""
        pushed, at = along_last_axis(self.matrix, rows), at[..., None, :]
        if self.total_weights is None:
            return pushed
        return (pushed - self(at) * self.total(rows)) / self.total(at)

    def pull(self, at: Array, rows: Array) -> Array:
        """`rows` times the Jacobian at `at`."""
        pulled = along_last_axis(self.matrix.T, rows)
        if self.total_weights is None:
            return pulled
        return (pulled - (rows @ self(at))[:, None] * self.total_weights) / self.total(at)

    def transform(self, at: Array, covariance: Array) -> Array:
        if self.total_weights is None:
            return transform_covariance(self.matrix, covariance)
        xp, half = namespace(self, at, covariance), self.push(at, finite_part(covariance))
        pushed = self.push(at, half.swapaxes(-1, -2))
        # The variance of a bin that holds the whole total is zero, and may round to below that.
        floor = xp.maximum(-variances(pushed), 0.0)
        return add_variance(pushed, xp.where(xp.isinf(variances(covariance)), np.inf, floor))

    def lift(self, at: Array) -> Array:
        """The matrix that spreads a change of each outcome over its bins, in proportion to `at`."""
        xp = namespace(self, at)
        shares = abs(at) + 1e-12 * abs(at).max(axis=-1, keepdims=True) + 1e-100
        sums = along_last_axis(self.matrix, shares) / self.total(at)
        members = dense(self.matrix).T != 0
        return members * shares[..., None] / xp.where(sums == 0, 1.0, sums)[..., None, :]


class Derived(Estimate):
    """`step` applied to `parent`. `area_variance` is what an uncertain area adds to each bin."""

    parent: Estimate
    step: Step
    area_variance: Array | None
    name: str = eqx.field(static=True)
    divided_by_width: bool = eqx.field(static=True)

    @property
    def title(self) -> str:
        return self.name[:1].upper() + self.name[1:]

    @property
    def quantity(self) -> str:
        return self.name

    @property
    def per_width(self) -> bool:
        return self.divided_by_width

    @property
    def origin(self) -> Estimate:
        """The unfolded result at the start of the chain of operations."""
        return self.parent.origin if isinstance(self.parent, Derived) else self.parent

    @property
    def converged(self) -> Array:
        return getattr(self.parent, "converged", True)

    @property
    def at_zero(self) -> Array:
        """Bins made only of bins that lie at zero."""
        at_zero = getattr(self.parent, "at_zero", False)
        above = namespace(at_zero, self.parent.values).where(at_zero, 0 * self.parent.values, 1.0)
        return (self.step.reach(above) == 0) & ~self.unmeasured

    @property
    def unmeasured(self) -> Array:
        """Bins that hold an unmeasured one. Their variance is infinite unless a regularizer fills it."""
        inherited = self.step.reach(np.ones(self.step.matrix.shape[1]) * getattr(self.parent, "unmeasured", False)) > 0
        return inherited if self.covariance is None else inherited | (self.errors == np.inf)

    @property
    def draws(self) -> Array | None:
        """The parent's posterior draws, transformed, or None."""
        draws = getattr(self.parent, "draws", None)
        return None if draws is None else self.step(draws)

    @property
    def errors(self) -> Array:
        if self.covariance is not None:
            return super().errors
        if self.step.total_weights is not None:
            raise InputError("this result is too large to hold errors: rebin or project it first")
        extra = 0.0 if self.area_variance is None else self.area_variance
        return (self.step.reach(self.parent.errors) ** 2 + extra) ** 0.5

    def covariance_of(self, matrix: Array | Sparse) -> Array:
        if self.covariance is not None:
            return super().covariance_of(matrix)
        rows: Array = dense(self._checked_matrix(matrix))
        covariance = self.parent.covariance_of(self.step.pull(self.parent.values, rows))
        if self.area_variance is None:
            return covariance
        unmeasured = abs(rows) @ (1.0 * (self.area_variance == np.inf)) > 0
        covariance = covariance + (rows * finite_part(self.area_variance)) @ rows.T
        return add_variance(covariance, namespace(unmeasured).where(unmeasured, np.inf, 0.0))

    def interval(self, level: float = ONE_SIGMA) -> tuple[Array, Array]:
        """Quantiles of the transformed draws where there are draws; else the parent's interval, carried."""
        mixes = self.step.merges or self.step.total_weights is not None
        if mixes and self.parent.covariance is None:
            return super().interval(level)
        xp, z = namespace(self), sigmas(level)
        draws = self.draws if mixes else None
        parent_low, parent_high = self.parent.interval(level)
        if draws is None:
            down, up = self._carried_half_widths(parent_low, parent_high, z, mixes)
            extra = self.area_variance
        else:
            ends = xp.quantile(draws, xp.array([0.5 - level / 2, 0.5 + level / 2]), axis=(0, 1))
            down, up = self.values - ends[0], ends[1] - self.values
            area = self._area_covariance()
            extra = None if area is None else variances(area)
        if extra is not None:
            down, up = (xp.copysign(xp.sqrt(half**2 + z**2 * extra), half) for half in (down, up))
        low = xp.where(self.errors == np.inf, -np.inf, self.values - down)
        high = xp.where(self.errors == np.inf, np.inf, self.values + up)
        negative_factors = entrywise(lambda entries: 1.0 * (entries < 0), self.step.matrix).sum(axis=1)
        never_negative = (self.step.reach(1.0 * (parent_low < 0)) == 0) & (negative_factors == 0)
        return xp.where(never_negative, xp.maximum(low, 0.0), low), high

    def _carried_half_widths(self, low: Array, high: Array, z: float, mixes: bool) -> tuple[Array, Array]:
        xp, parent, step = namespace(self), self.parent, self.step
        down, up = finite_part(parent.values - low), finite_part(high - parent.values)
        total = abs(step.total(parent.values))
        mean, lean = (
            step.reach(up + down) / (2 * total),
            along_last_axis(step.matrix, up - down) / (2 * total),
        )
        if mixes:
            # A sum is more nearly normal than its terms: its departure from a normal interval fades as
            # its error falls below that of fully correlated terms (as 1/sqrt(n) for n independent ones).
            correlated = step.reach(finite_part(parent.errors)) / total
            errors = finite_part(self.errors)
            kept = xp.minimum(errors / xp.where(correlated > 0, correlated, 1.0), 1.0) ** 2
            mean, lean = z * errors + kept * (mean - z * correlated), kept * lean
        return mean - lean, mean + lean

    def breakdown(self) -> dict[str, Array]:
        if self.parent.covariance is None:
            return super().breakdown()
        sources = {name: self._transform(part) for name, part in self.parent.breakdown().items()}
        if self.area_variance is None:
            return sources
        sources = {"unfolding": sources["total"]} if list(sources) == ["total"] else sources
        return sources | {"area": add_variance(sources.get("area", self._zeros()), self.area_variance)}

    def propagated(self) -> Array:
        """The covariance over repeated experiments, which leaves out the bias of the regularisation."""
        covariance = self._transform(propagated(self.parent))
        return covariance if self.area_variance is None else add_variance(covariance, self.area_variance)

    @property
    def smearing(self) -> Array | None:
        """d values / d truth, or None. Inside a merged bin the truth is given the shape of the result."""
        smearing = self._origin_smearing()
        if smearing is None:
            return None
        jacobian, lift = self._to_origin()
        return jacobian @ smearing @ lift

    @property
    def smearing_offset(self) -> Array | None:
        """What is added to `smearing @ truth` to give the expected values, or None."""
        smearing, origin = self._origin_smearing(), self.origin
        offset = None if smearing is None else getattr(origin, "smearing_offset", None)
        if offset is None:
            return None
        jacobian, lift = self._to_origin()
        unseen = origin.values - times(lift, self.values)
        return self.values + times(jacobian, times(smearing, unseen) + offset - origin.values)

    def residual_covariance(self) -> Array:
        """The covariance of the values minus a smeared theory.

        What a theory in these bins leaves open (other species, the shape inside a bin, the total) is taken
        from the original result, so its noise and its bias enter too.
        """
        origin, (jacobian, lift) = self.origin, self._to_origin()
        seen = jacobian @ self._origin_smearing()
        leak = seen - seen @ lift @ jacobian
        noise = finite_part(propagated(origin))
        covariance = transform_covariance(jacobian - leak, noise)
        covariance = covariance + transform_covariance(leak, finite_part(origin.covariance) - noise)
        area = self._area_covariance()
        return covariance if area is None else covariance + transform_covariance(seen @ lift, finite_part(area))

    def summary(self) -> dict[str, str]:
        return {"from": type(self.origin).__name__} | self.origin.summary()

    def _transform(self, covariance: Array) -> Array:
        return self.step.transform(self.parent.values, covariance)

    def _zeros(self) -> Array:
        return np.zeros(self.values.shape[-1:] * 2)

    def _origin_smearing(self) -> Array | None:
        return None if self.origin.covariance is None else getattr(self.origin, "smearing", None)

    def _area_covariance(self) -> Array | None:
        earlier = self.parent._area_covariance() if isinstance(self.parent, Derived) else None
        earlier = None if earlier is None else self._transform(earlier)
        if self.area_variance is None:
            return earlier
        return add_variance(self._zeros() if earlier is None else earlier, self.area_variance)

    def _to_origin(self) -> tuple[Array, Array]:
        """d values / d origin, and the matrix that takes a change of the values back to the origin."""
        at = self.parent.values
        jacobian, lift = self.step.push(at, np.eye(at.shape[-1])).swapaxes(-1, -2), self.step.lift(at)
        if not isinstance(self.parent, Derived):
            return jacobian, lift
        earlier_jacobian, earlier_lift = self.parent._to_origin()
        return jacobian @ earlier_jacobian, earlier_lift @ lift


def derive(
    parent: Estimate,
    step: Step,
    *,
    bins: object = None,
    quantity: str | None = None,
    per_width: bool = False,
    area_variance: Array | None = None,
) -> Derived:
    """Apply `step` to `parent`. Bins and quantity stay the parent's unless they are given."""
    if parent.covariance is not None:
        covariance = step.transform(parent.values, parent.covariance)
        covariance = covariance if area_variance is None else add_variance(covariance, area_variance)
    else:
        covariance = parent.covariance_of(step.matrix) if step.merges else None
    return Derived(
        step(parent.values),
        covariance,
        parent.bins if bins is None else bins,
        parent.covariance_kind,
        parent,
        step,
        area_variance,
        quantity or parent.quantity,
        per_width or parent.per_width,
    )


def propagated(result: Estimate) -> Array:
    """A result's covariance over repeated experiments; its only covariance if it offers no other."""
    return result.propagated() if hasattr(result, "propagated") else result.covariance


def times(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, where either may have leading batch axes."""
    return (matrix @ vector[..., None])[..., 0]
