"""The usual checks of an unfolding, in one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Scalar, as_floats, is_traced, ratio
from jaxunfold.detector import CountsLike, Response, Simulation, as_values
from jaxunfold.methods.reweight.result import Reweighting
from jaxunfold.methods.unfold.model import LinearModel
from jaxunfold.model import BackgroundLike, Experiment, Likelihood, Model, Systematic, weighted
from jaxunfold.results import LIMIT_LEVEL, ONE_SIGMA, Estimate, Fitted, Joined, lacks_value
from jaxunfold.validation import checks
from jaxunfold.validation.analyses import Analysis, Method, as_analysis, quietly
from jaxunfold.validation.draws import Samples
from jaxunfold.validation.quality import quality
from jaxunfold.validation.report import Validation
from jaxunfold.validation.resampling import only_observables
from jaxunfold.validation.stresses import Feature, Stress, broad_stresses, narrow_features, own_factors
from jaxunfold.validation.toys import Case, checked_levels, run
from jaxunfold.validation.truths import finest, folded_finely, refined, reported, signal
from jaxunfold.validation.unbinned import validated

# With fewer, a bin that covers as it should would fail by chance.
LEAST_TOYS = 50
# Bayesian updates that reweight a truth to the data. More would follow their noise.
UPDATES = 4

Alternative: TypeAlias = Stress | Simulation | Response


def validate(
    method: Model | Response | Reweighting,
    counts: CountsLike | None = None,
    *,
    background: BackgroundLike | None = None,
    systematics: Systematic | Sequence[Systematic] = (),
    likelihood: Likelihood | None = None,
    truth: CountsLike | None = None,
    independent: Response | Simulation | None = None,
    stresses: Mapping[str, Alternative] | None = None,
    n: int | None = None,
    seed: int = 0,
    using: Method | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    criterion: str | None = None,
    **options: object,
) -> Validation:
    """Run the usual checks of an unfolding, and give one verdict.

    The result has `passed` unless a check fails. A pass says nothing about features that are sharper than those tested.

    | Check | What is tested | Caution | Failure |
    |---|---|---|---|
    | Convergence | Whether fits fail | Any toy | Over 1% of the toys, or the data |
    | Goodness of fit | The refolded result against the counts | p < 0.01 | p < 0.0001 |
    | Coverage | The 68% intervals in nominal toys | Mean < 0.62, or a bin < 0.45 | Mean < 0.50, or a bin < 0.30 |
    | Stresses | The same for each other truth | As above | As above |
    | Closure | The largest pull of `independent`, for so many bins | p < 0.01 | p < 0.0001 |
    | Bottom line | Chi2 to the nominal truth | It grows, unless that is smeared | It grows either way |
    | Purity, stability, conditioning | They are only reported | An unmeasured bin | |

    A bin covers 0.45 and 0.30 of the time if it is biased by 1.1 and 1.5 of its errors. Nuisances and the simulation's
    statistics fluctuate in the toys wherever the model has them. The bottom-line test asks that unfolding raise chi2 by
    no more than 20%, plus 1. Without counts, it takes the broad bump as its data.

    `Validation` defines purity and stability.

    **The broad stresses** multiply the truth by these factors. u runs from 0 to 1 along the first true axis, in ln x on
    logarithmic edges.

    | Stress | Factor |
    |---|---|
    | Harder and softer index | x to the power ±0.1 on logarithmic edges; elsewhere the same tilt as over two decades |
    | Bump | 1 + 0.5 exp(-(u - 0.4)² / 0.02) |
    | Cutoff | exp(-2 u⁴) |
    | Harder and softer tail | exp(±0.35 d) in open bins with fine bins; d is the distance from the edge over its mean |

    **The narrow stresses** are a bump, a dip and a step that are as wide as the resolution. Each is tried at up to 16
    places, at the sizes that the counts would show at 5 and at 10 sigma, but within half and ten times the spectrum.
    Of each kind, the one that leaves a bin furthest from its interval on noise-free counts gets the toys. These fail a
    strong penalty, or `assume="smooth"`, wherever it would hide such a feature.

    Stresses are folded on the response's fine bins, so they show the bias of bins that are too wide. A plain matrix has
    no fine bins, and cannot show that. The events from outside follow the outermost bins, and the fakes follow the
    signal of their own reco bin. So a method fails if it ends the spectrum at the first edge, or scales the fakes with
    the total, and the counts can show it.

    For a result of `reweight`, the stresses are a tilt and a bump in every variable. The last two checks give way to
    three of its own, for data in gaps of the simulation (a failure), and for uneven weights and observables that are
    finer than the basis (cautions).

    Args:
        method: a `Response`, which stands for `unfold`; a `Model`, which is fitted; or a result of `reweight`. That
            takes only `independent`, `stresses`, `n`, `seed` and `observables`.
        counts: the data. They set the size and the weights of the toys, and are tested for their goodness of fit.
        background: with a `Response`, as for `unfold`.
        systematics: with a `Response`, as for `unfold`.
        likelihood: with a `Response`, as for `unfold`.
        truth: the spectrum of the nominal toys. By default it is the simulated one, scaled to the counts, or else the
            unfolded one.
        independent: other simulated events, or their response with the same bins. Their reco spectrum is unfolded for
            the closure test, which is not run without them.
        stresses: more truths by name, such as the shapes that your analysis must be able to see. Each is like the
            `stress` of `non_closure`, or for `reweight` like the `truth` of `toys`.
        n: the number of toys for each truth. It must be at least 50, since with fewer a sound bin would fail by
            chance. By default it is 300, and 50 for `reweight`.
        seed: the same one gives the same toys.
        using: another method than `unfold`, as for `toys`.
        grid: the fields to scan in each toy, as for `toys`.
        criterion: what chooses the best fit on that `grid`, as for `toys`.
        **options: as for `toys`, such as `bins`, `assume` or `observables`.

    Returns:
        A `Validation`. Print it for the findings, or `save` it with its figures as one HTML file.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> validation = ju.validate(ju.Model(response), [150, 150], n=100)
        >>> validation.passed, list(validation.studies)[:4]
        (True, ['nominal', 'harder index', 'softer index', 'bump'])
    """
    if n is None:
        n = LEAST_TOYS if isinstance(method, Reweighting) else 300
    if not isinstance(method, Model | Response | Reweighting):
        raise InputError(
            f"method must be a Model or a Response, or a result of reweight, but is a {type(method).__name__}"
        )
    if is_traced(method, counts, truth):
        raise InputError("validate draws toys with NumPy, and cannot run under jit, vmap or grad")
    if as_floats("n", n, ()) < LEAST_TOYS:
        raise InputError(f"n must be at least {LEAST_TOYS} for a verdict on the coverage, but is {n}")
    parts = {"background": background, "systematics": systematics or None, "likelihood": likelihood}
    options |= {name: part for name, part in parts.items() if part is not None}
    if isinstance(method, Reweighting):
        checked_levels(n, seed, ())
        observables = only_observables(options, counts=counts, truth=truth, using=using, grid=grid, criterion=criterion)
        return validated(method, observables, independent, stresses or {}, n, seed)  # type: ignore[arg-type]
    analysis = as_analysis(method, using, grid, criterion, options)
    model = analysis.model
    assert model is not None
    response = model.response
    if model.hessian_free:
        raise InputError(f"a response of shape {response.shape} is too large to validate: rebin it")

    with quietly():
        result = None if counts is None else analysis.one(counts)
        spectrum = refined(response, _nominal_truth(analysis, model, counts, result, truth))
        broad = broad_stresses(response)
        cases = {name: _case(analysis, model, spectrum * factors) for name, factors in broad.items()}
        for name, stress in (stresses or {}).items():
            cases[name] = _stressed(f"stresses[{name!r}]", analysis, model, spectrum, stress, counts)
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


def non_closure(
    method: Estimate | Model | Response,
    stress: Alternative = "data",
    counts: CountsLike | None = None,
    *,
    using: Method | None = None,
    **options: object,
) -> Float[Array, " bin"]:
    """The bias of a result if nature is another simulation: that one's counts, unfolded without noise, less its truth.

    Give the bias to `with_source` to add it to the errors. The same stresses go into `validate`, which says whether the
    errors hold them already.

    | `stress` | The other truth |
    |---|---|
    | A `Simulation`, or its `Response` | Its own spectrum, scaled to as many counts as the data |
    | "data" | The simulated spectrum, reweighted on its fine bins by four Bayesian updates to fold to the counts |
    | A factor for each true bin | The simulated spectrum times that |
    | A function | The same, with factors from the true value. It takes one argument for each axis |

    A `Simulation` is folded as its own events are. So it may be reweighted in a column that is not unfolded but changes
    the response, which no stress of the spectrum can show. If it has `reco_weights`, reweight those too. To follow the
    data in a measured column, weight each event by the ratio of that column's histograms in the data and the
    simulation. If the response has no simulated spectrum, the unfolded one takes its place.

    The errors of `unfold` already allow for other shapes of the spectrum, so "data" counts a small part twice there.
    Those of iterative Bayes and Wiener-SVD need it.

    Args:
        method: a result of `unfold`, `unfold_events` or `fit`, before any operation; or a `Response` or a `Model`, as
            for `validate`.
        stress: the other truth.
        counts: the data, where `method` is a `Response` or a `Model`. A result holds its own.
        using: with a `Response`, another method than `unfold`, as for `toys`.
        **options: with a `Response`, they go to `unfold` or `using`.

    Returns:
        The bias of each bin, in events. It is zero for a bin that has no value.

    Examples:
        If the second bin were twice as full, iterative Bayes would lean towards its flat prior. A plain fit would not.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.non_closure(response, [1, 2], [150, 150], using=ju.iterative_bayes).round())
        [ 27. -27.]
        >>> print(abs(ju.non_closure(ju.fit(ju.Model(response), [150, 150]), [1, 2])).round())
        [0. 0.]
    """
    if isinstance(method, Joined | Fitted) and (counts is not None or using or options):
        raise InputError("a result holds its own counts, method and options: to give others, pass its response instead")
    if isinstance(method, Joined):
        return np.concatenate([non_closure(part, stress) for part in method.parts])
    if isinstance(method, Fitted):
        counts = method.experiment.measured
        method = method.model
    if isinstance(method, LinearModel) and method.design.weights is None:
        # The prior must follow the other counts, as it did the data.
        options = {
            name: getattr(method, name) for name in ("background", "systematics", "bins", "assume", "likelihood")
        }
        method = method.response
    if not isinstance(method, Model | Response) or is_traced(method, counts):
        raise InputError("non_closure needs a Model, a Response, or a result of unfold or fit before any operation")
    analysis = as_analysis(method, using, None, None, options)
    model = analysis.model
    assert model is not None
    with quietly():
        result = None if counts is None or model.response.simulated is not None else analysis.one(counts)
        spectrum = refined(model.response, _nominal_truth(analysis, model, counts, result, None))
        case = _stressed("stress", analysis, model, spectrum, stress, counts)
        found = analysis.one(case.expected)
    if not found.converged:
        raise InputError("the counts of this stress could not be unfolded: the fit failed")
    return np.where(lacks_value(found), 0.0, found.values - case.reported)


def _stressed(
    label: str, analysis: Analysis, model: Model, spectrum: Array, stress: Alternative, counts: CountsLike | None
) -> Case:
    if isinstance(stress, Simulation | Response):
        return checks.own_case(label, analysis, model, folded_finely(model, spectrum)[0], stress)[1]
    if not isinstance(stress, str):
        return _case(analysis, model, spectrum * own_factors(label, stress, model.response))
    if stress != "data" or counts is None:
        raise InputError(f'{label} is {stress!r}, but the only word for a stress is "data", which needs the counts')
    measured = np.maximum(model.checked_counts(counts).counts, 0.0)
    fine = finest(model.response)
    for _ in range(UPDATES):
        excess = ratio(measured, folded_finely(model, spectrum)[1]) - 1
        spectrum = spectrum * (1 + ratio(fine.matrix.T @ excess, fine.matrix.sum(axis=0)))
    return _case(analysis, model, spectrum)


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
