"""Results as HEPData submissions, in the format of hepdata-submission.readthedocs.io."""

from __future__ import annotations

import filecmp
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core import Array, Float, InputError, Int, diagonal, ratio
from jaxunfold.io import export
from jaxunfold.io.files import FilePath, io_extra
from jaxunfold.results import Estimate, Recipe, open_bins

Word: TypeAlias = str | float
Qualifiers: TypeAlias = Mapping[str, Word | tuple[Word, str]]
Entry: TypeAlias = dict[str, object]

# HEPData's limits: on a file, which a matrix of more bins passes, on the names of keywords, and on texts.
MAX_BYTES = 10 * 2**20
MAX_MATRIX_BINS = 250
KEYWORDS = ("cmenergies", "observables", "phrases", "reactions")
LONGEST_KEYWORD = 128
LONGEST_LOCATION = 256


class Table(NamedTuple):
    name: str
    description: str
    independent: list[Entry]
    dependent: list[Entry]


def to_hepdata(
    result: Estimate,
    folder: FilePath,
    *,
    name: str | None = None,
    units: str = "",
    description: str = "Unfolded spectrum.",
    location: str = "",
    comment: str = "Unfolded with jaxunfold.",
    keywords: Mapping[str, Word | Iterable[Word]] | None = None,
    qualifiers: Mapping[str, Word | tuple[Word, str]] | None = None,
    matrices: bool = True,
) -> Path:
    """Write a submission into `folder`: the values with signed errors by source, and all that `compare` uses.

    Every source is stretched alike on each side of a value, so that in quadrature they give its 68% interval.
    What is not finite, such as a bin with an infinite error, is written as "-".

    A submission that the folder holds already is kept, and gains the tables "Spectrum (2)" and so on.

    Args:
        name: of the values; by default the result's own.
        units: likewise.
        description: of the spectrum's table.
        location: where that table stands in the paper.
        comment: on the whole submission.
        keywords: one or several for any of "cmenergies", "observables", "phrases" and "reactions".
        qualifiers: of the values, by name: a word, a number, or a pair of that and its unit.
        matrices: False writes only the spectrum and the shifts.
    """
    export.check_single(result)
    if matrices and len(result.values) > MAX_MATRIX_BINS:
        raise InputError(f"HEPData holds matrices of up to {MAX_MATRIX_BINS} bins: rebin, or say matrices=False")
    if len(location) > LONGEST_LOCATION:
        raise InputError(f"location has {len(location)} characters, past HEPData's limit of {LONGEST_LOCATION}")
    shared: Entry = {"location": str(location), "keywords": _keywords(keywords or {})}
    assumption = result.assume and f" Unfolded with {export.assumption(result)}."
    units = units or result.unit
    spectrum = _spectrum(result, name or result.quantity, units, description, qualifiers or {})
    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write a submission into {folder}: it is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)

    with io_extra():
        import yaml

    listing = folder / "submission.yaml"
    earlier = yaml.safe_load_all(listing.read_bytes() if listing.exists() else "")
    index: dict[object, Entry] = {entry.get("data_file"): entry for entry in filter(None, earlier)}
    lines = f"{index.get(None, {}).get('comment', '')}\n{comment}".strip().splitlines()
    index.setdefault(None, {})["comment"] = "\n".join(dict.fromkeys(lines))

    with tempfile.TemporaryDirectory(dir=folder) as draft:
        drafts = {}
        for table in _tables(result, spectrum, units, matrices):
            path = Path(draft, f"{table.name.lower().replace(' ', '_')}.yaml")
            _write(path, [{"independent_variables": table.independent, "dependent_variables": table.dependent}])
            drafts[path] = table.name, table.description + assumption
        # The first set of names under which no other table would be lost.
        for number in itertools.count(1):
            files = {path: folder / f"{path.stem}{f'-{number}' * (number > 1)}.yaml" for path in drafts}
            if all(filecmp.cmp(path, file, shallow=False) for path, file in files.items() if file.exists()):
                break
        mark = f" ({number})" * (number > 1)
        for path, (title, text) in drafts.items():
            text = re.sub("table (Spectrum|Comparison)", rf"\g<0>{mark}", text)
            file = path.replace(files[path]).name
            index[file] = {"name": title + mark, "description": text, "data_file": file} | shared
        _write(path := Path(draft, listing.name), list(index.values()))
        path.replace(listing)
    return folder


