"""The steps behind `Estimate.scale`, `.rebin`, `.flux` and their like, where they are documented."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    ROUNDING,
    TINY,
    Array,
    ArrayLike,
    Bool,
    Float,
    InputError,
    Scalar,
    Sparse,
    add_diagonal,
    as_floats,
    diagonal,
    finite_part,
    is_pandas,
    is_traced,
    name_bins,
    ratio,
    refuse_fork,
    replace,
    sandwich,
    split_unit,
    square_root,
    symmetric_power,
    to_host,
    xp,
)
from jaxunfold.detector import (
    Binning,
    BinsLike,
    Boxes,
    EffectiveArea,
    Grid,
    Numbered,
    Slices,
    Stacked,
    as_binning,
    as_reported,
    as_values,
    is_histogram,
)
from jaxunfold.model import Nuisance
from jaxunfold.results.intervals import LIMIT_LEVEL, DrawIntervals, Intervals, sigmas
from jaxunfold.results.linearisation import SIMULATION, STATISTICAL, Linearisation
from jaxunfold.results.record import FittedNuisances, Labels, Record
from jaxunfold.results.steps import RANK_TOLERANCE, Step

if TYPE_CHECKING:
    from jaxunfold.results.estimate import Estimate

# Above this efficiency, correcting for it once or twice makes no difference that matters.
LOSSLESS = 0.999
# Only a bin with less than this share of the largest efficiency can be one that the detector hardly sees.
FAINT = 0.01
# The quantity of joined results that differ in theirs, or in its unit.
MIXED = "values of several kinds"

Result = TypeVar("Result", bound="Estimate")

_PER_WIDTH = " per unit of bin width"


class Derivation(NamedTuple):
    """A step, with the bins and labels of its outcome, and any variance, intervals or shifts of its own."""

    step: Step
    bins: Binning | None
    labels: Labels
    area_variance: Float[Array, "... bin"] | None = None
    intervals: Intervals | None = None
    source: Float[Array, "row bin"] | None = None


def with_unseen_flagged(result: Result, has_limits: bool) -> Result:
    """With the bins that the detector hardly sees as `unmeasured`, and zero for a value that says nothing.

    Such a bin is faint and shows no signal, and its error, or the events that give one count, exceed all the signal
    that the other bins show. Its value is noise. If the result `has_limits`, its interval does not need that value.
    """
    values = result.values
    efficiency = result.record.efficiency
    assert efficiency is not None
    faint = efficiency < FAINT * efficiency.max()
    if not is_traced(faint, result.record.unmeasured) and not faint.any() and not np.any(result.record.unmeasured):
        return result
    z = sigmas(LIMIT_LEVEL)
    variance = 0 * values if result.covariance is None else diagonal(result.covariance)
    doubt = xp.maximum(variance, ratio(1.0, efficiency) ** 2)
    faint = faint & (values * xp.abs(values) < z**2 * doubt)
    signal = xp.where(faint, 0.0, values).sum(axis=-1, keepdims=True)
    noise = xp.where(faint, 0.0, finite_part(variance)).sum(axis=-1, keepdims=True)
    # Without a signal there is no scale, and the limits of faint bins are as good as any.
    hardly = faint & (doubt > signal**2) & (signal * xp.abs(signal) > z**2 * noise)
    unmeasured = result.record.unmeasured | hardly
    record = result.record._replace(unmeasured=unmeasured)
    if not has_limits and record.linearisation is not None:
        # An error that is only propagated would say that a guess is well known.
        endless = add_diagonal(np.zeros(values.shape[-1:] * 2), xp.where(hardly, np.inf, 0.0))
        record = record._replace(linearisation=record.linearisation.adding(STATISTICAL, endless))
        result = replace(result, covariance=result.full_covariance + endless)
        variance = diagonal(result.full_covariance)
    empty = unmeasured & (variance == np.inf) | hardly & has_limits & (variance > signal**2)
    return replace(result, values=xp.where(empty, 0.0, values), record=record)


def lacks_value(result: Estimate) -> Bool[Array, "... bin"]:
    """The unmeasured bins that nothing has filled."""
    return result.unmeasured & (result.values == 0)


def mapped_record(parent: Estimate, derivation: Derivation, covariance: Array | None) -> Record:
    """The record of a derived result. A bin is unmeasured if any of its parts is, and at zero if all are."""
    record = parent.record
    step = derivation.step
    unmeasured = step.reach(1.0 * parent.unmeasured) > 0
    if covariance is not None:
        unmeasured = unmeasured | (diagonal(covariance) == np.inf)
    at_zero = (step.reach(xp.where(parent.at_zero, 0 * parent.values, 1.0)) == 0) & ~unmeasured & (step.shift is None)
    efficiency = simulated = None
    if record.efficiency is not None and step.shift is None:
        # An effective area is a mean over the simulated spectrum too.
        shape = parent.values if step.merges else np.ones(parent.values.shape[-1])
        weights = xp.abs(shape if record.simulated is None else record.simulated) + TINY
        simulated = None if record.simulated is None else step.reach(weights)
        efficiency = ratio(step.reach(record.efficiency * weights), step.reach(weights))
    intervals = derivation.intervals
    if intervals is None and record.intervals is not None:
        intervals = record.intervals.mapped(step, parent.values)
    if derivation.source is not None:
        fitted = record.nuisances or np.zeros((4, 0))
        pad = (0, len(derivation.source))
        # Its parameters stay at their standard normal priors.
        columns = (x if x is None else xp.pad(x, pad, constant_values=k % 2) for k, x in enumerate(fitted))
        record = record._replace(nuisances=FittedNuisances._make(columns))
    return record._replace(
        converged=parent.converged,
        unmeasured=unmeasured,
        at_zero=at_zero,
        efficiency=efficiency,
        simulated=simulated,
        linearisation=None,
        intervals=intervals,
    )


def shared_bias(parent: Estimate, step: Step) -> tuple[Float[Array, "new new"], Float[Array, "new new"]]:
    """What the parent's `shared_bias` gives to the new covariance, and the diagonal that undoes it where negative.

    Two spectra may differ in what is not resolved. So their biases add up in a sum, but never cancel in a ratio.
    """
    assert parent.shared_bias is not None
    shared = step.push(parent.values, step.push(parent.values, parent.shared_bias).T)
    return shared, xp.diag(xp.maximum(-diagonal(shared), 0.0))


def covariance_root(matrix: Float[Array, "bin bin"], like: Array | None = None) -> Float[Array, "row bin"]:
    """Shifts R with R' R = `matrix`, less its negative part: the symmetric root, in units of the errors of `like`."""
    errors = square_root(diagonal(finite_part(matrix if like is None else like)))
    # Equal eigenvalues have no derivatives.
    apart = ROUNDING * np.arange(len(errors)) * is_traced(matrix)
    return symmetric_power(add_diagonal(ratio(finite_part(matrix), errors[:, None] * errors), apart), 0.5) * errors


