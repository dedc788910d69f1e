"""How often the goodness of fit and `compare` reject a true model at 5%.

python -m benchmarks.p_values [--toys 1000] [--seed 21]
"""

import argparse

import jax
import numpy as np

import jaxunfold as ju
from benchmarks import features, measurements, trials
from benchmarks.coverage import header, row


def rejected(trial: trials.Trial, toys: int, seed: int = 0) -> np.ndarray:
    """By the goodness of fit, and by `compare` with the truth; and the statistical error over the values' scatter."""
    counts = np.random.default_rng(seed).poisson(trial.expected, (toys, len(trial.expected))).astype(float)
    return _tested(trial.response, counts, trial.truth, **trial.options)


@jax.jit
def _tested(response, counts, truth, **options):
    def one(toy):
        result = ju.unfold(response, toy, **options)
        errors = result.breakdown()["statistical"].diagonal() ** 0.5
        return result.p_value, result.compare(truth).p_value, result.values, errors

    fit, comparison, values, errors = jax.lax.map(one, counts)
    shares = (errors**2).mean(axis=0) ** 0.5 / values.std(axis=0)
    return jax.numpy.array([(fit < 0.05).mean(), (comparison < 0.05).mean(), jax.numpy.median(shares)])


def groups(seed: int) -> dict[str, list[trials.Trial]]:
    cases = list(features.cases(seed))
    real = list(measurements.real_shapes(seed))
    return {
        "Smooth": [trials.of_case(case) for case in cases if case.kind == "smooth"],
        "A feature of 5 or 40 sigma": [trials.of_case(case) for case in cases if case.significance in (5, 40)][::3],
        "Real shapes, 3,000 events": real[::2],
        "Real shapes, 300,000 events": real[1::2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toys", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=21)
    options = parser.parse_args()
    header("Truths", "Goodness of fit", "compare", "Statistical error over the scatter")
    for name, listed in groups(options.seed).items():
        found = np.array([rejected(trial, options.toys, number) for number, trial in enumerate(listed)])
        row(name, *(f"{np.median(each):.3f} ({each.min():.3f} to {each.max():.3f})" for each in found.T))


if __name__ == "__main__":
    main()
