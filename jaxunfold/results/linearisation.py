"""A result to first order: its gain, and what each source of error does to it. Every method fills this one record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    ROUNDING,
    Array,
    Float,
    add_diagonal,
    inverse_and_logdet,
    sandwich,
    square_root,
    symmetric_root,
    weigh,
    xp,
)
from jaxunfold.model import Likelihood, Misfit, Model, Nuisance

STATISTICAL = "statistical"
REGULARISATION = "regularisation"
INPUT_COVARIANCE = "input covariance"
SIMULATION = "simulation"
BIN_WIDTH = "bin width"
AREA = "area"
HIDDEN = "hidden variables"
# A matrix less what a fit takes from it keeps about this share of its diagonal as rounding.
CANCELLATION = 1e-9

Covariances = dict[str, Float[Array, "... bin bin"]]


class SharedModes(NamedTuple):
    """By source, the shifts of the values by independent modes, which all results of the same `origin` have."""

    origin: Float[Array, ...]
    shifts: dict[str, Float[Array, "... mode bin"]]


class Linearisation(NamedTuple):
    """The errors of a result, by source, and how its values follow the counts and the truth.

    Attributes:
        sources: the covariance from each source that is no nuisance, by name.
        slopes: d values / dz, for each nuisance z.
        nuisance_covariance: that of the z; None for the identity.
        same_sign_shifts: what a nuisance adds to its linear shift by moving the values the same way on both sides.
        unresolved_shifts: what it adds by the part of its variation that does not pass the noise of its samples;
            without bins, by its even part.
        shift_noise: the variance that this noise gives to its shift of the counts.
        gain: d values / d counts.
        smearing: d values / d truth. A truth unfolds, on average, to `smearing @ truth + offset`.
        scatter: the covariance about that mean, or None if that is the whole covariance.
        shared: what `sources` are made of, where other results have the same errors.
    """

    sources: dict[str, Float[Array, "... bin bin"]]
    slopes: Float[Array, "... nuisance bin"] | None = None
    nuisance_covariance: Float[Array, "... nuisance nuisance"] | None = None
    same_sign_shifts: Float[Array, "... nuisance bin"] | None = None
    unresolved_shifts: Float[Array, "... nuisance bin"] | None = None
    shift_noise: Float[Array, "... nuisance reco"] | None = None
    gain: Float[Array, "... bin reco"] | None = None
    smearing: Float[Array, "... bin bin"] | None = None
    offset: Float[Array, "... bin"] | None = None
    scatter: Float[Array, "... bin bin"] | None = None
    shared: tuple[SharedModes, ...] = ()

    def with_gain(
        self,
        gain: Float[Array, "bin reco"],
        values: Float[Array, " bin"],
        folding: Float[Array, "reco bin"],
        residual: Float[Array, " reco"],
    ) -> Linearisation:
        """smearing = gain @ folding, and offset = values - smearing @ values - gain @ residual.

        Args:
            folding: d expected counts / d truth.
            residual: the counts less those that the values give.
        """
        smearing = gain @ folding
        return self._replace(gain=gain, smearing=smearing, offset=values - smearing @ values - gain @ residual)

    def adding(self, name: str, covariance: Float[Array, "... bin bin"]) -> Linearisation:
        return self._replace(sources=self.sources | {name: self.sources.get(name, 0.0) + covariance})

    def named_for(self, likelihood: Likelihood) -> Linearisation:
        """A user's covariance matrix of the counts may hold any errors, so what it gives is not called statistical."""
        if not likelihood.is_correlated:
            return self
        given = self.sources[STATISTICAL]
        return self._replace(sources=self.sources | {STATISTICAL: xp.zeros_like(given), INPUT_COVARIANCE: given})

    def covariance(self) -> Float[Array, "... bin bin"]:
        """The sum of the sources, slopes' nuisance_covariance slopes, and the squares of the further shifts."""
        parts = list(self.sources.values())
        if (slopes := self.slopes) is not None:
            parts.append(
                slopes.mT @ (slopes if self.nuisance_covariance is None else self.nuisance_covariance @ slopes)
            )
        parts += [rows.mT @ rows for rows in self.further_shifts]
        return sum(parts[1:], parts[0])

    @property
    def further_shifts(self) -> list[Float[Array, "... nuisance bin"]]:
        """Those that add to `shifts` in quadrature."""
        return [rows for rows in (self.same_sign_shifts, self.unresolved_shifts) if rows is not None]

    def with_sample_noise(self, model: Model, values: Array, unresolved: Array | None, gain: Array) -> Linearisation:
        """For a spectrum with these `values`, whose model gives these `unresolved_shifts` of the counts."""
        noise = model.sources.noise
        return self._replace(
            unresolved_shifts=None if unresolved is None else -unresolved @ gain.T,
            shift_noise=None if noise is None else noise.variances(model.response.signal(values)),
        )

    @property
    def shifts(self) -> Float[Array, "... nuisance bin"] | None:
        """What one standard deviation of each nuisance does to the values: nuisance_covariance^(1/2) @ slopes.

        The symmetric root shares out what correlated nuisances cause together, so their order does not matter.
        """
        if self.slopes is None or self.nuisance_covariance is None:
            return self.slopes
        return symmetric_root(self.nuisance_covariance) @ self.slopes

    def breakdown(self, nuisances: Sequence[Nuisance], by_group: bool) -> Covariances:
        """Covariances that add up to `covariance`."""
        parts = {STATISTICAL: self.sources[STATISTICAL]} if STATISTICAL in self.sources else {}
        parts |= self.sources
        if (shifts := self.shifts) is None:
            return parts
        members: dict[str, list[int]] = {}
        for number, nuisance in enumerate(nuisances[: shifts.shape[-2]]):
            name = nuisance.group if by_group else nuisance.source
            reserved = name in (STATISTICAL, REGULARISATION, INPUT_COVARIANCE, SIMULATION, BIN_WIDTH, AREA, HIDDEN)
            members.setdefault(f"{name} (nuisance)" if reserved else name, []).append(number)
        for name, numbers in members.items():
            rows = xp.concatenate([each[..., numbers, :] for each in (shifts, *self.further_shifts)], axis=-2)
            parts[name] = rows.mT @ rows
        return parts


