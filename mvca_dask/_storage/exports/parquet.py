"""Parquet, written a row group at a time."""

import pyarrow as pa
import pyarrow.parquet

from mvca_dask._storage.exports.pieces import Export, tables


def write(export: Export) -> None:
    path, results, axes = export.file, export.results, export.axes
    groups = (pa.Table.from_pandas(table, preserve_index=False) for table in tables(results, axes))
    first = next(groups)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)
