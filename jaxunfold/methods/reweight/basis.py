"""Smooth functions of several variables, which stand in for bins."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from statistics import NormalDist

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import Array, Float, Pytree, is_traced, ratio, symmetric_power, xp

# Quantiles at which the normal score of a variable is tabulated.
QUANTILES = 33
# So many events lie beyond each end of the splines, which are flat there.
TAIL_EVENTS = 10
# Beyond this normal score the knots thin out, as the events do.
CORE = 2.5
# Decorrelating stretches no direction by more than the inverse root of this.
LEAST_VARIANCE = 0.01
# The work for each event grows with the square of the functions, so their numbers are bounded.
MOST_SPLINES = 240
MOST_PRODUCTS = 240
MOST_DEGREE = 10
# From so many simulated events on, chunks are multiplied in single precision, which halves the time.
MANY_EVENTS = 2**15


class Basis(Pytree):
    """Cubic B-splines in the normal score of each variable, then products of two polynomials in decorrelated scores.

    Attributes:
        quantiles, scores: the table from each variable to its normal score.
        reach: the score at which the splines end.
        centre, decorrelation: the decorrelated scores are `decorrelation` @ (scores - `centre`).
        splines: for each variable.
        degree: the highest of a product.
        dtype: of the functions' values.
    """

    quantiles: Float[Array, "variable quantile"]
    scores: Float[Array, "variable quantile"]
    reach: Float[Array, ""]
    centre: Float[Array, " variable"]
    decorrelation: Float[Array, "variable variable"]
    splines: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)
    dtype: str = eqx.field(static=True)

    @classmethod
    def of(cls, columns: Sequence[Array], weights: Float[Array, " event"], events: int) -> Basis:
        """For variables that are distributed as these `columns` are, and as finely as so many `events` can fill."""
        # Samples of nearly the same size get the same shape, and so share their compiled code.
        events = 1 << max(events, 64).bit_length() - 1
        count = len(columns)
        reach = -NormalDist().inv_cdf(TAIL_EVENTS / max(min(events, len(weights)), 64))
        levels = np.vectorize(NormalDist().cdf)(np.linspace(-reach, reach, QUANTILES))
        shares = xp.abs(weights) / xp.abs(weights).sum()
        quantiles = xp.stack([_quantiles(column, shares, levels) for column in columns])
        # A value that many events share gets the score of their middle.
        tied = quantiles[:, :, None] == quantiles[:, None]
        scores = xp.interp(tied @ levels / tied.sum(axis=2), levels, np.linspace(-reach, reach, QUANTILES))
        own = xp.stack(
            [xp.interp(xp.nan_to_num(x), *table) for x, *table in zip(columns, quantiles, scores, strict=True)]
        )
        centre = own @ shares
        covariance = (own * shares) @ own.T - xp.outer(centre, centre) + LEAST_VARIANCE * np.eye(count)
        splines = int(np.clip(2.2 * events ** (1 / 3) / count**0.5, 8, min(64, max(8, MOST_SPLINES // count))))
        room = min(0.7 * events**0.5, MOST_PRODUCTS)
        degree = max(k for k in range(2, MOST_DEGREE + 1) if k == 2 or len(products(count, k)) <= room)
        dtype = "float32" if len(weights) >= MANY_EVENTS else "float64"
        return cls(
            quantiles, scores, np.array(reach), centre, symmetric_power(covariance, -0.5), splines, degree, dtype
        )

    @property
    def size(self) -> int:
        return len(self.centre) * self.splines + len(products(len(self.centre), self.degree))

    @property
    def one(self) -> Float[np.ndarray, " function"]:
        """The coefficients of the constant 1."""
        return 1.0 * (np.arange(self.size) < self.splines)

    def normal_scores(self, columns: Sequence[Array]) -> Float[Array, "variable event"]:
        if not is_traced(columns, self):
            return np.stack(list(map(np.interp, np.nan_to_num(columns), self.quantiles, self.scores)))
        # A sum of ramps needs no search, and so runs in vector lanes.
        slopes = ratio(1.0, xp.diff(self.quantiles))[..., None]
        ramps = xp.clip((xp.nan_to_num(xp.stack(columns))[:, None] - self.quantiles[:, :-1, None]) * slopes, 0, 1)
        return self.scores[:, :1] + (xp.diff(self.scores)[..., None] * ramps).sum(axis=1)

    def decorrelated(self, scores: Float[Array, "variable event"]) -> Float[Array, "variable event"]:
        return self.decorrelation @ (scores - self.centre[:, None])

    def __call__(self, columns: Sequence[Array]) -> Float[Array, "function event"]:
        scores = self.normal_scores(columns)
        decorrelated, reach, means = (
            each.astype(self.dtype) for each in (self.decorrelated(scores), self.reach, _normal_means(self.degree))
        )
        single = uniform_splines(scores.astype(self.dtype), reach, self.splines).reshape(-1, scores.shape[1])
        factors = (polynomials(decorrelated, self.degree) - means[:, None, None]).reshape(-1, scores.shape[1])
        first, low, second, high = products(len(scores), self.degree).T
        # Picking rows by a matrix product, and joining finished arrays, both run in vector lanes.
        rows = np.eye(len(factors), dtype=self.dtype)
        left, right = (exactly(rows[k * len(scores) + i], factors) for i, k in ((first, low), (second, high)))
        return jnp.concatenate(lax.optimization_barrier([single, left * right]))


def exactly(left: Array, right: Array) -> Array:
    """The matrix product, which a GPU would otherwise round to three digits in single precision."""
    return jnp.matmul(left, right, precision="highest")


def inner(functions: Float[Array, "row event"], others: Float[Array, "other event"]) -> Float[Array, "row other"]:
    """A sum over the events of one chunk, in the precision of the `functions`. Chunks add up in double precision."""
    return exactly(functions, others.astype(functions.dtype).T).astype(float)


def _quantiles(column: Array, shares: Float[Array, " event"], levels: np.ndarray) -> Float[Array, " quantile"]:
    """Events without a share are sorted last, where no level reaches."""
    column = xp.where(shares > 0, column, xp.where(shares > 0, column, -np.inf).max())
    order = xp.argsort(column)
    return xp.interp(levels, xp.cumsum(shares[order]) - shares[order] / 2, column[order])


def _squashed(scores: Array) -> Array:
    return scores / xp.sqrt(scores**2 + CORE**2)


def uniform_splines(scores: Float[Array, "... event"], reach: Array, count: int) -> Float[Array, "... spline event"]:
    """Cubic B-splines on evenly spaced knots, for which the recursion has a closed form."""
    place = (_squashed(scores) / _squashed(reach) + 1) * (count - 3) / 2 + 1
    distance = xp.abs(place[..., None, :] - np.arange(count, dtype=scores.dtype)[:, None])
    return (xp.maximum(2 - distance, 0) ** 3 - 4 * xp.maximum(1 - distance, 0) ** 3) / 6


def polynomials(scores: Array, count: int) -> Float[Array, "degree ..."]:
    """1, the score, and then Chebyshev's polynomials of the squashed score, which stay bounded in the tails."""
    x = _squashed(scores)
    chebyshev = [1 + 0 * x, x]
    while len(chebyshev) < count:
        chebyshev.append(2 * x * chebyshev[-1] - chebyshev[-2])
    return xp.stack([chebyshev[0], xp.clip(scores, -4, 4) / 1.5, *(1.5 * each for each in chebyshev[2:])])


@functools.cache
def _normal_means(count: int) -> Float[np.ndarray, " degree"]:
    """Without these, a product hardly changes the distribution of one variable alone. The constant stays."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    return np.asarray(polynomials(nodes, count)) @ weights / weights.sum() * (np.arange(count) > 0)


@functools.cache
def products(variables: int, degree: int) -> np.ndarray:
    """Rows of a variable and its degree, and another and its degree. One variable needs only its splines."""
    pairs = itertools.combinations(range(variables), 2)
    rows = [(i, a, j, b) for i, j in pairs for a in range(1, degree) for b in range(1, degree + 1 - a)]
    alone = [(i, a, i, 0) for i in range(variables) for a in range(2, degree)] * (variables > 1)
    return np.array(rows + alone, int).reshape(-1, 4)
