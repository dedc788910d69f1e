"""The default unfolding, which has nothing to tune."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxunfold._core import (
    Array,
    InputError,
    call_padded,
    compiled,
    is_traced,
    memoized,
    name_bins,
    replace,
    warn,
)
from jaxunfold.detector import Binning, BinsLike, CountsLike, Response, as_reported
from jaxunfold.methods.unfold.cells import Cells, cells_of, resolution_of
from jaxunfold.methods.unfold.design import Designed, Plan, designed
from jaxunfold.methods.unfold.least_squares import normal_counts
from jaxunfold.methods.unfold.linear import Unconstrained, Unfolding, linear_fit
from jaxunfold.methods.unfold.model import Design, LinearModel
from jaxunfold.methods.unfold.nuisances import stepped, with_fitted_nuisances
from jaxunfold.methods.unfold.resolved import Resolved
from jaxunfold.methods.unfold.smooth import Smooth
from jaxunfold.model import POISSON, BackgroundLike, Experiment, Likelihood, Misfit, SystematicsLike
from jaxunfold.results import ASSUMPTIONS, Estimate
from jaxunfold.solver.threads import blas_threads_for, one_blas_thread

RESOLVED = Resolved()
SMOOTH = Smooth()
STRICT = ("falling", "nothing")


def unfold(
    response: Response,
    counts: CountsLike,
    background: BackgroundLike | None = None,
    systematics: SystematicsLike = (),
    bins: BinsLike | Mapping[str, BinsLike] | None = None,
    assume: str = "resolved",
    *,
    likelihood: Likelihood = POISSON,
    prior_counts: CountsLike | None = None,
) -> Estimate:
    r"""The true spectrum, with intervals that hold also where nature differs from the simulation.

    There is nothing to tune. A stiff pilot is fitted first, and then a linear correction on finer cells, under a prior
    that leaves free all that the detector resolves:

    $$
    x = p + \left(A^\top W A + K^{-1}\right)^{-1} A^\top W (n - \mu)
    $$

    Here p is the pilot and μ its counts, A is the response, n the counts, W their inverse covariance, and K the prior's
    covariance. See "The method of `unfold`" in the manual. It works under `jit`, `vmap` and `grad`, except for strict
    bounds.

    Quote `interval()` where it is lopsided, and `upper_limits` for the bins with `is_limit`. Besides what every
    `Estimate` has, the result gives these:

    | Attribute | Meaning |
    |---|---|
    | `converged` | False if a fit failed, which also gives a warning |
    | `breakdown()` | "statistical", "bin width", "simulation", each nuisance, and "regularisation" for the bias |
    | `p_value`, `deviance`, `ndof` | The goodness of fit, which gives a warning below p = 0.0001 |
    | `expected` | The refolded counts |
    | `smearing`, `effective_dof`, `propagated()` | The linear response to the truth and the counts, at a fixed prior |
    | `model` | The fitted prior, as a `Model` for `fit`, `fit_each` and `toys`. It reports on the same bins |

    Some true bins need care:

    - A bin that the detector does not see has an infinite error, and gives a warning.
    - Bins whose columns of the response are proportional give a warning, since only their sum is measured.
    - Bins without edges count as equal and in order. If the detector tells them all apart well, they are taken as
      classes, and are not smoothed.

    Args:
        response: the detector.
        counts: the data in each reco bin, as an array, a histogram, or what `response.count` returns.
        background: the expected counts in each reco bin, an `OffRegion`, or a dict of these by name.
        systematics: any number of `Systematic` and `Variation`. Only the counts constrain them, never the prior.
        bins: any edges inside the true range, to report on; by default the response's. The fit still runs on fine
            cells, so wider bins cost no accuracy. Bins twice as wide as the resolution have far smaller errors than
            finer ones. For joined species, give one set of edges for all, or a dict with those of some.
        assume: what must be true of the spectrum for each bin's interval to hold. With "resolved" it has no hidden
            structure finer than the resolution, and with "smooth" it is smooth over many bins. With "falling" its
            density never rises along its one axis, and with "nothing" it is only not negative. The last two give
            strict bounds, which have no covariance.
        likelihood: `Poisson()`, `Gaussian(covariance)`, or your own.
        prior_counts: expected counts, background included, on which the pilot and the prior are fixed, as for a blind
            analysis. The values are then linear in `counts`, and may be negative. Strong features that only `counts`
            have are no longer covered. Strict bounds have no prior, and refuse this.

    Returns:
        The true events in each bin, corrected for the efficiency.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.unfold(response, [150, 150])
        >>> print(result.values.round(), result.errors.round(1))
        [100. 200.] [15.5 18.5]
        >>> print(ju.unfold(response, [150, 150], bins=[0, 2]).values.round())
        [300.]
    """
    unfolder = Unfolder(response, background, systematics, bins, assume, likelihood, prior_counts)
    return unfolder(counts)


class Unfolder:
    """`unfold` for any counts: all that does not depend on them."""

    def __init__(
        self,
        response: Response,
        background: BackgroundLike | None = None,
        systematics: SystematicsLike = (),
        bins: BinsLike | Mapping[str, BinsLike] | None = None,
        assume: str = "resolved",
        likelihood: Likelihood = POISSON,
        prior_counts: CountsLike | None = None,
    ):
        if not isinstance(assume, str) or assume not in ASSUMPTIONS:
            raise InputError(f"assume must be one of {', '.join(map(repr, ASSUMPTIONS))}, not {assume!r}")
        chosen = None
        if bins is not None and isinstance(response, Response):
            chosen = as_reported("bins", bins, response.true_bins)
        if prior_counts is not None and assume in STRICT:
            raise InputError(f"strict bounds have no prior, so assume={assume!r} takes no prior_counts")
        model = LinearModel(response, likelihood, background, systematics, assume, chosen)
        cells, self.inner_bins, resolution = _cells(response, chosen)
        self.model = replace(model, resolution=resolution)
        try:
            expected = None if prior_counts is None else Experiment.single(model, prior_counts)
        except InputError as error:
            raise InputError(f"prior_counts: {error}") from None
        self.plan = Plan(self.model.bare, cells, SMOOTH if assume == "smooth" else RESOLVED, expected)

    def linear(self, counts: CountsLike, off_counts: Array | None = None) -> Unfolding:
        """The linear fit, from which strict bounds start too. Nothing warns."""
        experiment = Experiment.single(self.model, counts)
        model = self.model.with_off_counts(off_counts)
        cells = self.plan.cells
        (bins, size), source, waves = cells.report.shape, len(cells.least_slopes), cells.waves.shape[1]
        # The prior has a mode for each cell, and these come last.
        extra = model.room(size, cell=size, mode=size, bin=bins, source=source, wave=waves)
        with blas_threads_for(size):
            design, found = call_padded(_constrained, extra, self.plan, experiment._replace(off_counts=off_counts))
            return found.labelled(replace(model, design=design), experiment)

    def __call__(self, counts: CountsLike, off_counts: Array | None = None) -> Estimate:
        result = self.linear(counts, off_counts)
        alike = self.plan.cells.alike
        if not is_traced(alike, result.values) and alike.any():
            warn(f"the data cannot tell true {name_bins(alike)} apart, so only their sum is measured: merge them")
        if self.model.assume not in STRICT:
            return result.checked()
        from jaxunfold.methods.unfold.bounds import strict_bounds

        with one_blas_thread:
            return strict_bounds(result, self.plan.cells, self.inner_bins)

    @property
    def floats_per_toy(self) -> int:
        """Roughly how many numbers the working arrays of one unfolding hold, for planning batches."""
        reco, cells = self.plan.cells.matrix.shape
        return self.model.floats_per_fit + (6 * cells + 3 * reco) * (cells + self.model.sources.size)


def unfolded(plan: Plan, experiment: Experiment) -> tuple[Design, Unconstrained]:
    """The design for these counts, and its linear fit."""
    model, misfit, _ = experiment.prepared(plan.model)
    if plan.expected is None:
        found = _designed(plan._replace(model=model), misfit)
        design = found.design
    else:
        fixed, expected, _ = plan.expected.prepared(plan.model)
        found = _designed(plan._replace(model=fixed), expected)
        design = stepped(fixed, found, expected, misfit) if any(fixed.sources.profiled) else found.design
        weights = normal_counts(fixed, expected, design.pilot, design.least_variance, design.bin_width_variance)[1]
        design = design._replace(weights=weights)
    return design, linear_fit(model, design, misfit, found.status)


def _designed(plan: Plan, misfit: Misfit) -> Designed:
    sources = plan.model.sources
    root = np.diag(np.where(sources.profiled, 0.0, sources.spread))
    if any(sources.profiled):
        return with_fitted_nuisances(plan, misfit, root)
    return designed(plan, misfit, jnp.zeros(sources.size), root)


_unfolded = compiled(unfolded)


def _constrained(plan: Plan, experiment: Experiment) -> tuple[Design, Unfolding]:
    """Two programs, since most results have no negative bin, and need not wait for the second."""
    design, found = _unfolded(plan, experiment)
    return design, found.constrained()


def unfold_experiment(plan: Plan, experiment: Experiment) -> Estimate:
    """The numbers of one whole unfolding, for use inside compiled code."""
    return unfolded(plan, experiment)[1].constrained()


@memoized
def _last_cells(response: Response) -> dict[object, tuple[Cells, Binning, float]]:
    return {}


def _cells(response: Response, bins: Binning | None) -> tuple[Cells, Binning, float]:
    """`cells_of` and `resolution_of`, which are kept while the same response is unfolded onto the same bins."""
    if is_traced(bins):
        return *cells_of(response, bins), 0.0
    leaves, structure = jax.tree.flatten(bins)
    key = (structure, *(np.asarray(leaf).tobytes() for leaf in leaves))
    known = _last_cells.fget(response)
    if key not in known:
        known.clear()
        cells, inner = cells_of(response, bins)
        known[key] = cells, inner, resolution_of(cells)
    return known[key]
