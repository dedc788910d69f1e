"""Toys of `reweight`. A toy draws its data, and if asked its simulation, from the simulated events."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, Int, Progress, ratio
from jaxunfold.detector import Binning, NamedBins, Stacked, as_column
from jaxunfold.detector.sample import is_fake
from jaxunfold.methods.reweight.events import Rows, joined
from jaxunfold.methods.reweight.fit import Problem, fitted
from jaxunfold.methods.reweight.result import Reweighting, Values
from jaxunfold.methods.reweight.sums import factors_of
from jaxunfold.results import Estimate, stack
from jaxunfold.validation.analyses import quietly
from jaxunfold.validation.study import Study

# Nature's weight of each simulated event, or a function of the true columns that multiplies the fitted weights.
Nature: TypeAlias = ArrayLike | Callable[[dict[str, Array]], ArrayLike]
# The edges by the name of a true column, or values and edges by any other name.
Observables: TypeAlias = Mapping[str, NamedBins | tuple[Values, NamedBins]]

# Without observables, each variable is cut at these quantiles.
QUANTILES = (0.03, 0.15, 0.35, 0.65, 0.85, 0.97)


def only_observables(options: Mapping[str, object], **others: object) -> Observables | None:
    if unused := {name for name, each in {**options, **others}.items() if each is not None} - {"observables"}:
        raise InputError(f"a result of reweight holds its own inputs, so it takes no {min(unused)}")
    return cast(Observables | None, options.get("observables"))


class Experiments:
    """Pseudo-experiments like the one that gave these `weights`."""

    def __init__(self, weights: Reweighting, observables: Observables | None):
        self.weights = weights
        self.inputs = inputs = weights.inputs
        if observables is None:
            observables = {name: self._edges(column) for name, column in weights.true.items()}
        if not isinstance(observables, Mapping) or not observables:
            raise InputError('observables must be a dict, such as {"pt": edges, "ratio": (values, edges)}')
        self.located: dict[str, tuple[Int[Array, " event"], Binning]] = {}
        for name, given in observables.items():
            if name not in weights.names and not (isinstance(given, tuple) and len(given) == 2):
                raise InputError(f"observable {name!r} is none of {list(weights.names)}, so it needs (values, edges)")
            self.located[name] = weights.located(*((name, given) if name in weights.names else given))  # type: ignore[misc]
        self.factors = factors_of(inputs.problem.start._replace(theta=weights.theta), inputs.rows)

    def _edges(self, column: Array) -> Array:
        own = column[self.weights.weights != 0]
        inner = np.unique(np.quantile(own, QUANTILES))
        return np.concatenate([[-np.inf], inner[inner > own.min()], [np.inf]] if own.std() else [[own[0], np.inf]])

    def study(
        self, truth: Nature, n: int, seed: int, levels: Sequence[float], nuisances: bool, simulation: bool
    ) -> Study:
        inputs = self.inputs
        rows, backgrounds = inputs.rows, inputs.backgrounds
        factors = self._factors(truth)[:, None]
        nature = rows._replace(true=(), weights=rows.weights * factors, reco_weights=rows.reco_weights * factors)
        pool = joined([nature] if backgrounds is None else [nature, backgrounds])
        means = pool.at_reco[:, 0] / inputs.problem.one_event
        unit = np.sign(means)[:, None] * inputs.problem.one_event
        pool = pool._replace(weights=unit, reco_weights=unit)
        is_weighted = bool(inputs.problem.weighted or (means < 0).any())
        random = np.random.default_rng(seed)

        def drawn(start: int, stop: int) -> Array:
            return random.integers(start, stop, stop - start) if simulation and stop > start else np.arange(start, stop)

        found = []
        with Progress("all toys", n) as progress, quietly():
            for number in range(n):
                progress.at(number)
                measured = pool.take(np.repeat(np.arange(pool.size), random.poisson(abs(means))))
                chosen = np.concatenate([drawn(0, inputs.size), drawn(inputs.size, rows.size)])
                others = None if backgrounds is None else backgrounds.take(drawn(0, backgrounds.size))
                draws = nuisances * random.normal(size=len(inputs.shifts))
                result = self.unfolded(chosen, measured, others, is_weighted, draws)
                found.append(
                    (result.values, result.errors, [result.interval(each) for each in levels], result.converged)
                )
        values, errors, intervals, converged = map(np.array, zip(*found, strict=True))
        weights = nature.at_true[: inputs.size, 0]
        return Study(
            truth=np.concatenate(
                [np.bincount(at + 1, weights, bins.size + 1)[1:] for at, bins in self.located.values()]
            ),
            values=values,
            errors=errors,
            intervals=intervals.transpose(1, 2, 0, 3),
            converged=converged,
            strengths={},
            bins=Stacked({name: bins for name, (_, bins) in self.located.items()}),
            levels=tuple(levels),
            method="reweight",
        )

    def _factors(self, truth: Nature) -> Float[Array, " row"]:
        """On the simulation's own weights."""
        rows = self.inputs.rows
        is_true = ~is_fake(rows.true)
        if callable(truth):
            given = truth(dict(zip(self.weights.names, rows.true, strict=True)))
            return self.factors * np.where(
                is_true, as_column("truth", given * np.ones(rows.size), rows.size, is_true), 1
            )  # type: ignore[operator]
        if self.inputs.size < rows.size:
            raise InputError(
                "the simulation has its generated events apart, so truth must be a function of the columns"
            )
        return np.where(is_true, ratio(as_column("truth", truth, rows.size, is_true), rows.at_true[:, 0]), self.factors)

    def unfolded(
        self, chosen: Array, measured: Rows, backgrounds: Rows | None, is_weighted: bool, draws: Array
    ) -> Estimate:
        """With the `chosen` rows as the simulation, and data in which the nuisances are at these `draws`."""
        inputs = self.inputs
        old = inputs.problem
        rows = inputs.rows.take(chosen)._replace(signs=inputs.rows.signs)
        problem = Problem.of(old.start.true, old.start.reco, rows, measured, backgrounds, is_weighted)
        problem = problem._replace(shifts=old.shifts, offset=old.offset - old.shifts @ np.append(draws, draws**2))
        result = inputs._replace(rows=rows, problem=problem).result(fitted(problem, rows), 0.0)
        return stack({name: result.in_bins(at[chosen[: len(at)]], bins) for name, (at, bins) in self.located.items()})
