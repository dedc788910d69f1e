"""One response from several: of data sets that measure one spectrum, or of species that feed the same bins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxunfold._core import TINY, Array, ArrayLike, Float, InputError, Matrix, as_floats, is_traced, ratio, replace, xp
from jaxunfold.detector.binning import Binning, Numbered, Stacked
from jaxunfold.detector.matrices import concatenated, scale_columns, share_columns, stack
from jaxunfold.detector.outside import Outside
from jaxunfold.detector.parts import ResponseParts


def join_datasets(responses: Mapping[str, ResponseParts], exposures: Mapping[str, ArrayLike] | None) -> ResponseParts:
    parts = _parts(responses)
    true_bins = _shared_bins("true_bins", responses, [part.true_bins for part in parts])
    reco_bins = Stacked({name: part.reco_bins for name, part in responses.items()})
    given: list[ArrayLike] = [1.0] * len(parts) if exposures is None else reco_bins.in_order("exposures", exposures)
    factors = xp.stack([as_floats("exposures", factor, (), positive=True) for factor in given])
    joined = _below_each_other(parts, factors, true_bins, reco_bins)
    leader = _leading_fine(parts, factors, joined.simulated)
    if leader is None:
        return joined
    fines = [_on_bins_of(leader, part.fine or replace(part, true_bins=true_bins)) for part in parts]
    return replace(joined, fine=_below_each_other(fines, factors, leader.true_bins, reco_bins))


def _below_each_other(
    parts: Sequence[ResponseParts], factors: Float[Array, " dataset"], true_bins: Binning, reco_bins: Stacked
) -> ResponseParts:
    def scaled(matrices: Sequence[Matrix], by: Array) -> Matrix:
        return stack([scale_columns(m, f * np.ones(true_bins.size)) for m, f in zip(matrices, by, strict=True)], 0)

    def placed(outside: Outside, span: slice, factor: Array) -> Outside:
        def moved(rows: Array, power: int) -> Array:
            return _padded(rows * factor**power, span, reco_bins.size)

        shells = outside.shells
        shells = shells and replace(shells, counts=moved(shells.counts, 1), variance=moved(shells.variance, 2))
        return replace(outside, columns=moved(outside.columns, 1), variance=moved(outside.variance, 2), shells=shells)

    spans = zip(reco_bins.slices.items(), parts, factors, strict=True)
    outside = _joined_outside({name: placed(p.outside, span, f) for (name, span), p, f in spans if p.outside})
    simulated = next((part.simulated for part in parts if part.simulated is not None), None)
    variances = _variances(parts)
    return ResponseParts(
        scaled([part.matrix for part in parts], factors),
        true_bins,
        reco_bins,
        simulated,
        None if variances is None else scaled(variances, factors**2),
        outside=outside if outside is None or simulated is None else outside.on_scale_of(simulated),
        exposures=factors,
        probabilities=False,
    )


def _leading_fine(parts: Sequence[ResponseParts], factors: Array, simulated: Array | None) -> ResponseParts | None:
    """The fine response of the data set that expects the most events, among those that have any."""
    found = [(part.fine, k) for k, part in enumerate(parts) if part.fine is not None]
    if not found:
        return None
    if is_traced(parts):
        first = found[0][0]
        return first if all(p.fine and first.true_bins.matches(p.fine.true_bins) for p in parts) else None
    spectrum = np.ones(parts[0].true_bins.size) if simulated is None else simulated
    events = [(part.matrix @ spectrum).sum() for part in parts] * (np.ones(1) if is_traced(factors) else factors)
    return max(found, key=lambda pair: events[pair[1]])[0]


def _on_bins_of(leader: ResponseParts, part: ResponseParts) -> ResponseParts:
    """The response on other true bins of the same range. A bin that is split hands its column to all its parts."""
    bins = leader.true_bins
    if bins.matches(part.true_bins):
        return part
    old = part.true_bins.in_units_of(bins)
    # A bin that the simulation left empty keeps its column too.
    spectrum = np.ones(old.size) if part.simulated is None else np.maximum(part.simulated, TINY)
    shares = old.shares_in(bins, spectrum if part.simulated is None else part.simulated, leader.simulated)
    totals = shares @ spectrum
    weights = shares.data * ratio(spectrum[shares.columns], totals[shares.rows])
    means = replace(shares, data=weights)
    of_variances = replace(shares, data=ratio(weights**2, shares.data))
    outside = part.outside
    if outside is not None:
        anchors = np.stack([means @ row for row in outside.anchors])
        scale = ratio(outside.anchors @ spectrum, anchors @ totals)[:, None]
        outside = replace(
            outside, anchors=anchors, columns=outside.columns * scale, variance=outside.variance * scale**2
        )
    return ResponseParts(
        share_columns(part.matrix, means),
        bins,
        part.reco_bins,
        None if part.simulated is None else shares @ part.simulated,
        None if part.variance is None else share_columns(part.variance, of_variances),
        outside=outside,
    )


def join_species(responses: Mapping[str, ResponseParts]) -> ResponseParts:
    parts = _parts(responses)
    reco_bins = _shared_bins("reco_bins", responses, [part.reco_bins for part in parts])
    joined = _side_by_side(responses, reco_bins)
    if all(part.fine is None for part in parts):
        return joined
    return replace(joined, fine=_side_by_side({name: r.fine or r for name, r in responses.items()}, reco_bins))


def _side_by_side(responses: Mapping[str, ResponseParts], reco_bins: Binning) -> ResponseParts:
    parts = list(responses.values())
    true_bins = Stacked({name: part.true_bins for name, part in responses.items()})

    def placed(outside: Outside, span: slice, number: int) -> Outside:
        shells = outside.shells
        if shells is not None:
            positions = _padded(shells.positions, slice(0, shells.positions.shape[1]), true_bins.ndim)
            shells = replace(shells, positions=positions, part=np.full(len(positions), number))
        return replace(outside, anchors=_padded(outside.anchors, span, true_bins.size), shells=shells)

    spans = enumerate(zip(true_bins.slices.items(), parts, strict=True))
    outside = _joined_outside({name: placed(p.outside, span, k) for k, ((name, span), p) in spans if p.outside})
    variances = _variances(parts)
    exposures = parts[0].exposures
    if not is_traced(parts) and not all(np.array_equal(np.asarray(p.exposures), np.asarray(exposures)) for p in parts):
        exposures = None
    return ResponseParts(
        stack([part.matrix for part in parts], 1),
        true_bins,
        reco_bins,
        concatenated([part.simulated for part in parts]),
        None if variances is None else stack(variances, 1),
        concatenated([part.generated_variance for part in parts]),
        outside,
        exposures=exposures,
        probabilities=all(part.probabilities for part in parts),
    )


def _parts(responses: Mapping[str, ResponseParts]) -> list[ResponseParts]:
    parts = list(responses.values()) if isinstance(responses, Mapping) else []
    if not parts or not all(isinstance(part, ResponseParts) for part in parts):
        raise InputError("responses must be a dict from names to responses")
    return parts


def _shared_bins(kind: str, responses: Mapping[str, ResponseParts], binnings: list[Binning]) -> Binning:
    """The bins that all responses have. A matrix of zeros, as of a control region, needs only their number."""
    named = list(zip(responses.items(), binnings, strict=True))
    blank = [
        isinstance(b, Numbered) and not is_traced(r.matrix) and not r.matrix.sum(axis=0).any() for (_, r), b in named
    ]
    (first, _), shared = named[int(np.argmin(blank))]
    for ((name, _), bins), is_blank in zip(named, blank, strict=True):
        if not (bins.size == shared.size if is_blank else shared.matches(bins)):
            raise InputError(f"responses must have the same {kind}, but {first!r} and {name!r} differ")
    return shared


def _variances(parts: Sequence[ResponseParts]) -> list[Matrix] | None:
    if all(part.variance is None for part in parts):
        return None
    return [
        scale_columns(part.matrix, np.zeros(part.true_bins.size)) if part.variance is None else part.variance
        for part in parts
    ]


def _padded(rows: Float[Array, "row column"], span: slice, size: int) -> Float[Array, "row size"]:
    return xp.pad(rows, ((0, 0), (span.start, size - span.stop)))


def _joined_outside(outsides: Mapping[str, Outside]) -> Outside | None:
    """The rows of all, which are on the joined bins already, each named after its part."""
    if not outsides:
        return None
    firsts = np.cumsum([0, *(len(outside.names) for outside in outsides.values())])
    shells = [
        replace(o.shells, row=o.shells.row + k) for o, k in zip(outsides.values(), firsts, strict=False) if o.shells
    ]
    rows = zip(*((o.columns, o.anchors, o.variance, o.uncertainty) for o in outsides.values()), strict=True)
    columns, anchors, variance, uncertainty = map(xp.concatenate, rows)
    names = tuple(f"{name} {side}" for name, outside in outsides.items() for side in outside.names)
    joined = jax.tree.map(lambda *leaves: xp.concatenate(leaves), *shells) if shells else None
    return Outside(columns, anchors, variance, uncertainty, names, joined)
