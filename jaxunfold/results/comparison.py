"""Testing a theory against a result."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import numpy as np

from jaxunfold._core import (
    TINY,
    Array,
    ArrayLike,
    Displayed,
    Float,
    InputError,
    Pytree,
    add_diagonal,
    as_floats,
    constant,
    diagonal,
    finite_part,
    is_traced,
    times,
    warn,
    xp,
)
from jaxunfold.detector import CountsLike, Numbered, as_measured
from jaxunfold.results.goodness import chi2_survival
from jaxunfold.results.operations import lacks_value

if TYPE_CHECKING:
    from jaxunfold.results.estimate import Estimate

# Eigenvalues of the correlation matrix below this share of the largest are taken for rounding.
RANK_TOLERANCE = 1e-9


class Comparison(Displayed, Pytree):
    """The outcome of `Estimate.compare`. For a batch, each number has a leading axis.

    Attributes:
        chi2: the chi2 between the values and `expected`.
        ndof: its degrees of freedom.
        p_value: the chance of a larger chi2 if the theory is right.
        expected: what the values were compared with: the theory, normalised and smeared where the result was.
        smeared: whether the theory was smeared.

    Examples:
        >>> result = ju.Estimate(np.array([100.0, 200.0]), np.diag([9.0, 16.0]), ju.Grid([0, 1, 3]), "given")
        >>> print(result.compare([103, 196]))
        Comparison
          chi2 / ndof  2 / 2
          p-value      0.368
          theory       as given
    """

    chi2: Array
    ndof: Array
    p_value: Array
    expected: Array
    smeared: bool = eqx.field(static=True)

    def summary(self) -> dict[str, str]:
        if np.ndim(self.chi2):
            return {"p-value of each row": np.array2string(np.asarray(self.p_value), precision=3, threshold=12)}
        return {
            "chi2 / ndof": f"{self.chi2:.4g} / {self.ndof}",
            "p-value": f"{self.p_value:.3g}",
            "theory": "smeared as the data were" if self.smeared else "as given",
        }


class Recipe(NamedTuple):
    """All that the chi2 of a theory t with the covariance T needs, besides the values:

    r = values - `smearing` t - `offset`, with the covariance `covariance` + diag(`poisson` |t|) + S T S'.

    A bin held at zero responds to nothing, so it meets the theory as it is, and gets Pearson's chi2: `poisson` is the
    size of one event there, and zero elsewhere. An unmeasured bin has an infinite variance.
    """

    smearing: Float[Array, "... bin bin"]
    offset: Float[Array, "... bin"]
    covariance: Float[Array, "... bin bin"]
    poisson: Float[Array, "... bin"]
    smeared: bool

    @classmethod
    def of(cls, result: Estimate, smear: bool = True) -> Recipe:
        if result.is_strict:
            raise InputError("strict bounds have no covariance, so no chi2: see whether the theory lies in interval()")
        left_out = xp.where((result.errors == np.inf) | lacks_value(result), np.inf, 0.0)
        identity = np.eye(result.values.shape[-1])
        held = result.at_zero & (result.values == 0)
        one_event = finite_part(result.errors)
        smearing = result.smearing if smear else None
        if smearing is None or (offset := result.smearing_offset) is None:
            return cls(identity, 0 * one_event, add_diagonal(result.full_covariance, left_out), held * one_event, False)
        held = held & (diagonal(smearing) == 0)
        # The smeared theory has the bias of the result, so only the scatter of repeated experiments is left.
        covariance = add_diagonal(result.comparison_covariance(), left_out)
        smearing = xp.where(held[..., None], identity, smearing)
        return cls(smearing, xp.where(held, 0.0, offset), covariance, held * one_event, True)


def compare(
    result: Estimate, theory: CountsLike, covariance: ArrayLike | None, smear: bool, fitted_parameters: int
) -> Comparison:
    """See `Estimate.compare`."""
    recipe = Recipe.of(result, smear)
    size = result.values.shape[-1]
    if hasattr(theory, "unit") or hasattr(theory, "units"):
        theory = as_floats("theory", theory, unit=result.unit or None)
    predicted = as_measured("theory", theory, result.bins or Numbered(size), predicted=True)
    given = predicted.counts
    if covariance is None and predicted.variance is not None:
        # A histogram that was filled once in each bin, with the value as the weight, holds no statistics.
        covariance = xp.where(xp.allclose(predicted.variance, given**2, rtol=1e-5, atol=0), 0.0, predicted.variance)
    own = None if covariance is None else _theory_covariance(covariance, size)
    if (step := result.normalisation) is not None:
        own = None if own is None else step.transform(given, own)
        given = step(given)
    expected = times(recipe.smearing, given) + recipe.offset
    total = add_diagonal(recipe.covariance, recipe.poisson * xp.abs(given))
    if own is not None:
        total = total + recipe.smearing @ own @ recipe.smearing.mT
    chi2, rank, untested = chi_squared(result.values - expected, total)
    ndof = rank - fitted_parameters
    if not is_traced(chi2):
        if not recipe.smeared and np.any(untested > 0.1):
            warn("chi2 ignores that the theory breaks an exact constraint of the result, such as its total")
        if not np.all(result.converged):
            warn("the result comes from a failed fit, so the comparison means nothing")
        if np.any((ndof < 1) & np.isfinite(chi2)):
            raise InputError(f"no degree of freedom is left: the result has {np.min(rank)} independent values")
    return Comparison(chi2, ndof, chi2_survival(chi2, ndof), expected, recipe.smeared)


def _theory_covariance(covariance: ArrayLike, size: int) -> Float[Array, "bin bin"]:
    matrix = as_floats("the theory's covariance", covariance)
    if matrix.shape not in ((size,), (size, size)):
        raise InputError(f"the theory's covariance must have shape ({size},) or ({size}, {size}), not {matrix.shape}")
    matrix = xp.diag(matrix) if matrix.ndim == 1 else matrix
    if not is_traced(matrix):
        scales = np.sqrt(abs(np.diagonal(matrix))) + TINY
        correlation = matrix / scales / scales[:, None]
        # Published matrices are rounded to about three digits.
        if not np.allclose(correlation, correlation.T, atol=1e-3) or np.linalg.eigvalsh(correlation)[0] < -1e-2:
            raise InputError("the theory's covariance must be symmetric and positive semidefinite")
    return matrix


def chi_squared(
    residual: Float[Array, "... bin"], covariance: Float[Array, "... bin bin"]
) -> tuple[Array, Array, Array]:
    """Chi2, its degrees of freedom, and the largest residual (in errors) that a singular covariance hides."""
    variance = diagonal(covariance)
    usable = (variance > 0) & (variance < np.inf)
    weights = xp.where(usable, xp.where(usable, variance, 1.0) ** -0.5, 0.0)
    broken = xp.isnan(covariance).any(axis=(-2, -1))
    correlation = xp.nan_to_num(finite_part(covariance)) * weights[..., None] * weights[..., None, :]
    inverse = xp.linalg.pinv(constant(correlation), rtol=RANK_TOLERANCE, hermitian=True)
    pulls = xp.where(usable, residual, 0.0) * weights
    # The derivative of pinv loses its digits. A step of refinement, and a chi2 that is stationary, need none.
    solved = times(inverse, pulls)
    solved = solved + times(inverse, pulls - times(correlation, solved))
    rank = xp.rint((inverse * correlation).sum(axis=(-2, -1))).astype(int)
    chi2 = xp.where(broken, np.nan, ((2 * pulls - times(correlation, solved)) * solved).sum(axis=-1))[()]
    return chi2, rank, abs(pulls - times(correlation, solved)).max(axis=-1)