def scale(result: Estimate, factor: ArrayLike, quantity: str | None) -> Derivation:
    labels = result.labels._replace(quantity=quantity or f"scaled {result.quantity}", unit="")
    return Derivation(Step(_diagonal(per_bin("factor", factor, result))), result.bins, labels)


def with_source(
    result: Estimate, name: str, shift: ArrayLike | None, covariance: ArrayLike | None, group: str | None
) -> Derivation:
    size = result.values.shape[-1]
    own = result.labels.nuisances
    if (shift is None) == (covariance is None):
        raise InputError("with_source needs either a shift or a covariance")
    if not isinstance(name, str) or any(name in each[:2] for each in own):
        raise InputError(f"a source needs a name that the result does not have yet, not {name!r}")
    if covariance is not None:
        matrix = as_floats("covariance", covariance, (size, size))
        rows = covariance_root(matrix)
        # Published matrices are rounded to about three digits.
        if not is_traced(rows) and (abs(rows.T @ rows - matrix) > 0.01 * xp.abs(rows.T) @ xp.abs(rows)).any():
            raise InputError("covariance must be symmetric and positive semidefinite")
    elif np.shape(shift)[1:] == (size,):  # type: ignore[arg-type]
        rows = as_floats("shift", shift, unit=result.unit or None)
    else:
        rows = per_bin("shift", shift, result, unit=result.unit or None)[None]
    added = (Nuisance(name if len(rows) == 1 else f"{name} {k + 1}", name, group or name) for k in range(len(rows)))
    draws = None
    if result.draws is not None:
        normal = np.random.default_rng(len(own)).normal(size=(*result.draws.shape[:2], len(rows)))
        draws = DrawIntervals(result.draws + normal @ rows)
    labels = result.labels._replace(nuisances=(*own, *added))
    return Derivation(Step(Sparse.identity(size)), result.bins, labels, None, draws, rows)


