"""Penalties on a spectrum."""

import abc
import dataclasses
import functools
import sys
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold.arrays import Array, ArrayLike, as_floats, namespace, replace
from jaxunfold.detector.binning import Binning, Numbered
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.differences import Differences, relative_widths, species, unseen_directions
from jaxunfold.pytree import Pytree
from jaxunfold.sparse import dense, diagonal

# Stands in for an offset of zero, so that a bin at zero keeps a finite logarithm.
LEAST_OFFSET = 1e-30
LN10 = np.log(10.0)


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


class _Smoothing(Regularizer):
    """norm(C z)^2 / (2 tau), for a z that is linear in x."""

    tau: Array
    differences: Differences | None
    ends: str = eqx.field(static=True)
    order: int = eqx.field(static=True)

    strength: ClassVar[str | None] = "tau"
    power: ClassVar[int] = -1
    convex: ClassVar[bool] = True

    def __init__(self, tau: ArrayLike, ends: str, order: int):
        if ends not in ("free", "flat"):
            raise InputError(f'ends must be "free" or "flat", not {ends!r}')
        if order not in (0, 1, 2, 3):
            raise InputError(f"order must be 0 (size), 1 (slope), 2 (curvature) or 3, not {order!r}")
        self.tau = as_floats("tau", tau, (), positive=True)
        self.differences, self.ends, self.order = None, ends, int(order)

    @property
    def _bound(self) -> Differences:
        if self.differences is None:
            raise InputError("this regularizer is not part of a Model: call it, as regularizer(f)")
        return self.differences

    @property
    @abc.abstractmethod
    def _stretch(self) -> Array:
        """dz / dx, per bin."""

    def _roughness(self, z: Array) -> Array:
        # Not z'(C'C)z, which loses the digits that convergence needs.
        return jnp.sum((self._bound.matrix @ z) ** 2) / (2 * self.tau)

    def rank(self, size: int) -> int:
        return self._bound.rank

    @property
    def unseen(self) -> int:
        return unseen_directions(self.order, self.ends)

    def hessian_at(self, x: Array) -> Array:
        return dense(self._bound.gram) * jnp.outer(self._stretch, self._stretch) * (1 / self.tau)

    def diagonal_at(self, x: Array) -> Array:
        return diagonal(self._bound.gram) * self._stretch**2 / self.tau


class Tikhonov(_Smoothing):
    """norm(C (f - bias))^2 / (2 tau): a smaller tau smooths more. On unequal bins C acts on the density.

    Args:
        ends: "flat" also penalises the slope at both ends, which biases a falling spectrum.
        order: of the differences in C: 0 penalises size, 1 slope, 2 curvature.
        bias: the spectrum that costs nothing, per true bin.
    """

    bias: Array | None
    origin: Array | None
    widths: Array | None

    def __init__(self, tau: ArrayLike, ends: str = "free", order: int = 2, bias: ArrayLike | None = None):
        super().__init__(tau, ends, order)
        self.bias = None if bias is None else as_floats("bias", bias).ravel()
        self.origin = self.widths = None

    def bind(self, cells: Cells) -> Self:
        return replace(
            self,
            differences=Differences.over(cells.bins, self.order, self.ends),
            origin=np.zeros(1) if self.bias is None else cells.pick("bias", self.bias),
            widths=relative_widths(cells.bins),
        )

    @property
    def _stretch(self) -> Array:
        return 1 / jnp.asarray(self.widths)

    def penalty(self, f: Array) -> Array:
        return self._roughness((f - self.origin) * self._stretch)


class LogTikhonov(_Smoothing):
    """norm(C log10((f + d) / reference))^2 / (2 tau): a smaller tau smooths more.

    Args:
        d: keeps the logarithm finite in an empty bin.
        reference: an acceptance, or a spectrum such as the simulated one, per true bin.
        ends, order: as for `Tikhonov`.
        per_bin: on unequal bins, whether `reference` holds counts per bin, which cancel the bin widths.
            By default it does if it is the simulated spectrum, or is smoother once divided by the widths.
    """

    d: Array
    reference: Array | None
    origin: Array
    per_bin: bool | None = eqx.field(static=True)

    def __init__(
        self,
        tau: ArrayLike,
        d: ArrayLike,
        reference: ArrayLike | None = None,
        ends: str = "free",
        order: int = 2,
        per_bin: bool | None = None,
    ):
        super().__init__(tau, ends, order)
        self.d = as_floats("d", d, (), nonnegative=True)
        self.reference = None if reference is None else as_floats("reference", reference, positive=True).ravel()
        self.origin, self.per_bin = None, per_bin

    def check(self, name: str, values: ArrayLike) -> Array:
        return as_floats(name, values, nonnegative=True) if name == "d" else super().check(name, values)

    def bind(self, cells: Cells) -> Self:
        xp = namespace(self.reference, cells)
        origin = xp.log(relative_widths(cells.bins))
        if self.reference is not None:
            reference = xp.log(cells.pick("reference", self.reference))
            per_bin = _holds_counts(reference, origin, cells) if self.per_bin is None else self.per_bin
            origin = reference + xp.where(per_bin, 0.0, origin)
        return replace(self, differences=Differences.over(cells.bins, self.order, self.ends), origin=origin)

    @property
    def offset(self) -> Array:
        return self.d + LEAST_OFFSET

    @property
    def _stretch(self) -> Array:
        return np.full(self._bound.gram.shape[0], 1 / LN10)

    def penalty(self, f: Array) -> Array:
        return self._roughness((jnp.log(f + self.offset) - self.origin) / LN10)

    def penalty_at(self, x: Array) -> Array:
        # Only the penalty on size sees the constant ln(offset).
        shift = jnp.log(self.offset) if self.order == 0 else 0.0
        return self._roughness((x + shift - self.origin) / LN10)


