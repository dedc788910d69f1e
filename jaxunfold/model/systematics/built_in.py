"""The nuisances that a response brings along."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Float, Matrix, is_traced
from jaxunfold.detector import Response, combined
from jaxunfold.model.systematics.effects import Change, Effect
from jaxunfold.model.systematics.priors import STANDARD
from jaxunfold.model.systematics.systematic import Systematic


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


def built_in_systematics(response: Response, sides: bool) -> list[Systematic]:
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
