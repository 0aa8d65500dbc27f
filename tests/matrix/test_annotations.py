"""Annotations from each format, and through all that is done to a matrix. The data is simulated."""

import gc
import pickle
import tracemalloc
import weakref

import anndata
import dask
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._formats import hdf5, text
from mvca_dask._storage.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore:.*([Zz]arr|Transforming to str)")
slow = pytest.mark.slow

#: What each column of `table` must come back as.
EXPECTED = {
    "kind": np.array(["T", None, "B", "T", "None", "é"], object),
    "batch": np.array([2, 1, 10, 1, 2, 2]),
    "dose": np.array([1, np.nan, 3, 3, 1, 20]),
    "age": np.array([1.5, 2.25, np.nan, 4, 5, 6]),
    "treated": np.array([True, False, True, True, False, False]),
    "code": np.array(["007", "1", "2", "2", "1", "007"], object),
}
NAMES, GENES = [f"c{i}" for i in range(6)], list("abcd")
VALUES = np.random.default_rng(0).gamma(1, size=(6, 4))


def table():
    types = {"kind": "category", "batch": "category", "dose": "Int64"}
    return pd.DataFrame(EXPECTED, NAMES).astype(types)


def cells(genes=GENES, obs=None):
    var = pd.DataFrame({"symbol": [g.upper() for g in genes], "start": [*map(ord, genes)]}, genes)
    obs = table() if obs is None else pd.DataFrame(obs, NAMES)
    return anndata.AnnData(sp.csr_matrix(VALUES[:, : len(genes)]), obs, var)


def assert_rows(matrix, expected=EXPECTED, rows=slice(None)):
    for name, values in expected.items():
        assert_array_equal(matrix.row_annotation(name), np.asarray(values)[rows], name, strict=True)


def assert_genes(frame, genes=GENES):
    pd.testing.assert_frame_equal(frame, cells(list(genes)).var)


@pytest.mark.parametrize("form", ["memory", "h5ad", "backed", pytest.param("zarr", marks=slow)])
def test_anndata(tmp_path, form):
    source = cells()
    source.raw, source.obsm["X_pca"] = cells(list("xyz")), VALUES[:, :2]
    source.layers["counts"] = VALUES
    if form != "memory":
        path = tmp_path / f"cells.{'zarr' if form == 'zarr' else 'h5ad'}"
        (source.write_zarr if form == "zarr" else source.write_h5ad)(path)
        source = anndata.read_h5ad(path, backed="r") if form == "backed" else path
    for variable, genes in {None: GENES, "layers/counts": GENES, "raw/X": "xyz"}.items():
        assert_rows(matrix := md.open_matrix(source, variable=variable))
        assert_genes(matrix.feature_annotations, genes)
    assert_rows(scores := md.open_matrix(source, variable="obsm/X_pca"))
    assert scores.feature_annotations.shape == (2, 0)
    assert_rows(md.open_matrix(source, features=0), {"start": [97, 98, 99, 100]})
    if form == "backed":
        source.file.close()


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_the_categories_of_old_anndata_files(tmp_path, version):
    codes, categories = np.array([1, -1, 0, 1, 2, 0], "i1"), np.array(["B", "T", "NK"], "S")
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file["X"] = VALUES
        file["var"] = np.rec.fromarrays([np.array(GENES, "S")], names="index")
        if version == "0.6":
            file["obs"] = np.rec.fromarrays([np.array(NAMES, "S"), codes], names="index,kind")
            file["uns/kind_categories"] = categories
        else:
            file["obs/_index"], file["obs/kind"] = np.array(NAMES, "S"), codes
            file["obs/__categories/kind"] = categories
            file["obs"].attrs.update({"_index": "_index", "column-order": ["kind"]})
    assert_rows(md.open_matrix(path), {"kind": ["T", None, "B", "T", "NK", "B"]})


