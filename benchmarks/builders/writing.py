"""Writing rows to zarr, and leaving out those that repeat."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import zarr
from numpy.typing import NDArray

CHUNK_ENTRIES = 2**20


def csr_store(path: Path, matrix: sp.csr_array) -> Path:
    """Write a CSR array in anndata's layout, with zarr's default codec, zstd."""
    layout = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": matrix.shape}
    group = zarr.create_group(path, attributes=layout)
    for name, dtype in (("data", matrix.dtype), ("indices", np.int32), ("indptr", np.int64)):
        values = np.asarray(getattr(matrix, name), dtype)
        group.create_array(name, data=values, chunks=(CHUNK_ENTRIES,))
    return path


def unseen(rows: Iterable[NDArray], seen: set[bytes]) -> list[int]:
    """Return the places of the rows whose digests are not yet in `seen`, and add them to it."""
    places = []
    for place, row in enumerate(rows):
        digest = hashlib.sha1(row).digest()
        if digest not in seen:
            seen.add(digest)
            places.append(place)
    return places
