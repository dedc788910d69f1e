"""The prior of `unfold`: how far the spectrum may lie from the pilot. docs/method.md derives it."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import cholesky, inverse_and_logdet
from jaxunfold._core.objective import add_diagonal, hessian_diagonal
from jaxunfold.methods.unfold.cells import Cells

# The square of a significance counts only above this, two standard deviations, so that noise widens nothing.
NOISE = 4.0
# A cell's window reaches as far as its overlap, smoothed once more, is above this: about nine resolutions.
WINDOW_REACH = 1e-4
# The fixed point of `smooth` settles to a few per cent in so many steps.
EVIDENCE_STEPS = 12


class Resolved(NamedTuple):
    """The constants of `assume="resolved"`. `python -m benchmarks.calibrate` shows what each one trades."""

    # Everything as wide as the resolution is free by so many times what the counts can measure,
    floor: float = 6.0
    # and by so many times more for each standard deviation of a feature nearby, or of any residual.
    growth: float = 3.5
    far_growth: float = 2.0
    # The standard deviations of a line and of an edge, in units of the size that the counts suggest.
    line: float = 12.0
    edge: float = 6.0
    # The standard deviation of the third and fourth polynomial, and that of single cells relative to the floor.
    waves: float = 0.08
    white: float = 0.05


class Smooth(NamedTuple):
    """The constants of `assume="smooth"`, likewise."""

    # The standard deviation that the first band of waves has without evidence, and the factor from band to band.
    waves: float = 0.03
    decay: float = 0.3
    # As how many measured waves that expectation counts.
    weight: float = 0.5
    # The factor on the variances that the evidence gives, for their own uncertainty.
    inflation: float = 1.5
    growth: float = 0.7


class Sight(NamedTuple):
    """The cells as the counts see them.

    Attributes:
        alone: each cell's error, were all others known.
        columns: the response in units of the counts' errors and of `alone`, so that each column has length 1.
        overlap: the cosine of the angle between two columns.
        neighbours: its row sums, which count the cells that the detector confuses.
        residual: the counts less the pilot's, in units of their errors.
    """

    alone: Float[Array, " cell"]
    columns: Float[Array, "reco cell"]
    overlap: Float[Array, "cell cell"]
    neighbours: Float[Array, " cell"]
    residual: Float[Array, " reco"]

    @classmethod
    def of(cls, matrix: Float[Array, "reco cell"], residual: Float[Array, " reco"], variance: Array) -> Sight:
        whitened = jnp.maximum(matrix, 0.0) * lax.rsqrt(variance)[:, None]
        information = (whitened**2).sum(axis=0)
        alone = jnp.where(information > 0, lax.rsqrt(jnp.where(information > 0, information, 1.0)), 0.0)
        columns = whitened * alone
        overlap = columns.T @ columns
        return cls(alone, columns, overlap, jnp.maximum(overlap.sum(axis=1), 1.0), residual * lax.rsqrt(variance))

    @property
    def significance(self) -> Float[Array, " cell"]:
        """Of an excess in each cell, by its matched filter."""
        return self.residual @ self.columns

    def resolved(self, factors: Float[Array, " cell"]) -> Float[Array, "cell cell"]:
        """The covariance that frees what is as wide as the resolution, by `factors` times what can be measured."""
        scale = factors * self.alone / self.neighbours
        return scale[:, None] * self.overlap * scale


class _Features(NamedTuple):
    """The significances less their local mean, which leaves what is about as narrow as the resolution.

    Attributes:
        templates: what a unit significance in each cell adds to `pattern`.
        noise: the variance of `pattern`.
        nearby: the largest square of a significance near each cell, above the noise.
    """

    pattern: Float[Array, " cell"]
    templates: Float[Array, "cell cell"]
    noise: Float[Array, " cell"]
    windows: Float[Array, "cell cell"]
    nearby: Float[Array, " cell"]

    @classmethod
    def of(cls, sight: Sight) -> _Features:
        mean = sight.overlap / sight.neighbours[:, None]
        smoothed = mean @ sight.overlap
        templates = sight.overlap - smoothed
        pattern = sight.significance - mean @ sight.significance
        # A detector that confuses no cells leaves no pattern, and its rounding must not pass for one.
        noise = hessian_diagonal(templates) - (templates * mean).sum(axis=1) + 1e-5
        reach = smoothed / (hessian_diagonal(smoothed) + 1e-300)
        nearby = (jnp.minimum(reach, 1.0) * jnp.maximum(pattern**2 / noise - NOISE / 2, 0.0)[:, None]).max(axis=0)
        return cls(pattern, templates, noise, reach / (reach + WINDOW_REACH), nearby)

    def match(self, shapes: Array | None, windows: Float[Array, "cell shape"]) -> tuple[Array, Array, Array, Array]:
        """Fits each of `shapes`, or each single cell, to the pattern in its window.

        Returns the size, the energy that it explains, all the energy, and that of the noise.
        """
        templates = self.templates if shapes is None else self.templates @ shapes
        rounding = 1e-5 * (1.0 if shapes is None else ((windows * shapes) ** 2).sum(axis=0)) + 1e-100
        product = self.pattern @ (windows * templates)
        size = product / ((windows * templates**2).sum(axis=0) + rounding)
        return size, size * product + 1e-9, self.pattern**2 @ windows + 1e-9, self.noise @ windows


def resolved_modes(cells: Cells, pilot: Array, sight: Sight, constants: Resolved) -> Float[Array, "cell mode"]:
    """Modes whose amplitudes are standard normal: all that is resolved is free, and sharp features that show."""
    features = _Features.of(sight)
    anywhere = jnp.maximum(sight.significance**2 - NOISE, 0.0).max()
    factors = jnp.sqrt(constants.floor**2 + constants.growth**2 * features.nearby + constants.far_growth**2 * anywhere)
    covariance = sight.resolved(factors)
    single = constants.white**2 * hessian_diagonal(covariance) + constants.line**2 * _lines(sight, features)
    if cells.steps.shape[1]:
        covariance += constants.edge**2 * _edges(cells, pilot, sight, features)
    return _modes(cells, pilot, add_diagonal(covariance, single), [constants.waves * cells.trends.waves[0]])


def _lines(sight: Sight, features: _Features) -> Float[Array, " cell"]:
    """The variance for a line in each cell: its squared size, if it explains all but a few per cent around it."""
    size, explained, energy, noise = features.match(None, features.windows)
    # A bump as wide as the resolution leaves a tenth unexplained, and gets a twentieth of the weight.
    weight = jnp.exp(-30 * jnp.maximum(energy - explained - noise, 0.0) / explained)
    return weight * jnp.maximum(1 - 2 * noise / explained, 0.0) * (size * sight.alone) ** 2 / sight.neighbours


def _edges(cells: Cells, pilot: Array, sight: Sight, features: _Features) -> Float[Array, "cell cell"]:
    """The covariance for steps. Counts cannot tell a sharp one from a soft one, so the best one around counts."""
    steps = pilot[:, None] * cells.steps
    per_error = jnp.where(sight.alone > 0, 1 / jnp.where(sight.alone > 0, sight.alone, 1.0), 0.0)
    windows = features.windows @ cells.borders
    size, explained, energy, noise = features.match(steps * per_error[:, None], windows)
    rivals = ((cells.borders > 0).T @ windows * cells.borders.max(axis=0)[:, None] * explained[:, None]).max(axis=0)
    doubt = 4 * jnp.log(jnp.maximum(rivals / explained, 1.0)) + 1.5 * jnp.log(jnp.maximum(energy / explained, 1.0))
    # An endpoint bends the pilot, and then no step fits well. Where the counts vanish, every step nearby counts.
    expected = sight.overlap @ (pilot * per_error)
    lost = jnp.clip(-sight.significance * expected / (expected**2 + 1), 0.0, 1.0)
    near = windows / (windows + 100 * (1 - windows))
    left = 1 - (near * lost[:, None]).max(axis=0)
    weight = jnp.exp(-(left**2) * doubt) * jnp.maximum(1 - 0.3 * noise / explained, 0.0)
    return steps * (weight * size**2 / (sight.neighbours @ cells.borders)) @ steps.T


def smooth_modes(cells: Cells, pilot: Array, sight: Sight, constants: Smooth) -> Float[Array, "cell mode"]:
    """Modes without a floor: bands of waves, each as strong as the evidence says (MacKay, Neural Comput. 4, 415)."""
    trends = cells.trends
    bands = np.concatenate(
        [np.full(modes.shape[1], number) for number, modes in enumerate([trends.pilot, *trends.waves])]
    )
    members = 1.0 * (bands == np.arange(1, len(trends.waves) + 1)[:, None])
    per_error = jnp.where(sight.alone > 0, 1 / jnp.where(sight.alone > 0, sight.alone, 1.0), 0.0)
    folded = sight.columns @ (jnp.concatenate([trends.pilot, *trends.waves], axis=1) * (pilot * per_error)[:, None])
    information = folded.T @ folded
    pull = sight.residual @ folded
    expectation = (constants.waves * constants.decay ** np.arange(len(members))) ** 2

    def update(_: int, variances: Array) -> Array:
        spread = jnp.sqrt((bands == 0) + variances @ members)
        scaled = information * spread * spread[:, None]
        covariance = inverse_and_logdet(add_diagonal(scaled, 1 + 1e-12 * hessian_diagonal(scaled)))[0]
        amplitudes = spread * (covariance @ (spread * pull))
        measured = members @ (1 - hessian_diagonal(covariance))
        return (members @ amplitudes**2 + constants.weight * expectation) / (measured + constants.weight)

    variances = lax.fori_loop(0, EVIDENCE_STEPS, update, jnp.full(len(members), 0.1**2))
    waves = [
        jnp.sqrt(constants.inflation * variance) * modes
        for variance, modes in zip(variances, trends.waves, strict=True)
    ]
    factors = constants.growth * jnp.sqrt(jnp.maximum(_Features.of(sight).nearby - NOISE / 2, 0.0) + 1e-12)
    return _modes(cells, pilot, sight.resolved(factors), waves)


def _modes(cells: Cells, pilot: Array, covariance: Array, waves: list[Array]) -> Float[Array, "cell mode"]:
    """The root of `covariance`, and beside it the relative changes, which are too much larger to share its digits."""
    single = cells.looseness * pilot**2 + 1e-10 * hessian_diagonal(covariance) + (1e-10 * pilot) ** 2 + 1e-200
    relative = jnp.concatenate([cells.trends.pilot, *waves, cells.sides.T], axis=1)
    return jnp.concatenate([cholesky(add_diagonal(covariance, single)), pilot[:, None] * relative], axis=1)
