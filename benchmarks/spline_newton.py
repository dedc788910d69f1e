"""The muon-capture scan in NumPy, with analytic derivatives and continuation: a speed baseline."""

import numpy as np
from scipy.interpolate import BSpline
from scipy.special import xlogy

MASS, MOMENTA = 938.27, np.arange(80.5, 400)
ENERGY = np.hypot(MOMENTA, MASS)
SLOPES = np.stack([np.ones(320), MASS - ENERGY], axis=1)
KNOTS = np.pad(np.linspace(80, 230, 5), 3, mode="edge")
INSIDE = BSpline.design_matrix(MOMENTA[:150], KNOTS, 3).toarray()[:, :4]
SPLINES = np.pad(INSIDE, ((0, 170), (0, 0)))


@np.errstate(over="ignore", invalid="ignore")
def evaluate(matrix, counts, alpha, theta):
    shape, u = MOMENTA / ENERGY * np.exp(SLOPES @ theta[:2]), 1 + SPLINES @ theta[2:]
    if u.min() <= 0:
        return np.inf, None
    expected, q = matrix @ (shape * u), u[:150] / u[:150].sum()
    divergence = q @ np.log(150 * q)
    return expected.sum() - xlogy(counts, expected).sum() + alpha * divergence, (
        shape,
        u,
        expected,
        q,
        divergence,
    )


def derivatives(matrix, counts, alpha, shape, u, expected, q, divergence):
    by_theta = np.hstack([SLOPES * (shape * u)[:, None], SPLINES * shape[:, None]])
    pull, jacobian = (1 - counts / expected) @ matrix, matrix @ by_theta
    gradient, hessian = pull @ by_theta, jacobian.T * (counts / expected**2) @ jacobian
    bend = SLOPES.T * pull @ by_theta
    hessian[:2] += bend
    hessian[2:, :2] += bend[:, 2:].T
    total, sums = u[:150].sum(), INSIDE.sum(axis=0)
    push = (np.log(150 * q) - divergence) @ INSIDE / total
    gradient[2:] += alpha * push
    mixed = np.outer(push + sums / total / 2, sums) / total
    hessian[2:, 2:] += alpha * (INSIDE.T / u[:150] @ INSIDE / total - mixed - mixed.T)
    return gradient, hessian


def minimum(matrix, counts, alpha, theta):
    value, parts = evaluate(matrix, counts, alpha, theta)
    for _ in range(200):
        gradient, hessian = derivatives(matrix, counts, alpha, *parts)
        strengths, directions = np.linalg.eigh(hessian)
        step = -directions @ (gradient @ directions / abs(strengths))
        if -gradient @ step < 1e-8:
            return theta + step
        while (trial := evaluate(matrix, counts, alpha, theta + step))[0] > value + 1e-8:
            step *= 0.4
        theta, (value, parts) = theta + step, trial
    raise RuntimeError("no convergence")


def shaped_scan(matrix, counts, alphas):
    """The spectrum at each of the falling `alphas`."""
    start = np.array([0, 0.3, 0, 0, 0, 0])
    start[0] = np.log(counts.sum() / evaluate(matrix, counts, 0, start)[1][2].sum())
    minima = []
    for alpha in alphas:
        minima.append(minimum(matrix, counts, alpha, start))
        start = 2 * minima[-1] - minima[max(len(minima) - 2, 0)]
        start = start if (1 + INSIDE @ start[2:]).min() > 0 else minima[-1]
    return [MOMENTA / ENERGY * np.exp(SLOPES @ theta[:2]) * (1 + SPLINES @ theta[2:]) for theta in minima]