@slow
@pytest.mark.filterwarnings("ignore")
def test_real_files_are_annotated_as_their_own_readers_say(real_data):
    newest = md.open_matrix(real_data / "written" / "anndata_0.14" / "d1.h5ad")
    assert_rows(newest, {"CD4/CD8": [1, 2]})
    for path in (real_data / "singlecell").glob("*.h5ad"):
        matrix, expected = md.open_matrix(path), anndata.read_h5ad(path, backed="r")
        for name, column in expected.obs.items():
            assert_array_equal(matrix.row_annotation(name), column.to_numpy())
        for name, column in expected.var.items():
            assert_array_equal(matrix.feature_annotations[name], column.to_numpy())
        expected.file.close()


@pytest.mark.parametrize("form", ["h5", "plain"])
def test_cell_ranger(tmp_path, counts, form):
    from tests.formats.test_single_cell import ANTIBODIES, IDS, TYPES, cell_ranger

    path = cell_ranger(tmp_path, counts, form)
    for kind in ("Gene Expression", ANTIBODIES):
        found = md.open_matrix(path, variable=kind).feature_annotations
        assert list(found["gene_symbols"]) == list(found.index) == list(IDS[kind == TYPES])
        assert set(found["feature_types"]) == {kind}


def test_loom(tmp_path):
    with h5py.File(path := tmp_path / "cells.loom", "w") as file:
        file["matrix"], file["col_attrs/umap"] = VALUES.T, VALUES[:, :2]
        file["row_attrs/Gene"], file["row_attrs/start"] = np.array(GENES, "S"), np.arange(4)
        file["col_attrs/CellID"] = np.array(NAMES, "S")
        file["col_attrs/kind"] = np.array(["&#233;"] * 6, "S")
    assert_rows(matrix := md.open_matrix(path), {"kind": np.array(["é"] * 6, object)})
    assert matrix.feature_annotations.to_dict("list") == {"start": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    "form",
    ["pandas", "csv", "parquet", *(pytest.param(f, marks=slow) for f in ("dask", "xlsx", "de"))],
)
def test_the_columns_that_a_table_leaves_out(tmp_path, form):
    frame = table().join(pd.DataFrame(VALUES, NAMES, GENES)).rename_axis("cell").reset_index()
    source = tmp_path / f"table.{'csv' if form == 'de' else form}"
    if form in ("pandas", "dask"):
        source = frame if form == "pandas" else dd.from_pandas(frame, 2)
    else:
        write = getattr(frame, {"xlsx": "to_excel", "de": "to_csv"}.get(form, f"to_{form}"))
        write(source, index=False, **({"sep": ";", "decimal": ","} if form == "de" else {}))
    options = {"row_names": "cell", "drop_columns": list(EXPECTED)}
    matrix = md.open_matrix(source, **options)
    assert_rows(pickle.loads(pickle.dumps(matrix)), {**EXPECTED, "cell": np.array(NAMES, object)})


@pytest.mark.parametrize("form", ["pandas", "csv", "headless", "parquet", "vectors", "lists"])
def test_dropped_columns_are_written_nowhere(tmp_path, form):
    secrets, dropped = [f"secret {i}" for i in range(6)], 4 if form == "headless" else "patient_id"
    frame = pd.DataFrame(VALUES, columns=GENES)
    if form in ("vectors", "lists"):
        frame = pd.DataFrame({"vector": list(VALUES), "site": list("aabbcc")})
    source = frame = frame.assign(patient_id=secrets)
    if form in ("csv", "headless"):
        frame.to_csv(source := tmp_path / "table.csv", index=False, header=form == "csv")
    elif form in ("parquet", "lists"):
        frame.to_parquet(source := tmp_path / "table.parquet")
    matrix = md.open_matrix([source, source], drop_columns=[dropped])[::-1]
    assert list(matrix.row_annotation(str(dropped))) == secrets[::-1] * 2

    convert(source, copy := tmp_path / "copy.zarr", drop_columns=[dropped])
    with pytest.raises(md.InputError, match="no annotation"):
        md.open_matrix(copy).row_annotation(str(dropped))
    assert md.open_matrix(copy).row_names is None
    md.PCA(1).fit(matrix).export(path := tmp_path / "scores.h5ad", matrix)
    obs = anndata.read_h5ad(path).obs
    assert "secret" not in obs.to_csv()
    assert ("site" in obs) == ("site" in frame)


