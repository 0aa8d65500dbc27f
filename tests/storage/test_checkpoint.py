import tracemalloc

import numpy as np
from numpy.testing import assert_array_equal

from mvca_dask._solvers.lanczos import KrylovBasis
from mvca_dask._storage.checkpoint import CheckpointFiles


def test_arrays_of_any_layout_come_back(tmp_path, X):
    state = {"turned": X.T, "strided": X[::2, 1:], "none": X[:0], "flag": np.array(True)}
    with CheckpointFiles(tmp_path, {}) as files:
        files.open("data")
        files.save(state)
        found = files.open("data")
    assert found.keys() == state.keys()
    for name, values in state.items():
        assert_array_equal(found[name], values, strict=True)


def test_saving_and_resuming_hold_a_basis_once(tmp_path):
    rows = np.arange(2**23, dtype=np.float64).reshape(32, -1)
    with CheckpointFiles(tmp_path, {}) as files:
        files.open("data")
        tracemalloc.start()
        try:
            files.save({"rows": rows})
            saving = tracemalloc.get_traced_memory()[1]
            basis = KrylovBasis.holding(files.open("data")["rows"], np.zeros((32, 30)), 34)
            resuming = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert saving < 0.6 * rows.nbytes  # NumPy writes through buffers of 16 MiB.
    assert resuming < 1.2 * rows.nbytes
    assert np.array_equal(basis.rows, rows)
