"""How many steps random fits take when the spectrum can absorb their systematics, which makes long curved valleys.

python -m benchmarks.valleys [--fits 1000] [--seed 1]
"""

import argparse
import itertools

import jax
import numpy as np

import jaxunfold as ju
from benchmarks.coverage import header, row
from jaxunfold.methods.minimum import optimum
from jaxunfold.model import Experiment
from jaxunfold.solver.newton import Status
from jaxunfold.solver.threads import blas_threads_for

# Reco bins, true bins and weights. Each compiles once for each regularizer.
SHAPES = [(40, 20, 5), (60, 20, 100), (120, 60, 10), (180, 120, 40), (500, 250, 400)]
REGULARIZERS = {"none": lambda tau: None, "LogTikhonov": lambda tau: ju.LogTikhonov(tau, 1.0)}


def draw(random, reco, true, count, regularizer):
    """A model with `count` smooth weights of 0.5% to 5%, and 1e3 to 1e8 counts with nuisances from their priors."""
    x, y = ((np.arange(size) + 0.5) / size for size in (true, reco))
    matrix = np.exp(-(((y[:, None] - x) * true / random.uniform(0.3, 1.0)) ** 2) / 2)
    matrix *= 0.8 / matrix.sum(axis=0).max()
    truth = np.exp(-random.uniform(0, 10) * x + random.uniform(0, 0.5) * np.cos(random.uniform(0, 20) * x))
    size = np.exp(random.uniform(np.log(0.005), np.log(0.05)))
    frequencies, phases = random.uniform(0, 30) * random.random((count, 1)), 2 * np.pi * random.random((count, 1))
    slopes = size * np.cos(frequencies * y + phases)
    expected = np.prod(1 + slopes * random.normal(size=(count, 1)), axis=0) * (matrix @ truth)
    counts = random.poisson(expected * 10 ** random.uniform(3, 8) / expected.sum())
    systematics = [ju.Systematic.rate(f"source {k}", slope) for k, slope in enumerate(slopes)]
    penalty = REGULARIZERS[regularizer](10 ** random.uniform(-4, 0))
    return ju.Model(ju.Response(matrix), penalty, systematics=systematics), counts


@jax.jit
def _search(model, experiment):
    problem = experiment.problem(model)
    x, status, steps = optimum(problem)
    return ju.Fit.at(problem, x, status).status, steps


def search(model, counts):
    """The `Status` that `fit` ends with, and how many points it evaluates."""
    with blas_threads_for(model.size):
        return jax.device_get(_search(model.bare, Experiment.single(model, counts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    kinds = list(itertools.product(SHAPES, REGULARIZERS))

    def report(found, *labels):
        status, steps = np.transpose(found)
        # These have reached a minimum with bins at zero. The Hessian that includes those bins is not positive
        # definite there, so `fit` has no covariance and reports a failure.
        singular = (status == Status.SINGULAR).sum()
        row(
            *labels,
            len(steps),
            (status != Status.CONVERGED).sum() - singular,
            singular,
            f"{np.median(steps):g}",
            steps.max(),
        )

    header("Bins", "Weights", "Regularizer", "Fits", "No minimum", "Singular", "Median steps", "Most")
    everything = []
    for kind, (shape, regularizer) in enumerate(kinds):
        randoms = (np.random.default_rng([options.seed, number]) for number in range(kind, options.fits, len(kinds)))
        found = [search(*draw(random, *shape, regularizer)) for random in randoms]
        report(found, f"{shape[0]}x{shape[1]}", shape[2], regularizer)
        everything += found
    report(everything, "All", "", "")


if __name__ == "__main__":
    main()
