"""Problems in the form of real measurements, and three kinds of problem that mislead a smooth prior."""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

import jaxunfold as ju
from benchmarks import features
from benchmarks.scenarios import bell, subdivide
from benchmarks.trials import Trial, smeared

BINS = 16
EVENTS = (3e3, 3e5)


def _resonance(x, mass, width):
    return 1 / ((x - mass) ** 2 + width**2 / 4)


# The range, the resolution, and the density, in which `t` is 0 for the simulation and about 1 for nature.
SHAPES = {
    "Z peak": ((75, 107), lambda x: 1.6, lambda x, t: _resonance(x, 91.2 - 0.4 * t, 2.5 + 0.5 * t) * (x / 91) ** -3),
    "jet mass": (
        (20, 180),
        lambda x: 3 + 0.05 * x,
        lambda x, t: bell(np.log(x), 3.7 + 0.1 * t, 0.6) / x + (1 + 0.6 * t) * 2e-3 * bell(x, 80, 8),
    ),
    "oscillation dip": (
        (0.3, 1.5),
        lambda x: 0.07 * x**0.5,
        lambda x, t: bell(x, 0.65, 0.35) * (1 - 0.9 * t * np.sin(0.94 / x) ** 2),
    ),
    "Z transverse momentum": (
        (0, 48),
        lambda x: 1.5 + 0.02 * x,
        lambda x, t: x / (x**2 + (6 + t) ** 2) ** (1.4 - 0.05 * t),
    ),
    "W transverse mass": (
        (50, 98),
        lambda x: 2.5,
        lambda x, t: (x / 80) ** 2 / (1 + np.exp((x - 80 - t) / (1.8 + 0.4 * t))) + 0.01,
    ),
    "Michel edge": (
        (12, 60),
        lambda x: 0.04 * x,
        lambda x, t: x**2 * (3 - (2 + 0.2 * t) * x / 52.8) * ndtr((52.8 - 0.8 * t - x) / 0.8),
    ),
    "top pair threshold": (
        (320, 800),
        lambda x: 0.04 * x,
        lambda x, t: ndtr((x - 355 + 6 * t) / 12) * (x / 400) ** (-4.5 - 0.4 * t),
    ),
    "reactor bump": (
        (1.8, 8.2),
        lambda x: 0.1 * x**0.5,
        lambda x, t: (x - 1.3) ** 2 * np.exp(-0.3 * x - 0.075 * x**2) * (1 + 0.12 * t * bell(x, 5.8, 0.5)),
    ),
    "trigger turn-on": (
        (20, 180),
        lambda x: 0.9 * x**0.5,
        lambda x, t: ndtr((x - 55 - 6 * t) / (10 + 2 * t)) * x ** (-3 - 0.3 * t),
    ),
    "Compton edge and peak": (
        (100, 740),
        lambda x: 0.8 * x**0.5,
        lambda x, t: (1 + (x / 477) ** 4) * ndtr((477 - x) / 12) + (6 + 2 * t) * bell(x, 662 - 4 * t, 14) + 0.1,
    ),
}


def _trial(name, matrix, fine, reco, simulated, truth, edges) -> Trial:
    reported = np.add.reduceat(truth, np.searchsorted(fine, edges[:-1] - 1e-9))
    return Trial(name, ju.Response(matrix, fine, reco, simulated), reported, matrix @ truth, {"bins": edges})


def real_shapes(seed: int) -> Iterator[Trial]:
    """Peaks, turn-ons, edges and dips. The seed sets how far nature lies from the simulation."""
    random = np.random.default_rng(seed)
    for name, (ends, resolution, density) in SHAPES.items():
        edges, reco = np.linspace(*ends, BINS + 1), np.linspace(*ends, 2 * BINS + 5)
        fine = subdivide(edges, features.SPLIT)
        x = (fine[1:] + fine[:-1]) / 2
        matrix = 0.7 * smeared(reco, x, resolution(x))
        for events in EVENTS:
            truth = density(x, random.uniform(0.6, 1.1))
            truth *= events / (matrix @ truth).sum()
            yield _trial(f"{name}, {events:,.0f} events", matrix, fine, reco, density(x, 0), truth, edges)


def patterns(seed: int, significance: float = 5.0) -> Iterator[Trial]:
    """Bins that are high and low in turn, or every third one high, at resolutions of 0.3 to 0.8 bins."""
    random = np.random.default_rng(seed)
    case = next(features.cases(seed))
    x = (case.fine_edges[1:] + case.fine_edges[:-1]) / 2
    for resolution in (0.3, 0.5, 0.8):
        matrix = 0.8 * smeared(case.reco_edges, x, resolution)
        for period in (2, 3):
            simulated = np.exp(-random.uniform(0, 4) * x / BINS)
            truth = simulated * 10 ** random.uniform(4.5, 5.5) / (matrix @ simulated).sum()
            pattern = ((x.astype(int) + random.integers(period)) % period == 0) - 1 / period
            # Only what a smooth change cannot mimic counts as shown.
            smooth = (matrix * truth / np.sqrt(matrix @ truth)[:, None]) @ np.vander(x / BINS, 5)
            seen = matrix @ (truth * pattern) / np.sqrt(matrix @ truth)
            seen -= smooth @ np.linalg.lstsq(smooth, seen)[0]
            truth *= 1 + pattern * min(significance / np.linalg.norm(seen), 1.9)
            name = f"a period of {period} bins, resolution {resolution}"
            yield _trial(name, matrix, case.fine_edges, case.reco_edges, simulated, truth, case.edges)


def rough_simulations(seed: int) -> Iterator[Trial]:
    """A smooth truth, and a simulation that is off by a random factor in each cell or in each bin."""
    random = np.random.default_rng(seed)
    for case in (case for case in features.cases(seed) if not case.significance):
        for run, size in ((1, 0.7), (features.SPLIT, 0.2)):
            factors = np.exp(size * random.normal(size=len(case.simulated) // run)).repeat(run)
            name = f"rough in runs of {run}, resolution {case.resolution}"
            parts = (case.fine_edges, case.reco_edges, case.simulated * factors, case.fine_truth, case.edges)
            yield _trial(name, case.matrix, *parts)


def few_readings(seed: int) -> Iterator[Trial]:
    """Bonner spheres: a few broad responses for a thermal peak, a plateau and a fast peak, reported in five bins."""
    random = np.random.default_rng(seed)
    fine = np.geomspace(1e-9, 100, 54)
    x = np.log10(fine[1:] * fine[:-1]) / 2
    for readings in (8, 15):
        peaks = np.linspace(-8, 1.5, readings)[:, None]
        matrix = np.exp(-(((x - peaks) / np.where(x < peaks, 3.5, 1.6)) ** 2) / 2) / readings
        for events in (1e4, 1e6):
            thermal, fast = random.uniform(1, 6, 2)
            truth = 0.5 + thermal * bell(x, -7.5, 0.4) + fast * bell(x, random.uniform(-1, 0.5), 0.5)
            truth *= events / (matrix @ truth).sum()
            name = f"{readings} readings, {events:,.0f} events"
            yield _trial(name, matrix, fine, None, np.ones_like(x), truth, fine[[0, 12, 24, 36, 44, 53]])
