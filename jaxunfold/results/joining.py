"""Several results as one, with the covariance between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jaxunfold._core import (
    ROUNDING,
    Array,
    Float,
    InputError,
    constant,
    diagonal,
    finite_part,
    is_traced,
    outer,
    ratio,
    sandwich,
    square_root,
    xp,
)
from jaxunfold.detector import Stacked
from jaxunfold.model import Nuisance
from jaxunfold.results.batches import by_row
from jaxunfold.results.estimate import Estimate
from jaxunfold.results.intervals import ONE_SIGMA, Ends
from jaxunfold.results.linearisation import (
    BIN_WIDTH,
    HIDDEN,
    REGULARISATION,
    SIMULATION,
    Covariances,
    Linearisation,
    SharedModes,
)
from jaxunfold.results.operations import MIXED, covariance_root
from jaxunfold.results.record import FittedNuisances, Labels, Record

# These come from what nature does where the detector cannot follow, which is alike in two measurements of one spectrum.
BIASES = (REGULARISATION, BIN_WIDTH, HIDDEN, "outside")
NUISANCE_FITS = "nuisance fits"
SIDE_BY_SIDE = ("slopes", "same_sign_shifts", "unresolved_shifts", "shift_noise", "offset")


class Joined(Estimate):
    """Results one after another. `select` gives each back as it was, with its own pulls and goodness of fit."""

    parts: tuple[Estimate, ...]
    bins: Stacked
    between: Float[Array, "bin bin"] | None

    @property
    def shared_bias(self) -> Float[Array, "bin bin"] | None:
        return self.between

    def _part_labels(self, species: str) -> Labels:
        """The whole states the worst of the resolutions, and each part its own."""
        return dict(zip(self.bins.names, self.parts, strict=True)).get(species, self).labels

    @by_row
    def select(self, species: str) -> Estimate:
        return dict(zip(self.bins.names, self.parts, strict=True)).get(species) or super().select(species)

    @by_row
    def interval(self, level: float = ONE_SIGMA) -> Ends:
        low, high = xp.concatenate([xp.stack(part.interval(level)) for part in self.parts], axis=1)
        return low, high

    @property
    @by_row
    def significance(self) -> Float[Array, " bin"]:
        return xp.concatenate([part.significance for part in self.parts])

    def facts(self) -> dict[str, str]:
        pairs = zip(self.bins.names, self.parts, strict=True)
        return {f"part {name}": part.title + ", FAILED" * (not part.converged) for name, part in pairs}


def join(results: Mapping[str, Estimate]) -> Joined:
    """Make one estimate of several results of independent events, with the covariance between them.

    Nuisances of one name, and sources of `with_source`, are taken to be one nuisance, in standard deviations of each
    result's prior. Each result keeps its own values, errors and intervals, and `select` gives it back. Take ratios
    with `transform`, and the mean with `combine`. See "Correlations between results" in the manual for the formula.

    - The results may come from any method and any operation. Strict bounds, fits that are too large to hold a
      covariance, and batches are refused. Either all results are densities, or none.
    - Nothing is fitted again, so `pulls` and `nuisances` are those of the result that constrains each nuisance most.
    - The part of a constrained nuisance's error that comes from a result's own counts is independent of the other
      results. `breakdown` calls it "nuisance fits".
    - Estimates from one `reweight` have the same events, and get their exact covariance.

    Args:
        results: the results by name.

    Returns:
        An `Estimate` with the bins of all results, one after another.

    Examples:
        A common error of 10% correlates the first bins of two years by 10 * 10.

        >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
        >>> year = result.with_source("luminosity", 0.1 * result.values)
        >>> joined = ju.join({"2017": year, "2018": year})
        >>> print(joined.covariance[0].round())
        [109. 200. 100. 200.]
    """
    return stack(results)


def stack(results: Mapping[str, Estimate], cross: Covariances | None = None) -> Joined:
    """`join`; or with `cross`, the results for different observables of the same events.

    Args:
        cross: by source, a covariance of all the bins, of which only the blocks between two results are read.
    """
    parts = _checked(results)
    bins = Stacked({name: part.bins or len(part.values) for name, part in results.items()})
    labelled, modes = _with_modes_apart(parts)
    nuisances = {label.name: label for own in labelled for label in own}
    names = dict.fromkeys(name for part in parts for name in part.linearisation.sources)
    # The blocks of `cross` come from the values' own gains, and so must those beside them.
    scatters = [part.comparison_covariance() if cross is None else part.propagated() for part in parts]
    each_part = zip(parts, scatters, labelled, strict=True)
    own, fitted = zip(*(_completed(*each, names, nuisances) for each in each_part), strict=True)
    linear = Linearisation(
        {name: _blocks(each.sources[name] for each in own) for name in own[0].sources},
        **{name: xp.concatenate([getattr(each, name) for each in own], axis=-1) for name in SIDE_BY_SIDE},
        **{name: _blocks(getattr(each, name) for each in own) for name in ("gain", "smearing", "scatter")},
        shared=_shared_modes(parts, bins),
    )
    if not is_traced(linear) and not linear.sources[NUISANCE_FITS].any():
        del linear.sources[NUISANCE_FITS]
    for source, rows in modes.items():
        # With the modes of all parts as rows of M, their parameters have the covariance M M'. Its root mixes them.
        left, sizes, right = np.linalg.svd(rows, full_matrices=False)
        place = np.eye(len(nuisances))[:, [label.source == source for label in nuisances.values()]]
        root = np.diag(1 - place.sum(axis=1)) + sandwich(place @ left, sizes)
        slopes, unresolved = (root @ each for each in (linear.slopes, linear.unresolved_shifts))
        linear = linear._replace(slopes=slopes, unresolved_shifts=unresolved, shift_noise=root**2 @ linear.shift_noise)
        modes[source] = left @ right

    between = _blocks(np.ones((part.size,) * 2) for part in bins.species) == 0
    shared_bias = None
    if cross is None:
        cross = {name: between * _alike(linear.sources[name], bins) for name in BIASES if name in names}
        if SIMULATION in names:
            cross[SIMULATION] = _one_simulation(parts) * between * _alike(linear.sources[SIMULATION], bins)
        exact: Covariances = {}
        for name, rows in (item for each in linear.shared for item in each.shifts.items()):
            exact[name] = exact.get(name, 0.0) + rows.T @ rows
        # Where two results share their modes, nothing need be assumed.
        cross = {name: xp.where(exact.get(name, 0.0) != 0, 0.0, part) for name, part in cross.items()}
        inner = (xp.diag(0 * part.values) if part.shared_bias is None else part.shared_bias for part in parts)
        shared_bias = sum(cross.values(), _blocks(inner))
        cross |= {name: cross.get(name, 0.0) + part for name, part in exact.items()}
    for name, part in cross.items():
        linear = linear.adding(name, xp.where(between, part, 0.0))
    covariance = xp.where(between, linear.covariance(), _blocks(part.full_covariance for part in parts))
    linear = linear._replace(scatter=xp.where(between, covariance - cross.get(REGULARISATION, 0.0), linear.scatter))
    if all(part.smearing is None for part in parts):
        linear = linear._replace(smearing=None, offset=None)

    def in_turn(field: str) -> Any:
        arrays = list(map(attrgetter(field), parts))
        return None if any(each is None for each in arrays) else xp.concatenate(arrays)

    # Each nuisance is quoted from the result with the least error on it.
    table = xp.stack(fitted)
    best = FittedNuisances(*table[table[..., 1].argmin(axis=0), np.arange(len(nuisances))].T)
    record = Record(
        xp.stack([part.converged for part in parts]).all(),
        in_turn("unmeasured"),
        in_turn("at_zero"),
        in_turn("record.efficiency"),
        nuisances=best if nuisances else None,
        linearisation=linear,
        simulated=in_turn("record.simulated"),
        modes=modes or None,
    )
    kinds = {(part.quantity, part.unit) for part in parts}
    quantity, unit = kinds.pop() if len(kinds) == 1 else (MIXED, "")
    labels = Labels(
        quantity=quantity,
        unit=unit,
        per_width=parts[0].per_width,
        # In the alphabet's order, the assumptions grow stronger.
        assume=max(part.assume for part in parts),
        nuisances=tuple(nuisances.values()),
        resolution=max(part.labels.resolution for part in parts),
        fixed_prior=any(part.labels.fixed_prior for part in parts),
    )
    kind = "; ".join(dict.fromkeys(part.covariance_kind for part in parts))
    return Joined(in_turn("values"), covariance, bins, kind, parts, shared_bias, labels=labels, record=record)


def _checked(results: Mapping[str, Estimate]) -> tuple[Estimate, ...]:
    if not isinstance(results, Mapping) or not results or len(set(map(str, results))) < len(results):
        raise InputError('join needs a dict of results with different names, such as {"2017": a, "2018": b}')
    for name, part in results.items():
        if not isinstance(part, Estimate) or part.values.ndim > 1:
            raise InputError(f"{name!r} must be a single result to be joined; of a batch, take result[k]")
        if part.is_strict:
            raise InputError(f"{name!r} holds strict bounds, which have no covariance to join")
        if part.covariance is None or (part.labels.nuisances and getattr(part, "origin", part).covariance is None):
            raise InputError(f"{name!r} is from a fit too large to hold a covariance, or to tell its nuisances apart")
    if len({part.per_width for part in results.values()}) > 1:
        raise InputError("only some of the results are divided by their bin widths: take the density of all or none")
    return tuple(results.values())


def _shared_modes(parts: Iterable[Estimate], bins: Stacked) -> tuple[SharedModes, ...]:
    """Those of all parts, with a column for every bin. The first of each origin takes the shifts of the others."""
    found: list[SharedModes] = []
    for part, span in zip(parts, bins.slices.values(), strict=True):
        for origin, own in part.linearisation.shared:
            rows = {name: xp.pad(each, ((0, 0), (span.start, bins.size - span.stop))) for name, each in own.items()}
            left = np.array(True)
            for first, shifts in found:
                if all(shifts[name].shape == each.shape for name, each in rows.items()):
                    same = left & (first == origin)
                    shifts.update({name: shifts[name] + same * each for name, each in rows.items()})
                    left = left & ~same
            if is_traced(left) or left:
                found.append(SharedModes(origin, {name: left * each for name, each in rows.items()}))
    return tuple(found)


def _with_modes_apart(parts: Iterable[Estimate]) -> tuple[list[list[Nuisance]], dict[str, Array]]:
    """Each part's nuisances, with the modes of universes numbered through; and these modes one below the other."""
    modes: dict[str, list[Array]] = {source: [] for part in parts for source in part.record.modes or ()}
    labelled = []
    for part in parts:
        own = {source: iter(rows) for source, rows in (part.record.modes or {}).items()}
        labelled.append(labels := list(part.labels.nuisances))
        for number, label in enumerate(labels):
            if (rows := modes.get(label.source)) is not None:
                if label.source in own:
                    rows.append(next(own[label.source]))
                if label.source not in own or len(rows[0]) != len(rows[-1]):
                    raise InputError(f"the results have different numbers of universes of {label.source!r}")
                labels[number] = label._replace(name=f"{label.source} mode {len(rows)}")
    return labelled, {source: np.array(rows) for source, rows in modes.items()}


