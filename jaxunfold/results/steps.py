"""The maps from one result to another: scaling, merging, normalising, or any function to first order."""

from __future__ import annotations

from collections import OrderedDict

import equinox as eqx
import jax
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    Float,
    Pytree,
    Scalar,
    Sparse,
    add_diagonal,
    along_last_axis,
    dense,
    diagonal,
    entrywise,
    finite_part,
    ratio,
    times,
    transform_covariance,
    xp,
)
from jaxunfold.results.linearisation import Linearisation

# An empty bin takes this share of the largest one's part in a change.
LEAST_SHARE = 1e-12
# Singular values below this share of the largest are taken for rounding.
RANK_TOLERANCE = 1e-10


class Step(Pytree):
    """The map x -> `matrix @ x`, divided by `total_weights @ x` where those are given, or else by any `divisor`.

    Each bin of x feeds at most one row, and `merges` says whether a row draws on several. The exception is the
    tangent of a user's function, which has a dense matrix and a `shift` that is added.
    """

    matrix: Float[Array | Sparse, "new bin"]
    total_weights: Float[Array, "... bin"] | None = None
    merges: bool = eqx.field(static=True, default=False)
    shift: Float[Array, " new"] | None = None
    divisor: Float[Array, "... 1"] | None = None

    def __call__(self, x: Float[Array, "... bin"]) -> Float[Array, "... new"]:
        mapped = along_last_axis(self.matrix, x) / self.total(x)
        return mapped if self.shift is None else mapped + self.shift

    @property
    def mixes(self) -> bool:
        """Whether a new value depends on several old ones."""
        return self.merges or self.total_weights is not None

    def total(self, x: Float[Array, "... bin"]) -> Scalar:
        if self.total_weights is None:
            return 1.0 if self.divisor is None else self.divisor
        return (x * self.total_weights).sum(axis=-1, keepdims=True)

    def reach(self, sizes: Float[Array, "... bin"]) -> Float[Array, "... new"]:
        """|matrix| @ sizes."""
        return along_last_axis(entrywise(xp.abs, self.matrix), sizes)

    def push(self, at: Float[Array, "... bin"], rows: Float[Array, "... k bin"]) -> Float[Array, "... k new"]:
        """The Jacobian at the spectrum `at`, applied to each of `rows`."""
        pushed = along_last_axis(self.matrix, rows)
        if self.total_weights is not None:
            pushed = pushed - self(at)[..., None, :] * (rows @ self.total_weights[..., None])
        return pushed / xp.expand_dims(self.total(at), -1)

    def pull(self, at: Float[Array, " bin"], rows: Float[Array, "k new"]) -> Float[Array, "k bin"]:
        """`rows` times the Jacobian at `at`."""
        pulled = along_last_axis(self.matrix.T, rows)
        if self.total_weights is None:
            return pulled
        return (pulled - (rows @ self(at))[:, None] * self.total_weights) / self.total(at)

    def transform(self, at: Float[Array, "... bin"], covariance: Array) -> Float[Array, "... new new"]:
        if self.total_weights is None:
            return transform_covariance(self.matrix, covariance) / xp.expand_dims(self.total(at), -1) ** 2
        pushed = self.push(at, self.push(at, finite_part(covariance)).swapaxes(-1, -2))
        # The variance of a bin that holds the whole total is zero, and may round to below that.
        floor = xp.maximum(-diagonal(pushed), 0.0)
        return add_diagonal(pushed, xp.where(xp.isinf(diagonal(covariance)), np.inf, floor))

    def lift(self, at: Float[Array, "... bin"]) -> Float[Array, "... bin new"]:
        """The matrix that spreads a change of each new value over its bins, in proportion to `at`."""
        shares = xp.abs(at) + LEAST_SHARE * xp.abs(at).max(axis=-1, keepdims=True) + TINY
        if self.shift is not None:
            roots = xp.sqrt(shares)[:, None]
            scaled = dense(self.matrix) * roots.T
            per_norm = ratio(1.0, xp.linalg.norm(scaled, axis=1))
            return roots * xp.linalg.pinv(scaled * per_norm[:, None], rtol=RANK_TOLERANCE) * per_norm
        sums = along_last_axis(self.matrix, shares) / self.total(at)
        members = dense(self.matrix).T != 0
        return members * shares[..., None] / xp.where(sums == 0, 1.0, sums)[..., None, :]

    def linearised(self, at: Float[Array, "... bin"], old: Linearisation) -> Linearisation:
        """The record of `self(at)`, from that of `at`. Inside a merged bin the truth is given the shape of `at`."""
        sources, scatter = jax.tree.map(lambda part: self.transform(at, part), (OrderedDict(old.sources), old.scatter))
        shifts = {name: getattr(old, name) for name in ("slopes", "same_sign_shifts", "unresolved_shifts")}
        new = old._replace(
            sources=dict(sources), scatter=scatter, **jax.tree.map(lambda rows: self.push(at, rows), shifts)
        )
        shared = (
            each._replace(shifts=jax.tree.map(lambda rows: self.push(at, rows), each.shifts)) for each in old.shared
        )
        new = new._replace(gain=None if old.gain is None else self.push(at, old.gain.mT).mT, shared=tuple(shared))
        if old.smearing is None or old.offset is None:
            return new
        smearing = self.push(at, old.smearing.mT).mT @ self.lift(at)
        bias = self.push(at, (times(old.smearing, at) + old.offset - at)[..., None, :])[..., 0, :]
        return new._replace(smearing=smearing, offset=self(at) + bias - times(smearing, self(at)))

    def keeps_sign(self, negative: Array) -> Array:
        """Which new values cannot be negative, if only the old ones marked `negative` can."""
        negative_factors = entrywise(lambda entries: 1.0 * (entries < 0), self.matrix).sum(axis=1)
        return (self.reach(1.0 * negative) == 0) & (negative_factors == 0) & (self.shift is None)
