"""A source that changes between two passes."""

import dask
import numpy as np
import pytest
import scipy.sparse as sp
import zarr

import mvca_dask as md
from mvca_dask import extend
from mvca_dask._engine.cache import checksum

X = np.random.default_rng(0).random((60_000, 10))
X[0] = 0  # With an empty row stored, an absent chunk does not look like an unfinished store.
CHANGES = {
    "deleted": lambda path: (path / "c/29/0").unlink(),
    "one value": lambda path: zarr.open_array(path).set_basic_selection((59_000, 3), 0.5),
    "reordered": lambda path: zarr.open_array(path).set_basic_selection(
        slice(58_000, None), X[:57_999:-1]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_store_that_changes_is_refused(change, tmp_path, scheduler):
    path = tmp_path / "x.zarr"
    zarr.create_array(path, data=X, chunks=(2000, 10))
    with (
        dask.config.set({"mvca.memory": "2MB", "mvca.disk": 0}),
        extend.open_passes(path) as passes,
    ):
        for _ in range(2):
            assert passes.fold(lambda block: block.rows.sum()) == pytest.approx(X.sum())
        CHANGES[change](path)
        with pytest.raises(md.InputError, match=r"changed during the fit: rows 5\d{4} to 60000"):
            passes.fold(lambda block: block.rows.sum())


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_the_checksum_follows_every_bit_and_the_order(container):
    rng, rows = np.random.default_rng(0), X[:3000]
    changed = [rows, -rows, rows[::-1], rows[:, ::-1]]
    for place in rng.choice(rows.size, 50, replace=False):
        changed.append(rows.copy())
        changed[-1].view(np.uint64).flat[place] ^= np.uint64(1) << np.uint64(rng.integers(64))
    assert len({checksum(container(one)) for one in changed}) == len(changed)
    assert checksum(container(rows.copy())) == checksum(container(rows))
