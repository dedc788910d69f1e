"""Plain Gauss-Newton in NumPy, for free bins and weights as systematics: the speed baseline."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve


def gauss_newton_fit(matrix, slopes, counts, tolerance=1e-10):
    """The spectrum f and the nuisances z, for mean counts prod(1 + z slopes) matrix @ f; and their covariance.

    It takes full steps with the expected information, until the decrement is that at which `fit` stops.
    """
    true, count = matrix.shape[1], len(slopes)
    efficiency = matrix.sum(axis=0)
    f = np.full(true, counts.sum() / efficiency.sum())
    for _ in range(4):
        f *= matrix.T @ (counts / (matrix @ f)) / efficiency
    x, prior = np.append(f, np.zeros(count)), np.append(np.zeros(true), np.ones(count))
    for _ in range(100):
        factors = 1 + x[true:, None] * slopes
        weights = factors.prod(axis=0)
        mu = weights * (matrix @ x[:true])
        root = np.sqrt(mu)
        scaled = np.vstack([matrix.T * (weights / root), slopes / factors * root])
        gradient = scaled @ (root - counts / root) + prior * x
        information = scaled @ scaled.T
        information[np.diag_indices(len(x))] += prior
        factor = cho_factor(information.T, lower=True, overwrite_a=True, check_finite=False)
        step = -cho_solve(factor, gradient, check_finite=False)
        x += step
        if -gradient @ step < tolerance:
            return x, cho_solve(factor, np.eye(len(x)), check_finite=False)
    raise RuntimeError("no convergence")
