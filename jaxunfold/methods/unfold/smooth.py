"""The prior of `assume="smooth"`: a Gaussian process whose length and amplitude follow the counts."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import TINY, Array, Float
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.geometry import degrees_between
from jaxunfold.methods.unfold.prior import Prior, Sensitivity, mode_covariance

# The points at which the hyperprior is integrated. Lengths are in halves of the range, amplitudes relative.
LENGTHS = np.array([1.0, 0.5, 0.25, 0.12])
AMPLITUDES = np.array([0.01, 0.03, 0.1, 0.3, 1.0])
# The process is a sum of sines on an interval this much longer than the range, so that its ends are free
# (Solin and Sarkka, arXiv:1401.5508). So many along an axis hold all but 1e-3 of the shortest length's variance.
EXTENT = 1.3
WAVES_PER_AXIS = 22
# With several axes the shortest waves are dropped, since each length and amplitude inverts a matrix of this size.
MOST_WAVES = 120
# Of the one peak that the spectrum may have beyond the process, likewise.
PEAK_WIDTHS = (0.06, 0.1, 0.16)


class Smooth(Prior):
    """The covariance is the mean over lengths, amplitudes and peaks, each weighted by its evidence.

    `python -m benchmarks.calibrate` shows what each constant trades.
    """

    allows_lone_counts = False

    # The hyperprior: the median amplitude, the standard deviation of its logarithm, and the power of the length.
    amplitude: float = 0.3
    amplitude_spread: float = 1.5
    length_power: float = 0.7
    # The power of the evidence. Below 1 it allows for a truth that is no draw from any of these priors.
    trust: float = 0.8
    # The odds of a peak, and the share of its variance that each similar peak gets for its shape to be free.
    peak_odds: float = 0.03
    peak_shape: float = 0.2

    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        waves, spectra = _waves(cells)
        peaks = _peaks(cells)
        free = jnp.concatenate([cells.trends, cells.sides.T], axis=1)
        in_counts = sensitivity.columns * (pilot * sensitivity.per_error)
        folded = in_counts @ jnp.concatenate([free, waves], axis=1)
        # The last column is the residual, which needs the same products as the peaks.
        probes = jnp.concatenate([in_counts @ peaks, sensitivity.residual[:, None]], axis=1)
        information = folded.T @ folded
        cross = folded.T @ probes

        def log_evidence(variances: Float[Array, " wave"]) -> Float[Array, " peak+1"]:
            """Without a peak, and with each."""
            spread = jnp.sqrt(jnp.append(jnp.ones(free.shape[1]), variances))
            inverse, logdet = mode_covariance(information * spread * spread[:, None])
            shared = cross * spread[:, None]
            absorbed = inverse @ shared
            energies = jnp.maximum((probes**2).sum(axis=0) - (shared * absorbed).sum(axis=0), 0.0)
            pulls = (sensitivity.residual @ probes - shared[:, -1] @ absorbed)[:-1]
            gains = pulls**2 / (1 + energies[:-1]) - jnp.log1p(energies[:-1])
            return (jnp.append(0.0, gains) - energies[-1] - logdet) / 2

        variances = (AMPLITUDES[:, None, None] ** 2 * spectra).reshape(-1, spectra.shape[1])
        by_amplitude = -((jnp.log(AMPLITUDES / self.amplitude) / self.amplitude_spread) ** 2) / 2
        by_peak = jnp.append(0.0, jnp.full(peaks.shape[1], jnp.log(self.peak_odds / peaks.shape[1])))
        hyperprior = (by_amplitude[:, None] + self.length_power * np.log(LENGTHS)).reshape(-1, 1) + by_peak
        weights = jax.nn.softmax(self.trust * jax.lax.map(log_evidence, variances) + hyperprior, axis=(0, 1))

        shapes = peaks * jax.lax.rsqrt((peaks**2).sum(axis=0) + TINY)
        chances = weights[:, 1:].sum(axis=0)
        chances += self.peak_shape * chances @ (shapes.T @ shapes) ** 2
        spreads = jnp.sqrt(jnp.append(weights.sum(axis=1) @ variances, chances) + TINY)
        return jnp.zeros_like(sensitivity.overlap), jnp.concatenate([waves, peaks], axis=1) * spreads


def _waves(cells: Cells) -> tuple[Float[Array, "cell wave"], Float[np.ndarray, "length wave"]]:
    """Products of sines for each species, and their variances in a process of amplitude 1."""
    axes = cells.positions.shape[1]
    end = max(n for n in range(1, WAVES_PER_AXIS + 1) if math.comb(n - 1 + axes, axes) <= MOST_WAVES)
    wavenumbers = (degrees_between(axes, 0, end) + 1) * np.pi / (2 * EXTENT)
    spectra = np.exp(-(LENGTHS[:, None] ** 2) * (wavenumbers**2).sum(axis=1) / 2)
    spectra *= 2**axes / spectra.sum(axis=1, keepdims=True)
    sines = jnp.sin(wavenumbers * (cells.positions[:, None] + EXTENT)).prod(axis=2)
    return _for_each_species(cells, sines), np.tile(spectra, len(cells.species))


def _peaks(cells: Cells) -> Float[Array, "cell peak"]:
    """Bells, one width apart, along each axis."""
    centres = [np.linspace(-1, 1, round(2 / width) + 1) for width in PEAK_WIDTHS]
    widths = np.repeat(PEAK_WIDTHS, list(map(len, centres)))
    bells = jnp.exp(-(((cells.positions[..., None] - np.concatenate(centres)) / widths) ** 2) / 2)
    return _for_each_species(cells, bells.reshape(len(bells), -1))


def _for_each_species(cells: Cells, modes: Float[Array, "cell mode"]) -> Float[Array, "cell species*mode"]:
    return (cells.species.T[..., None] * modes[:, None]).reshape(len(modes), -1)
