"""Parquet files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxunfold._core import Shaped
from jaxunfold.io.columns import Table


class ParquetTable(Table):
    """The table of a Parquet file. The index of a pandas frame is read only when it is asked for by name."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        import pyarrow.parquet

        # By default PyArrow keeps all that it has read of a file, and reads each group of rows whole.
        self.file = stack.enter_context(pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**16))
        schema = self.file.schema_arrow
        self.names = schema.names
        self.length = self.file.metadata.num_rows
        # An index that merely counts the rows is described there by a dict, and has no column.
        self.levels = [name for name in (schema.pandas_metadata or {}).get("index_columns", []) if name in self.names]
        if len(self.levels) == 1 and pyarrow.types.is_integer(schema.field(self.levels[0]).type):
            self.index = self.levels[0]

    def numeric(self) -> list[str]:
        from pyarrow import types

        return [
            field.name
            for field in self.file.schema_arrow
            if field.name not in self.levels
            and (types.is_integer(field.type) or types.is_floating(field.type) or types.is_boolean(field.type))
        ]

    def chunks(self, names: list[str], rows: int) -> Iterator[list[Shaped[np.ndarray, " row"]]]:
        for batch in self.file.iter_batches(rows, columns=names):
            yield [batch[name].to_numpy(zero_copy_only=False) for name in names]
