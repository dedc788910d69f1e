"""New responses from old: wider true bins, several data sets, several species."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxunfold._core.arrays import Array, as_floats, is_traced, namespace
from jaxunfold.detector.binning import Binning, Grid, Stacked, as_binning
from jaxunfold.detector.matrices import scale_columns, stack
from jaxunfold.detector.migrations import Tally, normalise
from jaxunfold.detector.response import OUTSIDE_UNCERTAINTY, Outside, Response
from jaxunfold.detector.sides import bin_or_side, side_names
from jaxunfold.errors import InputError


def rebin(response: Response, true_bins: Any, spectrum: Any = None, *, keep_fine: bool = True) -> Response:
    bins = as_binning("true_bins", true_bins)
    source = response.fine if response.fine is not None and spectrum is None else response
    old = source.true_bins
    if not (isinstance(old, Grid) and isinstance(bins, Grid) and old.ndim == bins.ndim):
        raise InputError("rebin needs a response with true edges, and new edges for each of its axes")
    bins = Grid(*map(_snapped, bins.axes, old.axes), labels=bins.labels or old.labels)
    generated = source.simulated if spectrum is None else as_floats("spectrum", spectrum, nonnegative=True).ravel()
    if generated is None or len(generated) != old.size:
        raise InputError(f"rebin needs a `spectrum` in the {old.size} present true bins, to weight them with")

    names = side_names(old)
    migrations = Tally(source.matrix, source.variance).scaled(generated)
    centers = np.meshgrid(*((edges[1:] + edges[:-1]) / 2 for edges in old.axes), indexing="ij")
    groups = bin_or_side(bins, [center.ravel() for center in centers])
    squares = None if source.generated_variance is None else (source.generated_variance * generated**2)[None]
    totals = Tally(generated[None], squares).merged(groups, bins.size + len(names)).totals().columns(0, bins.size)
    uncertainty = OUTSIDE_UNCERTAINTY
    if (outside := source.outside) is not None:
        if not set(outside.names) <= set(names):
            raise InputError("rebin the responses before joining them")
        beyond = Tally(outside.columns.T, outside.variance.T).scaled(outside.anchors @ generated)
        migrations = Tally(*(None if a is None else stack([a, b], 1) for a, b in zip(migrations, beyond, strict=True)))
        groups = np.append(groups, [bins.size + names.index(name) for name in outside.names])
        uncertainty = outside.uncertainty

    fine = None
    if keep_fine and bins.ndim == 1:
        inside = old.edges[(old.edges >= bins.edges[0]) & (old.edges <= bins.edges[-1])]
        fine = rebin(source, inside, spectrum, keep_fine=False) if len(inside) > len(bins.edges) else None
    merged = migrations.merged(groups, bins.size + len(names))
    return normalise(merged, totals, bins, response.reco_bins, outside_uncertainty=uncertainty, fine=fine)


def _snapped(edges: np.ndarray, old: np.ndarray) -> np.ndarray:
    place = np.interp(edges, old, np.arange(len(old)))
    nearest = np.round(place).astype(int)
    off = np.abs(edges - old[nearest]) > 1e-4 * np.gradient(old)[nearest]
    if off.any():
        raise InputError(f"true_bins must use edges that the response has, and {edges[off][0]:g} is not one")
    return old[nearest]


def join_datasets(responses: Mapping[str, Response], exposures: Mapping[str, Any] | None) -> Response:
    parts = _parts(responses, "true_bins")
    reco_bins = Stacked({name: part.reco_bins for name, part in responses.items()})
    given = [1.0] * len(parts) if exposures is None else reco_bins.in_order("exposures", exposures)
    factors = [as_floats("exposures", factor, (), positive=True) for factor in given]
    ones = np.ones(parts[0].shape[1])
    sides = [
        (
            name,
            part.outside,
            _placed(part.outside.columns * factor, span, reco_bins.size),
            part.outside.anchors,
            _placed(part.outside.variance * factor**2, span, reco_bins.size),
        )
        for (name, span), part, factor in zip(reco_bins.slices.items(), parts, factors, strict=True)
        if part.outside is not None
    ]
    variances = _variances(parts)
    return Response(
        stack(
            [scale_columns(part.matrix, ones * factor) for part, factor in zip(parts, factors, strict=True)],
            0,
        ),
        parts[0].true_bins,
        reco_bins,
        next((part.simulated for part in parts if part.simulated is not None), None),
        variance=variances
        and stack([scale_columns(v, ones * factor**2) for v, factor in zip(variances, factors, strict=True)], 0),
        outside=_joined_outside(sides),
        fine=_joined_fine(responses, exposures),
        probabilities=False,
    )


def _joined_fine(responses: Mapping[str, Response], exposures: Any) -> Response | None:
    """The data sets on the subdivided edges that all of them have."""
    fines: dict[str, Any] = {name: response.fine for name, response in responses.items()}
    if any(fine is None for fine in fines.values()) or is_traced(fines):
        return None
    edges = functools.reduce(np.intersect1d, [fine.true_bins.edges for fine in fines.values()])
    for name, fine in fines.items():
        if len(fine.true_bins.edges) > len(edges):
            spectrum = fine.true_bins.widths if fine.simulated is None else None
            fines[name] = rebin(fine, edges, spectrum, keep_fine=False)
    return join_datasets(fines, exposures)


def join_species(responses: Mapping[str, Response]) -> Response:
    parts = _parts(responses, "reco_bins")
    true_bins = Stacked({name: part.true_bins for name, part in responses.items()})
    sides = [
        (
            name,
            part.outside,
            part.outside.columns,
            _placed(part.outside.anchors, span, true_bins.size),
            part.outside.variance,
        )
        for (name, span), part in zip(true_bins.slices.items(), parts, strict=True)
        if part.outside is not None
    ]

    def joined(vectors: list[Array | None]) -> Array | None:
        return None if any(vector is None for vector in vectors) else stack(vectors, 0)

    variances = _variances(parts)
    return Response(
        stack([part.matrix for part in parts], 1),
        true_bins,
        parts[0].reco_bins,
        joined([part.simulated for part in parts]),
        variance=variances and stack(variances, 1),
        generated_variance=joined([part.generated_variance for part in parts]),
        outside=_joined_outside(sides),
        probabilities=all(part.probabilities for part in parts),
    )


def _parts(responses: Mapping[str, Response], shared: str) -> list[Response]:
    if not (isinstance(responses, Mapping) and responses and all(isinstance(r, Response) for r in responses.values())):
        raise InputError("responses must be a dict from names to responses")
    (first, model), *others = responses.items()
    for name, other in others:
        if not _same(getattr(model, shared), getattr(other, shared)):
            raise InputError(f"responses must have the same {shared}, but {first!r} and {name!r} differ")
    return list(responses.values())


def _same(one: Binning, other: Binning) -> bool:
    a, b = jax.tree.leaves(one), jax.tree.leaves(other)
    if one.size != other.size or list(map(np.shape, a)) != list(map(np.shape, b)):
        return False
    return is_traced(a, b) or all(np.allclose(x, y, rtol=1e-6, atol=0) for x, y in zip(a, b, strict=True))


def _variances(parts: list[Response]) -> list[Any] | None:
    if all(part.variance is None for part in parts):
        return None
    return [
        scale_columns(part.matrix, np.zeros(part.shape[1])) if part.variance is None else part.variance
        for part in parts
    ]


def _placed(rows: Array, span: slice, size: int) -> Array:
    return namespace(rows).pad(rows, ((0, 0), (span.start, size - span.stop)))


def _joined_outside(sides: list[tuple[str, Outside, Array, Array, Array]]) -> Outside | None:
    """From each part's name, its `Outside`, and its columns, anchors and variance on the joined bins."""
    if not sides:
        return None
    names, outsides, *blocks = zip(*sides, strict=True)
    columns, anchors, variance = (stack(list(block), 0) for block in blocks)
    uncertainty = namespace(outsides).asarray([outside.uncertainty for outside in outsides]).max()
    labels = tuple(f"{name} {side}" for name, outside in zip(names, outsides, strict=True) for side in outside.names)
    return Outside(columns, anchors, variance, namespace(uncertainty).asarray(uncertainty), labels)
