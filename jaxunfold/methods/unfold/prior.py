"""The prior of `unfold`: how far the spectrum may lie from the pilot. docs/method.md derives the default one."""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxunfold._core import (
    ROUNDING,
    TINY,
    Array,
    Float,
    Pytree,
    add_diagonal,
    cholesky,
    diagonal,
    greatest,
    inverse_and_logdet,
)
from jaxunfold.methods.unfold.cells import Cells

# The square of a significance counts only above this, two standard deviations, so that noise widens nothing.
NOISE = 4.0
# Each class is free by so many times the floor, which is no limit at all: the floor grows with the residuals.
FREE_CLASSES = 1e4


class Sensitivity(NamedTuple):
    """The cells as the counts see them.

    Attributes:
        conditional_errors: each cell's error, were all others known.
        columns: the response in units of the counts' and the cells' errors, so that each column has length 1.
        overlap: the cosine of the angle between two columns.
        neighbours: its row sums, which count the cells that the detector confuses.
        residual: the counts less the pilot's, in units of their errors.
    """

    conditional_errors: Float[Array, " cell"]
    columns: Float[Array, "reco cell"]
    overlap: Float[Array, "cell cell"]
    neighbours: Float[Array, " cell"]
    residual: Float[Array, " reco"]

    @classmethod
    def of(cls, matrix: Float[Array, "reco cell"], residual: Float[Array, " reco"], variance: Array) -> Sensitivity:
        whitened = jnp.maximum(matrix, 0.0) * lax.rsqrt(variance)[:, None]
        information = (whitened**2).sum(axis=0)
        conditional_errors = jnp.where(information > 0, lax.rsqrt(jnp.where(information > 0, information, 1.0)), 0.0)
        columns = whitened * conditional_errors
        overlap = columns.T @ columns
        return cls(
            conditional_errors, columns, overlap, jnp.maximum(overlap.sum(axis=1), 1.0), residual * lax.rsqrt(variance)
        )

    @property
    def significance(self) -> Float[Array, " cell"]:
        """Of an excess in each cell, by its matched filter."""
        return self.residual @ self.columns

    @property
    def per_error(self) -> Float[Array, " cell"]:
        """1 / `conditional_errors`, and zero for a cell that is not seen."""
        return jnp.where(
            self.conditional_errors > 0, 1 / jnp.where(self.conditional_errors > 0, self.conditional_errors, 1.0), 0.0
        )

    def resolved(self, factors: Float[Array, " cell"]) -> Float[Array, "cell cell"]:
        """The covariance that frees what is as wide as the resolution, by `factors` times what can be measured."""
        scale = factors * self.conditional_errors / self.neighbours
        return scale[:, None] * self.overlap * scale


def mode_covariance(information: Float[Array, "mode mode"]) -> tuple[Float[Array, "mode mode"], Float[Array, ""]]:
    """Of standard normal modes on which the counts give this information, and the log determinant of its inverse."""
    # With many events the prior's 1 would be lost to rounding.
    return inverse_and_logdet(add_diagonal(information, 1 + ROUNDING * diagonal(information)))


def relative_modes(cells: Cells, waves: Float[Array, "cell wave"]) -> Float[Array, "cell mode"]:
    """All relative changes of the pilot: its own modes, these `waves`, and the sides of the range."""
    return jnp.concatenate([cells.trends.pilot, waves, cells.sides.T], axis=1)


class Prior(Pytree):
    """A normal prior about the pilot, whose covariance follows the counts. Its constants are leaves."""

    # Whether a bin may hold a few events on its own, so that its limit is at least that for no count seen.
    allows_lone_counts: ClassVar[bool]

    @abc.abstractmethod
    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        """A covariance in events, and modes of relative change beyond the pilot's own."""

    def modes(self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity) -> Float[Array, "cell mode"]:
        """Their amplitudes are standard normal. The relative ones are too much larger to share the others' digits."""
        covariance, waves = self.freedom(cells, pilot, sensitivity)
        single = cells.own_variance * pilot**2 + 1e-10 * diagonal(covariance) + (1e-10 * pilot) ** 2 + TINY**2
        relative = relative_modes(cells, waves)
        return jnp.concatenate([cholesky(add_diagonal(covariance, single)), pilot[:, None] * relative], axis=1)


