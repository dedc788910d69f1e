"""The default unfolding of many spectra, such as the time bins of a light curve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxunfold._core import ArrayLike, InputError, Sparse, as_floats, assembled, is_traced, name_bins, replace, warn
from jaxunfold.detector import Binning, Response, Stacked, as_rows, is_histogram
from jaxunfold.methods.scan.scan import MOST_STORED_NUMBERS
from jaxunfold.methods.unfold.design import Plan
from jaxunfold.methods.unfold.linear import Unfolding
from jaxunfold.methods.unfold.model import Design, LinearModel
from jaxunfold.methods.unfold.unfold import STRICT, Unfolder, unfold, unfolded
from jaxunfold.model import BackgroundLike, Experiment, OffRegion
from jaxunfold.model.backgrounds import UNNAMED, Background, Backgrounds, as_backgrounds
from jaxunfold.model.systematics.variations import BackgroundShift
from jaxunfold.results import Batch, Derivation, Derived, Estimate, Step, rows_of, stacked
from jaxunfold.solver.batching import lanes_for, map_batched


def unfold_each(
    response: Response,
    counts: ArrayLike,
    exposure: ArrayLike | None = None,
    background: BackgroundLike | Sequence[BackgroundLike] | None = None,
    **options: Any,
) -> Estimate:
    """`unfold` for each row of counts, such as the time bins of a light curve, on all cores or devices.

    Each row is unfolded on its own, with its own nuisances. To correlate the rows through these, `join` them. Failed
    rows give one warning, and are false in `converged`. A poor goodness of fit gives none, so read `p_value`.

    The rows run as one program, except with strict bounds, or with backgrounds of their own that differ in kind or are
    varied by other samples. Those run one by one, and each warns as `unfold` does.

    Args:
        response: the detector, which is the same for all rows.
        counts: an array [row, reco], `Counts` of that shape, or a list with whatever `unfold` takes for each row.
        exposure: a plain number for each row or one for all, in units of the exposure that the response holds.
            The values are divided by it.
        background: as for `unfold`, and in counts, whatever the exposure. One serves all rows. For one in each row,
            give a list of them, or counts [row, reco]. Those may be an array, `Counts`, in an `OffRegion` (with one
            `alpha`, or as many as counts), or in a dict by name.
        **options: `systematics`, `bins`, `assume`, `likelihood` and `prior_counts`, as for `unfold`. They serve all
            rows.

    Returns:
        A batch, whose arrays have a leading axis. `result[k]` is what `unfold` gives for row k, over its exposure.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> curve = ju.unfold_each(response, [[150, 150], [300, 300]], exposure=[1, 2])
        >>> print(curve.values.round())
        [[100. 200.]
         [100. 200.]]
    """
    if not isinstance(response, Response):
        raise InputError("response must be a Response: wrap a matrix as Response(matrix)")
    bins = response.reco_bins
    size = len(as_rows("counts", counts, bins, nonnegative=False)) or 1
    backgrounds = _by_row(background, size, bins)
    unfolder = Unfolder(response, backgrounds[0], **options)
    model = unfolder.model
    experiments = Experiment.stacked(model, counts)
    exposures = as_floats("exposure", 1.0 if exposure is None else exposure, positive=True, per_bin=False)
    if exposures.shape not in ((), (size,)):
        raise InputError(f"exposure must be one number or one for each of {size} rows, not of shape {exposures.shape}")
    exposures = exposures * np.ones(size)

    # Most of a row's numbers are its design: about three matrices like that of the cells.
    if 3 * unfolder.plan.cells.matrix.size * size > MOST_STORED_NUMBERS:
        raise InputError(f"{size:,} rows would store more than {MOST_STORED_NUMBERS:,} numbers: unfold them in parts")

    varies = any(each is not backgrounds[0] for each in backgrounds)
    parts = [as_backgrounds(each, bins, model.likelihood.signed) for each in backgrounds if varies]
    models = [_with_backgrounds(model, each) for each in parts] or [model] * size
    measured = [each.checked_counts(rows_of(experiments.measured, k)) for k, each in enumerate(models)]
    result: Estimate
    if model.assume in STRICT or (varies and not _share_a_program(models)):
        rows = [unfold(response, *row, **options) for row in zip(measured, backgrounds, strict=True)]
        if exposure is not None:
            rows = [row.scale(1 / each, "events / exposure") for row, each in zip(rows, exposures, strict=True)]
        return Batch.of(rows)

    own = stacked([tuple(each.values()) for each in parts]) if varies else ()
    lanes = lanes_for(unfolder.floats_per_toy)
    designs, found = map_batched(_unfold_row, unfolder.plan, (experiments, own), lanes=lanes, progress="unfoldings")
    # These two do not depend on the counts.
    shared = designs._replace(efficiency=rows_of(designs.efficiency, 0), simulated=rows_of(designs.simulated, 0))
    found = found.labelled(replace(model, design=shared), experiments)
    fields = vars(found) | {"model": model, "labels": found.labels._replace(title="Unfolding")}
    result = assembled(Unfoldings, **fields, designs=designs, backgrounds=own)
    if not is_traced(found.status) and not np.all(result.converged):
        failed = name_bins(~np.asarray(result.converged)).replace("bin", "row")
        warn(f"the unfolding failed in {failed}: print result[k] for the reason")
    if exposure is None:
        return result
    step = Step(Sparse.identity(model.bins.size), divisor=exposures[:, None])
    return Derived.of(result, Derivation(step, model.bins, result.labels._replace(quantity="events / exposure")))


class Unfoldings(Unfolding):
    """A batch whose rows share the `model`, but for their `designs` and any `backgrounds`, in the model's order."""

    designs: Design
    backgrounds: tuple[Background, ...]

    def _rows(self, key: ArrayLike) -> Any:
        found = super()._rows(key)
        if found.values.ndim > 1:
            return found
        fields = dict(vars(found))
        model = replace(found.model, design=fields.pop("designs"))
        if own := fields.pop("backgrounds"):
            assert model.backgrounds
            model = _with_backgrounds(model, dict(zip(model.backgrounds.names, own, strict=True)))
        return assembled(Unfolding, **fields | {"model": model})