def with_shifts(linear: Linearisation, rows: Float[Array, "row bin"], first: int) -> Linearisation:
    """With the `rows` as the slopes of further nuisances, which are numbered from `first` on."""
    below = (0, len(rows))
    names = ("same_sign_shifts", "unresolved_shifts", "shift_noise")
    padded = jax.tree.map(lambda own: xp.pad(own, (below, (0, 0))), {name: getattr(linear, name) for name in names})
    if (covariance := linear.nuisance_covariance) is not None:
        covariance = add_diagonal(xp.pad(covariance, below), np.arange(first + len(rows)) >= first)
    return linear._replace(
        slopes=xp.concatenate([np.zeros((first, rows.shape[1])) if linear.slopes is None else linear.slopes, rows]),
        nuisance_covariance=covariance,
        scatter=None if linear.scatter is None else linear.scatter + rows.T @ rows,
        **padded,
    )


def density(result: Estimate) -> Derivation:
    factors = 1 / _widths_to_divide_by(result)
    unit = _unit_per_width(result, result.unit)
    labels = result.labels._replace(quantity=f"{result.quantity} / bin width", per_width=True, unit=unit)
    return Derivation(Step(_diagonal(factors)), result.bins, labels)


def normalise(result: Estimate) -> Derivation:
    size = result.values.shape[-1]
    weights: Array = 1.0 * ~lacks_value(result)
    if result.per_width and (sizes := widths(result.bins)) is not None:
        weights = weights * sizes
    if result.covariance is not None:
        weights = weights * (diagonal(result.covariance) != np.inf)
    step = Step(_diagonal(np.ones(size)), weights)
    total = step.total(result.values)
    if not is_traced(total) and np.any(total <= 0):
        raise InputError(f"only a positive total can be normalised, but it is {np.min(total):g}")
    quantity, unit = ("fraction / bin width", _unit_per_width(result, "")) if result.per_width else ("fraction", "")
    return Derivation(step, result.bins, result.labels._replace(quantity=quantity, unit=unit))


def rebin(result: Estimate, edges: tuple[BinsLike | Mapping[str, BinsLike], ...]) -> Derivation:
    bins = result.bins if isinstance(result.bins, Stacked) else _boxes(result, "rebin")
    if len(edges) != bins.ndim and not (len(edges) == 1 and isinstance(edges[0], Binning | Mapping)):
        raise InputError(f"rebin needs one array of edges for each of the {bins.ndim} axes, not {len(edges)}")
    coarse = as_reported("edges", edges[0] if len(edges) == 1 else edges, bins)  # type: ignore[arg-type]
    old = dict(zip(bins.slices, bins.species, strict=True))
    try:
        shares = coarse.overlap(bins)
        for name, part in zip(coarse.slices, coarse.species, strict=True):
            if not (isinstance(part, Boxes) or part.matches(old[name])):
                raise InputError(f"it needs edges, a Grid or Slices, not a {type(part).__name__}")
            if isinstance(part, Boxes) and not is_traced(shares):
                part.groups_of(old[name])  # type: ignore[arg-type]
    except InputError as error:
        raise InputError(f"rebin can only merge whole bins of the result: {error}") from None
    return _merge(result, coarse, shares)


