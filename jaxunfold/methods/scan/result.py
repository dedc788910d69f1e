"""The result of a scan, and the choice of its best point."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, is_traced, memoized, namespace, to_host
from jaxunfold._core.compiling import compiled
from jaxunfold._core.display import Displayed
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.measured import as_measured
from jaxunfold.errors import InputError, warn
from jaxunfold.methods.fit import checked
from jaxunfold.methods.scan import criteria
from jaxunfold.methods.scan.paths import fit_grid
from jaxunfold.model.backgrounds import OffRegion
from jaxunfold.model.model import Model
from jaxunfold.model.regularizers.maxent import MaxEnt
from jaxunfold.model.spectra.smooth import SmoothSpectrum
from jaxunfold.model.trial import Trial, lanes_of
from jaxunfold.results.fit import Fit
from jaxunfold.results.outcome import Outcome, outcome
from jaxunfold.solver.batching import map_batched
from jaxunfold.solver.newton import Status, minimize
from jaxunfold.solver.optimum import implicit

CRITERIA = (*criteria.SCORES, "knee", "chi2")
KNEE_MARGIN = 5.0
_NUMBERS_AT_ONCE = 10**7


class LCurve(NamedTuple):
    """Along the scan's strengths. `corner` is the strength of greatest curvature, or NaN without one."""

    x: Array
    y: Array
    curvature: Array
    strengths: Array
    corner: Array


class TruthStudy(NamedTuple):
    """Means over the toys that converged, at each point of a scan. `bias` and `coverage` are per bin."""

    chi2: Array
    bias: Array
    coverage: Array
    failures: Array


