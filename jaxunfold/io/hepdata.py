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

from jaxunfold._core import Array, Float, InputError, Int, finite_part
from jaxunfold.io import export
from jaxunfold.io.files import FilePath, io_extra
from jaxunfold.results import Derived, Estimate, Joined, Recipe, open_bins

Word: TypeAlias = str | float
Qualifiers: TypeAlias = Mapping[str, Word | tuple[Word, str]]
Entry: TypeAlias = dict[str, object]

# HEPData's limits: on a file, which a matrix of more bins passes, on the names of keywords, and on texts.
MAX_BYTES = 10 * 2**20
MAX_MATRIX_BINS = 250
KEYWORDS = ("cmenergies", "observables", "phrases", "reactions")
LONGEST_KEYWORD = 128
LONGEST_LOCATION = 256
LONGEST_NAME = 64


class Table(NamedTuple):
    name: str
    description: str
    independent: list[Entry]
    dependent: list[Entry]


def to_hepdata(
    result: export.Results,
    folder: FilePath,
    *,
    name: str | None = None,
    units: str | Mapping[str, str] = "",
    description: str = "Unfolded spectrum.",
    location: str = "",
    comment: str = "Unfolded with jaxunfold.",
    keywords: Mapping[str, Word | Iterable[Word]] | None = None,
    qualifiers: Mapping[str, Word | tuple[Word, str]] | None = None,
    matrices: bool = True,
    joint: Estimate | None = None,
) -> Path:
    """Write a HEPData submission: the values with signed errors by source, and all that `compare` uses.

    | Table | Holds |
    |---|---|
    | Spectrum | The bins, the values with their errors by source, and any 95% upper limits |
    | Shifts | The signed shifts by each nuisance |
    | Covariance; Covariance part 1, ... | The covariance, and its parts by group, in the square of the values' unit |
    | Smearing | The smearing matrix, if there is one |
    | Comparison covariance; Comparison | The other terms of the test of a theory: a matrix; the offset and `poisson` |

    The tables' descriptions state the assumption, the formula of that test, and the width by which an open bin of a
    density was divided. "Save and publish a result" in the manual explains the test.

    - In Spectrum, all sources are stretched alike on each side of a value, so that in quadrature they give its 68%
      interval. Shifts holds the unstretched numbers.
    - What is not finite, such as a bin with an infinite error, is written as "-".
    - A source that adds nothing to any measured bin is left out. Of more than 20 parts of a covariance, the nuisances
      that are in no group share one.
    - Strict bounds have only the table Spectrum.
    - A submission that the folder holds already is kept. A second result adds "Spectrum (2)" and so on, in
      `spectrum-2.yaml`, and the same result again adds nothing. To start afresh, empty the folder.

    Each entry of a dict, and each observable or species of a joined result, gets its own tables in its own units, such
    as "Spectrum of pt". So does each row of a batch, whose name says if it failed. A joined result also keeps the
    tables of all its bins together, with their matrices only up to 250 bins. Any two entries that stem from one result
    get their covariance, "Covariance of pt and y". Those from separate unfoldings get none.

    Args:
        result: a result, a batch, or a dict of results by name.
        folder: the submission's folder, which is made if it does not exist.
        name: of the values; by default the result's own.
        units: likewise. A dict gives them for each observable, as in `{"pt": "pb/GeV"}`.
        description: of the spectrum's table.
        location: where that table stands in the paper.
        comment: on the whole submission.
        keywords: one or several for any of "cmenergies", "observables", "phrases" and "reactions".
        qualifiers: of the values, by name: a word, a number, or a pair of that and its unit.
        matrices: False writes only the spectrum and the shifts. It is needed for more than 250 bins.
        joint: for a dict such as `{"pt": whole.select("pt").density(), "y": whole.select("y").normalise()}`, the
            result `whole` of `unfold_events` or `join` from which its entries were selected.

    Returns:
        The folder.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> folder = ju.io.to_hepdata(result, "submission", name="muons", qualifiers={"depth": (1500, "m")})
        >>> sorted(path.stem for path in folder.iterdir())
        ['comparison', 'comparison_covariance', 'covariance', 'smearing', 'spectrum', 'submission']
    """
    results = export.parts(result)
    if matrices and max(len(each.values) for each in results.values()) > MAX_MATRIX_BINS:
        raise InputError(f"HEPData holds matrices of up to {MAX_MATRIX_BINS} bins: rebin, or say matrices=False")
    if len(location) > LONGEST_LOCATION:
        raise InputError(f"location has {len(location)} characters, past HEPData's limit of {LONGEST_LOCATION}")
    shared: Entry = {"location": str(location), "keywords": _keywords(keywords or {})}
    given = dict.fromkeys([*results, ""], units) if isinstance(units, str) else units
    if unknown := set(given) - {*results, ""}:
        raise InputError(f"units names {unknown.pop()!r}, but the results are {list(results)}")
    if isinstance(result, Estimate) and result.values.ndim == 1:
        results[""] = joint = result
    unit = {key: given.get(key) or each.unit for key, each in results.items()}
    spectra = {
        key: _spectrum(each, name or each.quantity, unit[key], description, qualifiers or {})
        for key, each in results.items()
    }
    # The spectra come first, so that HEPData numbers them as `to_yoda` does.
    tables = itertools.chain(
        spectra.items(),
        _cross_covariances(results, unit, joint) if matrices else (),
        ((key, table) for key, each in results.items() for table in _tables(each, spectra[key], unit[key], matrices)),
    )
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
        for key, table in tables:
            own = f" of {key}" * bool(key)
            if len(table.name + own) > LONGEST_NAME - len(" (99)"):
                raise InputError(f"{table.name + own!r} is too long a name for a table of HEPData")
            path = Path(draft, re.sub("[^a-z0-9]", "_", (table.name + own).lower()) + ".yaml")
            while path in drafts:
                path = path.with_stem(f"{path.stem}_")
            _write(path, [{"independent_variables": table.independent, "dependent_variables": table.dependent}])
            assumption = key in results and export.assumption(results[key])
            drafts[path] = table.name, own, table.description + f" Unfolded with {assumption}." * bool(assumption)
        # The first set of names under which no other table would be lost.
        for number in itertools.count(1):
            files = {path: folder / f"{path.stem}{f'-{number}' * (number > 1)}.yaml" for path in drafts}
            if all(filecmp.cmp(path, file, shallow=False) for path, file in files.items() if file.exists()):
                break
        mark = f" ({number})" * (number > 1)
        for path, (title, own, text) in drafts.items():
            text = re.sub("table (Spectrum|Comparison)", "\\g<0>" + (own + mark).replace("\\", "\\\\"), text)
            file = path.replace(files[path]).name
            index[file] = {"name": title + own + mark, "description": text, "data_file": file} | shared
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
    if result.is_strict:
        return
    if shifts := result.shifts:
        columns = [
            _column(each.name, shifts[each.name], units, {"source": each.source, "group": each.group})
            for each in result.labels.nuisances
        ]
        text = "How the values move if a nuisance parameter is one standard deviation higher."
        yield Table("Shifts", text, spectrum.independent, columns)
    if not matrices or len(result.values) > MAX_MATRIX_BINS:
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


