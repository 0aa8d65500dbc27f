"""Parquet files and data frames read as pandas reads them."""

from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix

DECIMALS = [Decimal("0.1"), None, Decimal("123456789.123457"), Decimal("-7.000003")]
COLUMNS = {
    "uint8": np.array([0, 255, 3, 3], np.uint8),
    "int64": np.array([-(2**40), 2**53 - 1, 1, 0]),
    "uint64": np.array([2**64 - 1, 0, 1, 1], np.uint64),
    "float16": np.array([0.1, np.nan, 2, 2], np.float16),
    "float32": np.array([0.1, np.inf, 1e8, 0], np.float32),
    "float64": np.array([1e8 + 0.1, np.nan, 5e-324, -0.0]),
    "bool": np.array([True, False, True, True]),
    "Int16": pd.array([1, None, -3, 1], "Int16"),
    "Float32": pd.array([0.1, None, 3, 1], "Float32"),
    "boolean": pd.array([True, None, False, True], "boolean"),
    "arrow": pd.array([7, None, 2**40, 7], "int64[pyarrow]"),
    "decimals": np.array(DECIMALS, object),
    "arrow decimals": pd.array(DECIMALS, pd.ArrowDtype(pa.decimal128(20, 6))),
    "objects": np.array([1, None, 2.5, 1], object),
}
INDEXES = {
    "names": pd.Index(list("pqrs")),
    "integers": pd.Index([7, 3, 9, 1], name="key"),
    "integers with a gap": pd.Index([7, None, 9, 1], dtype="Int64", name="key"),
    "a range": pd.RangeIndex(10, 18, 2, name="key"),
    "a falling range": pd.RangeIndex(3, -9, -3, name="key"),
    "categories": pd.CategoricalIndex(list("xyxy")),
}


def values(matrix):
    return matrix._dataset.source.read(slice(None))


@pytest.fixture(params=["pandas", "dask", "file", "folder"])
def held(request, tmp_path):
    def hold(frame):
        path = tmp_path / "t.parquet"
        if request.param == "pandas":
            return frame
        if request.param == "dask":
            with dask.config.set({"dataframe.convert-string": False}):
                return dd.from_pandas(frame, 2, sort=False)
        if request.param == "file":
            frame.to_parquet(path, row_group_size=3)
        else:
            path.mkdir(exist_ok=True)
            frame[:1].to_parquet(path / "part.2.parquet")
            frame.iloc[1:, ::-1].to_parquet(path / "part.10.parquet")
        return path

    return hold


def test_any_mix_of_types_gives_each_value_exactly(held, rng):
    pairs = [rng.choice(list(COLUMNS), 2, replace=False) for _ in range(6)]
    for names in [list(COLUMNS), *pairs]:
        frame = pd.DataFrame({str(name): COLUMNS[name] for name in names})
        expected = [[np.nan if pd.isna(v) else float(v) for v in frame[name]] for name in names]
        matrix = open_matrix(held(frame))
        assert_array_equal(values(matrix).astype(float).T, expected)
        assert_array_equal(matrix.feature_names, names)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_an_index_labels_the_rows_and_is_no_feature(held, index):
    matrix = open_matrix(held(pd.DataFrame({"a": [1.5, 2, 3, 1], "b": 0.5}, index)))
    assert list(matrix.feature_names) == ["a", "b"]
    labels = matrix._samples.labels("sample")
    known = ~index.isna()
    assert [str(label).removesuffix(".0") for label in labels[known]] == [*map(str, index[known])]
    assert all(str(label) in ("None", "nan", "<NA>") for label in labels[~known])


@pytest.mark.parametrize(
    "cells",
    [list("1234"), pd.Categorical(list("1212")), pd.date_range("2020", periods=4), [[1.0]] * 4],
    ids=["text", "categories", "dates", "lists"],
)
def test_a_column_of_another_type_is_named(held, cells):
    source = held(pd.DataFrame({"a": [1.5, 2, 3, 1], "odd": cells}))
    with pytest.raises(InputError, match="not numbers: 'odd'"):
        open_matrix(source)
    assert values(open_matrix(source, drop_columns=["odd"])).tolist() == [[1.5], [2], [3], [1]]


@pytest.mark.parametrize("first", [pa.float32(), pa.int8(), pa.null()])
def test_a_folder_takes_its_types_from_every_file(tmp_path, first):
    (path := tmp_path / "t.parquet").mkdir()
    pq.write_table(pa.table({"a": pa.array([None], first)}), path / "0.parquet")
    pq.write_table(pa.table({"a": [1e8 + 0.5]}), path / "1.parquet")
    assert_array_equal(values(open_matrix(path)), [[np.nan], [1e8 + 0.5]])


@pytest.mark.parametrize(
    ("second", "cause"),
    [({"a": [1.0], "c": [2.0]}, r"1\.parquet has other columns"), ({"a": ["x"]}, "numbers: 'a'")],
)
def test_files_that_disagree_are_refused(tmp_path, second, cause):
    (path := tmp_path / "t.parquet").mkdir()
    pq.write_table(pa.table({"a": [1.0]}), path / "0.parquet")
    pq.write_table(pa.table(second), path / "1.parquet")
    with pytest.raises(InputError, match=cause):
        open_matrix(path)


def test_the_keys_of_a_partitioned_folder_are_no_features(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2, 4], "year": [2020, 2020, 2021]})
    frame.to_parquet(path := tmp_path / "t.parquet", partition_cols=["year"])
    with pytest.raises(InputError, match="'year'"):
        open_matrix(path)
    assert values(open_matrix(path, drop_columns=["year"])).tolist() == [[1.5], [2], [4]]


def partitioned(*frames):
    return dd.from_map(pd.DataFrame.copy, frames, meta=frames[0][:0], enforce_metadata=False)


@pytest.mark.parametrize("first", [np.float32, np.int64])
def test_a_dask_frame_takes_its_types_from_every_partition(first):
    frame = partitioned(pd.DataFrame({"a": [1]}, dtype=first), pd.DataFrame({"a": [1e8 + 0.5]}))
    assert values(open_matrix(frame)).tolist() == [[1], [1e8 + 0.5]]


def test_a_partition_with_its_columns_in_another_order_is_refused():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(InputError, match="Partition 1"):
        open_matrix(partitioned(frame, frame[["b", "a"]]))
