"""Coverage and width of strict bounds, with Poisson toys.

python -m benchmarks.strict [--seed 11] [--toys 200] [--verbose] [group ...]
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import ndtr

from benchmarks import features
from jaxunfold.methods.unfold.strict import StrictBounds
from jaxunfold.results.estimate import ONE_SIGMA

LEVELS = (ONE_SIGMA, 0.95)
CELLS = 16 * features.SPLIT
EDGES = np.linspace(0, 16, CELLS + 1)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
# Sixteen bins, then both halves and the total, where the errors of many cells add up.
REPORT = np.vstack([np.kron(np.eye(bins), np.ones(CELLS // bins)) for bins in (16, 2, 1)])
RETESTED = 3  # The least of many noisy coverages is too low, so this many of the worst cases get fresh toys.


class Problem(NamedTuple):
    name: str
    matrix: Float[np.ndarray, "reco cell"]
    truth: Float[np.ndarray, " cell"]
    background: float = 0.0
    widths: Float[np.ndarray, " cell"] = np.diff(EDGES)
    noise: str = "poisson"

    @property
    def falls(self) -> bool:
        density = self.truth / self.widths
        return bool(np.all(np.diff(density) <= 1e-12 * density.max()))


def smearing(resolution: float) -> Float[np.ndarray, "reco cell"]:
    """A Gaussian resolution in units of a bin's width; at zero, a detector that counts every cell."""
    if not resolution:
        return np.eye(CELLS)
    return 0.8 * np.diff(ndtr((np.linspace(-1, 17, 37)[:, None] - CENTRES) / resolution), axis=0)


def from_features(cases: Iterator[features.Case]) -> Iterator[Problem]:
    for case in cases:
        yield Problem(f"{case.kind} {case.significance:.0f} resolution {case.resolution}", case.matrix, case.fine_truth)


def extreme(seed: int) -> Iterator[Problem]:
    """Spectra on the border of the assumptions, where a bound has nothing to spare."""
    cells = np.arange(CELLS)
    place = np.random.default_rng(seed).integers(4, 12) * features.SPLIT
    shapes = {
        "empty": 0 * cells,
        "flat": 1 + 0 * cells,
        "cliff": cells < place,
        "stairs": (CELLS - 1 - cells) // 16,
        "line": cells == place,
        "comb": np.isin(cells % 8, (0, 3)),
    }
    for name, resolution, events, share in itertools.product(shapes, (0, 0.2, 0.8), (1e2, 1e4, 1e8), (0, 1)):
        matrix = smearing(resolution)
        truth = events * shapes[name] / max(shapes[name].sum(), 1)
        label = f"{name} resolution {resolution} events {events:.0e} background {share}"
        yield Problem(label, matrix, truth, share * events / len(matrix))


def power_laws(seed: int) -> Iterator[Problem]:
    """Four decades on a logarithmic axis, with an efficiency that turns on."""
    edges = 10 ** (EDGES / 4)
    random = np.random.default_rng(seed)
    for resolution, events, background in itertools.product((0.4, 1.5), (1e2, 1e4, 1e6, 1e8), (0, 3)):
        matrix = smearing(resolution) * ndtr((CENTRES - 3) / 1.2)
        truth = -np.diff(edges ** -random.uniform(1, 2.5))
        truth *= events / (matrix @ truth).sum()
        label = f"resolution {resolution} events {events:.0e} background {background}"
        yield Problem(label, matrix, truth, background, np.diff(edges))


def noises(seed: int) -> Iterator[Problem]:
    """Other noise than that of plain counts, on a spectrum with an endpoint."""
    shape = np.exp(-CENTRES / 8) * (CENTRES < np.random.default_rng(seed).integers(6, 12))
    kinds = ("weighted", "off region", "gaussian", "rate", "scale")
    for noise, resolution, events in itertools.product(kinds, (0, 0.4), (1e2, 1e4, 1e8)):
        label = f"{noise} resolution {resolution} events {events:.0e}"
        yield Problem(label, smearing(resolution), events * shape / shape.sum(), events / 100, noise=noise)


