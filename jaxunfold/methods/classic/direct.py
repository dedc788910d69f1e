"""The result of any method that gives its values together with their derivatives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, compiled, diagonal_of, ratio, replace, sandwich, xp
from jaxunfold.detector import Response
from jaxunfold.model import POISSON, BackgroundLike, Deviance, Likelihood, Model, SystematicsLike
from jaxunfold.model.systematics.nuisances import Nuisances
from jaxunfold.model.systematics.simulated import as_systematics
from jaxunfold.results import (
    SIMULATION,
    STATISTICAL,
    CountIntervals,
    EmptyBinIntervals,
    Estimate,
    Goodness,
    Labels,
    Linearisation,
    Record,
    Refolding,
    same_sign_shifts_of,
    unfitted_step,
    with_unseen_flagged,
)

# A dense matrix of so many entries takes 200 MB.
MOST_ENTRIES = 25_000_000


class Derivatives(NamedTuple):
    """A method's values, and how they change with its inputs.

    Attributes:
        gain: d values / d counts.
        by_background: d values / d background.
        by_feed_in: d values / d each of the columns of the response's `Outside`, if it has one.
        simulation: the covariance from the simulation's finite size, if the method carries it.
        at_zero: the bins that hold nothing, and so have no derivatives.
    """

    values: Float[Array, " true"]
    gain: Float[Array, "true reco"]
    by_background: Float[Array, "true reco"]
    by_feed_in: Float[Array, "row true reco"] | None
    simulation: Float[Array, "true true"] | None
    at_zero: Bool[Array, " true"]


def classic_model(
    response: Response,
    background: BackgroundLike | None,
    systematics: SystematicsLike,
    likelihood: Likelihood = POISSON,
) -> Model:
    """A model whose nuisances are only those of the `systematics`, and are all propagated."""
    model = Model(response, likelihood=likelihood, background=background)
    own = [replace(each, profiled=False) for each in as_systematics(systematics, response, model.backgrounds)]
    sources = Nuisances.of(own, response, model.backgrounds, None)
    if np.isinf(sources.spread).any():
        raise InputError("this method fits no nuisance, so each needs a prior: give one, or use unfold")
    return replace(model, systematics=tuple(own), sources=sources)


def check_size(shape: tuple[int, int]) -> None:
    if max(shape) * shape[1] > MOST_ENTRIES:
        raise InputError(
            f"a response of shape {shape} is past this method's limit of {MOST_ENTRIES:,} entries in a matrix: use fit"
        )


def folding_matrix(model: Model) -> Float[Array, "reco true"]:
    """The dense matrix, with the events from outside the true range added to the bins that they follow."""
    check_size(model.response.shape)
    return _at_centres(model.bare)[0] if model.sources.size else model.matrix_at(None)


def background_of(model: Model) -> Float[Array, " reco"]:
    """The sum of all backgrounds, with those that are measured."""
    if model.sources.size:
        return _at_centres(model.bare)[1]
    return np.zeros(model.response.shape[0]) if model.backgrounds is None else model.backgrounds.means.sum(axis=0)


@compiled
def _at_centres(model: Model) -> tuple[Array, Array]:
    """The matrix and the background at the centres of the priors, which need not be the nominal values."""
    xi = model.sources.centres
    background = model.smear(np.zeros(model.response.shape[1]), xi) + model.off_mean
    return (model.matrix_at(xi).T * model.signal_weights(xi)).T, background


def direct_estimate(
    model: Model, counts: Float[Array, " reco"], covariance: Array, found: Derivatives, deviance: Deviance
) -> Estimate:
    """The result, with a covariance that is propagated from the inputs.

    Args:
        covariance: that of the counts.
        deviance: that of the refolded values.
    """
    matrix = folding_matrix(model)
    expected = matrix @ found.values + background_of(model)
    efficiency = model.response.efficiency
    one_event = xp.where(efficiency == 0, np.inf, ratio(found.at_zero, efficiency**2))
    sources = {STATISTICAL: sandwich(found.gain, covariance) + xp.diag(one_event), **_sources(model, found)}
    linear = Linearisation(sources).named_for(model.likelihood)
    linear = linear.with_gain(found.gain, found.values, matrix, counts - expected)
    variance = diagonal_of(covariance) if model.likelihood.signed else expected
    if model.sources.size:
        linear, share = _with_nuisances(model.bare, linear, found.values, matrix, counts - expected, variance)
        deviance = deviance._replace(value=share * deviance.value)
    centre = found.gain @ (counts - background_of(model))
    noise = diagonal_of(covariance)
    excess = CountIntervals.of(model, centre, found.gain, matrix, ratio(noise.sum(), counts.sum()), noise, 0 * centre)
    record = Record(
        converged=xp.isfinite(found.values).all(),
        unmeasured=efficiency == 0,
        at_zero=found.at_zero,
        refolding=Refolding(counts, expected, variance, Goodness.of(deviance, xp.trace(linear.smearing))),
        nuisances=model.sources.fitted(model.sources.centres, model.sources.spread),
        linearisation=linear,
        intervals=EmptyBinIntervals(found.at_zero, None if model.likelihood.signed else excess),
    )
    return Estimate(found.values, linear.covariance(), None, "propagated", record=record)


@compiled
def _with_nuisances(
    model: Model, linear: Linearisation, values: Array, matrix: Array, residual: Array, variance: Array
) -> tuple[Linearisation, Array]:
    """With the gain times each nuisance's change of the counts; and the share of the misfit that none explains."""
    sources = model.sources
    gain = linear.gain
    assert gain is not None
    # With the residual, a weight acts on the counts that were measured, however the method has smoothed them.
    at = (values, sources.centres, residual / model.signal_weights(sources.centres))
    changes = model.nuisance_jacobian(*at) * sources.spread[:, None]
    linear = linear._replace(slopes=-changes @ gain.T).with_sample_noise(model, values, None, gain)
    if linear.shift_noise is not None:
        linear = linear.adding(SIMULATION, sandwich(gain, linear.shift_noise.sum(axis=0)))
    if sources.has_even_part:
        up, down = (model.nuisance_steps(side * sources.spread, *at) - model.smear(*at) for side in (1, -1))
        linear = linear._replace(same_sign_shifts=same_sign_shifts_of(values, gain, up, down))
    weights = ratio(1.0, xp.abs(variance))
    left = changes - changes @ gain.T @ matrix.T
    step, cost = unfitted_step(left, -weights * residual, weights, matrix[:, :0], np.zeros((0, 0)))
    return linear, ratio(weights @ (residual - step) ** 2 + cost, weights @ residual**2)


