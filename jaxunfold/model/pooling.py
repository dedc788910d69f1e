"""Means over neighbouring reco bins, so that a bin's own noise does not set its weight in a fit."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array


class Windows(NamedTuple):
    """For each reco bin, the window of neighbours from `start` up to, but without, `stop`."""

    start: Array
    stop: Array

    @classmethod
    def holding(
        cls, amounts: Float[Array, " reco"], enough: Float[Array, " reco"] | float, sizes: tuple[int, ...]
    ) -> Windows:
        """The narrowest of 1, 3, 5, 9, 17, ... bins whose `amounts` add up to `enough`, or else the widest.

        No window leaves its data set; these have the numbers of bins in `sizes`.
        """
        stops = np.repeat(np.cumsum(sizes), sizes)
        starts = stops - np.repeat(sizes, sizes)
        reach = np.append(0, 2 ** np.arange(max(sizes).bit_length() + 1))[:, None]
        bins = np.arange(len(stops))
        ladder = cls(np.maximum(bins - reach, starts), np.minimum(bins + reach + 1, stops))
        rung = jnp.minimum((ladder.sum(amounts) < enough).sum(axis=0), len(reach) - 1)
        return cls(jnp.asarray(ladder.start)[rung, bins], jnp.asarray(ladder.stop)[rung, bins])

    def sum(self, values: Float[Array, " reco"]) -> Float[Array, "... reco"]:
        running = jnp.append(0.0, jnp.cumsum(values))
        return running[self.stop] - running[self.start]
