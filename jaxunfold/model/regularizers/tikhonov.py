"""Penalties on the differences of a spectrum, or of its logarithm."""

from __future__ import annotations

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    InputError,
    as_floats,
    dense,
    jit_for_users,
    outer,
    replace,
    sparse_diagonal,
    xp,
)
from jaxunfold.model.regularizers.base import LEAST_OFFSET, PenalisedBins, Regularizer
from jaxunfold.model.regularizers.differences import Differences, relative_widths, unseen_directions

LN10 = np.log(10.0)


class _Smoothing(Regularizer):
    """norm(C z)^2 / (2 tau), for a z that is linear in x."""

    tau: Array
    differences: Differences | None
    ends: str = eqx.field(static=True)
    order: int = eqx.field(static=True)

    strength: ClassVar[str | None] = "tau"
    power: ClassVar[int] = -1
    convex: ClassVar[bool] = True
    takes_differences: ClassVar[bool] = True

    def __init__(self, tau: ArrayLike, ends: str, order: int):
        if ends not in ("free", "flat"):
            raise InputError(f'ends must be "free" or "flat", not {ends!r}')
        if order not in (0, 1, 2, 3):
            raise InputError(f"order must be 0 (size), 1 (slope), 2 (curvature) or 3, not {order!r}")
        self.tau = as_floats("tau", tau, (), positive=True)
        self.differences = None
        self.ends = ends
        self.order = int(order)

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
        return dense(self._bound.gram) * outer(self._stretch, self._stretch) * (1 / self.tau)

    def diagonal_at(self, x: Array) -> Array:
        return sparse_diagonal(self._bound.gram) * self._stretch**2 / self.tau


class Tikhonov(_Smoothing):
    """norm(C (f - bias))^2 / (2 tau): a smaller tau smooths more. On unequal bins C acts on the density.

    Args:
        tau: the variance that a difference is allowed.
        ends: "flat" also penalises the slope at both ends, which biases a falling spectrum.
        order: of the differences in C: 0 penalises size, 1 slope, 2 curvature.
        bias: the spectrum that costs nothing, per true bin.
    """

    bias: Array | None
    origin: Array
    widths: Array

    is_quadratic: ClassVar[bool] = True

    def __init__(self, tau: ArrayLike, ends: str = "free", order: int = 2, bias: ArrayLike | None = None):
        super().__init__(tau, ends, order)
        self.bias = None if bias is None else as_floats("bias", bias).ravel()
        self.origin = np.zeros(1)
        self.widths = np.ones(1)

    def bind(self, cells: PenalisedBins) -> Self:
        return replace(
            self,
            differences=Differences.over(cells.bins, self.order, self.ends, cells.axis),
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
        tau: the variance that a difference of the logarithms is allowed.
        d: keeps the logarithm finite in an empty bin.
        reference: an acceptance, or a spectrum such as the simulated one, per true bin.
        ends: as for `Tikhonov`.
        order: likewise.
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
        self.origin = np.zeros(1)
        self.per_bin = per_bin

    def check(self, name: str, values: ArrayLike) -> Array:
        return as_floats(name, values, nonnegative=True, per_bin=False) if name == "d" else super().check(name, values)

    def bind(self, cells: PenalisedBins) -> Self:
        origin = xp.log(relative_widths(cells.bins))
        if self.reference is not None:
            reference = xp.log(cells.pick("reference", self.reference))
            per_bin = _holds_counts(reference, origin, cells) if self.per_bin is None else self.per_bin
            origin = reference + xp.where(per_bin, 0.0, origin)
        return replace(self, differences=Differences.over(cells.bins, self.order, self.ends, cells.axis), origin=origin)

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


def _holds_counts(log_reference: Array, log_widths: Array, cells: PenalisedBins) -> Array:
    curvature = Differences.over(cells.bins, 2).matrix
    as_given, as_density = (xp.sum((curvature @ z) ** 2) for z in (log_reference, log_reference - log_widths))
    holds_counts = as_density < as_given
    if cells.response is not None and cells.response.simulated is not None:
        ratio = cells.response.simulated[cells.index] / xp.exp(log_reference)
        holds_counts = holds_counts | (xp.ptp(ratio) <= 1e-6 * ratio.max())
    return holds_counts


@jit_for_users
def tikhonov_penalty(f: ArrayLike, tau: ArrayLike, ends: str = "free", order: int = 2) -> Array:
    """norm(C f)^2 / (2 tau): the penalty of `Tikhonov`, with its arguments, on equal bins."""
    return Tikhonov(tau, ends, order)(f)


@jit_for_users
def log_tikhonov_penalty(
    f: ArrayLike,
    tau: ArrayLike,
    d: ArrayLike,
    reference: ArrayLike | None = None,
    ends: str = "free",
    order: int = 2,
) -> Array:
    """norm(C log10((f + d) / reference))^2 / (2 tau): the penalty of `LogTikhonov` on equal bins."""
    return LogTikhonov(tau, d, reference, ends, order)(f)
