"""A result to first order: all that its smearing, scatter and breakdown are made of, whatever the method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, namespace
from jaxunfold._core.linalg import weigh
from jaxunfold.model.systematics.nuisances import Nuisance
from jaxunfold.results.covariances import symmetric_power

STATISTICAL = "statistical"
SIMULATION = "simulation"
BIN_WIDTH = "bin width"
AREA = "area"


class Linearisation(NamedTuple):
    """The values scatter around `smearing @ truth + offset` with the covariance `scatter`. Not for a posterior.

    Attributes:
        shifts: what one standard deviation of each nuisance does to the values.
        turns: what it adds to that by moving the values the same way on both sides, or None.
        sources: the parts of the covariance that come neither from the counts nor from nuisances, by name.
    """

    smearing: Float[Array, "bin bin"] | None
    offset: Float[Array, " bin"] | None
    scatter: Float[Array, "bin bin"] | None
    shifts: Float[Array, "nuisance bin"]
    turns: Float[Array, "nuisance bin"] | None
    sources: dict[str, Float[Array, "bin bin"]]

    @classmethod
    def of(
        cls,
        values: Float[Array, " bin"],
        gain: Float[Array, "bin reco"],
        folding: Float[Array, "reco bin"],
        residual: Float[Array, " reco"],
        count_covariance: Array,
        sources: dict[str, Float[Array, "bin bin"]],
    ) -> Linearisation:
        """From a method's values and their derivatives.

        Args:
            gain: d values / d counts.
            folding: d expected counts / d truth.
            residual: the counts less those that the values give.
        """
        smearing = gain @ folding
        scatter = sum(sources.values(), gain @ weigh(count_covariance, gain.T))
        offset = values - gain @ residual - smearing @ values
        return cls(smearing, offset, scatter, np.zeros((0, len(values))), None, sources)

    @property
    def signed_shifts(self) -> Float[Array, "nuisance bin"]:
        """`shifts` and `turns` in quadrature, with the sign of the one that decides."""
        if self.turns is None:
            return self.shifts
        xp = namespace(self)
        return xp.where(self.turns == 0, self.shifts, xp.sign(self.turns) * xp.hypot(self.shifts, self.turns))

    def breakdown(self, covariance: Array, nuisances: Sequence[Nuisance], by_group: bool) -> dict[str, Array]:
        """Covariances that add up to `covariance`; the statistical one is what the others leave."""
        parts = dict(self.sources)
        members: dict[str, list[int]] = {}
        for number, nuisance in enumerate(nuisances[: len(self.shifts)]):
            name = nuisance.group if by_group else nuisance.source
            reserved = name in (STATISTICAL, SIMULATION, BIN_WIDTH, AREA)
            members.setdefault(f"{name} (nuisance)" if reserved else name, []).append(number)
        for name, numbers in members.items():
            blocks = [rows[np.array(numbers)] for rows in (self.shifts, self.turns) if rows is not None]
            parts[name] = sum((rows.T @ rows for rows in blocks[1:]), blocks[0].T @ blocks[0])
        return {STATISTICAL: covariance - sum(parts.values()), **parts}


def shared_out(cross: Float[Array, "row nuisance"], covariance: Float[Array, "nuisance nuisance"]) -> Array:
    """Shifts [row, nuisance] whose squares add up to what fixing all nuisances would take from a covariance.

    What correlated nuisances cause together is shared out symmetrically, so their order does not matter.

    Args:
        cross: the covariance of the rows with the nuisances.
        covariance: that of the nuisances.
    """
    return cross @ symmetric_power(covariance, -0.5) if len(covariance) else cross
