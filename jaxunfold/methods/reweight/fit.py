"""Gauss-Newton steps on theta, and the modes of its error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import (
    Array,
    Bool,
    Float,
    add_diagonal,
    cholesky,
    compiled,
    constant,
    in_any_lane,
    inverse_and_logdet,
    is_staging,
    sandwich,
    symmetric_power,
    xp,
)
from jaxunfold.detector.sample import is_fake
from jaxunfold.methods.reweight.basis import MANY_EVENTS, Basis
from jaxunfold.methods.reweight.events import Rows
from jaxunfold.methods.reweight.prior import CAUTION, Kernels
from jaxunfold.methods.reweight.sums import Moments, Prediction, Weighting, measured_moments, predicted_moments
from jaxunfold.model import Deviance
from jaxunfold.results import HIDDEN, REGULARISATION, SIMULATION, STATISTICAL, Goodness
from jaxunfold.solver.chunks import sum_chunks

MOST_ROUNDS = 40
# The first steps take one event in so many.
THINNING = 5
# After so many whole steps the prior is held, or it and theta could chase each other.
PRIOR_ROUNDS = 3
# A fit ends with a step whose second order moves the total by less than this share of its variance.
TOLERANCE = 0.05
# The errors are those before that step, so it must also change few weights by more than this share.
LAST_STEP = 0.2
# Steps are judged on so many events.
PROBE = 4096
# The goodness of fit leaves the spectrum free by so many times its prior, and so tests only the response.
FREEDOM = 5.0
# A combination of moments that holds fewer events takes its variance from the prediction, and not from the data.
FEW_EVENTS = 10.0
# The share of a matrix's trace that single precision may add to a direction.
ROUNDING = 2e-8


class Problem(NamedTuple):
    """All that stays fixed in a fit.

    Attributes:
        measured, background: their moments.
        one_event: the measured variance for each unit of weight.
        weighted: 1 if the measured events have weights, and otherwise 0.
        start: the simulation, scaled to the data.
        purity: turns the measured moments less the background into those of the signal.
        shifts: of the signal's moments, by one standard deviation of each nuisance.
        offset: the same, by the centres of their priors.
        probe: some true events.
    """

    kernels: Kernels
    measured: Moments
    background: Moments
    one_event: Float[Array, ""]
    weighted: Float[Array, ""]
    start: Weighting
    purity: Float[Array, "moment moment"]
    shifts: Float[Array, "moment shift"]
    offset: Float[Array, " moment"]
    probe: Rows

    @classmethod
    def of(
        cls, true: Basis, reco: Basis, rows: Rows, measured: Rows, backgrounds: Rows | None, weighted: bool
    ) -> Problem:
        data = sum_chunks(measured_moments, reco, measured)
        others = (
            jax.tree.map(xp.zeros_like, data)
            if backgrounds is None
            else sum_chunks(measured_moments, reco, backgrounds)
        )
        one = reco.one
        one_event = xp.where(weighted, one @ data.variance @ one / (one @ data.first), 1.0)
        signal = data.first - others.first
        # With no excess there is still a limit to set.
        scale = xp.maximum(one @ signal, (one_event * one @ data.first) ** 0.5) / rows.at_reco.sum()
        start = Weighting(true, reco, 0 * true.one, one, scale)
        purity: Array = np.eye(reco.size)
        if is_staging(rows.true, rows.detected) or (is_fake(rows.true) & rows.detected).any():
            both, alone = (sum_chunks(predicted_moments, start._replace(fakes=k * one), rows) for k in (1, 0))
            purity, local = _purity(both.moments, alone.moments, signal, one_event)
            start = start._replace(fakes=one + local)
        probe = rows.take(np.linspace(0, rows.size - 1, PROBE).astype(int))
        none = np.zeros((reco.size, 0))
        return cls(
            Kernels.of(true, reco),
            data,
            others,
            one_event,
            np.array(1.0 * weighted),
            start,
            purity,
            none,
            0 * one,
            probe,
        )


class State(NamedTuple):
    """`prediction` is that before the last step, which led to `theta`. `whole_steps` counts the undamped ones."""

    theta: Float[Array, " parameter"]
    variances: Float[Array, " all"]
    prediction: Prediction
    excess: Float[Array, " moment"]
    whole_steps: Float[Array, ""]
    converged: Bool[Array, ""]


class Errors(NamedTuple):
    """By source, rows whose outer products add up to the covariance of theta; and d theta / d moments."""

    modes: dict[str, Float[Array, "mode parameter"]]
    gain: Float[Array, "parameter moment"]
    inverse_gram: Float[Array, "parameter parameter"]
    goodness: Goodness


def fitted(problem: Problem, rows: Rows, theta: Array | None = None) -> State:
    """From `theta`, or from the scaled simulation. The first rough steps need only some of many events."""
    start = problem.start
    moments, parameters = start.reco.size, start.true.size
    nothing = Prediction(problem.measured, np.zeros((moments, parameters)), np.eye(parameters))
    state = State(start.theta, problem.kernels.floors, nothing, np.zeros(moments), np.array(0.0), np.array(False))
    if theta is None and rows.size >= MANY_EVENTS:
        theta = _repeated(problem, rows.thinned(rows.size // THINNING), state, lambda own: own.whole_steps > 0).theta
    return _repeated(problem, rows, state if theta is None else state._replace(theta=theta), lambda own: own.converged)


def _repeated(problem: Problem, rows: Rows, state: State, is_done: Callable[[State], Array]) -> State:
    """Each round is one pass over the events."""

    def round(state: State) -> State:
        prediction = sum_chunks(predicted_moments, problem.start._replace(theta=state.theta), rows, "reweight")
        return _step(problem, state._replace(prediction=prediction))

    def unless_done(state: State, _: None) -> tuple[State, None]:
        after = lax.cond(in_any_lane(~is_done(state)), round, lambda same: same, state)
        return jax.tree.map(lambda old, new: jnp.where(is_done(state), old, new), state, after), None

    if is_staging(problem, rows):
        # Unlike a while loop, this has derivatives.
        return lax.scan(jax.checkpoint(unless_done), state, length=MOST_ROUNDS)[0]
    for _ in range(MOST_ROUNDS):
        state = round(state)
        if is_done(state) or not np.isfinite(state.theta).all():
            break
    return state


def _inverse(matrix: Array, floor: Array) -> Array:
    return inverse_and_logdet(_definite(matrix, floor))[0]


def _definite(matrix: Array, floor: Array) -> Array:
    """With `floor` on its diagonal, and without the negative eigenvalues that negative weights can leave."""
    floor += ROUNDING * jnp.trace(matrix)
    raised = add_diagonal(matrix, jnp.full(len(matrix), floor / 2))
    fails = in_any_lane(jnp.isnan(cholesky(constant(raised))[-1, -1]))
    lacking = lax.cond(fails, lambda own: symmetric_power(own, 1.0) - own, jnp.zeros_like, constant(raised))
    return add_diagonal(raised + lacking, jnp.full(len(matrix), floor / 2))


@compiled
def _purity(both: Moments, alone: Moments, signal: Array, one_event: Array) -> tuple[Array, Array]:
    """Fakes keep their simulated share at each reco value. Also the coefficients of data / simulation - 1."""
    inverse = _inverse(both.second, one_event)
    return jnp.eye(len(signal)) - (both.second - alone.second) @ inverse, inverse @ (signal - both.first)


class _Linear(NamedTuple):
    """The moments to first order: `excess` = `folded` @ (modes with these `variances`) + noise.

    Attributes:
        statistical: the covariance of the measured moments.
        noise: with that of the simulation, and the shifts.
        weighing: the noise without all that would bias the fit: the measured weights, and shifts from finite samples.
    """

    folded: Float[Array, "moment all"]
    statistical: Float[Array, "moment moment"]
    noise: Float[Array, "moment moment"]
    weighing: Float[Array, "moment moment"]
    inverse_gram: Float[Array, "parameter parameter"]

    @classmethod
    def of(cls, problem: Problem, prediction: Prediction) -> _Linear:
        own, slopes, gram = prediction
        one_event = problem.one_event
        inverse_gram = _inverse(gram, one_event / 10)
        # What a weight on the reco values does beyond changing the truth, as a hidden variable would.
        hidden = (own.second - sandwich(slopes, inverse_gram)) @ problem.kernels.hidden
        expected = _definite(one_event * (own.second + problem.background.second), one_event**2 / 100)

        def with_measured_weights() -> Array:
            filled = expected @ _inverse(expected, FEW_EVENTS * one_event**2)
            return expected + sandwich(filled, problem.measured.variance - expected)

        statistical = lax.cond(problem.weighted > 0, with_measured_weights, lambda: expected)
        # Where few events are expected, this mixture is nearly Poisson's deviance (NIM A 961 (2020) 163677).
        tested = (2 * statistical + problem.measured.variance) / 3
        others = own.variance + problem.background.variance
        noise, weighing = (
            add_diagonal(sandwich(problem.purity, each + others), jnp.full(len(each), one_event**2))
            for each in (tested, expected)
        )
        folded = jnp.hstack([slopes @ problem.kernels.true, hidden])
        return cls(folded, statistical, noise + problem.shifts @ problem.shifts.T, weighing, inverse_gram)

    def gain(self, kernels: Kernels, variances: Array) -> Float[Array, "parameter moment"]:
        inverse = inverse_and_logdet(self.weighing + sandwich(self.folded, variances))[0]
        return kernels.true @ (self.folded * variances).T[: kernels.true.shape[1]] @ inverse


@compiled
def _step(problem: Problem, state: State) -> State:
    start, prediction = problem.start, state.prediction
    linear = _Linear.of(problem, prediction)
    signal = prediction.slopes @ start.true.one
    residual = problem.purity @ (problem.measured.first - problem.background.first) - problem.offset - signal
    excess = residual + prediction.slopes @ state.theta
    variances = lax.cond(
        state.whole_steps < PRIOR_ROUNDS,
        lambda: problem.kernels.variances(
            linear.folded, linear.noise, excess, jnp.diag(prediction.gram) / problem.one_event
        ),
        lambda: state.variances,
    )
    step = linear.gain(problem.kernels, variances) @ excess - state.theta
    changes = jnp.where(is_fake(problem.probe.true), 0.0, step @ start.true(problem.probe.true))
    # Nearly the largest change of a logarithm, but smooth.
    size = (jnp.mean(changes**8) + 1e-40) ** (1 / 8)
    events = start.reco.one @ signal / problem.one_event
    step /= jnp.maximum(size, 1.0)
    second_order = step @ prediction.gram @ step / (start.true.one @ prediction.gram @ start.true.one) / 2
    converged = (events * second_order**2 < TOLERANCE) & (size < LAST_STEP)
    # The exponential adds its second order to the total, which is taken off again.
    theta = state.theta + step - second_order * start.true.one
    return State(theta, variances, prediction, excess, state.whole_steps + (size < 1), converged)


@compiled
def errors(problem: Problem, state: State) -> Errors:
    kernels, prediction = problem.kernels, state.prediction
    linear = _Linear.of(problem, prediction)
    gain = linear.gain(kernels, state.variances)
    count = kernels.true.shape[1]
    missed = (gain @ linear.folded - jnp.pad(kernels.true, ((0, 0), (0, kernels.hidden.shape[1])))).T
    missed *= CAUTION * jnp.sqrt(state.variances)[:, None]
    by_measured = gain @ problem.purity
    # The background's noise is a mode of its own, since its events have their own signs.
    simulated = jnp.hstack([prediction.moments.noise, problem.background.noise])
    modes = {
        STATISTICAL: (by_measured @ cholesky(linear.statistical)).T,
        SIMULATION: -(by_measured @ simulated).T,
        REGULARISATION: missed[:count],
        HIDDEN: missed[count:],
    }

    free = FREEDOM**2 * sandwich(linear.folded[:, :count], state.variances[:count])
    inverse = inverse_and_logdet(linear.noise + free)[0]
    real = add_diagonal(linear.noise, jnp.full(len(inverse), -(problem.one_event**2)))
    left = sandwich(inverse, real)
    shares = left @ real
    mean = jnp.trace(shares)
    deviance = Deviance(state.excess @ left @ state.excess, mean, 2 * (shares * shares.T).sum(), mean)
    return Errors(modes, gain, linear.inverse_gram, Goodness.of(deviance, 0.0))
