"""B-splines of any degree, with their derivatives and integrals, and their place among the true bins."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, InputError, Pytree, as_floats, compiled, is_traced, name_bins, ratio, xp
from jaxunfold.detector import Binning, Grid, scaled

MOST_BREAKS = 500


def clamped_knots(breaks: ArrayLike, degree: int = 3) -> Array:
    """The breaks with both ends repeated, so that the B-splines on these knots span every spline between them.

    Args:
        breaks: the knots in ascending order, with each end once.
        degree: of the splines. Each end is added so many times.

    Examples:
        >>> print(ju.model.clamped_knots([0, 1, 4], degree=2))
        [0. 0. 0. 1. 4. 4. 4.]
    """
    return xp.pad(as_floats("breaks", breaks, (None,), per_bin=False), degree, mode="edge")


def bspline_basis(x: ArrayLike, knots: ArrayLike, degree: int = 3, derivative: int = 0) -> Array:
    """The values of all B-splines on some knots, or of their derivatives. They are differentiable in x.

    The splines are zero outside the knots, and take their left limit at the last. On `clamped_knots` they add up to 1.

    Args:
        x: the points, in any shape.
        knots: in ascending order. They may repeat.
        degree: of the splines, from 0 to 99.
        derivative: its order; 0 gives the values.

    Returns:
        An array with the axes of x, and then one for the `len(knots) - degree - 1` splines.

    Examples:
        >>> print(ju.model.bspline_basis([0.25, 1.0], knots=[0, 0, 1, 2, 2], degree=1))
        [[0.75 0.25 0.  ]
         [0.   1.   0.  ]]
    """
    knots = _checked_knots(knots, degree)
    if derivative not in range(100):
        raise InputError(f"derivative must be a whole number, zero or more, not {derivative!r}")
    return _jitted_basis(as_floats("x", x, per_bin=False), knots, degree, derivative)


def bspline_integrals(x: ArrayLike, knots: ArrayLike, degree: int = 3) -> Array:
    """The integral of each B-spline from the first knot up to x. It is differentiable in x.

    Args:
        x: the upper ends, in any shape.
        knots: as for `bspline_basis`.
        degree: of the splines.

    Returns:
        An array with the axes of x, and then one for the splines.

    Examples:
        >>> print(ju.model.bspline_integrals(2.0, knots=[0, 0, 1, 2, 2], degree=1))
        [0.5 1.  0.5]
    """
    return _jitted_integrals(as_floats("x", x, per_bin=False), _checked_knots(knots, degree), degree)


def evaluate_basis(x: Array, knots: Array, degree: int, derivative: int = 0) -> Array:
    """`bspline_basis` without checks, by the recursion of Cox and de Boor on the knots t:

    B[i, k](x) = (x - t[i]) B[i, k-1](x) / (t[i+k] - t[i]) + (t[i+k+1] - x) B[i+1, k-1](x) / (t[i+k+1] - t[i+1])
    """
    x, low, high = x[..., None], knots[:-1], knots[1:]
    closes = (high == knots[-1]) & (low < high)
    basis = xp.where((low <= x) & ((x < high) | (closes & (x == high))), 1.0 * (derivative <= degree), 0.0)
    for order in range(1, degree + 1):
        shares = basis * ratio(1.0, knots[order:] - knots[:-order])
        if order > degree - derivative:
            basis = order * (shares[..., :-1] - shares[..., 1:])
        else:
            basis = (x - knots[: -order - 1]) * shares[..., :-1] + (knots[order + 1 :] - x) * shares[..., 1:]
    return basis


_jitted_basis = compiled(evaluate_basis, static_argnums=(2, 3))


def _integrals(x: Array, knots: Array, degree: int) -> Array:
    # The integral of a spline is the sum of the splines of the next degree, from its own onwards.
    count = len(knots) - degree - 1
    inside = jnp.where(x < knots[0], knots[0], jnp.where(x > knots[-1], knots[-1], x))
    higher = evaluate_basis(inside, jnp.pad(knots, (0, degree + 1), mode="edge"), degree + 1)
    onwards = jnp.cumsum(higher[..., ::-1], axis=-1)[..., ::-1]
    return onwards[..., :count] * (knots[degree + 1 :] - knots[:count]) / (degree + 1)


_jitted_integrals = compiled(_integrals, static_argnums=(2,))


def _checked_knots(knots: ArrayLike, degree: int) -> Array:
    knots = as_floats("knots", knots, (None,), per_bin=False)
    if degree not in range(100):
        raise InputError(f"degree must be a whole number, zero or more, not {degree!r}")
    if len(knots) < degree + 2:
        raise InputError(f"knots must number at least {degree + 2} for degree {degree}, not {len(knots)}")
    if not is_traced(knots) and (backward := np.diff(knots) < 0).any():
        raise InputError(f"knots are out of order in {name_bins(backward)}")
    return knots


class Basis(Pytree):
    """The B-splines between `breaks`, without the first `dropped[0]` and the last `dropped[1]`."""

    breaks: Array
    degree: int = eqx.field(static=True)
    log_x: bool = eqx.field(static=True)
    dropped: tuple[int, int] = eqx.field(static=True)

    def __init__(self, breaks: ArrayLike, degree: int, log_x: bool):
        if is_traced(breaks):
            raise InputError("breaks cannot be traced: build the spectrum outside jit, vmap and grad")
        breaks = as_floats("breaks", breaks, (None,), positive=log_x, per_bin=False)
        if degree not in range(11):
            raise InputError(f"degree must be a whole number from 0 to 10, not {degree!r}")
        if not 2 <= len(breaks) <= MOST_BREAKS:
            raise InputError(f"breaks must hold 2 to {MOST_BREAKS} knots, both ends included, not {len(breaks)}")
        if (backward := np.diff(breaks) < 0).any():
            k = np.argmax(backward)
            raise InputError(f"breaks are out of order: the knot {breaks[k + 1]:g} follows {breaks[k]:g}")
        repeats = np.unique(breaks, return_counts=True)[1]
        if max(repeats[0], repeats[-1]) > 1 or repeats.max() > max(degree, 1):
            raise InputError(f"breaks may repeat an inner knot up to {degree} times, and give each end once")
        self.breaks, self.degree, self.log_x, self.dropped = breaks, int(degree), bool(log_x), (0, 0)

    @property
    def size(self) -> int:
        return len(self.breaks) + self.degree - 1 - sum(self.dropped)

    def _along(self, points: Array) -> Array:
        return scaled(points, np.array(self.log_x))

    def _kept(self, t: Array) -> Array:
        splines = evaluate_basis(t, clamped_knots(self._along(self.breaks), self.degree), self.degree)
        return splines[..., self.dropped[0] : self.dropped[0] + self.size]

    def __call__(self, points: Array) -> Array:
        return self._kept(self._along(points))

    def covers(self, points: Array) -> Array:
        return (points >= self.breaks[0]) & (points <= self.breaks[-1])

    def control_points(self) -> Array:
        """The matrix from weights to those of the same spline on finer knots.

        Where these are positive, so is the spline everywhere; and they lie close to it.
        """
        t = self._along(self.breaks)
        if self.degree < 2:
            return self._kept(t if self.degree else (t[1:] + t[:-1]) / 2)
        ways = int(np.clip(128 // len(t), 2, 24))
        inserted = np.linspace(np.unique(t)[:-1], np.unique(t)[1:], ways, endpoint=False)[1:]
        knots = clamped_knots(np.sort(np.append(t, inserted)), self.degree)
        means = np.convolve(knots[1:-1], np.ones(self.degree) / self.degree, "valid").clip(t[0], t[-1])
        return np.linalg.solve(evaluate_basis(means, knots, self.degree), self._kept(means))

    def cells(self, edges: Array) -> tuple[int, int]:
        """The first true bin that the splines reach, and the one after the last."""
        if is_traced(edges, self.breaks):
            raise InputError("a spline spectrum needs concrete true_bins: build its Model outside jit")
        low, high = self.breaks[0], self.breaks[-1]
        slack = 1e-6 * np.diff(edges).min()
        if low < edges[0] - slack or high > edges[-1] + slack:
            raise InputError(
                f"breaks run from {low:g} to {high:g}, outside the response's true bins, {edges[0]:g} to {edges[-1]:g}"
            )
        return int(np.searchsorted(edges, low + slack, "right")) - 1, int(np.searchsorted(edges, high - slack))


def edges_of(bins: Binning) -> Array:
    if not isinstance(bins, Grid) or bins.ndim != 1:
        raise InputError(
            "a spline or shaped spectrum needs a response whose true_bins are edges along one axis; "
            "for several species, give a dict of spectra"
        )
    if not is_traced(bins) and np.isinf(bins.edges).any():
        raise InputError("a spline or shaped spectrum needs true bins that are all closed: end the last one")
    return bins.edges


def cells_of(bins: Binning, span: tuple[int, int]) -> tuple[Binning, np.ndarray]:
    return Grid(edges_of(bins)[span[0] : span[1] + 1]) if span[1] else bins, np.arange(*span)
