"""Fits over a grid of regularizer fields, arranged as paths from strong to weak regularisation."""

from __future__ import annotations

import math
import os
from typing import TypeAlias

import jax
import numpy as np

from jaxunfold._core import Array, is_traced, to_host, xp
from jaxunfold.methods.minimum import follow
from jaxunfold.model import Experiment, Model
from jaxunfold.solver.batching import lanes_for, map_batched
from jaxunfold.solver.implicit import implicit
from jaxunfold.solver.newton import ROUGH_GOAL
from jaxunfold.solver.threads import cores

Points: TypeAlias = dict[str, Array]

# A cold start costs as much as several warm ones; longer paths gain nothing more, and make checkpoints rare.
SHORTEST_CPU_PATH = 8
LONGEST_PATH = 64
# So many parameters in all stay on a GPU. Fewer are fetched sooner than rearranged there, and more would crowd it.
RESIDENT = range(2**21, 2**26)


def fit_grid(
    model: Model, experiment: Experiment, grid: dict[str, Array], progress: bool, checkpoint: str | os.PathLike | None
) -> Points:
    """The fields of a `Scan` that come from its fits, each as [toy (if any), *grid, ...]."""
    regularizer = model.penalizer
    lanes = lanes_for(model.floats_per_fit)
    along = regularizer.strength if regularizer.strength in grid else list(grid)[-1]
    assert along is not None
    others = [name for name in grid if name != along]
    order = xp.argsort(-regularizer.power * grid[along])
    lead = experiment.measured.counts.shape[:-1]
    shape = (*lead, *(len(grid[name]) for name in others))
    paths = math.prod(shape)
    steps = len(order)
    length = steps if model.spectrum.needs_continuation else _path_length(paths, steps, lanes)
    pieces = -(-steps // length)

    # A row is one piece of one path; the last piece repeats its last point to fill up.
    *place, piece = np.unravel_index(np.arange(paths * pieces), (*shape, pieces))
    step = np.minimum(piece[:, None] * length + np.arange(length), steps - 1)
    fixed = {name: grid[name][index] for name, index in zip(others, place[len(lead) :], strict=True)}
    rows = (place[0] if lead else None, fixed, {along: grid[along][order][step]})
    found = map_batched(
        _fit_path,
        (model.bare, experiment),
        rows,
        lanes=lanes,
        progress="scan" if progress else None,
        checkpoint=checkpoint,
        resident=paths * steps * model.size in RESIDENT,
    )
    rank = xp.argsort(order)
    axis = len(lead) + list(grid).index(along)
    # A grid that already runs from strong to weak needs no copy.
    in_order = not is_traced(rank) and (np.diff(rank) == 1).all()

    def arranged(leaf: Array) -> Array:
        by_step = xp.moveaxis(leaf.reshape(*shape, pieces * length, *leaf.shape[2:]), len(shape), 0)
        return xp.moveaxis(by_step[:steps] if in_order else by_step[rank], 0, axis)

    return {name: arranged(leaf if name.startswith("held") else fetched(leaf)) for name, leaf in found.items()}


def fetched(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else to_host(array)


def _path_length(paths: int, steps: int, lanes: int) -> int:
    """Long enough to profit from warm starts, and short enough to leave work for every lane."""
    on_cpu = jax.default_backend() == "cpu"
    wanted = -(-paths * steps // (lanes * (cores() if on_cpu else 1)))
    longest = min(max(wanted, SHORTEST_CPU_PATH if on_cpu else 1), LONGEST_PATH)
    return -(-steps // -(-steps // longest))


def _fit_path(shared: tuple[Model, Experiment], row: tuple[Array | None, dict[str, Array], dict[str, Array]]) -> Points:
    model, experiment = shared
    toy, fixed, path = row
    problem = experiment.pick(toy).problem(model).with_numbers(fixed)
    minima = follow(problem, path, ROUGH_GOAL)

    def point(numbers: dict[str, Array], x: Array, status: Array) -> Points:
        here = problem.with_numbers(numbers)
        x = implicit(here, x)
        terms = here.terms(x)
        return {
            "held_params": x,
            "status": status.astype("int8"),
            "held_values": here.model.values(x),
            "deviance": 2 * terms.unpenalised,
            "penalty": jax.numpy.asarray(terms.penalty),
        }

    return jax.vmap(point)(path, minima.x, minima.status)