def labelled(result: Estimate, model: Model, method: str) -> Estimate:
    """A result of `direct_estimate`, with the model's bins and the method's name."""
    labels = Labels(
        title=method[:1].upper() + method[1:],
        nuisances=model.sources.labels,
        facts=(("errors", "leave out the method's bias"),),
    )
    record = result.record._replace(
        reco_bins=model.response.reco_bins,
        efficiency=model.efficiency,
        simulated=model.response.simulated,
        modes=model.modes,
    )
    return with_unseen_flagged(replace(result, bins=model.bins, labels=labels, record=record), has_limits=False)


def _sources(model: Model, found: Derivatives) -> dict[str, Float[Array, "true true"]]:
    sources = {}
    known = None if model.backgrounds is None else model.backgrounds.variance
    measured = None if model.off is None else model.off.alpha * model.off.mean
    variances = [each for each in (known, measured) if each is not None]
    if variances:
        sources["background"] = sandwich(found.by_background, sum(variances[1:], variances[0]))
    if found.simulation is not None:
        sources[SIMULATION] = found.simulation
    if (outside := model.response.outside) is not None and found.by_feed_in is not None:
        shifts = (found.by_feed_in * outside.columns[:, None]).sum(axis=2) * outside.uncertainty[:, None]
        sources["outside"] = sum(map(sandwich, found.by_feed_in, outside.variance), shifts.T @ shifts)
    return sources