class Scan(Displayed, Pytree):
    """Fits on a grid. `values`, `objective`, `deviance`, `penalty` and `converged` have an axis per field."""

    model: Model
    trial: Trial
    names: tuple[str, ...] = eqx.field(static=True)
    axes: tuple[Array, ...]
    params: Array
    status: Array
    values: Array
    deviance: Array
    penalty: Array

    @property
    def grid(self) -> dict[str, Array]:
        return dict(zip(self.names, self.axes, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.shape[-1] for axis in self.axes)

    @property
    def objective(self) -> Array:
        return self.deviance / 2 + self.penalty

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @memoized
    def errors(self) -> Array:
        """The errors of `values`, computed on first use."""
        return self._at_each_point(criteria.errors)

    @property
    def default_criterion(self) -> str:
        """What `best()` uses: the marginal likelihood, or "knee" where that oversmooths or costs too much."""
        spectrum = self.model.spectrum
        shaped = isinstance(spectrum, SmoothSpectrum) and len(spectrum.shape_indices) > 0
        return "knee" if shaped or self.model.hessian_free else "marginal_likelihood"

    def _at_each_point(self, function: Callable) -> Array:
        if self.model.hessian_free and function not in (criteria.l_curve, criteria.l_curve_score):
            raise InputError('this model is too large for a Hessian: choose its strength by "knee" or "l_curve"')
        lead = self.status.shape[: self.status.ndim - len(self.axes)]
        place = np.unravel_index(np.arange(self.status.size), self.status.shape)
        rows = (
            place[0] if lead else None,
            self._fields(place[len(lead) :]),
            self.params.reshape(self.status.size, -1),
        )
        shared, lanes = (self.model.bare(), self.trial), lanes_of(self.model)
        found = map_batched(_at_point(function), shared, rows, lanes=lanes, rounds=8, progress=function.__name__)
        return found.reshape(*self.status.shape, *found.shape[1:])

    def _fields(self, place: tuple[Array, ...]) -> dict[str, Array]:
        xp = namespace(self.axes, place)
        return {name: xp.asarray(axis)[at] for name, axis, at in zip(self.names, self.axes, place, strict=True)}

    def criterion(self, name: str | None = None, **options: Any) -> Array:
        """A score for each point: lower is better, and a failed fit has NaN.

        "marginal_likelihood", "cross_validation", "global_correlation" (its mean), "l_curve" (minus the
        curvature), "knee" (of the L-curve with both axes scaled to the scan's range), or "chi2" to a truth,
        with the options of `against`.
        """
        name = self._named(name)
        if name == "chi2":
            study = self.against(**options)
            scores = np.where(study.failures > 0, np.nan, study.chi2)
        elif options:
            raise InputError(f'{", ".join(options)} can be given only with the criterion "chi2"')
        elif name == "knee":
            scores = self._knee()
        else:
            scores = self._at_each_point(criteria.SCORES[name])
        return namespace(scores, self.status).where(self.converged, scores, np.nan)

    def _knee(self) -> Array:
        regularizer, xp = self.model.penalizer, namespace(self)
        if regularizer.strength not in self.names:
            raise InputError('the criterion "knee" needs a scan over the strength')
        axis = self.names.index(regularizer.strength) - len(self.names)
        roughness = self.penalty / self.axes[axis].reshape(-1, *[1] * (-1 - axis)) ** regularizer.power
        if not isinstance(regularizer, MaxEnt):
            roughness = xp.log(roughness + 1e-300)
        misfit, roughness = (xp.where(self.converged, z, np.nan) for z in (self.deviance / 2, roughness))
        return criteria.knee(misfit, roughness, self.model.spectrum.size, axis)

    def _named(self, name: str | None) -> str:
        def plain(text: Any) -> str:
            return "".join(filter(str.isalnum, str(text).lower()))

        for known in CRITERIA:
            if plain(known) == plain(name or self.default_criterion):
                return known
        raise InputError(f"criterion must be one of {', '.join(CRITERIA)}, not {name!r}")

    def against(self, truth: ArrayLike | None = None, toys: int = 50, seed: int = 0) -> TruthStudy:
        """The sum over bins of ((values - truth) / errors)^2, with bias and 68% coverage, over toys of `truth`.

        `truth` defaults to the simulated spectrum, scaled to the data. With `toys=0` the scan's own
        fits are compared. This chi2 rewards large errors: read it together with the others.
        """
        if self.trial.is_stacked or is_traced(self):
            raise InputError('the criterion "chi2" needs one concrete scan')
        truth = self._truth(truth)
        if toys != int(toys) or toys < 0:
            raise InputError(f"toys must be a whole number, zero or more, not {toys!r}")
        sums = [_sums(each, truth) for each in (self._toy_scans(truth, int(toys), seed) if toys else [self])]
        chi2, bias, covered, good = (sum(parts) for parts in zip(*sums, strict=True))
        number = np.where(good > 0, good, np.nan)
        return TruthStudy(chi2 / number, bias / number[..., None], covered / number[..., None], max(toys, 1) - good)

    def _truth(self, truth: ArrayLike | None) -> Array:
        response = self.model.response
        if truth is not None:
            return as_measured("truth", truth, response.true_bins, nonnegative=True).counts
        if response.simulated is None:
            raise InputError('the criterion "chi2" needs truth=..., or a response with a simulated spectrum')
        background = self.model.fold(0 * response.simulated).sum()
        signal = max(self.trial.measured.counts.sum() - background, 0)
        return response.simulated * signal / (self.model.fold(response.simulated).sum() - background)

    def _toy_scans(self, truth: Array, toys: int, seed: int) -> Any:
        model, random = self.model, np.random.default_rng(seed)
        counts = model.likelihood.draw(random, model.fold(truth), toys)
        off = random.poisson(model.background.counts, counts.shape) if isinstance(model.background, OffRegion) else None
        trials, at_once = Trial.stacked(model, counts, off), max(_NUMBERS_AT_ONCE // self.values.size, 1)
        for start in range(0, toys, at_once):
            some = trials.pick(slice(start, start + at_once))
            points = fit_grid(model, some, self.grid, True, None)
            yield Scan(model=model, trial=some, names=self.names, axes=self.axes, **points._asdict())

    def l_curve(self) -> LCurve:
        """The L-curve of a scan over the strength alone."""
        if self.names != (self.model.penalizer.strength,):
            raise InputError("an L-curve needs a scan over the regularizer's strength alone")
        points = self._at_each_point(criteria.l_curve)
        xp = namespace(points)
        points = xp.where(self.converged[..., None], points, np.nan)
        curvature = criteria.l_curve_curvature(points)
        corner = criteria.peak(self.axes[0], curvature)
        return LCurve(points[..., 0], points[..., 1], curvature, self.axes[0], corner)

    def best(self, criterion: str | None = None, **options: Any) -> Fit:
        """The fit at the lowest point of a `criterion`; the corner of an L-curve is refined between points.

        Failed fits are never chosen. A best point on the grid's edge gives a warning.
        """
        name = self._named(criterion)
        scores = self.criterion(name, **options)
        xp, lead = namespace(scores), scores.shape[: scores.ndim - len(self.axes)]
        flat = xp.where(xp.isnan(scores), np.inf, scores).reshape(*lead, -1)
        index = flat.argmin(axis=-1)
        place = xp.unravel_index(index, self.shape)
        fields = self._fields(place)
        single = xp is np and not lead
        if single:
            self._check_choice(name, scores, place)
        if name == "l_curve" and self.names == (self.model.penalizer.strength,):
            corner = criteria.peak(self.axes[0], -scores)
            fields = {self.names[0]: xp.where(xp.isnan(corner), fields[self.names[0]], corner)}
        params = xp.asarray(self.params).reshape(*lead, math.prod(self.shape), -1)
        start = xp.take_along_axis(params, index[..., None, None], axis=-2)[..., 0, :]
        row = (self.trial._replace(fields=fields), start, xp.isfinite(flat.min(axis=-1)))
        if lead:
            return Fit.of(self.model, row[0], map_batched(_refit, self.model.bare(), row, lanes=lanes_of(self.model)))
        found = to_host(_refit(self.model.bare(), row))
        return checked(Fit.of(self.model.with_regularizer(**fields), self.trial, found))

    def _check_choice(self, name: str, scores: Array, place: tuple[Array, ...]) -> None:
        if not np.isfinite(scores).any():
            raise InputError(f"the scan has no best point: every fit failed, or has no {name}")
        if name == "l_curve" and scores[place] >= 0:
            warn("the L-curve has no corner: choose the strength by another criterion")
            return
        for axis, (field, values) in enumerate(self.grid.items()):
            usable = np.isfinite(scores[(*place[:axis], slice(None), *place[axis + 1 :])])
            chosen = values[place[axis]]
            # A knee always lies inside the scan, and means something only if the scan reaches well past it.
            margin = KNEE_MARGIN if name == "knee" and field == self.model.penalizer.strength else 1
            if np.ptp(values) > 0 and not margin * values[usable].min() < chosen < values[usable].max() / margin:
                what = "the L-curve has no corner inside the scan: its" if name == "l_curve" else f"the {name}'s"
                warn(f"{what} best {field} = {chosen:.3g} lies at the scan's edge, and is no optimum: widen the scan")

    def summary(self) -> dict[str, str]:
        ranges = {name: f"{len(axis)} values, {axis.min():.3g} to {axis.max():.3g}" for name, axis in self.grid.items()}
        fits = f"{self.status.size:,}, of which {np.sum(~self.converged):,} failed"
        return {"regularizer": type(self.model.regularizer).__name__, **ranges, "fits": fits}

    def plot(self, criterion: str | None = None, **options: Any) -> Any:
        """Draw a criterion as a line or a heat map; see `jaxunfold.plot.scan`."""
        from jaxunfold.plot import scan

        return scan(self, criterion, **options)

    def save(self, path: Any) -> None:
        """Write a file that `jaxunfold.load` reads back."""
        from jaxunfold.io.storage import save

        save(self, path)


@functools.cache
def _at_point(function: Callable) -> Callable:
    def at_point(shared: tuple[Model, Trial], row: tuple) -> Array:
        (model, trial), (toy, fields, x) = shared, row
        return function(trial.pick(toy).problem(model).with_regularizer(**fields), x)

    return at_point


@compiled
def _refit(model: Model, row: tuple[Trial, Array, Array]) -> Outcome:
    trial, start, found = row
    problem = trial.problem(model)
    x, status, _ = minimize(*jax.lax.stop_gradient((problem, start)), warm=True)
    return outcome(problem, implicit(problem, x), jax.numpy.where(found, status, Status.NOT_FINITE))


def _sums(scan: Scan, truth: Array) -> tuple[Array, ...]:
    """Over any toys that converged: chi2, deviations, covered bins, and their number."""
    deviation = scan.values - truth
    pulls = np.divide(deviation, scan.errors, out=np.zeros_like(deviation), where=scan.errors != 0)
    good = scan.converged & np.isfinite(pulls).all(axis=-1)
    deviation, pulls, covered = (np.where(good[..., None], each, 0) for each in (deviation, pulls, abs(pulls) <= 1))
    toys = tuple(range(scan.status.ndim - len(scan.axes)))
    return tuple(each.sum(axis=toys) for each in ((pulls**2).sum(axis=-1), deviation, covered, good))
