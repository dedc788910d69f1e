"""The model of `unfold`, and the design that makes it linear in the counts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    Bool,
    Extra,
    Float,
    Int,
    add_at,
    constant,
    is_traced,
    memoized,
    ratio,
    replace,
    xp,
)
from jaxunfold.detector import Binning, Response
from jaxunfold.methods.unfold.cells import cells_of
from jaxunfold.model import BINS, BackgroundLike, Likelihood, Model, SystematicsLike

# Reco bins are merged until they hold so many effective simulated events. With n, a fit that the background weights
# comes out low by 1 / n; with none, it loses the bin's counts.
LEAST_SIMULATED = 20.0


class Affine(NamedTuple):
    """x -> mean + modes @ x."""

    mean: Float[Array, " row"]
    modes: Float[Array, "row mode"]

    def __call__(self, x: Float[Array, " mode"]) -> Float[Array, " row"]:
        return self.mean + self.modes @ x

    def through(self, matrix: Float[Array, "other row"]) -> Affine:
        return Affine(matrix @ self.mean, matrix @ self.modes)


class Design(NamedTuple):
    """All that is fixed before the linear fit. The prior makes the amplitudes x of its modes standard normal.

    Attributes:
        in_true_bins, in_bins: the events in the response's true bins, and in the reported ones.
        in_counts: what the shape inside the true bins, and the feed-in's own shape, add to the signal.
        folding: the signal that one more event in a reported bin gives.
        bin_width_shift: one standard deviation of what the response's bin width may do to the signal.
        unmeasured: the reported bins that the response does not see.
        one_count: the events in a reported bin that give one count, below which no limit is scaled; or zero.
        pilot: the expected counts that set the weights.
        least_variance: is added to each reco bin's, so that no empty one looks exact.
        held, held_root: the nuisances z, and a root of their covariance, `held_root @ held_root.T`.
        bin_width_variance: what that width adds to each reco bin's variance on its own.
        bin_width_spread: more shifts like `bin_width_shift`, an independent one for each of the response's bins.
        efficiency, simulated, classes: those of the `Cells`, in the reported bins. Older files lack them.
        weights: those of the counts, where `prior_counts` have fixed them too.
        moved: how far the counts then move the nuisances from `held`. `in_counts` holds what that does to the signal.
    """

    in_true_bins: Annotated[Affine, "true"]
    in_counts: Annotated[Affine, "reco"]
    in_bins: Annotated[Affine, "bin"]
    folding: Float[Array, "reco bin"]
    bin_width_shift: Annotated[Affine, "reco"]
    unmeasured: Bool[Array, " bin"]
    one_count: Float[Array, " bin"]
    pilot: Float[Array, " reco"]
    least_variance: Float[Array, " reco"]
    held: Float[Array, " nuisance"]
    held_root: Float[Array, "nuisance nuisance"]
    bin_width_variance: Float[Array, " reco"] | None = None
    bin_width_spread: Float[Array, "source reco"] | None = None
    efficiency: Float[Array, " bin"] | None = None
    simulated: Float[Array, " bin"] | None = None
    classes: Bool[Array, ""] | bool = False
    weights: Float[Array, "reco reco"] | Float[Array, " reco"] | None = None
    moved: Float[Array, " nuisance"] | None = None


class LinearModel(Model):
    """The model of `unfold`. Once it has a `design`, `fit` unfolds any counts with that same prior.

    `groups` numbers the runs of reco bins that it merges, since the simulation has few events in each; or is None.
    """

    reported_bins: Binning
    assume: str = eqx.field(static=True)
    resolution: float = eqx.field(static=True)
    design: Design
    groups: Int[Array, " reco"] | None

    is_linear: ClassVar[bool] = True

    def __init__(
        self,
        response: Response,
        likelihood: Likelihood,
        background: BackgroundLike | None,
        systematics: SystematicsLike,
        assume: str,
        reported_bins: Binning | None = None,
        design: Design | None = None,
        resolution: float = 0.0,
    ):
        def columns() -> Float[Array, "reco cell"]:
            cells, _ = cells_of(
                response, None if reported_bins is None or reported_bins.size == response.shape[1] else reported_bins
            )
            return cells.matrix * cells.reference

        self._set_folding(response, likelihood, background, systematics, columns)
        self.groups = None if likelihood.signed else _groups(response, self.dataset_sizes, self._fed)
        self.regularizer = None
        self.spectrum = BINS
        self.hessian_free = False
        self.assume = assume
        self.resolution = resolution
        self.reported_bins = reported_bins or response.true_bins
        self.design = design  # type: ignore[assignment]

    def _constructor(self) -> Callable[..., Model]:
        return functools.partial(LinearModel, assume=self.assume, reported_bins=self.reported_bins)

    @memoized
    def bare(self) -> LinearModel:
        return replace(super().bare, reported_bins=None, assume="", resolution=0.0)

    @memoized
    def _unfed(self) -> Array | None:
        unfed = None if is_traced(self.groups) else super()._unfed
        return unfed if unfed is None or self.groups is None else np.bincount(self.groups, ~unfed)[self.groups] == 0

    def padded(self, extra: Extra) -> Self:
        """Each new reco bin is a group of its own."""
        if self.groups is not None:
            first = sum(self.dataset_sizes)
            self = replace(self, groups=xp.append(self.groups[:first], np.arange(first, len(self.groups))))
        return Model.padded(self, extra)

    def merged(self, rows: Float[Array, "reco ..."]) -> Float[Array, "reco ..."]:
        """With each group's mean in all of its bins. A gain made of such rows sees only the group's sum."""
        if self.groups is None:
            return rows
        sums, sizes = (jax.ops.segment_sum(each, self.groups, len(rows)) for each in (rows, jnp.ones_like(rows)))
        return ratio(sums, sizes)[self.groups]

    @property
    def bins(self) -> Binning:
        return self.reported_bins

    @property
    def size(self) -> int:
        return 0 if self.design is None else self.design.in_bins.modes.shape[-1]

    def summary(self) -> dict[str, str]:
        return super().summary() | {"spectrum": f"linear, in {self.size} modes", "regularizer": "the prior of unfold"}


class _Group(NamedTuple):
    """A run of reco bins: how many, their simulated events and variance, and whether nothing fills any of them."""

    length: int
    total: float
    squares: float
    is_unfed: bool

    def next(self, row: tuple) -> _Group:
        """With the next bin, or that bin alone. It has no branches, so it takes plain and traced numbers alike."""
        total, squares, is_unfed, longest, follows = row
        is_thin = (self.total**2 < LEAST_SIMULATED * self.squares) | (self.squares == 0)
        # Beside a bin of very many events, an empty one is taken to be empty in nature too.
        adopts = is_unfed & (self.total != 0) & (self.total**2 < LEAST_SIMULATED**2 * self.squares)
        joins = follows & (self.is_unfed | adopts | (is_thin & (self.length < longest)))
        sums = joins * self.length + 1, joins * self.total + total, joins * self.squares + squares
        return _Group(*sums, is_unfed & (self.is_unfed | (joins == 0)))


def _groups(response: Response, sizes: tuple[int, ...], fed: Bool[Array, " reco"]) -> Int[Array, " reco"] | None:
    """No group is longer than a true bin's share of its data set, but for bins that nothing else would fill."""
    if response.variance is None or response.simulated is None:
        return None
    signal, variance = response.signal(response.simulated), response.signal_variance(response.simulated)
    assert variance is not None
    dataset = np.repeat(np.arange(len(sizes)), sizes)
    longest = np.array(sizes) // response.shape[1] * (add_at(dataset, variance, len(sizes)) > 0)
    rows = constant(signal), constant(variance), ~fed, longest[dataset], np.diff(dataset, prepend=-1) == 0
    empty = _Group(0, 0.0, 0.0, False)
    if is_traced(rows):
        lengths: Array = jnp.asarray(jax.lax.scan(lambda group, row: (group.next(row),) * 2, empty, rows)[1].length)
    else:
        runs = itertools.accumulate(zip(*(each.tolist() for each in rows), strict=True), _Group.next, initial=empty)
        lengths = np.array([group.length for group in runs][1:])
        if lengths.max() == 1:
            return None
    return np.arange(len(dataset)) + 1 - lengths
