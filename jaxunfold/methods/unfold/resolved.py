"""The default prior: all that the detector resolves is free. docs/method.md derives it."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import inverse_and_logdet
from jaxunfold._core.objective import add_diagonal, hessian_diagonal
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.prior import Prior, Sight

# The square of a significance counts only above this, two standard deviations, so that noise widens nothing.
NOISE = 4.0
# A cell's window reaches as far as its overlap, smoothed once more, is above this: about nine resolutions.
WINDOW_REACH = 1e-4


class Resolved(Prior):
    """The constants of `assume="resolved"`. `python -m benchmarks.calibrate` shows what each one trades."""

    allows_lone_counts = True

    # Everything as wide as the resolution is free by so many times what the counts can measure,
    floor: float = 5.5
    # and by so many times more for each standard deviation of a feature nearby, or of any residual.
    growth: float = 3.5
    far_growth: float = 2.0
    # The pilot hides a feature that it can mimic, as near the ends of the range. The floor grows by up to this there.
    hidden: float = 3.0
    # The standard deviations of a line and of an edge, in units of the size that the counts suggest.
    line: float = 20.0
    edge: float = 5.0
    # The standard deviation of the third and fourth polynomial, and that of single cells relative to the floor.
    waves: float = 0.08
    white: float = 0.05

    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sight: Sight
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        features = _Features.of(sight)
        anywhere = jnp.maximum(sight.significance**2 - NOISE, 0.0).max()
        factors = jnp.sqrt(self.floor**2 + self.growth**2 * features.nearby + self.far_growth**2 * anywhere)
        shown = _shown(cells, pilot, sight)
        covariance = sight.resolved(factors * jnp.clip(shown.mean() / shown, 1.0, self.hidden))
        single = self.white**2 * hessian_diagonal(covariance) + self.line**2 * _lines(sight, features)
        if cells.steps.shape[1]:
            covariance += self.edge**2 * _edges(cells, pilot, sight, features)
        return add_diagonal(covariance, single), self.waves * cells.trends.waves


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


def _shown(cells: Cells, pilot: Array, sight: Sight) -> Float[Array, " cell"]:
    """The share of an excess in each cell that is left in the residual once the pilot has been fitted to it."""
    folded = sight.columns @ (cells.trends.pilot * (pilot * sight.per_error)[:, None])
    shared = sight.columns.T @ folded
    information = folded.T @ folded
    covariance = inverse_and_logdet(add_diagonal(information, 1 + 1e-12 * hessian_diagonal(information)))[0]
    return 1.01 - (shared @ covariance * shared).sum(axis=1)


def _lines(sight: Sight, features: _Features) -> Float[Array, " cell"]:
    """The variance for a line in each cell: its squared size, if it explains all but a few per cent around it."""
    size, explained, energy, noise = features.match(None, features.windows)
    # A bump as wide as the resolution leaves a tenth unexplained, and gets a twentieth of the weight.
    weight = jnp.exp(-30 * jnp.maximum(energy - explained - noise, 0.0) / explained)
    return weight * jnp.maximum(1 - NOISE * noise / explained, 0.0) * (size * sight.alone) ** 2 / sight.neighbours


def _edges(cells: Cells, pilot: Array, sight: Sight, features: _Features) -> Float[Array, "cell cell"]:
    """The covariance for steps. Counts cannot tell a sharp one from a soft one, so the best one around counts."""
    steps = pilot[:, None] * cells.steps
    per_error = sight.per_error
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
