"""The checks of `validate` for a result of `reweight`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jaxunfold.detector import Simulation
from jaxunfold.methods.reweight.result import FINER, STRAY, UNEVEN, Reweighting
from jaxunfold.results import LIMIT_LEVEL, ONE_SIGMA, stack
from jaxunfold.validation import checks
from jaxunfold.validation.analyses import quietly
from jaxunfold.validation.report import Check, Validation
from jaxunfold.validation.resampling import Experiments, Nature, Observables


def validated(
    weights: Reweighting,
    observables: Observables | None,
    independent: Simulation | None,
    stresses: Mapping[str, Nature],
    n: int,
    seed: int,
) -> Validation:
    """The truths are the fitted one, and that with a tilt and with a bump in the normal score of every variable."""
    experiments = Experiments(weights, observables)
    scores = weights.basis.normal_scores(weights.inputs.rows.true)
    truths: dict[str, Nature] = {
        "nominal": lambda _: 1.0,
        "tilt": lambda _: np.exp(0.2 * scores.mean(axis=0)),
        "bump": lambda _: 1 + 0.3 * np.exp(-0.5 * ((scores - 0.5) / 0.3) ** 2).sum(axis=0),
        **stresses,
    }
    studies = {
        name: experiments.study(each, n, seed, (ONE_SIGMA, LIMIT_LEVEL), True, True) for name, each in truths.items()
    }
    with quietly():
        result = stack({name: weights.in_bins(*each) for name, each in experiments.located.items()})
    doubts = weights.doubts()
    fine = [name for name in experiments.located if FINER in result.select(name).facts()]
    found = [
        checks.convergence(studies, result),
        checks.p_value(weights.p_value),
        *(checks.coverage(name, study, None) for name, study in studies.items()),
        _closure(experiments, independent),
        Check("overlap", "FAIL" if STRAY in doubts else "pass", doubts.get(STRAY, "the simulation covers the data")),
        Check(
            "even weights",
            "caution" if UNEVEN in doubts else "pass",
            doubts.get(UNEVEN, f"the weights leave {weights.effective_events:,.0f} effective events"),
        ),
        Check("basis", "caution" if fine else "pass", f"observables finer than the basis: {', '.join(fine) or 'none'}"),
    ]
    return Validation(tuple(found), studies, None, None, result)


def _closure(experiments: Experiments, independent: Simulation | None) -> Check:
    """Unfold the reco values of another simulation, scaled to the size of the data."""
    names = [name for name in experiments.located if name in experiments.weights.names]
    if independent is None or not names:
        return Check("closure", "not run", "pass other simulated events as independent, and observe a variable")
    inputs = experiments.inputs
    other = inputs.reader.whole("independent", independent, True)
    scale = experiments.factors @ inputs.rows.at_reco[:, 0] / other.at_reco.sum()
    measured = other._replace(true=(), reco_weights=scale * other.reco_weights)
    with quietly():
        result = experiments.unfolded(np.arange(inputs.rows.size), measured, None, True, np.zeros(len(inputs.shifts)))
    own = other.take(np.flatnonzero(other.counted))
    table = dict(zip(experiments.weights.names, own.true, strict=True))
    truth = [experiments.located[name][1].count(table[name], scale * own.weights[:, 0]).counts for name in names]
    return checks.agreement(stack({name: result.select(name) for name in names}), np.concatenate(truth))
