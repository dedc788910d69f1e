"""The totals of generated events, where a response is made from the selected ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import equinox as eqx
import numpy as np

from jaxunfold._core import (
    Array,
    ArrayLike,
    Float,
    InputError,
    Pytree,
    as_floats,
    convert,
    is_traced,
    name_bins,
    ratio,
    split_unit,
)
from jaxunfold.detector.binning import Binning, BinsLike, Grid, as_binning
from jaxunfold.detector.histograms import is_histogram, read_histogram
from jaxunfold.detector.measured import CountsLike, as_measured
from jaxunfold.detector.tally import Totals

# Gauss-Legendre points in ln E, which integrate a smooth weight over a decade to rounding.
_POINTS = 24

# Split tracks and chance lift an efficiency a little above 1. More than this, by three standard deviations, is a
# mistake in the weights or the axis.
_HIGHEST_EFFICIENCY = 1.2


class GeneratedPowerLaw(Pytree):
    r"""The events that a simulation drew from a power law, as its header tells them. Pass it as `generated`.

    Of N events drawn from E^-index, with energies from `low` to `high`, a bin from a to b holds

    $$
    N\, \frac{b^s - a^s}{\mathrm{high}^s - \mathrm{low}^s}, \qquad s = 1 - \mathrm{index}.
    $$

    The true bins must lie along one axis, the energy.

    Args:
        index: 2.7 for E^-2.7. CORSIKA's headers hold its negative, which is refused.
        energy_range: (low, high), as quantities or in the unit of the true bins.
        events: the number generated, of all runs together, and counting each reuse of a shower.
        weights: the function of the energy that gave the selected events their `weights`. It is required if they have
            any, and is called with plain numbers in the unit of the true bins.

    Examples:
        Of the 90 events that were generated from 1 to 10, three are selected, and one of the 9 above.

        >>> generated = ju.GeneratedPowerLaw(index=2, energy_range=(1, 100), events=99)
        >>> energies, edges = [2, 4, 8, 30], [1, 10, 100]
        >>> print(ju.Response.from_events(energies, energies, edges, edges, generated=generated).simulated)
        [90.  9.]
    """

    index: Float[Array, ""]
    energy_range: Float[Array, " 2"]
    events: Float[Array, ""]
    unit: str | None = eqx.field(static=True)
    weights: Callable[[Array], ArrayLike] | None = eqx.field(static=True)

    def __init__(
        self,
        index: ArrayLike,
        energy_range: ArrayLike,
        events: ArrayLike,
        weights: Callable[[Array], ArrayLike] | None = None,
    ):
        self.index = as_floats("index", index, ())
        if self.index < 0:
            raise InputError(f"index is {self.index:g}, a rising spectrum: for E^{self.index:g} pass {-self.index:g}")
        self.unit = split_unit(energy_range, "energy_range")[1]
        self.energy_range = as_floats("energy_range", energy_range, (2,), positive=True, unit=self.unit)
        if self.energy_range[0] >= self.energy_range[1]:
            raise InputError(f"energy_range must be (low, high), but is {self.energy_range.tolist()}")
        self.events = as_floats("events", events, (), positive=True)
        if not (weights is None or callable(weights)):
            raise InputError("weights must be the function that gives an event's weight from its energy")
        self.weights = weights

    def totals(self, bins: BinsLike) -> Float[Array, " bin"]:
        """The expected number of generated events, or the sum of their weights, in each bin of the energy."""
        from scipy.special import exprel

        grid = as_binning("bins", bins)
        if not isinstance(grid, Grid) or grid.ndim != 1:
            raise InputError("a power law gives the generated totals only for true bins along one axis, the energy")
        low, high = np.asarray(convert("energy_range", self.energy_range, self.unit, grid.units[0]))
        logarithms = np.log(np.clip(grid.edges, low, high) / low)
        starts = logarithms[:-1]
        lengths = np.diff(logarithms)
        slope = 1 - self.index
        norm = self.events / (np.log(high / low) * exprel(slope * np.log(high / low)))
        if self.weights is None:
            return norm * np.exp(slope * starts) * lengths * exprel(slope * lengths)
        nodes, shares = np.polynomial.legendre.leggauss(_POINTS)
        points = starts + lengths * (nodes[:, None] + 1) / 2
        weights = as_floats("the weights of the power law", self.weights(low * np.exp(points)), nonnegative=True)
        return norm * lengths / 2 * (shares @ (weights * np.exp(slope * points)))


GeneratedLike: TypeAlias = CountsLike | GeneratedPowerLaw


class Generated(NamedTuple):
    """The `totals` per true bin, and a function that gives their sums on finer bins; see `Binning.shares_in`."""

    totals: Totals
    in_parts: Callable[[Binning, Array], Float[Array, " part"]]

    @classmethod
    def smooth(cls, bins: Binning, totals: Totals) -> Generated:
        """Totals of which nothing is known inside their bins."""
        return cls(totals, lambda fine, like: bins.shares_in(fine, totals.sums, like) @ totals.sums)


def as_generated(given: GeneratedLike, selected: Totals, bins: Binning, *, weighted: bool) -> Generated:
    """The `given` totals, checked against those of the events `selected` from them."""
    if isinstance(given, GeneratedPowerLaw):
        if weighted and given.weights is None:
            raise InputError(
                "the events have weights, but the power law counts unweighted ones: give it the function behind "
                "them as `weights`, or pass them as `reco_weights` if they correct the efficiency"
            )
        # These are expected numbers, which do not fluctuate with the selected events.
        totals = given.totals
        generated = Generated(Totals(totals(bins), None), lambda fine, _: totals(fine))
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
    check_enough(generated.totals.sums, selected)
    return generated


def check_enough(generated: Array, selected: Totals) -> None:
    if is_traced(generated, selected):
        return
    typical_weight = 0.0 if selected.squares is None else ratio(selected.squares, np.abs(selected.sums))
    if (short := selected.sums > _HIGHEST_EFFICIENCY * generated + 3 * np.sqrt(generated * typical_weight)).any():
        k = np.argmax(short)
        raise InputError(
            f"generated must hold at least the selected events, but has {generated[k]:g} for "
            f"{selected.sums[k]:g} in true {name_bins(short)}: give both the same weights and true axis"
        )