def _write(path: Path, documents: list[Entry]) -> None:
    import yaml

    with open(path, "w", encoding="utf-8") as file:
        yaml.dump_all(documents, file, yaml.CSafeDumper, default_flow_style=None, sort_keys=False, explicit_start=True)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} would pass HEPData's limit of 10 MB a file: rebin, or use fewer sources")


def _tables(result: Estimate, spectrum: Table, units: str, matrices: bool) -> Iterator[Table]:
    """One at a time, since a matrix takes far more memory as a table."""
    yield spectrum
    if result.is_strict:
        return
    if shifts := result.shifts:
        columns = [
            _column(each.name, shifts[each.name], units, {"source": each.source, "group": each.group})
            for each in result.labels.nuisances
        ]
        text = "How the values move if a nuisance parameter is one standard deviation higher."
        yield Table("Shifts", text, spectrum.independent, columns)
    if not matrices:
        return
    squared = units and f"({units})^2"
    text = f"Covariance of the unfolded values ({result.covariance_kind})."
    yield _matrix(result, "Covariance", text, result.full_covariance, squared)
    for number, (group, part) in enumerate(export.covariance_by_group(result).items(), 1):
        text = f"The part of the covariance that comes from: {group}."
        yield _matrix(result, f"Covariance part {number}", text, part, squared, qualifiers={"group": group})
    recipe = Recipe.of(result)
    if recipe.smeared:
        text = "Smearing matrix: the derivative of each unfolded value with respect to each true value."
        yield _matrix(result, "Smearing", text, recipe.smearing, "", ("unfolded", "true"))
    text = "The covariance of the values less a smeared theory; see the table Comparison."
    yield _matrix(result, "Comparison covariance", text, recipe.covariance, squared)
    columns = [_column("offset", recipe.offset, units), _column("poisson", recipe.poisson, units)]
    yield Table("Comparison", export.chi2_formula(result), spectrum.independent, columns)


def _spectrum(result: Estimate, name: str, units: str, description: str, given: Qualifiers) -> Table:
    qualifiers = {**given, **({"assume": result.assume} if result.assume else {})}
    values = np.where(np.isfinite(result.errors), result.values, np.nan)
    columns = [_column(name, values, units, qualifiers, _errors(result))]
    if np.any(result.is_limit):
        columns.append(_column(f"{name}, upper limit", result.upper_limits, units, {**qualifiers, "CL": "95%"}))
        description += " Where an upper limit is given, quote it in place of the value."
    if note := open_bins(result):
        description += f" Counting from 0, {note}."
    return Table("Spectrum", str(description), _bins(result, np.arange(len(values))), columns)


def _errors(result: Estimate) -> list[list[Entry]]:
    """Each bin's errors by source. "plus" is the shift for a higher nuisance, and so may be negative."""
    measured = np.isfinite(result.errors)
    found = export.sources(result, "source")
    parts = {name: np.where(measured, diagonal(part), 0).clip(0) for name, part in found.items()}
    total = sum(parts.values())
    reach = np.where(measured, np.array(result.interval()) - result.values, 0)
    shifts = result.shifts
    errors: list[list[Entry]] = [[] for _ in measured]
    for source, part in parts.items():
        ends = np.where(shifts.get(source, part) < 0, reach[::-1], reach) * np.sqrt(ratio(part, total))
        for i in np.flatnonzero(reach.any(axis=0) & (total > 0)):
            minus, plus = ends[:, i].tolist()
            is_symmetric = abs(minus + plus) <= 1e-9 * abs(plus)
            error: Entry = {"symerror": plus} if is_symmetric else {"asymerror": {"minus": minus, "plus": plus}}
            errors[i].append(error | {"label": str(source)})
    return errors


