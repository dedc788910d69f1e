"""Spectra with known truth, for judging error bars.

Each response is made from a simulated spectrum that differs from the truth, also inside a bin, so the
expected counts are not `matrix @ truth`. The held-out scenarios were written before `unfold` was tuned.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtr

STORED = ("prompt", "sparse", "cutoff", "peaks", "line")
STEPS_PER_BIN = 24

Curve = Callable[[np.ndarray], np.ndarray | float]


@dataclass(frozen=True)
class Scenario:
    matrix: np.ndarray
    true_edges: np.ndarray
    reco_edges: np.ndarray
    simulated: np.ndarray
    truth: np.ndarray
    expected: np.ndarray
    toys: np.ndarray


def stored(name: str) -> Scenario:
    with np.load(Path(__file__).parent / "data" / f"{name}.npz") as file:
        keys = ("response", "true_edges", "reco_edges", "simulated", "truth", "expected", "toys")
        return Scenario(*(file[key] for key in keys))


def subdivide(edges: np.ndarray, parts: int) -> np.ndarray:
    return np.interp(np.arange((len(edges) - 1) * parts + 1) / parts, np.arange(len(edges)), edges)


def build(
    truth: Curve,
    simulated: Curve,
    true_edges: np.ndarray,
    reco_edges: np.ndarray,
    resolution: Curve,
    events: float,
    efficiency: Curve = lambda x: 1.0,
    *,
    logarithmic: bool = False,
    toys: int = 500,
    seed: int = 0,
) -> Scenario:
    """Folds two densities with a normal resolution, which is in ln x if `logarithmic`."""
    steps = subdivide(true_edges, STEPS_PER_BIN)
    x, widths = (steps[1:] + steps[:-1]) / 2, np.diff(steps)
    axis = np.log if logarithmic else np.asarray
    kernel = np.diff(ndtr((axis(reco_edges)[:, None] - axis(x)) / resolution(x)), axis=0) * efficiency(x)

    def scaled(density: Curve) -> np.ndarray:
        content = density(x) * widths
        return content * events / (kernel @ content).sum()

    def per_bin(fine: np.ndarray) -> np.ndarray:
        return fine.reshape(*fine.shape[:-1], -1, STEPS_PER_BIN).sum(-1)

    real, generated = scaled(truth), scaled(simulated)
    expected = kernel @ real
    return Scenario(
        per_bin(kernel * generated) / per_bin(generated),
        true_edges,
        reco_edges,
        per_bin(generated),
        per_bin(real),
        expected,
        np.random.default_rng(seed).poisson(expected, (toys, len(expected))).astype(float),
    )


def bell(x: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((x - centre) / width) ** 2)


def held_out() -> dict[str, Scenario]:
    even, decades = np.linspace, np.geomspace
    transverse = np.array([0, 10, 20, 30, 40, 55, 70, 90, 115, 150, 200, 270, 400.0])
    return {
        "knee": build(
            lambda x: x**-2.0 * (1 + (x / 30) ** 4) ** -0.25,
            lambda x: x**-2.2,
            decades(1, 1000, 17),
            decades(0.5, 2000, 41),
            lambda x: 0.35,
            2e5,
            lambda x: 0.9 * x / (x + 2),
            logarithmic=True,
        ),
        "ankle": build(
            lambda x: np.maximum(x**-3.2, 8**-0.9 * x**-2.3),
            lambda x: x**-2.7,
            decades(1, 100, 13),
            decades(0.7, 150, 31),
            lambda x: 0.25,
            2e4,
            logarithmic=True,
        ),
        "dip": build(
            lambda x: np.exp(-x / 4) * (1 - 0.55 * bell(x, 3.5, 0.7)),
            lambda x: np.exp(-x / 4.5),
            even(0, 10, 21),
            even(0, 10, 41),
            lambda x: 0.45,
            3e4,
            lambda x: 0.7,
        ),
        "resonance": build(
            lambda x: 1 / ((x - 91) ** 2 + 9) + 0.004,
            lambda x: 1 / ((x - 90) ** 2 + 14) + 0.004,
            even(70, 110, 21),
            even(66, 114, 49),
            lambda x: 1.8,
            5e4,
            lambda x: 0.6,
        ),
        "unequal": build(
            lambda x: x * (1 + x / 70) ** -6.0,
            lambda x: x * (1 + x / 90) ** -6.5,
            transverse,
            subdivide(transverse, 2),
            lambda x: 4 + 0.08 * x,
            1e4,
            lambda x: 0.5 + 0.3 * np.tanh(x / 80),
        ),
        "hundred": build(
            lambda x: np.exp(-x / 1.6),
            lambda x: np.exp(-x / 2.2),
            even(0, 8, 9),
            even(-1, 9, 21),
            lambda x: 0.6,
            100,
            lambda x: 0.8,
        ),
        "million": build(
            lambda x: x ** (-2.1 - 0.12 * np.log(x)),
            lambda x: x**-2.4,
            decades(1, 300, 21),
            decades(0.6, 500, 51),
            lambda x: 0.28,
            1e6,
            lambda x: 0.8 * x**2 / (x**2 + 2),
            logarithmic=True,
        ),
        "far": build(
            lambda x: x**2 * np.exp(-x / 1.1),
            lambda x: np.ones_like(x),
            even(0.5, 10.5, 17),
            even(0, 11, 34),
            lambda x: 0.55,
            8e3,
        ),
        "oscillation": build(
            lambda x: bell(np.log(x), 0.8, 0.6) * (1 - 0.8 * np.sin(2.6 / x) ** 2),
            lambda x: bell(np.log(x), 0.8, 0.6),
            even(0.8, 6, 19),
            even(0.5, 6.5, 37),
            lambda x: 0.1 * x,
            3e3,
            lambda x: 0.75,
        ),
        "edge": build(
            lambda x: 0.15 + 1 / (1 + np.exp((x - 6) / 0.3)),
            lambda x: 0.2 + 1 / (1 + np.exp((x - 5.5) / 0.6)),
            even(0, 10, 21),
            even(0, 10, 31),
            lambda x: 0.5,
            1.5e4,
        ),
        "shifted": build(
            lambda x: bell(x, 0.3, 1.25),
            lambda x: bell(x, 0, 1.0),
            even(-4, 4, 17),
            even(-5, 5, 31),
            lambda x: 0.5,
            600,
            lambda x: 0.9,
        ),
        "doublet": build(
            lambda x: 1 - 0.06 * x + 1.2 * bell(x, 3, 0.45) + 0.6 * bell(x, 6.5, 0.6),
            lambda x: 1 - 0.05 * x,
            even(0, 10, 29),
            even(-0.5, 10.5, 56),
            lambda x: 0.35,
            1e5,
            lambda x: 0.4 + 0.04 * x,
        ),
    }
