"""What the priors of `unfold` share: how far the spectrum may lie from the pilot, as modes."""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from jaxunfold._core.arrays import Array
from jaxunfold._core.linalg import cholesky, inverse_and_logdet
from jaxunfold._core.objective import add_diagonal, hessian_diagonal
from jaxunfold._core.pytree import Pytree
from jaxunfold.methods.unfold.cells import Cells


class Sight(NamedTuple):
    """The cells as the counts see them.

    Attributes:
        alone: each cell's error, were all others known.
        columns: the response in units of the counts' errors and of `alone`, so that each column has length 1.
        overlap: the cosine of the angle between two columns.
        neighbours: its row sums, which count the cells that the detector confuses.
        residual: the counts less the pilot's, in units of their errors.
    """

    alone: Float[Array, " cell"]
    columns: Float[Array, "reco cell"]
    overlap: Float[Array, "cell cell"]
    neighbours: Float[Array, " cell"]
    residual: Float[Array, " reco"]

    @classmethod
    def of(cls, matrix: Float[Array, "reco cell"], residual: Float[Array, " reco"], variance: Array) -> Sight:
        whitened = jnp.maximum(matrix, 0.0) * lax.rsqrt(variance)[:, None]
        information = (whitened**2).sum(axis=0)
        alone = jnp.where(information > 0, lax.rsqrt(jnp.where(information > 0, information, 1.0)), 0.0)
        columns = whitened * alone
        overlap = columns.T @ columns
        return cls(alone, columns, overlap, jnp.maximum(overlap.sum(axis=1), 1.0), residual * lax.rsqrt(variance))

    @property
    def significance(self) -> Float[Array, " cell"]:
        """Of an excess in each cell, by its matched filter."""
        return self.residual @ self.columns

    @property
    def per_error(self) -> Float[Array, " cell"]:
        """1 / `alone`, and zero for a cell that is not seen."""
        return jnp.where(self.alone > 0, 1 / jnp.where(self.alone > 0, self.alone, 1.0), 0.0)

    def resolved(self, factors: Float[Array, " cell"]) -> Float[Array, "cell cell"]:
        """The covariance that frees what is as wide as the resolution, by `factors` times what can be measured."""
        scale = factors * self.alone / self.neighbours
        return scale[:, None] * self.overlap * scale


def mode_covariance(information: Float[Array, "mode mode"]) -> tuple[Float[Array, "mode mode"], Float[Array, ""]]:
    """Of standard normal modes on which the counts give this information, and the log determinant of its inverse."""
    # With many events the prior's 1 would be lost to rounding.
    return inverse_and_logdet(add_diagonal(information, 1 + 1e-12 * hessian_diagonal(information)))


def relative_modes(cells: Cells, waves: Float[Array, "cell wave"]) -> Float[Array, "cell mode"]:
    """All relative changes of the pilot: its own modes, these `waves`, and the sides of the range."""
    return jnp.concatenate([cells.trends.pilot, waves, cells.sides.T], axis=1)


class Prior(Pytree):
    """A normal prior about the pilot, whose covariance follows the counts. Its constants are leaves."""

    # Whether a bin may hold a few events on its own, so that its limit is at least that for no count seen.
    allows_lone_counts: ClassVar[bool]

    @abc.abstractmethod
    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sight: Sight
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        """A covariance in events, and modes of relative change beyond the pilot's own."""

    def modes(self, cells: Cells, pilot: Float[Array, " cell"], sight: Sight) -> Float[Array, "cell mode"]:
        """Their amplitudes are standard normal. The relative ones are too much larger to share the others' digits."""
        covariance, waves = self.freedom(cells, pilot, sight)
        single = cells.looseness * pilot**2 + 1e-10 * hessian_diagonal(covariance) + (1e-10 * pilot) ** 2 + 1e-200
        relative = relative_modes(cells, waves)
        return jnp.concatenate([cholesky(add_diagonal(covariance, single)), pilot[:, None] * relative], axis=1)
