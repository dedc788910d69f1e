"""The result of a scan, and the choice of its best point."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxunfold._core import (
    Array,
    Bool,
    Displayed,
    Float,
    InputError,
    Int,
    Pytree,
    as_floats,
    compiled,
    is_traced,
    memoized,
    warn,
    xp,
)
from jaxunfold.detector import CountsLike, as_values
from jaxunfold.methods.scan import criteria
from jaxunfold.methods.scan.grid import LONGEST_PATH, fetched, fit_grid
from jaxunfold.model import Experiment, Model, Problem, weighted
from jaxunfold.results import Fit
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.implicit import minimum
from jaxunfold.solver.newton import Status
from jaxunfold.solver.random import generator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CRITERIA = (*criteria.SCORES, "l_curve", "knee", "chi2")
# A knee always lies inside the scan, and means something only if the scan reaches this factor past it.
KNEE_MARGIN = 5.0
# The toys of a truth are scanned in parts of 80 MB.
NUMBERS_AT_ONCE = 10**7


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
    """Fits on a grid of the regularizer's fields, as `scan` returns them.

    The arrays have an axis for each scanned field, in the order given. Those of `scan_each` have one more in front,
    for the rows of counts. `best` and `at` give a whole `Fit` at one point.

    Attributes:
        values: the spectrum at each point, with the bins along the last axis.
        errors: those of `values`. They are computed on first use.
        params: the model's own parameters at each point.
        deviance: twice the objective without the penalty, at each point.
        penalty: the regularizer's part of the objective, at each point.
        status: how each fit ended, as in a `Fit`.
        model: the model that was scanned.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
        >>> print(scan.values.shape, scan.converged)
        (3, 2) [ True  True  True]
    """

    model: Model
    experiment: Experiment
    names: tuple[str, ...] = eqx.field(static=True)
    axes: tuple[Array, ...]
    # On a GPU these two stay there until `params` and `values` are read.
    held_params: Float[Array, "... parameter"]
    status: Int[Array, ...]
    held_values: Float[Array, "... bin"]
    deviance: Float[Array, ...]
    penalty: Float[Array, ...]

    @memoized
    def params(self) -> Array:
        return fetched(self.held_params)

    @memoized
    def values(self) -> Array:
        return fetched(self.held_values)

    @property
    def _rows(self) -> Float[Array, "fit parameter"]:
        return self.held_params.reshape(self.status.size, -1)

    @property
    def grid(self) -> dict[str, Array]:
        """The values of each scanned field, by name."""
        return dict(zip(self.names, self.axes, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of values of each scanned field."""
        return tuple(axis.shape[-1] for axis in self.axes)

    @property
    def objective(self) -> Array:
        """The minimum at each point, which is `deviance / 2 + penalty`."""
        return self.deviance / 2 + self.penalty

    @property
    def converged(self) -> Bool[Array, ...]:
        """Whether the fit at each point converged."""
        return self.status == Status.CONVERGED.value

    @memoized
    def errors(self) -> Array:
        """The errors of `values`, computed on first use."""
        return self._at_each_point(criteria.errors)

    @property
    def default_criterion(self) -> str:
        """The criterion that is used if you name none, which is usually "marginal_likelihood".

        It is "knee" for `ShapedSplines`, which the marginal likelihood smooths too much, and for models that are too
        large for a Hessian. A sum of penalties that has no marginal likelihood gets "cross_validation".
        """
        if self.model.spectrum.shape_names or self.model.hessian_free:
            return "knee"
        return "marginal_likelihood" if self._has_evidence else "cross_validation"

    @property
    def _has_evidence(self) -> bool:
        return self.model.penalizer.has_known_volume(self.model.spectrum.is_binned)

    def _at_each_point(self, function: Callable[[Problem, Array], Array]) -> Array:
        if self.model.hessian_free and function is not criteria.l_curve:
            raise InputError('this model is too large for a Hessian: choose its strength by "knee" or "l_curve"')
        lead = self.status.shape[: self.status.ndim - len(self.axes)]
        place = np.unravel_index(np.arange(self.status.size), self.status.shape)
        rows = (place[0] if lead else None, self._fields(place[len(lead) :]), self._rows)
        lanes = lanes_for(self.model.floats_per_fit)
        shared = (Partial(function), self.model.bare, self.experiment)
        # As many points in a call as the scan had, or on many cores all would wait for Python.
        found = map_batched(_at_point, shared, rows, lanes=lanes, rounds=LONGEST_PATH, progress=function.__name__)
        return found.reshape(*self.status.shape, *found.shape[1:])

    @memoized
    def _l_curve_points(self) -> Float[Array, "... 4"]:
        points = self._at_each_point(criteria.l_curve)
        return xp.where(self.converged[..., None], points, np.nan)

    def _strength_axis(self, criterion: str) -> int:
        """Counted from the end."""
        if (strength := self.model.penalizer.strength) not in self.names:
            raise InputError(f'the criterion "{criterion}" needs a scan over the strength, {strength}')
        return self.names.index(strength) - len(self.names)

    def _fields(self, place: tuple[Array, ...]) -> dict[str, Array]:
        return {name: xp.take(axis, at) for name, axis, at in zip(self.names, self.axes, place, strict=True)}

    def criterion(self, name: str | None = None, **options: Any) -> Array:
        """Score each point of the scan. Lower is better, and a failed fit has NaN.

        | Criterion | Is lowest at |
        |---|---|
        | "marginal_likelihood" | The greatest evidence in Laplace's approximation, with the penalty as the prior |
        | "knee" | The knee of the L-curve, with both axes scaled to the scan's range. Scan well past it on both sides |
        | "l_curve" | The greatest curvature of the L-curve, from exact derivatives |
        | "cross_validation" | The best prediction of each reco bin from the others, from one Newton step |
        | "global_correlation" | The least mean global correlation of the propagated covariance, as in TUnfold |
        | "chi2" | The least chi2 to a truth, averaged over toys; see `against`. It rewards large errors |

        "l_curve" is the choice of Gaponenko, arXiv:1906.07918. Its corner moves with the number of reco bins, because
        noise adds a constant to the misfit; "knee" takes that constant off. Both need a scan over the strength, and
        they are the only criteria for a model that is too large for a Hessian.

        Args:
            name: one of the table; by default `default_criterion`.
            **options: for "chi2" only, those of `against`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> print(scan.criterion("marginal_likelihood").round(1))
            [ 3.3 -0.4  1.4]
        """
        name = self._named(name)
        if name == "chi2":
            study = self.against(**options)
            scores: Array = np.where(study.failures > 0, np.nan, study.chi2)
        elif options:
            raise InputError(f'{", ".join(options)} can be given only with the criterion "chi2"')
        elif name == "marginal_likelihood" and not self._has_evidence:
            raise InputError(
                "this sum cannot be normalised as a prior, so it has no marginal likelihood and its strength cannot "
                "be sampled: that needs free bins, and Tikhonov or LogTikhonov terms that differ only in tau, order, "
                'ends and place. Choose by "cross_validation"'
            )
        elif name == "knee":
            scores = self._knee()
        elif name == "l_curve":
            scores = -self._l_curve_points[..., 2]
        else:
            scores = self._at_each_point(criteria.SCORES[name])
        return xp.where(self.converged, scores, np.nan)

    def _knee(self) -> Array:
        regularizer = self.model.penalizer
        axis = self._strength_axis("knee")
        roughness = self.penalty / self.axes[axis].reshape(-1, *[1] * (-1 - axis)) ** regularizer.power
        if regularizer.knee_on_l_curve:
            roughness = regularizer.l_curve_height(roughness)
        misfit, roughness = (xp.where(self.converged, z, np.nan) for z in (self.deviance / 2, roughness))
        return criteria.knee(misfit, roughness, self.model.spectrum.size, axis)

    def _named(self, name: str | None) -> str:
        def plain(text: object) -> str:
            return "".join(filter(str.isalnum, str(text).lower()))

        for known in CRITERIA:
            if plain(known) == plain(name or self.default_criterion):
                return known
        raise InputError(f"criterion must be one of {', '.join(CRITERIA)}, not {name!r}")

    def against(self, truth: CountsLike | None = None, toys: int = 50, seed: int = 0) -> TruthStudy:
        r"""Repeat the scan on toys of a known truth, to see the bias and the coverage at each point.

        $$
        \chi^2 = \sum_j \left(\frac{f_j - t_j}{\sigma_j}\right)^2
        $$

        Here f is the values, sigma their errors and t the truth. This chi2 rewards large errors, so read it together
        with the bias and the coverage.

        Args:
            truth: the events in each true bin. By default the simulated spectrum, scaled to the data.
            toys: their number. With 0, the scan's own fits are compared with the truth.
            seed: that of the toys.

        Returns:
            A named tuple with `chi2`, `bias`, `coverage` and `failures` at each point. The first three are means over
                the toys that converged, and `failures` counts the others. `bias` is values - truth for each bin, and
                `coverage` is how often that lies within one error.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> print(scan.against([100, 200], toys=0).bias[0].round())
            [ 44. -45.]
        """
        if self.experiment.is_stacked or is_traced(self):
            raise InputError('the criterion "chi2" needs one concrete scan')
        truth = self._truth(truth)
        if toys != int(toys) or toys < 0:
            raise InputError(f"toys must be a whole number, zero or more, not {toys!r}")
        sums = [_sums(each, truth) for each in (self._toy_scans(truth, int(toys), seed) if toys else [self])]
        chi2, bias, covered, good = (sum(parts) for parts in zip(*sums, strict=True))
        number = np.where(good > 0, good, np.nan)
        return TruthStudy(
            chi2 / number, bias / number[..., None], covered / number[..., None], np.asarray(max(toys, 1) - good)
        )

    def _truth(self, truth: CountsLike | None) -> Array:
        response = self.model.response
        if truth is not None:
            return as_values("truth", truth, response.true_bins, nonnegative=True)
        if response.simulated is None:
            raise InputError('the criterion "chi2" needs truth=..., or a response with a simulated spectrum')
        background = self.model.fold(0 * response.simulated).sum()
        signal = max(self.experiment.measured.counts.sum() - background, 0)
        return response.simulated * signal / (self.model.fold(response.simulated).sum() - background)

    def _toy_scans(self, truth: Array, toys: int, seed: int) -> Iterator[Scan]:
        model = self.model
        random = generator(seed)
        weights = self.experiment.event_weights(model)
        counts = weighted(model.likelihood.draw(random, model.fold(truth) / weights, toys), weights)
        off = None if model.off is None else random.poisson(model.off.counts, counts.shape)
        experiments = Experiment.stacked(model, counts, off)
        at_once = max(NUMBERS_AT_ONCE // self.held_values.size, 1)
        for start in range(0, toys, at_once):
            some = experiments.pick(slice(start, start + at_once))
            points = fit_grid(model, some, self.grid, True, None)
            yield Scan(model=model, experiment=some, names=self.names, axes=self.axes, **points)

    def l_curve(self) -> LCurve:
        """The L-curve of a scan over the strength alone: the roughness of the spectrum against its misfit.

        Returns:
            A named tuple with `x`, `y` and `curvature` at each of its `strengths`. `x` is ln(misfit), and `y` is
                ln(roughness), or -ln(entropy) for `MaxEnt`. `corner` is the strength at the corner, or NaN without one.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> print(scan.l_curve().x.round())
            [  2.  -3. -12.]
        """
        if self.names != (self.model.penalizer.strength,):
            raise InputError("an L-curve needs a scan over the regularizer's strength alone")
        points = self._l_curve_points
        corner = criteria.corner(points, self.axes[0])
        return LCurve(points[..., 0], points[..., 1], points[..., 2], self.axes[0], corner)

    def choices(self, criterion: str | None = None, **options: Any) -> Float[Array, ...]:
        """`criterion`, with NaN for the points that `best` passes over."""
        name = self._named(criterion)
        scores = self.criterion(name, **options)
        if name != "l_curve":
            return scores
        axis = self._strength_axis(name)
        corners = criteria.corners(self._l_curve_points, self.axes[axis], axis)
        return xp.where(corners, scores, np.nan)

    def best(self, criterion: str | None = None, **options: Any) -> Fit:
        """The fit at the point where a criterion is lowest.

        Failed fits are never chosen. The errors leave out the uncertainty of the strength; `sample` with `strength=`
        includes it.

        - A best point on the grid's edge gives a warning, and so does a knee within a factor of 5 of it.
        - In a scan of the strength alone, the corner of "l_curve" is refined between the points.
        - Where the penalty has moved the fit by less than a tenth of a standard deviation, a sharp turn of the L-curve
          is its unregularised tip, and no corner. If there is no other, "l_curve" warns and takes the knee.

        Args:
            criterion: a name from the table of `criterion`; by default `default_criterion`.
            **options: for "chi2" only, those of `against`.

        Returns:
            A `Fit`, whose `model` holds the chosen fields. After `scan_each` it is a batch, and nothing warns.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> print(scan.best().model.regularizer.tau)
            10000.0
        """
        name = self._named(criterion)
        scores = self.choices(name, **options)
        grid_axes = tuple(range(-len(self.axes), 0))
        lead = scores.shape[: -len(self.axes)]
        cornerless = xp.isnan(scores).all(axis=grid_axes, keepdims=True) & (name == "l_curve")
        if name == "l_curve":
            scores = xp.where(cornerless, self._knee(), scores)
        flat = xp.where(xp.isnan(scores), np.inf, scores).reshape(*lead, -1)
        index = flat.argmin(axis=-1)
        place = xp.unravel_index(index, self.shape)
        fields = self._fields(place)
        if not is_traced(scores) and not lead:
            self._check_choice(name, scores, place, cornerless.any())
        if name == "l_curve" and len(self.names) == 1:
            corner = criteria.corner(self._l_curve_points, self.axes[0])
            fields = {self.names[0]: xp.where(xp.isnan(corner), fields[self.names[0]], corner)}
        return self._fit(fields, index, xp.isfinite(flat.min(axis=-1)))

    def at(self, **fields: float) -> Fit:
        """The fit at values of the scanned fields that you choose.

        They need not lie on the grid: the model is fitted there, starting from the nearest point.

        Args:
            **fields: one value for each scanned field.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> print(scan.at(tau=1e3).values.round())
            [121. 176.]
        """
        if set(fields) != set(self.names):
            raise InputError(f"at needs one value for each of {', '.join(self.names)}, but got {list(fields)}")
        check = self.model.penalizer.check
        numbers = {name: check(name, as_floats(name, fields[name], ())) for name in self.names}
        index = 0
        for name, axis in self.grid.items():
            index = index * len(axis) + xp.abs(axis - numbers[name]).argmin()
        found = np.ones(self.status.shape[: -len(self.axes)], bool)
        return self._fit({name: found * value for name, value in numbers.items()}, index, found)

    def _fit(self, fields: dict[str, Array], index: Array | int, found: Array) -> Fit:
        """From the point at this flat `index` of each grid. A fit is marked as failed unless its point was `found`."""
        firsts = np.arange(0, self.status.size, math.prod(self.shape)).reshape(found.shape)
        start = fetched(xp.take(self._rows, firsts + index, axis=0, mode="clip"))
        row = (self.experiment._replace(fields=fields), start, found)
        if start.ndim > 1:
            lanes = lanes_for(self.model.floats_per_fit)
            return map_batched(_refit, self.model.bare, row, lanes=lanes).labelled(self.model, row[0])
        return _refit(self.model.bare, row).labelled(self.model.with_numbers(fields), self.experiment).checked()

    def _check_choice(self, name: str, scores: Array, place: tuple[Array, ...], cornerless: bool) -> None:
        if not np.isfinite(scores).any():
            raise InputError(f"the scan has no best point: every fit failed, or has no {name}")
        if cornerless:
            warn("the L-curve has no corner inside the scan, so its knee is taken: widen it, or use another criterion")
            return
        for axis, (field, values) in enumerate(self.grid.items()):
            is_strength = field == self.model.penalizer.strength
            line = (*place[:axis], slice(None), *place[axis + 1 :])
            usable = self.converged[line] if name == "l_curve" else np.isfinite(scores[line])
            chosen = values[place[axis]]
            margin = KNEE_MARGIN if name == "knee" and is_strength else 1
            if np.ptp(values) > 0 and not margin * values[usable].min() < chosen < values[usable].max() / margin:
                warn(f"the {name}'s best {field} = {chosen:.3g} lies at the scan's edge: widen the scan")

    def summary(self) -> dict[str, str]:
        ranges = {name: f"{len(axis)} values, {axis.min():.3g} to {axis.max():.3g}" for name, axis in self.grid.items()}
        fits = f"{self.status.size:,}, of which {np.sum(~self.converged):,} failed"
        return {"regularizer": type(self.model.regularizer).__name__, **ranges, "fits": fits}

    def plot(self, criterion: str | None = None, **options: Any) -> Axes:
        """Draw a criterion as a line or a heat map with `ju.plot.scan`, and return the axes.

        Args:
            criterion: a name from the table of `criterion`; by default `default_criterion`.
            **options: those of `ju.plot.scan`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> ax = scan.plot()
        """
        from jaxunfold.plot import scan

        return scan(self, criterion, **options)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the whole scan with `ju.save`, so that `ju.load` gives it back.

        Args:
            path: the file to write.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
            >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
            >>> scan.save("scan.npz")
        """
        from jaxunfold.io.storage import save

        save(self, path)


def _at_point(shared: tuple[Callable, Model, Experiment], row: tuple[Array | None, dict[str, Array], Array]) -> Array:
    function, model, experiment = shared
    toy, numbers, x = row
    return function(experiment.pick(toy).problem(model).with_numbers(numbers), x)


@compiled
def _refit(model: Model, row: tuple[Experiment, Array, Array]) -> Fit:
    experiment, start, found = row
    problem = experiment.problem(model)
    x, status, _ = minimum(problem, start, warm=True)
    return Fit.at(problem, x, jnp.where(found, status, Status.NOT_FINITE))


def _sums(scan: Scan, truth: Array) -> tuple[Array, ...]:
    """Over any toys that converged: chi2, deviations, covered bins, and their number."""
    deviation = scan.values - truth
    pulls = np.divide(deviation, scan.errors, out=np.zeros_like(deviation), where=scan.errors != 0)
    good = scan.converged & np.isfinite(pulls).all(axis=-1)
    deviation, pulls, covered = (np.where(good[..., None], each, 0) for each in (deviation, pulls, abs(pulls) <= 1))
    toys = tuple(range(scan.status.ndim - len(scan.axes)))
    return tuple(each.sum(axis=toys) for each in ((pulls**2).sum(axis=-1), deviation, covered, good))
