"""Small problems and independent numerics that several tests share."""

import numpy as np
from scipy.special import ndtr, xlogy

import jaxunfold as ju

BASE = np.array([[0.9, 0.3], [0.1, 0.7]])
EDGES = np.linspace(0.0, 6.0, 7)
TRUTH = 2000 * np.exp(-0.7 * np.arange(6))


def smearing(true_edges=EDGES, reco_bins=12, sigma=0.5, efficiency=0.8):
    centres = (true_edges[1:] + true_edges[:-1]) / 2
    reco_edges = np.linspace(true_edges[0], true_edges[-1], reco_bins + 1)
    return efficiency * np.diff(ndtr((reco_edges[:, None] - centres) / sigma), axis=0)


MATRIX = smearing()
COUNTS = np.random.default_rng(3).poisson(MATRIX @ TRUTH).astype(float)


def half_deviance(expected, counts):
    return np.sum(expected - counts + xlogy(counts, counts) - xlogy(counts, expected))


def workload_model(problem):
    regularizer = ju.LogTikhonov(1.0, 1.0, reference=problem["acceptance"], ends="flat")
    return ju.Model(ju.Response(problem["response"]), regularizer)


def slope(function, step=1e-4):
    """The derivative at zero, to fourth order."""
    f = [np.asarray(function(k * step)) for k in (-2, -1, 1, 2)]
    return (f[0] - 8 * f[1] + 8 * f[2] - f[3]) / (12 * step)


def numerical_hessian(function, x, steps):
    moves = np.diag(steps)

    def corner(a, b):
        return function(x + a + b) - function(x + a - b) - function(x - a + b) + function(x - a - b)

    return np.array([[corner(a, b) for a in moves] for b in moves]) / (4 * np.outer(steps, steps))
