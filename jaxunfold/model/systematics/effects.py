"""The ways in which nuisance parameters change the expected counts."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Float,
    InputError,
    Int,
    Pytree,
    Scalar,
    fingerprint,
    is_traced,
    name_bins,
    ratio,
    refuse_fork,
    replace,
    xp,
)
from jaxunfold.detector import Response
from jaxunfold.model.backgrounds import Backgrounds
from jaxunfold.model.systematics.weights import keep_positive, polynomial_weights


class Change(NamedTuple):
    r"""What an `Effect` does to each part of the expected counts. A part that it leaves alone is None.

    The changes of all effects are added up, field by field, and then give the expected counts

    $$
    \mu = e^{l} (A f + s) + \sum_k (1 + n_k) (1 + r_k) (b_k + t_k)
    $$

    for the response A, the spectrum f and the backgrounds b. These have a row each, in the order in which they were
    given to the model.

    Attributes:
        log_weights: l, the logarithm of a weight on the signal in each reco bin.
        signal: s, the counts that are added to the signal in each reco bin.
        rates: r, the relative change of each background, as [background, reco bin]. 1 + r is kept positive.
        shifts: t, the counts that are added to each background, in the same shape.
        factors: n, which is like `rates`, but can take a background all the way to zero.

    Examples:
        >>> change = ju.model.Change(signal=np.array([3.0, -3.0]))
        >>> print(change.signal, change.rates)
        [ 3. -3.] None
    """

    log_weights: Float[Array, " reco"] | None = None
    signal: Float[Array, " reco"] | None = None
    rates: Float[Array, "background reco"] | None = None
    shifts: Float[Array, "background reco"] | None = None
    factors: Float[Array, "background reco"] | None = None


class Context(NamedTuple):
    """What an effect is fitted to. `label` names it in errors, and `centre` and `sigma` describe its priors."""

    label: str
    centre: Float[Array, " own"]
    sigma: Float[Array, " own"]
    response: Response
    backgrounds: Backgrounds | None

    @property
    def spectrum(self) -> Float[Array, " true"]:
        """The one at which the noise of a sample is judged: the simulated spectrum, or a flat one."""
        return np.ones(self.response.shape[1]) if self.response.simulated is None else self.response.simulated

    @property
    def signal(self) -> Float[Array, " reco"]:
        return self.response.signal(self.spectrum)

    def per_reco_bin(self, values: Array) -> Float[Array, "... reco"]:
        """`values`, with an entry for each reco bin along the last axis."""
        reco = self.response.shape[0]
        if values.shape[-1:] not in ((), (1,), (reco,)):
            raise InputError(f"{self.label} has weights of shape {values.shape[-1:]}, for {reco} reco bins")
        return values * np.ones(reco)

    def required_backgrounds(self) -> Backgrounds:
        if self.backgrounds is None:
            raise InputError(f"{self.label} scales a background, but the model has none")
        return self.backgrounds


class Effect(Pytree):
    """The base of all effects, which say how nuisance parameters change the expected counts.

    A subclass lists its numbers as annotated fields, and goes into `Systematic(name, prior, effect)`. It must define
    `change(xi, values)`, which returns a `Change` in pure JAX. Here `xi` is the vector of its own parameters, and
    `values` are the true events in each bin. Only the change's `signal` may depend on the values, and only linearly.

    A model stacks all effects of one class and shape, so more of them add nothing to compile.

    Examples:
        >>> class Tilt(ju.model.Effect):
        ...     slopes: np.ndarray
        ...     def change(self, xi, values):
        ...         return ju.model.Change(log_weights=xi[0] * self.slopes)
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> tilt = ju.Systematic("tilt", ju.Normal(), Tilt(np.log([0.9, 1.1])))
        >>> print(ju.Model(response, systematics=tilt).fold([100, 200], {"tilt": 1}).round(1))
        [135. 165.]
    """

    @abc.abstractmethod
    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        """At its own parameters `xi`. Only `signal` may depend on the spectrum's `values`, and only linearly."""

    def bind(self, context: Context) -> Effect:
        """This effect, checked and prepared for a model."""
        return self

    def log_weights(self, xi: Float[Array, " own"]) -> Scalar:
        """The logarithm of the factor on the signal. Effects that are nothing else offer it without a model."""
        return 0.0

    def matrix_change(self, xi: Float[Array, " own"], size: int) -> Float[Array, "reco true"] | None:
        """d signal / d values, for `size` true bins."""
        return jax.jacfwd(lambda values: self.change(xi, values).signal)(jnp.zeros(size))

    @property
    def has_even_part(self) -> bool:
        """Whether a parameter may move the counts the same way on both sides of its value."""
        return True


class Bound(NamedTuple):
    """An effect as a model has bound it, and the numbers of its parameters."""

    effect: Effect
    context: Context
    places: Int[np.ndarray, " own"]
    profiled: bool


class Terms(NamedTuple):
    """An effect as a sum of terms, for one standard deviation of each parameter.

    Attributes:
        matrices, amounts: their product is the change of the counts, at the context's spectrum.
        rates: the matrices of a change that only scales what is varied.
        noise: the variance of that change.
    """

    matrices: Float[Array, "term reco column"]
    amounts: Float[Array, " column"]
    rates: Float[Array, "term reco column"]
    noise: Float[Array, "term reco"]


