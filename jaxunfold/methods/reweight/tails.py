"""The bases end where the events do. These must be the data's events too, if its tails are heavier."""

from __future__ import annotations

from jaxunfold._core import Array, Float, ratio, xp
from jaxunfold.detector.sample import is_fake
from jaxunfold.methods.reweight.basis import Basis
from jaxunfold.methods.reweight.events import Rows, joined

# The quantiles of the variables are taken from so many events.
QUANTILE_EVENTS = 2**17
# So many measured events may lie in any tail by chance.
CHANCE_EVENTS = 3
# A simulated event is raised to at most this share of a measured one, so that every tail keeps enough of them.
HEAVIEST = 1 / 3


def bases(simulated: Rows, measured: Rows, backgrounds: Rows | None, events: int) -> tuple[Basis, Basis]:
    """The true and the reco one, for a simulation whose tails are raised to the data's."""
    probe, signal = simulated.thinned(QUANTILE_EVENTS), measured.thinned(QUANTILE_EVENTS)
    if backgrounds is not None:
        others = backgrounds.thinned(QUANTILE_EVENTS)
        signal = joined([signal, others._replace(reco_weights=-others.reco_weights)])
    true, reco = (xp.abs(each[:, 0]) / xp.abs(each).sum() for each in (probe.at_true, probe.at_reco))
    counts = signal.at_reco[:, 0]
    total = xp.maximum(counts.sum(), (counts @ counts) ** 0.5)
    chance = CHANCE_EVENTS * (counts @ counts) / xp.abs(counts).sum()
    factors = [
        _tail_ratios(xp.nan_to_num(own), total * reco, xp.nan_to_num(other), counts, chance)
        for own, other in zip(probe.reco, signal.reco, strict=True)
    ]
    # Up to a ratio of 1.5 nothing is added.
    raised = xp.minimum(2 * (xp.stack(factors).max(axis=0) - 1) * reco, HEAVIEST / events)
    added = xp.maximum(raised - reco, 0.0)
    return Basis.of(probe.true, true + added * ~is_fake(probe.true), events), Basis.of(probe.reco, reco + added, events)


def _tail_ratios(own: Array, expected: Array, other: Array, counts: Array, chance: Array) -> Float[Array, " event"]:
    """The `counts` over the `expected` ones from each of the `own` values on, on the side where that is more."""
    order = xp.argsort(own)
    tails = []
    for values, weights, ranks in ((own, expected, order), (other, counts, xp.argsort(other))):
        sums = xp.cumsum(xp.concatenate([xp.zeros(1), xp.take(weights, ranks)]))
        places = (xp.searchsorted(values[ranks], own[order], side) for side in ("left", "right"))
        below, up_to = (xp.take(sums, each) for each in places)
        tails.append(xp.stack([up_to, sums[-1] - below]))
    # A tiny tail is lost in the rounding of the sum, but is at least the event itself.
    ratios = ratio(tails[1] - chance, xp.maximum(tails[0], xp.take(expected, order)))
    return xp.take(ratios.max(axis=0), xp.argsort(order))
