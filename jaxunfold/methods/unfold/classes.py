"""Bins without edges may be classes, in no order. Where the counts tell them all apart, nothing is assumed of them."""

from __future__ import annotations

from jaxunfold._core import Array, Bool, add_diagonal, constant, dense, diagonal, ratio, xp
from jaxunfold.detector import Response

# Below this condition number, plain inversion costs little.
WELL_CONDITIONED = 10.0


def has_classes(response: Response) -> Bool[Array, ""] | bool:
    """Whether the true bins have no edges, and the matrix is well conditioned."""
    reco, true = response.shape
    if reco < true or any(part.widths is not None for part in response.true_bins.species):
        return False
    matrix = dense(response.matrix)
    gram = matrix.T @ matrix
    # A low efficiency confuses no classes, so columns of length 1 are tried too.
    scale = ratio(1.0, diagonal(gram)) ** 0.5
    both = xp.stack([gram, add_diagonal(gram * scale * scale[:, None], scale == 0)])
    squares = xp.linalg.eigvalsh(constant(both))
    return (squares[:, -1] < WELL_CONDITIONED**2 * squares[:, 0]).any()