def project(result: Estimate, axes: tuple[int | str, ...]) -> Derivation:
    bins = _boxes(result, "project")
    labels = list(bins.labels or ())
    kept = [labels.index(axis) if axis in labels else axis for axis in axes]
    if not kept or len(set(kept)) < len(kept) or not set(kept) <= set(range(bins.ndim)):
        choices = f"0 to {bins.ndim - 1}" + (f" or {labels}" if labels else "")
        raise InputError(f"project needs the axes to keep, each once, from {choices}, but got {list(axes)}")
    positions = [int(axis) for axis in kept]
    if isinstance(bins, Slices):
        if positions != [0]:
            raise InputError("the slices differ along their inner axis: project onto axis 0, or rebin to a Grid first")
        edges = [bins.outer]
        rows = np.repeat(np.arange(len(bins.inner)), np.diff(bins.starts))
    else:
        assert isinstance(bins, Grid)
        edges = [bins.axes[axis] for axis in positions]
        cells = np.indices(bins.shape).reshape(bins.ndim, -1)[positions]
        rows = np.ravel_multi_index(tuple(cells), [bins.shape[axis] for axis in positions])
    units = [bins.units[axis] for axis in positions]
    smaller = Grid(*edges, labels=[labels[axis] for axis in positions] if labels else None, units=units)
    return _merge(result, smaller, Sparse(np.ones(bins.size), rows, np.arange(bins.size), (smaller.size, bins.size)))


def select(result: Estimate, species: str) -> Derivation:
    bins = result.bins
    names = bins.names if isinstance(bins, Stacked) else ()
    if not isinstance(bins, Stacked) or species not in names:
        raise InputError(f"there is no species {species!r}: this result has {list(names) or 'only one'}")
    columns = np.arange(bins.size)[bins.slices[species]]
    matrix = Sparse(np.ones(len(columns)), columns - columns[0], columns, (len(columns), bins.size))
    own, labels = bins.parts[species], result._part_labels(species)
    if result.per_width and any(own.axis_units) and not any(bins.axis_units):
        # The whole could not name a width's unit, since those of its parts differ.
        labels = labels._replace(unit=_per_width(labels.unit.removesuffix(_PER_WIDTH), own.axis_units))
    return Derivation(Step(matrix), own, labels)


def combine(result: Estimate) -> Derivation:
    parts = result.bins.species if isinstance(result.bins, Stacked) else ()
    if not parts or not all(parts[0].matches(part) for part in parts) or result.labels.quantity == MIXED:
        raise InputError("combine needs joined results with equal bins, of one quantity and unit")
    errors = result.errors
    repeat = np.tile(np.eye(parts[0].size), (len(parts), 1))
    measured = (errors < np.inf) & ~lacks_value(result)
    precision = ratio(measured, errors**2) + TINY * (measured | (repeat @ (measured @ repeat) == 0))
    mean = repeat.T * precision / (precision @ repeat)[:, None]
    shifts = result.shift_rows
    scaled = shifts * xp.where(result.values > errors, ratio(repeat @ mean @ result.values, result.values), 1.0)
    # Weights that knew of a shared bias would set the parts against each other to cancel it.
    covariance = finite_part(result.full_covariance) - (0.0 if result.shared_bias is None else result.shared_bias)
    covariance = covariance + scaled.T @ scaled - shifts.T @ shifts
    # The mean, less what the parts' distances from it tell of its error. This holds for a singular covariance too.
    distances = ratio(measured, errors)[:, None] * (np.eye(len(errors)) - repeat @ mean)
    inverse = xp.linalg.pinv(sandwich(distances, covariance), rtol=RANK_TOLERANCE, hermitian=True)
    weights = mean - mean @ covariance @ distances.T @ inverse @ distances
    return Derivation(Step(weights, merges=True, shift=np.zeros(len(mean))), parts[0], result.labels)


