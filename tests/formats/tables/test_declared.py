"""Vectors, empty shards, deleted rows, formulas and identifiers in tables of simulated values."""

import dask
import dask.dataframe as dd
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import mvca_dask as md

VALUES = np.random.default_rng(0).normal(size=(7, 6))
GAPPED = np.where(np.isin(np.arange(7), (0, 1, 2, 5))[:, None], np.nan, VALUES)
LISTS = [None if np.isnan(row[0]) else row.tolist() for row in GAPPED]
FIXED = pa.array(LISTS, pa.list_(pa.float64(), 6))
VECTORS = {
    "list": pa.array(LISTS),
    "large": pa.array(LISTS, pa.large_list(pa.float64())),
    "fixed": FIXED,
    "tensor": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float64(), (2, 3)), FIXED),
}


@pytest.mark.parametrize("kind", VECTORS)
@pytest.mark.parametrize("folder", ["shards", "shards.parquet"])
def test_null_vectors_and_empty_shards(tmp_path, stored, kind, folder):
    (path := tmp_path / folder).mkdir()
    table = pa.table({"id": range(10, 17), "embedding": VECTORS[kind]})
    pd.DataFrame({"id": [], "embedding": []}, dtype=object).to_parquet(path / "0.parquet")
    for number, part in enumerate((table[:4], table[:0], table[4:]), 1):
        pq.write_table(part, path / f"{number}.parquet", row_group_size=2)
    if kind in ("fixed", "tensor") and int(pa.__version__.split(".")[0]) < 26:
        with pytest.raises(md.InputError, match="upgrade pyarrow"):
            stored(path)
        return
    assert_array_equal(stored(path), GAPPED)
    assert md.open_matrix(path, variable="embedding", dropna="rows").shape == (3, 6)
    with pytest.raises(md.InputError, match="no rows"):
        md.open_matrix([path / "0.parquet", path / "2.parquet"])


def test_a_tensor_is_flattened_in_the_order_that_it_declares(tmp_path, stored):
    kind = pa.fixed_shape_tensor(pa.float64(), (2, 3), permutation=(1, 0))
    tensors = pa.ExtensionArray.from_storage(kind, pa.array(VALUES.tolist(), kind.storage_type))
    pq.write_table(pa.table({"image": tensors}), path := tmp_path / "images.parquet")
    assert_array_equal(stored(path), tensors.to_numpy_ndarray().reshape(7, 6))


@pytest.mark.parametrize("kind", ["lists", "arrays", *VECTORS])
@pytest.mark.parametrize("lazy", [False, True])
def test_vectors_in_a_data_frame(values_of, kind, lazy):
    cells = {"lists": LISTS, "arrays": [row and np.array(row) for row in LISTS]}
    column = cells.get(kind) or pd.arrays.ArrowExtensionArray(VECTORS[kind])
    frame = pd.DataFrame({"id": range(10, 17), "text": "words", "embedding": column})
    with dask.config.set({"dataframe.convert-string": False}):
        matrix = md.open_matrix(dd.from_pandas(frame, 3) if lazy else frame, dropna="rows")
        assert_array_equal(values_of(matrix), VALUES[[3, 4, 6]])
    assert list(matrix.row_names) == ["13", "14", "16"]


def test_vectors_that_dask_reads_from_parquet(tmp_path, values_of):
    pq.write_table(pa.table({"embedding": VALUES.tolist()}), path := tmp_path / "a.parquet")
    assert_array_equal(values_of(md.open_matrix(dd.read_parquet(path))), VALUES)


@pytest.mark.parametrize(("cell", "cause"), [([1.0], "row 1 has 1 values"), ("a", "not lists")])
def test_a_cell_that_is_no_such_vector(cell, cause):
    with pytest.raises(md.InputError, match=cause):
        md.open_matrix(pd.DataFrame({"embedding": [[1.0, 2.0], cell]}))


