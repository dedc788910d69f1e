"""Pseudo-experiments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Scalar, is_traced, warn
from jaxunfold.detector import CountsLike, Numbered, Response, as_flat_counts, as_values
from jaxunfold.methods.reweight.result import Reweighting
from jaxunfold.model import Model, weighted
from jaxunfold.results import ONE_SIGMA, sigmas
from jaxunfold.solver.batching import gather
from jaxunfold.validation.analyses import Analysis, Findings, Method, as_analysis
from jaxunfold.validation.draws import PseudoData, Samples
from jaxunfold.validation.resampling import Experiments, Nature, only_observables
from jaxunfold.validation.study import Study
from jaxunfold.validation.truths import finest, refined, reported

# They take 8 GB.
MOST_NUMBERS = 1_000_000_000
# Numbers held at once while a batch of toys is drawn and unfolded.
_BATCH_NUMBERS = 2**25
# Backgrounds and variations are drawn anew at least so often. Each time takes a new model, so a few toys share it.
SETS_OF_SAMPLES = 64


class Case(NamedTuple):
    """A truth in the response's bins and in those of the results, and its mean counts."""

    truth: Float[Array, " true"]
    reported: Float[Array, " bin"]
    expected: Float[Array, " reco"]


def toys(
    method: Model | Response | Method | Reweighting,
    truth: CountsLike | Nature,
    n: int | None = None,
    seed: int = 0,
    *,
    expected: CountsLike | None = None,
    nuisances: bool = False,
    simulation: bool = False,
    levels: Sequence[float] = (),
    using: Method | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    criterion: str | None = None,
    **options: object,
) -> Study:
    """Unfold pseudo-experiments of a known truth, and measure the bias, the pulls and the coverage of each bin.

    | To study | Call |
    |---|---|
    | `unfold` | `toys(response, truth, background=..., systematics=..., bins=..., assume=...)` |
    | A fit at a fixed strength | `toys(model, truth)` |
    | The strength chosen in each toy | `toys(model, truth, grid={"tau": taus}, criterion="l_curve")` |
    | Another method of a response | `toys(response, truth, using=ju.iterative_bayes, iterations=4)` |
    | Any function of the counts | `toys(function, truth, expected=mean_counts)` |
    | `reweight` | `toys(weights, lambda true: 1 + 0.2 * np.tanh(true["y"]), observables={"x": edges})` |

    The likelihood draws the counts. They are Poisson and unweighted by default, or normal with the covariance of a
    `Gaussian`. The counts of an `OffRegion` are drawn anew in each toy. For `unfold` the truth is folded on the fine
    bins, with the simulated shape tilted in each bin to follow it. Toys of `reweight` are drawn from its simulated
    events.

    `unfold`, fits and iterative Bayes run as one compiled program, in batches of bounded size. Strict bounds and other
    functions are called once for each toy. Failed toys give a warning, and are left out of the figures for each bin.

    Args:
        method: a `Response`, which stands for `unfold`; a `Model` that is small enough to have a covariance; a result
            of `reweight`; or a function of the counts. A function returns an `Estimate`, `(values, errors)` or
            `(values, covariance)`.
        truth: the events in each of the response's true bins, also if `bins=` puts the study in others. For
            `reweight` it is nature's weight of each simulated event, or a function of the true columns that
            multiplies the fitted weights.
        n: the number of toys. By default it is 1,000, and 100 for `reweight`, where each is a whole fit of the events.
        seed: the same one gives the same toys.
        expected: the mean counts, background included, in place of the folded `truth`. A function needs them.
        nuisances: whether each toy draws the nuisance parameters from their priors.
        simulation: whether each toy is folded with a response that varies within the simulation's errors. Simulated
            backgrounds and the samples behind the systematics are then drawn anew at least 64 times, or for each toy.
        levels: those of more intervals to keep besides the 68.27% one, for `coverage_at` and `score_at`.
        using: with a `Response`, another method `function(response, counts, **options)`.
        grid: with a `Model`, the values of the fields to `scan` in each toy, by name.
        criterion: what chooses the best fit on that `grid`, as for `Scan.best`.
        **options: they go to `unfold`, `using` or the function. With a `Response`, a `background` is also added to the
            toys. A result of `reweight` takes only `observables`, which is a dict with the edges of some true columns,
            or with `(values, edges)` under any other name. By default each variable is cut into up to seven bins.

    Returns:
        A `Study`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> study = ju.toys(ju.Model(response), [100, 200], n=100)
        >>> print(study.values.shape, abs(study.coverage - 0.68) < 0.15)
        (100, 2) [ True  True]
    """
    if isinstance(method, Reweighting):
        n = 100 if n is None else n
        observables = only_observables(options, expected=expected, using=using, grid=grid, criterion=criterion)
        experiments = Experiments(method, observables)
        study = experiments.study(truth, n, seed, checked_levels(n, seed, levels), nuisances, simulation)  # type: ignore[arg-type]
    else:
        n = 1000 if n is None else n
        analysis = as_analysis(method, using, grid, criterion, options)
        if is_traced(analysis.model, truth, expected):
            raise InputError("toys are drawn with NumPy, and cannot run under jit, vmap or grad")
        case = _checked_case(analysis, truth, expected)  # type: ignore[arg-type]
        (study,) = run(analysis, [case], n, seed, levels, nuisances, simulation)
    if study.failures:
        warn(f"{study.failures} of {n} toys failed; the figures leave them out and may be too kind")
    return study


