"""The fine cells that `unfold` fits: parts of the true bins, and shells of the events from outside them.

A response is exact only for the simulated shape inside each of its bins, so that shape must be free.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxunfold._core import ROUNDING, TINY, Array, Bool, Float, InputError, Int, Pytree, dense, is_traced, ratio, xp
from jaxunfold.detector import Binning, Grid, Response, scaled, subdivide
from jaxunfold.methods.unfold.classes import has_classes
from jaxunfold.methods.unfold.geometry import Geometry, Parts, axis_count, trends, waves

# What the slope inside a cell does falls with the square of its width: to 1/16 on one axis, and to 1/4 on several.
WAYS_ON_ONE_AXIS = 4
WAYS_ON_SEVERAL_AXES = 2
# Few bins are wide ones, whose shape matters wherever a reported edge cuts them, however few those edges are.
FEWEST_SPLIT_BINS = 16
# So many cells take half a second. Bins that would pass it are narrow enough as they are.
MOST_PARTS = 1024
# So many take minutes, and a few GB.
MOST_CELLS = 4096
MOST_ENTRIES = 20_000_000
# A response with many more true bins than are reported is merged to so many cells a bin, and as many equal ones.
CELLS_PER_WIDE_BIN = 8
EQUAL_CELLS = 128
# Entries this far below their row's largest are taken for zero when a column is interpolated.
LEAST_ENTRY = 1e-4
# Columns are scaled in turn to their efficiency and to their bin's mean. A perfect detector needs one step.
BALANCING_STEPS = 4
# An efficiency this far below the largest is none, and its inverse square would overflow.
UNSEEN = 1e-30
# What a slope inside a bin does to each entry of its column is known to this share of the entry's change there.
COLUMN_DOUBT = 0.1
# Beside a step or a dead zone, the middle of a bin's efficiency is known to this share of its width.
CENTRE_DOUBT = 0.07


class Cells(Pytree):
    """All of an unfolding that does not depend on the counts.

    Attributes:
        matrix: the response of each cell, at nominal nuisances.
        detail: what that has beyond the model's own matrix times `to_true`.
        reference: the simulated spectrum, or a flat one.
        to_true, report: they sum cells into the response's true bins, and into the reported bins.
        positions, species: from -1 to 1 along each axis of a cell's species, and a row of ones for each species.
        sides: for each side of the true range, the relative uncertainty of its cells.
        own_variance: the relative variance that each cell has on its own.
        trends, waves: relative changes of the spectrum; see the functions of these names.
        structure: the logarithm of the simulated density, less its trends.
        interpolated: the part of `matrix` that is interpolated inside the response's finest bins, and so not known.
        moments: what a slope of one across each of the response's finest bins does to its column.
        slopes: the slope of each of the pilot's trends across those bins.
        doubts: the variance that such a slope adds to each entry of the column, whose interpolation may be wrong.
        displacements: what it does to the column if the efficiency, being uneven, lies off the bin's middle.
        least_slopes: the slope that each bin may have though the pilot shows none: one e-fold over the range.
        parents: that bin of each cell, or -1 outside the true range.
        inside_share: the mean and the uncertainty of the factor with which `moments` must be added to the signal.
        classes: whether the true bins are classes, which have no shape inside and are each free on their own.
        efficiency: of each reported bin, for the `reference` spectrum and without fakes.
    """

    matrix: Float[Array, "reco cell"]
    detail: Float[Array, "reco cell"]
    reference: Float[Array, " cell"]
    to_true: Float[Array, "true cell"]
    report: Float[Array, "bin cell"]
    positions: Float[Array, "cell axis"]
    species: Float[Array, "species cell"]
    trends: Float[Array, "cell trend"]
    sides: Float[Array, "side cell"]
    own_variance: Float[Array, " cell"]
    waves: Float[Array, "cell wave"]
    structure: Float[Array, " cell"]
    interpolated: Float[Array, "reco cell"]
    moments: Float[Array, "reco source axis"]
    slopes: Float[Array, "trend source axis"]
    doubts: Float[Array, "reco source"]
    displacements: Float[Array, "reco source"]
    least_slopes: Float[Array, " source"]
    parents: Int[Array, " cell"]
    inside_share: Float[Array, " 2"]
    unmeasured: Bool[Array, " bin"]
    alike: Bool[Array, " bin"]
    classes: Bool[Array, ""]
    efficiency: Float[Array, " bin"]


class _Inner(NamedTuple):
    """The cells inside the true range, which are `parts` of the bins of `source`."""

    parts: Parts
    matrix: Float[Array, "reco inner"]
    reference: Float[Array, " inner"]
    moments: Float[Array, "reco source axis"]
    doubts: Float[Array, "reco source"]
    displacements: Float[Array, "reco source"]


class _Outer(NamedTuple):
    """The cells outside it. `anchors` holds the true bins whose position a cell takes, if it has no `places`."""

    matrix: Float[Array, "reco outer"]
    reference: Float[Array, " outer"]
    sides: Float[Array, "side outer"]
    anchors: Float[Array, "outer source"]
    places: Float[Array, "outer axis"]
    has_place: Bool[np.ndarray, " outer"]


def cells_of(response: Response, bins: Binning | None) -> tuple[Cells, Binning]:
    """The cells for a result on `bins`, or on the response's own; and the binning of those inside the true range."""
    reported = bins or response.true_bins
    if bins is not None and bins.size > MOST_CELLS:
        raise InputError(f"unfold reports on up to {MOST_CELLS:,} bins, but bins makes {bins.size:,}")
    plain = _merged(response, bins) if response.fine is None else response.fine
    source = plain.folding
    reco, size = source.shape
    if size > MOST_CELLS or reco * size > MOST_ENTRIES:
        raise InputError(
            f"unfold takes up to {MOST_CELLS:,} true bins and {MOST_ENTRIES:,} matrix cells, but the response is "
            f"{reco} x {size}: give wider bins=, or use fit with a regularizer, such as LogTikhonov"
        )
    coarse = Geometry.of(source.true_bins)
    reference = _reference(source, coarse)
    ways = _ways(source.true_bins, reported.size) if response.fine is None or bins is not None else 1
    classes = xp.asarray(has_classes(source))
    inner = _inner(source, coarse, reference, ways, classes)
    fine = Geometry.of(inner.parts.bins)
    outer = _outer(source, coarse, reference)

    def padded(rows: Array) -> Array:
        return xp.pad(rows, ((0, 0), (0, len(outer.reference))))

    matrix = xp.concatenate([inner.matrix, outer.matrix], axis=1)
    matrix = xp.where(matrix.sum(axis=0) > UNSEEN * matrix.sum(axis=0).max(), matrix, 0.0)
    to_true = padded(dense(response.true_bins.overlap(inner.parts.bins)))
    report = to_true if bins is None else padded(_report(bins, inner.parts.bins, fine))
    weights = xp.concatenate([inner.reference, outer.reference])
    signal, fakes = _folding(response.folding)
    columns = (matrix * weights) @ xp.maximum(report, 0.0).T
    alike = _alike(columns)
    purity = ratio(plain.efficiency, source.efficiency)[inner.parts.parents]
    detected = padded((inner.matrix.sum(axis=0) * purity * inner.reference)[None])[0]

    species = 1.0 * (fine.species == np.arange(len(source.true_bins.species))[:, None])
    from_anchors = outer.anchors[:, inner.parts.parents]
    from_anchors = ratio(from_anchors, from_anchors.sum(axis=1, keepdims=True))
    positions, others = _positions(fine, species, outer, from_anchors)
    species = xp.concatenate([species, species @ from_anchors.T], axis=1)
    modes = trends(
        positions,
        others if response.simulated is None else None,
        species,
        list(map(axis_count, source.true_bins.species)),
    )
    inside = modes[: inner.parts.bins.size]
    noise = 0 * reference if source.generated_variance is None else xp.minimum(source.generated_variance, 1.0)
    own_variance = xp.concatenate([noise[inner.parts.parents], outer.sides.sum(axis=0) ** 2])
    # Real counts need all of the correction, and those folded with the matrix itself none. Without `simulated` the
    # matrix may hold up to one and a half times the slope already. Parts of bins hold all of the correction.
    mean, spread = (0.3, 0.9) if source.simulated is None else (0.6, 0.7)
    cells = Cells(
        matrix=matrix + fakes @ to_true,
        detail=matrix - signal @ to_true,
        reference=weights,
        to_true=to_true,
        report=report,
        positions=positions,
        species=species,
        trends=modes,
        sides=xp.pad(outer.sides, ((0, 0), (len(inner.reference), 0))),
        own_variance=own_variance + (alike @ xp.abs(report) > 0.5) + (matrix.sum(axis=0) == 0),
        waves=padded(waves(inner.parts.bins).T).T,
        structure=padded(_beyond(inside, xp.log(inner.reference / fine.volumes + TINY))[None])[0],
        interpolated=padded(inner.matrix - inner.parts.spread(dense(source.matrix))),
        moments=inner.moments,
        slopes=coarse.derivatives(ratio(inner.parts.summed(inside.T), np.bincount(inner.parts.parents)))[0],
        doubts=inner.doubts,
        displacements=inner.displacements,
        least_slopes=(coarse.widths / (xp.ptp(coarse.middles, axis=0) + coarse.widths)).min(axis=1),
        parents=np.append(inner.parts.parents, np.full(len(outer.reference), -1)),
        inside_share=np.array([mean - (ways > 1), spread]),
        unmeasured=columns.sum(axis=0) == 0,
        alike=alike,
        classes=classes,
        efficiency=ratio(xp.maximum(report, 0.0) @ detected, xp.maximum(report, 0.0) @ weights),
    )
    return cells, inner.parts.bins


