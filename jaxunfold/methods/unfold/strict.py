"""Strict bounds: intervals for any spectrum that is not negative, or whose density never rises.

If weights w on the reco bins fold back to at least a bin's row of the report, `w @ matrix >= row`, then the weighted
signal bounds that bin from above for every spectrum, and a limit on the weighted counts is a limit on the bin.
Optimisation only chooses among such weights, so its errors cost width and not coverage. See docs/explanation/strict.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxunfold._core import ArrayLike, Bool, Float, InputError, Int, Pytree, as_floats, memoized, ratio, warn
from jaxunfold.methods.unfold.interior_point import minimize
from jaxunfold.model import Deviance
from jaxunfold.results import ONE_SIGMA, Goodness, sigmas

# Weights chosen for the best fit follow its noise, and undercover. These two move the pilot away from it, about as
# little as gives nominal coverage on the "extreme" spectra of benchmarks/strict.py with seed 0.
PILOT_BARRIER = 0.5  # The weight of log(amount) that each shape adds to the log-likelihood.
PILOT_LIFT = 8.0  # The standard deviations of signal that are then added everywhere.
DESIGN_SIGMAS = 2.0  # The weights are tightest at 95%. They serve all levels, so that intervals are nested.
FIT_TOLERANCE = 1e-6  # Of the log-likelihood, per cell.
BOUND_TOLERANCE = 1e-3  # Of a bound, in units of its error.
UNSEEN = 1e-30  # An efficiency below this share of the greatest is none; its inverse square must not overflow.
WEIGHT_RANGE = 1 / BOUND_TOLERANCE  # Of a lower bound's weights: beyond it the tolerance swamps the usual ones.
MOST_SIZE = 4000  # Of cells and of reco bins: the fits factorise dense matrices.
MOST_WORK = 4e10  # Of bins * cells * min(cells, reco bins)^2, which is a few minutes on one core.
BATCH_ENTRIES = 2**20  # Of the arrays of one batch of bounds: 8 MB each.


class _Fit(NamedTuple):
    amounts: Float[np.ndarray, " shape"]
    expected: Float[np.ndarray, " reco"]
    nuisances: Float[np.ndarray, " nuisance"]


class StrictBounds(Pytree):
    """The least and greatest values of reported bins that the counts allow, for any spectrum on fine cells.

    The counts have the mean `matrix @ cells + background + nuisances @ shifts`, with standard normal nuisances.
    The bounds are the prior-optimized form of Stanley, Patil and Kuusela (arXiv:2111.01091), with a fit for the prior.

    Args:
        matrix: the expected counts for one event in each cell.
        counts, background: the measured counts, and the known part of them that is not signal.
        report: sums cells into the reported bins; not negative.
        dispersion: the variance per count of Poisson counts, 1 unless they are weighted.
        extra_variance: a variance that does not depend on the signal, such as the background's.
        covariance: makes the counts Gaussian, with these variances or this matrix, plus `extra_variance`.
        shifts: the change of the expected counts for one standard deviation of each nuisance.
        proportional: which shifts grow with the signal; by default all.
        runs: lists of neighbouring cells, along each of which the density never rises.
        widths: the cells' widths, which turn contents into densities; by default equal.
    """

    matrix: Float[np.ndarray, "reco cell"]
    counts: Float[np.ndarray, " reco"]
    background: Float[np.ndarray, " reco"]
    report: Float[np.ndarray, "bin cell"]
    dispersion: Float[np.ndarray, " reco"]
    extra_variance: Float[np.ndarray, " reco"]
    covariance: Float[np.ndarray, "reco reco"] | None
    shifts: Float[np.ndarray, "nuisance reco"]
    proportional: Bool[np.ndarray, " nuisance"]
    runs: tuple[Int[np.ndarray, " _"], ...]
    widths: Float[np.ndarray, " cell"]

    def __init__(
        self,
        matrix: Float[ArrayLike, "reco cell"],
        counts: Float[ArrayLike, " reco"],
        report: Float[ArrayLike, "bin cell"],
        *,
        background: Float[ArrayLike, " reco"] | None = None,
        dispersion: Float[ArrayLike, " reco"] | None = None,
        extra_variance: Float[ArrayLike, " reco"] | None = None,
        covariance: Float[ArrayLike, " reco"] | Float[ArrayLike, "reco reco"] | None = None,
        shifts: Float[ArrayLike, "nuisance reco"] | None = None,
        proportional: Bool[ArrayLike, " nuisance"] | None = None,
        runs: Sequence[Int[ArrayLike, " _"]] = (),
        widths: Float[ArrayLike, " cell"] | None = None,
    ) -> None:
        # `unfold` has checked its own inputs. What is checked here may come from a file.
        self.matrix = _checked("matrix", matrix, (None, None))
        reco, cells = self.matrix.shape
        self.report = _checked("report", report, (None, cells))
        bins = len(self.report)
        if max(reco, cells) > MOST_SIZE or bins * cells * min(reco, cells) ** 2 > MOST_WORK:
            raise InputError(
                f"{bins} bins, {cells} cells and {reco} reco bins are too many for strict bounds, which take "
                f"{MOST_SIZE} cells or reco bins, and bins * cells * min(cells, reco bins)^2 up to {MOST_WORK:.0e}: "
                "merge some"
            )
        self.counts = _checked("counts", counts, (reco,))
        self.background = _checked("background", background, (reco,))
        self.dispersion = _checked("dispersion", dispersion, (reco,), default=1)
        self.extra_variance = _checked("extra_variance", extra_variance, (reco,))
        if covariance is not None and np.ndim(covariance) == 1:
            covariance = np.diag(covariance)
        self.covariance = None if covariance is None else _checked("covariance", covariance, (reco, reco))
        self.shifts = _checked("shifts", shifts, (None, reco))
        self.proportional = _checked("proportional", proportional, (len(self.shifts),), default=1) != 0
        self.widths = _checked("widths", widths, (cells,), default=1)
        self.runs = tuple(np.asarray(run, dtype=int) for run in runs)
        in_runs = np.concatenate([[], *self.runs])
        if np.isin(np.arange(cells), in_runs).sum() < len(in_runs):
            raise InputError(f"runs must hold cells from 0 to {cells - 1}, each at most once")

    def interval(self, level: float = ONE_SIGMA) -> tuple[Float[np.ndarray, " bin"], Float[np.ndarray, " bin"]]:
        """The ends of each bin's interval at a confidence level.

        Each bin is covered on its own, not all at once. The upper end is infinite if the bin may hold unseen events.
        """
        z = sigmas(level)
        above, below = np.split(self._weights, 2)
        values = self.report @ self.best()
        low = -self._limit(below, -values, z)
        high = self._limit(above, values, z)
        unbounded = self._per_shape(self.report)[:, ~self._seen].any(axis=1)
        return np.maximum(low, 0), np.where(unbounded, np.inf, high)

    def best(self) -> Float[np.ndarray, " cell"]:
        """The cells of greatest likelihood that obey the assumption. They are not smoothed, and rarely unique."""
        cells = np.zeros(len(self.widths))
        cells[self._seen] = self._best.amounts
        for run in self.runs:
            cells[run] = np.cumsum(cells[run][::-1])[::-1] * self.widths[run]
        return cells

    def goodness(self) -> Goodness:
        """Whether any spectrum that obeys the assumption describes the counts.

        The best fit's deviance is at most the truth's, which is chi-squared with one degree of freedom per reco bin.
        """
        fit = self._best
        if self.covariance is None:
            expected = (fit.expected + self._offset) / self.dispersion
            deviance = 2 * special.kl_div((self.counts + self._offset) / self.dispersion, expected).sum()
            # A Poisson deviance has a mean of at most 1.17, and below 1 + 0.3 / expected.
            dof = np.minimum(1.17, 1 + 0.3 / expected).sum()
        else:
            deviance = np.sum(linalg.solve_triangular(self._root, self.counts - fit.expected, lower=True) ** 2)
            dof = len(self.counts)
        deviance = max(deviance, 0) + fit.nuisances @ fit.nuisances
        return Goodness.of(Deviance(np.asarray(deviance), dof, 2 * dof, dof), 0.0)

    def _per_shape(self, rows: Float[np.ndarray, "row cell"]) -> Float[np.ndarray, "row cell"]:
        """`rows` applied to the shapes whose non-negative sums are the allowed spectra.

        A shape is a single cell or, in a run, a unit density from the run's start to that cell.
        """
        rows = rows.copy()
        for run in self.runs:
            rows[:, run] = np.cumsum(rows[:, run] * self.widths[run], axis=1)
        return rows

    @memoized
    def _seen(self) -> Bool[np.ndarray, " cell"]:
        efficiency = self.matrix.sum(axis=0, keepdims=True)
        return self._per_shape(1.0 * (efficiency > UNSEEN * efficiency.max()))[0] > 0

    @memoized
    def _folded(self) -> Float[np.ndarray, "reco shape"]:
        return self._per_shape(self.matrix)[:, self._seen]

    @memoized
    def _root(self) -> Float[np.ndarray, "reco reco"]:
        return np.linalg.cholesky(self.covariance + np.diag(self.extra_variance))

    @property
    def _offset(self) -> Float[np.ndarray, " reco"]:
        """Added to counts and their mean, it gives a Poisson term the extra variance, and keeps it off zero."""
        return self.extra_variance / self.dispersion + FIT_TOLERANCE * self.dispersion

    @memoized
    def _best(self) -> _Fit:
        return self._fit(FIT_TOLERANCE)

    def _fit(self, barrier: float) -> _Fit:
        """The maximum of the log-likelihood plus `barrier * sum(log(amounts))`."""
        shapes = self._folded.shape[1]
        design = np.hstack([self._folded, self.shifts.T])
        rows = np.eye(shapes, design.shape[1])
        floors = np.zeros(shapes)
        weights = np.full(shapes, barrier)
        hessian = np.diag(1 - rows.sum(axis=0))
        if self.covariance is None:
            slope = (1 / self.dispersion) @ design
            rows = np.vstack([rows, design])
            floors = np.append(floors, -self.background - self._offset)
            weights = np.append(weights, (self.counts + self._offset) / self.dispersion)
            scale = np.sum(self.counts + self.dispersion)
        else:
            weighted = linalg.cho_solve((self._root, True), design)
            slope = (self.background - self.counts) @ weighted
            hessian += design.T @ weighted
            scale = np.sum(np.abs(self.counts - self.background) + np.diag(self._root))
        start = np.append(scale / shapes / self._folded.sum(axis=0), np.zeros(len(self.shifts)))[None]
        first = np.abs(start * (slope + start @ hessian)).mean(axis=1)
        (point,), converged = minimize(
            lambda u: (slope + u @ hessian, hessian, weights[None]), rows, floors[None], start, first
        )
        _warn_unless(converged)
        return _Fit(point[:shapes], design @ point + self.background, point[shapes:])

    @memoized
    def _pilot(self) -> tuple[Float[np.ndarray, " reco"], Float[np.ndarray, "reco reco"]]:
        """The signal that the weights are chosen for, and the Cholesky factor of its counts' covariance."""
        fit = self._fit(PILOT_BARRIER)
        # One more count, since a Poisson limit lies about that far above an empty bin.
        poisson = self.dispersion * (np.maximum(fit.expected, 0) + self.dispersion)
        noise = np.diag(np.sqrt(poisson + self.extra_variance)) if self.covariance is None else self._root
        root = np.linalg.qr(np.vstack([noise.T, self.shifts])).R.T
        errors = np.linalg.norm(root, axis=1)
        directions = self._folded / errors[:, None]
        directions /= np.linalg.norm(directions, axis=0)
        # Shapes that the detector confuses share one lift.
        overlaps = directions.sum(axis=1) @ directions
        return self._folded @ fit.amounts + PILOT_LIFT * errors * (directions @ (1 / overlaps)), root

    @memoized
    def _weights(self) -> Float[np.ndarray, "end reco"]:
        """For each row of `report`, and then of `-report`, weights that fold back to at least that row."""
        floors = self._per_shape(np.vstack([self.report, -self.report]))[:, self._seen]
        weights = np.zeros((len(floors), len(self.counts)))
        ends = np.flatnonzero(floors.any(axis=1))
        size = max(BATCH_ENTRIES // (floors.shape[1] * min(self._folded.shape)), 1)
        for first in range(0, len(ends), size):
            batch = ends[first : first + size]
            weights[batch] = _tightest(self._folded, floors[batch], *self._pilot)
        # The certificate: whatever the solver returned, raise it until it folds back high enough despite rounding.
        rounding = np.finfo(float).eps * np.abs(weights) @ self._folded
        shortfall = (floors - weights @ self._folded + rounding) / self._folded.sum(axis=0)
        return weights + np.maximum(shortfall.max(axis=1, keepdims=True), 0)

    def _limit(
        self, weights: Float[np.ndarray, "bin reco"], least: Float[np.ndarray, " bin"], z: float
    ) -> Float[np.ndarray, " bin"]:
        """Upper limits on the weighted signal: its estimate, or `least` if that is more, plus `z` errors."""
        if self.covariance is None:
            up = _poisson_margin(np.maximum(weights, 0), self.counts, self.dispersion, z)
            down = _poisson_margin(np.maximum(-weights, 0), self.counts, self.dispersion, -z)
            squares = up**2 + down**2 + z**2 * weights**2 @ self.extra_variance
        else:
            squares = z**2 * np.sum((weights @ self._root) ** 2, axis=1)
        estimate = np.maximum(weights @ (self.counts - self.background), least)
        shifted = (z * weights @ self.shifts.T) ** 2
        growing = shifted @ self.proportional
        # A shift that grows with the signal is larger at an upper end, by 1 / (1 - its share); at most double it.
        share = np.sqrt(growing) / np.where(estimate > 0, estimate, np.inf)
        growing /= (1 - np.minimum(share, 0.5)) ** 2
        return estimate + np.sqrt(squares + growing + shifted @ ~self.proportional)


def _tightest(
    folded: Float[np.ndarray, "reco shape"],
    floors: Float[np.ndarray, "end shape"],
    signal: Float[np.ndarray, " reco"],
    root: Float[np.ndarray, "reco reco"],
) -> Float[np.ndarray, "end reco"]:
    """The weights w with `w @ folded >= floors` and the least expected limit, `w @ signal + z |w @ root|`."""
    basis, whitened = np.linalg.qr(linalg.solve_triangular(root, folded, lower=True))
    slope = linalg.solve_triangular(root, signal, lower=True) @ basis
    # A nearly unseen cell permits huge weights in a lower bound. Raising a floor is always safe.
    efficiency = folded.sum(axis=0)
    usual = np.sum(floors**2, axis=1) / (np.abs(floors) @ efficiency)
    floors = np.maximum(floors, -WEIGHT_RANGE * np.outer(usual, efficiency))
    # In units of the error that a bin would have if nothing else were unknown.
    unit = np.sum(floors**2, axis=1, keepdims=True) / np.linalg.norm(floors @ whitened.T, axis=1, keepdims=True)
    floors = floors / unit
    shapes = floors.shape[1]

    def derivatives(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # The added unit rounds off the norm's tip. The Hessian is an upper bound, which needs no line search.
        error = np.sqrt(1 + np.sum(points**2, axis=1, keepdims=True))
        curvature = DESIGN_SIGMAS / error
        return slope + curvature * points, curvature[..., None] * np.eye(len(slope)), BOUND_TOLERANCE * error / shapes

    # Equal weights obey every constraint, if they are large enough.
    start = 2 * np.max(np.abs(floors) / efficiency, axis=1, keepdims=True) * (root.sum(axis=0) @ basis)
    first = (start @ slope + np.linalg.norm(start, axis=1)) / shapes
    points, converged = minimize(derivatives, whitened.T, floors, start, first)
    _warn_unless(converged)
    return unit * linalg.solve_triangular(root.T, basis @ points.T).T


def _poisson_margin(
    weights: Float[np.ndarray, "bin reco"],
    counts: Float[np.ndarray, " reco"],
    dispersion: Float[np.ndarray, " reco"],
    z: float,
) -> Float[np.ndarray, " bin"]:
    """How far the limit at `z` sigma lies from a sum of counts with non-negative weights.

    The limit is a quantile of the gamma distribution with the sum's mean and variance; an upper one first adds one
    count of the greatest weight (Fay and Feuer, Stat. Med. 16 (1997) 791). For equal weights it is Garwood's.
    """
    total = weights @ counts
    added = np.max(weights * dispersion, axis=1) * (z > 0)
    variance = weights**2 @ (dispersion * counts) + added**2
    mean = total + added
    scale = ratio(variance, mean)
    quantile = special.gammainccinv if z > 0 else special.gammaincinv
    return np.where(variance > 0, scale * quantile(ratio(mean, scale), special.ndtr(-abs(z))) - total, 0)


def _warn_unless(converged: Bool[np.ndarray, " problem"]) -> None:
    if not converged.all():
        warn("the search for strict bounds stopped early: they hold, but may be wider than they need be")


def _checked(name: str, value: ArrayLike | None, shape: tuple[int | None, ...], default: float = 0.0) -> np.ndarray:
    if value is None:
        return np.full([size or 0 for size in shape], default, float)
    return np.asarray(as_floats(name, value, shape))