class Resolved(Prior):
    """The constants of `assume="resolved"`. `python -m benchmarks.calibrate` shows what each one trades."""

    allows_lone_counts = True

    # Everything as wide as the resolution is free by so many times what the counts can measure,
    floor: float = 5.5
    # and by so many times more for each standard deviation of a feature nearby, or of any residual.
    growth: float = 3.0
    far_growth: float = 2.0
    # The pilot hides a feature that it can mimic, as near the ends of the range. The floor grows by up to this there.
    hidden: float = 3.0
    # Lines and edges are sought in what this share of that freedom leaves unexplained,
    share: float = 0.42
    # and count where the square of their significance is above these.
    line_noise: float = 2.5
    edge_noise: float = 0.6
    # Only what a feature has beyond this squared significance can be one, or noise would often widen the errors.
    least_line: float = 12.0
    least_edge: float = 1.2
    # Their standard deviation is `sharp` times their fitted size, which is at most `largest` times the feature nearby.
    sharp: float = 4.5
    largest: float = 5.0
    # The pilot mimics an endpoint. So near where the counts vanish, an edge of this relative size needs no evidence.
    endpoint: float = 5.0
    # One or two reco bins cannot show a shape, so this share of a feature that fills no more may be a line.
    undersampled: float = 0.5
    # The standard deviation of the third and fourth polynomial, and that of single cells relative to the floor.
    waves: float = 0.08
    white: float = 0.05

    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        per_error = sensitivity.per_error
        strength = pilot * per_error
        nearby, reach = _nearby(sensitivity)
        anywhere = jnp.maximum(greatest(sensitivity.significance**2) - NOISE, 0.0)
        factors = jnp.sqrt(self.floor**2 + self.growth**2 * nearby + self.far_growth**2 * anywhere)
        shown = _Leftover.of(sensitivity, strength[:, None] * cells.trends.pilot).information + 0.01
        covariance = sensitivity.resolved(factors * jnp.clip(shown.mean() / shown, 1.0, self.hidden))
        waves = self.waves * cells.trends.waves

        modest = self.share**2 * covariance * per_error * per_error[:, None]
        root = cholesky(add_diagonal(modest, 1e-10 * diagonal(modest) + 1e-12))
        relative = relative_modes(cells, waves)
        leftover = _Leftover.of(sensitivity, jnp.concatenate([root, strength[:, None] * relative], axis=1))
        white = jnp.where(cells.classes, FREE_CLASSES, self.white)
        single = white**2 * diagonal(covariance) + self._lines(sensitivity, leftover, nearby)
        if cells.steps.shape[1]:
            covariance += self._edges(cells, pilot, sensitivity, leftover, nearby, reach)
        return add_diagonal(covariance, single), waves

    def _lines(self, sensitivity: Sensitivity, leftover: _Leftover, nearby: Array) -> Float[Array, " cell"]:
        """The variance for a line in each cell."""
        nearby = jnp.maximum(nearby - self.least_line, 0.0)
        sizes = _squared_size(leftover.score, leftover.information, self.line_noise)
        sizes = jnp.minimum(sizes, self.largest**2 * nearby)
        sizes += self.undersampled**2 * nearby * (sensitivity.columns**4).sum(axis=0) ** 4
        return self.sharp**2 * sizes * sensitivity.conditional_errors**2 / sensitivity.neighbours

    def _edges(
        self, cells: Cells, pilot: Array, sensitivity: Sensitivity, leftover: _Leftover, nearby: Array, reach: Array
    ) -> Float[Array, "cell cell"]:
        """The covariance for a step, relative to the pilot, at each border."""
        nearby = jnp.maximum(nearby - self.least_edge, 0.0)
        strength = pilot * sensitivity.per_error
        expected = sensitivity.overlap @ strength
        sizes = _squared_size(*leftover.along(strength[:, None] * cells.steps), self.edge_noise)
        sizes = jnp.minimum(sizes, self.largest**2 * nearby / (expected + 1e-9) ** 2 @ cells.borders)
        lost = jnp.clip(-sensitivity.significance * expected / (expected**2 + 1), 0.0, 1.0)
        sizes += self.endpoint**2 * greatest(reach * lost[:, None] ** 8) @ cells.borders
        steps = self.sharp * pilot[:, None] * cells.steps
        return steps * (sizes / (sensitivity.neighbours @ cells.borders)) @ steps.T


def _nearby(sensitivity: Sensitivity) -> tuple[Float[Array, " cell"], Float[Array, "cell cell"]]:
    """The largest square of a significance near each cell, less its local mean; and how near cells are, from 0 to 1."""
    mean = sensitivity.overlap / sensitivity.neighbours[:, None]
    smoothed = mean @ sensitivity.overlap
    narrow = sensitivity.overlap - smoothed
    pattern = sensitivity.significance - mean @ sensitivity.significance
    # A detector that confuses no cells leaves no pattern, and its rounding must not pass for one.
    noise = diagonal(narrow) - (narrow * mean).sum(axis=1) + 1e-5
    reach = jnp.minimum(smoothed / (diagonal(smoothed) + TINY), 1.0)
    return greatest(reach * jnp.maximum(pattern**2 / noise - NOISE / 2, 0.0)[:, None]), reach


class _Leftover(NamedTuple):
    """What the counts still say of each cell, in its conditional errors, once some standard normal modes are fitted.

    Attributes:
        shared: the significances that each mode gives.
        absorbed: how far an excess in each cell moves each mode.
    """

    overlap: Float[Array, "cell cell"]
    shared: Float[Array, "cell mode"]
    absorbed: Float[Array, "cell mode"]
    score: Float[Array, " cell"]

    @classmethod
    def of(cls, sensitivity: Sensitivity, modes: Float[Array, "cell mode"]) -> _Leftover:
        shared = sensitivity.overlap @ modes
        absorbed = shared @ mode_covariance(modes.T @ shared)[0]
        return cls(
            sensitivity.overlap,
            shared,
            absorbed,
            sensitivity.significance - absorbed @ (sensitivity.significance @ modes),
        )

    @property
    def information(self) -> Float[Array, " cell"]:
        """The variance of `score`: the share of an excess in a cell that the modes do not take."""
        return jnp.maximum(1 - (self.shared * self.absorbed).sum(axis=1), 1e-6)

    def along(self, shapes: Float[Array, "cell shape"]) -> tuple[Float[Array, " shape"], Float[Array, " shape"]]:
        """`score` and `information` for these shapes in place of single cells."""
        left = self.overlap - self.absorbed @ self.shared.T
        least = 1e-9 * (shapes**2).sum(axis=0) + TINY
        return self.score @ shapes, jnp.maximum((shapes * (left @ shapes)).sum(axis=0), least)


def _squared_size(score: Array, information: Array, noise: float) -> Array:
    """Of each shape, if it alone is added. With `noise` = 1 this is the prior variance with the greatest evidence."""
    return jnp.maximum(score**2 / information - noise, 0.0) / information
