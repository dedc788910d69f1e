"""Fits over a grid of regularizer fields, arranged as paths from strong to weak regularisation."""

import math
import os
from typing import NamedTuple

import jax
import numpy as np

from jaxunfold._core.arrays import Array, namespace
from jaxunfold.model.model import Model
from jaxunfold.model.trial import Trial, lanes_of
from jaxunfold.solver.batching import cores, map_batched
from jaxunfold.solver.optimum import follow, implicit

# One more Newton step follows, so the minima are good to about the square of this.
SCAN_TOLERANCE = 1e-8
SHORTEST_CPU_PATH, LONGEST_PATH = 8, 64


class Points(NamedTuple):
    """The fits of a grid: each leaf is [toy (if any), *grid, ...]."""

    params: Array
    status: Array
    values: Array
    deviance: Array
    penalty: Array


def fit_grid(
    model: Model, trial: Trial, grid: dict[str, Array], progress: bool, checkpoint: str | os.PathLike | None
) -> Points:
    xp, regularizer, lanes = namespace(grid), model.penalizer, lanes_of(model)
    along = regularizer.strength if regularizer.strength in grid else list(grid)[-1]
    assert along is not None
    others = [name for name in grid if name != along]
    order = xp.argsort(-regularizer.power * grid[along])
    lead = trial.measured.counts.shape[:-1]
    shape = (*lead, *(len(grid[name]) for name in others))
    paths, steps = math.prod(shape), len(order)
    length = steps if model.spectrum.needs_continuation else _path_length(paths, steps, lanes)
    pieces = -(-steps // length)

    # A row is one piece of one path; the last piece repeats its last point to fill up.
    *place, piece = np.unravel_index(np.arange(paths * pieces), (*shape, pieces))
    step = np.minimum(piece[:, None] * length + np.arange(length), steps - 1)
    fixed = {name: xp.asarray(grid[name])[index] for name, index in zip(others, place[len(lead) :], strict=True)}
    rows = (place[0] if lead else None, fixed, {along: xp.asarray(grid[along])[order][step]})
    found = map_batched(
        _fit_path,
        (model.bare(), trial),
        rows,
        lanes=lanes,
        progress="scan" if progress else None,
        checkpoint=checkpoint,
    )
    rank, axis = xp.argsort(order), len(lead) + list(grid).index(along)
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


def _fit_path(shared: tuple[Model, Trial], row: tuple) -> Points:
    (model, trial), (toy, fixed, path) = shared, row
    problem = trial.pick(toy).problem(model).with_regularizer(**fixed)
    minima = follow(problem, path, SCAN_TOLERANCE, keep_hessian=problem.has_costly_hessian)

    def point(fields: dict[str, Array], x: Array, status: Array) -> Points:
        here = problem.with_regularizer(**fields)
        x = implicit(here, x)
        unpenalised = here.misfit(here.model.expected(x)) + here.constraint(x)
        return Points(x, status.astype("int8"), here.model.values(x), 2 * unpenalised, here.model.penalty(x))

    return jax.vmap(point)(path, minima.x, minima.status)
