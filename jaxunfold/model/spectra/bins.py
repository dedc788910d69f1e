"""The plainest spectrum: one parameter a bin."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Bool, Float, InputError, add_diagonal, replace
from jaxunfold.detector import Binning
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.spectra.base import Spectrum


class Bins(Spectrum):
    """The default spectrum, with one free value for each true bin.

    The values stay at or above zero. The exception is a `Gaussian` likelihood with `Tikhonov` or no penalty, which
    gives the linear solution. A penalty of your own sets no bound there either.

    Args:
        nonnegative: True bounds that case too. False insists on the linear solution, and is refused in other cases.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> for bins in ju.Bins(), ju.Bins(nonnegative=True):
        ...     model = ju.Model(response, spectrum=bins, likelihood=ju.Gaussian([100, 100]))
        ...     print(ju.fit(model, [150, 0]).values.round())
        [175. -25.]
        [165.   0.]
    """

    nonnegative: bool | None = eqx.field(static=True)
    bounded: bool = eqx.field(static=True)
    count: int = eqx.field(static=True)

    is_binned: ClassVar[bool] = True

    def __init__(self, nonnegative: bool | None = None):
        self.nonnegative = nonnegative
        self.bounded = True
        self.count = 0

    def bind(self, bins: Binning, signed: bool) -> Self:
        if self.nonnegative is False and not signed:
            raise InputError("nonnegative=False needs a Gaussian likelihood, and no penalty on a logarithm")
        return replace(self, bounded=bool(self.nonnegative) or not signed, count=bins.size)

    @property
    def size(self) -> int:
        return self.count

    @property
    def nonnegative_values(self) -> bool:
        return self.bounded

    @property
    def profiles_limits(self) -> bool:
        return self.bounded

    @property
    def lower(self) -> float:
        return 0.0 if self.bounded else -np.inf

    def is_linear(self, regularizer: Regularizer) -> bool:
        return regularizer.offset is None

    def is_logarithmic(self, regularizer: Regularizer) -> bool:
        return regularizer.offset is not None

    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        return regularizer.spectrum_at(x)

    def stretch(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " own"]:
        return jnp.ones_like(x) if regularizer.offset is None else regularizer.spectrum_at(x) + regularizer.offset

    def to_values(
        self, x: Float[Array, " own"], regularizer: Regularizer, rows: Float[Array, "own k"]
    ) -> Float[Array, "bin k"]:
        return self.stretch(x, regularizer)[:, None] * rows

    def penalty(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, ""]:
        return regularizer.penalty_at(x)

    def penalty_hessian(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, "own own"]:
        return regularizer.hessian_at(x)

    def penalty_rank(self, regularizer: Regularizer) -> int:
        return regularizer.rank(self.count)

    def volume_powers(
        self, x: Float[Array, " own"], regularizer: Regularizer, held: Float[Array, " own"]
    ) -> Float[Array, " true"]:
        # A penalty's width grows with a bin's content only where it acts on the logarithm.
        return 1 - held * (1.0 if regularizer.offset is None else jnp.exp(-x))

    def start(
        self, estimate: Float[Array, " true"], efficiency: Float[Array, " true"], regularizer: Regularizer
    ) -> Float[Array, " own"]:
        if regularizer.offset is None:
            return estimate
        # An empty bin starts with a trace of an event: its logarithm would be far from any minimum.
        trace = 1e-3 * jnp.minimum(1 / efficiency.max(), jnp.where(estimate.max() > 0, estimate.max(), jnp.inf))
        return jnp.log1p((estimate + trace) / regularizer.offset)

    def hessian(
        self,
        x: Float[Array, " own"],
        regularizer: Regularizer,
        data: Callable[[], Float[Array, "own own"]],
        pull: Float[Array, " true"],
        exact: Bool[Array, " own"],
    ) -> Float[Array, "own own"]:
        stretch = self.stretch(x, regularizer)
        own = data() * stretch * stretch[:, None] + regularizer.hessian_at(x)
        return add_diagonal(own, logarithm_curvature(x, regularizer, pull * stretch, exact))


def logarithm_curvature(
    x: Float[Array, " own"], regularizer: Regularizer, slope: Float[Array, " own"], exact: Bool[Array, " own"]
) -> Float[Array, " own"]:
    """The diagonal that the curvature of f(x) adds to the Hessian of a misfit whose gradient in x is `slope`."""
    if regularizer.offset is None:
        return jnp.zeros_like(x)
    least = 0.0 if regularizer.convex else -jax.grad(regularizer.penalty_at)(x)
    return jnp.where(exact, slope, jnp.maximum(slope, least))