def resolution_of(cells: Cells) -> float:
    """The standard deviation, in reported bins, of a normal resolution that confuses as many: 2 sqrt(pi) times it."""
    if is_traced(cells) or cells.classes:
        return 0.0
    matrix = np.maximum(cells.matrix, 0.0)
    columns = ratio(matrix.T, np.sqrt(matrix @ cells.reference))
    columns = ratio(columns, np.linalg.norm(columns, axis=1, keepdims=True))
    shares = np.maximum(cells.report, 0.0)
    sizes = ratio(shares, shares.sum(axis=1, keepdims=True)).sum(axis=0)
    confused = (columns @ (sizes @ columns))[(sizes > 0) & columns.any(axis=1)]
    return float(np.median(confused) ** (1 / cells.positions.shape[1]) / np.sqrt(4 * np.pi)) if confused.size else 0.0


def _merged(response: Response, bins: Binning | None) -> Response:
    """The response on fewer true bins, if it has far more than a result on `bins` needs."""
    own = response.true_bins
    if not (isinstance(own, Grid) and isinstance(bins, Grid) and own.ndim == 1) or is_traced(response, bins):
        return response
    if own.size <= 2 * (CELLS_PER_WIDE_BIN * bins.size + EQUAL_CELLS):
        return response
    wanted = np.searchsorted(own.edges, subdivide(bins.in_units_of(own).edges, CELLS_PER_WIDE_BIN)).clip(0, own.size)
    edges = own.edges[np.union1d(wanted, np.linspace(0, own.size, EQUAL_CELLS + 1).astype(int))]
    return response.rebin(edges, _reference(response, Geometry.of(own)))


