import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix


def test_a_numpy_array_is_not_copied(X):
    assert open_matrix(X)._dataset.source.array is X


def test_lists_and_masked_arrays(values_of):
    assert values_of(open_matrix([[1, 2], [3, 4]])).tolist() == [[1, 2], [3, 4]]
    masked = np.ma.masked_equal([[1, -9], [3, 4]], -9)
    assert_array_equal(values_of(open_matrix(masked)), [[1, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.ones(3), "Reshape your data"),
        (np.ones((2, 2), complex), "Complex"),
        ([["a", "b"]], "Expected numbers"),
        ([[1, 2], [3]], "not an array of numbers"),
        (3.0, "Expected at least 2 dimensions"),
    ],
)
def test_what_is_no_real_matrix_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        open_matrix(source)


@pytest.mark.parametrize("kind", [sp.csr_matrix, sp.csc_array, sp.coo_array, sp.lil_matrix])
def test_sparse_stays_sparse(counts, values_of, kind):
    matrix = open_matrix(kind(counts), features=0)
    assert matrix._dataset.source.sparse
    assert_array_equal(values_of(matrix), counts.T)


def test_the_callers_sparse_matrix_is_left_alone(values_of):
    given = sp.csr_array((np.array([1.0, 2, 3]), np.int64([1, 0, 1]), np.int64([0, 3])))
    assert values_of(open_matrix(given)).tolist() == [[2, 4]]
    assert (given.data.tolist(), given.indices.tolist()) == ([1, 2, 3], [1, 0, 1])
    assert given.indices.dtype == np.int64


@pytest.mark.parametrize("features", [0, 1])
def test_sparse_blocks_under_a_dense_meta(counts, values_of, features):
    blocks = da.from_array(counts, ((0, 20, 11), (5, 7))).map_blocks(sp.csc_matrix, meta=counts[:0])
    matrix = open_matrix(blocks, features=features)
    assert matrix._dataset.source.sparse
    assert_array_equal(values_of(matrix), counts if features else counts.T)


def test_a_dask_array_of_unknown_length(X, values_of):
    lazy = da.from_array(X, (5, 7))
    chosen = lazy[lazy[:, 0] > 0]
    assert_array_equal(values_of(open_matrix(chosen)), X[X[:, 0] > 0])
    assert np.isnan(chosen.shape[0])


def test_a_dask_array_of_many_axes(rng, values_of):
    cube = rng.normal(size=(5, 4, 6))
    matrix = open_matrix(da.from_array(cube, (2, 3, 4)), features=1)
    assert_array_equal(values_of(matrix), cube.transpose(0, 2, 1).reshape(30, 4))


@pytest.fixture
def frame():
    columns = {"a": [1.5, 2, 3], "b": pd.array([1, None, 3], "Int64"), "c": [True, False, True]}
    return pd.DataFrame(columns, index=["p", "q", "r"])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_data_frame_keeps_its_names(frame, values_of, lazy):
    matrix = open_matrix(dd.from_pandas(frame, 2) if lazy else frame)
    assert_array_equal(values_of(matrix), [[1.5, 1, 1], [2, np.nan, 0], [3, 3, 1]])
    assert (list(matrix.row_names), list(matrix.feature_names)) == (list("pqr"), list("abc"))
    assert matrix._dataset.in_memory != lazy


def test_a_text_column_is_never_dropped_in_silence(frame):
    frame.insert(0, "kind", list("xyz"))
    with pytest.raises(InputError, match=r"'kind'.*drop_columns"):
        open_matrix(frame)
    assert open_matrix(frame, drop_columns=["kind", "c"]).shape == (3, 2)
    assert list(open_matrix(frame, row_names="kind").row_names) == list("xyz")


def test_a_sparse_data_frame_stays_sparse(counts, values_of):
    matrix = open_matrix(pd.DataFrame(counts).astype(pd.SparseDtype(float, 0)))
    assert matrix._dataset.source.sparse
    assert matrix.feature_names is None
    assert_array_equal(values_of(matrix), counts)


def test_an_index_of_times_survives(X):
    times = pd.date_range("2020-01-01", periods=len(X), freq="6h")
    folded = open_matrix(pd.DataFrame(X, times)).unflatten(X[:, 0])
    assert_array_equal(folded["sample"], times)


