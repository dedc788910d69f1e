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
    r"""A penalty on the curvature of the spectrum, or on its size or slope.

    $$
    \mathrm{penalty} = \frac{1}{2 \tau} \sum_k \left( \sum_j C_{kj} (f_j - b_j) \right)^2
    $$

    Here f are the true events in each bin, b is the `bias`, and the matrix C takes differences of neighbouring bins:

    - On equal bins, or without edges, C has the rows (1, -2, 1).
    - On unequal bins it acts on the density, at the true spacing. On logarithmic edges both are taken in ln x.
    - On a grid it acts along each axis, and it never joins two species. `Regularizer.on` confines it to one of them.

    For a spectrum that falls by decades, take `LogTikhonov`.

    Args:
        tau: the variance that a difference is allowed, so a smaller tau smooths more.
        ends: at order 2, "flat" also penalises the slope at both ends. That lifts the last bin of a falling spectrum,
            so the default is "free".
        order: of the differences: 0 penalises size, 1 slope, 2 curvature, and 3 the change of curvature.
        bias: a spectrum that costs nothing, per true bin; zero by default.

    Examples:
        >>> penalty = ju.Tikhonov(tau=2.0)
        >>> print(penalty([10, 20, 30]), penalty([10, 20, 34]))
        0.0 4.0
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
    r"""A penalty on the curvature of the spectrum's logarithm, for spectra that fall by decades.

    $$
    \mathrm{penalty} = \frac{1}{2 \tau} \sum_k \left( \sum_j C_{kj} \log_{10} \frac{f_j + d}{r_j} \right)^2
    $$

    Here f are the true events in each bin, r is the `reference`, and C takes differences as for `Tikhonov`. A power
    law on logarithmic edges, and an exponential on linear ones, cost next to nothing, also on unequal bins.

    Args:
        tau: the variance that a difference of the logarithms is allowed, so a smaller tau smooths more.
        d: a number of true events that keeps the logarithm finite in an empty bin.
        reference: an acceptance, or a spectrum such as the simulated one, per true bin. Only the ratio to it is
            smoothed.
        ends: "free" or "flat", as for `Tikhonov`.
        order: of the differences, as for `Tikhonov`.
        per_bin: on unequal bins, whether `reference` holds counts per bin, which already cancel the bin widths. By
            default it does if it is proportional to the simulated spectrum, or is smoother once divided by the widths.

    Examples:
        >>> penalty = ju.LogTikhonov(tau=0.1, d=0.0)
        >>> print(penalty([1000, 100, 10]).round(2), penalty([1000, 100, 100]).round(2))
        0.0 5.0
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
    """The penalty of `Tikhonov` on equal bins, as a function of arrays.

    Args:
        f: the true events in each bin.
        tau: the variance that a difference is allowed.
        ends: "free", or "flat" to penalise the slope at both ends too.
        order: of the differences, from 0 to 3.

    Examples:
        >>> print(ju.model.tikhonov_penalty([10, 20, 34], tau=2.0))
        4.0
    """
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
    """The penalty of `LogTikhonov` on equal bins, as a function of arrays.

    Args:
        f: the true events in each bin.
        tau: the variance that a difference of the logarithms is allowed.
        d: what is added to f before the logarithm is taken.
        reference: what f + d is divided by, per bin.
        ends: "free", or "flat" to penalise the slope at both ends too.
        order: of the differences, from 0 to 3.

    Examples:
        >>> print(ju.model.log_tikhonov_penalty([999, 99, 99], tau=0.1, d=1.0).round(2))
        5.0
    """
    return LogTikhonov(tau, d, reference, ends, order)(f)
