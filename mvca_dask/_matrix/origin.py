"""TEMPORARY."""

from mvca_dask._matrix.matrix import File, Origin, open_variable

__all__ = ["File", "Origin", "open_variable"]