def _unfold_row(plan: Plan, row: tuple[Experiment, tuple[Background, ...]]) -> tuple[Design, Unfolding]:
    experiment, own = row
    if own:
        plan = plan._replace(model=_with_backgrounds(plan.model, {str(k): part for k, part in enumerate(own)}))
    design, found = unfolded(plan, experiment)
    return design, found.constrained()


def _with_backgrounds(model: LinearModel, parts: dict[str, Background]) -> LinearModel:
    background = parts[UNNAMED] if list(parts) == [UNNAMED] else parts
    return replace(model, background=background, backgrounds=Backgrounds.of(parts) if parts else None)


def _share_a_program(models: list[LinearModel]) -> bool:
    """Whether their backgrounds are of one kind, fill the same reco bins, and are the nominal of no varied sample."""
    kinds = {(jax.tree.structure(each.backgrounds), np.flatnonzero(each._unfed).tobytes()) for each in models}
    shifted = any(isinstance(stack.effect, BackgroundShift) for stack in models[0].sources.as_given.stacks)
    return len(kinds) == 1 and not shifted


def _by_row(background: Any, size: int, bins: Binning) -> list[Any]:
    """The background of each row. One that serves all is repeated."""
    rows = [background] * size
    if isinstance(background, Mapping):
        datasets = bins.parts if isinstance(bins, Stacked) else {}
        own = {name: _by_row(part, size, datasets.get(name, bins)) for name, part in background.items()}
        if any(each[0] is not background[name] for name, each in own.items()):
            rows = [{name: each[k] for name, each in own.items()} for k in range(size)]
    elif isinstance(background, OffRegion):
        if len(background.counts) == size * bins.size:
            whole = jax.tree.map(lambda leaf: leaf.reshape(size, -1), background)
            rows = [rows_of(whole, k) for k in range(size)]
    elif isinstance(background, list | tuple) and not all(np.isscalar(x) or isinstance(x, list) for x in background):
        rows = list(background)
    elif not is_histogram(background) and np.ndim(background) > 1 and np.shape(background) != bins.shape:
        given = as_rows("background", background, bins, nonnegative=False)
        rows = [rows_of(given, k) for k in range(len(given))]
    if len(rows) != size:
        raise InputError(f"background must be one for all rows or one for each of {size}, but there are {len(rows)}")
    return rows
