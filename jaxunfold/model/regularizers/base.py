"""What every penalty on a spectrum provides."""

import abc
import dataclasses
import sys
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning, Numbered
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError

# Stands in for an offset of zero, so that a bin at zero keeps a finite logarithm.
LEAST_OFFSET = 1e-30


class Cells(Pytree):
    """What a penalty acts on: the `bins` with the numbers `index` among the response's true bins."""

    bins: Binning
    index: np.ndarray
    response: Response | None

    @classmethod
    def plain(cls, size: int) -> "Cells":
        return cls(Numbered(size), np.arange(size), None)

    def pick(self, name: str, per_true_bin: Array) -> Array:
        size = self.bins.size if self.response is None else self.response.shape[1]
        if per_true_bin.size not in (1, size):
            raise InputError(f"{name} must have an entry for each of the {size} true bins, not {per_true_bin.size}")
        return (per_true_bin * np.ones(size))[self.index]


class Regularizer(Pytree):
    """A penalty on the spectrum. A new one needs only its fields and `penalty`.

    Binned fits move in the coordinates x = f or, if `offset` is set, x = ln(1 + f / offset). The methods
    that take x have defaults from autodiff, and are there to be made faster.
    """

    # The field that sets the strength, and the power of it that multiplies the penalty.
    strength: ClassVar[str | None] = None
    power: ClassVar[int] = 1
    # Whether the penalty is a convex function of x.
    convex: ClassVar[bool] = False
    # Whether the penalty ignores the spectrum's normalisation.
    scale_free: ClassVar[bool] = False

    @abc.abstractmethod
    def penalty(self, f: Array) -> Array:
        """The term added to minus the log likelihood."""

    def __call__(self, f: ArrayLike) -> Array:
        """The penalty of a spectrum on equal bins. `Model.penalty` uses the model's own bins."""
        f = as_floats("f", f, (None,))
        return _penalty(self.bind(Cells.plain(len(f))), f)

    def bind(self, cells: Cells) -> Self:
        """This regularizer, prepared for the bins that it will act on."""
        return self

    def check(self, name: str, values: ArrayLike) -> Array:
        """Valid values for one of the fields."""
        return as_floats(name, values, positive=name == self.strength)

    def rank(self, size: int) -> int:
        """The number of directions, among `size` bins, in which the penalty changes."""
        return size - self.unseen

    @property
    def unseen(self) -> int:
        """The number of directions that cost nothing, for one species along one axis."""
        return 0

    @property
    def offset(self) -> Array | None:
        return None

    @property
    def needs_positive(self) -> bool:
        """Whether the penalty is undefined for a negative bin."""
        return self.offset is not None

    def numbers(self) -> dict[str, Array]:
        """The fields that are single numbers, which a scan can vary."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        static = {field.name for field in dataclasses.fields(self) if field.metadata.get("static")}
        return {
            name: value
            for name, value in fields.items()
            if name not in static and eqx.is_array_like(value) and np.ndim(value) == 0
        }

    def describe(self) -> str:
        numbers = ", ".join(f"{name} = {value:.4g}" for name, value in self.numbers().items())
        return f"{type(self).__name__}({numbers})"

    def spectrum_at(self, x: Array) -> Array:
        return x if self.offset is None else self.offset * jnp.expm1(x)

    def penalty_at(self, x: Array) -> Array:
        return self.penalty(self.spectrum_at(x))

    def hessian_at(self, x: Array) -> Array:
        return jax.hessian(self.penalty_at)(x)

    def diagonal_at(self, x: Array) -> Array:
        """Roughly the Hessian's diagonal, for problems too large for a Hessian."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(x))
        return jnp.abs(jax.jvp(jax.grad(self.penalty_at), (x,), (signs,))[1])


@jax.jit
def _penalty(regularizer: Regularizer, f: Array) -> Array:
    return regularizer.penalty(f)


class Unregularized(Regularizer):
    """What a model without a regularizer uses."""

    convex: ClassVar[bool] = True

    def penalty(self, f: Array) -> Array:
        return jnp.zeros(())

    def rank(self, size: int) -> int:
        return 0

    @property
    def unseen(self) -> int:
        return sys.maxsize
