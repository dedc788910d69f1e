"""The sums over events that the fit needs. Each function here takes one chunk."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from jaxunfold._core import Array, Float
from jaxunfold.detector.sample import is_fake
from jaxunfold.methods.reweight.basis import Basis, exactly, inner
from jaxunfold.methods.reweight.events import Rows
from jaxunfold.solver.chunks import map_chunks

# The simulation's noise is summed into so many modes, which fix its error to 1 / sqrt(2 x this).
NOISE_MODES = 256


class Weighting(NamedTuple):
    """A true event's weights are multiplied by exp(`theta` . `true`(t)), and a fake's by `fakes` . `reco`(x).

    Both are multiplied by `scale` too.
    """

    true: Basis
    reco: Basis
    theta: Float[Array, " parameter"]
    fakes: Float[Array, " moment"]
    scale: Float[Array, ""]

    def at(self, rows: Rows) -> tuple[Float[Array, "parameter event"], Float[Array, "moment event"], Array]:
        """Both kinds of function, and each event's factor."""
        fake = is_fake(rows.true)
        phi = jnp.where(fake, 0.0, self.true(rows.true))
        psi = self.reco(rows.reco) if rows.reco else jnp.zeros((len(self.fakes), 1))
        return phi, psi, self.scale * jnp.where(fake, _combined(self.fakes, psi), jnp.exp(_combined(self.theta, phi)))


class Moments(NamedTuple):
    """The sums of w psi, w psi psi' and w^2 psi psi' over some detected events, and their `noise_modes`."""

    first: Float[Array, " moment"]
    second: Float[Array, "moment moment"]
    variance: Float[Array, "moment moment"]
    noise: Float[Array, "moment mode"]

    @classmethod
    def of(cls, psi: Float[Array, "moment event"], weights: Float[Array, " event"], signs: Array) -> Moments:
        weighted = psi * weights.astype(psi.dtype)
        noise = noise_modes(weighted, signs).astype(float)
        return cls(inner(psi, weights[None])[:, 0], inner(weighted, psi), inner(weighted, weighted), noise)


class Prediction(NamedTuple):
    """The simulation's `moments`, their derivatives by theta, and the sum of w phi phi' over its true events."""

    moments: Moments
    slopes: Float[Array, "moment parameter"]
    gram: Float[Array, "parameter parameter"]


def noise_modes(terms: Float[Array, "row event"], signs: Array) -> Float[Array, "row mode"]:
    """Z, for which Z Z' estimates `terms` @ `terms`': each event goes into one mode, with a random sign."""
    return (terms * signs).reshape(len(terms), -1, NOISE_MODES).sum(axis=1)


def measured_moments(reco: Basis, rows: Rows) -> Moments:
    return Moments.of(reco(rows.reco), rows.at_reco[:, 0], rows.signs)


def predicted_moments(weighting: Weighting, rows: Rows) -> Prediction:
    phi, psi, factors = weighting.at(rows)
    weights = factors * rows.at_reco[:, 0]
    gram = inner(phi * (factors * rows.at_true[:, 0]).astype(phi.dtype), phi)
    return Prediction(Moments.of(psi, weights, rows.signs), inner(psi * weights.astype(psi.dtype), phi), gram)


def first_moments(weighting: Weighting, rows: Rows) -> Float[Array, "function universe"]:
    """The sums of w psi, and below them those of w phi, which a background lacks."""
    if not rows.true:
        return inner(weighting.reco(rows.reco), rows.at_reco.T)
    phi, psi, factors = weighting.at(rows)
    return jnp.concatenate([inner(psi, factors * rows.at_reco.T), inner(phi, factors * rows.at_true.T)])


def factors_of(weighting: Weighting, rows: Rows) -> Float[Array, " event"]:
    """What the weights of any number of events are multiplied by. Only fakes need their reco columns."""
    return map_chunks(_factors, weighting, rows)


def _factors(weighting: Weighting, rows: Rows) -> Float[Array, " event"]:
    return weighting.at(rows)[2]


def _combined(coefficients: Array, functions: Float[Array, "function event"]) -> Float[Array, " event"]:
    return exactly(coefficients.astype(functions.dtype), functions).astype(float)