def transform(result: Estimate, function: Callable[[Array], Array], bins: BinsLike | None, quantity: str) -> Derivation:
    def flat(values: Array) -> Array:
        return jnp.ravel(jnp.asarray(function(values), float))

    refuse_fork()
    old = jnp.asarray(result.values)
    values, jacobian = to_host((flat(old), jax.jacrev(flat)(old)))
    if not is_traced(values, jacobian) and (bad := ~np.isfinite(values + jacobian.sum(axis=1))).any():
        raise InputError(f"the function, or its derivative, is not finite at these values in {name_bins(bad)}")
    default = result.bins if len(values) == len(old) else Numbered(len(values))
    binning = default if bins is None else as_binning("bins", bins)
    if binning is not None and binning.size != len(values):
        raise InputError(f"bins makes {binning.size} bins, but the function gives {len(values)} values")
    step = Step(jacobian, merges=True, shift=values - jacobian @ result.values)
    draws = None if result.draws is None else DrawIntervals(to_host(jax.vmap(jax.vmap(flat))(result.draws)))
    return Derivation(step, binning, result.labels._replace(quantity=quantity, unit="", per_width=False), None, draws)


def flux(
    result: Estimate,
    area: ArrayLike | EffectiveArea,
    live_time: ArrayLike,
    solid_angle: ArrayLike | None,
    per_width: bool,
    same_losses: bool | None,
) -> Derivation:
    if "flux" in result.quantity:
        raise InputError("this result is a flux already")
    relative_errors: Scalar | None = None
    if isinstance(area, EffectiveArea):
        if isinstance(result.bins, Boxes) and not result.bins.matches(area.bins):
            raise InputError("the effective area has other bin edges than the result")
        relative_errors = ratio(area.errors, area.values)
    numbers, area_unit = (area.values(), None) if is_histogram(area) else split_unit(area, "area")
    areas = per_bin("area", area, result, nonnegative=True, unit="m2")
    exposure = per_bin("live_time", live_time, result, positive=True, unit="s")
    exposure = exposure * per_bin(
        "solid_angle", 1.0 if solid_angle is None else solid_angle, result, positive=True, unit="sr"
    )
    if per_width and not result.per_width:
        exposure = exposure * _widths_to_divide_by(result)

    blind = areas == 0
    efficiency = _shared_efficiency(result, np.ndim(numbers) > 0, same_losses)
    factors = xp.where(blind, 0.0, efficiency / xp.where(blind, 1.0, areas * exposure))
    variance = xp.where(blind, np.inf, 0.0) if is_traced(blind) or blind.any() else None
    if relative_errors is not None:
        if same_losses and result.covariance is not None and SIMULATION in result.linearisation.sources:
            # An area in proportion to the efficiency is from the response's own events, whose errors are counted.
            shares = ratio(efficiency, areas)
            relative_errors = relative_errors * ~xp.isclose(shares, shares.max() * ~blind, atol=0).all()
        variance = xp.where(blind, np.inf, (result.values * factors * relative_errors) ** 2)
    differential = per_width or result.per_width
    unit = "m-2 s-1" + " sr-1" * (solid_angle is not None)
    unit = _per_width(unit, _axis_units(result)) if differential else unit
    labels = result.labels._replace(
        quantity="differential flux" if differential else "flux",
        per_width=differential,
        unit=unit if area_unit else "",
    )
    return Derivation(Step(_diagonal(factors)), result.bins, labels, variance)


def widths(bins: Binning | None) -> Float[Array, " bin"] | None:
    """Each bin's width or volume, or None if some bins have no edges. An open bin is as wide as its neighbour."""
    if bins is None or bins.widths is None:
        return None
    if not isinstance(bins, Boxes):
        return xp.concatenate([widths(part) for part in bins.species]) if isinstance(bins, Stacked) else bins.widths
    low, high = bins.finite_ends
    return (high - low).prod(axis=1)


