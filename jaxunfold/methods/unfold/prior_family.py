"""The priors that `unfold` averages over: the ways in which a spectrum may depart from its reference.

Each is a Gaussian process for ln(f / reference) over a position t that runs from 0 to 1, on top of a free
level and slope. The weights are the hyperprior. They were calibrated for coverage on random spectra.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Curve = Callable[[np.ndarray], np.ndarray]


class Reference(enum.Enum):
    """What a prior is centred on. Without a simulated spectrum, each of these is FLAT."""

    SIMULATED = "the simulated spectrum"
    RESHAPED = "the simulated spectrum, shifted or widened"
    FLAT = "a power law or exponential"


class Shape(NamedTuple):
    """`correlation` is a function of the distance in t; `envelope`, of t, scales the amplitude."""

    name: str
    correlation: Curve
    envelope: Curve = np.ones_like


class Recipe(NamedTuple):
    shape: Shape
    amplitude: float
    weight: float
    reference: Reference


def _bell(width: float, centre: float = 0.0) -> Curve:
    return lambda t: np.exp(-0.5 * ((t - centre) / width) ** 2)


def _waves(length: float) -> Shape:
    return Shape(f"waves over {length:.0%} of the range", _bell(length))


def _local(place: float) -> list[Recipe]:
    where, rigid = f"{place:.0%} along the range", _bell(1.5)
    line = Shape(f"a narrow feature {where}", _bell(0.06), lambda t: _bell(0.06, place)(t) + 0.01)
    feature = Shape(f"a broad feature {where}", _bell(0.08), _bell(0.16, place))
    kink = Shape(f"a break {where}", rigid, lambda t: np.hypot(t - place, 0.04))
    step = Shape(f"a step {where}", rigid, lambda t: np.tanh((t - place) / 0.06))
    return [
        *_ladder(line, {0.7: 0.4}),
        *_ladder(feature, {0.55: 1.2}),
        *_ladder(kink, {2.5: 0.8}),
        *_ladder(step, {0.4: 0.1}),
    ]


def _ladder(shape: Shape, weights: dict[float, float], reference: Reference = Reference.SIMULATED) -> list[Recipe]:
    """A recipe for each {amplitude: weight}."""
    return [Recipe(shape, amplitude, weight, reference) for amplitude, weight in weights.items()]


_BENDS = Shape("gentle bends", lambda d: (1 + 2.5 * d) * np.exp(-2.5 * d))
_ROUGH = Shape("rough changes", lambda d: np.exp(-2 * d))
_INDEPENDENT = Shape("independent bins", lambda d: 1.0 * (d == 0))
_UPPER_END = Shape("a free upper end", _bell(0.2), lambda t: np.exp(7 * (t - 1)))
_LOWER_END = Shape("a free lower end", _bell(0.2), lambda t: np.exp(-7 * t))
_BOTH_ENDS = Shape("free ends", _bell(0.2), lambda t: np.cosh(7 * (t - 0.5)) / 16)

# Large problems use only the start of the list, which is why the most general priors come first.
_FEW = _ladder(_BENDS, {0.02: 9, 0.05: 0.2, 0.13: 0.1, 0.3: 0.1, 0.8: 0.2, 2: 0.5, 5: 0.5, 12: 0.5})
_MANY = [
    *_FEW,
    *_ladder(_BENDS, {0.3: 0.3, 0.8: 0.5, 2: 0.5, 5: 0.5, 12: 0.5, 30: 0.5}, Reference.FLAT),
    *_ladder(_waves(0.2), {0.05: 0.1, 0.13: 0.1, 0.3: 1, 0.8: 8, 2: 0.5, 5: 0.5}),
    *_ladder(_waves(0.1), {0.03: 0.1, 0.08: 0.1, 0.2: 0.5, 0.5: 4, 1.2: 0.5, 3: 0.5}),
    *_ladder(_waves(0.05), {0.05: 0.1, 0.12: 0.1, 0.3: 3, 0.8: 0.5, 2: 0.5}),
    *_ladder(_waves(0.02), {0.15: 0.1, 0.6: 1}),
    *_ladder(_ROUGH, {0.1: 0.1, 0.3: 0.1, 0.7: 4, 2: 0.3, 5: 0.3}),
    *_ladder(_UPPER_END, {0.3: 0.2, 0.8: 1, 2: 2, 5: 4, 12: 3}),
    *_ladder(_LOWER_END, {0.5: 0.3, 1.2: 0.5, 3: 3, 8: 0.3}),
    *_ladder(_INDEPENDENT, {2: 0.3}),
]
RECIPES = [
    *_MANY,
    *_ladder(_INDEPENDENT, {0.2: 0.1}),
    *_ladder(_BOTH_ENDS, {0.8: 0.2, 2: 0.3, 5: 0.3}),
    *_ladder(_BENDS, {0.1: 0.1, 0.3: 0.2, 0.7: 2, 2: 0.5}, Reference.RESHAPED),
    *_ladder(_waves(0.2), {0.1: 0.1, 0.25: 0.3, 0.6: 2, 1.5: 0.3}, Reference.RESHAPED),
    *_ladder(_waves(0.1), {0.1: 0.1, 0.3: 0.3}, Reference.RESHAPED),
    *_ladder(_UPPER_END, {2: 4, 5: 2}, Reference.RESHAPED),
    *_ladder(_waves(0.2), {0.3: 3, 0.8: 1, 2: 0.5, 5: 0.5}, Reference.FLAT),
    *_ladder(_waves(0.1), {0.25: 0.3, 0.6: 0.5, 1.5: 0.5, 4: 0.5}, Reference.FLAT),
    *_ladder(_UPPER_END, {0.5: 2, 1.2: 1, 3: 2, 8: 1}, Reference.FLAT),
    *(recipe for tenth in range(1, 10) for recipe in _local(tenth / 10)),
]
UNSMOOTHED = Recipe(_INDEPENDENT, 8.0, 1.0, Reference.SIMULATED)


def affordable(reco: int, true: int) -> list[Recipe]:
    """As many recipes as can be fitted in seconds to a response of this shape."""
    work = reco * true * (true + 200) + true**3
    return RECIPES if work <= 3e7 else _MANY if work <= 2e8 else _FEW
