"""Backgrounds that are measured themselves."""

import jax.numpy as jnp
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, name_bins, namespace
from jaxunfold._core.pytree import Pytree
from jaxunfold.errors import InputError


class OffRegion(Pytree):
    """Poisson `counts` from a region without signal; `alpha` times their mean is the background.

    The mean of each bin is profiled in closed form. A bin with no counts and an `alpha` of zero has
    no background.
    """

    counts: Array
    alpha: Array

    def __init__(self, counts: ArrayLike, alpha: ArrayLike):
        self.counts = as_floats("off counts", counts, nonnegative=True).ravel()
        alpha = as_floats("alpha", alpha, nonnegative=True).ravel()
        if alpha.size not in (1, self.counts.size):
            raise InputError(f"alpha must be one number or one for each of the {self.counts.size} off counts")
        xp = namespace(alpha, self.counts)
        self.alpha = alpha * xp.ones(self.counts.size)
        if xp is np and (unused := (self.alpha == 0) & (self.counts > 0)).any():
            raise InputError(f"alpha is zero in {name_bins(unused)}, where there are off counts")

    @property
    def mean(self) -> Array:
        """The background as the off counts alone estimate it."""
        return self.alpha * self.counts

    def expected_off(self, signal: Array, on: Array) -> Array:
        """The most likely mean of the off counts, given the on counts and all else that is expected there."""
        alpha = jnp.where(self.alpha > 0, self.alpha, 1.0)
        # The larger root of (1 + alpha) alpha b^2 - linear b - off signal, in the form that does not cancel.
        linear = alpha * (on + self.counts) - (1 + alpha) * signal
        square = linear**2 + 4 * alpha * (1 + alpha) * self.counts * signal
        root = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1.0)), 0.0)
        mean = jnp.where(
            linear >= 0,
            (linear + root) / (2 * alpha * (1 + alpha)),
            2 * self.counts * signal / jnp.where(linear >= 0, 1.0, root - linear),
        )
        return jnp.where(self.alpha > 0, mean, 0.0)