def _completed(
    part: Estimate, scatter: Array, labels: list[Nuisance], sources: Iterable[str], nuisances: Iterable[str]
) -> tuple[Linearisation, Float[Array, "nuisance 4"]]:
    """A result's record with every field, source and nuisance; and its `FittedNuisances` as columns.

    The slopes become those by the centres of the priors, which are all that two fits of a nuisance have in common.
    The rest of its error comes from the result's own counts, and is the source `NUISANCE_FITS`.
    """
    linear = part.linearisation
    fitted = part.record.nuisances
    size = len(part.values)
    zero = np.zeros((size, size))
    numbers = {label.name: number for number, label in enumerate(labels)}
    index = np.array([numbers.get(name, -1) for name in nuisances], int)

    def placed(rows: Array | None, columns: int = size, missing: float = 0.0) -> Array:
        rows = np.zeros((len(numbers), columns)) if rows is None else rows
        return xp.pad(rows, ((0, 1), (0, 0)), constant_values=missing)[index]

    slopes = linear.slopes
    left = zero
    if slopes is not None and (covariance := linear.nuisance_covariance) is not None:
        assert fitted and fitted.errors is not None
        per_sigma = ratio(fitted.errors / fitted.sigmas, square_root(diagonal(covariance)))
        # Draws may scatter more than their prior does.
        widths, directions = xp.linalg.eigh(constant(outer(per_sigma, per_sigma) * covariance))
        whole = sandwich(slopes.T, covariance)
        slopes = sandwich(directions, xp.maximum(widths, 1.0) ** -0.5) * per_sigma @ covariance @ slopes
        left = (whole - slopes.T @ slopes) * (xp.abs(widths - 1) > ROUNDING).any()
    gain = np.zeros((size, 0)) if linear.gain is None else linear.gain
    shifts = Linearisation(
        {"": zero}, placed(slopes), None, placed(linear.same_sign_shifts), placed(linear.unresolved_shifts)
    )
    return shifts._replace(
        sources={name: linear.sources.get(name, zero) for name in sources},
        shift_noise=placed(linear.shift_noise, gain.shape[1]),
        gain=gain,
        # A theory meets a result without a smearing matrix as it is.
        smearing=np.eye(size) if linear.smearing is None else linear.smearing,
        offset=zero[0] if linear.offset is None else linear.offset,
        scatter=_at_least(scatter, shifts.covariance()),
    ).adding(NUISANCE_FITS, left), placed(fitted and xp.stack(fitted, axis=1), 4, np.inf)