GROUPS: dict[str, Callable[[int], Iterator[Problem]]] = {
    "features": lambda seed: from_features(features.cases(seed)),
    "sharp": lambda seed: from_features(features.sharp_cases(seed)),
    "extreme": extreme,
    "power_laws": power_laws,
    "noises": noises,
}


def toy(problem: Problem, falling: bool, random: np.random.Generator) -> StrictBounds:
    signal = problem.matrix @ problem.truth
    background = np.full(len(signal), problem.background)
    mean = signal + background
    counts = random.poisson(mean)
    options = {"background": background, "runs": [np.arange(CELLS)] * falling, "widths": problem.widths}
    if problem.noise == "weighted":
        # Half of the events weigh 0.5, and half 1.5.
        counts = 0.5 * random.poisson(mean / 2) + 1.5 * random.poisson(mean / 2)
        options["dispersion"] = np.full(len(mean), 1.25)
    elif problem.noise == "off region":
        off = random.poisson(background)
        options |= {"background": off, "extra_variance": off + 1}
    elif problem.noise == "gaussian":
        covariance = np.sqrt(np.outer(mean, mean)) * (0.7 * np.eye(len(mean)) + 0.3)
        counts = mean + np.linalg.cholesky(covariance) @ random.normal(size=len(mean))
        options["covariance"] = covariance
    elif problem.noise != "poisson":
        # A 20% rate error, or one that moves 10% of each reco bin's signal to the next.
        change = 0.2 * problem.matrix if problem.noise == "rate" else -0.1 * np.diff(problem.matrix, axis=0, prepend=0)
        counts = random.poisson(np.maximum(mean + random.normal() * change @ problem.truth, 0))
        options["shifts"] = [change @ StrictBounds(problem.matrix, counts, REPORT, **options).best()]
    return StrictBounds(problem.matrix, counts, REPORT, **options)


class Row(NamedTuple):
    worst: Float[np.ndarray, " level"]
    width: float  # Of the median bin at 68%, over 2 sqrt(its events + 1).
    rejected: float  # The share of toys with a p-value below 0.05.


def measure(problem: Problem, falling: bool, toys: int, random: np.random.Generator) -> Row:
    truth = REPORT @ problem.truth
    ends, rejected = [], []
    for _ in range(toys):
        bounds = toy(problem, falling, random)
        ends.append([bounds.interval(level) for level in LEVELS])
        rejected.append(bounds.goodness().p_value < 0.05)
    low, high = np.moveaxis(ends, 2, 0)
    width = np.median((high - low)[:, 0], axis=0) / (2 * np.sqrt(truth + 1))
    return Row(((low <= truth) & (truth <= high)).mean(axis=0).min(axis=1), np.median(width[:16]), np.mean(rejected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--toys", type=int, default=200, help="per case; the worst cases get five times as many")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    args = parser.parse_args()
    random = np.random.default_rng(args.seed)
    for group, falling in itertools.product(args.groups or GROUPS, (False, True)):
        problems = [problem for problem in GROUPS[group](args.seed) if problem.falls or not falling]
        rows = []
        for problem in problems:
            rows.append(measure(problem, falling, args.toys, random))
            if args.verbose:
                print(f"  {problem.name:<56} {rows[-1].worst.round(3)} {rows[-1].width:8.2f} {rows[-1].rejected:.2f}")
        suspects = np.unique(np.argsort([row.worst for row in rows], axis=0)[:RETESTED])
        again = np.array([measure(problems[i], falling, 5 * args.toys, random).worst for i in suspects])
        print(
            f"{group}, {'falling' if falling else 'nothing'}: {len(rows)} cases, worst bin at 68% and 95% "
            f"{again.min(axis=0).round(3)} ({problems[suspects[again[:, 0].argmin()]].name}), "
            f"median width {np.median([row.width for row in rows]):.1f}, "
            f"most rejected {max(row.rejected for row in rows):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
