"""The result of any method that gives its values together with their derivatives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, diagonal_of, ratio, replace, sandwich, xp
from jaxunfold.model import Deviance, Model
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


def folding_matrix(model: Model) -> Float[Array, "reco true"]:
    """The dense matrix, with the events from outside the true range added to the bins that they follow."""
    shape = model.response.shape
    if max(shape) * shape[1] > MOST_ENTRIES:
        raise InputError(
            f"a response of shape {shape} is past this method's limit of {MOST_ENTRIES:,} entries in a matrix: use fit"
        )
    return model.matrix_at(None)


def background_of(model: Model) -> Float[Array, " reco"]:
    """The sum of all backgrounds, with those that are measured."""
    return np.zeros(model.response.shape[0]) if model.backgrounds is None else model.backgrounds.means.sum(axis=0)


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
    linear = Linearisation(sources).with_gain(found.gain, found.values, matrix, counts - expected)
    variance = diagonal_of(covariance) if model.likelihood.signed else expected
    centre = found.gain @ (counts - background_of(model))
    noise = diagonal_of(covariance)
    excess = CountIntervals.of(model, centre, found.gain, matrix, ratio(noise.sum(), counts.sum()), noise, 0 * centre)
    record = Record(
        converged=xp.isfinite(found.values).all(),
        unmeasured=efficiency == 0,
        at_zero=found.at_zero,
        refolding=Refolding(counts, expected, variance, Goodness.of(deviance, xp.trace(linear.smearing))),
        linearisation=linear,
        intervals=EmptyBinIntervals(found.at_zero, None if model.likelihood.signed else excess),
    )
    return Estimate(found.values, linear.covariance(), None, "propagated", record=record)


def labelled(result: Estimate, model: Model, method: str) -> Estimate:
    """A result of `direct_estimate`, with the model's bins and the method's name."""
    labels = Labels(title=method[:1].upper() + method[1:], facts=(("errors", "leave out the method's bias"),))
    record = result.record._replace(
        reco_bins=model.response.reco_bins, efficiency=model.efficiency, simulated=model.response.simulated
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
