"""Testing a theory against a result."""

from __future__ import annotations

from typing import TYPE_CHECKING

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, namespace
from jaxunfold._core.display import Displayed
from jaxunfold._core.linalg import times
from jaxunfold._core.pytree import Pytree
from jaxunfold.detector.binning import Numbered
from jaxunfold.detector.measured import CountsLike, as_measured
from jaxunfold.errors import InputError, warn
from jaxunfold.results.covariances import add_variance, finite_part, variances
from jaxunfold.results.goodness import chi2_survival

if TYPE_CHECKING:
    from jaxunfold.results.estimate import Estimate

# Eigenvalues of the correlation matrix below this share of the largest are taken for rounding.
RANK_TOLERANCE = 1e-9


class Comparison(Displayed, Pytree):
    """`expected` is what the values were compared with: the theory, `smeared` if that was possible."""

    chi2: Array
    ndof: Array
    p_value: Array
    expected: Array
    smeared: bool = eqx.field(static=True)

    def summary(self) -> dict[str, str]:
        return {
            "chi2 / ndof": f"{self.chi2:.4g} / {self.ndof}",
            "p-value": f"{self.p_value:.3g}",
            "theory": "smeared as the data were" if self.smeared else "as given",
        }


def compare(
    result: Estimate, theory: CountsLike, covariance: ArrayLike | None, smear: bool, fitted_parameters: int
) -> Comparison:
    """See `Estimate.compare`."""
    if result.record.intervals is not None and result.record.intervals.covariance() is not None:
        raise InputError("strict bounds have no covariance, so no chi2: see whether the theory lies inside interval()")
    size = result.values.shape[-1]
    measured = variances(result.full_covariance) != np.inf
    given = as_measured("theory", theory, result.bins or Numbered(size)).counts
    own = None if covariance is None else _theory_covariance(covariance, size)
    if (step := result.normalisation) is not None:
        own = None if own is None else step.transform(given, own)
        given = step(given)
    expected = given
    total = result.full_covariance
    smearing = result.smearing if smear else None
    xp = namespace(result, given, own)
    held = result.at_zero & (result.values == 0)
    if smearing is not None and result.smearing_offset is not None:
        # The smeared theory has the bias of the result, so only the scatter of repeated experiments is left.
        expected = times(smearing, given) + result.smearing_offset
        total = result.comparison_covariance()
        own = None if own is None else smearing @ own @ smearing.swapaxes(-1, -2)
        held = held & (variances(smearing) == 0)
    # A bin held at zero responds to nothing, and its error is the size of one event: it gets Pearson's chi2.
    expected = xp.where(held, given, expected)
    total = add_variance(total, xp.where(held, abs(given) * finite_part(result.errors), 0.0))
    chi2, rank, untested = chi_squared(result.values - expected, total if own is None else total + own, measured)
    ndof = rank - fitted_parameters
    if xp is np:
        if smearing is None and np.any(untested > 0.1):
            warn("chi2 ignores that the theory breaks an exact constraint of the result, such as its total")
        if not np.all(result.converged):
            warn("the result comes from a failed fit, so the comparison means nothing")
        if np.any((ndof < 1) & np.isfinite(chi2)):
            raise InputError(f"no degree of freedom is left: the result has {np.min(rank)} independent values")
    return Comparison(chi2, ndof, chi2_survival(chi2, ndof), expected, smearing is not None)


def _theory_covariance(covariance: ArrayLike, size: int) -> Float[Array, "bin bin"]:
    matrix = as_floats("the theory's covariance", covariance)
    if matrix.shape not in ((size,), (size, size)):
        raise InputError(f"the theory's covariance must have shape ({size},) or ({size}, {size}), not {matrix.shape}")
    matrix = namespace(matrix).diag(matrix) if matrix.ndim == 1 else matrix
    if not is_traced(matrix):
        scales = np.sqrt(abs(np.diagonal(matrix))) + 1e-300
        correlation = matrix / scales / scales[:, None]
        # Published matrices are rounded to about three digits.
        if not np.allclose(correlation, correlation.T, atol=1e-3) or np.linalg.eigvalsh(correlation)[0] < -1e-2:
            raise InputError("the theory's covariance must be symmetric and positive semidefinite")
    return matrix


def chi_squared(
    residual: Float[Array, "... bin"],
    covariance: Float[Array, "... bin bin"],
    measured: Bool[Array, "... bin"] | bool = True,
) -> tuple[Array, Array, Array]:
    """Chi2, its degrees of freedom, and the largest residual (in errors) that a singular covariance hides."""
    xp = namespace(residual, covariance)
    variance = variances(covariance)
    usable = measured & (variance > 0) & (variance < np.inf)
    weights = xp.where(usable, xp.where(usable, variance, 1.0) ** -0.5, 0.0)
    broken = xp.isnan(covariance).any(axis=(-2, -1))
    correlation = xp.nan_to_num(finite_part(covariance)) * weights[..., None] * weights[..., None, :]
    inverse = xp.linalg.pinv(correlation, rtol=RANK_TOLERANCE, hermitian=True)
    pulls = xp.where(usable, residual, 0.0) * weights
    solved = times(inverse, pulls)
    rank = xp.rint((inverse * correlation).sum(axis=(-2, -1))).astype(int)
    chi2 = xp.where(broken, np.nan, (pulls * solved).sum(axis=-1))[()]
    return chi2, rank, abs(pulls - times(correlation, solved)).max(axis=-1)