def test_a_model_of_a_transposed_table_has_no_dropped_column():
    frame = pd.DataFrame(VALUES, columns=GENES).assign(note=list("abcdef"))
    matrix = md.open_matrix(frame, drop_columns=["note"], features=0)
    assert list(matrix.feature_annotations["note"]) == list("abcdef")
    assert "note" not in md.PCA(1).fit(matrix).feature_annotations_


@pytest.mark.parametrize("form", ["pandas", "parquet", pytest.param("dask", marks=slow)])
def test_the_columns_beside_vectors(tmp_path, form):
    source = table().assign(vector=list(VALUES))
    if form == "parquet":
        source.to_parquet(source := tmp_path / "table.parquet")
    elif form == "dask":
        with dask.config.set({"dataframe.convert-string": False}):
            source = dd.from_pandas(source, 2)
    assert_rows(md.open_matrix(source, variable="vector"))


def test_the_keys_in_the_folders_of_a_parquet_table(tmp_path):
    frame = pd.DataFrame(VALUES, columns=GENES).assign(site=["a/b", "a/b", "c", "c", "c", "d"])
    frame.to_parquet(path := tmp_path / "table.parquet", index=False, partition_cols=["site"])
    assert_rows(md.open_matrix(path, drop_columns=["site"]), {"site": frame["site"]})


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1,5", "n/a", "2"], [1.5, np.nan, 2]),
        (["1,234", "2", "3"], None),  # A thousand, or one and a bit.
        (["9007199254740993", "9007199254740992", "1"], None),
        (["None", "1", "2"], None),
    ],
)
def test_cells_become_numbers_only_where_nothing_is_lost(tmp_path, written, expected):
    lines = [f"{i};{i * i};{cell}" for i, cell in enumerate(written)]
    (path := tmp_path / "table.csv").write_text("\n".join(["a;b;note", *lines]))
    matrix = md.open_matrix(path, drop_columns=["note"], row_names=False)
    assert_rows(matrix, {"note": expected or np.array(written, object)})


@slow
def test_converting_a_long_column_of_text_holds_the_budget(tmp_path):
    notes = np.array([f"{i} {'word ' * 200}end" for i in range(20_000)], object)
    frame = pd.DataFrame({"x": list(np.ones((len(notes), 2))), "note": notes})
    frame.to_parquet(path := tmp_path / "table.parquet", row_group_size=500)
    with dask.config.set({"mvca.memory": 2**24}):
        tracemalloc.start()
        convert(path, copy := tmp_path / "copy.zarr")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**24
    assert_rows(md.open_matrix(copy), {"note": notes})


def test_large_identifiers_with_gaps_stay_distinct():
    frame = pd.DataFrame({"x": [0.5, 1, 2], "key": pd.array([2**53, None, 2**53 + 1], "Int64")})
    expected = {"key": [str(2**53), None, str(2**53 + 1)]}
    assert_rows(md.open_matrix(frame, drop_columns=["key"]), expected)


@slow
def test_coordinates_and_times(tmp_path):
    times, station = pd.date_range("2001-01-01", periods=6), ("time", list("xxyyzz"))
    coordinates = {"time": times, "station": station, "lat": [10.0, 20], "lon": [1.0, 2]}
    field = xr.DataArray(VALUES.reshape(6, 2, 2), coordinates, ("time", "lat", "lon"), "t")
    field.to_netcdf(path := tmp_path / "field.nc")
    for source in (field, path):
        matrix = md.open_matrix(source, features=("lat", "lon"))[::-2, 1:]
        assert_array_equal(matrix.row_annotation("time"), times[::-2])
        assert list(matrix.row_annotation("station")) == list("zyx")
        assert matrix.feature_annotations.to_dict("list") == {"lat": [10, 20, 20], "lon": [2, 1, 2]}


@slow
def test_wavelengths(tmp_path):
    envi = pytest.importorskip("spectral.io.envi")
    header = {"wavelength": [400, 500, 600, 700], "bbl": [1, 0, 1, 1]}
    envi.save_image(path := str(tmp_path / "scene.hdr"), VALUES.reshape(2, 3, 4), metadata=header)
    assert list(md.open_matrix(path).feature_annotations["band"]) == [400, 600, 700]


