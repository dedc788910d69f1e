"""Turns the recipes of `prior_family` into Gaussian priors on the true bins of a response."""

import functools
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, namespace, replace
from jaxunfold.detector.binning import Binning, Grid
from jaxunfold.detector.response import Response
from jaxunfold.methods.unfold.prior_family import UNSMOOTHED, Recipe, Reference, Shape, affordable
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.regularizers.differences import species

FEWEST_BINS_TO_SMOOTH = 4
# Standard deviations of ln(f / reference): of its level, and of its change from end to end.
TREND = {Reference.SIMULATED: (3.0, 3.0), Reference.RESHAPED: (3.0, 3.0), Reference.FLAT: (5.0, 12.0)}
# A reshaped reference is raised to a power near 1, and moved by a share of the range.
POWER_SPREAD, SHIFT_SPREAD, LARGEST_RESHAPING = 0.3, 0.04, 10.0
UNSIMULATED_VARIANCE = 4.0
# In the logarithm, below the reference's largest bin.
DEEPEST_REFERENCE, OFFSET_DEPTH = 100.0, 200.0


class LogGaussian(Regularizer):
    """A normal prior on ln f about `log_reference`, with the covariance `tau` / `precision`.

    `root.T @ root` is `precision`. `floor` lies far below any bin, and only sets the origin of x.
    """

    tau: Array
    log_reference: Array
    root: Array
    precision: Array
    floor: Array
    description: str = eqx.field(static=True, default="")

    strength: ClassVar[str | None] = "tau"
    power: ClassVar[int] = -1
    convex: ClassVar[bool] = True

    @property
    def offset(self) -> Array:
        return self.floor

    def penalty(self, f: Array) -> Array:
        return self.penalty_at(jnp.log1p(f / self.floor))

    def penalty_at(self, x: Array) -> Array:
        whitened = (self.root * (x + jnp.log(self.floor) - self.log_reference)).sum(axis=-1)
        return jnp.sum(whitened**2) / (2 * self.tau)

    def hessian_at(self, x: Array) -> Array:
        return self.precision / self.tau

    def numbers(self) -> dict[str, Array]:
        return {"tau": self.tau}

    def describe(self) -> str:
        return f"{self.description}; tau = {self.tau:.4g}"

    def for_events(self, events: Array) -> "LogGaussian":
        """This prior, whose reference gives one measured event, scaled to give `events`."""
        shifted = self.log_reference + namespace(events).log(events)
        return replace(self, log_reference=shifted, floor=self.floor * events)


class Family(NamedTuple):
    """Priors stacked along a first axis, with the logarithms of their weights and normalisations."""

    priors: LogGaussian
    log_weights: Array
    log_normalisations: Array


class _Axis(NamedTuple):
    """Each bin's position from 0 to 1, its width in that coordinate, and the directions of a free slope."""

    positions: np.ndarray
    widths: np.ndarray
    slopes: list[np.ndarray]


def _axis(edges: np.ndarray) -> _Axis:
    """Positions are linear in x or in ln(x + c), whichever makes the bins most nearly equal."""
    linear = (edges - edges[0]) / (edges[-1] - edges[0])
    choices = [linear, np.log(edges) if edges[0] > 0 else linear]
    choices += [np.log(linear + c) for c in (1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)]
    unevenness = np.log(np.maximum(np.diff(choices), 1e-300)).std(axis=1)
    best = int(np.argmax(unevenness <= unevenness.min() + 0.02))
    scaled = (choices[best] - choices[best][0]) / np.ptp(choices[best])
    positions, centres = (scaled[1:] + scaled[:-1]) / 2, (linear[1:] + linear[:-1]) / 2
    # A shifted logarithm is only a convenience: an exponential in x must stay free there.
    return _Axis(positions, np.diff(scaled), [positions - 0.5] + [centres - 0.5] * (best > 1))


