"""One run or several, from their files to one unfolding problem."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from scipy.sparse import diags_array

from jaxunfold._core import ArrayLike, Bool, Float, InputError, as_floats, as_numbers, ratio, warn
from jaxunfold.detector import Counts, Response, entries
from jaxunfold.io.files import FilePath
from jaxunfold.io.flux_points import FluxPoints
from jaxunfold.io.ogip.gammapy import Dataset, read_dataset
from jaxunfold.io.ogip.joining import common_edges, rescaled, shares
from jaxunfold.io.ogip.reading import (
    MOST_DENSE_CELLS,
    ROUNDING,
    Link,
    Redistribution,
    Spectrum,
    check_unit,
    existing,
    read_redistribution,
    read_spectrum,
)
from jaxunfold.methods.fit import fit
from jaxunfold.model import BoundsLike, InitialLike, Model, OffRegion, ShapedSplines, ShapeLike, Systematic, edges_of
from jaxunfold.model.backgrounds import Background, as_backgrounds
from jaxunfold.results import Estimate, Fit

Range: TypeAlias = Sequence[float] | None

# No calibration is worse, so a larger number was meant in per cent.
LARGEST_SCALE_ERROR = 0.5
# The usual safe range of an instrument: where its area is at least this share of its peak.
LEAST_AREA = 0.1
# In standard deviations: an excess that is not to be missed, and a point that is worth its bin.
CLEAR = 3.0
# Overlaps that raise a point's variance by no more than this are no reason for wider bins.
LEAST_INFLATION = 4.0


class Observation(NamedTuple):
    """The response, counts and background that `read_ogip` has read, ready for `unfold` or `Model`.

    Unfold them with `ju.unfold(data.response, data.counts, data.background, bins=edges)`. The edges may be any inside
    `response.true_bins`, as numbers in `unit` or as quantities.

    Attributes:
        response: area x redistribution x time / `exposure`. The runs of a list are its data sets, in the order of
            `names`.
        counts: the on counts of every run's channels, one run after another.
        background: of the same channels: one `OffRegion`, modelled `Counts` with their variances, or None. Runs of
            both kinds give a dict with "off region" and "modelled".
        exposure: the largest column sum of area x redistribution x time, in cm2 s. Unfolded values are
            photons per true bin on this exposure.
        unit: of the energies.
        files: all that were read.
        names: of the runs.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
        >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
        >>> round(data.exposure), data.unit
        (1000, 'keV')
    """

    response: Response
    counts: Float[np.ndarray, " reco"]
    background: Background | dict[str, Background] | None
    exposure: float
    unit: str
    files: tuple[Path, ...]
    names: tuple[str, ...]

    def flux(self, result: Estimate) -> FluxPoints:
        r"""Turn a result of these data into flux points: dN/dE per cm2, second and `unit`.

        $$
        \frac{\mathrm{d}N}{\mathrm{d}E} = \frac{f}{X \, \Delta E}
        $$

        Here f is the result's value in a bin, Delta E is the bin's width, and X is the `exposure`.

        Args:
            result: what `unfold`, `fit` or another method made of this `response` and these `counts`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> result = ju.fit(ju.Model(data.response), data.counts)  # 100 and 200 photons on 1000 cm2 s
            >>> print(data.flux(result).values.round(3))
            [0.1 0.2]
        """
        return FluxPoints.on_exposure(result.density(), self.exposure, self.unit)

    def energy_bins(self) -> Float[np.ndarray, " edge"]:
        """Suggest the edges of flux points, for `bins=` of `unfold`.

        They are equally spaced in ln E, or in E if they start at zero. They span the energies at which some run has
        at least a tenth of its peak area, and go further out for as long as an excess of three standard deviations
        lies beyond. There is a bin for every two standard deviations of the whole excess, from 4 to 30. There are
        fewer if the resolution or the files' true bins cannot tell so many apart.

        Examples:
            >>> response = ju.Response(np.eye(4), true_bins=[1, 2, 4, 8, 16], reco_bins=[1, 2, 4, 8, 16])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [80, 40, 20, 10], area=100, live_time=10))
            >>> print(data.energy_bins().round(1))
            [ 1.  2.  4.  8. 16.]
        """
        own = np.asarray(edges_of(self.response.true_bins))
        matrix = entries(self.response.matrix).to_scipy().tocsr()
        channels = self.response.reco_bins
        parts = as_backgrounds(self.background, channels, False).values()
        excess = self.counts - sum(part.mean if isinstance(part, OffRegion) else part.counts for part in parts)
        variance = self.counts + sum(part.alpha * part.mean for part in parts if isinstance(part, OffRegion))
        ends = []
        for rows, run in zip(channels.slices.values(), channels.species, strict=True):
            area = matrix[rows].sum(axis=0)
            # Each channel's counts, shared among the true bins that feed it.
            held = ratio(np.array([excess, variance])[:, rows], matrix[rows].sum(axis=1)) @ matrix[rows]
            below = held.cumsum(axis=1)
            amid = [sums > CLEAR * np.sqrt(abs(squares) + 1) for sums, squares in (below, below[:, -1:] - below + held)]
            seen = np.flatnonzero((area >= LEAST_AREA * area.max()) | np.all(amid, axis=0))
            reach = own[[seen[0], seen[-1] + 1]]
            inside = reach if run.ends is None else reach.clip(run.ends[0].min(), run.ends[1].max())
            ends += list(inside if inside[0] < inside[1] else reach)
        significance = excess.sum() / np.sqrt(variance.sum() + 1)
        for size in range(min(int(np.clip(significance / 2, 4, 30)), len(own) - 1), 0, -1):
            edges = (np.geomspace if min(ends) > 0 else np.linspace)(min(ends), max(ends), size + 1)
            columns = (matrix @ shares(edges, own).T).toarray()
            information = columns.T / (variance + 1) @ columns
            scale = np.sqrt(information.diagonal())
            # How much the overlap with the other bins inflates each one's variance.
            inflation = np.linalg.inv(ratio(information, np.outer(scale, scale)) + 1e-12 * np.eye(size)).diagonal()
            if np.median(inflation) <= max(significance**2 / (CLEAR**2 * size), LEAST_INFLATION):
                break
        return edges

    def fit(
        self,
        shape: ShapeLike,
        initial: InitialLike,
        *,
        bounds: BoundsLike | None = None,
        frozen: str | Iterable[str] = (),
        systematics: Systematic | Sequence[Systematic] = (),
    ) -> Fit:
        """Fit a spectral shape to the counts, by folding it through the response.

        The shape gives dN/dE per cm2, second and `unit`, so its parameters are in the units of the flux.

        Args:
            shape: one of `ju.shapes`, or your own, as for `ShapedSplines`.
            initial: the start of its parameters, such as `{"norm": 1e-11, "index": 2}`.
            bounds: the (low, high) of any parameters by name, with None for an open end.
            frozen: the names of the parameters that keep their initial values.
            systematics: one `Systematic` or several, such as those of `energy_scale`.

        Returns:
            A `Fit`, whose `shape_values`, `shape_errors` and `shape_intervals` describe the parameters.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> fit = data.fit(ju.shapes.PowerLaw(), {"norm": 0.1, "index": 0}, frozen="index")
            >>> print(f"{fit.shape_values['norm']:.2f}")  # 300 photons in 2 keV, on 1000 cm2 s
            0.15
        """
        spectrum = ShapedSplines(shape, initial, bounds=bounds, frozen=frozen, exposure=self.exposure)
        model = Model(self.response, spectrum=spectrum, background=self.background, systematics=systematics)
        return fit(model, self.counts)

    def energy_scale(
        self,
        name: str,
        uncertainty: float,
        runs: str | int | Iterable[str | int] | None = None,
        *,
        group: str | None = None,
        profiled: bool = True,
    ) -> Systematic:
        r"""Make the `Systematic` of one instrument's energy scale.

        The instrument responds to a photon of the energy E as its files say for the energy

        $$
        E' = E \, (1 + u)^{\xi}
        $$

        where u is the `uncertainty` and xi is standard normal. So its area moves with its redistribution, as in
        Nigro et al., A&A 625 (2019) A10.

        Args:
            name: of the nuisance parameter.
            uncertainty: a fraction of at most 0.5, such as 0.15.
            runs: the instrument's, by their `names` or their numbers; by default all.
            group: as for `Systematic`.
            profiled: as for `Systematic`.

        Examples:
            >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
            >>> data = ju.io.read_ogip(ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10))
            >>> scale = data.energy_scale("scale", 0.15, runs=["run"])
            >>> list(ju.unfold(data.response, data.counts, data.background, [scale]).shifts)
            ['scale']
        """
        size = float(as_floats("uncertainty", uncertainty, (), positive=True))
        if size > LARGEST_SCALE_ERROR:
            raise InputError(
                f"uncertainty is a fraction of at most {LARGEST_SCALE_ERROR:g}, such as 0.15, not {size:g}"
            )
        listed = self.names if runs is None else [runs] if isinstance(runs, str | int | np.integer) else list(runs)
        if not listed or set(listed) - {*self.names, *range(len(self.names))}:
            raise InputError(f"runs must be some of {self.names}, or their numbers from 0, but is {runs!r}")
        is_listed = [run in listed or number in listed for number, run in enumerate(self.names)]
        chosen = np.repeat(is_listed, [part.size for part in self.response.reco_bins.species])
        nominal = entries(self.response.matrix).to_scipy()
        own = diags_array(1.0 * chosen) @ nominal
        edges = np.asarray(edges_of(self.response.true_bins))
        up, down = (nominal - own + rescaled(own, edges, (1 + size) ** xi) for xi in (1, -1))
        return Systematic.from_responses(name, up, down, group=group, profiled=profiled)


class _Run(NamedTuple):
    """The chosen channels of one PHA file; the response is in cm2 s. Without off counts, alpha is zero."""

    response: Redistribution
    on: Float[np.ndarray, " reco"]
    off: Float[np.ndarray, " reco"]
    alpha: Float[np.ndarray, " reco"]
    modelled: Counts


def read_ogip(
    pha: FilePath | Dataset | Iterable[FilePath | Dataset],
    *,
    arf: Link | Sequence[Link] = None,
    rmf: Link | Sequence[Link] = None,
    background: Link | Sequence[Link] = None,
    energy_range: Range | Sequence[Range] = None,
    unit: str = "keV",
    grouped: bool = True,
) -> Observation:
    r"""Read an OGIP spectrum, or several runs and instruments that saw one source (OGIP/92-007, CAL/GEN/92-002).

    The expected signal in channel i of a run is

    $$
    \mu_i = t \, a_i \sum_j R_{ij} \, A_j \, \phi_j
    $$

    with t the EXPOSURE, a the AREASCAL, R the RMF, A the ARF, and phi the photons per cm2 and second in true bin j.
    The alpha of the off counts is the on/off ratio of EXPOSURE x AREASCAL x BACKSCAL, and 0 for a run without them.

    Channels are kept if they have QUALITY 0 and lie wholly inside `energy_range`. The true bins stay as fine as the
    files have them, but outer ones that reach no such channel are left out. Runs with different true bins get the
    edges of the finest, and those of the others that lie more than a quarter of a bin from one of them.

    | The files have | What happens |
    |---|---|
    | POISSERR false, or rates | They are read, if the counts are whole |
    | A background with POISSERR false, fractional counts and STAT_ERR | It is taken as modelled: see below |
    | Rows out of the order of CHANNEL | They are sorted |
    | No TLMIN for F_CHAN | Channels count as in EBOUNDS, or else from 0 or 1. If both fit, the file is refused |
    | An ARF and an RMF that differ in their lowest edge | The higher of the two is used |
    | A second SPECTRUM extension of class BKG | It is the background |
    | Type II | One row is read, and several are refused |
    | GROUPING | It is ignored, since the Poisson likelihood needs none |
    | Negative entries in the RMF | They are set to zero, and each true bin keeps its sum. Large ones are refused |
    | True bins of zero width | They are left out |
    | Counts that no true bin reaches | They are background. Without off counts they are left out, with a warning |
    | An RMF of probabilities, under any extension name, and no ARF | It is refused, unless you say `arf=False` |
    | An area in both the RMF and the ARF | It is refused |
    | SYS_ERR, or a CORRFILE whose CORRSCAL is not 0 | It is refused |
    | A subtracted background, or several MATRIX extensions | It is refused |

    A modelled background is scaled by alpha, has independent errors, and is set to zero where it is negative.

    Gammapy's `SpectrumDatasetOnOff`, `SpectrumDataset` or `Datasets` may stand in place of PHA files, or in one list
    with them. Each run then has its dataset's name, and the channels that its `mask` and `energy_range` both keep. Its
    response is `exposure` times `edisp`, and source models play no part. Off counts become the `OffRegion`, and the
    background of a `SpectrumDataset` is `npred_background()`, taken as exact. Gammapy itself is not imported.

    Args:
        pha: the file of on counts, or a list of them. Each keeps its own exposure, channels and background.
        arf: one file for all runs, or a list with one for each. None stands for the file that the PHA's header
            names, with or without .gz, and False goes without. Both may also stand in a list.
        rmf: likewise, but it is always needed.
        background: likewise, for the off counts or a modelled background.
        energy_range: (low, high) for all runs, or a list with a pair for each; in `unit`, or astropy quantities.
        unit: of the range and the bins.
        grouped: as for `OffRegion`. False gives the W statistic in every channel, as published fits have it.
            `Observation.fit` then gives Gammapy's parameters.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[1, 2, 3], reco_bins=[1, 2, 3])
        >>> runs = [ju.io.write_ogip("runs", response, [150, 150], area=100, live_time=10, name=name) for name in "ab"]
        >>> data = ju.io.read_ogip(runs, energy_range=[(1, 3), (2, 3)])
        >>> data.names, data.counts
        (('a', 'b'), array([150., 150., 150.]))
    """
    check_unit(unit)
    is_single = isinstance(pha, str | os.PathLike) or hasattr(pha, "counts")
    sources = [each if hasattr(each, "counts") else existing(each) for each in cast(list, [pha] if is_single else pha)]
    names = _names([each if isinstance(each, Path) else Path(each.name) for each in sources])
    links = [_links(*pair, len(names)) for pair in (("arf", arf), ("rmf", rmf), ("background", background))]
    ranges = _ranges(energy_range, len(names), unit)
    files: list[Path] = []
    runs = []
    for source, ends, own_arf, own_rmf, own_background in zip(sources, ranges, *links, strict=True):
        if isinstance(source, Path):
            parts = _read_files(source, own_arf, own_rmf, own_background, unit, files)
        elif own_arf is None and own_rmf is None and not own_background:
            parts = read_dataset(source, unit, own_background is None)
        else:
            raise InputError(f"the dataset {source.name} has its own response and background: give None for its files")
        runs.append(_chosen(*parts, ends, unit))

    edges = common_edges([run.response.edges for run in runs])
    matrices = [run.response.matrix @ shares(run.response.edges, edges) for run in runs]
    exposure = float(np.sum([matrix.sum(axis=0) for matrix in matrices], axis=0).max())
    counts = np.concatenate([run.on for run in runs])
    dense = len(counts) * len(edges) <= MOST_DENSE_CELLS
    responses = {
        name: run.response._replace(matrix=matrix / exposure, edges=edges).response(unit, dense, probabilities=True)
        for name, run, matrix in zip(names, runs, matrices, strict=True)
    }
    alpha = np.concatenate([run.alpha for run in runs])
    backgrounds: dict[str, Background] = {}
    if alpha.any():
        backgrounds["off region"] = OffRegion(np.concatenate([run.off for run in runs]), alpha, grouped)
    if (modelled := Counts.join([run.modelled for run in runs])).any():
        backgrounds["modelled"] = modelled
    return Observation(
        response=responses[names[0]] if is_single else Response.join_datasets(responses),
        counts=counts,
        background=backgrounds if len(backgrounds) > 1 else next(iter(backgrounds.values()), None),
        exposure=exposure,
        unit=unit,
        files=tuple(dict.fromkeys(files)),
        names=names,
    )


def _names(paths: list[Path]) -> tuple[str, ...]:
    """The files' names without their endings, or their paths where those would be alike."""
    if not paths:
        raise InputError("pha must name at least one file")
    resolved = [path.resolve() for path in paths]
    for path in paths:
        if resolved.count(path.resolve()) > 1:
            raise InputError(f"{path} is given twice, so its counts would count twice")
    stems = tuple(Path(path.name.removesuffix(".gz")).stem for path in paths)
    return stems if len(set(stems)) == len(stems) else tuple(map(str, paths))


