"""Many universes as their principal modes, which have the same covariance and cost only as their rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from jaxunfold._core import Array, InputError, dense, is_traced, ratio, replace
from jaxunfold.detector import Response
from jaxunfold.model.backgrounds import Backgrounds
from jaxunfold.model.systematics.effects import Context, Effect
from jaxunfold.model.systematics.systematic import Systematic
from jaxunfold.model.systematics.variations import BackgroundShift, ResponseShift

# Up to so many replicas stay parameters of their own. So many also tell the noise of all.
MOST_REPLICAS = 100
# Finding the modes of so many numbers takes 400 MB, and up to minutes.
MOST_NUMBERS = 50_000_000
# A mode is dropped if it holds less than the square of this share of any cell's variance.
LEAST_MODE = 1e-3


def with_principal_modes(
    systematics: Sequence[Systematic], response: Response, backgrounds: Backgrounds | None
) -> tuple[Systematic, ...]:
    """With one systematic in place of all of a name that have many replicas."""
    kept: list[Systematic] = []
    many: dict[str, list[Systematic]] = {}
    for each in systematics:
        is_many = each.source and each.modes is None and len(each.names) > MOST_REPLICAS
        (many.setdefault(each.name, []) if is_many and not is_traced(each, response, backgrounds) else kept).append(
            each
        )
    for name, group in many.items():
        if len({(each.names, each.profiled) for each in [*group, *kept] if each.source == name}) > 1:
            raise InputError(f"the systematics named {name!r} differ in their numbers of replicas, or in profiled")
        kept.append(_principal(group, Context(f"systematic {name!r}", np.zeros(1), np.ones(1), response, backgrounds)))
    return tuple(kept)


def _principal(group: Sequence[Systematic], context: Context) -> Systematic:
    first = group[0]
    count = len(first.names)
    # A systematic has the effects of all its replicas on one part of the model, and then those on the next.
    effects = [effect for each in group for effect, _ in each.effects]
    parts = [list(_bound(effects[start : start + count], context)) for start in range(0, len(effects), count)]
    shifts = [np.array([dense(each.odd) for each in part]) for part in parts]
    cells = np.concatenate([each.reshape(count, -1) / (abs(each).max() or 1) for each in shifts], axis=1)
    norms = np.linalg.norm(cells, axis=0)
    # Each cell counts alike, unless all its change may be rounding.
    left, sizes, _ = np.linalg.svd(cells / (norms + LEAST_MODE**2), full_matrices=False)
    modes = left[:, : max((sizes > LEAST_MODE).sum(), 1)].T
    found = []
    for part, own in zip(parts, shifts, strict=True):
        odd = np.tensordot(modes, own, 1)
        noise: Sequence[Array | None] = [None] * len(modes)
        if known := [each.noise for each in part[:MOST_REPLICAS] if each.noise is not None]:
            # The modes share the replicas' noise as they do the change of the counts, since both come from the weights.
            whole = sum(known) * count / MOST_REPLICAS
            counts = odd @ context.spectrum if part[0].moves_signal else odd.sum(axis=1)
            power = ratio(counts**2, whole).sum(axis=1)
            noise = [share * whole for share in ratio(power, power.sum())]
        found += [replace(part[0], odd=each, noise=variance) for each, variance in zip(odd, noise, strict=True)]
    names = tuple(f"{first.name} mode {k + 1}" for k in range(len(modes)))
    return replace(first, names=names, priors=first.priors[: len(modes)], effect=tuple(found), modes=modes)


def _bound(effects: Sequence[Effect], context: Context) -> Iterator[ResponseShift | BackgroundShift]:
    for number, effect in enumerate(effects):
        bound = (effect if number < MOST_REPLICAS else replace(effect, noise=np.zeros(()))).bind(context)
        assert isinstance(bound, ResponseShift | BackgroundShift)
        if (size := len(effects) * np.prod(bound.odd.shape)) > MOST_NUMBERS:
            raise InputError(
                f"{context.label} has {size:,} cells in all its replicas, past the limit of {MOST_NUMBERS:,}"
            )
        yield bound
