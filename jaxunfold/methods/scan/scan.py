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
    """Fit every combination of the given values of the regularizer's fields, such as `tau` and `d`.

    Each fit starts from its neighbours. Failed fits give one warning, and `best()` never chooses them.

    The fits run in batches that are sized for the device, so memory grows only with the results. On a CPU, each core
    runs as many at once as stay in its cache, up to 32. A GPU takes as many as fit in about half of its memory, and
    halves the batch if that runs out. Batch sizes are powers of two, so a slightly longer scan compiles nothing new.
    Under `jit`, `vmap` or `grad`, all batches are one loop in your program, without a bar or checkpoints.

    Args:
        model: as for `fit`. It must have a regularizer.
        counts: as for `fit`.
        progress: whether a long run shows a bar. It does so in a terminal or a notebook, and never in a log.
        checkpoint: a folder that keeps each finished batch, so that the same call resumes after an interruption. The
            files are named after the program and its inputs, so another model or other counts never use them. Delete
            the folder when you are done.
        **fields: the values to scan, for any fields of the regularizer. A single number sets a field without adding
            an axis.

    Returns:
        A `Scan`, whose arrays have an axis for each scanned field, in the order given.

    Examples:
        A smaller tau smooths more.

        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> scan = ju.scan(ju.Model(response, ju.Tikhonov(1e4, order=1)), [150, 150], tau=[1e2, 1e4, 1e6])
        >>> print(scan.values.round())
        [[144. 155.]
         [104. 196.]
         [100. 200.]]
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
    """`scan` for each row of counts, on all cores or devices.

    Failed fits give no warning, so read `converged`.

    Args:
        model: as for `scan`. It is the same for all rows.
        counts: an array [row, reco], or `Counts` of that shape.
        off_counts: an array [row, reco], which replaces the counts of the model's `OffRegion` in each row.
        **fields: the values to scan, as for `scan`.

    Returns:
        A `Scan` whose arrays have a leading axis for the rows. Its `best()` is a batch, with each row's best fit.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> model = ju.Model(response, ju.Tikhonov(1e4, order=1))
        >>> ju.scan_each(model, [[150, 150], [120, 80]], tau=[1e2, 1e4, 1e6]).values.shape  # row, tau, bin
        (2, 3, 2)
    """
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