def _ways(bins: Binning, reported: int) -> int:
    """Into how many parts each bin is split along each axis."""
    axes = max(map(axis_count, bins.species))
    reported = max(reported, min(bins.size, FEWEST_SPLIT_BINS))
    wanted = (WAYS_ON_ONE_AXIS if axes == 1 else WAYS_ON_SEVERAL_AXES) * (reported / bins.size) ** (1 / axes)
    return max(min(round(wanted), int((MOST_PARTS / bins.size) ** (1 / axes) + 1e-9)), 1)


def _reference(response: Response, geometry: Geometry) -> Float[Array, " bin"]:
    """The simulated spectrum. A bin that it left empty gets the density of the nearest others."""
    volumes = geometry.volumes
    if (simulated := response.simulated) is None:
        return volumes
    filled = simulated > 0
    if not is_traced(simulated, volumes) and filled.all():
        return simulated
    empty = np.arange(len(filled)) if is_traced(filled) else np.flatnonzero(~filled)
    distances = (((geometry.middles[empty, None] - geometry.middles) / geometry.widths) ** 2).sum(axis=2)
    weights = filled * (geometry.species[empty, None] == geometry.species) / (distances + 1e-9) ** 3
    logarithms = xp.log(xp.where(filled, simulated / volumes, 1.0))
    nearby = xp.exp(ratio(weights @ logarithms, weights.sum(axis=1)))
    return xp.where(filled, simulated, nearby[np.searchsorted(empty, np.arange(len(filled))) % len(empty)] * volumes)