class _Species:
    """One stretch of true bins that a prior smooths over."""

    def __init__(self, bins: Binning, simulated: Array | None, noise: Array):
        edges = bins.axes if isinstance(bins, Grid) else [np.arange(bins.size + 1.0)]
        axes = [_axis(each) for each in edges if len(each) > 2] or [_axis(edges[0])]
        cells = np.indices([len(axis.widths) for axis in axes]).reshape(len(axes), -1)
        self.size, self.axes, self.cells = bins.size, axes, cells
        self.flat = np.log(math.prod(axis.widths[cell] for axis, cell in zip(axes, cells, strict=True)))
        self.simulated, self.noise = None, noise
        if simulated is not None and simulated.any():
            known = np.flatnonzero(simulated)
            density = np.interp(np.arange(bins.size), known, np.log(simulated[known]) - self.flat[known])
            self.simulated = self.flat + np.maximum(density, density.max() - DEEPEST_REFERENCE)
            self.noise = np.where(simulated > 0, np.minimum(noise, 1.0), UNSIMULATED_VARIANCE)
        self.trend = functools.cache(self._trend)
        self.kernel = functools.cache(self._kernel)

    def log_reference(self, reference: Reference) -> np.ndarray:
        return self.flat if reference is Reference.FLAT or self.simulated is None else self.simulated

    def covariance(self, recipe: Recipe) -> np.ndarray:
        recipe = recipe if self.size >= FEWEST_BINS_TO_SMOOTH else UNSMOOTHED
        reference = Reference.FLAT if self.simulated is None else recipe.reference
        return self.trend(reference) + recipe.amplitude**2 * self.kernel(recipe.shape)

    def _trend(self, reference: Reference) -> np.ndarray:
        level, slope = TREND[reference]
        directions = [np.full(self.size, level)]
        for axis, cell in zip(self.axes, self.cells, strict=True):
            directions += [slope * each[cell] for each in axis.slopes]
        if reference is Reference.RESHAPED:
            density = (self.simulated - self.flat).reshape([len(axis.widths) for axis in self.axes])
            changes = [POWER_SPREAD * density]
            changes += [SHIFT_SPREAD * np.gradient(density, a.positions, axis=k) for k, a in enumerate(self.axes)]
            directions += [np.clip(c.ravel() - c.mean(), -LARGEST_RESHAPING, LARGEST_RESHAPING) for c in changes]
        noise = np.zeros(self.size) if reference is Reference.FLAT else self.noise
        return np.transpose(directions) @ directions + np.diag(noise + 1e-7)

    def _kernel(self, shape: Shape) -> np.ndarray:
        """In several dimensions, half of the variance lies in changes along single axes."""
        correlations, envelopes = [], []
        for axis, cell in zip(self.axes, self.cells, strict=True):
            t = axis.positions
            correlations.append(shape.correlation(abs(t[:, None] - t))[cell][:, cell])
            envelope = shape.envelope(t)[cell]
            envelopes.append(envelope[:, None] * envelope)
        along_one = sum(c * e for c, e in zip(correlations, envelopes, strict=True))
        along_all = math.prod(correlations) * sum(envelopes)
        return (along_one + along_all) / (2 * len(self.axes)) + 1e-5 * np.eye(self.size)


def recipes_for(response: Response) -> list[Recipe]:
    if max(part.size for part in species(response.true_bins)) < FEWEST_BINS_TO_SMOOTH:
        return [UNSMOOTHED]
    return affordable(*response.shape)


def family(response: Response, recipes: list[Recipe]) -> Family:
    """The priors of these recipes, each with a reference that gives one measured event."""
    size, start = response.shape[1], 0
    covariances, references = np.zeros((len(recipes), size, size)), np.zeros((len(recipes), size))
    noise = np.zeros(size) if response.generated_variance is None else response.generated_variance
    for bins in species(response.true_bins):
        own = slice(start, start := start + bins.size)
        part = _Species(bins, None if response.simulated is None else response.simulated[own], noise[own])
        for k, recipe in enumerate(recipes):
            covariances[k, own, own] = part.covariance(recipe)
            references[k, own] = part.log_reference(recipe.reference)
    references -= np.log(np.exp(references) @ response.efficiency)[:, None]
    roots = np.linalg.inv(np.linalg.cholesky(covariances))
    ones = np.ones(len(recipes))
    floor = np.exp(references.max() - OFFSET_DEPTH)
    priors = LogGaussian(ones, references, roots, roots.swapaxes(1, 2) @ roots, floor * ones)
    normalisations = np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
    return Family(priors, np.log([recipe.weight for recipe in recipes]), normalisations)


def describe(recipe: Recipe, response: Response) -> str:
    if recipe is UNSMOOTHED:
        return "no smoothing"
    simulated = response.simulated is not None and response.simulated.any()
    reference = recipe.reference if simulated else Reference.FLAT
    return f"{recipe.shape.name}, amplitude {recipe.amplitude:g} in ln f, about {reference.value}"


def member(priors: LogGaussian, index: int, events: float, description: str) -> LogGaussian:
    """One prior of a stack, as a regularizer for counts that hold this many signal events."""
    prior = jax.tree.map(lambda leaf: np.array(leaf[index]), priors)
    return replace(prior.for_events(events), description=description)
