"""Fits over a grid of regularizer fields, arranged as paths from strong to weak regularisation."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxunfold._core.arrays import Array, namespace
from jaxunfold.methods.minimum import follow
from jaxunfold.model.model import Model
from jaxunfold.model.trial import Trial
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.implicit import implicit
from jaxunfold.solver.newton import ROUGH_GOAL
from jaxunfold.solver.threads import cores

# A cold start costs as much as several warm ones; longer paths gain nothing more, and make checkpoints rare.
SHORTEST_CPU_PATH = 8
LONGEST_PATH = 64


class Points(NamedTuple):
    """The fits of a grid: each leaf is [toy (if any), *grid, ...]."""

    params: Float[Array, "... parameter"]
    status: Int[Array, ...]
    values: Float[Array, "... bin"]
    deviance: Float[Array, ...]
    penalty: Float[Array, ...]


def fit_grid(
    model: Model, trial: Trial, grid: dict[str, Array], progress: bool, checkpoint: str | os.PathLike | None
) -> Points:
    xp = namespace(grid)
    regularizer = model.penalizer
    lanes = lanes_for(model.floats_per_fit)
    along = regularizer.strength if regularizer.strength in grid else list(grid)[-1]
    assert along is not None
    others = [name for name in grid if name != along]
    order = xp.argsort(-regularizer.power * grid[along])
    lead = trial.measured.counts.shape[:-1]
    shape = (*lead, *(len(grid[name]) for name in others))
    paths = math.prod(shape)
    steps = len(order)
    length = steps if model.spectrum.needs_continuation else _path_length(paths, steps, lanes)
    pieces = -(-steps // length)

    # A row is one piece of one path; the last piece repeats its last point to fill up.
    *place, piece = np.unravel_index(np.arange(paths * pieces), (*shape, pieces))
    step = np.minimum(piece[:, None] * length + np.arange(length), steps - 1)
    fixed = {name: xp.asarray(grid[name])[index] for name, index in zip(others, place[len(lead) :], strict=True)}
    rows = (place[0] if lead else None, fixed, {along: xp.asarray(grid[along])[order][step]})
    found = map_batched(
        _fit_path,
        (model.bare, trial),
        rows,
        lanes=lanes,
        progress="scan" if progress else None,
        checkpoint=checkpoint,
    )
    rank = xp.argsort(order)
    axis = len(lead) + list(grid).index(along)
    # A grid that already runs from strong to weak needs no copy.
    given = slice(steps) if xp is np and (np.diff(rank) == 1).all() else rank

    def arranged(leaf: Array) -> Array:
        ops = namespace(leaf, rank)
        by_path = ops.asarray(leaf).reshape(*shape, pieces * length, *leaf.shape[2:])
        return ops.moveaxis(by_path[(*[slice(None)] * len(shape), given)], len(shape), axis)

    return jax.tree.map(arranged, found)


def _path_length(paths: int, steps: int, lanes: int) -> int:
    """Long enough to profit from warm starts, and short enough to leave work for every lane."""
    on_cpu = jax.default_backend() == "cpu"
    wanted = -(-paths * steps // (lanes * (cores() if on_cpu else 1)))
    longest = min(max(wanted, SHORTEST_CPU_PATH if on_cpu else 1), LONGEST_PATH)
    return -(-steps // -(-steps // longest))


def _fit_path(shared: tuple[Model, Trial], row: tuple[Array | None, dict[str, Array], dict[str, Array]]) -> Points:
    model, trial = shared
    toy, fixed, path = row
    problem = trial.pick(toy).problem(model).with_numbers(fixed)
    minima = follow(problem, path, ROUGH_GOAL)

    def point(numbers: dict[str, Array], x: Array, status: Array) -> Points:
        here = problem.with_numbers(numbers)
        x = implicit(here, x)
        terms = here.terms(x)
        return Points(
            x, status.astype("int8"), here.model.values(x), 2 * terms.unpenalised, jax.numpy.asarray(terms.penalty)
        )

    return jax.vmap(point)(path, minima.x, minima.status)