def _cross_covariances(
    results: Mapping[str, Estimate], units: Mapping[str, str], joint: Estimate | None
) -> Iterator[tuple[str, Table]]:
    """J_a C J_b', for each two results that were derived from one with the covariance C."""
    for a, b in itertools.combinations([key for key, each in results.items() if key and not each.is_strict], 2):
        for (origin, left), (other, right) in itertools.product(
            _lineage(results[a], joint), _lineage(results[b], joint)
        ):
            if origin is other and origin.covariance is not None:
                matrix = left @ finite_part(origin.covariance) @ right.T
                text = f"Covariance of the values of {a} with those of {b}."
                unit = " ".join(f"({units[key]})" for key in (a, b) if units[key])
                yield f"{a} and {b}", _matrix(results[a], "Covariance", text, matrix, unit, (a, b), columns=results[b])
                break


def _lineage(result: Estimate, joint: Estimate | None) -> Iterator[tuple[Estimate, Float[Array, "bin earlier_bin"]]]:
    """The result and each that it was derived from, with its derivative by that one's values."""
    jacobian: Array = np.eye(len(result.values))
    members = list(zip(joint.parts, joint.bins.slices.values(), strict=True)) if isinstance(joint, Joined) else []
    while True:
        for part, bins in members:
            if part is result and joint is not None:
                yield joint, jacobian @ np.eye(len(joint.values))[bins]
        yield result, jacobian
        if not isinstance(result, Derived):
            return
        jacobian, result = result.step.pull(result.parent.values, jacobian), result.parent


def _spectrum(result: Estimate, name: str, units: str, description: str, given: Qualifiers) -> Table:
    qualifiers = {**given, **export.keywords(result)}
    values = export.measured_values(result)
    columns = [_column(name, values, units, qualifiers, _errors(result))]
    if np.any(result.is_limit):
        columns.append(_column(f"{name}, upper limit", result.upper_limits, units, {**qualifiers, "CL": "95%"}))
        description += " Where an upper limit is given, quote it in place of the value."
    if note := open_bins(result):
        description += f" Counting from 0, {note}."
    return Table("Spectrum", str(description), _bins(result, np.arange(len(values))), columns)


def _errors(result: Estimate) -> list[list[Entry]]:
    """Each bin's errors by source. "plus" is the shift for a higher nuisance, and so may be negative."""
    errors: list[list[Entry]] = [[] for _ in result.values]
    found = export.signed_errors(result)
    has_errors = np.any(list(found.values()), axis=(0, 1)) if found else []
    for source, ends in found.items():
        for i in np.flatnonzero(has_errors):
            minus, plus = ends[:, i].tolist()
            is_symmetric = abs(minus + plus) <= 1e-9 * abs(plus)
            error: Entry = {"symerror": plus} if is_symmetric else {"asymerror": {"minus": minus, "plus": plus}}
            errors[i].append(error | {"label": source})
    return errors


def _matrix(
    result: Estimate,
    name: str,
    description: str,
    matrix: Float[Array, "bin bin"],
    units: str,
    sides: tuple[str, str] = ("row", "column"),
    qualifiers: Qualifiers | None = None,
    columns: Estimate | None = None,
) -> Table:
    """The bins of the `columns` are those of another result, if one is given."""
    independent = []
    text = description
    both = (result, result if columns is None else columns)
    for each, index, side in zip(both, np.indices(matrix.shape).reshape(2, -1), sides, strict=True):
        if len(export.axes(each)) == 1 and not export.bin_names(each):
            independent += _bins(each, index, f" ({side})")
        else:
            independent.append(_variable(f"bin ({side})", "", [{"value": i} for i in index.tolist()]))
            order = "the table Spectrum" if columns is None else "their spectrum"
            text = f"{description} Bins are counted from 0, in the order of {order}."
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
