"""What each systematic does to the moments at a fixed true distribution."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Float, InputError, is_traced, xp
from jaxunfold.detector import Response, Simulation
from jaxunfold.methods.events.inputs import assigned
from jaxunfold.methods.reweight.events import Reader
from jaxunfold.methods.reweight.fit import Problem, State, errors
from jaxunfold.methods.reweight.sums import first_moments
from jaxunfold.model import Model, Nuisance, Prior, Systematic, Variation
from jaxunfold.model.systematics.priors import STANDARD
from jaxunfold.solver.chunks import sum_chunks


class Shift(NamedTuple):
    """The moments change by `offset` + `odd` z + `even` z^2, for z standard deviations from the prior's centre."""

    label: Nuisance
    prior: Prior
    offset: Float[Array, " moment"]
    odd: Float[Array, " moment"]
    even: Float[Array, " moment"]


class Shifts:
    """The `Shift` of each nuisance, for a fit that has ended in `state`. Among the `samples` the signal is None."""

    def __init__(self, reader: Reader, samples: Mapping[str | None, Simulation], problem: Problem, state: State):
        self.reader = reader
        self.samples = samples
        self.purity = problem.purity
        self.weighting = problem.start._replace(theta=state.theta)
        self.by_truth = state.prediction.slopes @ errors(problem, state).inverse_gram
        self.nominal = functools.cache(lambda of: self._sums("simulation", samples[of], of))

    def of(self, systematics: Sequence[Systematic | Variation]) -> list[Shift]:
        """Those of one name are one parameter."""
        found: dict[str, Shift] = {}
        for each in systematics:
            if not isinstance(each, Systematic | Variation):
                raise InputError(f"each of systematics must be a Systematic or a Variation, not {type(each).__name__}")
            for new in self._varied(each) if isinstance(each, Variation) else self._scaled(each):
                if np.isinf(new.prior.spread):
                    raise InputError(f"reweight fits no nuisance, so {new.label.name!r} needs a prior")
                old = found.get(new.label.name)
                found[new.label.name] = Shift(*old[:2], *map(xp.add, old[2:], new[2:])) if old else new
        return list(found.values())

    def _sums(self, name: str, sample: Simulation, of: str | None) -> Float[Array, "function universe"]:
        parts = self.reader.parts(name, sample, of is None)
        found = sum(sum_chunks(first_moments, self.weighting, rows) for rows in parts)
        if not is_traced(found) and not np.isfinite(found).all():
            raise InputError(f"{name}: weights must be finite, as must the reco_weights of detected events")
        return xp.asarray(found)

    def _varied(self, variation: Variation) -> Iterator[Shift]:
        name, of = variation.name, assigned(variation, self.samples).of
        if of not in self.samples:
            raise InputError(f"variation {name!r} is of {of!r}, but the backgrounds are {list(self.samples)[1:]}")
        sums = xp.hstack([self._sums(f"variation {name!r}", each, of) for each in variation.samples])
        nominal = self.nominal(of)
        if of is None:
            size = len(self.purity)
            totals = np.concatenate([np.zeros(size), self.weighting.true.one])
            change = sums * (totals @ nominal) / (totals @ sums) - nominal
            if any(each.generated is None for each in variation.samples) and self.reader.generated:
                usual, gain = (self.weighting.reco.one @ each[:size, 0] for each in (nominal, change))
                variation.check_efficiency(usual + gain, usual)
            # What the variation does to the true distribution, the weights would undo.
            changes = (self.purity @ change[:size] - self.by_truth @ change[size:]).T
        else:
            changes = (self.purity @ (sums - nominal)).T
        label = Nuisance(name, name, variation.group or name)
        if len(changes) == len(variation.samples) and not isinstance(variation.up, Sequence):
            up, down = changes[0], changes[1] if variation.down else -changes[0]
            odd, even, prior = (up - down) / 2, (up + down) / 2, variation.prior
            centre, sigma = prior.centre, prior.width * min(prior.spread, 1)
            yield Shift(
                label, prior, (odd + even * centre) * centre, (odd + 2 * even * centre) * sigma, even * sigma**2
            )
        elif variation.down or len(changes) < 2:
            raise InputError(f"variation {name!r} has universes, so it needs two or more, and takes no down")
        else:
            changes = (changes - variation.about_mean * changes.mean(axis=0)) / (len(changes) - 1) ** 0.5
            for number, row in enumerate(changes, 1):
                yield Shift(label._replace(name=f"{name} {number}"), STANDARD, 0 * row, row, 0 * row)

    def _scaled(self, systematic: Systematic) -> Iterator[Shift]:
        """One that scales whole samples is the same in a model with a single bin."""
        names = [name for name in self.samples if name is not None]
        try:
            model = Model(
                Response([[1.0]]), background=dict.fromkeys(names, np.ones(1)) or None, systematics=systematic
            )
        except InputError as error:
            raise InputError(f"{error}. Without bins, give a Variation, or a Systematic with one number") from None
        moments = self.purity @ xp.hstack([self.nominal(of)[: len(self.purity)] for of in self.samples])

        def factors(xi: Array) -> Array:
            change = model.sources.change(xi, np.ones(1))
            if change.signal is not None or change.shifts is not None:
                raise InputError(f"systematic {systematic.name!r} is in bins: reweight needs a Variation for it")
            signal, rates, scales = (0.0 if each is None else xp.ravel(each) for each in change[::2])
            return xp.concatenate([xp.exp(signal) * np.ones(1), (1 + rates) * (1 + scales) * np.ones(len(names))])

        centres = model.sources.centres
        for label, prior, unit in zip(model.sources.labels, model.priors, np.eye(len(centres)), strict=True):
            up, down = (factors(centres + side * prior.width * min(prior.spread, 1) * unit) for side in (1, -1))
            # The offset of all the parameters goes with the first.
            offset = moments @ (factors(centres) - 1) * unit[0]
            yield Shift(label, prior, offset, moments @ (up - down) / 2, 0 * offset)
