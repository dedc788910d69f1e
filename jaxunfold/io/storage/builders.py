"""How to make the objects whose constructors do not take a kind's entries as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxunfold._core import Array, Float, InputError, Int, Sparse, assembled, replace
from jaxunfold.detector import GeneratedPowerLaw, Response
from jaxunfold.io.storage.missing import Answers, IncompleteLinearModel, IncompleteModel, Missing, RecordedFit
from jaxunfold.methods.unfold.model import LinearModel
from jaxunfold.model import Model, Nuisance, ShapedSplines, ShapeLike
from jaxunfold.model.systematics.built_in import built_in_systematics
from jaxunfold.model.systematics.nuisances import Nuisances
from jaxunfold.results import Fit, Record


def sparse(
    data: Float[Array, " entry"], rows: Int[Array, " entry"], columns: Int[Array, " entry"], shape: tuple[int, int]
) -> Sparse:
    # Compiled code trusts these numbers.
    for index, size in zip((rows, columns), shape, strict=True):
        if index.shape != data.shape or index.dtype.kind not in "iu" or ((index < 0) | (index >= size)).any():
            raise InputError(f"a sparse matrix has entries outside its shape {shape}")
    return Sparse(data, rows, columns, shape)


def response(probabilities: bool, **arguments: Any) -> Response:
    """Weighted events may have given it an efficiency above one, which a bare matrix must not have."""
    return replace(Response(**arguments, probabilities=False), probabilities=probabilities)


def power_law(unit: str | None, **arguments: Any) -> GeneratedPowerLaw:
    return replace(GeneratedPowerLaw(**arguments), unit=unit)


def shaped_splines(
    shape: ShapeLike,
    initial: Float[Array, " shape"],
    names: Sequence[str] = (),
    bounds: Sequence[tuple[float, float]] = (),
    frozen: Sequence[bool] = (),
    **arguments: Any,
) -> ShapedSplines:
    return ShapedSplines(
        shape,
        dict(zip(names, initial, strict=True)) if names else initial,
        bounds=dict(zip(names, bounds, strict=True)),
        frozen=[name for name, is_frozen in zip(names, frozen, strict=True) if is_frozen],
        **arguments,
    )


def model(response: Response, labels: tuple[Nuisance, ...], **arguments: Any) -> Model:
    given = response
    names = tuple(label.name for label in labels)
    if (outside := response.outside) is not None:
        # A model that was built under a trace has a nuisance even for fakes without an uncertainty.
        systematic_names = {name for systematic in arguments["systematics"] for name in systematic.names}
        least = np.finfo(float).tiny * np.isin(outside.names, list(set(names) - systematic_names))
        given = replace(response, outside=replace(outside, uncertainty=np.maximum(outside.uncertainty, least)))
    built = replace((LinearModel if "design" in arguments else Model)(given, **arguments), response=response)
    if built.nuisance_names != names:
        # Earlier versions had no nuisances for open bins, and kept every replica.
        built = replace(built, systematics=tuple(arguments["systematics"]))
        own = [each for each in built_in_systematics(given, not built.is_linear) if each.name in names]
        built = replace(built, sources=Nuisances.of([*built.systematics, *own], given, built.backgrounds, None))
    if built.nuisance_names != names:
        raise InputError(f"a model has the nuisances {names}, but its parts make {built.nuisance_names}")
    return built


def incomplete_model(needed_name: str, arguments: Mapping[str, object]) -> IncompleteModel:
    fields = {"regularizer": None, "spectrum": None, "hessian_free": False, **arguments}
    if "design" in fields:
        fields.setdefault("resolution", 0.0)
    sources = Missing(needed_name, {"labels": fields.pop("labels")})
    kind = IncompleteLinearModel if "design" in fields else IncompleteModel
    return assembled(kind, **fields, sources=sources, backgrounds=Missing(needed_name, {}), dataset_sizes=())


def fit(model: Model, record: Record, answers: Answers | None = None, **fields: Any) -> Fit:
    """A fit holds no linearisation, but computes it on first use. The saved one spares it that."""
    fields |= {"model": model, "record": record._replace(linearisation=None)}
    built = RecordedFit(answers=answers or Answers(), **fields) if isinstance(model, IncompleteModel) else Fit(**fields)
    if record.linearisation is not None:
        Fit.linearisation.fset(built, record.linearisation)
    return built
