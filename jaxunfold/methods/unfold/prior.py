"""What every prior of `unfold` is: how far the spectrum may lie from the pilot, given what the counts can see."""

from __future__ import annotations

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxunfold._core import (
    ROUNDING,
    TINY,
    Array,
    Float,
    Pytree,
    add_diagonal,
    cholesky,
    diagonal,
    inverse_and_logdet,
)
from jaxunfold.methods.unfold.cells import Cells

# This share of a variance keeps a Cholesky factor finite where cells look alike.
RIDGE = 1e-10


class Sensitivity(NamedTuple):
    """The cells as the counts see them.

    Attributes:
        conditional_errors: each cell's error, were all others known.
        columns: the response in units of the counts' and the cells' errors, so that each column has length 1.
        overlap: the cosine of the angle between two columns.
        neighbours: its row sums, which count the cells that the detector confuses.
        residual: the counts less the pilot's, in units of their errors.
    """

    conditional_errors: Float[Array, " cell"]
    columns: Float[Array, "reco cell"]
    overlap: Float[Array, "cell cell"]
    neighbours: Float[Array, " cell"]
    residual: Float[Array, " reco"]

    @classmethod
    def of(cls, matrix: Float[Array, "reco cell"], residual: Float[Array, " reco"], variance: Array) -> Sensitivity:
        whitened = jnp.maximum(matrix, 0.0) * lax.rsqrt(variance)[:, None]
        information = (whitened**2).sum(axis=0)
        conditional_errors = jnp.where(information > 0, lax.rsqrt(jnp.where(information > 0, information, 1.0)), 0.0)
        columns = whitened * conditional_errors
        overlap = columns.T @ columns
        return cls(
            conditional_errors, columns, overlap, jnp.maximum(overlap.sum(axis=1), 1.0), residual * lax.rsqrt(variance)
        )

    @property
    def per_error(self) -> Float[Array, " cell"]:
        """1 / `conditional_errors`, and zero for a cell that is not seen."""
        return jnp.where(
            self.conditional_errors > 0, 1 / jnp.where(self.conditional_errors > 0, self.conditional_errors, 1.0), 0.0
        )


def mode_covariance(information: Float[Array, "mode mode"]) -> tuple[Float[Array, "mode mode"], Float[Array, ""]]:
    """Of standard normal modes on which the counts give this information, and the log determinant of its inverse."""
    return inverse_and_logdet(plus_identity(information))


def plus_identity(matrix: Float[Array, "mode mode"]) -> Float[Array, "mode mode"]:
    """And a little more, since with many events the 1 would be lost to rounding."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + (1 + ROUNDING * matrix), matrix)


def relative_modes(cells: Cells, waves: Float[Array, "cell wave"]) -> Float[Array, "cell mode"]:
    """All relative changes of the pilot: its own modes, these `waves`, and the sides of the range."""
    return jnp.concatenate([cells.trends, waves, cells.sides.T], axis=1)


class Prior(Pytree):
    """A normal prior about the pilot, whose covariance follows the counts. Its constants are leaves."""

    # Whether a bin may hold a few events on its own, so that its limit is at least that for no count seen.
    allows_lone_counts: ClassVar[bool]

    @abc.abstractmethod
    def freedom(
        self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity
    ) -> tuple[Float[Array, "cell cell"], Float[Array, "cell wave"]]:
        """A covariance in events, and modes of relative change beyond the pilot's own."""

    def modes(self, cells: Cells, pilot: Float[Array, " cell"], sensitivity: Sensitivity) -> Float[Array, "cell mode"]:
        """Their amplitudes are standard normal. The relative ones are too much larger to share the others' digits."""
        covariance, waves = self.freedom(cells, pilot, sensitivity)
        single = cells.own_variance * pilot**2 + RIDGE * diagonal(covariance) + (RIDGE * pilot) ** 2 + TINY**2
        relative = relative_modes(cells, waves)
        return jnp.concatenate([pilot[:, None] * relative, cholesky(add_diagonal(covariance, single))], axis=1)