@pytest.mark.parametrize("rows", [slice(1, None), [4, 1, 1, 0], np.arange(6) != 2, slice(5, 0, -2)])
def test_annotations_follow_a_choice(tmp_path, rows):
    cells().write_h5ad(path := tmp_path / "cells.h5ad")
    matrix = md.open_matrix(path)[rows, 1:].log1p()[:, ["d", "b"]]
    assert_rows(matrix, rows=rows)
    assert_genes(matrix.feature_annotations, "db")


@pytest.mark.parametrize(
    ("join", "genes", "kept"),
    [("exact", "cab", "abc"), ("inner", "dcb", "bc"), ("outer", "dcb", "abcd")],
)
def test_a_stack(join, genes, kept):
    parts, mask = [cells(list("abc")), cells(list(genes))], np.arange(12) != 3
    parts[1].obs["own"] = 1
    matrix = md.open_matrix(parts, join=join, mask=mask)
    assert_rows(matrix, {name: np.tile(values, 2) for name, values in EXPECTED.items()}, mask)
    assert list(matrix.row_annotation("source")) == ["source 0"] * 5 + ["source 1"] * 6
    assert_genes(matrix.feature_annotations, kept)
    with pytest.raises(md.InputError, match=r"no annotation 'own'.*'kind'"):
        matrix.row_annotation("own")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1, 2], pd.Categorical([2, 3]), [1, 2, 2, 3]),
        ([1.0, np.nan], ["1", "x"], ["1", None, "1", "x"]),
        (pd.Categorical([1, None]), ["1", "x"], ["1", None, "1", "x"]),
        ([np.nan, np.nan], ["x", "y"], [None, None, "x", "y"]),
        ([True, False], pd.array([None, True], "boolean"), [1, 0, np.nan, 1]),
    ],
)
def test_files_that_disagree_in_a_type_give_the_same_label_one_value(first, second, expected):
    frames = [pd.DataFrame({"x": [0.5, 1], "label": labels}) for labels in (first, second)]
    assert_rows(md.open_matrix(frames, drop_columns=["label"]), {"label": expected})


@slow
def test_a_model_keeps_its_annotations_without_the_file(tmp_path):
    source = anndata.AnnData(VALUES.T, var=table())
    source.write_h5ad(path := tmp_path / "cells.h5ad")
    model = md.PCA(2).fit(md.open_matrix(path).log1p()[:, ::-1])
    path.unlink()
    model.save(saved := tmp_path / "model.zarr")
    expected = pd.DataFrame(EXPECTED, NAMES)[::-1]
    for copy in (model, pickle.loads(pickle.dumps(model)), md.load(saved)):
        pd.testing.assert_frame_equal(copy.feature_annotations_, expected)
        aligned = copy.align(cells().T[:, ::-1].copy())
        pd.testing.assert_frame_equal(aligned.feature_annotations, expected)
        assert_rows(aligned, {"start": [97, 98, 99, 100]})
    (saved / "recipe/annotations/columns_0/c/0").unlink()
    with pytest.warns(md.FitWarning, match="'kind' is left out"):
        assert list(md.load(saved).feature_annotations_) == list(EXPECTED)[1:]


@slow
def test_opening_and_fitting_read_one_var_and_no_obs(tmp_path, monkeypatch):
    for number in range(3):
        cells().write_h5ad(tmp_path / f"{number}.h5ad")
    read, names = hdf5.Hdf5Array.read, []
    monkeypatch.setattr(hdf5.Hdf5Array, "read", lambda a, box: names.append(a.name) or read(a, box))
    matrix = md.open_matrix(tmp_path)[1:]
    assert "/var/start" not in names
    md.KMeans(2, random_state=0).fit(md.PCA(2).fit_transform(matrix))
    assert names.count("/var/start") == 1
    assert not [name for name in names if name.startswith("/obs/") and name != "/obs/_index"]


@slow
def test_an_exported_h5ad_has_the_types_of_the_annotations(tmp_path):
    cells().write_h5ad(path := tmp_path / "cells.h5ad")
    md.PCA(2).fit(path).export(exported := tmp_path / "scores.h5ad", path)
    assert_rows(md.open_matrix(exported, variable="obsm/X_pca"))


