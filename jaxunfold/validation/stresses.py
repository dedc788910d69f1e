"""Truths that differ from the simulated one, as factors on the finest true bins of a response."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core import TINY, Array, ArrayLike, Float, as_floats, dense, ratio
from jaxunfold.detector import Boxes, Response, as_values, scaled
from jaxunfold.methods.unfold.geometry import Geometry
from jaxunfold.validation.truths import finest, parents

Stress: TypeAlias = ArrayLike | Callable[..., ArrayLike]

# Each takes a bin's place along the axis, from 0 to 1, and the axis' length in e-folds.
BROAD_SHAPES: dict[str, Callable[[Array, Array], Array]] = {
    "harder index": lambda place, length: np.exp(0.1 * length * (place - 0.5)),
    "softer index": lambda place, length: np.exp(-0.1 * length * (place - 0.5)),
    "bump": lambda place, length: 1 + 0.5 * np.exp(-(((place - 0.4) / 0.1) ** 2) / 2),
    "cutoff": lambda place, length: np.exp(-2 * place**4),
}
# On an axis that is not logarithmic, the index stresses tilt the spectrum as if it spanned two decades.
LINEAR_LENGTH = 2 * np.log(10)
# The share by which the slope inside the open bins is changed.
TAIL_CHANGE = 0.35
# Of a narrow feature in the counts: a discovery, and one that an adaptive method must follow to its full height.
SIGNIFICANCES = (5.0, 10.0)
# Enough for one in each bin of a usual spectrum.
MOST_PLACES = 16
# Where there are few counts a feature stays below its significance, and within these factors of the spectrum.
FACTOR_RANGE = (0.5, 10.0)


class Feature(NamedTuple):
    """A factor for each of the finest bins, with its place and significance in words."""

    factors: Float[Array, " fine"]
    description: str


def broad_stresses(response: Response) -> dict[str, Float[Array, " fine"]]:
    """The factors of the nominal truth and of the built-in shapes, by name."""
    bins = finest(response).true_bins
    place, length = _places(Geometry.of(bins))
    factors = {"nominal": np.ones(bins.size)} | {name: shape(place, length) for name, shape in BROAD_SHAPES.items()}
    if response.fine is not None and (depths := _open_depths(response)).any():
        factors |= {"harder tail": np.exp(TAIL_CHANGE * depths), "softer tail": np.exp(-TAIL_CHANGE * depths)}
    return factors


def own_factors(label: str, stress: Stress, response: Response) -> Float[Array, " fine"]:
    """Of a user's function of the true values, or of a factor for each true bin."""
    if not callable(stress):
        return as_values(label, stress, response.true_bins, nonnegative=True)[parents(response)]
    bins = finest(response).true_bins
    centres = bins.midpoints.T if isinstance(bins, Boxes) else [np.arange(bins.size, dtype=float)]
    return as_floats(label, stress(*centres), (bins.size,), nonnegative=True)


def _open_depths(response: Response) -> Float[Array, " fine"]:
    """How far each fine bin lies inside an open true bin, over the mean of that for the bin's simulated events."""
    fine = finest(response)
    homes = parents(response)
    depths = np.zeros(len(homes))
    for span, bins, parts in zip(
        fine.true_bins.slices.values(), response.true_bins.species, fine.true_bins.species, strict=True
    ):
        if isinstance(bins, Boxes) and isinstance(parts, Boxes):
            own = homes[span] - homes[span].min()
            low, high, middles = (
                scaled(x, bins.logarithmic[own]) for x in (*(end[own] for end in bins.finite_ends), parts.midpoints)
            )
            below, above = (np.isinf(end[own]) for end in bins.ends)
            depths[span] = ((below * (high - middles) + above * (middles - low)) / (high - low)).sum(axis=1)
    weights = np.ones(len(homes)) if fine.simulated is None else fine.simulated
    return ratio(depths * np.bincount(homes, weights)[homes], np.bincount(homes, depths * weights)[homes]).clip(0, 5)


def narrow_features(
    response: Response, spectrum: Float[Array, " fine"], variance: Float[Array, " reco"]
) -> dict[str, list[Feature]]:
    """Bumps, dips and steps as wide as the resolution, across the range.

    A bump has the shape of the overlap between one bin's response and the others', so it needs no axis.

    Args:
        variance: that of the counts which `spectrum` gives.
    """
    fine = finest(response)
    whitened = ratio(dense(fine.matrix), np.sqrt(variance)[:, None])
    columns = ratio(whitened, np.linalg.norm(whitened, axis=0))
    geometry = Geometry.of(fine.true_bins)
    overlap = columns.T @ columns * (geometry.species == geometry.species[:, None])
    seen = np.flatnonzero(columns.any(axis=0) & (spectrum > 0))
    count = min(MOST_PLACES, response.shape[1], len(seen))
    centres = seen[((np.arange(count) + 0.5) * len(seen) / count).astype(int)]
    place = _places(geometry)[0]
    beyond = (place > place[centres, None]) & (geometry.species == geometry.species[centres, None])
    # The square of the overlap is as wide as the resolution itself.
    bumps = overlap[centres] ** 2
    steps = ratio(beyond @ overlap**2, (overlap**2).sum(axis=0))
    homes = parents(response)[centres]

    def sized(shape: Array, home: int, significance: float) -> Feature:
        # Half of a step is a change of the normalisation, which hides nothing.
        change = whitened @ (spectrum * shape)
        level = whitened @ spectrum
        unit = float(np.linalg.norm(change - level * (level @ change) / (level @ level)))
        size = min(significance / max(unit, TINY), (FACTOR_RANGE[1] - 1) if shape.max() > 0 else 1 - FACTOR_RANGE[0])
        return Feature(np.maximum(1 + size * shape, 0.0), f"{size * unit:.2g} sigma at bin {home}")

    shapes = {"narrow bump": bumps, "narrow dip": -bumps, "step": steps}
    return {
        name: [sized(*each, significance) for each in zip(rows, homes, strict=True) for significance in SIGNIFICANCES]
        for name, rows in shapes.items()
    }


def _places(geometry: Geometry) -> tuple[Float[Array, " bin"], Float[Array, " bin"]]:
    """Each bin's place from 0 to 1 along the first axis of its species, and the length of that axis."""
    middles = geometry.middles[:, 0]
    half = geometry.widths[:, 0] / 2
    members = geometry.species == np.arange(geometry.species[-1] + 1)[:, None]
    low = np.where(members, middles - half, np.inf).min(axis=1)[geometry.species]
    high = np.where(members, middles + half, -np.inf).max(axis=1)[geometry.species]
    return (middles - low) / (high - low), np.where(geometry.logarithmic[:, 0], high - low, LINEAR_LENGTH)
