"""Scans over a regularizer's fields."""

from __future__ import annotations

import math
import os

import numpy as np

from jaxunfold._core import Array, ArrayLike, InputError, is_traced, warn
from jaxunfold.detector import CountsLike
from jaxunfold.methods.scan.grid import fit_grid
from jaxunfold.methods.scan.result import Scan
from jaxunfold.model import Experiment, Model
from jaxunfold.solver.newton import ADVICE, Status

# They take 8 GB.
MOST_STORED_NUMBERS = 10**9


def scan(
    model: Model,
    counts: CountsLike,
    *,
    progress: bool = True,
    checkpoint: str | os.PathLike | None = None,
    **fields: ArrayLike,
) -> Scan:
    """Fit every combination of the given values of regularizer fields, such as `tau=...` and `d=...`.

    The results have an axis for each field, in the order given. A single number sets a field without
    adding an axis. Works under `jit`, `vmap` and `grad`.

    Args:
        counts: as for `fit`.
        progress: show a bar on long runs.
        checkpoint: a folder for finished parts; the same call resumes from it after an interruption.
        **fields: the values of each field to scan.
    """
    result = scan_experiment(model, Experiment.single(model, counts), fields, progress, checkpoint)
    if not is_traced(result) and not result.converged.all():
        failed = result.status[~result.converged]
        warn(
            f"{len(failed)} of {result.status.size} fits of the scan failed, and best() ignores them; "
            f"the first: {ADVICE[Status(int(failed[0]))]}"
        )
    return result


def scan_each(model: Model, counts: ArrayLike, *, off_counts: ArrayLike | None = None, **fields: ArrayLike) -> Scan:
    """`scan` for each row of `counts[toy, reco]`. The results and `best()` get a leading axis; nothing warns."""
    return scan_experiment(model, Experiment.stacked(model, counts, off_counts), fields, True, None)


def scan_experiment(
    model: Model,
    experiment: Experiment,
    fields: dict[str, ArrayLike],
    progress: bool,
    checkpoint: str | os.PathLike | None,
) -> Scan:
    values = _checked_fields(model, fields)
    grid = {name: given for name, given in values.items() if given.ndim}
    if not grid:
        raise InputError(f"give the values to scan for one or more of {', '.join(model.penalizer.numbers())}")
    fits = math.prod((*experiment.measured.counts.shape[:-1], *map(len, grid.values())))
    if fits * (model.response.shape[1] + model.size) > MOST_STORED_NUMBERS:
        raise InputError(
            f"{fits:,} fits would store more than the limit of {MOST_STORED_NUMBERS:,} numbers: scan in parts"
        )
    model = model.with_numbers({name: given for name, given in values.items() if not given.ndim})
    points = fit_grid(model, experiment, grid, progress, checkpoint)
    return Scan(model=model, experiment=experiment, names=tuple(grid), axes=tuple(grid.values()), **points)


def _checked_fields(model: Model, fields: dict[str, ArrayLike]) -> dict[str, Array]:
    regularizer = model.regularizer
    if regularizer is None:
        raise InputError("a scan varies a regularizer's fields, but the model has no regularizer")
    checked = {}
    for name, values in fields.items():
        if name not in regularizer.numbers():
            known = ", ".join(regularizer.numbers())
            raise InputError(f"{type(regularizer).__name__} has no field {name!r} to scan, only {known}")
        checked[name] = regularizer.check(name, values)
        if checked[name].ndim > 1 or not np.size(checked[name]):
            raise InputError(f"{name} must be a list of one or more values, but has shape {checked[name].shape}")
    return checked