class Sampled(Effect):
    """An effect that may come from finite samples. `noise` is the variance of its numbers, and None if it is exact."""

    # Whether it changes the signal, and not the backgrounds.
    moves_signal: ClassVar[bool] = True

    noise: Array | None = eqx.field(kw_only=True, default=None)

    @abc.abstractmethod
    def variances(self, context: Context) -> tuple[Float[Array, "term reco"], Int[np.ndarray, " term"]]:
        """The noise of its `terms`, and the number of each one's parameter."""

    @abc.abstractmethod
    def terms(self, context: Context) -> Terms:
        """Of the bound effect."""

    @abc.abstractmethod
    def with_matrices(self, matrices: Float[Array, "term reco column"], context: Context) -> Self:
        """The same effect, with these in place of the matrices of its `terms`."""


class Weights(Effect):
    """An effect that only weights the signal."""

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(log_weights=jnp.asarray(self.log_weights(xi)))


class Polynomial(Weights, Sampled):
    """Weights on the signal that are polynomials in the distance from `nominal`; see `polynomial_weights`."""

    coefficients: Float[Array, "own power reco"]
    nominal: Float[Array, " own"]
    offset: Float[Array, " reco"]

    def log_weights(self, xi: Float[Array, " own"]) -> Scalar:
        return jnp.log(polynomial_weights(xi - self.nominal, self.coefficients, self.offset))

    def bind(self, context: Context) -> Effect:
        coefficients, offset, noise = jax.tree.map(context.per_reco_bin, (self.coefficients, self.offset, self.noise))
        return Polynomial(coefficients, self.nominal, offset, noise=noise)

    def _scales(self, context: Context) -> Float[Array, "own power reco"]:
        """The counts that a coefficient of 1 adds, at a typical distance from `nominal`."""
        distance = xp.hypot(context.sigma, context.centre - self.nominal)
        return (distance[:, None] ** np.arange(1, self.coefficients.shape[1] + 1))[..., None] * context.signal

    def variances(self, context: Context) -> tuple[Float[Array, "term reco"], Int[np.ndarray, " term"]]:
        own, powers, reco = self.coefficients.shape
        noise = self._scales(context) ** 2 * (0.0 if self.noise is None else self.noise)
        return noise.reshape(-1, reco), np.repeat(np.arange(own), powers)

    def terms(self, context: Context) -> Terms:
        scales = self._scales(context)
        matrices, rates = (each.reshape(-1, len(self.offset), 1) for each in (scales * self.coefficients, scales))
        return Terms(matrices, np.ones(1), rates, self.variances(context)[0])

    def with_matrices(self, matrices: Float[Array, "term reco column"], context: Context) -> Self:
        return replace(self, coefficients=ratio(matrices.reshape(self.coefficients.shape), self._scales(context)))

    @property
    def has_even_part(self) -> bool:
        return self.coefficients.shape[-2] > 1


class WeightFunction(Weights):
    """Weights on the signal from a user's function, which takes xi as a `scalar` or a vector."""

    function: Callable[..., Array] = eqx.field(static=True)
    arguments: tuple[object, ...]
    scalar: bool = eqx.field(static=True)
    reco: int = eqx.field(static=True, default=1)
    fingerprint: int = eqx.field(static=True, default=0)

    is_rigid = True

    def _unclipped(self, xi: Array) -> Array:
        return jnp.asarray(self.function(xi[0] if self.scalar else xi, *self.arguments), float)

    def log_weights(self, xi: Float[Array, " own"]) -> Scalar:
        return jnp.log(keep_positive(self._unclipped(xi))) * np.ones(self.reco)

    def bind(self, context: Context) -> Effect:
        refuse_fork()
        weights = self._unclipped(jnp.asarray(context.centre))
        if weights.ndim > 1:
            raise InputError(f"{context.label} has weights of shape {weights.shape}, not one for each reco bin")
        weights = context.per_reco_bin(weights if is_traced(weights) else np.asarray(weights))
        if not is_traced(weights) and (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
            raise InputError(
                f"{context.label} gives a negative or non-finite weight at its prior's centre, in {name_bins(bad)}"
            )
        return replace(self, reco=len(weights), fingerprint=fingerprint(type(self)._unclipped, self, context.centre))


class BackgroundRate(Effect):
    """The backgrounds named in `of`, or all, times 1 + uncertainty (xi - nominal)."""

    uncertainty: Float[Array, "... reco"]
    nominal: Float[Array, ""]
    of: tuple[str, ...] | None = eqx.field(static=True)

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(rates=self.uncertainty * (xi[0] - self.nominal))

    def bind(self, context: Context) -> Effect:
        rows = context.required_backgrounds().rows(context.label, self.of)
        return replace(self, uncertainty=rows[:, None] * context.per_reco_bin(self.uncertainty), of=None)

    @property
    def has_even_part(self) -> bool:
        return False


class BackgroundFactor(BackgroundRate):
    """A normalisation. It multiplies the rates, and may take a background all the way to zero."""

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        return Change(factors=super().change(xi, values).rates)