def test_nullable_and_categorical_columns(tmp_path, stored):
    columns = {"a": ([4, None, 4], "Int8"), "b": ([True, False, None], "boolean")}
    frame = pd.DataFrame({name: pd.array(*column) for name, column in columns.items()})
    frame["kind"] = pd.Categorical(["x", "y", "x"])
    frame.to_parquet(path := tmp_path / "table.parquet")
    for source in (frame, path):
        assert_array_equal(stored(source, drop_columns="kind"), [[4, 1], [np.nan, 0], [4, np.nan]])
        with pytest.raises(md.InputError, match="not numbers: 'kind'"):
            md.open_matrix(source)


@pytest.mark.parametrize("name", ["table", "table.parquet"])
def test_the_live_rows_of_a_delta_table(tmp_path, stored, name):
    deltalake = pytest.importorskip("deltalake")
    path, frame = tmp_path / name, pd.DataFrame(VALUES, columns=list("abcdef"))
    for mode, rows in (("error", frame[:3]), ("overwrite", frame[3:5]), ("append", frame[5:])):
        deltalake.write_deltalake(path, rows.reset_index(drop=True), mode=mode)
        if mode == "overwrite":
            deltalake.DeltaTable(path).create_checkpoint()
    assert sorted(stored(path).tolist()) == sorted(VALUES[3:].tolist())
    next(path.glob("_delta_log/*.checkpoint.parquet")).unlink()
    assert sorted(stored(path).tolist()) == sorted(VALUES[3:].tolist())
    min(path.glob("_delta_log/0*.json")).unlink()
    with pytest.raises(md.InputError, match=r"Delta table.*deltalake"):
        md.open_matrix(path)


@pytest.mark.parametrize(
    ("marker", "kind"),
    [(".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Ice")],
)
def test_a_table_that_only_its_library_can_read(tmp_path, marker, kind):
    for name in (marker, "data/part.parquet"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("{}")
    with pytest.raises(md.InputError, match=kind):
        md.open_matrix(tmp_path)


@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
def test_formulas_that_were_never_computed(tmp_path, stored, writer):
    pytest.importorskip(writer)
    frame = pd.DataFrame({"a": [1.5, 2.5], "b": [4, 3], "ratio": ["=A2/B2", "=A3/B3"]})
    frame.to_excel(path := tmp_path / "book.xlsx", index=False, engine=writer)
    with pytest.raises(md.InputError, match="formula in C3 was never computed"):
        md.open_matrix(path)
    assert_array_equal(stored(path, drop_columns="ratio"), [[1.5, 4], [2.5, 3]])


def test_formulas_whose_results_were_given(tmp_path, stored):
    with pytest.importorskip("xlsxwriter").Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "twice"])
        for row, value in enumerate([1.5, 0, 4], 1):
            sheet.write(row, 0, value)
            sheet.write_formula(row, 1, f"=2*A{row + 1}", None, 2 * value)
    assert_array_equal(stored(path), [[1.5, 3], [0, 0], [4, 8]])


def test_a_sheet_of_notes_is_passed_over(tmp_path, stored):
    book = openpyxl.Workbook()
    book.active.append(["Measured in spring"])
    book.active.append(["Version", 2])
    sheet = book.create_sheet("plots")
    for row in (["a", "b"], [1.5, 4], [2.5, 3]):
        sheet.append(row)
    book.create_sheet("notes").append(["Ask before use."])
    book.save(path := tmp_path / "book.xlsx")
    assert_array_equal(stored(path), [[1.5, 4], [2.5, 3]])


@pytest.mark.parametrize(
    "heading", ["probeset", "entrez", "gene", "ENTREZID", "Probe Set", "taxid"]
)
def test_numbers_that_name_genes(stored, heading):
    frame = pd.DataFrame({heading: [780, 5982, 7849, 9310], "a": VALUES[:4, 0], "b": VALUES[:4, 1]})
    with pytest.raises(md.InputError, match="may name the rows"):
        md.open_matrix(frame)
    assert_array_equal(stored(frame, row_names=heading), VALUES[:4, :2])
