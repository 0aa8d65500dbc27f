"""Simulated matrices of any size, in memory and in zarr."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import zarr
from numpy.typing import NDArray

K = 16
CHUNK_ROWS = 65_536


def mixture_chunks(n_rows: int, n_columns: int, chunk_rows: int) -> Iterator[NDArray[np.float32]]:
    """Yield Dirichlet(0.15) mixtures of 16 gamma(0.6) sources, plus uniform noise below 0.1."""
    rng = np.random.default_rng(0)
    sources = rng.gamma(0.6, size=(K, n_columns)).astype(np.float32)
    for start in range(0, n_rows, chunk_rows):
        shares = rng.dirichlet(np.full(K, 0.15), min(chunk_rows, n_rows - start))
        rows = shares.astype(np.float32) @ sources
        rows += 0.1 * rng.random(rows.shape, np.float32)
        yield rows


def mixtures(n_rows: int, n_columns: int = 128) -> NDArray[np.float32]:
    return np.concatenate(list(mixture_chunks(n_rows, n_columns, CHUNK_ROWS)))


def mixture_store(
    path: Path, n_rows: int, n_columns: int = 128, chunk_rows: int = CHUNK_ROWS
) -> Path:
    """Write the mixtures with zstd, a chunk at a time."""
    array = zarr.create_array(
        path,
        shape=(n_rows, n_columns),
        chunks=(chunk_rows, n_columns),
        dtype="float32",
        compressors=zarr.codecs.ZstdCodec(),
    )
    for index, rows in enumerate(mixture_chunks(n_rows, n_columns, chunk_rows)):
        array.blocks[index] = rows
    return path


def topics(n_rows: int, n_words: int, per_row: int = 50) -> sp.csr_array:
    """Return word counts. Words follow Zipf's law, in one order that all documents share and in
    one for each of 16 topics of unequal size; a document draws 70% of its words from its topic.
    """
    rng = np.random.default_rng(0)
    orders = np.stack([rng.permutation(n_words) for _ in range(K + 1)]).astype(np.int32)
    zipf = np.cumsum(1 / (np.arange(n_words) + 10))
    sizes = np.linspace(1, 3, K)
    parts = []
    for start in range(0, n_rows, CHUNK_ROWS):
        shape = (min(CHUNK_ROWS, n_rows - start), 2 * per_row)
        topic = rng.choice(K, (shape[0], 1), p=sizes / sizes.sum())
        ranks = zipf.searchsorted(rng.random(shape) * zipf[-1])
        words = np.sort(orders[np.where(rng.random(shape) < 0.7, topic, K), ranks])
        # Of twice as many words as are wanted, keep a random choice of the distinct ones.
        repeated = np.diff(words, prepend=-1) == 0
        kept = np.sort(np.argsort(rng.random(shape) + repeated)[:, :per_row])
        columns = np.take_along_axis(words, kept, axis=1).ravel()
        counts = rng.geometric(0.7, columns.shape).astype(np.float32)
        offsets = np.arange(0, len(columns) + 1, per_row, dtype=np.int32)
        parts.append(sp.csr_array((counts, columns, offsets), (shape[0], n_words)))
    matrix = sp.vstack(parts, format="csr")
    matrix.sum_duplicates()
    return matrix
