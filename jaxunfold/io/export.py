"""Results as histograms, data frames, CSV and ROOT files."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from jaxunfold._core import Array, ArrayLike, Float, InputError, bin_label, diagonal, is_traced, ratio, warn
from jaxunfold.detector import finite_edges
from jaxunfold.io.files import FilePath, io_extra, replacing
from jaxunfold.results import Estimate, Recipe, lacks_value, open_bins

if TYPE_CHECKING:
    import hist
    import pandas

# Past so many parts of a covariance, the nuisances that are in no group share one. Their shifts still tell them apart.
MOST_PARTS = 20
UNGROUPED = "ungrouped nuisances"

Results: TypeAlias = Estimate | Mapping[str, Estimate]


class Axis(NamedTuple):
    """The ends of each bin along one axis, infinite where it is open."""

    name: str
    unit: str | None
    low: Float[np.ndarray, " bin"]
    high: Float[np.ndarray, " bin"]

    def titled(self, suffix: str = "") -> str:
        return self.name + suffix + (f" ({self.unit})" if self.unit else "")

    @property
    def edges(self) -> Float[np.ndarray, " edge"]:
        return np.union1d(self.low, self.high)


def check_single(result: Estimate) -> None:
    """Other formats have no place for a status, so a failed fit must not leave unnoticed."""
    if is_traced(result):
        raise InputError("a traced result holds no numbers: export it outside jit, vmap and grad")
    if np.ndim(result.values) != 1:
        raise InputError("this holds many results, and the format only one: export result[k], or use save")
    if result.covariance is None:
        raise InputError("this result is too large to hold a covariance: rebin or project it first")
    if not result.converged:
        warn("exporting a result that did not converge; its numbers are not to be trusted")


def rows(result: Estimate) -> dict[str, Estimate]:
    """Those of a batch, as "row 0" and so on; or a single result under an empty name. A failed one says so."""
    if result.values.ndim != 2:
        return {"": result}
    return {f"row {k}" + " FAILED" * (not row.converged): row for k, row in enumerate(result)}


def parts(results: Results) -> dict[str, Estimate]:
    """The entries of a dict, the species of a joined result, the rows of a batch, or one result under an empty name."""
    if isinstance(results, Estimate) and results.values.ndim == 2:
        named = rows(results).items()
        return {f"{name} {row}".strip(): part for row, each in named for name, part in parts(each).items()}
    if not isinstance(results, Estimate):
        if not isinstance(results, Mapping) or {isinstance(each, Estimate) for each in results.values()} != {True}:
            raise InputError("give one result, or a dict of results by name")
        for each in results.values():
            check_single(each)
        return {str(name): each for name, each in results.items()}
    check_single(results)
    if results.bins is None or "" in results.bins.slices:
        return {"": results}
    return {name: results.select(name) for name in results.bins.slices}


def axes(result: Estimate) -> list[Axis]:
    """Empty where the bins have no edges."""
    bins = result.bins
    if bins is None or bins.ends is None:
        return []
    names: Sequence[str] = bins.axis_labels
    if len(set(filter(None, names))) != bins.ndim:
        names = ["true"] if bins.ndim == 1 else [f"true{i}" for i in range(bins.ndim)]
    return list(map(Axis, names, bins.axis_units, *(np.asarray(ends).T for ends in bins.ends)))


def bin_names(result: Estimate) -> list[str]:
    """Each bin's label, where edges alone do not tell the bins apart; else nothing."""
    bins = result.bins
    has_edges = bins is not None and bins.ends is not None and len(bins.species) == 1
    return [] if has_edges else [bin_label(bins, index) for index in range(len(result.values))]


def keywords(result: Estimate) -> dict[str, str]:
    """The options of `unfold` on which the intervals rest."""
    words = {"assume": result.assume, "prior": "fixed on prior_counts" * result.labels.fixed_prior}
    return {key: word for key, word in words.items() if word}


def assumption(result: Estimate) -> str:
    return result.assume and f'assume="{result.assume}": {result.labels.assumption}'


def sources(result: Estimate, by: str) -> dict[str, Float[Array, "bin bin"]]:
    """`Estimate.breakdown`, without the parts that only mark bins as unmeasured, or hold nothing."""
    return {name: part for name, part in result.breakdown(by).items() if part[np.isfinite(part)].any()}


