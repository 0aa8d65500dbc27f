"""Our own stores, after a disk or a network has been unkind to them."""

import copy

import dask.array as da
import fsspec.config
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._sources import location
from mvca_dask._storage.convert import convert

ROWS = np.random.default_rng(0).random((200, 4))


def damaged(content, rng):
    """Yield the content cut short, and with one bit flipped, at its ends and in between."""
    for length in (0, len(content) // 2, len(content) - 1):
        yield content[:length]
    for place in (*rng.integers(12, size=2), *rng.integers(len(content), size=3), -1):
        changed = bytearray(content)
        changed[place] ^= 1 << rng.integers(8)
        yield changed


@pytest.mark.parametrize("kind", ["result", "dense", "sparse"])
def test_a_damaged_chunk_is_refused_by_name(kind, tmp_path, rng, values_of):
    def read():
        if kind != "result":
            return values_of(md.open_matrix(out))
        return np.r_[(model := md.load(out)).cluster_centers_.ravel(), model.labels_.compute()]

    out = tmp_path / "out.zarr"
    if kind == "result":
        md.KMeans(3, random_state=0).fit(ROWS).save(out, ROWS)
    else:
        convert(ROWS if kind == "dense" else sp.csr_array(ROWS), out)
    whole, n_refused = read(), 0
    chunks = [path for path in sorted(out.glob("**/c/**/*")) if path.is_file()]
    for chunk in chunks:
        content = chunk.read_bytes()
        for changed in damaged(content, rng):
            chunk.write_bytes(changed)
            try:
                assert_array_equal(read(), whole)  # A frame's header has bits that mean nothing.
            except md.InputError as error:
                assert chunk.relative_to(out).as_posix() in str(error)  # noqa: PT017
                n_refused += 1
        chunk.write_bytes(content)
    assert n_refused >= 7 * len(chunks) > 0


def test_a_root_that_was_cut_short_is_refused_by_name(tmp_path):
    md.PCA(2).fit(ROWS).save(tmp_path)
    root = tmp_path / "zarr.json"
    root.write_bytes(root.read_bytes()[:500])
    with pytest.raises(md.InputError, match=r"damaged: its zarr\.json"):
        md.load(tmp_path)


@pytest.fixture
def failing(monkeypatch):
    """Make an object store fail so many times at the first write or removal of each object."""
    monkeypatch.setattr(location, "PAUSES", (0, 0, 0))
    failures = []

    def fail(times, matching=""):
        def unreliable(name, method):
            def call(self, path, *arguments, **options):
                # Only checkpoints are streamed. Others open a file within `pipe_file`.
                chosen = matching in str(path) and (name != "open" or ".npz" in str(path))
                if chosen and failures.count((name, str(path))) < times:
                    failures.append((name, str(path)))
                    raise ConnectionResetError("reset by peer")
                return method(self, path, *arguments, **options)

            return call

        for name in ("open", "pipe_file", "rm_file"):
            method = getattr(MemoryFileSystem, name)
            monkeypatch.setattr(MemoryFileSystem, name, unreliable(name, method))
        return failures

    return fail


def test_passing_failures_of_an_object_store_are_retried(tmp_path, failing):
    failures, url = failing(2), f"memory://{tmp_path.name}"
    settings = copy.deepcopy((fsspec.config.conf, zarr.config.config))
    model = md.FuzzyCMeans(2, random_state=0, checkpoint=f"{url}/progress").fit(ROWS)
    model.save(f"{url}/out.zarr", da.from_array(ROWS))
    saved = zarr.open_array(f"{url}/out.zarr/memberships", mode="r")
    assert_allclose(saved[:], model.transform(ROWS))
    for part in ("memberships/c/0/0", "out.zarr/zarr.json", ".npz", ".mvca-lock"):
        assert any(part in path for _, path in failures)
    assert (fsspec.config.conf, zarr.config.config) == settings


def test_a_lasting_failure_leaves_the_earlier_result(tmp_path, failing):
    url = f"memory://{tmp_path.name}/out.zarr"
    md.PCA(1).fit(ROWS).save(url, ROWS)
    failing(4, matching="scores/0")
    with pytest.raises(md.InputError, match=r"out\.zarr could not be written in 4 tries: reset"):
        md.PCA(2).fit(ROWS).save(url, ROWS, overwrite=True)
    assert md.load(url).n_components == 1
