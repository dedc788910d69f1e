"""The default unfolding, which has nothing to tune."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxunfold._core.arrays import Array, ArrayLike, is_traced, memoized, name_bins, replace, require_x64
from jaxunfold._core.sparse import dense
from jaxunfold.detector.binning import Grid, as_binning
from jaxunfold.detector.response import Response
from jaxunfold.errors import InputError, warn
from jaxunfold.methods.unfold import smoothness
from jaxunfold.methods.unfold.averaging import Average, Averager
from jaxunfold.methods.unfold.components import Common, Components, fit_components
from jaxunfold.methods.unfold.unfolding import Unfolding
from jaxunfold.methods.unfold.wide_bins import Borders, subdivided
from jaxunfold.model.likelihoods import Likelihood
from jaxunfold.model.model import POISSON, Model
from jaxunfold.model.systematics.systematic import Systematic
from jaxunfold.model.trial import Trial
from jaxunfold.results.estimate import Estimate
from jaxunfold.solver.batching import Progress, cores, map_batched

MOST_TRUE_BINS, MOST_CELLS = 2_000, 10_000_000
# How many numbers the fits of one batch of toys may hold before they are averaged.
BATCH_FLOATS = 2**23


def unfold(
    response: Response,
    counts: Any,
    background: Any = None,
    systematics: Systematic | Sequence[Systematic] = (),
    *,
    likelihood: Likelihood = POISSON,
    bins: Any = None,
) -> Unfolding:
    """The true spectrum, with intervals that include the doubt about how smooth it is.

    The counts are fitted under about a hundred smoothness priors, which are averaged with their evidence
    as the weight. A response made from events is fitted on finer true bins than it reports on.

    Args:
        counts: per reco bin: an array, a histogram, or what `response.count` returns.
        background: expected counts per reco bin, or an `OffRegion`.
        systematics: any number of `Systematic`.
        likelihood: `Poisson()` or `Gaussian(covariance)`.
        bins: edges to report on, chosen from the response's true edges.
    """
    plan = _Plan(response, counts, background, systematics, likelihood, bins)
    trial = Trial.single(plan.model, counts)
    components, common = jax.tree.map(np.asarray, fit_components(plan.shared, trial))
    result = plan.result(trial, plan.average(components, common, trial.measured.counts), common.events)
    if result.unmeasured.any():
        warn(
            f"true {name_bins(result.unmeasured)} unmeasured: the response's column is zero, so only the priors fill it"
        )
    if plan.bins is None and (alike := _alike(response)).any():
        warn(f"the data cannot tell true {name_bins(alike)} apart, so only the priors do: merge them")
    if result.converged:
        result.goodness.warn_if_poor()
    else:
        warn(
            f"the unfolding failed: the fit found no minimum under {result.failures} of "
            f"{len(result.weights)} priors. Check that the response, the background and the systematics "
            "can produce these counts"
        )
    return result


def unfold_each(
    response: Response,
    counts: ArrayLike,
    background: Any = None,
    systematics: Systematic | Sequence[Systematic] = (),
    *,
    likelihood: Likelihood = POISSON,
    bins: Any = None,
    off_counts: ArrayLike | None = None,
) -> Unfolding:
    """`unfold` for each row of `counts[toy, reco]`, on all cores or devices. The result has a leading axis.

    Nothing warns: read `.converged`. `off_counts[toy, reco]` replace those of an `OffRegion`.
    """
    plan = _Plan(response, (counts, off_counts), background, systematics, likelihood, bins)
    trials = Trial.stacked(plan.model, counts, off_counts)
    reco, parameters = response.shape[0], len(plan.averager.model.bounds[0])
    floats = len(plan.recipes) * parameters * (2 * reco + 3 * parameters)
    batch = max(BATCH_FLOATS // floats, cores(), jax.device_count())
    averages, events = [], []
    with Progress("unfoldings", len(trials.measured.counts)) as progress:
        for start in range(0, len(trials.measured.counts), batch):
            some = jax.tree.map(lambda leaf, start=start: leaf[start : start + batch], trials)
            fitted = map_batched(fit_components, plan.shared, some, lanes=1)
            for toy, toy_counts in enumerate(some.measured.counts):
                components, common = jax.tree.map(lambda leaf, toy=toy: leaf[toy], fitted)
                averages.append(plan.average(components, common, toy_counts))
                events.append(common.events)
            progress.at(len(averages))
    return plan.result(trials, jax.tree.map(lambda *leaves: np.stack(leaves), *averages), np.mean(events))


def _alike(response: Response) -> Array:
    """The true bins whose column of the response is a multiple of another's."""
    seen = response.efficiency > 0
    shapes = np.round(dense(response.matrix).T / np.where(seen, response.efficiency, 1.0)[:, None], 12)
    keys = [shape.tobytes() for shape in shapes]
    copies = collections.Counter(keys)
    return seen & np.array([copies[key] > 1 for key in keys])


