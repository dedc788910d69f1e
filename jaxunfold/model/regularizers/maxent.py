"""The entropy penalty."""

from __future__ import annotations

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, ArrayLike, as_floats, jit_for_users, replace, xp
from jaxunfold.model.regularizers.base import LEAST_OFFSET, PenalisedBins, Regularizer
from jaxunfold.model.regularizers.differences import relative_widths


class MaxEnt(Regularizer):
    r"""An entropy penalty, which pulls the shape of the spectrum towards a reference and leaves its total free.

    $$
    \mathrm{penalty} = \alpha \sum_j q_j \ln \frac{q_j}{r_j}
    $$

    Here q and r are the spectrum and the `reference`, each normalised to a sum of 1 within each species. It is the
    penalty of Gaponenko, arXiv:1906.07918.

    Args:
        alpha: the strength, so a larger alpha smooths more.
        reference: positive numbers, one per true bin. By default the density is flat, in ln x on logarithmic edges.

    Examples:
        >>> penalty = ju.MaxEnt(alpha=10.0, reference=[1, 2])
        >>> print(penalty([100, 200]).round(2), penalty([200, 100]).round(2))
        0.0 2.31
    """

    alpha: Array
    reference: Array | None
    shares: tuple[Array, ...]

    strength: ClassVar[str | None] = "alpha"
    scale_free: ClassVar[bool] = True
    l_curve_label: ClassVar[str] = "-ln(entropy)"
    knee_on_l_curve: ClassVar[bool] = False

    def __init__(self, alpha: ArrayLike, reference: ArrayLike | None = None):
        self.alpha = as_floats("alpha", alpha, (), nonnegative=True)
        self.reference = None if reference is None else as_floats("reference", reference, positive=True).ravel()
        self.shares = ()

    def bind(self, cells: PenalisedBins) -> Self:
        given = self.reference
        reference = relative_widths(cells.bins) if given is None else cells.pick("reference", given)
        ends = np.cumsum([part.size for part in cells.bins.species])
        parts = xp.split(reference, ends[:-1])
        return replace(self, shares=tuple(part / part.sum() for part in parts))

    def rank(self, size: int) -> int:
        return size - len(self.shares)

    @property
    def unseen(self) -> int:
        return 1

    @property
    def offset(self) -> float:
        return LEAST_OFFSET

    def l_curve_height(self, roughness: Array) -> Array:
        return -xp.log(-sum(share @ xp.log(share) for share in self.shares) - roughness)

    def _by_species(self, f: Array) -> list[jax.Array]:
        return jnp.split(f + LEAST_OFFSET, np.cumsum([len(share) for share in self.shares])[:-1])

    def penalty(self, f: Array) -> Array:
        return self.alpha * sum(map(_divergence, self._by_species(f), self.shares))

    def diagonal_at(self, x: Array) -> Array:
        return self.alpha * jnp.concatenate([part / part.sum() for part in self._by_species(self.spectrum_at(x))])


@jax.custom_jvp
def _divergence(f: Array, shares: Array) -> Array:
    ratio = f / (f.sum() * shares)
    # Terms that vanish with their slope at ratio = 1 keep the digits of a tiny divergence.
    return shares @ (ratio * jnp.log(ratio) - (ratio - 1))


@_divergence.defjvp
def _divergence_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The closed form, whose own derivative is far shorter than autodiff's."""
    f, shares = primals
    divergence = _divergence(f, shares)
    ratio = f / (f.sum() * shares)
    return divergence, (jnp.log(ratio) - divergence) / f.sum() @ tangents[0] + (1 - ratio) @ tangents[1]


@jit_for_users
def maxent_penalty(f: ArrayLike, alpha: ArrayLike, reference: ArrayLike | None = None) -> Array:
    """The penalty of `MaxEnt` on equal bins, as a function of arrays.

    Args:
        f: the true events in each bin.
        alpha: the strength.
        reference: the shape that costs nothing; flat by default.

    Examples:
        With all events in one of two bins, the penalty is alpha ln 2.

        >>> print(f"{ju.model.maxent_penalty([100, 0], alpha=1.0):.3f}")
        0.693
    """
    return MaxEnt(alpha, reference)(f)