def signed_errors(result: Estimate) -> dict[str, Float[np.ndarray, "2 bin"]]:
    """Each source's shift for a lower and for a higher nuisance, stretched to give the 68% interval in quadrature."""
    measured = np.isfinite(result.errors)
    found = sources(result, "source")
    variances = {name: np.where(measured, diagonal(part), 0).clip(0) for name, part in found.items()}
    total = sum(variances.values())
    reach = np.where(measured, np.array(result.interval()) - result.values, 0)
    shifts = result.shifts
    return {
        str(name): np.where(shifts.get(name, part) < 0, reach[::-1], reach) * np.sqrt(ratio(part, total))
        for name, part in variances.items()
    }


def covariance_by_group(result: Estimate) -> dict[str, Float[Array, "bin bin"]]:
    """Parts that add up to the covariance; nothing if it has only one."""
    found = sources(result, "group")
    if len(found) > MOST_PARTS:
        alone = [found.pop(each.name) for each in result.labels.nuisances if each.group == each.name in found]
        found |= {UNGROUPED: sum(alone, found.get(UNGROUPED, 0 * alone[0]))} if alone else {}
    return found if len(found) > 1 else {}


def chi2_formula(result: Estimate) -> str:
    """How an outsider repeats `Estimate.compare`."""
    normalise = "" if result.normalisation is None else ", normalised as they are over the bins of finite variance"
    return (
        f"To test a theory t, given in the bins and units of the values{normalise}: r = values - S t - offset, and "
        "chi2 = r' V^-1 r with V = C + diag(poisson |t|) + S T S'. S is the smearing matrix [unfolded, true], or the "
        "identity if there is none. C is the comparison covariance, T the theory's own, and poisson is zero except in "
        "bins that are held at zero. Leave out bins whose variance is not finite and positive. V may be singular: "
        "invert its correlation matrix without the eigenvalues below 1e-9 of the largest. Its rank is the number of "
        "degrees of freedom."
    )


def measured_values(result: Estimate) -> Float[np.ndarray, " bin"]:
    """NaN where the error is infinite."""
    return np.where(np.isfinite(result.errors), result.values, np.nan)


def _values(result: Estimate) -> Float[np.ndarray, " bin"]:
    return np.where(lacks_value(result), np.nan, result.values)


def _columns(result: Estimate) -> dict[str, np.ndarray]:
    if result.values.ndim == 2:
        if not len(result):
            raise InputError("the batch has no rows to export")
        tables = [_columns(row) for row in result]
        row = np.arange(len(result)).repeat(result.values.shape[1])
        own = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return {"row": row, **own, "converged": np.full(len(result), result.converged)[row]}
    check_single(result)
    columns: dict[str, ArrayLike] = {"bin": names} if (names := bin_names(result)) else {}
    for axis in axes(result):
        columns |= {axis.titled(" low"): axis.low, axis.titled(" high"): axis.high}
    low, high = result.interval()
    columns |= {
        "value": _values(result),
        "error": result.errors,
        "interval low": low,
        "interval high": high,
        "is limit": result.is_limit,
        "95% upper limit": result.upper_limits,
    }
    words = {"unit": result.unit, **keywords(result), "density": open_bins(result)}
    columns |= {name: word for name, word in words.items() if word}
    return {name: np.full(len(low), column) for name, column in columns.items()}


def to_pandas(result: Estimate) -> pandas.DataFrame:
    """Make a `pandas.DataFrame` with a row for each bin.

    The columns hold the bin's edges, its value, its error, the 68% interval, and the 95% upper limit if the bin is a
    limit. An unmeasured bin that nothing has filled has no value. Further columns appear where they apply:

    - "bin" names each bin, where edges alone do not tell the bins apart.
    - "unit" and "assume" are the result's own, and "prior" says that it was fixed on `prior_counts`.
    - "density" states the width by which an open bin of a density was divided.
    - "row" and "converged" belong to a batch, whose rows follow each other in one long table.

    Args:
        result: a result or a batch.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ju.io.to_pandas(result)[["true low", "true high", "value", "error"]].round(1)
           true low  true high  value  error
        0       0.0        1.0  100.0   15.5
        1       1.0        2.0  200.0   18.5
    """
    with io_extra():
        import pandas

    return pandas.DataFrame(_columns(result))


def to_csv(result: Estimate, path: FilePath) -> None:
    """Write the table of `to_pandas` as CSV, with every digit.

    It needs no pandas. Labels are put on one line. One that a spreadsheet would take for a formula gets the apostrophe
    that marks it as text.

    Args:
        result: a result or a batch.
        path: the file.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ju.io.to_csv(result, "result.csv")
        >>> ju.io.read_vector("result.csv:value").round(1)
        array([100., 200.])
    """
    columns = _columns(result)
    _write_rows([columns, *zip(*columns.values(), strict=True)], path)


