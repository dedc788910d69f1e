"""Results as HEPData submissions."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxunfold._core.display import bin_labels
from jaxunfold.errors import InputError
from jaxunfold.io import export
from jaxunfold.io.files import FilePath, io_extra
from jaxunfold.results.estimate import Estimate, variances

MAX_MATRIX_BINS = 250  # beyond it a matrix passes HEPData's limit of 10 MB a file

# Strongly correlated bins need far more than hepdata_lib's five digits to keep the covariance positive.
_DIGITS = 12
_DESCRIPTIONS = {
    "covariance": "Covariance of the unfolded values ({kind}).",
    "smearing": "Smearing matrix: the derivative of each unfolded value with respect to each true value.",
}


def to_hepdata(
    result: Estimate,
    folder: FilePath,
    *,
    name: str | None = None,
    units: str = "",
    description: str = "Unfolded spectrum.",
    location: str = "",
    comment: str = "Unfolded with jaxunfold.",
    keywords: Mapping[str, Sequence[Any]] | None = None,
    matrices: bool = True,
) -> Path:
    """Write a submission into `folder`: the values with errors by source, the covariance and the smearing.

    `name` and `units` are those of the values. Every source is stretched alike on each side of a value, so
    that in quadrature they give its 68% interval. A bin with an infinite error is written as "-".
    """
    with io_extra():
        import hepdata_lib
        import yaml

    export.check_single(result)
    if matrices and len(result.values) > MAX_MATRIX_BINS:
        raise InputError(f"HEPData holds matrices of up to {MAX_MATRIX_BINS} bins: rebin, or say matrices=False")
    values = _variable(name or result.quantity, _cells(result.values, np.isfinite(result.errors)), units)
    for source, ends in _errors_by_source(result).items():
        uncertainty = hepdata_lib.Uncertainty(source, is_symmetric=False)
        uncertainty.values = ends
        values.add_uncertainty(uncertainty)
    tables = {"spectrum": (description, [*_bins(result, np.arange(len(result.values))), values])}
    for title, matrix in (export.matrices(result) if matrices else {}).items():
        entries = _variable(title, _cells(matrix.ravel(), np.isfinite(matrix.ravel())))
        text = _DESCRIPTIONS[title].format(kind=result.covariance_kind)
        tables[title] = text, [*_matrix_bins(result, title), entries]

    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write a submission into {folder}: it is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    # Submission.create_files is avoided, since it overwrites submission.tar.gz in the working folder.
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        preamble = yaml.safe_dump({"comment": comment}, explicit_start=True)
        Path(draft, "submission.yaml").write_text(preamble, encoding="utf-8")
        for title, (text, variables) in tables.items():
            table = hepdata_lib.Table(title.capitalize())
            table.description, table.location, table.variables = text, location, variables
            table.keywords = {keyword: list(words) for keyword, words in (keywords or {}).items()}
            table.write_yaml(draft)
        for file in os.listdir(draft):
            os.replace(Path(draft, file), folder / file)
    for title in set(_DESCRIPTIONS) - set(tables):  # an earlier result's matrices would not belong
        (folder / f"{title}.yaml").unlink(missing_ok=True)
    return folder


def _cells(numbers: Any, known: Any) -> list[Any]:
    return [float(number) if is_known else "-" for number, is_known in zip(numbers, known, strict=True)]


def _variable(name: str, values: list[Any], units: str = "", independent: bool = False) -> Any:
    import hepdata_lib

    variable = hepdata_lib.Variable(
        name,
        is_independent=independent,
        is_binned=isinstance(values[0], tuple),
        units=units,
        values=values,
        zero_uncertainties_warning=False,
    )
    variable.digits = _DIGITS
    return variable


def _bins(result: Estimate, index: np.ndarray, suffix: str = "") -> list[Any]:
    cells: dict[str, list[Any]] = {
        label: list(zip(low.tolist(), high.tolist(), strict=True))
        for label, (low, high) in export.bin_ends(result).items()
    }
    if not cells:
        cells = {"bin": [int(label) if label.isdecimal() else label for label in bin_labels(result.bins)]}
    return [_variable(label + suffix, [c[i] for i in index], independent=True) for label, c in cells.items()]


def _matrix_bins(result: Estimate, title: str) -> list[Any]:
    size = len(result.values)
    suffixes = (" (unfolded)", " (true)") if title == "smearing" else (" (row)", " (column)")
    sides = zip(np.indices((size, size)).reshape(2, -1), suffixes, strict=True)
    if len(export.axes(result)) > 1:
        return [_variable(f"bin{suffix}", index.tolist(), independent=True) for index, suffix in sides]
    return [variable for index, suffix in sides for variable in _bins(result, index, suffix)]


def _errors_by_source(result: Estimate) -> dict[str, list[tuple[float, float]]]:
    measured = np.isfinite(result.errors)
    parts = {name: np.where(measured, variances(c), 0).clip(0) for name, c in result.breakdown().items()}
    total = sum(parts.values())
    reach = np.where(measured, np.array(result.interval()) - result.values, 0)
    shares = {name: np.sqrt(part / np.where(total > 0, total, 1)) for name, part in parts.items()}
    return {name: list(zip(*(share * reach).tolist(), strict=True)) for name, share in shares.items()}
