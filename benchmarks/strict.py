"""Coverage and width of strict bounds, with Poisson toys.

python -m benchmarks.strict [--seed 11] [--toys 200] [--verbose] [group ...]
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq, nnls
from scipy.special import ndtr

from benchmarks import features
from jaxunfold.methods.unfold.strict import StrictBounds
from jaxunfold.results.intervals import ONE_SIGMA

LEVELS = (ONE_SIGMA, 0.95)
CELLS = 16 * features.SPLIT
EDGES = np.linspace(0, 16, CELLS + 1)
CENTRES = (EDGES[1:] + EDGES[:-1]) / 2
# Sixteen bins, then both halves and the total, where the errors of many cells add up.
REPORT = np.vstack([np.kron(np.eye(bins), np.ones(CELLS // bins)) for bins in (16, 2, 1)])
LINEARISATIONS = 10  # Shifts are taken at the best fit, which depends on them.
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
    shape = np.exp(-CENTRES / 8) * (np.random.default_rng(seed).integers(6, 12) > CENTRES)
    kinds = ("weighted", "off region", "gaussian", "rate", "migration")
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
    background = np.full(len(problem.matrix), problem.background)
    mean = problem.matrix @ problem.truth + background
    counts = random.poisson(mean)
    runs = [np.arange(CELLS)] * falling
    bounds = functools.partial(StrictBounds, report=REPORT, background=background, runs=runs, widths=problem.widths)
    if problem.noise == "poisson":
        return bounds(problem.matrix, counts)
    if problem.noise == "weighted":
        # Half of the events weigh 0.5, and half 1.5.
        weighted = 0.5 * random.poisson(mean / 2) + 1.5 * random.poisson(mean / 2)
        return bounds(problem.matrix, weighted, dispersion=np.full(len(mean), 1.25))
    if problem.noise == "off region":
        off = random.poisson(background)
        return bounds(problem.matrix, counts, background=off, extra_variance=off + 1)
    if problem.noise == "gaussian":
        covariance = np.sqrt(np.outer(mean, mean)) * (0.7 * np.eye(len(mean)) + 0.3)
        return bounds(problem.matrix, random.multivariate_normal(mean, covariance), covariance=covariance)
    # A 20% error on the rate, or on the share of a third that each reco bin passes to the next.
    passed = -np.diff(problem.matrix, axis=0, prepend=0) / 3
    matrix = problem.matrix + passed
    change = 0.2 * (matrix if problem.noise == "rate" else passed)
    counts = random.poisson((matrix + random.normal() * change) @ problem.truth + background)
    result = bounds(matrix, counts)
    for _ in range(LINEARISATIONS):
        result = bounds(matrix, counts, shifts=[change @ result.best()])
    return result


def one_at_a_time(problem: Problem, bounds: StrictBounds) -> Float[np.ndarray, " bin"]:
    """The widths of the sixteen intervals with chi2 <= its minimum + 1, given the true variances."""
    shapes = np.triu(np.outer(problem.widths, np.ones(CELLS))) if bounds.runs else np.eye(CELLS)
    errors = np.sqrt(problem.matrix @ problem.truth + problem.background + 1)
    design = problem.matrix @ shapes / errors[:, None]
    norms = np.linalg.norm(design, axis=0)
    design /= norms
    signal = (bounds.counts - bounds.background) / errors
    best, residual = nnls(design, signal, maxiter=10_000)

    def excess(value: float, row: np.ndarray) -> float:
        # A heavy extra row holds the bin at the value.
        held = nnls(np.vstack([design, 1e3 * row]), np.append(signal, 1e3 * value), maxiter=10_000)[1]
        return held**2 - residual**2 - 1

    widths = []
    for row in REPORT[:16] @ shapes / norms:
        unit = row / row.max()
        low = brentq(excess, 0, unit @ best, (unit,), xtol=1e-3) if excess(0, unit) > 0 else 0
        high = brentq(excess, unit @ best, 10 * (best.sum() + CELLS), (unit,), xtol=1e-3)
        widths.append(row.max() * (high - low))
    return np.array(widths)


class Row(NamedTuple):
    worst: Float[np.ndarray, " level"]
    width: float  # Of the median bin at 68%, over 2 sqrt(its events + 1).
    ratio: float  # Of the median bin's width at 68% to that of `one_at_a_time`, in one toy of plain counts.
    rejected: float  # The share of toys with a p-value below 0.05.


def measure(problem: Problem, falling: bool, toys: int, random: np.random.Generator) -> Row:
    truth = REPORT @ problem.truth
    ends = []
    rejected = []
    for _ in range(toys):
        bounds = toy(problem, falling, random)
        ends.append([bounds.interval(level) for level in LEVELS])
        rejected.append(bounds.goodness().p_value < 0.05)
    low, high = np.moveaxis(np.array(ends), 2, 0)
    width = np.median((high - low)[:, 0], axis=0) / (2 * np.sqrt(truth + 1))
    ratio = (high - low)[-1, 0, :16] / one_at_a_time(problem, bounds) if problem.noise == "poisson" else np.nan
    coverage = ((low <= truth) & (truth <= high)).mean(axis=0)
    return Row(coverage.min(axis=1), np.median(width[:16]), np.median(ratio), sum(rejected) / toys)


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
            f"{np.median([row.ratio for row in rows]):.2f} times one at a time, "
            f"most rejected {max(row.rejected for row in rows):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
