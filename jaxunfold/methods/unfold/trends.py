"""The smooth ways in which a spectrum may depart from its reference: polynomials in ln(spectrum / reference)."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxunfold._core.arrays import Array, namespace

# The standard deviations of the level, the tilt and the curvature. They are wide enough for any spectrum, and only
# keep a fit to no counts finite.
PILOT_SPREADS = np.array([10.0, 5.0, 1.5])
# Waves are the polynomials from the pilot's degree up to below this one.
END_OF_WAVES = 5


class Trends(NamedTuple):
    """Products of Legendre polynomials along the axes, for each species.

    Attributes:
        pilot: those up to degree 2, times their standard deviations.
        waves: those of the next two degrees.
    """

    pilot: Float[Array, "cell mode"]
    waves: Float[Array, "cell wave"]

    @classmethod
    def of(
        cls,
        positions: Float[Array, "cell axis"],
        others: Float[Array, "cell axis"] | None,
        species: Float[Array, "species cell"],
        axes: list[int],
    ) -> Trends:
        """`positions` run from -1 to 1 along the `axes` of each species. A tilt in the `others` is free too."""
        xp = namespace(positions, others, species)

        def polynomials(x: Array, lowest: int, end: int) -> tuple[Array, np.ndarray]:
            legendre = [xp.ones_like(x.T), x.T]
            for n in range(1, end - 1):
                legendre.append(((2 * n + 1) * x.T * legendre[n] - n * legendre[n - 1]) / (n + 1))
            degrees = [degrees_between(count, lowest, end) for count in axes]
            table = xp.stack(legendre)
            modes = [
                table[own, np.arange(own.shape[1])].prod(axis=1) * members
                for own, members in zip(degrees, species, strict=True)
            ]
            return xp.concatenate(modes).T, np.concatenate([own.sum(axis=1) for own in degrees])

        modes, degrees = polynomials(positions, 0, len(PILOT_SPREADS))
        pilot = modes * PILOT_SPREADS[degrees]
        if others is not None:
            pilot = xp.concatenate([pilot, PILOT_SPREADS[2] * polynomials(others, 1, 2)[0]], axis=1)
        return cls(pilot, polynomials(xp.clip(positions, -1, 1), len(PILOT_SPREADS), END_OF_WAVES)[0])


def degrees_between(axes: int, lowest: int, end: int) -> np.ndarray:
    """The degrees along each axis, [product, axis], of the products whose total lies in a range."""
    totals = (itertools.combinations_with_replacement(range(axes), total) for total in range(lowest, end))
    return np.array([np.bincount(np.array(each, int), minlength=axes) for each in itertools.chain(*totals)])
