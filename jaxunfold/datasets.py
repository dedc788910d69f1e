"""Built-in examples, generated from a seed. Both are toys: no experiment's data or simulation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxunfold._core import Array, ArrayLike, Bool, Float, InputError, as_floats, xp
from jaxunfold.detector import BinsLike, Counts, Response, as_binning
from jaxunfold.model import Normal, Prior, Systematic, Uniform

# A simulation of so many takes about 5 GB while it is made.
MAX_EVENTS = 50_000_000

# Round figures for a detector of a cubic kilometre: energies in GeV, zeniths up to 75 degrees, the area in m2.
_LOWEST = 1e4
_HIGHEST = 10**6.4
_LEAST_COSINE = 0.25
_AREA = 1e6
_SOLID_ANGLE = 2 * np.pi * (1 - _LEAST_COSINE)
_ENERGIES = np.geomspace(_LOWEST, _HIGHEST, 2401)
_PRIORS: dict[str, Prior] = {
    "light_yield": Normal(1.0, 0.03),
    "absorption": Normal(0.0, 0.05),
    "scattering": Normal(0.0, 0.05),
    "energy_loss": Normal(1.0, 0.02),
    "hole_ice": Uniform(-0.1, 0.0),
}


class Events(NamedTuple):
    """The simulated or measured events of `Muons`.

    Attributes:
        energy: the true energy at the surface, in GeV.
        proxies: what was measured: "entry_energy" in GeV, and "zenith" in radians. Both are NaN for an event that
            was not detected.
        weights: of each event.
        detected: whether each event was detected.

    Examples:
        >>> energy, proxies, weights, detected = ju.datasets.muons(simulated=1000, measured=1000).simulation
        >>> len(energy), list(proxies)
        (1000, ['entry_energy', 'zenith'])
    """

    energy: Float[np.ndarray, " event"]
    proxies: dict[str, Float[np.ndarray, " event"]]
    weights: Float[np.ndarray, " event"]
    detected: Bool[np.ndarray, " event"]


@dataclasses.dataclass(frozen=True, repr=False)
class Muons:
    """Atmospheric muons in a detector under the ice, as `muons` returns them.

    Attributes:
        simulation: every generated event, detected or not, weighted to the `live_time`.
        measured: the detected events of a spectrum that differs from the simulated one.
        true_edges: 12 bins of the energy at the surface, in GeV.
        reco_edges: 30 bins of the energy at entry, in GeV.
        area: over which the events were generated, in m2.
        live_time: of the measurement, in seconds.
        solid_angle: over which the events were generated, in sr.
        seed: from which they were made.

    Examples:
        >>> muons = ju.datasets.muons(simulated=1000, measured=1000)
        >>> len(muons.true_edges), list(muons.priors)
        (13, ['light_yield', 'absorption', 'scattering', 'energy_loss', 'hole_ice'])
    """

    simulation: Events
    measured: Events
    true_edges: Float[np.ndarray, " true_edge"]
    reco_edges: Float[np.ndarray, " reco_edge"]
    area: float
    live_time: float
    solid_angle: float
    seed: int

    @property
    def priors(self) -> dict[str, Prior]:
        """The priors of the five systematic parameters, by name. The events were made at their centres."""
        return dict(_PRIORS)

    def truth(self, edges: ArrayLike | None = None) -> Float[np.ndarray, " bin"]:
        """Give the expected number of muons at the surface behind `measured`, which an unfolding should find.

        Args:
            edges: of the bins of energy, in GeV; by default `true_edges`.

        Examples:
            >>> low, high = ju.datasets.muons(simulated=1000, measured=1000).truth([1e4, 1e5, np.inf])
            >>> print(f"{high / low:.1%}")
            0.3%
        """
        edges = as_floats("edges", self.true_edges if edges is None else edges, (None,), infinite=True, unit="GeV")
        above = _flux_above(np.clip(edges, _LOWEST, _HIGHEST), _TRUE_FLUX)
        return -np.diff(above) * self.area * self.live_time * self.solid_angle

    def simulation_set(self, **parameters: float) -> Events:
        """Make a second simulation, with some of the systematic parameters moved.

        All sets share their random numbers, so they differ only by what the parameters do. They do not share them
        with `simulation`.

        Args:
            **parameters: new values, by their names in `priors`.

        Examples:
            >>> muons = ju.datasets.muons(simulated=1000, measured=1000)
            >>> nominal, bright = muons.simulation_set(), muons.simulation_set(light_yield=1.1)
            >>> print(np.nanmedian(bright.proxies["entry_energy"] / nominal.proxies["entry_energy"]).round(2))
            1.1
        """
        if unknown := set(parameters) - set(_PRIORS):
            raise InputError(f"the parameters are {list(_PRIORS)}, and not {sorted(unknown)}")
        random = np.random.default_rng([self.seed, 2])
        return _simulate(random, len(self.simulation.energy), self.live_time, parameters)

    def systematics(self, reco_bins: BinsLike) -> tuple[Systematic, ...]:
        """Make a `Systematic` for each of the five parameters, from three simulation sets each.

        Args:
            reco_bins: those of your response. Bins along one axis are of the energy at entry, unless their labels
                name another proxy.

        Examples:
            >>> muons = ju.datasets.muons(simulated=1000, measured=1000)
            >>> [each.name for each in muons.systematics([2e3, 2e4, 1e6])]
            ['light_yield', 'absorption', 'scattering', 'energy_loss', 'hole_ice']
        """
        bins = as_binning("reco_bins", reco_bins)

        def histogram(**parameters: float) -> Counts:
            events = self.simulation_set(**parameters)
            proxies = {name: column[events.detected] for name, column in events.proxies.items()}
            x = proxies["entry_energy"] if bins.axis_labels == ("",) else proxies
            return bins.count(x, events.weights[events.detected])

        nominal = histogram()
        systematics = []
        for name, prior in _PRIORS.items():
            centre = float(prior.centre)
            reach = float(prior.width) * (2 if isinstance(prior, Normal) else 1)
            low = centre - reach
            high = centre + reach
            sets = [histogram(**{name: low}), nominal, histogram(**{name: high})]
            systematics.append(Systematic.from_sets(name, [low, centre, high], sets, centre, prior))
        return tuple(systematics)


def muons(seed: int = 0, simulated: int = 200_000, measured: int = 50_000) -> Muons:
    """Generate a toy after the IceCube muon analysis: a weighted simulation, and measured events.

    The spectrum of the energy at the surface falls steeply. The detector measures the energy at entry and the zenith.

    Args:
        seed: of the simulation and the measurement.
        simulated: the number of generated muons.
        measured: the number of detected muons to expect, which sets the live time.

    Examples:
        >>> muons = ju.datasets.muons(simulated=1000, measured=1000)
        >>> len(muons.simulation.energy), round(len(muons.measured.energy), -3)
        (1000, 1000)
    """
    for name, count in (("simulated", simulated), ("measured", measured)):
        if not 1 <= count <= MAX_EVENTS:
            raise InputError(f"{name} must be a number of events from 1 to {MAX_EVENTS:,}, but is {count}")
    # Only muons that pass near the sensors are drawn, which spares generating the millions that do not.
    middles = np.sqrt(_ENERGIES[1:] * _ENERGIES[:-1])
    near = np.append(0, np.cumsum(-np.diff(_flux_above(_ENERGIES, _TRUE_FLUX)) * _passes_near(middles)))

    def measure(random: np.random.Generator, count: int) -> Events:
        energy = np.interp(random.uniform(0, near[-1], count), near, _ENERGIES)
        proxies, detected = _detect(random, energy, {})
        kept = {name: column[detected] for name, column in proxies.items()}
        return Events(energy[detected], kept, np.ones(detected.sum()), detected[detected])

    trials = 20_000
    expected = measured * trials / len(measure(np.random.default_rng(0), trials).energy)
    live_time = float(expected / (near[-1] * _AREA * _SOLID_ANGLE))
    random = np.random.default_rng([seed, 1])
    return Muons(
        simulation=_simulate(np.random.default_rng([seed, 0]), int(simulated), live_time, {}),
        measured=measure(random, random.poisson(expected)),
        true_edges=np.geomspace(_LOWEST, _HIGHEST, 13),
        reco_edges=np.geomspace(2e3, 1e6, 31),
        area=_AREA,
        live_time=live_time,
        solid_angle=_SOLID_ANGLE,
        seed=seed,
    )


# Pairs of the flux above the lowest energy, per m2 s sr, and the integral index: conventional and prompt.
_TRUE_FLUX = ((1.2e-6, 2.7), (6e-8, 1.7))
_SIMULATED_FLUX = ((1.1e-6, 2.6), (3e-8, 1.7))


def _flux_above(energy: np.ndarray, components: Sequence[tuple[float, float]]) -> np.ndarray:
    return np.sum([flux * (energy / _LOWEST) ** -index for flux, index in components], axis=0)


def _passes_near(energy: np.ndarray) -> np.ndarray:
    return 0.9 / (1 + (energy / 2e4) ** -1.0)


def _simulate(random: np.random.Generator, count: int, live_time: float, parameters: Mapping[str, float]) -> Events:
    """Events from E^-1.5, which fills the high bins, weighted to the simulated flux."""
    span = 1 - (_HIGHEST / _LOWEST) ** -0.5
    above = 1 - span * random.uniform(size=count)
    energy = _LOWEST / above**2
    per_log_energy = _flux_above(energy, [(flux * index, index) for flux, index in _SIMULATED_FLUX])
    weights = per_log_energy * _AREA * live_time * _SOLID_ANGLE / (count * 0.5 * above / span)
    near = random.uniform(size=count) < _passes_near(energy)
    proxies, detected = _detect(random, energy, parameters)
    detected &= near
    return Events(energy, {name: np.where(detected, x, np.nan) for name, x in proxies.items()}, weights, detected)


def _detect(
    random: np.random.Generator, energy: np.ndarray, moved: Mapping[str, float]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The proxies, and whether the muon is bright enough to be selected."""
    value = {name: float(prior.centre) for name, prior in _PRIORS.items()} | dict(moved)
    cosine = random.uniform(_LEAST_COSINE, 1, len(energy))
    straggling, light, pointing, selection = random.standard_normal((4, len(energy)))
    # The slant depth sets the loss, so the zenith tells much about the energy at the surface.
    log_loss = 0.7 / cosine * value["energy_loss"] * np.exp(0.12 * straggling)
    log_light = np.log(value["light_yield"]) - value["absorption"] * (1.2 - cosine)
    hole_ice = (value["hole_ice"] + 0.05) * cosine**2
    entry = energy * np.exp(log_light + hole_ice - log_loss + 0.15 * (1 + 2 * value["scattering"]) * light)
    zenith = np.abs(np.arccos(cosine) + 0.02 * (1 + value["scattering"]) * pointing)
    threshold = 2e3 * np.exp(0.3 * selection + 4 * hole_ice)
    return {"entry_energy": entry, "zenith": zenith}, entry > threshold


