"""Parquet, written a row group at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from mvca_dask._matrix.axes import Axes
from mvca_dask._storage.exports.pieces import tables


def write(results: Mapping[str, Any], axes: Axes, _: Any, files: Mapping[str, Path]) -> None:
    (path,) = set(files.values())
    groups = (pa.Table.from_pandas(table, preserve_index=False) for table in tables(results, axes))
    first = next(groups)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)
