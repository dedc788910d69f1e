"""The usual checks of an unfolding, in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Scalar, as_floats, is_traced, ratio
from jaxunfold.detector import CountsLike, Response, as_values
from jaxunfold.model import BackgroundLike, Experiment, Likelihood, Model, Systematic, weighted
from jaxunfold.results import LIMIT_LEVEL, ONE_SIGMA, Estimate
from jaxunfold.validation import checks
from jaxunfold.validation.analyses import Analysis, Method, as_analysis, quietly
from jaxunfold.validation.draws import Samples
from jaxunfold.validation.quality import quality
from jaxunfold.validation.report import Validation
from jaxunfold.validation.stresses import Feature, Stress, broad_stresses, narrow_features
from jaxunfold.validation.toys import Case, run
from jaxunfold.validation.truths import finest, folded_finely, refined, reported, signal

# With fewer, a bin that covers as it should would fail by chance.
LEAST_TOYS = 50


def validate(
    method: Model | Response,
    counts: CountsLike | None = None,
    *,
    background: BackgroundLike | None = None,
    systematics: Systematic | Sequence[Systematic] = (),
    likelihood: Likelihood | None = None,
    truth: CountsLike | None = None,
    independent: Response | None = None,
    stresses: Mapping[str, Stress] | None = None,
    n: int = 300,
    seed: int = 0,
    using: Method | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    criterion: str | None = None,
    **options: object,
) -> Validation:
    """Check an analysis: coverage under broad and narrow stresses, closure, the bottom-line test and the response.

    Args:
        method: a `Model`, or a `Response` for `unfold`, which then takes `background`, `systematics` and
            `likelihood`. `using`, `grid`, `criterion` and `options` are as for `toys`.
        counts: the data. They set the size and the weights of the toys, and are tested for their goodness of fit.
        truth: the spectrum of the nominal toys. By default the simulated one, scaled to the counts;
            failing that, the unfolded one.
        independent: a response with the same bins, from other simulated events, for the closure test.
        stresses: more reweightings of the truth by name: a factor for each true bin, or a function of
            the true value (one argument for each axis).
        n: toys for each truth; at least 50.
    """
    if not isinstance(method, Model | Response):
        raise InputError(f"method must be a Model or a Response, but is a {type(method).__name__}")
    if is_traced(method, counts, truth):
        raise InputError("validate draws toys with NumPy, and cannot run under jit, vmap or grad")
    if as_floats("n", n, ()) < LEAST_TOYS:
        raise InputError(f"n must be at least {LEAST_TOYS} for a verdict on the coverage, but is {n}")
    parts = {"background": background, "systematics": systematics or None, "likelihood": likelihood}
    options |= {name: part for name, part in parts.items() if part is not None}
    analysis = as_analysis(method, using, grid, criterion, options)
    model = analysis.model
    assert model is not None
    response = model.response
    if model.hessian_free:
        raise InputError(f"a response of shape {response.shape} is too large to validate: rebin it")

    with quietly():
        result = None if counts is None else analysis.one(counts)
        spectrum = refined(response, _nominal_truth(analysis, model, counts, result, truth))
        broad = broad_stresses(response, stresses or {})
        cases = {name: _case(analysis, model, spectrum * factors) for name, factors in broad.items()}
        nominal = cases["nominal"]
        closure = checks.closure(analysis, model, nominal.truth, independent)
        tested = analysis.one(cases["bump"].expected) if result is None else result
        bottom_line = checks.bottom_line(tested, model, nominal)

        weights = 1.0 if counts is None else Experiment.single(model, counts).event_weights(model)
        variance = checks.count_variance(model, nominal.expected) + (weights - 1) * nominal.expected
        worst = _best_hidden(analysis, model, spectrum, narrow_features(response, spectrum, variance), weights)
        worst = {name: feature for name, feature in worst.items() if name not in cases}
        cases |= {name: _case(analysis, model, spectrum * feature.factors) for name, feature in worst.items()}
        # Whatever the errors include must also fluctuate, or it would hide a bias.
        varied = (bool(model.nuisance_names), response.variance is not None or Samples.are_in(model))
        each = run(analysis, list(cases.values()), n, seed, [LIMIT_LEVEL], *varied, weights)
        studies = dict(zip(cases, each, strict=True))
    separation = quality(response, nominal.truth, nominal.expected)
    found = [
        checks.convergence(studies, result),
        *([] if result is None else [checks.goodness_of_fit(result)]),
        *(checks.coverage(name, study, worst.get(name)) for name, study in studies.items()),
        closure,
        bottom_line,
        *checks.separation(separation, response),
    ]
    return Validation(tuple(found), studies, separation, response, result)


def _case(analysis: Analysis, model: Model, spectrum: Float[Array, " fine"]) -> Case:
    response = model.response
    values, expected = folded_finely(model, spectrum)
    bins = analysis.bins or response.true_bins
    in_bins = values if bins is response.true_bins else reported(spectrum, finest(response).true_bins, bins)
    return Case(values, in_bins, expected)


def _best_hidden(
    analysis: Analysis,
    model: Model,
    spectrum: Float[Array, " fine"],
    features: dict[str, list[Feature]],
    weights: Scalar,
) -> dict[str, Feature]:
    """Of each kind, the feature that leaves a bin furthest outside its interval when the counts have no noise."""
    cases = [_case(analysis, model, spectrum * feature.factors) for kind in features.values() for feature in kind]
    truths = np.array([case.reported for case in cases])
    counts = weighted(np.array([case.expected for case in cases]) / weights, weights)
    found = analysis.each(counts, None, (ONE_SIGMA, LIMIT_LEVEL), truths.shape[1])
    low, high = found.intervals[:, 0].swapaxes(0, 1)
    bounded = np.isfinite(high - low)
    low, high = np.where(bounded, [low, high], 0.0)
    misses = ratio(abs(truths - (low + high) / 2), high - low).max(axis=1).reshape(len(features), -1)
    return {name: kind[row.argmax()] for (name, kind), row in zip(features.items(), misses, strict=True)}


def _nominal_truth(
    analysis: Analysis, model: Model, counts: CountsLike | None, result: Estimate | None, truth: CountsLike | None
) -> Float[Array, " true"]:
    response = model.response
    if truth is not None:
        values = as_values("truth", truth, response.true_bins, nonnegative=True)
    elif response.simulated is not None:
        values = response.simulated
        if counts is not None:
            excess = model.checked_counts(counts).counts.sum() - model.fold(0 * values).sum()
            values = values * max(excess, 1.0) / (signal(response, values).sum() or 1.0)
    elif result is not None:
        values = np.maximum(np.nan_to_num(analysis.in_true_bins(result)), 0)
    else:
        raise InputError("validate needs a spectrum for its toys: pass counts or truth, or give the response simulated")
    if not signal(response, values).any():
        raise InputError("the spectrum for the toys gives no counts: pass another as truth")
    return values