@memoized
def _prepared(response: Response) -> tuple[smoothness.Family, Borders | None]:
    return smoothness.family(response, smoothness.recipes_for(response)), Borders.of(response)


class _Plan:
    """All that does not depend on the counts."""

    def __init__(self, response: Response, counts: Any, background: Any, systematics: Any, likelihood: Any, bins: Any):
        require_x64()
        self.model = Model(response, likelihood=likelihood, background=background, systematics=systematics)
        if is_traced(self.model, counts):
            raise InputError("unfold cannot run under jit, vmap or grad: use fit(result.model, counts) there")
        reco, true = response.shape
        if true > MOST_TRUE_BINS or reco * true > MOST_CELLS:
            raise InputError(
                f"unfold takes up to {MOST_TRUE_BINS:,} true bins and {MOST_CELLS:,} matrix cells, but the "
                f"response is {reco} x {true}: use fit with a regularizer, such as LogTikhonov"
            )
        working, report = subdivided(self.model)
        self.bins = None if bins is None else as_binning("bins", bins)
        if self.bins is not None:
            merge = _merging(response, self.bins)
            report = merge if report is None else merge @ report
        family, borders = _prepared.fget(working.response)
        self.recipes, self.shared = smoothness.recipes_for(working.response), (working.bare(), family)
        self.averager = Averager(working, family.log_weights, report, borders)

    def average(self, components: Components, common: Common, counts: Array) -> Average:
        # Only fits that failed hold numbers that are not finite, and `converged` reports those.
        with np.errstate(all="ignore"):
            return self.averager(components, common, counts)

    def result(self, trial: Trial, average: Average, events: Array) -> Unfolding:
        response, fitted = self.model.response, self.averager.model.response
        best = int(np.argmax(np.atleast_2d(average.weights).sum(axis=0)))
        recipe, priors = self.recipes[best], self.shared[1].priors
        if fitted is not response:
            priors, best = smoothness.family(response, [recipe]).priors, 0
        prior = smoothness.member(priors, best, events, smoothness.describe(recipe, response))
        model = replace(self.model, regularizer=prior, spectrum=replace(self.model.spectrum, bounded=True))
        if self.bins is not None:
            known = response.simulated is not None and response.simulated.any()
            response = response.rebin(self.bins, None if known else np.exp(prior.log_reference))
        return Unfolding(
            average.values,
            average.covariance,
            response.true_bins,
            "posterior, averaged over priors",
            model,
            response,
            trial.measured,
            average,
            fitted.shape[1],
        )


def _merging(response: Response, bins: Any) -> Array:
    """The matrix that sums the response's true bins into `bins`."""
    if not (isinstance(response.true_bins, Grid) and isinstance(bins, Grid)):
        raise InputError("bins= needs edges, and a response that has true edges: give it its true_bins")
    size = response.shape[1]
    try:
        merged = Estimate(np.ones(size), np.eye(size), response.true_bins, "").rebin(*bins.axes)
    except InputError as error:
        raise InputError(f"bins must be chosen from the response's true edges: {error}") from None
    return dense(merged.step.matrix)
