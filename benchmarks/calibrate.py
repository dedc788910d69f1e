"""What each constant of a prior of `unfold` trades: the tables of `coverage`, with one constant changed at a time.

python -m benchmarks.calibrate {resolved,smooth} [--toys 200] [--seeds 1 2 3] [constant=value ...]
"""

import argparse
import dataclasses
import importlib
from unittest import mock

import numpy as np

from benchmarks import features, measurements, trials
from benchmarks.coverage import header, held_out, row

FACTORS = (2 / 3, 1.5)


def resolved(options):
    """Worst bins and widths. Lines and steps are at resolutions up to 0.8 bins."""

    def measured(make):
        listed = [trial for seed in options.seeds for trial in make(seed)]
        found = [trials.measure(trial, options.toys, seed) for seed, trial in enumerate(listed)]
        return trials.Outcome(*np.array(found).T)

    def of_cases(make, keep=lambda case: case.resolution < 1):
        return measured(lambda seed: map(trials.of_case, filter(keep, make(seed))))

    real = measured(measurements.real_shapes)
    return {
        "Worst bin at 95%: real shapes": real.worst_95.min(),
        "sharp": of_cases(features.sharp_cases).worst_95.min(),
        "faint": of_cases(features.faint_cases).worst_95.min(),
        "patterns": measured(measurements.patterns).worst_95.min(),
        "few readings": measured(measurements.few_readings).worst_95.min(),
        "Width: smooth": of_cases(features.cases, lambda case: case.kind == "smooth").width.max(),
        "widest real shape": real.width.max(),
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
        change = {key: round(value) if key == "updates" else value for key, value in change.items()}
        with mock.patch.object(module, name, dataclasses.replace(prior, **change)):
            figures = {"resolved": resolved, "smooth": smooth}[options.prior](options)
        if not change:
            header("Change", *figures)
        row(", ".join(f"{key} = {value:.3g}" for key, value in change.items()) or "none", *figures.values())


if __name__ == "__main__":
    main()