def _links(name: str, given: Link | Sequence[Link], runs: int) -> Sequence[Link]:
    if given is None or given is False or isinstance(given, str | os.PathLike):
        return [given] * runs
    if not isinstance(given, Sequence) or len(given) != runs:
        raise InputError(f"{name} must be a file, or a list with one for each of the {runs} PHA files")
    return given


def _ranges(given: Range | Sequence[Range], runs: int, unit: str) -> Float[np.ndarray, "run 2"]:
    def ends(pair: object) -> ArrayLike:
        return [0, np.inf] if pair is None else [as_numbers("it", end, unit) for end in cast(Iterable, pair)]

    try:
        pairs = given if given is not None and (given[0] is None or np.iterable(given[0])) else [given] * runs
        ranges = np.array([ends(pair) for pair in pairs])
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"energy_range must hold energies, as (low, high): {error}") from None
    if ranges.shape != (runs, 2) or not (ranges[:, 0] < ranges[:, 1]).all():
        raise InputError(
            f"energy_range must be (low, high) with low < high, or such a pair for each of the {runs} PHA files"
        )
    return ranges


def _read_files(
    path: Path, arf: Link, rmf: Link, background: Link, unit: str, files: list[Path]
) -> tuple[Spectrum, Spectrum | None, Redistribution]:
    """The on counts, the background and the response. Their paths are added to `files`."""
    on = read_spectrum(path)
    arf_path = on.linked("ANCRFILE", arf)
    rmf_path = on.linked("RESPFILE", rmf)
    if background is None and on.holds_background and "BACKFILE" not in on.links:
        background = path
    off_path = on.linked("BACKFILE", background)
    if rmf_path is None:
        raise InputError(f"{path} names no RESPFILE: give the RMF")
    if off_path and off_path.samefile(path) and not on.holds_background:
        raise InputError(f"{path} would be its own background: give another, or say background=False")
    response = read_redistribution(rmf_path, arf_path, unit, needs_area=arf is not False)
    off = read_spectrum(off_path, off=True) if off_path else None
    for other, channels in ((rmf_path, len(response.low)), (off_path, len((off or on).counts))):
        if channels != len(on.counts):
            raise InputError(f"{path} has {len(on.counts)} channels, but {other} has {channels}")
    files += filter(None, (path, arf_path, rmf_path, off_path))
    return on, off, response


