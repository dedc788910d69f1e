"""How parameters make a spectrum; and the plainest way, one parameter a bin."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, replace
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Binning
from jaxunfold.errors import InputError
from jaxunfold.model.regularizers.base import Regularizer


class Walls(NamedTuple):
    """The parameters x must keep `matrix @ x + offset` positive."""

    matrix: Array
    offset: Array

    def clearance(self, x: Array) -> Array:
        return self.matrix @ x + self.offset


class Spectrum(Pytree):
    """True events per bin as a function of parameters x, whose meaning may depend on the regularizer."""

    # Whether a fit must walk down from strong regularisation.
    needs_continuation: ClassVar[bool] = False

    @abc.abstractmethod
    def bind(self, bins: Binning, signed: bool) -> Self:
        """This spectrum, prepared for the true bins. `signed` says that negative values would do no harm."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @abc.abstractmethod
    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        """The true bins that a penalty sees, and their numbers."""

    @abc.abstractmethod
    def values(self, x: Array, regularizer: Regularizer) -> Array:
        """True events per bin."""

    @abc.abstractmethod
    def penalty(self, x: Array, regularizer: Regularizer) -> Array:
        """The regularizer's penalty."""

    @abc.abstractmethod
    def penalty_rank(self, regularizer: Regularizer) -> int:
        """The number of directions of x in which the penalty changes."""

    @abc.abstractmethod
    def start(self, rough: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        """Parameters from which to fit, given a rough spectrum."""

    @abc.abstractmethod
    def hessian(self, x: Array, regularizer: Regularizer, project: Callable, pull: Array, exact: Array) -> Array:
        """The Hessian of misfit and penalty or, where not `exact`, a more convex stand-in.

        The misfit has the gradient `pull` in the spectrum f. `project(T)` is T'HT for its Hessian H in f,
        and `project(None)` is H.
        """

    @abc.abstractmethod
    def volume_powers(self, x: Array, regularizer: Regularizer, held: Array) -> Array:
        """Per true bin, the power of its content with which a flat prior's mass grows.

        `held` is the share of each parameter's width that the penalty, not the data, sets.
        """

    def normalised(self) -> Self:
        """The same family of spectra, in the parameters that suit a penalty blind to the normalisation."""
        return self

    def penalty_hessian(self, x: Array, regularizer: Regularizer) -> Array:
        return jax.hessian(self.penalty)(x, regularizer)

    @property
    def nonnegative_values(self) -> bool:
        return True

    @property
    def lower(self) -> float:
        """The bound on every parameter."""
        return -np.inf

    @property
    def walls(self) -> Walls | None:
        return None


class Bins(Spectrum):
    """One free value for each true bin.

    Values stay at or above zero, except that a `Gaussian` likelihood with no penalty, or with `Tikhonov`,
    gives the linear solution. `nonnegative=True` bounds that too.
    """

    nonnegative: bool | None = eqx.field(static=True)
    bounded: bool = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __init__(self, nonnegative: bool | None = None):
        self.nonnegative, self.bounded, self.count = nonnegative, True, 0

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
    def lower(self) -> float:
        return 0.0 if self.bounded else -np.inf

    def penalised_cells(self, bins: Binning) -> tuple[Binning, np.ndarray]:
        return bins, np.arange(bins.size)

    def values(self, x: Array, regularizer: Regularizer) -> Array:
        return regularizer.spectrum_at(x)

    def penalty(self, x: Array, regularizer: Regularizer) -> Array:
        return regularizer.penalty_at(x)

    def penalty_hessian(self, x: Array, regularizer: Regularizer) -> Array:
        return regularizer.hessian_at(x)

    def volume_powers(self, x: Array, regularizer: Regularizer, held: Array) -> Array:
        # A penalty's width grows with a bin's content only where it acts on the logarithm.
        return 1 - held * (1.0 if regularizer.offset is None else jnp.exp(-x))

    def penalty_rank(self, regularizer: Regularizer) -> int:
        return regularizer.rank(self.count)

    def start(self, rough: Array, efficiency: Array, regularizer: Regularizer) -> Array:
        if regularizer.offset is None:
            return rough
        # An empty bin starts with a trace of an event: its logarithm would be far from any minimum.
        trace = 1e-3 * jnp.minimum(1 / efficiency.max(), jnp.where(rough.max() > 0, rough.max(), jnp.inf))
        return jnp.log1p((rough + trace) / regularizer.offset)

    def stretch(self, x: Array, regularizer: Regularizer) -> Array:
        """df / dx."""
        return jnp.ones_like(x) if regularizer.offset is None else regularizer.spectrum_at(x) + regularizer.offset

    def bend(self, x: Array, regularizer: Regularizer, pull: Array, exact: Array) -> Array:
        """The diagonal that the curvature of f(x) adds to the Hessian."""
        if regularizer.offset is None:
            return jnp.zeros_like(x)
        slope = pull * self.stretch(x, regularizer)
        least = 0.0 if regularizer.convex else -jax.grad(regularizer.penalty_at)(x)
        return jnp.where(exact, slope, jnp.maximum(slope, least))

    def hessian(self, x: Array, regularizer: Regularizer, project: Callable, pull: Array, exact: Array) -> Array:
        stretch = self.stretch(x, regularizer)
        bend = jnp.where(np.eye(self.count, dtype=bool), self.bend(x, regularizer, pull, exact), 0.0)
        return project(None) * stretch * stretch[:, None] + bend + regularizer.hessian_at(x)
