"""From counts to the linear model that `unfold` fits: pilot, prior and nuisances."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, ratio, replace
from jaxunfold._core.linalg import cholesky, greatest, inverse_and_logdet, weigh
from jaxunfold._core.objective import add_diagonal, hessian_diagonal
from jaxunfold.methods.minimum import solved
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.methods.unfold.pilot import Pilot, fit_pilot
from jaxunfold.methods.unfold.prior import Prior, Sight, mode_covariance
from jaxunfold.model.likelihoods.base import Misfit
from jaxunfold.model.likelihoods.linearised import Linearised
from jaxunfold.model.model import Model
from jaxunfold.model.problem import Problem
from jaxunfold.model.regularizers.normal import Ridge
from jaxunfold.model.spectra.base import Reporting
from jaxunfold.model.spectra.modes import Affine, Modes
from jaxunfold.model.trial import Trial
from jaxunfold.results.laplace import inverse_with_flat_priors
from jaxunfold.results.outcome import Outcome
from jaxunfold.solver.newton import Status

# Each round squares the error of the nuisances; what is left after the last is added to their covariance.
ROUNDS = 4
# While nuisances are measured, each cell is free by so many times its content and its prior's width. A change of the
# spectrum by 100% in a thousand cells then adds a tenth to a nuisance's precision.
FREEDOM = 100.0


class Plan(NamedTuple):
    """All that an unfolding needs but its counts. `model` holds the response, backgrounds and nuisances."""

    model: Model
    cells: Cells
    prior: Prior


class Design(NamedTuple):
    """What turns a plan's model into the one that is fitted. `held` and `root` are those of its `Nuisances`."""

    spectrum: Modes
    pilot: Float[Array, " reco"]
    least_variance: Float[Array, " reco"]
    held: Float[Array, " nuisance"]
    root: Float[Array, "nuisance nuisance"]
    status: Int[Array, ""]

    def applied(self, model: Model) -> Model:
        return replace(
            model,
            spectrum=self.spectrum,
            regularizer=Ridge(np.ones(())),
            likelihood=Linearised(model.likelihood, self.pilot, self.least_variance),
            sources=model.sources.holding(self.held, self.root),
        )


def unfolded(plan: Plan, trial: Trial) -> tuple[Design, Outcome]:
    """The design for these counts, and its fit."""
    problem = trial.problem(plan.model)
    sources = plan.model.sources
    root = np.diag(np.where(sources.profiled, 0.0, sources.spread))
    if any(sources.profiled):
        _, designs = lax.scan(lambda held, _: _round(plan, problem, held), jnp.zeros(sources.size), length=ROUNDS)
        design = jax.tree.map(lambda leaf: leaf[-1], designs)
        design = design._replace(root=design.root + root)
    else:
        design = _design(plan, problem, jnp.zeros(sources.size), root)[0]
    found = solved(_linear_problem(problem, design))
    return design, found._replace(status=jnp.where(design.status == Status.CONVERGED, found.status, design.status))


def cell_matrix(model: Model, cells: Cells, xi: Float[Array, " nuisance"]) -> Float[Array, "reco cell"]:
    """The response of the cells at these values of the nuisances."""
    change = model.sources.matrix_change(xi, len(cells.to_true))
    matrix = cells.matrix if change is None else cells.matrix + change @ cells.to_true
    return (matrix.T * model.signal_weights(xi)).T


def _linear_problem(problem: Problem, design: Design) -> Problem:
    model = design.applied(problem.model)
    assert isinstance(model.likelihood, Linearised)
    return Problem(model, model.likelihood.about(problem.misfit), problem.estimate)