def noise_of(model: Model, misfit: Misfit, values: Float[Array, " true"], expected: Array) -> dict[str, Array]:
    """The covariance of counts less `expected`, by source: the counts' own, and the simulation's finite size."""
    prediction = model.prediction_variance(values)
    return {STATISTICAL: misfit.covariance(expected)} | ({} if prediction is None else {SIMULATION: prediction})


def propagated(
    model: Model, values: Float[Array, " true"], gain: Float[Array, "bin reco"], noise: dict[str, Array]
) -> Covariances:
    """What each source of `noise` gives to `gain @ counts`."""
    sources = {name: sandwich(gain, part) for name, part in noise.items()}
    if SIMULATION in sources:
        sources[SIMULATION] += model.shared_events_covariance(values, gain)
    return sources


def with_nuisances_apart(joint: Covariances, size: int) -> Linearisation:
    """From the sources of `size` values together with some nuisances, which follow them in each matrix.

    With their sum V, slopes = V_zz^-1 V_zf. Each source is then that of f - slopes' z: the values at fixed nuisances.
    """
    total = Linearisation(joint).covariance()
    if len(total) == size:
        return Linearisation(joint)
    # A nuisance that a bound holds has no variance, and so no slope.
    variance = xp.diagonal(total)[size:]
    slopes = xp.linalg.solve(total[size:, size:] + xp.diag(ROUNDING * variance + (variance == 0)), total[size:, :size])
    fixing = xp.concatenate([np.eye(size), -slopes]).T
    return Linearisation({name: sandwich(fixing, part) for name, part in joint.items()}, slopes, total[size:, size:])


def same_sign_shifts_of(
    values: Float[Array, " bin"],
    gain: Float[Array, "bin reco"],
    up: Float[Array, "nuisance reco"],
    down: Float[Array, "nuisance reco"],
    linear: Callable[[Array], Array] = lambda odd: odd,
) -> Float[Array, "nuisance bin"]:
    """The `same_sign_shifts`: sqrt(even^2 - odd^2), where the even part of a nuisance's shift is the larger.

    Args:
        up, down: the change of the expected counts if each nuisance alone moves by its error.
        linear: replaces the odd parts by the shifts that the covariance holds, where these differ.
    """
    even = -(up + down) / 2 @ gain.T
    # An efficiency that is 20% lower makes a spectrum 25% higher.
    even /= 1 - jnp.clip(even / jnp.where(values > 0, values, jnp.inf), 0.0, 0.5)
    return jnp.sign(even) * square_root(even**2 - linear((down - up) / 2 @ gain.T) ** 2)


def unfitted_step(
    unfitted: Float[Array, "source reco"],
    slope: Float[Array, " reco"],
    weights: Array,
    jacobian: Float[Array, "reco parameter"],
    covariance: Float[Array, "parameter parameter"],
) -> tuple[Float[Array, " reco"], Float[Array, ""]]:
    """How the expected counts would move if the `unfitted` shifts U were fitted too, and the priors' chi2 for it.

    With the misfit's `slope` s the amplitudes are -(1 + U (W - W J C J' W) U')^-1 (U s).
    """
    weighted = weigh(weights, unfitted.T)
    hessian = unfitted @ weighted - sandwich(weighted.T @ jacobian, covariance)
    prior = 1 + CANCELLATION * (unfitted * weighted.T).sum(axis=1)
    pull = unfitted @ slope
    amplitudes = -inverse_and_logdet(add_diagonal(hessian, prior))[0] @ pull
    step = amplitudes @ unfitted - jacobian @ (covariance @ (weighted @ amplitudes @ jacobian))
    return jnp.nan_to_num(step), jnp.nan_to_num(pull @ amplitudes - step @ (2 * slope + weigh(weights, step)))
