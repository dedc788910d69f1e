"""The user's totals of generated events, where a response is made from the selected ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, is_traced, name_bins, ratio
from jaxunfold.detector.binning import Binning
from jaxunfold.detector.histograms import is_histogram, read_histogram
from jaxunfold.detector.measured import CountsLike, as_measured
from jaxunfold.detector.power_law import GeneratedPowerLaw
from jaxunfold.detector.tally import Totals
from jaxunfold.errors import InputError

GeneratedLike: TypeAlias = CountsLike | GeneratedPowerLaw

# Split tracks and chance lift an efficiency a little above 1. More than this, by three standard deviations, is a
# mistake in the weights or the axis.
_HIGHEST_EFFICIENCY = 1.2


class Generated(NamedTuple):
    """The `totals` per true bin, and a function that gives their sums on finer bins."""

    totals: Totals
    in_parts: Callable[[Binning], Float[Array, " part"]]

    @classmethod
    def smooth(cls, bins: Binning, totals: Totals) -> Generated:
        """Totals of which nothing is known inside their bins."""
        return cls(totals, lambda fine: bins.shares_in(fine, totals.sums) @ totals.sums)


def as_generated(given: GeneratedLike, selected: Totals, bins: Binning, *, weighted: bool) -> Generated:
    """The `given` totals, checked against those of the events `selected` from them."""
    if isinstance(given, GeneratedPowerLaw):
        if weighted and given.weights is None:
            raise InputError(
                "the events have weights, but the power law counts unweighted ones: give it the function behind "
                "them as `weights`, or pass them as `reco_weights` if they correct the efficiency"
            )
        # These are expected numbers, which do not fluctuate with the selected events.
        generated = Generated(Totals(given.totals(bins), None), given.totals)
    else:
        own_bins = None
        if is_histogram(given):
            histogram = read_histogram("generated", given)
            own_bins = histogram.own_bins(bins)
            given = histogram.counts("generated", bins)
        counts = as_measured("generated", given, bins, nonnegative=True)
        squares = counts.variance if weighted else counts.variances()
        if selected.squares is None:
            squares = None
        elif squares is not None and not is_traced(squares, selected):
            squares = np.maximum(squares, selected.squares)
        generated = Generated.smooth(bins, Totals(counts.counts, squares))
        if own_bins is not None:
            finer = Generated.smooth(own_bins[0], Totals(np.maximum(own_bins[1].sums, 0.0), None))
            generated = Generated(generated.totals, finer.in_parts)
    if not is_traced(generated.totals, selected):
        _check_enough(generated.totals.sums, selected)
    return generated


def _check_enough(generated: Array, selected: Totals) -> None:
    typical_weight = 0.0 if selected.squares is None else ratio(selected.squares, np.abs(selected.sums))
    if (short := selected.sums > _HIGHEST_EFFICIENCY * generated + 3 * np.sqrt(generated * typical_weight)).any():
        k = np.argmax(short)
        raise InputError(
            f"generated must hold at least the selected events, but has {generated[k]:g} for "
            f"{selected.sums[k]:g} in true {name_bins(short)}: give both the same weights and true axis"
        )
