"""The nuisances that a response brings along."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import TINY, Array, Float, Int, Matrix, along_last_axis, is_traced, ratio, xp
from jaxunfold.detector import Boxes, Response, combined
from jaxunfold.model.systematics.effects import Change, Effect
from jaxunfold.model.systematics.priors import STANDARD
from jaxunfold.model.systematics.systematic import Systematic

# The standard deviation of ln(slope) in an open bin: at one, E^-2.7 becomes E^-2 or E^-3.8.
OPEN_UNCERTAINTY = 0.5


class FeedIn(Effect):
    """One row of a response's `Outside`, times exp(uncertainty xi). Some fakes are a part of the `matrix`."""

    column: Float[Array, " reco"]
    anchor: Float[Array, " true"]
    matrix: Float[Matrix, "reco true"] | None
    uncertainty: Float[Array, ""]

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        counts = (self.anchor @ values) * self.column + (0.0 if self.matrix is None else self.matrix @ values)
        return Change(signal=jnp.expm1(self.uncertainty * xi[0]) * counts)

    @property
    def has_even_part(self) -> bool:
        return False


class OpenSlope(Effect):
    """In the open bins of one side, the share S of events beyond any depth becomes S^p, with ln p = 0.5 xi.

    That multiplies the slope of an exponential or a power law by p, and keeps the bin's content.

    Attributes:
        counts: what each part gives for one event in its true bin, which is `parents`.
        before, after: S at the two ends of the part; in an open one, of its events in each reco bin.
    """

    counts: Float[Array, "reco part"]
    parents: Int[Array, " part"]
    before: Float[Array, "reco part"]
    after: Float[Array, "reco part"]

    def change(self, xi: Float[Array, " own"], values: Float[Array, " true"]) -> Change:
        power = jnp.exp(OPEN_UNCERTAINTY * xi[0])
        # The floor keeps the digits of a difference between two ends that all but meet.
        after = jnp.maximum(self.after, TINY)
        before = jnp.maximum(self.before, after * (1 + 1e-6))
        factors = (before**power - after**power) / (before - after)
        return Change(signal=self.counts * (factors - 1) @ jnp.asarray(values)[self.parents])


def built_in_systematics(response: Response, sides: bool) -> list[Systematic]:
    """The nuisances of the fakes and the open bins. Without `sides`, as in `unfold`, cells stand in for most."""
    return [*_feed_in(response, sides), *_open_slopes(response, sides)]


def _open_slopes(response: Response, whole: bool) -> Iterator[Systematic]:
    """For each side with open bins: the slope in the `whole` of them, or only in their last fine bins."""
    bins = response.true_bins
    if is_traced(bins) or not any(np.isinf(part.ends).any() for part in bins.species if isinstance(part, Boxes)):
        return
    source = (response.fine if response.fine and response.fine.simulated is not None else response).folding
    overlap = bins.overlap(source.true_bins)
    parents = np.asarray(overlap.rows)[np.argsort(overlap.columns)]
    simulated = np.ones(len(parents)) if source.simulated is None else source.simulated + TINY
    shares = simulated / (overlap @ simulated)[parents]

    for (name, span), part in zip(source.true_bins.slices.items(), source.true_bins.species, strict=True):
        if not isinstance(part, Boxes):
            continue
        for number, side in enumerate(part.sides):
            axis, upper = divmod(number, 2)
            depth = np.full(len(parents), -np.inf)
            depth[span] = part.ends[upper][:, axis] * (2 * upper - 1)
            if not (last := depth == np.inf).any():
                continue
            inside = np.isin(parents, parents[last])
            (cells,) = np.nonzero(inside if whole else last)
            beside = np.isin(np.arange(len(parents)), span.start + np.flatnonzero(part.depths[number] == 1))
            columns = along_last_axis(source.matrix, 1.0 * (cells[:, None] == np.arange(len(parents)))).T
            before, after = _along_column(columns * last[cells], source.matrix @ ratio(beside, beside.sum()), upper)
            same = (parents[cells, None] == parents[cells]) * shares[cells]
            start = ratio((same * (depth[cells] >= depth[cells, None])).sum(axis=1), same.sum(axis=1))
            end = ratio((same * (depth[cells] > depth[cells, None])).sum(axis=1), same.sum(axis=1))
            ends = xp.where(last[cells], start * before, start), xp.where(last[cells], start * after, end)
            effect = OpenSlope(columns * shares[cells], parents[cells], *ends)
            # A last fine bin holds too little to be worth a fit.
            profiled = whole or np.isinf(depth[inside]).all()
            yield Systematic(f"{name} {side} slope".strip(), STANDARD, effect, profiled=profiled)


def _along_column(columns: Float[Array, "reco cell"], beside: Float[Array, " reco"], upper: int) -> tuple[Array, Array]:
    """`OpenSlope.before` and `after` where only columns are known, and the mean one of the bins `beside` them.

    Events lie the deeper, the less their reco bin is fed from beside, or else the nearer it is to their end of the
    range. What an efficiency has less than that beside is lost at the far end, and what it has more at the near one.
    """
    own = ratio(columns.sum(axis=1), columns.any(axis=0).sum())
    order = xp.lexsort((np.arange(len(own)) * (1 - 2 * upper), ratio(beside, own + beside)))
    before = xp.cumsum(columns[order], axis=0)[xp.argsort(order)]
    change = ratio(beside.sum() - own.sum(), own.sum()) * beside.any()
    whole = columns.sum(axis=0) * (1 + xp.abs(change))
    lost = xp.maximum(change, 0.0) / (1 + xp.abs(change))
    return lost + ratio(before, whole), lost + ratio(before - columns, whole)


def _feed_in(response: Response, sides: bool) -> list[Systematic]:
    """A nuisance for fakes that have an uncertainty; with `sides`, also one for each that events migrate in from."""
    if (outside := response.outside) is None:
        return []
    systematics = []
    for row, (name, width) in enumerate(zip(outside.names, outside.uncertainty, strict=True)):
        if (is_traced(width) or width > 0) if outside.is_fake[row] else sides:
            matrix = _fakes_matrix(response, row) if outside.is_fake[row] else None
            column = (response.folding.outside or outside).columns[row]
            systematics.append(Systematic(name, STANDARD, FeedIn(column, outside.anchors[row], matrix, width)))
    return systematics


def _fakes_matrix(response: Response, row: int) -> Matrix | None:
    """What one row of fakes adds to the matrix."""
    if (outside := response.outside) is None or response.simulated is None:
        return None
    ratios = outside.fake_ratios(response.matrix, response.simulated) * np.eye(len(outside.names))[row, :, None]
    return combined((1.0, outside.with_fakes(response.matrix, ratios)[0]), (-1.0, response.matrix))