def _blocks(matrices: Iterable[Array]) -> Array:
    """The block-diagonal matrix."""
    from scipy.linalg import block_diag

    listed = list(matrices)
    return (jax.scipy.linalg.block_diag if is_traced(listed) else block_diag)(*listed)


def _alike(bias: Float[Array, "bin bin"], bins: Stacked) -> Float[Array, "bin bin"]:
    """The covariance if parts with equal bins have one bias: the same amplitudes of the roots of their correlations."""
    root = covariance_root(bias)
    same = [[np.eye(a.size, b.size) * a.matches(b) for b in bins.species] for a in bins.species]
    return root.T @ np.block(same) @ root


def _one_simulation(parts: Iterable[Estimate]) -> Array:
    """Whether the simulated spectra of any two are in proportion, which other events never are."""
    spectra = [part.record.simulated for part in parts if part.record.simulated is not None]
    pairs = [(a / a.sum(), b / b.sum()) for a, b in itertools.combinations(spectra, 2) if a.shape == b.shape]
    return xp.array([xp.allclose(*pair, rtol=1e-9, atol=0) for pair in pairs]).any()


def _at_least(covariance: Float[Array, "bin bin"], shared: Float[Array, "bin bin"]) -> Float[Array, "bin bin"]:
    """With what it lacks to hold its `shared` part, since only then is the joint matrix positive semidefinite."""
    lacking = covariance_root(constant(shared - finite_part(covariance)), constant(finite_part(covariance) + shared))
    return covariance + lacking.T @ lacking
