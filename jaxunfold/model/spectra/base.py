"""How parameters make a spectrum."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    ROUNDING,
    Array,
    Bool,
    Float,
    Inequalities,
    InputError,
    Int,
    Pytree,
    Scalar,
    constant,
    inverse_and_logdet,
)
from jaxunfold.detector import Binning
from jaxunfold.model.regularizers.base import Regularizer

# A factor of twenty: further than that, an exponential is nothing like its parabola.
LONGEST_LOG_STEP = 3.0


class Spectrum(Pytree):
    """The base of all spectra, which give the true events in each bin as a function of parameters x.

    A subclass lists any numbers as annotated fields, and goes to `Model` as `spectrum=`. It must define these, in pure
    JAX:

    - `size` is the number of parameters.
    - `values(x, regularizer)` gives the true events in each of the response's bins.
    - `start(estimate, efficiency, regularizer)` gives the x from which a fit starts. It gets a first estimate of the
      values, and each true bin's efficiency.

    Both methods may ignore the `regularizer`. By default a penalty acts on the values, and x has no bounds.

    Examples:
        >>> class Template(ju.model.Spectrum):
        ...     shares: np.ndarray
        ...     size = 1
        ...     def values(self, x, regularizer):
        ...         return x[0] * self.shares
        ...     def start(self, estimate, efficiency, regularizer):
        ...         return estimate.sum(keepdims=True)
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> print(ju.fit(ju.Model(response, spectrum=Template(np.array([0.4, 0.6]))), [150, 150]).values.round(1))
        [120. 180.]
    """

    # Whether each parameter is one bin's.
    is_binned: ClassVar[bool] = False
    # Whether a fit must walk down from strong regularisation.
    needs_continuation: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of parameters."""

    @abc.abstractmethod
    def values(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, " true"]:
        """True events in each of the response's bins."""

    @abc.abstractmethod
    def start(
        self, estimate: Float[Array, " true"], efficiency: Float[Array, " true"], regularizer: Regularizer
    ) -> Float[Array, " own"]:
        """Parameters from which to fit, given a first estimate of the values."""

    def bind(self, bins: Binning, signed: bool) -> Self:
        """This spectrum, prepared for the true bins. `signed` says that negative values would do no harm."""
        return self

    def normalised(self) -> Self:
        """The same family of spectra, in the parameters that suit a penalty blind to the normalisation."""
        return self

    def unpenalised(self, efficiency: Float[Array, " true"]) -> Self:
        """This spectrum with whatever it needs to have a minimum when there is no regularizer."""
        return self

    def jacobian(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, "true own"]:
        """d values / dx."""
        return jax.jacfwd(self.values)(x, regularizer)

    def to_values(
        self, x: Float[Array, " own"], regularizer: Regularizer, rows: Float[Array, "own k"]
    ) -> Float[Array, "bin k"]:
        """(d values / dx) @ rows."""
        return self.jacobian(x, regularizer) @ rows

    def penalised_cells(self, bins: Binning) -> tuple[Binning, Int[np.ndarray, " cell"]]:
        """The true bins that a penalty sees, and their numbers."""
        return bins, np.arange(bins.size)

    def penalty(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, ""]:
        return regularizer.penalty(self.values(x, regularizer))

    def penalty_rank(self, regularizer: Regularizer) -> int:
        """The number of directions of x in which the penalty changes."""
        return max(self.size - regularizer.unseen, 0)

    def penalty_hessian(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, "own own"]:
        return jax.hessian(self.penalty)(x, regularizer)

    def log_prior(self, x: Float[Array, " own"], regularizer: Regularizer) -> Float[Array, ""]:
        """See `Model.log_prior`."""
        rank = self.penalty_rank(regularizer)
        hessian, elsewhere = (self.penalty_hessian(at, regularizer) for at in (x, 1 + 2 * jnp.abs(x)))
        scale = constant(hessian.trace()) if rank else 1.0
        # The flat directions get a precision, which is taken out again. Eigenvectors have no safe derivative.
        flat = jnp.linalg.eigh(constant(hessian))[1][:, : self.size - rank]
        covariance, logdet = inverse_and_logdet(hessian + scale * flat @ flat.T)
        slope = jax.grad(self.penalty)(x, regularizer)
        found = logdet - (self.size - rank) * jnp.log(scale) - rank * np.log(2 * np.pi) - slope @ covariance @ slope
        # A bound takes no share of the prior if a flat direction leads away from it.
        is_clear = ~(abs(self._room(flat @ flat.sum(axis=0)) - self._room(0 * x)) < ROUNDING**0.5).any()
        is_normal = (jnp.abs(hessian - elsewhere) <= ROUNDING * scale).all()
        return jnp.where(is_clear & is_normal, jnp.where((self._room(x) < 0).any(), -np.inf, found / 2), np.nan)

    def _room(self, x: Float[Array, " own"]) -> Float[Array, " bound"]:
        room = jnp.append(x - self.lower, self.upper - x)
        return jnp.append(room, self.inequalities.clearance(x)) if self.inequalities else room

    def hessian(
        self,
        x: Float[Array, " own"],
        regularizer: Regularizer,
        data: Callable[[], Float[Array, "own own"]],
        pull: Float[Array, " true"],
        exact: Bool[Array, " own"],
    ) -> Float[Array, "own own"]:
        """The Hessian of misfit and penalty or, where not `exact`, a more convex stand-in.

        The misfit has the gradient `pull` in the values. `data()` is its Gauss-Newton matrix: in the values if the
        spectrum is binned, and otherwise in x.
        """
        pull = pull * exact.all()
        rest = jax.grad(lambda x: pull @ self.values(x, regularizer) + self.penalty(x, regularizer))
        return data() + jax.jacfwd(rest)(x)

    def volume_powers(
        self, x: Float[Array, " own"], regularizer: Regularizer, held: Float[Array, " own"]
    ) -> Float[Array, " true"]:
        """Per true bin, the power of its content with which a flat prior's mass grows.

        `held` is the share of each parameter's width that the penalty, not the data, sets.
        """
        return 0 * self.values(x, regularizer)

    def is_linear(self, regularizer: Regularizer) -> bool:
        """Whether the values, and what the penalty sees, are linear in x."""
        return False

    def is_logarithmic(self, regularizer: Regularizer) -> bool:
        """Whether the parameters are the logarithms of the bins."""
        return False

    def stretch(self, x: Float[Array, " own"], regularizer: Regularizer) -> Scalar:
        """d values / dx, for a binned spectrum."""
        return 1.0

    @property
    def nonnegative_values(self) -> bool:
        return True

    @property
    def profiles_limits(self) -> bool:
        """Whether errors collapse as a bin nears zero, so that its upper limit must come from the profile."""
        return False

    @property
    def lower(self) -> Scalar:
        """The bound on every parameter, or one for each."""
        return -np.inf

    @property
    def upper(self) -> Scalar:
        return np.inf

    @property
    def longest_step(self) -> float:
        """The most that a parameter may change in one step of a fit."""
        return np.inf

    @property
    def inequalities(self) -> Inequalities | None:
        return None

    def density(self, x: Float[Array, " own"], points: Float[Array, " point"]) -> Float[Array, "... point"]:
        """True events per unit of the axis, at any points."""
        raise InputError("a binned spectrum has no curve: use density(), or a Model with Splines")

    @property
    def shape_names(self) -> tuple[str, ...]:
        """The names of the parameters of a parametric shape."""
        return ()

    @property
    def shape_bounds(self) -> Float[np.ndarray, "2 shape"]:
        """The least and the greatest value of each of `shape_names`."""
        return np.outer([-np.inf, np.inf], np.ones(len(self.shape_names)))

    @property
    def shape_indices(self) -> Int[np.ndarray, " free"]:
        """Which parameters belong to a parametric shape."""
        return np.arange(0)

    def shape_params(self, x: Float[Array, " own"]) -> Float[Array, " shape"]:
        """The parameters to give the shape's function, one for each of `shape_names`."""
        return x[:0]