def _holds_counts(log_reference: Array, log_widths: Array, cells: Cells) -> Array:
    xp = namespace(log_reference, cells)
    curvature = Differences.over(cells.bins, 2).matrix
    as_given, as_density = (xp.sum((curvature @ z) ** 2) for z in (log_reference, log_reference - log_widths))
    holds_counts = as_density < as_given
    if cells.response is not None and cells.response.simulated is not None:
        ratio = cells.response.simulated[cells.index] / xp.exp(log_reference)
        holds_counts = holds_counts | (xp.ptp(ratio) <= 1e-6 * ratio.max())
    return holds_counts


class MaxEnt(Regularizer):
    """alpha sum q ln(q / r), where q and r are the spectrum and `reference`, each normalised.

    A larger alpha smooths more. The default reference is flat, in ln x on logarithmic edges.
    Each species is normalised by itself.
    """

    alpha: Array
    reference: Array | None
    shares: tuple[Array, ...]

    strength: ClassVar[str | None] = "alpha"
    scale_free: ClassVar[bool] = True

    def __init__(self, alpha: ArrayLike, reference: ArrayLike | None = None):
        self.alpha = as_floats("alpha", alpha, (), nonnegative=True)
        self.reference = None if reference is None else as_floats("reference", reference, positive=True).ravel()
        self.shares = ()

    def bind(self, cells: Cells) -> Self:
        given = self.reference
        reference = relative_widths(cells.bins) if given is None else cells.pick("reference", given)
        ends = np.cumsum([part.size for part in species(cells.bins)])
        parts = namespace(reference).split(reference, ends[:-1])
        return replace(self, shares=tuple(part / part.sum() for part in parts))

    def rank(self, size: int) -> int:
        return size - len(self.shares)

    @property
    def unseen(self) -> int:
        return 1

    @property
    def offset(self) -> Array:
        return LEAST_OFFSET

    def _by_species(self, f: Array) -> list[Array]:
        return jnp.split(f + LEAST_OFFSET, np.cumsum([len(share) for share in self.shares])[:-1])

    def penalty(self, f: Array) -> Array:
        return self.alpha * sum(map(_divergence, self._by_species(f), self.shares))

    def diagonal_at(self, x: Array) -> Array:
        return self.alpha * jnp.concatenate([part / part.sum() for part in self._by_species(self.spectrum_at(x))])


@jax.custom_jvp
def _divergence(f: Array, shares: Array) -> Array:
    ratio = f / (f.sum() * shares)
    # Terms that vanish with their slope at ratio = 1 keep the digits of a tiny divergence.
    return shares @ (ratio * jnp.log(ratio) - (ratio - 1))


@_divergence.defjvp
def _divergence_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The closed form, whose own derivative is far shorter than autodiff's."""
    (f, shares), divergence = primals, _divergence(*primals)
    ratio = f / (f.sum() * shares)
    return divergence, (jnp.log(ratio) - divergence) / f.sum() @ tangents[0] + (1 - ratio) @ tangents[1]


@functools.partial(jax.jit, static_argnames=("ends", "order"))
def tikhonov_penalty(f: ArrayLike, tau: ArrayLike, ends: str = "free", order: int = 2) -> Array:
    """The penalty of `Tikhonov` on equal bins."""
    return Tikhonov(tau, ends, order)(f)


@functools.partial(jax.jit, static_argnames=("ends", "order"))
def log_tikhonov_penalty(
    f: ArrayLike,
    tau: ArrayLike,
    d: ArrayLike,
    reference: ArrayLike | None = None,
    ends: str = "free",
    order: int = 2,
) -> Array:
    """The penalty of `LogTikhonov` on equal bins."""
    return LogTikhonov(tau, d, reference, ends, order)(f)


@jax.jit
def maxent_penalty(f: ArrayLike, alpha: ArrayLike, reference: ArrayLike | None = None) -> Array:
    """The penalty of `MaxEnt` on equal bins."""
    return MaxEnt(alpha, reference)(f)
