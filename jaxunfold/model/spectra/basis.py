"""The B-splines between a user's breaks, and their place among the true bins."""

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning, Grid
from jaxunfold.errors import InputError
from jaxunfold.model.spectra.bsplines import clamped_knots, evaluate_basis

MOST_BREAKS = 500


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
        xp = namespace(points)
        return xp.log(xp.maximum(points, 1e-300)) if self.log_x else points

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
