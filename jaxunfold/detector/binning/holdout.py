"""Recognising the events on which a tree was grown, so that a response can leave them out.

A tree's cuts follow the noise of its own events, which therefore look better resolved than any
others. A hash of each event draws a lot: some grow the tree, and twice as many become stand-ins,
which later carry the weight of the first. Whatever mixture of these and other events then makes a
response, it is that of events which the tree never saw.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxunfold._core import Array, Bool, Float, Int, Pytree, is_traced, ratio, xp

OTHER, GROWN, STAND_IN = range(3)
ROLES = 3
# More events than this hardly improve a tree, and only slow its growth.
MAX_GROWN_EVENTS = 200_000
# Far more than there are events, and exact as a float.
_LOTS = 2**52


class Holdout(Pytree):
    """The sorted `lots` of the grown events, which lie below `threshold`, and of their stand-ins."""

    lots: Int[Array, " lot"]
    threshold: Int[Array, ""]
    salt: Int[Array, ""]
    uses_target: Bool[Array, ""]

    @classmethod
    def draw(
        cls, features: Sequence[Array], target: Float[Array, " event"], seed: int
    ) -> tuple[Holdout, Bool[np.ndarray, " event"]]:
        """The record of a random choice of events to grow a tree on, and their mask."""
        random = np.random.default_rng(seed)
        salt = int(random.integers(_LOTS))
        threshold = int(_LOTS * min(1 / 3, MAX_GROWN_EVENTS / len(target)))
        for uses_target in (False, True):
            lots = _lots([*features, target] if uses_target else features, salt)
            distinct, repeats = np.unique(lots[lots < 3 * threshold], return_counts=True)
            # Discrete features do not tell events apart; with the target they may.
            if len(distinct) >= 0.99 * repeats.sum() > 0:
                break
        # Leaving out a row that many events share would cut a hole into the response.
        common = repeats > 3
        if common.any():
            lots = np.where(np.isin(lots, distinct[common]), random.integers(_LOTS, size=len(lots)), lots)
        record = cls(distinct[~common], np.asarray(threshold), np.asarray(salt), np.asarray(uses_target))
        return record, lots < threshold

    def roles(self, features: Sequence[Array], true: Float[Array, " event"]) -> Int[np.ndarray, " event"]:
        """OTHER, GROWN or STAND_IN for each event."""
        keys = [features]
        if self.uses_target and not is_traced(true):
            with np.errstate(all="ignore"):
                keys = [[*features, target] for target in (true, np.log10(true), np.log(true))]
        roles = np.full(len(true), OTHER)
        for key in keys if len(self.lots) else []:
            lots = _lots(key, self.salt)
            asked = np.flatnonzero(lots <= self.lots[-1])
            known = asked[self.lots[np.searchsorted(self.lots, lots[asked])] == lots[asked]]
            roles[known] = np.where(lots[known] < self.threshold, GROWN, STAND_IN)
        return roles


def role_factors(sums: Float[Array, " role*origin"]) -> Float[Array, " role*origin"]:
    """Hands the weight of the events that grew a tree to their stand-ins, true bin by true bin."""
    other, grown, stand_in = sums.reshape(ROLES, -1)
    replaced = (stand_in > 0) & (stand_in + grown > 0)
    return xp.concatenate([np.ones(len(other)), 1.0 - replaced, 1 + replaced * ratio(grown, stand_in)])


def _lots(columns: Sequence[Array], salt: Array | int) -> Int[np.ndarray, " event"]:
    """A number below `_LOTS` for each row, by multiplying and folding the bits of its values."""
    state = np.full(len(columns[0]), int(salt), np.uint64)
    for column in columns:
        state ^= np.asarray(column + 0.0).view(np.uint64)
        for _ in range(3):
            state ^= state >> np.uint64(32)
            state *= np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which mixes bits well
    return (state >> np.uint64(12)).astype(np.int64)
