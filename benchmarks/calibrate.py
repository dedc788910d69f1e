"""What each constant of a prior of `unfold` trades: the tables of `coverage`, with one constant changed at a time.

python -m benchmarks.calibrate {resolved,smooth} [--toys 200] [--seeds 1 2 3] [constant=value ...]
"""

import argparse
import dataclasses
import importlib
from unittest import mock

import numpy as np

import jaxunfold as ju
from benchmarks import features, trials
from benchmarks.coverage import header, held_out, row

FACTORS = (2 / 3, 1.5)


def resolved(options):
    """Worst bins and widths. "Blurred" is a resolution of 1.5 bins, and "ends" are the stresses of `validate`."""

    def measured(make):
        cases = [case for seed in options.seeds for case in make(seed)]
        outcomes = [trials.measure(trials.of_case(case), options.toys, seed) for seed, case in enumerate(cases)]
        is_smooth = np.array([case.kind == "smooth" for case in cases])
        return trials.Outcome(*np.array(outcomes).T), is_smooth, np.array([case.resolution > 1 for case in cases])

    wide, is_smooth, blurred = measured(features.cases)
    sharp, _, sharp_blurred = measured(lambda seed: [*features.sharp_cases(seed), *features.crowded_cases(seed)])
    validations = [ju.validate(each.response, each.expected, n=options.toys) for each in held_out()[:3]]
    return {
        "Worst bin, 68%": wide.worst_68.min(),
        "ends": min(study.coverage.min() for each in validations for study in each.studies.values()),
        "Worst bin, 95%": wide.worst_95.min(),
        "sharp": sharp.worst_95[~sharp_blurred].min(),
        "sharp, blurred": sharp.worst_95[sharp_blurred].min(),
        "Width: smooth": wide.width[is_smooth].max(),
        "widest": wide.width[~blurred].max(),
        "widest, blurred": wide.width[blurred].max(),
    }


def smooth(options):
    found = trials.Outcome(*np.array([trials.measure(each, options.toys, assume="smooth") for each in held_out()]).T)
    return {
        "Worst bin, 68%": found.worst_68.min(),
        "Its median": np.median(found.worst_68),
        "Mean, 68%": found.mean_68.mean(),
        "Score": np.exp(np.log(found.score).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prior", choices=["resolved", "smooth"])
    parser.add_argument("changes", nargs="*", metavar="constant=value", help="by default, each by 2/3 and by 3/2")
    parser.add_argument("--toys", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_intermixed_args()
    module = importlib.import_module("jaxunfold.methods.unfold.unfold")
    name = options.prior.upper()
    prior = getattr(module, name)
    changes = [
        {key: float(value) for key, value in (part.split("=") for part in change.split(","))}
        for change in options.changes
    ]
    changes = changes or [{key: value * factor} for key, value in vars(prior).items() for factor in FACTORS]
    for change in [{}, *changes]:
        with mock.patch.object(module, name, dataclasses.replace(prior, **change)):
            figures = {"resolved": resolved, "smooth": smooth}[options.prior](options)
        if not change:
            header("Change", *figures)
        row(", ".join(f"{key} = {value:.3g}" for key, value in change.items()) or "none", *figures.values())


if __name__ == "__main__":
    main()
