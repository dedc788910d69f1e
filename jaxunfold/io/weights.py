"""The published form of an unfolding without bins: a table of events, their weights and the modes of their errors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxunfold._core import Array, Float, InputError, Progress, is_traced
from jaxunfold.detector import Events
from jaxunfold.detector.columns import as_columns, column_names, column_units
from jaxunfold.io.files import FilePath, io_extra, replacing
from jaxunfold.methods.reweight.result import Reweighting
from jaxunfold.methods.reweight.sums import NOISE_MODES
from jaxunfold.results import SIMULATION, STATISTICAL

# Events that are written at a time; a multiple of `NOISE_MODES`.
ROWS = 2**14
# The modes that are left out of a source hold, together, less than this share of the largest statistical one.
NEGLIGIBLE = 1e-5


def write_weights(weights: Reweighting, path: FilePath, columns: Events | None = None) -> None:
    """Write the result of `reweight` as a table of events. `Reweighting.publish` does the same, and describes it.

    Args:
        weights: what `reweight` returned. It is refused unless it converged.
        path: the file, whose name ends in .parquet, .h5 or .hdf5.
        columns: more named columns to publish, with a value for each event.

    Examples:
        >>> x = np.linspace(0, 1, 1000)
        >>> weights = ju.reweight(ju.Simulation({"x": x}, {"x": x}), {"x": x[::2]})
        >>> ju.io.write_weights(weights, "weights.parquet")
        >>> list(ju.io.read_table("weights.parquet"))[:3]
        ['x', 'weight', 'mode:simulation:1']
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".parquet", ".h5", ".hdf5"):
        raise InputError(f"{path} must end in .parquet, .h5 or .hdf5")
    if is_traced(weights) or not weights.converged:
        raise InputError("only the weights of a converged fit, outside jit, vmap and grad, can be published")
    given = weights.true
    if columns is not None:
        if not (names := column_names(columns)):
            raise InputError("columns must have names, as in a dict or a DataFrame")
        numbers = as_columns("columns", columns, column_units("columns", columns), detected=weights.weights != 0)
        given |= zip(names, numbers, strict=True)
    modes = _named_modes(weights)
    for name in [*given, *modes]:
        if name == "weight" or (name in given and name.startswith("mode:")) or ("/" in name and suffix != ".parquet"):
            raise InputError(f"{name!r} cannot be the name of a column in {path}: give it another")
    given["weight"] = weights.weights
    with replacing(path) as draft:
        (_to_parquet if suffix == ".parquet" else _to_hdf5)(draft, _tables(weights, given, modes), len(weights.weights))


def _named_modes(weights: Reweighting) -> dict[str, Float[Array, " parameter"]]:
    """The simulation's own come first. Each other source is turned to its principal modes, of which few matter."""
    gram = np.linalg.inv(weights.inverse_gram)
    statistical = weights.modes[STATISTICAL]
    least = NEGLIGIBLE * np.linalg.eigvalsh(statistical @ gram @ statistical.T)[-1]

    def principal(rows: Array) -> list[Array]:
        sizes, directions = np.linalg.eigh(rows @ gram @ rows.T)
        return list(directions.T[np.cumsum(sizes) > least][::-1] @ rows)

    own, others = np.split(weights.modes[SIMULATION], [NOISE_MODES])
    sources = {SIMULATION: [*own, *principal(others)]}
    sources |= {name: principal(rows) for name, rows in weights.modes.items() if name != SIMULATION}
    for label, odd, even in zip(weights.nuisance_labels, *weights.shifts, strict=True):
        source = label.source + " (nuisance)" * (label.source in weights.modes)
        sources.setdefault(source, []).extend([odd, even] if even.any() else [odd])
    return {f"mode:{name}:{number}": row for name, rows in sources.items() for number, row in enumerate(rows, 1)}


def _tables(weights: Reweighting, given: dict[str, Array], modes: dict[str, Array]) -> Iterator[dict[str, Array]]:
    count = len(weights.weights)
    matrix = np.array(list(modes.values()))
    with Progress("publish", count) as progress:
        for start in range(0, count, ROWS):
            progress.at(start)
            rows = slice(start, start + ROWS)
            changes = weights.changes(rows, matrix)
            events = np.arange(len(changes))
            changes[events, events % NOISE_MODES] += weights.weights[rows] * weights.signs[rows]
            own = dict(zip(modes, np.ascontiguousarray(changes.T, np.float32), strict=True))
            yield {name: column[rows] for name, column in given.items()} | own


def _to_parquet(path: Path, tables: Iterator[dict[str, Array]], count: int) -> None:
    import pyarrow.parquet

    first = pyarrow.table(next(tables))
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(pyarrow.table(table))


def _to_hdf5(path: Path, tables: Iterator[dict[str, Array]], count: int) -> None:
    with io_extra():
        import h5py

    with h5py.File(path, "w", track_order=True) as file:
        for start, table in zip(range(0, count, ROWS), tables, strict=True):
            for name, column in table.items():
                file.require_dataset(name, (count,), column.dtype)[start : start + ROWS] = column
