"""Spectra that are sums of given modes on cells finer than the response's bins. `unfold` makes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxunfold._core.arrays import Array, replace
from jaxunfold.detector.binning import Binning, Numbered
from jaxunfold.model.regularizers.base import Regularizer
from jaxunfold.model.spectra.base import Reporting, Spectrum


class Affine(NamedTuple):
    """x -> mean + modes @ x."""

    mean: Float[Array, " row"]
    modes: Float[Array, "row mode"]

    def __call__(self, x: Float[Array, " mode"]) -> Float[Array, " row"]:
        return self.mean + self.modes @ x

    def through(self, matrix: Float[Array, "other row"]) -> Affine:
        return Affine(matrix @ self.mean, matrix @ self.modes)


class _Amplitudes(Spectrum):
    """The penalty acts on the parameters themselves, which start at zero."""

    def start(
        self, estimate: Float[Array, " true"], efficiency: Float[Array, " true"], regularizer: Regularizer
    ) -> Float[Array, " own"]:
        return jnp.zeros(self.size)

    def penalised_cells(self, bins: Binning) -> tuple[Binning, Int[np.ndarray, " cell"]]:
        return Numbered(self.size), np.arange(self.size)

    def penalty(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, ""]:
        return regularizer.penalty(x)

    def penalty_hessian(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, "own own"]:
        return regularizer.hessian_at(x)


class Placeholder(_Amplitudes):
    """Stands in for `Modes` until there are counts to make them from."""

    frees_feed_in: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return 0

    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        raise NotImplementedError("unfold replaces this spectrum before it fits")


class LogModes(_Amplitudes):
    """reference * exp(modes @ x)."""

    reference: Float[Array, " true"]
    modes: Float[Array, "true mode"]

    @property
    def size(self) -> int:
        return self.modes.shape[1]

    @property
    def longest_step(self) -> float:
        # The modes of `unfold` reach 10, so this is a few e-folds.
        return 0.5

    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        return self.reference * jnp.exp(self.modes @ x)

    def hessian(
        self,
        x: Float[Array, " own"],
        regularizer: Regularizer,
        data: Callable[[], Float[Array, "own own"]],
        pull: Float[Array, " true"],
        exact: Bool[Array, " own"],
    ) -> Float[Array, "own own"]:
        slope = pull * self.values(x, regularizer)
        slope = jnp.where(exact.all(), slope, jnp.maximum(slope, 0.0))
        return data() + self.modes.T * slope @ self.modes + regularizer.hessian_at(x)


class Modes(_Amplitudes):
    """A spectrum that is linear in its parameters, as the response, the counts and the reported bins see it.

    Attributes:
        in_true_bins: the events in the response's true bins.
        in_counts: what the shape inside those bins, and the feed-in's own shape, add to the signal.
        in_bins: the events in `bins`.
        assumed: what is assumed of the spectrum, as `unfold` takes it.
    """

    in_true_bins: Affine
    in_counts: Affine
    in_bins: Affine
    bins: Binning | None
    view: Reporting
    assumed: str = eqx.field(static=True)

    frees_feed_in: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return self.in_bins.modes.shape[-1]

    @property
    def reporting(self) -> Reporting:
        return self.view

    @property
    def assumption(self) -> str:
        return self.assumed

    def bare(self) -> Self:
        return replace(self, bins=None)

    def is_linear(self, regularizer: Regularizer) -> bool:
        return True

    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        return self.in_true_bins(x)

    def detail(self, x: Float[Array, " own"]) -> Float[Array, " reco"]:
        return self.in_counts(x)

    def reported(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " bin"]:
        return self.in_bins(x)

    def reported_bins(self, true_bins: Binning) -> Binning:
        return self.bins or true_bins

    def jacobians(self, x: Float[Array, " own"], regularizer: Regularizer) -> tuple[Array, Array | None]:
        return self.in_true_bins.modes, self.in_counts.modes

    def to_reported(
        self, x: Float[Array, " own"], regularizer: Regularizer, rows: Float[Array, "own k"]
    ) -> Float[Array, "bin k"]:
        return self.in_bins.modes @ rows

    def hessian(
        self,
        x: Float[Array, " own"],
        regularizer: Regularizer,
        data: Callable[[], Float[Array, "own own"]],
        pull: Float[Array, " true"],
        exact: Bool[Array, " own"],
    ) -> Float[Array, "own own"]:
        return data() + regularizer.hessian_at(x)
