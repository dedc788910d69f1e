"""Coverage and sharpness of `unfold`, beside four iterations of iterative Bayes.

python -m benchmarks.coverage [--toys 500] [--without-simulated] [scenario ...]
"""

import argparse
from typing import NamedTuple

import numpy as np

import jaxunfold as ju
from benchmarks import scenarios
from jaxunfold.methods.classic.iterative_bayes import iterative_bayes_each
from jaxunfold.methods.unfold.unfold import unfold_each
from jaxunfold.results.covariances import ONE_SIGMA


class Row(NamedTuple):
    coverage: float
    worst_bin: float
    coverage_95: float
    score: float
    bayes_coverage: float
    bayes_worst_bin: float
    failed: int

    @property
    def on_target(self) -> bool:
        covers = 0.66 <= self.coverage <= 0.85 and self.worst_bin >= 0.5 and self.coverage_95 >= 0.93
        return covers and self.score <= 1 and not self.failed


def coverage(interval: tuple[np.ndarray, np.ndarray], truth: np.ndarray) -> np.ndarray:
    return ((interval[0] <= truth) & (truth <= interval[1])).mean(axis=0)


def interval_score(interval: tuple[np.ndarray, np.ndarray], truth: np.ndarray) -> np.ndarray:
    """Per bin: the mean width, plus a charge for each miss that an honest 68% interval minimises."""
    low, high = interval
    distance = np.maximum(low - truth, 0) + np.maximum(truth - high, 0)
    return (high - low + 2 / (1 - ONE_SIGMA) * distance).mean(axis=0)


def measure(scenario: scenarios.Scenario, toys: int, simulated: bool = True) -> Row:
    counts, truth = scenario.toys[:toys], scenario.truth
    parts = (scenario.matrix, scenario.true_edges, scenario.reco_edges)
    response = ju.Response(*parts, scenario.simulated)
    result = unfold_each(response if simulated else ju.Response(*parts), counts)
    bayes = iterative_bayes_each(response, counts)
    ours, theirs = result.interval(), (bayes.values - bayes.errors, bayes.values + bayes.errors)
    ratios = interval_score(ours, truth) / interval_score(theirs, truth)
    covered, bayes_covered = coverage(ours, truth), coverage(theirs, truth)
    return Row(
        covered.mean(),
        covered.min(),
        coverage(result.interval(0.95), truth).mean(),
        np.exp(np.log(ratios).mean()),
        bayes_covered.mean(),
        bayes_covered.min(),
        int(np.sum(~result.converged)),
    )


def main() -> None:
    every = {name: scenarios.stored(name) for name in scenarios.STORED} | scenarios.held_out()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="scenario", help=", ".join(every))
    parser.add_argument("--toys", type=int, default=500, help="at most 500")
    parser.add_argument("--without-simulated", action="store_true", help="hide the simulated spectrum from unfold")
    options = parser.parse_args()
    if unknown := set(options.names) - set(every):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    print("| Scenario | Events | 68% | Worst bin | 95% | Score | Bayes: mean, worst | On target |")
    print("|---" * 8 + "|")
    scores = []
    for name in options.names or every:
        row = measure(every[name], options.toys, not options.without_simulated)
        scores.append(row.score)
        cells = [
            name,
            f"{every[name].expected.sum():,.0f}",
            *(f"{number:.2f}" for number in row[:4]),
            f"{row.bayes_coverage:.2f}, {row.bayes_worst_bin:.2f}",
            "yes" if row.on_target else "no" + f", {row.failed} failed" * (row.failed > 0),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean of the scores: {np.exp(np.log(scores).mean()):.2f}")


if __name__ == "__main__":
    main()
