"""The covariance between observables of the same events. docs/explanation/correlations.md has the formulas."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxunfold._core import Array, Float, compiled, dense, finite_part, ratio, replace, symmetric_power
from jaxunfold.detector import Binning
from jaxunfold.methods.events.inputs import BinnedEvents
from jaxunfold.methods.unfold.design import Plan, designed
from jaxunfold.methods.unfold.linear import Unfolding
from jaxunfold.methods.unfold.model import Design
from jaxunfold.methods.unfold.nuisances import Unexplained
from jaxunfold.model import Experiment
from jaxunfold.results import NUISANCE_FITS, SIMULATION, STATISTICAL, Joined, stack

# A nuisance whose error the counts lower by less than this follows them too little to matter.
UNCONSTRAINED = 0.995
# The correlations of a source have no direction with less than this share of the variance, but for rounding.
LEAST_VARIANCE = 1e-10
# Two sums of bins are the same sum if their difference has less than this share of their statistical variance.
EXACT = 1e-4


def joint_result(events: BinnedEvents, results: dict[str, Unfolding], plans: Sequence[Plan]) -> Joined:
    """The `results` of all observables, with the covariance that each source gives between them."""
    parts = list(results.values())
    alone = stack(results, {})
    if len(parts) == 1:
        return alone
    own = alone.linearisation.sources

    def from_events(gains: Sequence[Array]) -> list[Array]:
        signal, *backgrounds = events.simulated
        simulated = signal.covariance(*zip(*map(_by_simulation, parts, gains), strict=True))
        measured = np.sum([each.covariance(gains) for each in events.measured], axis=0)
        return [measured, sum((each.covariance(gains) for each in backgrounds), simulated)]

    def matched(found: Array, *names: str) -> Array:
        # A result takes its variances from the fitted counts, and not the observed ones. Stretching each observable
        # to those keeps the whole semidefinite.
        stretch = _stretch(found, np.sum([own[name] for name in names], axis=0), alone.bins)
        return stretch @ found @ stretch.T

    gains = [np.asarray(part.linearisation.gain) for part in parts]
    names = (STATISTICAL, SIMULATION)
    cross = dict(zip(names, map(matched, from_events(gains), names), strict=True))
    more = list(map(_through_nuisances, parts, plans))
    if any(map(np.any, more)):
        whole = np.sum(from_events(list(map(np.add, gains, more))), axis=0)
        cross[NUISANCE_FITS] = matched(whole, *names, NUISANCE_FITS) - sum(cross.values())
    return _with_exact_constraints(stack(results, cross))


def _by_simulation(result: Unfolding, gain: Float[Array, "bin reco"]) -> tuple[Array, Array]:
    """d values / d the simulated weights, in each reco bin and in each true bin, for a response of their ratios."""
    response = result.model.response
    assert response.simulated is not None
    by_reco = -gain * ratio(response.signal(result.values), response.signal(response.simulated))
    by_true = gain @ dense(response.folding.matrix) * ratio(result.values, response.simulated)
    return by_reco, by_true * (response.generated_variance is not None)


def _through_nuisances(result: Unfolding, plan: Plan) -> Float[Array, "bin reco"] | float:
    """What the gain lacks, since the fitted nuisances follow the counts too."""
    linear = result.linearisation
    if min(result.constraints.values(), default=1) > UNCONSTRAINED:
        return 0.0
    free = result.model.sources.free
    pull = np.asarray(_pull(plan, plan.expected or result.experiment, result.model.design))
    return linear.slopes.T @ linear.nuisance_covariance[:, free] @ pull


@compiled
def _pull(plan: Plan, experiment: Experiment, design: Design) -> Float[Array, "free reco"]:
    """d / d counts of the force with which they pull on the profiled nuisances."""
    model, misfit, _ = experiment.prepared(plan.model)
    fit = Unexplained.of(model, designed(plan._replace(model=model), misfit, design.held, design.held_root), misfit)
    return -jax.jacfwd(lambda counts: replace(fit, excess=counts).gradient(design.held[model.sources.free]))(fit.excess)


def _stretch(found: Array, wanted: Array, bins: Binning) -> Float[Array, "bin bin"]:
    """The block-diagonal T for which T `found` T' has each observable's block of `wanted`."""
    errors, targets = (np.sqrt(np.diagonal(finite_part(each))) for each in (found, wanted))
    correlation = ratio(found, np.outer(errors, errors)) + np.diag(errors == 0)
    target = ratio(finite_part(wanted), np.outer(targets, targets))
    stretch = np.zeros_like(found)
    for span in bins.slices.values():
        block = span, span
        stretch[block] = symmetric_power(target[block], 0.5) @ symmetric_power(correlation[block], -0.5, LEAST_VARIANCE)
    return ratio(targets[:, None] * stretch, errors)


def _with_exact_constraints(result: Joined) -> Joined:
    """Without a scatter in what all data give alike, such as two totals, so that `compare` counts no freedom there."""
    linear = result.linearisation
    statistical = finite_part(linear.sources[STATISTICAL])
    whiten = _stretch(statistical, np.eye(len(statistical)), result.bins)
    shares, directions = np.linalg.eigh(whiten @ statistical @ whiten.T)
    exact = directions[:, shares < EXACT].T @ whiten
    scatter = finite_part(result.propagated())
    kept = (
        np.eye(len(scatter))
        - np.diagonal(scatter)[:, None] * exact.T @ np.linalg.pinv(exact * np.diagonal(scatter) @ exact.T) @ exact
    )
    scatter = np.where(np.isinf(result.propagated()), np.inf, kept @ scatter @ kept.T)
    return replace(result, record=result.record._replace(linearisation=linear._replace(scatter=scatter)))