def _design(plan: Plan, problem: Problem, held: Array, root: Array) -> tuple[Design, Array, Affine]:
    """For nuisances that are taken to be `held`. It comes with the cells' matrix and their prior."""
    model = problem.model
    cells = plan.cells
    xi = model.sources.centres + model.sources.widths * held
    matrix = cell_matrix(model, cells, xi)
    pilot = fit_pilot(problem, cells, matrix, model.smear(jnp.zeros(len(cells.to_true)), xi))

    inside = _inside_bins(cells, pilot)
    weights = model.signal_weights(xi)
    expected = pilot.expected + cells.inside_share[0] * weights * inside
    # One count for each resolution element.
    one_count = greatest(ratio(cells.matrix, cells.matrix.sum(axis=0)).T) + 1e-9
    if model.backgrounds is not None:
        # And one for each background, or an empty control region would fix it at zero exactly.
        known = jnp.abs(model.backgrounds.known.T)
        one_count = jnp.maximum(one_count, greatest(ratio(known, known.sum(axis=0)).T))
    likelihood = Linearised(
        model.likelihood, jnp.maximum(pilot.expected, 0.0), problem.misfit.dispersion**2 * one_count
    )
    misfit = likelihood.about(problem.misfit)
    sight = Sight.of(matrix, misfit.counts - misfit.total(expected), _variance_bound(misfit, expected))
    prior = Affine(pilot.spectrum, plan.prior.modes(cells, pilot.spectrum, sight))

    in_counts = prior.through(cells.detail)
    shares = jnp.maximum(cells.report, 0.0) * (pilot.spectrum + 1e-100 * cells.reference / cells.reference.max())
    folding = ratio(matrix @ shares.T, shares.sum(axis=1))
    efficiency = folding.sum(axis=0)
    per_count = ratio((misfit.dispersion * folding.T).sum(axis=1), efficiency) * plan.prior.allows_lone_counts
    spectrum = Modes(
        in_true_bins=prior.through(cells.to_true),
        in_counts=in_counts._replace(mean=in_counts.mean + cells.inside_share[0] * inside),
        in_bins=prior.through(cells.report),
        bins=None,
        view=Reporting(
            folding, cells.inside_share[1] * weights * inside, cells.unmeasured, ratio(per_count, efficiency)
        ),
        assumed="",
    )
    return Design(spectrum, likelihood.pilot, likelihood.least_variance, held, root, pilot.status), matrix, prior


def _inside_bins(cells: Cells, pilot: Pilot) -> Float[Array, " reco"]:
    """What the pilot's slope inside the response's finest bins, beyond the simulated one, adds to the signal."""
    contents = jax.ops.segment_sum(pilot.spectrum[: len(cells.parents)], cells.parents, cells.moments.shape[1])
    # Beyond two e-folds in a bin, the first order says nothing.
    slopes = jnp.clip(jnp.tensordot(pilot.amplitudes, cells.slopes, 1), -2.0, 2.0)
    return jnp.tensordot(cells.moments, contents[:, None] * slopes, 2)


def _variance_bound(misfit: Misfit, expected: Array) -> Float[Array, " reco"]:
    """Variances of independent counts that are at least as uncertain as these, in every direction."""
    weights = misfit.information(expected)
    if weights.ndim == 1:
        return 1 / weights
    covariance = inverse_and_logdet(weights)[0]
    errors = jnp.sqrt(hessian_diagonal(covariance))
    return errors * (jnp.abs(covariance) @ (1 / errors))


def _round(plan: Plan, problem: Problem, held: Array) -> tuple[jax.Array, Design]:
    """One Gauss-Newton step of the profiled nuisances, on only that part of the counts which no spectrum can give.

    The prior must not take part: with many events it would measure any nuisance that makes a spectrum less smooth.
    """
    sources = problem.model.sources
    free = sources.free
    design, matrix, prior = _design(plan, problem, held, np.zeros((sources.size,) * 2))
    linear = _linear_problem(problem, design)
    misfit = linear.misfit
    x = solved(linear).params
    expected = linear.model.expected(x)
    weights = misfit.information(expected)

    columns = matrix * FREEDOM * jnp.sqrt(prior.mean**2 + (prior.modes[:, : len(prior.mean)] ** 2).sum(axis=1))
    weighted = weigh(weights, columns)
    moves = jnp.concatenate([linear.nuisance_jacobian(x), (misfit.counts - misfit.total(expected))[None]]).T
    inverse = mode_covariance(columns.T @ weighted)[0]
    absorbed = inverse @ (weighted.T @ moves)
    # The inverse has about four digits. With many events, what its rounding leaves would pass for a measurement.
    for _ in range(2):
        absorbed += inverse @ (weighted.T @ (moves - columns @ absorbed) - absorbed)
    left = moves - columns @ absorbed
    products = left.T @ weigh(weights, left) + absorbed.T @ absorbed

    # Sources that are never constrained still blur what the counts say of the others.
    precision = np.where(sources.profiled, sources.precision, sources.spread**-2.0)
    flat = np.where(sources.profiled, ~sources.is_measurement / sources.spread**2, 0.0)
    covariance = inverse_with_flat_priors(add_diagonal(products[:-1, :-1], precision), flat)[0]
    step = (covariance @ (products[:-1, -1] - precision * held))[free]
    moved = jnp.clip(held[free] + step, *sources.bounds)
    remainder = moved - held[free]
    root = cholesky(covariance[free][:, free] + jnp.outer(remainder, remainder))
    place = np.eye(sources.size)[free]
    return moved @ place, design._replace(root=place.T @ root @ place)