_PROTON_MASS = 938.27  # MeV


@dataclasses.dataclass(frozen=True, repr=False)
class MuonCapture:
    """The momenta of protons after muon capture, in MeV/c, as `muon_capture` returns them.

    Attributes:
        response: with true bins of 1 MeV/c from 80 to 400.
        truth: the generated protons in each true bin.
        expected: the mean counts in each reco bin.
        counts: a Poisson draw of those.
        breaks: of the paper's `ShapedSplines`.
        initial: the start of the parameters of `shape`.

    Examples:
        >>> capture = ju.datasets.muon_capture(reco_width=25)
        >>> spectrum = ju.ShapedSplines(capture.shape, capture.initial, capture.breaks)
        >>> print(capture.breaks)
        [ 80.  117.5 155.  192.5 230. ]
    """

    response: Response
    truth: Float[Array, " true"]
    expected: Float[Array, " reco"]
    counts: Float[Array, " reco"]
    breaks: Float[Array, " break"]
    initial: Float[Array, " 2"]

    @staticmethod
    def density(momentum: ArrayLike) -> Float[Array, "*point"]:
        """Give the true spectrum, in generated protons per MeV/c.

        Args:
            momentum: in MeV/c.

        Examples:
            >>> print(ju.datasets.MuonCapture.density([50, 100]).round())
            [ 0. 67.]
        """
        from scipy.special import gamma, hyperu

        # The paper's parameters; energies are in MeV.
        barrier = 1.4
        power = 1.3279
        slope = 3.1
        kinetic, jacobian = _kinematics(as_floats("momentum", momentum, per_bin=False))
        integral = barrier * np.exp(-barrier / slope) * gamma(power + 1) * hyperu(power + 1, 2, barrier / slope)
        rise = (1 - barrier / np.maximum(kinetic, barrier)) ** power
        return 5000 * jacobian * rise * np.exp(-kinetic / slope) / integral

    @staticmethod
    def shape(momentum: Float[Array, "*point"], parameters: Float[Array, " 2"]) -> Float[Array, "*point"]:
        r"""Give the paper's shape for `ShapedSplines`, an exponential in the kinetic energy.

        $$
        f(p) = A \, \frac{p}{E} \, e^{-\gamma T}
        $$

        Here p is the proton's momentum, E is its total energy, and T is its kinetic energy.

        Args:
            momentum: in MeV/c.
            parameters: ln A, and gamma per MeV.

        Examples:
            >>> print(ju.datasets.MuonCapture.shape(np.array([100.0]), np.array([0.0, 0.0])).round(3))  # p / E
            [0.106]
        """
        kinetic, jacobian = _kinematics(momentum)
        return jacobian * xp.exp(parameters[0] - parameters[1] * kinetic)


