"""What every penalty on a spectrum provides."""

from __future__ import annotations

import abc
import dataclasses
import inspect
import sys
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import TINY, Array, ArrayLike, Float, InputError, Int, Pytree, Scalar, as_floats, compiled, xp
from jaxunfold.detector import Binning, Numbered, Response

# Stands in for an offset of zero, so that a bin at zero keeps a finite logarithm.
LEAST_OFFSET = 1e-30


class PenalisedBins(Pytree):
    """What a penalty acts on: the `bins` with the numbers `index` among the response's true bins."""

    bins: Binning
    index: Int[np.ndarray, " cell"]
    response: Response | None

    def pick(self, name: str, per_true_bin: Array) -> Array:
        size = self.bins.size if self.response is None else self.response.shape[1]
        if per_true_bin.size not in (1, size):
            raise InputError(f"{name} must have an entry for each of the {size} true bins, not {per_true_bin.size}")
        return (per_true_bin * np.ones(size))[self.index]


class Regularizer(Pytree):
    """A penalty on the spectrum. A new one needs only its fields and `penalty`.

    Binned fits move in the coordinates x = f or, if `offset` is set, x = ln(1 + f / offset). The methods
    that take x have defaults from autodiff, and are there to be made faster.

    Attributes:
        strength: the name of the field that sets the strength, which scans and criteria need.
        power: the penalty is proportional to that field to this power.
    """

    # The field that sets the strength, and the power of it that multiplies the penalty.
    strength: ClassVar[str | None] = None
    power: ClassVar[int] = 1
    # Whether the penalty is a convex function of x, and whether it is a quadratic form in f.
    convex: ClassVar[bool] = False
    is_quadratic: ClassVar[bool] = False
    # Whether the penalty ignores the spectrum's normalisation.
    scale_free: ClassVar[bool] = False
    # What `l_curve_height` is, and whether a knee is sought in it or in the plain roughness.
    l_curve_label: ClassVar[str] = "ln(roughness)"
    knee_on_l_curve: ClassVar[bool] = True

    @abc.abstractmethod
    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        """The term added to minus the log likelihood."""

    def __call__(self, f: ArrayLike) -> Array:
        """The penalty of a spectrum on equal bins. `Model.penalty` uses the model's own bins."""
        values = as_floats("f", f, (None,))
        return _penalty(self.bind(PenalisedBins(Numbered(len(values)), np.arange(len(values)), None)), values)

    def bind(self, cells: PenalisedBins) -> Self:
        """This regularizer, prepared for the bins that it will act on."""
        return self

    def check(self, name: str, values: ArrayLike) -> Array:
        """Valid values for one of the fields."""
        return as_floats(name, values, positive=name == self.strength, per_bin=False)

    def rank(self, size: int) -> int:
        """The number of directions, among `size` bins, in which the penalty changes."""
        return size - self.unseen

    @property
    def unseen(self) -> int:
        """The number of directions that cost nothing, for one species along one axis."""
        return 0

    @property
    def offset(self) -> Scalar | None:
        return None

    @property
    def needs_positive(self) -> bool:
        """Whether the penalty is undefined for a negative bin."""
        return self.offset is not None

    def settings(self) -> dict[str, object]:
        """The arguments that make this regularizer."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def updated(self, **fields: object) -> Self:
        """A new regularizer with other values for some of its `settings`, which is not yet bound."""
        settings = self.settings()
        for name in fields.keys() - settings.keys():
            raise InputError(f"{type(self).__name__} has no field {name!r}, only {', '.join(settings)}")
        return type(self)(**(settings | fields))

    def numbers(self) -> dict[str, Array]:
        """The fields that are single numbers, which a scan can vary."""
        fields = [field.name for field in dataclasses.fields(self) if not field.metadata.get("static")]
        values = {name: getattr(self, name) for name in fields}
        return {name: value for name, value in values.items() if eqx.is_array_like(value) and np.ndim(value) == 0}

    @property
    def multiplier(self) -> Scalar:
        """What multiplies the penalty, such as alpha or 1 / tau."""
        return 1.0 if self.strength is None else self.numbers()[self.strength] ** self.power

    def l_curve_height(self, roughness: Array) -> Array:
        """The L-curve's second coordinate, where `roughness` is the penalty over its `multiplier`."""
        return xp.log(roughness + TINY)

    def describe(self) -> str:
        numbers = ", ".join(f"{name} = {value:.4g}" for name, value in self.numbers().items())
        return f"{type(self).__name__}({numbers})"

    def spectrum_at(self, x: Float[Array, " cell"]) -> Float[Array, " cell"]:
        return x if self.offset is None else self.offset * jnp.expm1(x)

    def penalty_at(self, x: Float[Array, " cell"]) -> Float[Array, ""]:
        return self.penalty(self.spectrum_at(x))

    def hessian_at(self, x: Float[Array, " cell"]) -> Float[Array, "cell cell"]:
        return jax.hessian(self.penalty_at)(x)

    def diagonal_at(self, x: Float[Array, " cell"]) -> Float[Array, " cell"]:
        """Roughly the Hessian's diagonal, for problems too large for a Hessian."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(x))
        return jnp.abs(jax.jvp(jax.grad(self.penalty_at), (x,), (signs,))[1])


@compiled
def _penalty(regularizer: Regularizer, f: Float[Array, " cell"]) -> Float[Array, ""]:
    return regularizer.penalty(f)


class Unregularized(Regularizer):
    """What a model without a regularizer uses."""

    convex: ClassVar[bool] = True
    is_quadratic: ClassVar[bool] = True

    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        return jnp.zeros(())

    def rank(self, size: int) -> int:
        return 0

    @property
    def unseen(self) -> int:
        return sys.maxsize
