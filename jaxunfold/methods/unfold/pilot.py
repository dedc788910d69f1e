"""The pilot: a stiff, positive fit of the reference spectrum to the counts, about which `unfold` is linear."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, replace
from jaxunfold._core.linalg import diagonal_of, weigh
from jaxunfold.methods.unfold.cells import Cells
from jaxunfold.model.backgrounds import Backgrounds
from jaxunfold.model.problem import Problem
from jaxunfold.model.regularizers.normal import Ridge
from jaxunfold.model.spectra.modes import LogModes
from jaxunfold.model.systematics.nuisances import NO_NUISANCES
from jaxunfold.solver.implicit import minimum

# More events weigh no more against the prior: with few reco bins the fit would creep along a narrow, curved valley.
MOST_EVENTS = 1e8


class Pilot(NamedTuple):
    """`expected` is without a measured background."""

    spectrum: Float[Array, " cell"]
    expected: Float[Array, " reco"]
    amplitudes: Float[Array, " mode"]
    status: Int[Array, ""]


def fit_pilot(problem: Problem, cells: Cells, matrix: Float[Array, "reco cell"], background: Array) -> Pilot:
    """For the cells' `matrix` and the known `background` at some value of the nuisances."""
    misfit = problem.misfit
    modes = cells.trends.pilot
    excess = jnp.sum(misfit.counts - misfit.total(background))
    # Where no signal shows, the fit starts from the least that could have been seen.
    least = jnp.sqrt(jnp.sum(diagonal_of(misfit.covariance(background))) + jnp.mean(misfit.dispersion) ** 2)
    reference = cells.reference * jnp.maximum(excess, least) / (matrix @ cells.reference).sum()
    signal = matrix @ reference
    events = signal @ weigh(misfit.information(signal + background), signal)
    model = replace(
        problem.model,
        response=replace(problem.model.response, matrix=matrix, outside=None),
        spectrum=LogModes(reference, modes),
        regularizer=Ridge(1 / jnp.maximum(events / MOST_EVENTS, 1.0)),
        backgrounds=Backgrounds((), background[None], None, None, (False,)),
        sources=NO_NUISANCES,
        hessian_free=False,
    )
    x, status, _ = minimum(Problem(model, misfit, reference), jnp.zeros(modes.shape[1]))
    return Pilot(model.values(x), model.expected(x), x, status)