def muon_capture(reco_width: float = 1.0, seed: int = 0) -> MuonCapture:
    """Generate the toy study of Gaponenko, arXiv:1906.07918.

    The spectrum and the resolution are the paper's. The efficiency, 1 - (80 / p)^2, and the binning
    are a reconstruction, chosen to match its number of events and the corner of its L-curve.

    Args:
        reco_width: of the reco bins, in MeV/c. They run from 50 to 300, so it must divide 250.
        seed: of the counts.

    Examples:
        >>> ju.datasets.muon_capture(reco_width=25).response.shape
        (10, 320)
    """
    bins = 250 / float(as_floats("reco_width", reco_width, (), positive=True))
    if abs(bins - round(bins)) > 1e-9 or not 1 <= round(bins) <= 25_000:
        raise InputError(f"reco_width must divide 250 MeV/c, and be at least 0.01, but is {reco_width}")
    true_edges = np.arange(80.0, 401.0)
    reco_edges = np.linspace(50, 300, round(bins) + 1)
    response = Response.from_functions(
        lambda p: 1 - (80 / p) ** 2, 10.0, true_edges, reco_edges, points=1, spectrum_ends=True
    )
    truth = MuonCapture.density(true_edges[:-1] + 0.5)
    expected = response.matrix @ truth
    counts = np.random.default_rng(seed).poisson(expected).astype(np.float64)
    return MuonCapture(response, truth, expected, counts, np.linspace(80, 230, 5), np.array([8.0, 0.3]))


def _kinematics(momentum: Array) -> tuple[Array, Array]:
    """A proton's kinetic energy, and its derivative with respect to momentum."""
    energy = (momentum**2 + _PROTON_MASS**2) ** 0.5
    return energy - _PROTON_MASS, momentum / energy
