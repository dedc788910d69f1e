"""Means over neighbouring reco bins, so that a bin's own noise does not set its weight in a fit."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Bool, Float, Int, xp


class Windows(NamedTuple):
    """For each reco bin, the window of neighbours from `start` up to, but without, `stop`."""

    start: Int[Array, "... reco"]
    stop: Int[Array, "... reco"]

    @classmethod
    def whole(cls, sizes: tuple[int, ...]) -> Windows:
        """Each bin's whole data set; these have the numbers of bins in `sizes`."""
        stops = np.repeat(np.cumsum(sizes), sizes)
        return cls(stops - np.repeat(sizes, sizes), stops)

    def ladder(self) -> Windows:
        """Windows [rung, reco] of 1, 3, 5, 7, 9, 13, 17, 23, ... bins, up to these."""
        bins = np.arange(len(self.stop))
        reach = np.unique(np.round(2 ** np.arange(-2, len(bins).bit_length() + 0.5, 0.5)).astype(int))[:, None]
        return Windows(xp.clip(bins - reach, *self), xp.clip(bins + reach + 1, *self))

    def holding(self, amounts: Float[Array, " reco"], enough: Float[Array, " reco"] | float) -> Windows:
        """The narrowest of the `ladder` whose `amounts` add up to `enough`, or else the widest."""
        ladder = self.ladder()
        return ladder.first(ladder.sum(amounts) >= enough)

    def first(self, chosen: Bool[Array, "rung reco"]) -> Windows:
        """Of a `ladder`, each bin's narrowest window that is `chosen`, or else its widest."""
        rungs = np.arange(len(chosen))[:, None]
        rung = jnp.where(chosen, rungs, len(chosen) - 1).min(axis=0)
        return Windows(*(jnp.where(rungs == rung, ends, 0).sum(axis=0) for ends in self))

    def sum(self, values: Float[Array, " reco"]) -> Float[Array, "... reco"]:
        running = jnp.append(0.0, jnp.cumsum(values))
        return running[self.stop] - running[self.start]

    def line(self, values: Float[Array, " reco"], weights: Float[Array, " reco"]) -> Float[Array, " reco"]:
        """At each bin, the straight line that fits the `values` in its window, kept within the range of all."""
        place = np.arange(len(values)) - len(values) / 2
        total = jnp.maximum(self.sum(weights), 1.0)
        centre, square, mean, product = (
            self.sum(weights * each) / total for each in (place, place**2, values, place * values)
        )
        # One more in the denominator keeps a few bins from setting a steep slope.
        slope = (product - centre * mean) / (square - centre**2 + 1 / total)
        given = jnp.where(weights > 0, values, jnp.sum(weights * values) / jnp.maximum(weights.sum(), 1.0))
        return jnp.clip(mean + slope * (place - centre), given.min(), given.max())
