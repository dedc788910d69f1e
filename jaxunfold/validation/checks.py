"""Each check of `validate`, with the limits at which it cautions and fails."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxunfold._core import Array, Float, InputError, compiled, diagonal_of, name_bins, ratio
from jaxunfold.detector import Counts, Response, Simulation
from jaxunfold.model import Experiment, Model
from jaxunfold.results import LIMIT_LEVEL, Estimate, chi2_survival, chi_squared
from jaxunfold.validation.analyses import Analysis
from jaxunfold.validation.quality import Quality
from jaxunfold.validation.report import Check, Status
from jaxunfold.validation.stresses import Feature
from jaxunfold.validation.study import Study
from jaxunfold.validation.toys import Case
from jaxunfold.validation.truths import finest, refined, reported, signal

# (caution below, fail below)
MEAN_COVERAGE = (0.62, 0.50)
# A bin that is biased by 1.1 and by 1.5 of its errors covers so often.
WORST_COVERAGE = (0.45, 0.30)
CONVERGED_SHARE = (1.0, 0.99)
P_VALUE = (1e-2, 1e-4)
# Room for the difference between a chi2 and a Poisson likelihood in the bottom-line test.
BOTTOM_LINE_SLACK = 1.2


def _grade(*figures: tuple[float, tuple[float, float]]) -> Status:
    if not all(figure >= fail for figure, (_, fail) in figures):
        return "FAIL"
    return "pass" if all(figure >= caution for figure, (caution, _) in figures) else "caution"


def convergence(studies: dict[str, Study], result: Estimate | None) -> Check:
    if result is not None and not result.converged:
        return Check("convergence", "FAIL", "the fit of the data did not converge")
    failures = sum(study.failures for study in studies.values())
    total = sum(len(study.converged) for study in studies.values())
    status = _grade((1 - failures / total, CONVERGED_SHARE))
    return Check("convergence", status, f"{failures} of {total} toys failed")


def goodness_of_fit(result: Estimate) -> Check:
    if result.record.refolding is None:
        return Check("goodness of fit", "not run", "the method gives no p-value")
    return p_value(result.p_value)


def p_value(chance: Float[Array, ""]) -> Check:
    if np.isnan(chance):
        return Check("goodness of fit", "not run", "the fit leaves no degree of freedom, or failed")
    status = _grade((float(chance), P_VALUE))
    advice = "" if status == "pass" else ": check the response and the background, or smooth less"
    return Check("goodness of fit", status, f"the refolded result has p = {chance:.2g}{advice}")


def coverage(truth: str, study: Study, feature: Feature | None) -> Check:
    name = "coverage" if truth == "nominal" else f"stress: {truth}"
    if not study.converged.any() or not study.measured.any():
        return Check(name, "FAIL", "no toy gave a result")
    covered = np.where(study.measured, study.coverage, np.nan)
    mean = float(np.nanmean(covered))
    worst = int(np.nanargmin(covered))
    status = _grade((mean, MEAN_COVERAGE), (covered[worst], WORST_COVERAGE))
    finding = (
        f"68% intervals cover {mean:.0%} on average and {covered[worst]:.0%} in the worst bin ({worst}), "
        f"which is off by {study.bias_in_errors[worst]:+z.1f} errors; "
        f"95% intervals cover {study.coverage_at(LIMIT_LEVEL)[study.measured].min():.0%} in the worst bin"
    )
    if feature is not None:
        finding = f"the best hidden is {feature.description}: {finding}"
    if status != "pass" and abs(study.bias_in_errors[worst]) > 1:
        finding += ". The errors do not hold this bias: smooth less, or use finer true bins"
    return Check(name, status, finding)


def own_case(
    name: str, analysis: Analysis, model: Model, truth: Array, other: Response | Simulation
) -> tuple[Response, Case]:
    """Another simulation's response, and its spectrum as that folds it, scaled to give as many counts as `truth`."""
    response = model.response
    other = other.response(response.true_bins, response.reco_bins) if isinstance(other, Simulation) else other
    if not isinstance(other, Response) or other.shape != response.shape:
        raise InputError(f"{name} must be a Simulation, or a Response of shape {response.shape}")
    if other.simulated is None:
        raise InputError(f"{name} must know its generated spectrum: build it from events, or give simulated")
    generated = in_bins = other.simulated * signal(response, truth).sum() / signal(other, other.simulated).sum()
    if analysis.bins is not None and analysis.bins is not response.true_bins:
        in_bins = reported(refined(other, generated), finest(other).true_bins, analysis.bins)
    return other, Case(generated, in_bins, signal(other, generated) + model.fold(0 * truth))


