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
    """What `unfold` and `Model` take.

    Attributes:
        response: area x redistribution x time / `exposure`. Several runs are its data sets, in the order of `names`.
        counts: the on counts of every run's channels, one run after another.
        background: of the same channels: an `OffRegion`, `Counts` that are modelled, a dict of both, or None.
        exposure: the largest column sum of area x redistribution x time, in cm2 s. Unfolded values are
            photons per true bin on this exposure.
        unit: of the energies.
        files: all that were read.
        names: of the runs.
    """

    response: Response
    counts: Float[np.ndarray, " reco"]
    background: Background | dict[str, Background] | None
    exposure: float
    unit: str
    files: tuple[Path, ...]
    names: tuple[str, ...]

    def flux(self, result: Estimate) -> FluxPoints:
        """A result of these data as dN/dE = values / (bin width x exposure), per cm2, second and `unit`."""
        return FluxPoints.on_exposure(result.density(), self.exposure, self.unit)

    def energy_bins(self) -> Float[np.ndarray, " edge"]:
        """Edges for flux points, equal in ln E, across the energies that some run sees well or has an excess at.

        There is a bin for every two standard deviations of the whole excess, from 4 up to 30; but no more than the
        resolution tells apart.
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
        """A forward-folding fit of dN/dE = `shape`, per cm2, second and `unit`. See `ShapedSplines` for the rest."""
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
        """One instrument's energy scale: it responds to the energy E as its files say for E (1 + uncertainty)^xi.

        So its area moves with its redistribution, as in Nigro et al., A&A 625 (2019) A10. xi is standard normal.

        Args:
            name: of the nuisance parameter.
            uncertainty: relative, such as 0.15.
            runs: the instrument's, by their `names` or their numbers; by default all.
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
    """One spectrum, or several of one source as a joint problem (OGIP/92-007, CAL/GEN/92-002).

    The expected signal of a channel is EXPOSURE x AREASCAL x sum over true bins of RMF x ARF x photon flux, and
    alpha is the on/off ratio of EXPOSURE x AREASCAL x BACKSCAL. Channels are kept if they have QUALITY 0 and lie
    wholly inside `energy_range`, and true bins if they can reach such a channel. Counts in channels that no true bin
    reaches are background: without off counts, those channels are left out with a warning.

    Args:
        pha: the on counts: a file, or several. Each keeps its own exposure, channels and background.
            Gammapy's spectrum datasets may stand in place of files, each with its own mask and response.
        arf: one file for all runs, or a list with one for each. None stands for the file that the PHA's header
            names, and False goes without.
        rmf: likewise, but it is always needed.
        background: the off counts, or a modelled background with its STAT_ERR, as for `arf`.
        energy_range: (low, high) for all runs, or a list with a pair for each; in `unit`, or astropy quantities.
        unit: of the range and the bins.
        grouped: as for `OffRegion`; False gives the W statistic of published fits.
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