def _inner(source: Response, geometry: Geometry, reference: Array, ways: int, classes: Array) -> _Inner:
    """Columns for the parts of each bin, which change as smoothly as they do from bin to bin, and keep their mean."""
    matrix = dense(source.matrix)
    parts = Parts.of(source.true_bins, max(ways, 2))
    shares = parts.growth(geometry, xp.log(reference / geometry.volumes))
    shares = shares / parts.summed(shares)[parts.parents]
    # Maxima are picked by index, for the reason that `linalg.greatest` gives.
    largest = xp.take_along_axis(matrix, matrix.argmax(axis=1)[:, None], axis=1)
    logarithms = xp.log(matrix + LEAST_ENTRY * largest + TINY)
    # A bin's column is a mean over its parts, so the column at its middle is found by a few corrections.
    growth = parts.growth(geometry, logarithms)
    for _ in range(2):
        growth = parts.growth(geometry, logarithms - xp.log(parts.summed(growth * shares)))
    # Entries that change steeply say nothing of the efficiency, which is interpolated on its own.
    efficiency = matrix.sum(axis=0)
    levels = xp.log(efficiency + LEAST_ENTRY * efficiency[efficiency.argmax()])
    slopes = geometry.limited_slopes(levels)
    seen = xp.exp((parts.offsets * slopes[parts.parents]).sum(axis=1))
    columns = growth * parts.spread(matrix / parts.summed(growth * shares))
    for _ in range(BALANCING_STEPS):
        columns = columns * ratio(seen, columns.sum(axis=0))
        columns = columns * parts.spread(ratio(matrix, parts.summed(columns * shares)))
    plain = parts.spread(matrix)
    columns = xp.where(classes, plain, columns)
    # Equal parts have a little less spread than their bin.
    stretched = parts.offsets / (1 - max(ways, 2) ** -2.0)
    change = (columns - plain) * shares
    moments = xp.stack([parts.summed(change * offsets) for offsets in stretched.T], axis=-1)
    squares = parts.summed(change * (columns - plain)) / 12
    # Errors in neighbouring reco bins go together, so they must not average out where those are many.
    doubts = COLUMN_DOUBT**2 * squares * ratio(squares.sum(axis=0) ** 2, (squares**2).sum(axis=0))
    displacements = CENTRE_DOUBT * matrix * xp.tanh(geometry.derivatives(levels)[1].sum(axis=1))
    if ways > 1:
        return _Inner(parts, columns, reference[parts.parents] * shares, moments, doubts, displacements)
    whole = Parts(source.true_bins, np.arange(len(reference)), 0 * geometry.neighbours[..., 0])
    return _Inner(whole, matrix, reference, moments, doubts, displacements)


def _folding(response: Response) -> tuple[Float[Array, "reco true"], Float[Array, "reco true"]]:
    """The matrix with the events from outside the true range, and that of the fakes which follow the total."""
    matrix = dense(response.matrix)
    if (outside := response.outside) is None:
        return matrix, 0 * matrix
    sides = ~outside.is_fake
    return matrix + outside.columns.T * sides @ outside.anchors, outside.columns.T * ~sides @ outside.anchors


