"""Testing a theory against a result."""

import equinox as eqx
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, as_floats, is_traced, namespace
from jaxunfold._core.display import Displayed
from jaxunfold._core.pytree import Pytree
from jaxunfold.errors import InputError, warn
from jaxunfold.results.derived import Derived, propagated, times
from jaxunfold.results.estimate import Estimate, add_variance, finite_part, variances

# Eigenvalues of the correlation matrix below this share of the largest are taken for rounding.
_RANK_TOLERANCE = 1e-9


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


def compare(result: Estimate, theory: ArrayLike, smear: bool, fitted_parameters: int) -> Comparison:
    """See `Estimate.compare`."""
    if result.covariance is None:
        raise InputError("this result is too large to hold a covariance: rebin or project it first")
    theory = as_floats("theory", theory)
    if theory.shape == getattr(result.bins, "shape", None):
        theory = theory.ravel()
    expected = as_floats("theory", theory, result.values.shape[-1:])
    if isinstance(result, Derived) and result.step.total_weights is not None:
        expected = result.step(expected)
    offset = getattr(result, "smearing_offset", None) if smear else None
    covariance, theory = result.covariance, expected
    if offset is not None:
        # The smeared theory has the bias of the result, so only the scatter of repeated experiments is left.
        expected = times(result.smearing, expected) + offset  # type: ignore[attr-defined]
        covariance = result.residual_covariance() if isinstance(result, Derived) else propagated(result)
    # A bin held at zero responds to nothing, and its error is the size of one event: it gets Pearson's chi2.
    xp, at_zero = namespace(result, theory), getattr(result, "at_zero", False) & (result.values == 0)
    expected = xp.where(at_zero, theory, expected)
    covariance = add_variance(covariance, xp.where(at_zero, abs(theory) * finite_part(result.errors), 0.0))
    measured = variances(result.covariance) != np.inf
    chi2, rank, untested = chi_squared(result.values - expected, covariance, measured)
    if offset is None and not is_traced(untested) and np.any(untested > 0.1):
        warn("chi2 ignores that the theory breaks an exact constraint of the result, such as its total")
    converged = getattr(result, "converged", True)
    if not is_traced(converged) and not np.all(converged):
        warn("the result comes from a failed fit, so the comparison means nothing")
    ndof = rank - fitted_parameters
    if not is_traced(ndof) and np.any((ndof < 1) & np.isfinite(chi2)):
        raise InputError(f"no degree of freedom is left: the result has {np.min(rank)} independent values")
    return Comparison(chi2, ndof, p_value(chi2, ndof), expected, offset is not None)


def chi_squared(residual: Array, covariance: Array, measured: Array = True) -> tuple[Array, Array, Array]:
    """Chi2, its degrees of freedom, and the largest residual (in errors) that a singular covariance hides."""
    xp = namespace(residual, covariance)
    variance = variances(covariance)
    usable = measured & (variance > 0) & (variance < np.inf)
    weights = xp.where(usable, xp.where(usable, variance, 1.0) ** -0.5, 0.0)
    broken = xp.isnan(covariance).any(axis=(-2, -1))
    correlation = xp.nan_to_num(finite_part(covariance)) * weights[..., None] * weights[..., None, :]
    inverse = xp.linalg.pinv(correlation, rtol=_RANK_TOLERANCE, hermitian=True)
    pulls = xp.where(usable, residual, 0.0) * weights
    solved = times(inverse, pulls)
    rank = xp.rint((inverse * correlation).sum(axis=(-2, -1))).astype(int)
    chi2 = xp.where(broken, np.nan, (pulls * solved).sum(axis=-1))[()]
    return chi2, rank, abs(pulls - times(correlation, solved)).max(axis=-1)


def p_value(chi2: Array, ndof: Array) -> Array:
    if is_traced(chi2, ndof):
        from jax.scipy.special import gammaincc
    else:
        from scipy.special import gammaincc  # type: ignore[no-redef]
    return gammaincc(ndof / 2, chi2 / 2)
