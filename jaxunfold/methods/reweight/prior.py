"""How far the weights may lie from those of the simulation. docs/explanation/unbinned.md has the same formulas."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxunfold._core import TINY, Array, Float, inverse_and_logdet, sandwich
from jaxunfold.methods.reweight.basis import Basis, products, uniform_splines

# The least standard deviation of each kind of mode, in ln(weight). The evidence may raise it to 1.
FLOORS = {"trends": 0.3, "waves": 0.03, "products": 0.03, "splines": 0.0, "hidden": 0.01}
# A single spline is allowed for at so many times its Poisson error, though the data show nothing there.
SPLINE_FLOOR = 1.2
# It grows only if it explains so many times what noise would, since many are tried.
SPLINE_THRESHOLD = 3.0
# It shares its evidence with the splines within so many knots.
NEIGHBOURS = 1.0
UPDATES = 6
# The errors allow for so many times the amplitudes that the evidence gives.
CAUTION = 2.0


class Kernels(NamedTuple):
    """Independent modes of the true functions, and then of the reco functions, which stand for hidden variables.

    Attributes:
        floors: the least variance of each mode.
        single: 1 where a mode is a single spline, and in its row.
        pooling: how much of its evidence each mode shares with each other.
    """

    true: Float[Array, "parameter mode"]
    hidden: Float[Array, "moment hidden"]
    floors: Float[Array, " all"]
    single: Float[Array, "parameter all"]
    pooling: Float[Array, "all all"]

    @classmethod
    def of(cls, true: Basis, reco: Basis) -> Kernels:
        own, others = (_modes(len(each.centre), each.splines, each.degree, float(each.reach)) for each in (true, reco))
        modes = own | {"hidden": np.hstack([others["waves"], others["products"]])}
        kinds = np.repeat(list(modes), [each.shape[1] for each in modes.values()])
        columns = np.hstack(list(own.values()))
        single = np.pad(columns, ((0, 0), (0, len(kinds) - columns.shape[1]))) * (kinds == "splines")
        place = np.cumsum(kinds == "splines") - 1.0
        place += place // true.splines * 100 * NEIGHBOURS
        near = np.exp(-0.5 * np.minimum(np.subtract.outer(place, place) / NEIGHBOURS, 10) ** 2)
        pooling = np.equal.outer(kinds, kinds) * np.where(kinds == "splines", near * (near > 1e-9), 1.0)
        return cls(columns, modes["hidden"], np.array([FLOORS[kind] for kind in kinds]) ** 2, single, pooling)

    def variances(
        self, folded: Float[Array, "moment all"], noise: Array, excess: Array, events: Float[Array, " parameter"]
    ) -> Float[Array, " all"]:
        """MacKay's rule for the greatest evidence, from the floors upwards.

        Args:
            folded: what each mode does to the moments.
            noise, excess: the covariance of the moments, and how far they lie from the simulation's.
            events: how many lie under each true function.
        """
        is_single = self.single.sum(axis=0)
        floors = self.floors + SPLINE_FLOOR**2 / (jnp.maximum(events, 0) + 10) @ self.single

        def update(_: int, variances: Array) -> Array:
            weighted = inverse_and_logdet(noise + sandwich(folded, variances))[0] @ folded
            seen = self.pooling @ (variances * (excess @ weighted) ** 2)
            expected = self.pooling @ (variances * (folded * weighted).sum(axis=0)) * SPLINE_THRESHOLD**is_single
            return jnp.clip(variances * seen / (expected + TINY), floors, 1.0)

        return lax.fori_loop(0, UPDATES, update, floors)


@functools.lru_cache(8)
def _modes(variables: int, splines: int, degree: int, reach: float) -> dict[str, np.ndarray]:
    """By kind, [function, mode]. Waves and products fall as one over their frequency and their degree."""
    scores = np.linspace(-reach, reach, 8 * splines)
    design = np.asarray(uniform_splines(scores, np.array(reach), splines)).T
    trends = np.linalg.lstsq(design, np.column_stack([scores**0, scores, scores**2 / 3]))[0]
    frequencies = np.arange(1, splines)
    waves = np.cos(np.pi * np.outer(np.arange(splines) + 0.5, frequencies) / splines) * 2 / np.hypot(3, frequencies)
    degrees = products(variables, degree)[:, 1::2].sum(axis=1)
    single = {"trends": trends, "waves": waves, "splines": np.eye(splines)}
    modes = {kind: np.pad(np.kron(np.eye(variables), own), ((0, len(degrees)), (0, 0))) for kind, own in single.items()}
    return modes | {"products": np.pad(np.diag(2 / degrees), ((variables * splines, 0), (0, 0)))}
