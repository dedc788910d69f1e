"""The default prior: named kernels whose amplitudes follow the evidence. See docs/explanation/method.md."""

from __future__ import annotations

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxunfold._core import TINY, Array, Float, Scalar, add_diagonal, cholesky, diagonal, inverse_forms, ratio, sandwich
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.prior import RIDGE, Prior, Sensitivity, mode_covariance, plus_identity, relative_modes

# Each class is free by so many times the resolution's kernel, which is no limit at all: that grows with the excess.
FREE_CLASSES = 3e3


class Resolved(Prior):
    """K = caution^2 (resolution + cells + waves), beside the pilot's trends and the simulation's fine structure.

    `python -m benchmarks.calibrate resolved` shows what each constant trades.

    Attributes:
        floor: a feature as wide as the resolution is allowed for at this significance, though the counts show none.
        caution: widens every amplitude, as in Szabo, van der Vaart and van Zanten, Ann. Statist. 43 (2015) 1391.
        wave_chi2: what a wave must explain, on its two degrees of freedom, since many are tried.
        updates: how often MacKay's rule lowers the cells' amplitudes to what the counts allow.
    """

    allows_lone_counts = True

    floor: float = 2.5
    caution: float = 3.0
    wave_chi2: float = 9.0
    updates: int = eqx.field(static=True, default=4)

    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        # Each cell is in units of its conditional error.
        content = pilot * sensitivity.per_error
        neighbours = sensitivity.neighbours
        local_mean = sensitivity.overlap / neighbours[:, None]
        # Past 50 e-folds the simulation has nothing there, and the exponential must stay finite.
        roughness = -jnp.expm1(jnp.minimum(local_mean @ cells.structure - cells.structure, 50.0))[:, None]
        counts = _Readings.beyond(sensitivity, content[:, None] * relative_modes(cells, roughness))

        squares, information = (counts.residual @ counts.columns) ** 2, (counts.columns**2).sum(axis=0)
        excess = _amplitude(local_mean @ squares, local_mean @ information, 1.0)
        scale = jnp.sqrt(self.floor**2 + excess) / neighbours
        resolution = scale[:, None] * sensitivity.overlap * scale
        smooth_part = sandwich(counts.columns, resolution)

        # No cell of a spectrum that is not negative can hold more than all the signal around it.
        signal = sensitivity.overlap @ content + sensitivity.residual @ sensitivity.columns
        most = jnp.maximum(signal**2, excess / neighbours)

        def update(step: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            variances = state[0]
            signals = smooth_part + sandwich(counts.columns, variances)
            seen, expected = variances * counts.scores(counts.columns, signals) @ local_mean.T
            return jnp.minimum(variances * seen / (expected + TINY), most), jnp.where(step == 0, signals, state[1])

        # At first all of an excess may lie in single cells.
        single, with_cells = lax.fori_loop(0, self.updates, update, (excess / neighbours, smooth_part))
        waves = self._waves(counts, content[:, None] * cells.waves, jnp.stack([smooth_part, with_cells]))
        single = jnp.where(cells.classes, FREE_CLASSES**2 * diagonal(resolution), single)
        errors = self.caution * sensitivity.conditional_errors
        return errors[:, None] * add_diagonal(resolution + waves, single) * errors, roughness

    def _waves(
        self, counts: _Readings, waves: Float[Array, "cell wave"], signals: Float[Array, "2 reading reading"]
    ) -> Float[Array, "cell cell"]:
        """A wave must be significant, and counts only as far as single cells do not explain it.

        `signals` holds the covariances of the readings without those cells, and with them.
        """
        scores = jax.vmap(counts.scores, (None, 0), 1)(counts.columns @ waves, signals)
        squares, information = (scores[..., ::2] + scores[..., 1::2]) / 2
        variances = jnp.minimum(*_amplitude(squares, information, jnp.array([[self.wave_chi2 / 2], [1.0]])))
        # A wave above the pilot's own size would make the spectrum negative.
        return sandwich(waves, jnp.repeat(jnp.minimum(variances, self.caution**-2), 2))


def _amplitude(squares: Array, information: Array, noise: Scalar) -> Array:
    """With `noise` = 1, the prior variance of the greatest evidence (Tipping and Faul, AISTATS 2003)."""
    return jnp.maximum(ratio(squares, information) - noise, 0.0) / (information + RIDGE)


class _Readings(NamedTuple):
    """Numbers with independent errors of 1: `residual` = `columns` @ (the cells less the pilot) + noise."""

    columns: Float[Array, "reading cell"]
    residual: Float[Array, " reading"]

    @classmethod
    def beyond(cls, sensitivity: Sensitivity, modes: Float[Array, "cell mode"]) -> _Readings:
        """What the counts still say once these standard normal modes are fitted, in no more readings than cells."""
        both = jnp.column_stack([sensitivity.columns, sensitivity.residual])
        folded = sensitivity.columns @ modes
        absorbed = mode_covariance(folded.T @ folded)[0] @ (folded.T @ both)
        left: Array = jnp.concatenate([both - folded @ absorbed, absorbed])
        if len(left) > len(modes):
            # The factor's last row is the residual in the new readings. Its last entry is not needed, and must be real.
            products = left.T @ left
            left = cholesky(add_diagonal(products, jnp.full(len(products), RIDGE).at[-1].add(products[-1, -1]))).T[:-1]
        return cls(left[:, :-1], left[:, -1])

    def scores(self, shapes: Float[Array, "reading shape"], signals: Array) -> Float[Array, "2 shape"]:
        """q^2 and s, where q = shape' C^-1 residual has the variance s = shape' C^-1 shape, and C = 1 + `signals`."""
        pulls, information = inverse_forms(plus_identity(signals), shapes, self.residual)
        return jnp.stack([pulls**2, information])