def checked_levels(n: int, seed: int, levels: Sequence[float]) -> tuple[float, ...]:
    """Checks all three, and gives the levels to keep."""
    for name, value, least in (("n", n, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number, {least} or more, but is {value!r}")
    levels = tuple(dict.fromkeys([ONE_SIGMA, *map(float, np.atleast_1d(levels))]))
    for level in levels:
        sigmas(level)
    return levels


def run(
    analysis: Analysis,
    cases: Sequence[Case],
    n: int,
    seed: int,
    levels: Sequence[float],
    nuisances: bool,
    simulation: bool,
    weights: Scalar = 1.0,
) -> list[Study]:
    """`n` toys of each case, all in one batch, of events with these `weights`."""
    levels = checked_levels(n, seed, levels)
    size = len(cases[0].reported)
    if (kept := n * len(cases) * size * (2 + 2 * len(levels))) > MOST_NUMBERS:
        raise InputError(f"{n:,} toys would keep {kept:,} numbers, past the limit of {MOST_NUMBERS:,}")

    model = analysis.model
    sources = [PseudoData(model, case.truth, case.expected, seed, nuisances, simulation) for case in cases]
    per_toy = len(cases) * max(analysis.numbers_per_toy(len(cases[0].expected), size), sources[0].numbers_per_toy)
    batch = 1 << (max(_BATCH_NUMBERS // per_toy, 1).bit_length() - 1)
    samples = Samples(model, seed) if model is not None and simulation and Samples.are_in(model) else None
    if samples is not None:
        batch = min(batch, 1 << max((n // SETS_OF_SAMPLES).bit_length() - 1, 0))

    def batches() -> Iterator[tuple[int, Findings]]:
        """Each leaf is [toy, case, ...]."""
        for start in range(0, n, batch):
            draws = [source.draw(min(batch, n - start), weights) for source in sources]
            counts, off = jax.tree.map(lambda *rows: np.stack(rows, axis=1).reshape(-1, rows[0].shape[1]), *draws)
            own = analysis if samples is None else analysis.remade(samples.draw())
            found = own.each(weighted(counts, weights), off, levels, size)
            yield start, jax.tree.map(lambda leaf: leaf.reshape(-1, len(cases), *leaf.shape[1:]), found)

    found = gather(batches(), n, "all toys")
    sound = np.isfinite(found.values).all(axis=-1) & ~np.isnan(found.errors).any(axis=-1)
    converged = found.converged & sound & ~np.isnan(found.intervals).any(axis=(2, 3, 4))
    bins = analysis.bins or Numbered(size)
    unmeasured: Array = np.zeros(size, bool)
    if model is not None:
        unmeasured = reported(1.0 * (model.efficiency > 0), model.response.true_bins, bins) == 0
    return [
        Study(
            truth=case.reported,
            values=found.values[:, number],
            errors=found.errors[:, number],
            intervals=found.intervals[:, number].transpose(1, 2, 0, 3),
            converged=converged[:, number],
            strengths={name: chosen[:, number] for name, chosen in found.strengths.items()},
            bins=bins,
            levels=levels,
            method=analysis.name,
            unmeasured=unmeasured,
        )
        for number, case in enumerate(cases)
    ]


def _checked_case(analysis: Analysis, truth: CountsLike, expected: CountsLike | None) -> Case:
    if analysis.model is None or analysis.bins is None:
        values = as_flat_counts("truth", truth, predicted=True).counts
        if expected is None:
            return Case(values, values, analysis.fold(values))
        return Case(values, values, as_flat_counts("expected", expected, predicted=True).counts)
    response = analysis.model.response
    values = as_values("truth", truth, response.true_bins)
    means = analysis.fold(values) if expected is None else as_values("expected", expected, response.reco_bins)
    if analysis.bins is response.true_bins:
        return Case(values, values, means)
    return Case(values, reported(refined(response, values), finest(response).true_bins, analysis.bins), means)
