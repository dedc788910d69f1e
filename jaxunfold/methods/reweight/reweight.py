"""Unfolding without bins, which has nothing to tune."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, Float, InputError, is_traced, ratio, require_x64, xp
from jaxunfold.detector import Events, Simulation
from jaxunfold.methods.reweight.events import Features, Reader, Rows, joined
from jaxunfold.methods.reweight.fit import Problem, State, errors, fitted
from jaxunfold.methods.reweight.nuisances import Shift, Shifts
from jaxunfold.methods.reweight.result import Reweighting
from jaxunfold.methods.reweight.sums import factors_of
from jaxunfold.methods.reweight.tails import bases
from jaxunfold.methods.reweight.trust import effective_events, stray_share
from jaxunfold.model import UNNAMED, SystematicsLike
from jaxunfold.results import FittedNuisances
from jaxunfold.solver.threads import one_blas_thread

# With fewer detected events the simulation has no quantiles.
LEAST_SIMULATED = 100
# With fewer, the weights would be the prior's, and `unfold` has the right limits.
LEAST_MEASURED = 20


@one_blas_thread
def reweight(
    simulation: Simulation,
    measured: Events | Simulation | None,
    background: Simulation | Mapping[str, Simulation] | None = None,
    systematics: SystematicsLike = (),
    *,
    features: Features = None,
) -> Reweighting:
    r"""A new weight for each simulated event, so that the simulation describes the data in all variables at once.

    You can then measure any function of the true events, in any bins, without unfolding again. There is nothing to
    tune. The weight w of an event with the true variables t becomes

    $$
    w \, \exp\left(\theta^\top \phi(t)\right)
    $$

    where the functions φ are B-splines of each variable and products for each pair, and θ is fitted to the data.
    **The method assumes that the true variables fix the detector's response**, so include all that the detector depends
    on. See "The method of `reweight`" in the manual.

    At least 100 simulated and 20 measured events must be detected. This is what happens to the simulated ones:

    - Their weights are multiplied by the fitted factor, also where they are negative.
    - Lost events get the factor of their true values, which corrects for the efficiency.
    - Fakes keep their simulated share at each reco value, and get a weight of zero in the result.
    - If there is `generated`, it must be events, and it is these that get the weights. Their noise counts as
      independent of that of the selected events, so the source "simulation" is too large.

    A variation counts only as far as it changes the reco events that a given true distribution gives. Nuisances are
    propagated but never fitted, whatever `profiled` says, so the noise of a varied sample cannot shrink an error. That
    noise does enlarge the shift, and `shift_noise` is NaN because its size is not known. If both sides of a variation
    move a bin the same way, that part is added in quadrature. They act to first order, so if a prior's centre changes
    the signal by 10%, the errors are off by as much: put that change into the simulation.

    Each of these signs gives a warning, and a line in the printed result:

    | Sign | Meaning | What to do |
    |---|---|---|
    | `p_value` under 0.0001 | No weights describe the data | Look for a missing variable, background or systematic |
    | `stray_share` above 0 | Some data lie in a gap of the simulation | Simulate that region, or cut it away |
    | `effective_events` under 50 | A few events carry the result | Simulate more events |
    | `effective_share` under 0.1 | The weights are very uneven | Simulate nearer to the data |
    | `converged` is False | The weights did not settle in 40 passes | Check the units of the data |

    Events pass through in chunks, on every core or over `sharded`. Events from files are held in memory, but their
    variations are not. From 32,768 simulated events on, each chunk is multiplied in single precision, and results have
    about six digits. It works under `jit` and `grad`, by any column or weight.

    Args:
        simulation: the simulated signal. Each true and reco column is a variable, continuous or whole. There may be up
            to 40 at each level, features included, and the two levels need not have the same ones.
        measured: the reco columns of the selected events. For weights, flags or files, give a `Simulation` whose truth
            is None. With None, the data are what the simulation expects, as for a blind analysis.
        background: a `Simulation` whose weights are scaled to the data, or a dict of these by name.
        systematics: any number of `Variation`, and of `Systematic` that scale a sample by one number.
        features: a function that makes further variables, such as a network's outputs, from a dict of any sample's
            columns. One function serves both levels. Or give a pair, with one for true and one for reco.

    Returns:
        A `Reweighting`, whose `histogram` and `mean` give the measurements. `toys` and `validate` take it too.

    Examples:
        The detector is perfect, and the data have half as many events as the simulation.

        >>> x = np.linspace(0, 1, 1000)
        >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
        >>> print(weights.weights[:3].round(1))
        [0.5 0.5 0.5]
    """
    require_x64()
    reader = Reader(simulation, features)
    named = background if isinstance(background, Mapping) else {} if background is None else {UNNAMED: background}
    if not all(isinstance(each, Simulation) for each in named.values()):
        raise InputError("without bins a background must be events: give ju.Simulation(None, reco, weights)")
    rows = reader.whole("simulation", simulation, True)
    others = [reader.whole(f"background {name!r}", each, False) for name, each in named.items()]
    if measured is None:
        data = joined([rows._replace(true=()), *others])
    else:
        measured = measured if isinstance(measured, Simulation) else Simulation(None, measured, detected=True)
        data = reader.whole("measured", measured, False)
    for name, each, least in (("simulation", rows, LEAST_SIMULATED), ("measured", data, LEAST_MEASURED)):
        if not is_traced(each.detected, each.reco_weights) and (each.detected.sum() < least or each.at_reco.sum() <= 0):
            raise InputError(f"{name} needs {least} or more detected events, whose weights have a positive sum")

    # The shape of the basis cannot follow traced numbers.
    events = min(rows.size, data.size if measured or is_traced(data) else int(data.at_reco.sum()))
    weighted = measured is not None and not (measured.weights is None and measured.reco_weights is None)
    backgrounds = joined(others) if others else None
    true, reco = bases(rows, data, backgrounds, events)
    problem = Problem.of(true, reco, rows, data, backgrounds, weighted)
    state = fitted(problem, rows)
    listed = list(systematics) if isinstance(systematics, Sequence) else [systematics]
    shifts: list[Shift] = []
    # A prior's centre moves the weights, and so the shifts in turn.
    for _ in range(3 * bool(listed)):
        shifts = Shifts(reader, {None: simulation} | dict(named), problem, state).of(listed)
        problem = with_shifts(problem, shifts)
        state = fitted(problem, rows, state.theta)
        if not any(is_traced(each.prior) or each.prior.centre for each in shifts):
            break

    size = reader.generated or rows.size
    units = (*reader.true.units, *[None] * len(reader.names))[: len(reader.names)]
    inputs = Inputs(reader, rows, backgrounds, data, problem, shifts, size, units)
    is_concrete = not is_traced(problem, rows, data)
    stray = stray_share(reco, problem.start.scale, [rows, *others], data) if is_concrete else np.nan
    result = inputs.result(state, stray)
    if is_concrete:
        Reweighting.inputs.fset(result, inputs)
        Reweighting.indexed.fset(result, (simulation.truth or simulation).true)
    return result.checked()


def with_shifts(problem: Problem, shifts: Sequence[Shift]) -> Problem:
    if not shifts:
        return problem
    columns = xp.stack([*(each.odd for each in shifts), *(each.even for each in shifts)], axis=1)
    return problem._replace(shifts=columns, offset=xp.stack([each.offset for each in shifts]).sum(axis=0))


class Inputs(NamedTuple):
    """What `reweight` has made of its arguments. The first `size` of the `rows` are the events that get weights."""

    reader: Reader
    rows: Rows
    backgrounds: Rows | None
    measured: Rows
    problem: Problem
    shifts: list[Shift]
    size: int
    units: tuple[str | None, ...]

    def result(self, state: State, stray: float) -> Reweighting:
        problem = self.problem
        found = errors(problem, state)
        own = self.rows.take(slice(self.size))
        before = own.at_true[:, 0]
        weights = before * factors_of(problem.start._replace(theta=state.theta), own._replace(reco=()))
        priors = [each.prior for each in self.shifts]
        centres: Float[Array, " nuisance"] = xp.array([each.centre for each in priors], float)
        sigmas = xp.array([each.width * each.spread for each in priors], float)
        return Reweighting(
            weights,
            tuple(map(xp.array, own.true)),
            self.reader.names,
            self.units,
            own.signs,
            own.detected | (self.size < self.rows.size),
            problem.start.true,
            state.theta,
            found.inverse_gram,
            found.modes,
            -(found.gain @ problem.shifts).T.reshape(2, -1, len(state.theta)),
            FittedNuisances(centres, sigmas, centres, sigmas),
            tuple(each.label for each in self.shifts),
            found.goodness,
            state.converged & xp.isfinite(weights).all() & xp.isfinite(found.gain).all(),
            ratio(effective_events(weights), effective_events(before)),
            np.array(stray),
        )
