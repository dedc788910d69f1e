"""The Wiener-SVD filter of Tang et al., arXiv:1705.03568."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, namespace
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.methods.classic.direct import (
    DirectEstimate,
    direct_estimate,
    folding_matrix,
    known_background,
    outside_covariance,
)
from jaxunfold.model.likelihoods import Gaussian, weigh

# Added to the diagonal of the second difference, which is singular without it.
_NUDGE = 1e-6


def wiener_svd(
    response: Response,
    counts: ArrayLike,
    covariance: ArrayLike,
    signal: ArrayLike | None = None,
    order: int | ArrayLike = 2,
    background: Any = None,
) -> DirectEstimate:
    """Unfold with the linear filter that has the least mean squared error if the truth is `signal`.

    Args:
        covariance: of the counts (a matrix, or variances), with the simulation's own errors if they matter.
        signal: the expected true events per bin, normalised to the data; by default the simulated ones.
        order: 0, 1 or 2, the differences of neighbouring bins in which the filter acts; or an invertible
            [true, true] matrix of your own.

    The values estimate `smearing @ truth`, not the truth: publish `smearing` with them, and test a theory
    with `compare`.
    """
    matrix = folding_matrix(response)
    counts = as_measured("counts", counts, response.reco_bins).counts
    offset, offset_variance = known_background(background, response)
    noise = Gaussian(covariance)
    if len(noise.covariance) != len(counts):
        raise InputError(f"covariance has {len(noise.covariance)} rows, but there are {len(counts)} reco bins")
    signal = response.simulated if signal is None else signal
    if signal is None:
        raise InputError("the filter needs the expected spectrum: pass signal, or a response with simulated")
    signal = as_measured("signal", signal, response.true_bins).counts
    differences = _differences(order, len(signal))
    xp = namespace(matrix, counts, noise, signal, differences, offset)

    # Whitened so, the counts have unit variance and each singular vector is measured independently.
    precision = noise.precision
    whitener = xp.sqrt(precision) if precision.ndim == 1 else xp.linalg.cholesky(precision).T
    inverse = xp.linalg.inv(differences)
    left, singular, right = xp.linalg.svd(weigh(whitener, matrix) @ inverse, full_matrices=False)
    power = (right @ differences @ signal) ** 2
    filtered = singular * power / (singular**2 * power + 1)
    gain = (inverse @ right.T * filtered) @ weigh(whitener.T, left).T

    values = gain @ (counts - offset)
    sources = {"counts": gain @ weigh(noise.covariance, gain.T)}
    if offset_variance is not None:
        sources["background"] = gain @ weigh(offset_variance, gain.T)
    if response.outside is not None:
        sources["outside"] = outside_covariance(response.outside, lambda anchor: -gain * (anchor @ values))
    at_zero = np.zeros(len(signal), bool)
    return direct_estimate("Wiener-SVD", response, counts, noise.covariance, offset, values, gain, sources, at_zero)


def _differences(order: int | ArrayLike, size: int) -> Array:
    if np.ndim(order) > 0:
        matrix = as_floats("order", order, (size, size))
        if not is_traced(matrix) and np.linalg.matrix_rank(matrix) < size:
            raise InputError("the matrix given as order is singular: add a small number to its diagonal")
        return matrix
    if order not in (0, 1, 2):
        raise InputError(f"order must be 0, 1, 2 or a matrix, but is {order}")
    slope = np.eye(size, k=1) - np.eye(size)
    return {0: np.eye(size), 1: slope, 2: _NUDGE * np.eye(size) - slope[:-1].T @ slope[:-1]}[order]
