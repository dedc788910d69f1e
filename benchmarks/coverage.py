"""Coverage and width of `unfold`, beside four iterations of iterative Bayes.

python -m benchmarks.coverage [--toys 500] [--seeds 21 22 23] [--verbose] [table ...]
"""

import argparse
import itertools

import numpy as np

from benchmarks import features, measurements, scenarios, trials


def row(*cells) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def by_resolution(cases, options) -> None:
    header("Resolution", "Cases", "Worst bin, 68%", "Worst bin, 95%", "Bayes, 68%", "Width: smooth", "median", "widest")
    cases = [case for seed in options.seeds for case in cases(seed)]
    for resolution in features.RESOLUTIONS:
        own = [case for case in cases if case.resolution == resolution]
        found = [trials.measure(trials.of_case(case), options.toys, number) for number, case in enumerate(own)]
        columns = trials.Outcome(*np.array(found).T)
        smooth = [outcome.width for case, outcome in zip(own, found, strict=True) if case.kind == "smooth"]
        worst = (columns.worst_68.min(), columns.worst_95.min(), columns.bayes_worst_68.min())
        row(str(resolution), len(own), *worst, max(smooth, default="-"), np.median(columns.width), columns.width.max())
        for case, outcome in zip(own, found, strict=True) if options.verbose else ():
            if outcome.worst_68 < 0.58 or outcome.worst_95 < 0.9 or outcome.width > 4 or outcome.failures:
                print(f"    {trials.of_case(case).name}: {np.round(outcome, 2)}")


def one_by_one(listed, options, **settings) -> None:
    coverages = ("Worst bin, 68%", "Worst bin, 95%", "Mean, 68%")
    header("Spectrum", *coverages, "Width", "Score", "Bayes, worst", "Failed", "Spread", "worst")
    for trial in listed:
        row(trial.name, *trials.measure(trial, options.toys, **settings))


def stored():
    return [trials.of_scenario(name, scenarios.stored(name)) for name in scenarios.STORED]


def held_out(simulated=True):
    return [trials.of_scenario(*pair, simulated) for pair in scenarios.held_out().items()]


def own(seed):
    return itertools.chain(trials.power_laws(seed), trials.grids(seed))


def of_each_seed(make, options) -> None:
    one_by_one(itertools.chain.from_iterable(map(make, options.seeds)), options)


def blind(options) -> None:
    """With the prior fixed on the counts that the simulation expects."""

    def fixed(case):
        trial, counts = trials.of_case(case), case.matrix @ case.simulated
        return trial._replace(options=trial.options | {"prior_counts": counts * case.expected.sum() / counts.sum()})

    header("Resolution", "Feature, up to", "Worst bin, 68%", "Worst bin, 95%", "Width")
    cases = [case for seed in options.seeds for case in features.cases(seed)]
    for resolution, (low, high) in itertools.product((0.4, 0.8), itertools.pairwise((-1, 0, 3, 8, 40))):
        own = [case for case in cases if case.resolution == resolution and low < case.significance <= high]
        found = trials.Outcome(*np.array([trials.measure(fixed(case), options.toys) for case in own]).T)
        row(str(resolution), f"{high} sigma", found.worst_68.min(), found.worst_95.min(), np.median(found.width))


TABLES = {
    "features": lambda options: by_resolution(features.cases, options),
    "sharp": lambda options: by_resolution(features.sharp_cases, options),
    "crowded": lambda options: by_resolution(features.crowded_cases, options),
    "faint": lambda options: by_resolution(features.faint_cases, options),
    "scenarios": lambda options: one_by_one(stored() + held_out(), options),
    "bare": lambda options: one_by_one(held_out(simulated=False), options),
    "others": lambda options: one_by_one(own(options.seeds[0]), options),
    "slopes": lambda options: one_by_one(trials.other_slopes(options.seeds[0]), options),
    "real": lambda options: one_by_one(measurements.real_shapes(options.seeds[0]), options),
    "patterns": lambda options: of_each_seed(measurements.patterns, options),
    "rough": lambda options: one_by_one(measurements.rough_simulations(options.seeds[0]), options),
    "readings": lambda options: of_each_seed(measurements.few_readings, options),
    "blind": blind,
    "smooth": lambda options: one_by_one(stored(), options, assume="smooth"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="table", help=", ".join(TABLES))
    parser.add_argument("--toys", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23], help="1 to 10 set the constants")
    parser.add_argument("--verbose", action="store_true", help="list the weakest cases")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TABLES):
        parser.error(f"no such table: {', '.join(sorted(unknown))}")
    for name in options.names or TABLES:
        print(f"\n{name}")
        TABLES[name](options)


if __name__ == "__main__":
    main()
