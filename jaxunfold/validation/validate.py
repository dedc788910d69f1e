"""The usual checks of an unfolding, in one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats
from jaxunfold.detector.measured import as_measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.model import Model
from jaxunfold.validation import checks
from jaxunfold.validation.analyses import as_analysis, quietly
from jaxunfold.validation.quality import quality
from jaxunfold.validation.report import Validation
from jaxunfold.validation.stresses import signal, stressed
from jaxunfold.validation.toys import run

LEAST_TOYS = 50


def validate(
    method: Model | Response,
    counts: ArrayLike | None = None,
    *,
    background: Any = None,
    systematics: Sequence[Any] = (),
    likelihood: Any = None,
    truth: ArrayLike | None = None,
    independent: Response | None = None,
    stresses: Mapping[str, Any] | None = None,
    n: int = 300,
    seed: int = 0,
    using: Callable[..., Any] | None = None,
    grid: Mapping[str, ArrayLike] | None = None,
    criterion: str | None = None,
    **options: Any,
) -> Validation:
    """Check an analysis: coverage, stress tests, closure, the bottom-line test and the response.

    Args:
        method: a `Model`, or a `Response` for `unfold`, which then takes `background`, `systematics` and
            `likelihood`. `using`, `grid`, `criterion` and `options` are as for `toys`.
        counts: the data. They set the size of the toys, and are tested for their goodness of fit.
        truth: the spectrum of the nominal toys. By default the simulated one, scaled to the counts;
            failing that, the unfolded one.
        independent: a response with the same bins, from other simulated events, for the closure test.
        stresses: more reweightings of the truth by name: a factor for each true bin, or a function of
            the true value (one argument for each axis).
        n: toys for each truth.
    """
    if not isinstance(method, Model | Response):
        raise InputError(f"method must be a Model or a Response, but is a {type(method).__name__}")
    if as_floats("n", n, ()) < LEAST_TOYS:
        raise InputError(f"n must be at least {LEAST_TOYS} for a verdict on the coverage, but is {n}")
    parts = {"background": background, "systematics": systematics or None, "likelihood": likelihood}
    options |= {name: part for name, part in parts.items() if part is not None}
    analysis = as_analysis(method, using, grid, criterion, options)
    model = analysis.model
    if model.hessian_free:
        raise InputError(f"a response of shape {model.response.shape} is too large to validate: rebin it")

    with quietly():
        result = None if counts is None else analysis.one(counts)
        truth = _nominal_truth(model, counts, result, truth)
        closure = checks.closure(analysis, truth, independent)
        cases = stressed(model, truth, dict(stresses or {}))
        # Whatever the errors include must also fluctuate, or it would hide a bias.
        nuisances, simulation = bool(model.nuisance_names), model.response.variance is not None
        studies = {name: run(analysis, *case, n, seed, [0.95], nuisances, simulation) for name, case in cases.items()}
        tested = analysis.one(cases["bump"][1]) if result is None else result
        bottom_line = checks.bottom_line(tested, model, truth)
    separation = quality(model.response, *cases["nominal"])
    found = [
        checks.convergence(studies, result),
        *([] if result is None else [checks.goodness_of_fit(result)]),
        *(checks.coverage(name, study) for name, study in studies.items()),
        closure,
        bottom_line,
        *checks.separation(separation, model.response),
    ]
    return Validation(tuple(found), studies, separation, model.response, result)


def _nominal_truth(model: Model, counts: Any, result: Any, truth: ArrayLike | None) -> Array:
    response = model.response
    if truth is not None:
        truth = as_measured("truth", truth, response.true_bins, nonnegative=True).counts
    elif response.simulated is not None:
        truth = response.simulated
        if counts is not None:
            total = as_measured("counts", counts, response.reco_bins).counts.sum()
            truth = truth * max(total - model.fold(0 * truth).sum(), 1.0) / (signal(response, truth).sum() or 1.0)
    elif result is not None:
        truth = np.maximum(np.nan_to_num(result.values), 0)
    else:
        raise InputError("validate needs a spectrum for its toys: pass counts or truth, or give the response simulated")
    if not signal(response, truth).any():
        raise InputError("the spectrum for the toys gives no counts: pass another as truth")
    return truth