def to_error_table(result: Estimate, path: FilePath, by: str = "source") -> None:
    """Write each bin's error in percent of its value, as CSV.

    The table has a column for each bin. It has a row for each source or group of errors, and one for the total.

    Args:
        result: a single result. Of a batch, give `result[k]`.
        path: the file.
        by: "source" or "group", as for `Estimate.breakdown`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.unfold(response, [150, 150], systematics=[ju.Systematic.rate("luminosity", 0.03)])
        >>> ju.io.to_error_table(result, "errors.csv")
        >>> import pandas
        >>> print(pandas.read_csv("errors.csv", index_col=0).loc["luminosity"].round().tolist())
        [3.0, 3.0]
    """
    check_single(result)
    values = np.abs(np.where(result.values == 0, np.nan, result.values))
    lines: list[list[object]] = [[f"{by} (%)", *(bin_label(result.bins, i) for i in range(len(values)))]]
    for name, part in (sources(result, by) | {"total": result.full_covariance}).items():
        lines.append([name, *np.round(100 * np.sqrt(np.maximum(diagonal(part), 0)) / values, 4)])
    _write_rows(lines, path)


def _write_rows(rows: Iterable[Iterable[object]], path: FilePath) -> None:
    with replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> object:
    """Text on one line. What a spreadsheet would take for a formula gets the apostrophe that marks it as text."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + " ".join(cell.splitlines())


def to_hist(result: Estimate) -> hist.Hist:
    """Make a `hist.Hist` of the values and their variances.

    A histogram has no place for correlations. Its `metadata` is a dict that holds `assume` and the `upper_limits`.
    Bins that are no grid lie on an axis of bin numbers.

    Args:
        result: a single result. Of a batch, give `result[k]`.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> print(ju.io.to_hist(result).values().round(1))
        [100. 200.]
    """
    check_single(result)
    histogram = _histogram(_grid(result), _values(result), result.errors**2, title(result))
    histogram.metadata = {"assume": "", **keywords(result), "upper_limits": np.asarray(result.upper_limits)}
    return histogram


def to_root(result: Estimate, path: FilePath) -> None:
    """Write a ROOT file with the spectrum, its shifts and covariances, and all that `compare` uses.

    | Name in the file | Holds |
    |---|---|
    | `values` | The values, with their variances |
    | `interval_low`, `interval_high` | The ends of the 68% intervals |
    | `upper_limit` | The 95% upper limit, or 0 in a bin that is no limit |
    | `edges/low0`, `edges/high0`, ... | The ends of each bin along each axis |
    | `slices/0`, ... | For `Slices`, the values in each slice |
    | `shifts/NAME` | The signed shifts by each nuisance |
    | `covariance`, `covariances/GROUP` | The covariance, and its parts by group |
    | `smearing` | The smearing matrix, if there is one, with the truth on y |
    | `comparison_covariance`, `smearing_offset`, `poisson` | The other terms of the test of a theory |
    | `readme` | A text with the assumption, the formula of that test, and the list of histograms |

    "Save and publish a result" in the manual explains the test.

    - ROOT cannot draw an infinite edge, so an open bin is as wide as its neighbour, and the axis' title says so.
      `edges/` has the true ends. For a density, `readme` states the width by which that bin was divided.
    - Bins that are no grid, or a grid of more than three axes, lie on one axis of bin numbers.
    - An unmeasured bin that nothing has filled is NaN.
    - A group that adds nothing to any measured bin is left out. Of more than 20 parts of a covariance, the nuisances
      that are in no group share one.
    - Strict bounds have no shifts and no matrices.

    Args:
        result: a result or a batch. Each row of a batch gets a folder, such as `row_0`, whose name says if it failed.
        path: the file.

    Examples:
        >>> response = ju.Response([[0.9, 0.3], [0.1, 0.7]], true_bins=[0, 1, 2])
        >>> result = ju.fit(ju.Model(response), [150, 150])
        >>> ju.io.to_root(result, "result.root")
        >>> print(ju.io.read_matrix("result.root:covariance").round())
        [[ 242. -142.]
         [-142.  342.]]
    """
    with io_extra():
        import uproot

    folders = {name.replace(" ", "_"): _root_objects(each) for name, each in rows(result).items()}
    with replacing(path) as draft, open(draft, "w+b") as file, uproot.recreate(file) as root:
        for folder, objects in folders.items():
            root.update({f"{folder}/{key}".lstrip("/"): each for key, each in objects.items()})


def _root_objects(result: Estimate) -> dict[str, hist.Hist | str]:
    check_single(result)
    grid = list(map(_drawable, _grid(result)))
    flat = grid if len(grid) == 1 else [_numbers(result)]
    # ROOT's histograms end at three axes.
    grid = grid if len(grid) <= 3 else flat
    values = _values(result)
    variances = result.errors**2
    objects: dict[str, hist.Hist | str] = {"values": _histogram(grid, values, variances, title(result))}

    def add(key: str, numbers: ArrayLike, label: str) -> None:
        objects[key] = _histogram(grid if np.ndim(numbers) == 1 else flat * 2, numbers, 0.0, label)

    for side, end in zip(("low", "high"), result.interval(), strict=True):
        add(f"interval_{side}", end, f"68% interval, {side} end")
    add("upper_limit", np.nan_to_num(result.upper_limits), "95% upper limit, or 0 in a bin that is no limit")
    for number, axis in enumerate(found := axes(result)):
        add(f"edges/low{number}", axis.low, axis.titled(" low"))
        add(f"edges/high{number}", axis.high, axis.titled(" high"))
    if len(found) == 2 > len(grid) and not bin_names(result):
        outer, inner = found
        for number, low in enumerate(np.unique(outer.low)):
            bins = outer.low == low
            label = f"{outer.titled()} from {low:g} to {outer.high[bins][0]:g}"
            axis = _drawable(inner._replace(low=inner.low[bins], high=inner.high[bins]))
            objects[f"slices/{number}"] = _histogram([axis], values[bins], variances[bins], label)
    notes = [assumption(result), open_bins(result), *map("bin {}: {}".format, range(len(values)), bin_names(result))]
    if not result.is_strict:
        recipe = Recipe.of(result)
        add("covariance", result.full_covariance, f"covariance ({result.covariance_kind})")
        for folder, named in (("shifts", result.shifts), ("covariances", covariance_by_group(result))):
            for key, (name, numbers) in zip(_keys(list(named)), named.items(), strict=True):
                add(f"{folder}/{key}", numbers, name)
        if recipe.smeared:
            add("smearing", recipe.smearing, "smearing: unfolded on x, true on y")
        add("smearing_offset", recipe.offset, "offset")
        add("comparison_covariance", recipe.covariance, "comparison covariance")
        add("poisson", recipe.poisson, "poisson")
        notes.insert(1, chi2_formula(result))
    objects["readme"] = "\n".join(filter(None, [*notes, f"Histograms: {', '.join(objects)}"]))
    return objects


def title(result: Estimate) -> str:
    text = f"{result.quantity} ({result.unit})" if result.unit else result.quantity
    return f"{text}, assumes {result.labels.assumption}" if result.assume else text


def _numbers(result: Estimate) -> Axis:
    low = np.arange(len(result.values))
    return Axis("bin", None, low, low + 1)


def _grid(result: Estimate) -> list[Axis]:
    """The axes of a histogram; bin numbers for bins that are no grid."""
    found = axes(result)
    if result.bins is None or bin_names(result) or len(result.bins.shape) != len(found):
        return [_numbers(result)]
    return found


def _drawable(axis: Axis) -> Axis:
    """ROOT cannot draw an infinite edge."""
    open_bins = [f"{name} bin open" for name, end in (("first", 0), ("last", -1)) if np.isinf(axis.edges[end])]
    edges = np.asarray(finite_edges(axis.edges))
    return Axis(", ".join([axis.titled(), *open_bins]), None, edges[:-1], edges[1:])


def _keys(names: Sequence[str]) -> list[str]:
    """Different keys without the signs that ROOT reads as folders, cycles or files. The titles keep the names."""
    keys: dict[str, None] = {}
    for name in names:
        key = name.translate(str.maketrans("/;:", "___")).strip() or "_"
        while key in keys:
            key += "_"
        keys[key] = None
    return list(keys)


def _histogram(grid: Sequence[Axis], values: ArrayLike, variances: ArrayLike, label: str) -> hist.Hist:
    with io_extra():
        import hist

    histogram_axes = [hist.axis.Variable(axis.edges, label=axis.titled()) for axis in grid]
    histogram = hist.Hist(*histogram_axes, storage=hist.storage.Weight(), label=label, name=label)
    histogram[...] = np.stack(np.broadcast_arrays(values, variances), axis=-1).reshape(*histogram.shape, 2)
    return histogram
