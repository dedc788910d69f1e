"""The bins on which the command reports."""

from __future__ import annotations

import numpy as np

import jaxunfold as ju
from jaxunfold._core import TINY, InputError, Sparse
from jaxunfold.cli.inputs import Problem
from jaxunfold.methods.unfold.geometry import Parts
from jaxunfold.results import Derivation, Derived, Step
from jaxunfold.validation.analyses import quietly

# A bin that an edge cuts is shared out in about so many parts.
PARTS = 32
# Less is the rounding in a bin that nothing fills.
LEAST_EXPECTED = 1e-30


def automatic(problem: Problem) -> ju.Grid:
    """Bins that suit the counts, and do not follow their fluctuations."""
    response = problem.response
    own = response.true_bins
    if not isinstance(own, ju.Grid) or own.ndim != 1:
        raise InputError("--bins auto needs true bins with edges along one axis")
    if problem.observation is not None:
        return ju.Grid(problem.observation.energy_bins(), labels=own.labels, units=own.units)
    background = problem.background
    likelihood = problem.likelihood
    with quietly():
        smooth = ju.unfold(
            response, problem.counts, background, (), own.edges[[0, -1]], "smooth", likelihood=likelihood
        )
    expected = np.where(smooth.expected > LEAST_EXPECTED, smooth.expected, 0.0)
    edges = ju.choose_bins(response, expected, background=background, likelihood=likelihood)
    return ju.Grid(edges, labels=own.labels, units=own.units)


def regrouped(fit: ju.Fit, bins: ju.Grid) -> ju.Estimate:
    """On any edges inside its range. A bin that an edge cuts is shared as the slope of the fitted spectrum says."""
    own = fit.bins
    assert isinstance(own, ju.Grid)
    bins = ju.Grid(*bins.axes, labels=own.labels, units=own.units) if bins.ndim == own.ndim else bins
    ways = round(PARTS ** (1 / own.ndim))
    parts = Parts.of(own, ways)
    try:
        inside = bins.overlap(parts.bins)
    except InputError as error:
        raise InputError(f"--bins must lie inside the true edges: {error}") from None
    # An empty bin has no slope, and is shared evenly.
    contents = own.split(np.maximum(fit.values, 0.0), ways) + TINY
    shares = contents / parts.summed(contents)[parts.parents]
    to_parts = Sparse(shares, np.arange(len(shares)), parts.parents, (len(shares), own.size))
    step = Step(Sparse.from_scipy(inside.to_scipy() @ to_parts.to_scipy()), merges=True)
    return Derived.of(fit, Derivation(step, bins, fit.labels))
