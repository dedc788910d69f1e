"""The Wiener-SVD filter of Tang et al., arXiv:1705.03568."""

from __future__ import annotations

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, as_floats, is_traced, weigh, xp
from jaxunfold.detector import CountsLike, Response, as_values
from jaxunfold.methods.classic.direct import (
    Derivatives,
    background_of,
    classic_model,
    direct_estimate,
    folding_matrix,
    labelled,
)
from jaxunfold.model import BackgroundLike, Gaussian, GaussianMisfit, SystematicsLike
from jaxunfold.results import Estimate

# Added to the diagonal of the second difference, which is singular without it.
NUDGE = 1e-6


def wiener_svd(
    response: Response,
    counts: CountsLike,
    covariance: ArrayLike,
    signal: CountsLike | None = None,
    order: int | ArrayLike = 2,
    background: BackgroundLike | None = None,
    systematics: SystematicsLike = (),
) -> Estimate:
    r"""Unfold with the linear filter that has the least mean squared error if the truth is `signal`, as a cross-check.

    The filter is that of Tang et al., arXiv:1705.03568. Let Q scale the counts to unit covariance, let C take the
    differences of `order`, and let the response A have the singular values d in Q A C⁻¹ = U diag(d) Vᵀ. Then

    $$
    f = C^{-1} V \, \mathrm{diag}\left(\frac{d \, s^2}{d^2 s^2 + 1}\right) U^\top Q \, (n - b)
    $$

    where n are the counts, b is the background, and s = Vᵀ C `signal`.

    The values estimate `smearing @ truth` and not the truth, and their covariance leaves out that bias. So add a
    `non_closure`, test theories with `compare`, and publish `smearing` with the values.

    Args:
        response: the detector. It is used as a dense matrix, of up to 25 million entries.
        counts: as for `unfold`.
        covariance: that of the counts, as a matrix or as variances. Include the simulation's errors, and any others
            that are to shape the filter.
        signal: the expected true events in each bin, normalised to the data. By default it is the simulated spectrum,
            which is not scaled for you.
        order: 0, 1 or 2, for the differences of neighbouring bins in which the filter acts; or an invertible matrix
            [true, true] of your own.
        background: as for `unfold`. It is subtracted.
        systematics: they are propagated as in `iterative_bayes`, so each needs a prior. Unlike the errors in
            `covariance`, they do not shape the filter.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.wiener_svd(response, [150, 150], covariance=[150, 150], signal=[100, 200])
        >>> print(result.values.round(), (result.smearing @ [100, 200]).round())
        [103. 195.] [103. 195.]
    """
    noise = Gaussian(covariance)
    model = classic_model(response, background, systematics, noise)
    matrix = folding_matrix(model)
    measured = model.checked_counts(counts).counts
    offset = background_of(model)
    signal = response.simulated if signal is None else signal
    if signal is None:
        raise InputError("the filter needs the expected spectrum: pass signal, or a response with simulated")
    spectrum = as_values("signal", signal, response.true_bins)
    differences = _differences(order, len(spectrum))

    # Whitened so, the counts have unit variance and each singular vector is measured independently.
    precision = noise.precision
    whitener = xp.sqrt(precision) if precision.ndim == 1 else xp.linalg.cholesky(precision).T
    inverse = xp.linalg.inv(differences)
    left, singular, right = xp.linalg.svd(weigh(whitener, matrix) @ inverse, full_matrices=False)
    power = (right @ differences @ spectrum) ** 2
    filtered = singular * power / (singular**2 * power + 1)
    gain = (inverse @ right.T * filtered) @ weigh(whitener.T, left).T

    values = gain @ (measured - offset)
    by_feed_in = None if response.outside is None else -gain * (response.outside.anchors @ values)[:, None, None]
    found = Derivatives(values, gain, -gain, by_feed_in, None, np.zeros(len(values), bool))
    deviance = GaussianMisfit(measured, noise.covariance, precision, offset, None).deviance(matrix @ values)
    return labelled(direct_estimate(model, measured, noise.covariance, found, deviance), model, "Wiener-SVD")


def _differences(order: int | ArrayLike, size: int) -> Float[Array, "true true"]:
    if np.ndim(order) > 0:
        matrix = as_floats("order", order, (size, size))
        if not is_traced(matrix) and np.linalg.matrix_rank(matrix) < size:
            raise InputError("the matrix given as order is singular: add a small number to its diagonal")
        return matrix
    if order not in (0, 1, 2):
        raise InputError(f"order must be 0, 1, 2 or a matrix, but is {order!r}")
    slope = np.eye(size, k=1) - np.eye(size)
    return [np.eye(size), slope, NUDGE * np.eye(size) - slope[:-1].T @ slope[:-1]][(0, 1, 2).index(order)]