def _matrix(
    result: Estimate,
    name: str,
    description: str,
    matrix: Float[Array, "bin bin"],
    units: str,
    sides: tuple[str, str] = ("row", "column"),
    qualifiers: Qualifiers | None = None,
) -> Table:
    independent = []
    by_edges = len(export.axes(result)) == 1 and not export.bin_names(result)
    for index, side in zip(np.indices(matrix.shape).reshape(2, -1), sides, strict=True):
        numbers = [_variable(f"bin ({side})", "", [{"value": i} for i in index.tolist()])]
        independent += _bins(result, index, f" ({side})") if by_edges else numbers
    text = description if by_edges else f"{description} Bins are counted from 0, in the order of the table Spectrum."
    return Table(name, text, independent, [_column(name.lower(), matrix.ravel(), units, qualifiers)])


def _bins(result: Estimate, index: Int[np.ndarray, " row"], suffix: str = "") -> list[Entry]:
    """The variables that say which bin each row is."""
    variables = []
    if names := export.bin_names(result):
        cells: list[Entry] = [{"value": int(names[i]) if names[i].isdecimal() else names[i]} for i in index]
        variables.append(_variable(f"bin{suffix}", "", cells))
    for name, unit, low, high in export.axes(result):
        # HEPData takes only one underflow and one overflow bin on an axis.
        many_open = len(set(low[np.isinf(high)])) > 1 or len(set(high[np.isinf(low)])) > 1
        cells = [
            {"value": f"[{a}, {b})"} if many_open and np.isinf(b - a) else {"low": a, "high": b}
            for a, b in zip(low[index].tolist(), high[index].tolist(), strict=True)
        ]
        variables.append(_variable(name + suffix, unit, cells))
    return variables


def _variable(name: str, units: str | None, cells: list[Entry]) -> Entry:
    return {"header": {"name": str(name)} | ({"units": str(units)} if units else {}), "values": cells}


def _column(
    name: str,
    numbers: Float[Array, " row"],
    units: str,
    qualifiers: Qualifiers | None = None,
    errors: Sequence[list[Entry]] = (),
) -> Entry:
    cells: list[Entry] = [{"value": x if abs(x) < np.inf else "-"} for x in np.asarray(numbers, float).tolist()]
    for cell, own in zip(cells, errors, strict=False):
        cell |= {"errors": own} if own else {}
    listed = [_qualifier(*pair) for pair in (qualifiers or {}).items()]
    return _variable(name, units, cells) | ({"qualifiers": listed} if listed else {})


def _qualifier(name: str, given: Word | tuple[Word, str]) -> Entry:
    value, unit = given if isinstance(given, tuple) and len(given) == 2 else (given, "")
    return {"name": str(name), "value": _word(f"qualifier {name!r}", value)} | ({"units": str(unit)} if unit else {})


def _keywords(keywords: Mapping[str, Any]) -> list[Entry]:
    listed: list[Entry] = []
    for name, given in keywords.items():
        if name not in KEYWORDS:
            raise InputError(f"HEPData has no keyword {name!r}, only {', '.join(KEYWORDS)}")
        several = np.iterable(given) and not isinstance(given, str)
        words = [_word(f"keyword {name!r}", each) for each in (given if several else [given])]
        if any(len(str(word)) > LONGEST_KEYWORD for word in words):
            raise InputError(f"keyword {name!r} is past HEPData's limit of {LONGEST_KEYWORD} characters")
        listed.append({"name": str(name), "values": words})
    return listed


def _word(name: str, given: object) -> Word:
    """As one of Python's own types, which alone make portable YAML."""
    value = np.asarray(given).tolist()
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{name} must be a text or a number, not {given!r}")
    return value
