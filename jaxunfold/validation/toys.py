"""Pseudo-experiments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced
from jaxunfold.detector.binning import Numbered
from jaxunfold.detector.measured import as_measured
from jaxunfold.errors import InputError, warn
from jaxunfold.results.estimate import ONE_SIGMA, sigmas
from jaxunfold.validation.analyses import Analysis, as_analysis
from jaxunfold.validation.draws import PseudoData
from jaxunfold.validation.study import Study

MOST_NUMBERS = 1_000_000_000
# Numbers held at once while a batch of toys is drawn and unfolded.
_BATCH_NUMBERS = 2**25


def toys(
    method: Any,
    truth: ArrayLike,
    n: int = 1000,
    seed: int = 0,
    *,
    expected: ArrayLike | None = None,
    nuisances: bool = False,
    simulation: bool = False,
    levels: Sequence[float] = (),
    using: Callable[..., Any] | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    criterion: str | None = None,
    **options: Any,
) -> Study:
    """Unfold `n` pseudo-experiments of `truth`, and measure bias, pulls and coverage.

    Args:
        method: a `Model`, which is fitted; a `Response`, for `unfold`; or a function of the counts that
            returns an `Estimate` or `(values, errors)`, and then needs `expected`.
        expected: the mean counts, background included, if they are not the folded `truth`.
        nuisances: draw the nuisance parameters from their priors in each toy.
        simulation: let the response vary within the simulation's statistical errors in each toy.
        levels: of more intervals to keep besides the 68.27% one, for `coverage_at` and `score_at`.
        using: with a `Response`, another `function(response, counts, **options)`, such as `iterative_bayes`.
        grid, criterion: with a `Model`, scan these fields (`{"tau": taus}`) and take the best in each toy.
        options: go to `unfold` or `using`; a `background` is also added to the toys.

    Counts are Poisson, or normal for a `Gaussian` likelihood. Off counts are drawn anew in each toy.
    """
    analysis = as_analysis(method, using, grid, criterion, options)
    study = run(analysis, truth, expected, n, seed, levels, nuisances, simulation)
    if study.failures:
        warn(f"{study.failures} of {n} toys failed; the figures leave them out and may be too kind")
    return study


def run(
    analysis: Analysis,
    truth: ArrayLike,
    expected: ArrayLike | None,
    n: int,
    seed: int,
    levels: Sequence[float] = (),
    nuisances: bool = False,
    simulation: bool = False,
) -> Study:
    """`toys` for an `Analysis`, without the warning."""
    if is_traced(analysis.model, truth, expected):
        raise InputError("toys are drawn with NumPy, and cannot run under jit, vmap or grad")
    for name, value, least in (("n", n, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number, {least} or more, but is {value!r}")
    levels = tuple(dict.fromkeys([ONE_SIGMA, *map(float, np.atleast_1d(levels))]))
    for level in levels:
        sigmas(level)
    bins, truth, expected = _checked_spectra(analysis, truth, expected)
    if (kept := n * len(truth) * (2 + 2 * len(levels))) > MOST_NUMBERS:
        raise InputError(f"{n:,} toys would keep {kept:,} numbers, past the limit of {MOST_NUMBERS:,}")

    data = PseudoData(analysis.model, truth, expected, seed, nuisances, simulation)
    per_toy = max(analysis.numbers_per_toy(len(expected), len(truth)), data.numbers_per_toy)
    size, whole = 1 << (max(_BATCH_NUMBERS // per_toy, 1).bit_length() - 1), None
    for start in range(0, n, size):
        batch = analysis.each(*data.draw(min(size, n - start)), levels, len(truth))
        if whole is None:
            whole = jax.tree.map(lambda leaf: np.empty((n, *leaf.shape[1:]), leaf.dtype), batch)
        for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(batch), strict=True):
            target[start : start + size] = part
    assert whole is not None
    sound = np.isfinite(whole.values).all(axis=1) & ~np.isnan(whole.errors).any(axis=1)
    converged = whole.converged & sound & ~np.isnan(whole.intervals).any(axis=(1, 2, 3))
    intervals = np.moveaxis(whole.intervals, 0, 2)
    return Study(truth, whole.values, whole.errors, intervals, converged, whole.strengths, bins, levels, analysis.name)


def _checked_spectra(analysis: Analysis, truth: ArrayLike, expected: ArrayLike | None) -> tuple[Any, Array, Array]:
    model = analysis.model
    if model is None:
        if expected is None:
            raise InputError("a function has no response to fold the truth with: pass the expected counts")
        truth = as_floats("truth", truth).ravel()
        return Numbered(len(truth)), truth, as_floats("expected", expected, (None,))
    response = model.response
    truth = as_measured("truth", truth, response.true_bins).counts
    if expected is None:
        return response.true_bins, truth, np.asarray(model.fold(truth))
    return response.true_bins, truth, as_measured("expected", expected, response.reco_bins).counts
