"""Each check of `validate`, with the limits at which it cautions and fails."""

from typing import Any

import numpy as np

from jaxunfold._core.arrays import Array, name_bins
from jaxunfold.detector.matrices import ratio
from jaxunfold.detector.measured import Measured
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError
from jaxunfold.model.likelihoods import Gaussian
from jaxunfold.results.comparison import chi_squared, p_value
from jaxunfold.results.refolding import count_covariance
from jaxunfold.validation.analyses import Analysis
from jaxunfold.validation.quality import Quality
from jaxunfold.validation.report import Check, Status
from jaxunfold.validation.stresses import signal
from jaxunfold.validation.study import Study

# (caution below, fail below)
MEAN_COVERAGE = (0.62, 0.50)
WORST_COVERAGE = (0.40, 0.15)
CONVERGED_SHARE = (1.0, 0.99)
P_VALUE = (1e-2, 1e-4)
# Room for the difference between a chi2 and a Poisson likelihood in the bottom-line test.
BOTTOM_LINE_SLACK = 1.2


def _grade(*figures: tuple[float, tuple[float, float]]) -> Status:
    if not all(figure >= fail for figure, (_, fail) in figures):
        return "FAIL"
    return "pass" if all(figure >= caution for figure, (caution, _) in figures) else "caution"


def convergence(studies: dict[str, Study], result: Any) -> Check:
    if not np.all(getattr(result, "converged", True)):
        return Check("convergence", "FAIL", "the fit of the data did not converge")
    failures = sum(study.failures for study in studies.values())
    total = sum(len(study.converged) for study in studies.values())
    status = _grade((1 - failures / total, CONVERGED_SHARE))
    return Check("convergence", status, f"{failures} of {total} toys failed")


def goodness_of_fit(result: Any) -> Check:
    if not hasattr(result, "p_value"):
        return Check("goodness of fit", "not run", "the method gives no p-value")
    if np.isnan(result.p_value):
        return Check("goodness of fit", "not run", "the fit leaves no degree of freedom, or failed")
    status = _grade((result.p_value, P_VALUE))
    advice = "" if status == "pass" else ": check the response and the background, or smooth less"
    return Check("goodness of fit", status, f"the refolded result has p = {result.p_value:.2g}{advice}")


def coverage(truth: str, study: Study) -> Check:
    name = "coverage" if truth == "nominal" else f"stress: {truth}"
    if not study.converged.any() or not study.measured.any():
        return Check(name, "FAIL", "no toy gave a result")
    covered = np.where(study.measured, study.coverage, np.nan)
    mean, worst = float(np.nanmean(covered)), int(np.nanargmin(covered))
    status = _grade((mean, MEAN_COVERAGE), (covered[worst], WORST_COVERAGE))
    finding = (
        f"68% intervals cover {mean:.0%} on average and {covered[worst]:.0%} in the worst bin ({worst}), "
        f"which is off by {study.bias_in_errors[worst]:+z.1f} errors; "
        f"95% intervals cover {study.coverage_at(0.95)[study.measured].mean():.0%}"
    )
    if status != "pass" and abs(study.bias_in_errors[worst]) > 1:
        finding += ". The errors do not hold this bias: smooth less, or use finer true bins"
    return Check(name, status, finding)


def closure(analysis: Analysis, truth: Array, independent: Response | None) -> Check:
    """Unfold the reco spectrum of another simulation, scaled to the size of the data."""
    if independent is None:
        return Check("closure", "not run", "pass a response from other simulated events as independent")
    model = analysis.model
    if not isinstance(independent, Response) or independent.shape != model.response.shape:
        raise InputError(f"independent must be a Response of shape {model.response.shape}")
    if independent.simulated is None:
        raise InputError("independent must know its generated spectrum: build it from events, or give simulated")
    scale = signal(model.response, truth).sum() / signal(independent, independent.simulated).sum()
    generated = scale * independent.simulated
    counts: Any = signal(independent, generated) + model.fold(0 * truth)
    if independent.variance is not None and not isinstance(model.likelihood, Gaussian):
        # A simulation smaller than the data is noisier than they are.
        counts = Measured(counts, np.maximum(counts, independent.variance @ generated**2))
    result = analysis.one(counts)
    if not np.all(getattr(result, "converged", True)):
        return Check("closure", "FAIL", "the fit of the independent simulation did not converge")
    pulls = ratio(abs(result.values - generated), result.errors)
    worst, bins = int(pulls.argmax()), np.isfinite(result.errors).sum()
    chance = min(bins * p_value(pulls[worst] ** 2, 1), 1.0)
    finding = f"another simulation unfolds to within {pulls[worst]:.1f} errors of its truth (bin {worst})"
    return Check("closure", _grade((chance, P_VALUE)), finding)


def bottom_line(result: Any, model: Any, theory: Array) -> Check:
    """Unfolding must not tell the data from a theory better than the counts themselves do."""
    if not hasattr(result, "expected") or not np.all(result.converged):
        return Check("bottom line", "not run", "it needs a converged result that holds its refolded counts")
    predicted, covariance = model.fold(theory), count_covariance(result)
    residual = np.asarray(result.counts) - predicted
    if covariance.ndim == 1:
        if not isinstance(model.likelihood, Gaussian):
            # A bin that the fit leaves all but empty does not rule the theory out.
            covariance = np.maximum(covariance, np.minimum(predicted, 1.0))
        folded = ratio(residual**2, covariance).sum()
    else:
        folded = chi_squared(residual, covariance)[0]
    unfolded = chi_squared(result.values - theory, result.covariance)[0]
    finding = f"chi2 to the nominal truth is {folded:.1f} in the counts and {unfolded:.1f} unfolded"
    most = BOTTOM_LINE_SLACK * folded + 1
    if unfolded <= most:
        return Check("bottom line", "pass", finding)
    smeared = result.compare(theory).chi2
    if smeared <= most:
        return Check("bottom line", "caution", f"{finding}, but {smeared:.1f} smeared: test theories with compare")
    return Check("bottom line", "FAIL", f"{finding}: the result claims more than the counts hold")


def separation(quality: Quality, response: Response) -> list[Check]:
    seen = response.efficiency > 0
    purity, stability = quality.purity[seen], quality.stability[seen]
    found = [
        Check(
            "purity, stability",
            "note",
            f"purity {purity.min():.2f} to {purity.max():.2f}, "
            f"stability {stability.min():.2f} to {stability.max():.2f}",
        ),
        Check(
            "conditioning",
            "note",
            f"condition number {quality.condition:.3g}; the counts fix {quality.modes} of {seen.sum()} "
            "combinations of bins" + (", and the rest comes from the smoothing" if quality.modes < seen.sum() else ""),
        ),
    ]
    if not seen.all():
        found.append(Check("unmeasured bins", "caution", f"no event of true {name_bins(~seen)} is ever detected"))
    return found
