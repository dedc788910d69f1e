"""A penalty that is a normal prior."""

from __future__ import annotations

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from jaxunfold._core import Array, Float, Scalar
from jaxunfold.model.regularizers.base import Regularizer


class LogNormal(Regularizer):
    """norm(root (ln f - log_reference))^2 / (2 tau): a normal prior on ln f.

    Args:
        root: a matrix whose square, `root.T @ root`, is the precision of ln f.
        floor: is added to f, and should lie far below any bin.
        description: what is printed for it.
    """

    tau: Scalar
    log_reference: Float[Array, " cell"]
    root: Float[Array, "cell cell"]
    floor: Scalar
    description: str = eqx.field(static=True, default="LogNormal")

    strength: ClassVar[str | None] = "tau"
    power: ClassVar[int] = -1
    convex: ClassVar[bool] = True

    @property
    def offset(self) -> Scalar:
        return self.floor

    def penalty(self, f: Float[Array, " cell"]) -> Float[Array, ""]:
        return jnp.sum((self.root @ (jnp.log(f + self.floor) - self.log_reference)) ** 2) / (2 * self.tau)

    def describe(self) -> str:
        return f"{self.description}; tau = {self.tau:.4g}"