@pytest.mark.parametrize("form", ["h5ad", "csv", "parquet"])
def test_no_annotation_travels_with_a_task(tmp_path, form):
    frame, options = pd.DataFrame(VALUES, NAMES, GENES).assign(secret="x"), {}
    if form == "h5ad":
        cells(obs=frame[["secret"]]).write_h5ad(path := tmp_path / "cells.h5ad")
    else:
        getattr(frame, f"to_{form}")(path := tmp_path / f"table.{form}")
        options = {"drop_columns": ["secret"]}
    for source in (path, [path, path]):
        (matrix := md.open_matrix(source, **options)).row_annotation("secret")
        sent = pickle.dumps(matrix._dataset.detached())
        assert not [word for word in (b"Annotation", b"Categorical", b"Series") if word in sent]


def test_the_annotations_of_stacked_tables_do_not_hold_their_values(tmp_path, monkeypatch):
    pd.DataFrame(VALUES, NAMES, GENES).assign(note="x").to_csv(path := tmp_path / "table.csv")
    gather, held = text._TextTable.gather, []

    def watched(self, most):
        names = gather(self, most)
        held.append(weakref.ref(self.values))
        return names

    monkeypatch.setattr(text._TextTable, "gather", watched)
    matrix = md.open_matrix([path] * 3, drop_columns=["note"])
    gc.collect()
    assert [values() is None for values in held] == [True] * 3
    path.write_text(path.read_text().replace(",x", ",other"))
    with pytest.raises(md.InputError, match="changed"):
        matrix.row_annotation("note")


@slow
@pytest.mark.parametrize("damage", ["codes", "length", "encoding"])
def test_a_damaged_annotation_fails_only_its_own_use(tmp_path, damage):
    source = cells()
    source.var["kind"] = pd.Categorical(list("xyxy"))
    source.write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "a") as file:
        for column in (file["obs/kind"], file["var/kind"]):
            if damage == "codes":
                column["codes"][0] = 99
            elif damage == "length":
                del column["codes"]
                column["codes"] = [0]
            else:
                column.attrs["encoding-version"] = "9.0"
    matrix = md.open_matrix([path, path])[:6]
    with pytest.raises(md.InputError, match=r"no category|damaged"):
        matrix.row_annotation("kind")
    with pytest.warns(md.FitWarning, match="'kind' is left out"):
        assert_genes(matrix.feature_annotations)
    with pytest.warns(md.FitWarning, match="'kind' is left out"):
        assert_genes(md.PCA(2).fit(matrix).feature_annotations_)
    with pytest.warns(md.FitWarning, match="'kind' is left out"):
        convert(path, copy := tmp_path / "copy.zarr")
    assert_rows(md.open_matrix(copy), {name: EXPECTED[name] for name in list(EXPECTED)[1:]})


@slow
def test_a_converted_annotation_that_has_lost_a_chunk_is_refused(tmp_path, values_of):
    convert(cells(["a"]), copy := tmp_path / "copy.zarr")
    (copy / "annotations/rows_1/c/0").unlink()
    assert_allclose(values_of(matrix := md.open_matrix(copy)), VALUES[:, :1])
    assert_genes(matrix.feature_annotations, "a")
    with pytest.raises(md.InputError, match="chunk"):
        matrix.row_annotation("batch")


def test_feature_names(tmp_path):
    words = ["a b", "é\x0c", "1", "NA"]
    (path := tmp_path / "words.txt").write_bytes("\r\n".join([*words, "", ""]).encode("utf-8-sig"))
    for names in (words, pd.Series(words), path):
        matrix = md.open_matrix([sp.csr_array(VALUES)] * 2, feature_names=names)
        assert list(matrix.feature_names) == words
    model = md.PCA(2).fit(md.open_matrix(VALUES, feature_names=words))
    reordered = md.open_matrix(VALUES[:, ::-1], feature_names=words[::-1])
    assert_allclose(model.transform(reordered), model.transform(VALUES))
    for names in (words[1:], [words], dict.fromkeys(words), tmp_path / "absent.txt"):
        with pytest.raises(md.InputError, match=r"feature_names must|absent\.txt"):
            md.open_matrix(VALUES, feature_names=names)
