"""What a result holds besides its values and their covariance."""

from __future__ import annotations

from typing import NamedTuple

from jaxunfold._core import Array, Bool, Float
from jaxunfold.detector import Binning
from jaxunfold.model import FittedNuisances, Nuisance
from jaxunfold.results.goodness import Goodness
from jaxunfold.results.intervals import Intervals
from jaxunfold.results.linearisation import Linearisation

# What each `assume` of `unfold` takes for granted, as it is printed, plotted and exported.
ASSUMPTIONS = {
    "resolved": "no hidden structure finer than the resolution",
    "smooth": "a smooth spectrum; narrower features may be missed",
    "falling": "a density that never rises",
    "nothing": "only that the spectrum is not negative",
}


class Labels(NamedTuple):
    """The words of a result.

    Attributes:
        title: what is printed first; by default the name of its class.
        quantity: what the values are, for an axis or a column.
        unit: theirs, if it is known.
        per_width: whether the values have been divided by the bin widths.
        assume: a key of `ASSUMPTIONS`, for a result of `unfold`.
        resolution: the detector's, in the bins that were unfolded; zero where it is not known.
        fixed_prior: whether `unfold` had `prior_counts`.
        facts: more lines of the summary, as pairs of a label and a text.
    """

    title: str = ""
    quantity: str = "events"
    unit: str = ""
    per_width: bool = False
    assume: str = ""
    nuisances: tuple[Nuisance, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    resolution: float = 0.0
    fixed_prior: bool = False

    @property
    def assumption(self) -> str:
        """What the intervals take for granted, as every plot and export says it; "" if they assume nothing."""
        resolution = f" of {self.resolution:.2g} bins" * (self.assume == "resolved" and self.resolution > 0)
        fixed = "; a spectrum like that of prior_counts, on which the prior was fixed" * self.fixed_prior
        return ASSUMPTIONS.get(self.assume, "") + resolution + fixed


class Refolding(NamedTuple):
    """A result seen from the side of the counts. `variance` is that of `counts - expected`."""

    counts: Float[Array, "... reco"]
    expected: Float[Array, "... reco"]
    variance: Float[Array, "... reco"]
    goodness: Goodness


class Record(NamedTuple):
    """The numbers of a result. A method fills in those that it has; see `Estimate` for their meaning.

    Attributes:
        efficiency: the response's own, at nominal nuisances and without fakes or events from outside the true range.
        simulated: the spectrum by which that is averaged over merged bins.
        modes: what `join` needs of each source whose nuisances are the principal modes of many universes.
    """

    converged: Bool[Array, ...] | bool = True
    unmeasured: Bool[Array, "... bin"] | bool = False
    at_zero: Bool[Array, "... bin"] | bool = False
    efficiency: Float[Array, "... bin"] | None = None
    refolding: Refolding | None = None
    reco_bins: Binning | None = None
    nuisances: FittedNuisances | None = None
    linearisation: Linearisation | None = None
    intervals: Intervals | None = None
    simulated: Float[Array, "... bin"] | None = None
    modes: dict[str, Float[Array, "mode universe"]] | None = None