def closure(analysis: Analysis, model: Model, truth: Array, independent: Response | Simulation | None) -> Check:
    """Unfold the reco spectrum of another simulation, scaled to the size of the data."""
    if independent is None:
        return Check("closure", "not run", "pass a response from other simulated events as independent")
    independent, case = own_case("independent", analysis, model, truth, independent)
    counts: Array | Counts = case.expected
    if independent.variance is not None and not model.likelihood.signed:
        # A simulation smaller than the data is noisier than they are.
        counts = Counts(counts, np.maximum(counts, independent.variance @ case.truth**2))
    return agreement(analysis.one(counts), case.reported)


def agreement(result: Estimate, truth: Float[Array, " bin"]) -> Check:
    """Of the unfolded `result` of another simulation with its own truth."""
    if not result.converged:
        return Check("closure", "FAIL", "the fit of the independent simulation did not converge")
    pulls = ratio(np.abs(result.values - truth), result.errors)
    worst = int(pulls.argmax())
    chance = min(np.isfinite(result.errors).sum() * chi2_survival(pulls[worst] ** 2, 1), 1.0)
    finding = f"another simulation unfolds to within {pulls[worst]:.1f} errors of its truth (bin {worst})"
    return Check("closure", _grade((chance, P_VALUE)), finding)


def count_variance(model: Model, expected: Float[Array, " reco"]) -> Float[Array, " reco"]:
    """The variance of counts that have this mean."""
    if not model.likelihood.signed:
        return expected + (0.0 if model.off is None else model.off.alpha * model.off.mean)
    return np.asarray(diagonal_of(_count_covariance(model.bare, Experiment.single(model, expected), expected)))


@compiled
def _count_covariance(model: Model, experiment: Experiment, expected: Float[Array, " reco"]) -> Array:
    """That of a likelihood which fixes it, with the parts that are not fitted."""
    misfit = experiment.problem(model).misfit
    covariance = misfit.covariance(expected)
    if (unfitted := misfit.unfitted(expected)) is None:
        return covariance
    return unfitted.T @ unfitted + (covariance if covariance.ndim == 2 else jnp.diag(covariance))


def bottom_line(result: Estimate, model: Model, theory: Case) -> Check:
    """Unfolding must not tell the data from a theory better than the counts themselves do."""
    if result.record.refolding is None or not result.converged:
        return Check("bottom line", "not run", "it needs a converged result that holds its refolded counts")
    residual = result.counts - theory.expected
    covariance = result.refolding.variance
    if not model.likelihood.signed:
        # A bin that the fit leaves all but empty does not rule the theory out.
        covariance = np.maximum(covariance, np.minimum(theory.expected, 1.0))
    elif (full := _count_covariance(model.bare, Experiment.single(model, result.counts), result.expected)).ndim == 2:
        covariance = np.asarray(full)
    folded = ratio(residual**2, covariance).sum() if covariance.ndim == 1 else chi_squared(residual, covariance)[0]
    unfolded = chi_squared(result.values - theory.reported, result.full_covariance)[0]
    finding = f"chi2 to the nominal truth is {folded:.1f} in the counts and {unfolded:.1f} unfolded"
    most = BOTTOM_LINE_SLACK * folded + 1
    if unfolded <= most:
        return Check("bottom line", "pass", finding)
    smeared = result.compare(theory.reported).chi2
    if smeared <= most:
        return Check("bottom line", "caution", f"{finding}, but {smeared:.1f} smeared: test theories with compare")
    return Check("bottom line", "FAIL", f"{finding}: the result claims more than the counts hold")


def separation(quality: Quality, response: Response) -> list[Check]:
    seen = response.efficiency > 0
    purity = quality.purity[seen]
    stability = quality.stability[seen]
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