@pytest.mark.parametrize("state", ["memory", "file", "loaded", "dask"])
def test_xarray_is_lazy_unless_it_is_in_memory(tmp_path, rng, values_of, state):
    times = xr.date_range("2001-01-01", periods=5, calendar="360_day", use_cftime=True)
    field = xr.DataArray(rng.normal(size=(3, 5, 4)), {"time": times}, ("y", "time", "x"), "t")
    source = field
    if state != "memory":
        field.to_zarr(tmp_path, consolidated=False)
        source = xr.open_zarr(tmp_path, chunks={} if state == "dask" else None, consolidated=False)
    matrix = open_matrix(source.load() if state == "loaded" else source, features=("y", "x"))
    assert matrix._dataset.in_memory == (state in ("memory", "loaded"))
    assert_array_equal(values_of(matrix), field.transpose("time", ...).values.reshape(5, 12))
    assert matrix.unflatten(np.arange(5)).indexes["time"].equals(times)


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize("form", ["memory", "h5ad", "backed", "zarr"])
def test_anndata(tmp_path, counts, values_of, kind, form):
    cells, genes = [f"cell{i}" for i in range(31)], [f"gène{i}" for i in range(12)]
    source = annotated = anndata.AnnData(kind(counts), layers={"twice": kind(2 * counts)})
    annotated.obs_names, annotated.var_names = cells, genes
    if form == "zarr":
        annotated.write_zarr(source := tmp_path / "a.zarr")
    elif form != "memory":
        annotated.write_h5ad(source := tmp_path / "a.h5ad")
        source = anndata.read_h5ad(source, backed="r") if form == "backed" else source

    matrix = open_matrix(source)
    assert_array_equal(values_of(matrix), counts)
    assert (list(matrix.row_names), list(matrix.feature_names)) == (cells, genes)
    assert matrix._dataset.in_memory == (form == "memory")
    assert matrix._dataset.source.sparse == (kind is not np.asarray)
    layer = open_matrix(source, variable="layers/twice", features=0)
    assert_array_equal(values_of(layer), 2 * counts.T)
    assert list(layer.feature_names) == cells


def test_an_option_that_would_do_nothing_is_refused(X):
    with pytest.raises(InputError, match="delimiter is for CSV"):
        open_matrix(X, delimiter=";")
    with pytest.raises(InputError, match="single array"):
        open_matrix(X, variable="a")
    with pytest.raises(InputError, match="not an array"):
        open_matrix(dask.delayed(X))


def test_what_numpy_would_unwrap_for_ever_is_refused_at_once():
    cells = anndata.AnnData(np.ones((700, 700), "f4"))
    with pytest.raises(InputError, match="items are not rows of numbers"):
        open_matrix(anndata.experimental.AnnCollection([cells]))
    assert open_matrix([cells, cells]).shape == (1400, 700)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "f2", ">f8", "g"])
@pytest.mark.parametrize("kind", [np.asfortranarray, np.matrix, list, np.ma.array, da.from_array])
def test_any_dense_array(counts, values_of, kind, dtype):
    values = counts.astype(dtype)
    assert_array_equal(values_of(open_matrix(kind(values))), values.astype(float))


@pytest.mark.parametrize("form", ["coo", "bsr", "dia", "dok"])
@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "g"])
def test_any_sparse_array(counts, values_of, form, dtype):
    given = sp.coo_array(counts.astype(dtype)).asformat(form)
    assert_array_equal(values_of(open_matrix(given)), given.toarray())


def test_masks_survive_in_rows_and_in_dask(counts, values_of):
    masked = np.ma.masked_equal(counts.astype("i2"), 1)
    for source in (list(masked), da.from_array(masked, 9, asarray=False)):
        assert_array_equal(values_of(open_matrix(source)), np.where(counts == 1, np.nan, counts))


@pytest.mark.parametrize(
    "labels",
    [
        pd.interval_range(0, 3),
        pd.period_range("2000", periods=3, freq="M"),
        pd.to_datetime(["2000", None, "2002"]),
        pd.date_range("2000", periods=3, tz="Europe/Oslo"),
        pd.to_timedelta([1, 2, None], "s"),
        pd.CategoricalIndex(list("aba")),
        np.array([1, "a", None], object),
        np.array([1j, 2, 3]),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_no_kind_of_coordinate_bars_an_xarray(values_of, labels):
    field = xr.DataArray(np.eye(3), {"x": labels, "also": ("y", labels)}, ("y", "x"), "t")
    field["x"].attrs = {"units": "furlongs", "calendar": 1}
    for source in (field, field.to_dataset().assign(note=("x", list("abc")))):
        assert_array_equal(values_of(open_matrix(source)), np.eye(3))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_matrix])
def test_an_index_outside_a_sparse_matrix_never_reaches_a_kernel(counts, kind):
    given = kind(counts)
    given.indices[0] = 10**8
    with pytest.raises(InputError, match="corrupt"):
        open_matrix(given)
