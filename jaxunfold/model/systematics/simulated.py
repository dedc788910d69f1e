"""Systematics that are given as varied simulations."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxunfold._core import Array, InputError, is_traced, replace, warn
from jaxunfold.detector import (
    NO_TRUTH,
    Binning,
    CellSums,
    Counts,
    EventCollector,
    Response,
    Simulation,
    Task,
    in_one_pass,
)
from jaxunfold.model.backgrounds import Backgrounds
from jaxunfold.model.systematics.priors import STANDARD, Prior
from jaxunfold.model.systematics.systematic import Systematic
from jaxunfold.model.systematics.universes import MOST_REPLICAS, with_principal_modes

# The odd and the even part of a variation, as sums of the nominal sample and one side or two.
PARTS: dict[int, list[tuple[float, ...]]] = {1: [(-1, 1)], 2: [(0, 0.5, -0.5), (-1, 0.5, 0.5)]}
# Other events whose efficiency is higher by this factor are probably only the selected ones.
MOST_GAIN = 1.15


@dataclasses.dataclass(frozen=True, eq=False)
class Variation:
    """A systematic uncertainty, from a simulation with other weights, other columns or other events.

    It goes into `systematics=`, beside any `Systematic`. Those of one name are one parameter, so a jet scale can move
    the signal and the backgrounds together. `Simulation.replace` makes most variations:

    | You have | `Variation(name, ...)` |
    |---|---|
    | A scale factor, up and down | `signal.replace(reco_weights=up), signal.replace(reco_weights=down)` |
    | A generator's weight | `signal.replace(weights=w)`. If it has `reco_weights` or `generated`, replace those too |
    | A shifted column | `signal.replace(reco={"pt": shifted}, detected=passed)`. The other columns stay |
    | Another sample, or a shifted tree | `other`, with `generated` if it holds only selected events |
    | Another sample of a background | `other, of="top"` |
    | Universes | `signal.replace(weights=matrix)` with a column for each, or a list of simulations |

    Only what passes a variation's noise is fitted; see "How systematics enter" in the manual. If it has the nominal
    events, `unfold_events` takes that noise from the squared changes of their weights in each reco bin, where an event
    that moves changes two bins. For other events the noise is judged from the two samples, and in doubt is that of
    independent ones. `unfold`, `Model` and the other methods know the response but not its events, so they always
    judge it in this second way.

    For gradients, all its samples must be `Simulation.soft`, as the nominal one is.

    Args:
        name: of the nuisance parameter xi.
        up: the simulation at xi = 1, or the universes, which are treated as in `Systematic.from_replicas`.
        down: the simulation at xi = -1. By default `up` is mirrored. Universes take none.
        of: the name of the background that it varies. By default it varies the signal or, in `unfold_events`, the
            sample whose events it shares. A single background without a name is called "background".
        prior: of xi. Universes take none.
        group: its group in a breakdown.
        profiled: False only propagates it; see `Systematic`.
        about_mean: for universes, whether only their spread about their own mean counts.

    Examples:
        >>> signal = ju.Simulation(true=[0.5, 0.5, 1.5, 1.5], reco=[0.5, 1.5, 1.5, 1.5])
        >>> trigger = ju.Variation("trigger", signal.replace(reco_weights=np.full(4, 0.9)))
        >>> model = ju.Model(signal.response([0, 1, 2], [0, 1, 2]), systematics=trigger)
        >>> print(model.fold([100, 200]), model.fold([100, 200], {"trigger": 1}))
        [ 50. 250.] [ 45. 225.]
    """

    name: str
    up: Simulation | Sequence[Simulation]
    down: Simulation | None = None
    _: dataclasses.KW_ONLY
    of: str | None = None
    prior: Prior = STANDARD
    group: str | None = None
    profiled: bool = True
    about_mean: bool = False

    def __post_init__(self) -> None:
        if not self.samples or not all(isinstance(each, Simulation) for each in self.samples):
            raise InputError(f"variation {self.name!r} takes Simulations, such as simulation.replace(weights=w)")

    @property
    def samples(self) -> list[Simulation]:
        """The universes, or `up` and any `down`."""
        return [*(self.up if isinstance(self.up, Sequence) else [self.up]), *filter(None, [self.down])]

    def sums(self, true_bins: Binning, reco_bins: Binning, nominal: CellSums | None = None) -> list[CellSums]:
        """Those of its `samples`, still empty. Soft ones need none."""
        sums: list[CellSums] = []
        if not nominal and all(each.softness for each in self.samples):
            return sums
        if nominal and all(each.source == nominal.sample.source for each in self.samples):
            for sample in self.samples:
                sums.append(CellSums(sample, nominal.collector, [nominal, *sums] if self.down else [nominal]))
            return sums
        # The noise of other events is judged from their scatter, which shows best on fine bins.
        fine = sum(each.universes for each in self.samples) <= MOST_REPLICAS
        collector = EventCollector(true_bins if self.of is None else NO_TRUTH, reco_bins, fine=fine)
        return [CellSums(each, collector) for each in self.samples]

    def systematic(self, sums: list[CellSums], nominal: Response, observable: str) -> Systematic:
        """From its `sums`, once they are filled."""
        is_signal = self.of is None
        varied: list = [one for each in sums for one in (each.responses(observable) if is_signal else each.counts())]
        varied = varied or [
            each.response(nominal.true_bins, nominal.reco_bins)
            if is_signal
            else Counts(*(part.sum(axis=1) for part in each.soft_sums(nominal.reco_bins)))
            for each in self.samples
        ]
        if is_signal and len(varied) <= len(sums) <= 2 and not (sums[0].partners or is_traced(nominal)):
            self.check_efficiency(*(each.efficiency @ varied[0].simulated for each in (varied[0], nominal)))
        options: dict = {"group": self.group, "profiled": self.profiled}
        if len(varied) > len(self.samples) or isinstance(self.up, Sequence):
            if self.down or self.prior is not STANDARD:
                raise InputError(f"variation {self.name!r} has universes, so it takes no down and no prior")
            given: list = [varied] if is_signal else [None, {self.of: varied}]
            found = Systematic.from_replicas(self.name, *given, about_mean=self.about_mean, **options)
        elif is_signal:
            found = Systematic.from_responses(self.name, *varied, prior=self.prior, **options)  # type: ignore[misc]
        else:
            given = [{self.of: each} for each in varied]
            found = Systematic.from_backgrounds(self.name, *given, prior=self.prior, **options)  # type: ignore[misc]
        if not (sums and sums[-1].partners):
            return found
        # Each of them is [universe, part, reco].
        parts = PARTS[2 if self.down else 1]
        noise = [np.stack([each.variance(k, is_signal) for k in parts], 1) for each in sums[bool(self.down) :]]
        effects = zip(found.effects, np.concatenate(noise), strict=True)
        return replace(found, effect=tuple(replace(effect, noise=own) for (effect, _), own in effects))

    def check_efficiency(self, own: Array, usual: Array) -> None:
        if not is_traced(own, usual) and own > MOST_GAIN * usual:
            warn(f"variation {self.name!r} has {own / usual:.2f} times the efficiency. Does it lack generated?")

    def tasks(self, sums: Sequence[CellSums]) -> list[Task]:
        return [task for each in sums for task in each.tasks(f"variation {self.name!r}")]


SystematicsLike = Systematic | Variation | Sequence[Systematic | Variation]


def as_systematics(
    given: SystematicsLike, response: Response, backgrounds: Backgrounds | None
) -> tuple[Systematic, ...]:
    """Each `Variation` is filled into the bins of a response, whose own events are not known. Many universes become
    their principal modes."""
    listed = [given] if isinstance(given, Systematic | Variation) else list(given)
    for each in listed:
        if not isinstance(each, Systematic | Variation):
            raise InputError(f"each of systematics is a {type(each).__name__}, but must be a Systematic or a Variation")
    sums = {each: each.sums(response.true_bins, response.reco_bins) for each in listed if isinstance(each, Variation)}
    in_one_pass([task for each, own in sums.items() for task in each.tasks(own)])
    name = " ".join(response.true_bins.axis_labels) if sums else ""
    filled = [each.systematic(sums[each], response, name) if isinstance(each, Variation) else each for each in listed]
    return with_principal_modes(filled, response, backgrounds)