def _outer(source: Response, geometry: Geometry, reference: Array) -> _Outer:
    """A cell for each shell, and one for what a side has beyond its shells."""
    reco, size = source.shape
    axes = geometry.middles.shape[1]
    if source.outside is None:
        none = np.zeros(0)
        return _Outer(
            none.reshape(reco, 0), none, none.reshape(0, 0), none.reshape(0, size), none.reshape(0, axes), none > 0
        )
    outside = source.outside.on_scale_of(reference)
    sides = np.flatnonzero(~outside.is_fake)
    counts = (outside.columns * (outside.anchors @ reference)[:, None])[sides]
    members = np.eye(len(sides))
    places = np.zeros((len(sides), axes))
    if (shells := outside.shells) is not None:
        own = 1.0 * (shells.row == sides[:, None])
        counts = xp.concatenate([counts * (own.sum(axis=1, keepdims=True) == 0), shells.counts])
        members = xp.concatenate([members, own], axis=1)
        places = xp.concatenate([places, shells.positions[:, :axes]])
    counts = xp.maximum(counts, 0.0)
    totals = counts.sum(axis=1)
    uncertainty = members * outside.uncertainty[sides, None]
    has_place = np.arange(len(totals)) >= len(sides)
    return _Outer(ratio(counts.T, totals), totals, uncertainty, members.T @ outside.anchors[sides], places, has_place)


def _report(bins: Binning, inner: Binning, geometry: Geometry) -> Float[Array, "bin inner"]:
    """Sums cells into `bins`. Where an edge cuts a cell, the slope between its neighbours says how it is shared."""
    try:
        shares = bins.overlap(inner)
    except InputError as error:
        if inner.ends is None:
            raise InputError("bins= needs a response with edges: give it true_bins") from None
        raise InputError(f"bins must lie inside the response's true edges: {error}") from None
    if not is_traced(shares) and (shares.data == 1).all():
        return dense(shares)
    probes = Parts.of(inner, 8 if geometry.middles.shape[1] == 1 else 2)
    inside = dense(bins.overlap(probes.bins)) / np.bincount(probes.parents)[probes.parents]
    report = dense(shares)
    slopes = geometry.derivatives(xp.diag(1 / geometry.volumes))[0]
    for axis, offsets in enumerate(probes.offsets.T):
        report = report + probes.summed(inside * offsets) * geometry.volumes @ slopes[..., axis].T
    return report


def _positions(
    geometry: Geometry, species: Array, outer: _Outer, from_anchors: Array
) -> tuple[Float[Array, "cell axis"], Float[Array, "cell axis"]]:
    """From -1 to 1 along each axis; and the same in x on a logarithmic axis, and in ln x on a positive linear one."""

    def extent(low: Array, high: Array) -> tuple[Array, Array]:
        """The middle and half the length of each cell's species."""
        members = species[..., None] > 0
        start = species.T @ xp.where(members, low, np.inf).min(axis=1)
        stop = species.T @ xp.where(members, high, -np.inf).max(axis=1)
        return (start + stop) / 2, xp.maximum(stop - start, TINY) / 2

    low = geometry.middles - geometry.widths / 2
    middle, half = extent(low, low + geometry.widths)
    positions = (geometry.middles - middle) / half
    logarithmic = from_anchors @ geometry.logarithmic > 0.5
    beyond = ratio(scaled(outer.places, logarithmic) - from_anchors @ middle, from_anchors @ half)
    # A polynomial means nothing far beyond the range that it was fitted to.
    beyond = xp.where(outer.has_place[:, None], xp.clip(beyond, -1.25, 1.25), from_anchors @ positions)

    positive = species.T @ (species @ (low <= 0)) == 0
    other = xp.where(positive, xp.log(xp.where(positive, geometry.middles, 1.0)), 0.0)
    other = xp.where(geometry.logarithmic, xp.exp(xp.minimum(geometry.middles, 300.0)), other)
    middle, half = extent(other, other)
    other = (other - middle) / half
    return xp.concatenate([positions, beyond]), xp.concatenate([other, from_anchors @ other])


def _beyond(modes: Float[Array, "cell mode"], values: Float[Array, " cell"]) -> Float[Array, " cell"]:
    """What a least-squares fit of the modes leaves. There may be fewer cells than modes."""
    normal = modes.T @ modes
    return values - modes @ xp.linalg.solve(normal + ROUNDING * normal.trace() * np.eye(len(normal)), values @ modes)


def _alike(columns: Float[Array, "reco bin"]) -> Bool[Array, " bin"]:
    """The bins whose column is a multiple of another's."""
    shapes = ratio(columns, columns.sum(axis=0))
    shapes = ratio(shapes, xp.sqrt((shapes**2).sum(axis=0) + TINY))
    return (shapes.T @ shapes > 1 - ROUNDING).sum(axis=0) > 1