def open_bins(result: Estimate) -> str:
    """What the open bins of a density were divided by, in words; or nothing."""
    if not result.per_width or result.bins is None or (sizes := widths(result.bins)) is None:
        return ""
    is_open = np.isinf(np.asarray(result.bins.widths))
    used = ", ".join(f"{size:.12g}" for size in sizes[is_open])
    return used and f"all events of the open {name_bins(is_open)} are divided by the width {used}"


def per_bin(
    name: str,
    value: object,
    result: Estimate,
    *,
    unit: str | None = None,
    positive: bool = False,
    nonnegative: bool = False,
) -> Float[Array, " bin"]:
    """One number for each of a result's bins, from one for all, an array, a Series or a histogram."""
    size = result.values.shape[-1]
    bins = result.bins or Numbered(size)
    if is_histogram(value) or (is_pandas(value) and split_unit(value, name)[1] is None):
        value = as_values(name, value, bins)  # type: ignore[arg-type]
    array = as_floats(name, value, unit=unit, positive=positive, nonnegative=nonnegative)
    if array.shape not in ((), (size,), bins.shape):
        raise InputError(f"{name} must be one number or one for each of {size} bins, but has shape {array.shape}")
    return array.ravel() * np.ones(size)


def _axis_units(result: Estimate) -> tuple[str | None, ...]:
    return () if result.bins is None else result.bins.axis_units


def _per_width(unit: str, divisors: tuple[str | None, ...]) -> str:
    """A unit over those of the axes: in the form that astropy and FITS read, or in words if the edges have none."""
    if not any(divisors):
        return unit + _PER_WIDTH
    powers = [f"{name[:-1]}-{name[-1]}" if name[-1].isdigit() else f"{name}-1" for name in divisors if name]
    return " ".join(filter(None, [unit, *powers]))


def _unit_per_width(result: Estimate, unit: str) -> str:
    return _per_width(unit, _axis_units(result)) if unit or all(_axis_units(result)) else ""


def _shared_efficiency(result: Estimate, area_varies: bool, same_losses: bool | None) -> Scalar:
    """The efficiency that both the values and the area hold, or 1."""
    efficiency = result.record.efficiency
    if same_losses:
        if efficiency is None:
            raise InputError("same_losses=True needs the response's efficiency, and this result holds none")
        return efficiency
    if same_losses is False or not area_varies or efficiency is None:
        return 1.0
    if not is_traced(efficiency) and np.all((efficiency > LOSSLESS) | (efficiency == 0)):
        return 1.0
    raise InputError(
        "the values are already corrected for the response's efficiency, and an effective area may hold the "
        "same losses. Pass same_losses=True if the response was built from all generated events, or "
        "same_losses=False if it was built from the selected events alone"
    )


def _diagonal(factors: Float[Array, " bin"]) -> Sparse:
    index = np.arange(len(factors))
    return Sparse(factors, index, index, (len(index), len(index)))


def _widths_to_divide_by(result: Estimate) -> Float[Array, " bin"]:
    if result.per_width:
        raise InputError("this result is divided by its bin widths already")
    if (sizes := widths(result.bins)) is None:
        raise InputError("this result has no bin widths: give the response its true_bins")
    return sizes


def _boxes(result: Estimate, action: str) -> Boxes:
    if not isinstance(result.bins, Boxes):
        cure = "select a species first" if isinstance(result.bins, Stacked) else "give the response its true_bins"
        raise InputError(f"{action} needs a result with bin edges: {cure}")
    return result.bins


def _merge(result: Estimate, bins: Binning, members: Sparse) -> Derivation:
    """Sum the `members` of each of `bins`; average a density."""
    weights = members.data
    if result.per_width:
        weights = weights * xp.take(widths(result.bins), members.columns) / xp.take(widths(bins), members.rows)
    matrix = Sparse(weights, members.rows, members.columns, members.shape)
    return Derivation(Step(matrix, merges=True), bins, result.labels)