def _chosen(
    on: Spectrum, off: Spectrum | None, response: Redistribution, energy_range: Float[np.ndarray, " 2"], unit: str
) -> _Run:
    path = on.path
    least, most = energy_range
    inside = (response.low >= least * (1 - ROUNDING)) & (response.high <= most * (1 + ROUNDING))
    used = on.good & (off or on).good & inside
    if not used.any():
        raise InputError(
            f"{path} has no good channel from {least:g} to {most:g} {unit}; "
            f"its channels span {response.low.min():.4g} to {response.high.max():.4g} {unit}"
        )
    for spectrum in filter(None, (on, off)):
        if spectrum.systematic[used].any():
            raise InputError(
                f"{spectrum.path} sets SYS_ERR, an error of each channel that Poisson counts have no place for: "
                "set it to 0, and state the uncertainty as a Systematic"
            )
    unreached = used & (response.matrix.sum(axis=1) == 0)
    if off is None and on.counts[unreached].any() and (used & ~unreached).any():
        warn(
            f"{path} has {on.counts[unreached].sum():g} counts in channels that no true energy reaches. They are "
            "background, but there are no off counts: these channels are left out, and the others hold some of it too"
        )
        used &= ~unreached
    nothing = np.zeros(used.sum())
    run = _Run(_exposed(response, on, used), on.counts[used], nothing, nothing, Counts(nothing))
    if off is None:
        return run
    alpha = _alpha(on, off, used)
    if off.variance is None:
        return run._replace(off=off.counts[used], alpha=alpha)
    return run._replace(modelled=Counts(alpha * off.counts[used], alpha**2 * off.variance[used]))


def _exposed(response: Redistribution, on: Spectrum, used: Bool[np.ndarray, " channel"]) -> Redistribution:
    """The `used` channels times their live time, without the outer true bins that reach none of them."""
    matrix = response.matrix[used].multiply(on.seconds[used, None]).tocsc()
    seen = np.flatnonzero(matrix.sum(axis=0))
    if not len(seen):
        raise InputError(f"{on.path}: the response is zero in every chosen channel")
    start, stop = seen[0], seen[-1] + 1
    edges = response.edges[start : stop + 1]
    return Redistribution(matrix[:, start:stop], edges, response.low[used], response.high[used])


def _alpha(on: Spectrum, off: Spectrum, used: Bool[np.ndarray, " channel"]) -> Float[np.ndarray, " reco"]:
    """The on/off ratio of EXPOSURE x AREASCAL x BACKSCAL."""
    for spectrum in (on, off):
        if not (np.isfinite(spectrum.region) & (spectrum.region > 0))[used].all():
            raise InputError(f"{spectrum.path}: BACKSCAL must be positive in every channel that is used")
    return on.seconds[used] * on.region[used] / (off.seconds[used] * off.region[used])
