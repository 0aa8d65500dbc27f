"""HDF5 files read as h5py, anndata and loompy read them."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from mvca_dask import InputError, open_matrix

CELLS, GENES = [f"cell{i}" for i in range(31)], [f"gène{i}" for i in range(12)]
ENUM = h5py.enum_dtype({"no": 0, "yes": 1}, "i1")


def names_of(*args, **options):
    matrix = open_matrix(*args, **options)
    return list(matrix.row_names), list(matrix.feature_names)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "u8", "f2", ">f4", "f8", "g", ENUM], ids=str)
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (4, 5), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (7, 2), "compression": "lzf", "maxshape": (None, 12), "fillvalue": 1},
    ],
)
def test_any_type_and_storage(tmp_path, counts, stored, dtype, storage):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", counts.shape, dtype, **storage)[:20] = (
            counts[:20].clip(0, 1).astype(dtype)
        )
        expected = file["x"][()]
    assert_array_equal(stored(tmp_path / "x.h5"), expected)


def test_links_and_virtual_datasets_are_followed(tmp_path, X, stored):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["inner/y"] = 2 * X
    layout = h5py.VirtualLayout((46, 7), "f8")
    layout[:23] = h5py.VirtualSource("other.h5", "inner/y", X.shape)
    with h5py.File(path := tmp_path / "links.h5", "w") as file:
        file["far"] = h5py.ExternalLink("other.h5", "inner/y")
    assert_array_equal(stored(path), 2 * X)
    with h5py.File(path, "a") as file:
        file["g/x"] = X
        file["hard"], file["g/loop"] = file["g/x"], file["g"]
        file["soft"], file["up"] = h5py.SoftLink("/g/x"), h5py.SoftLink("/")
        file["group"] = h5py.ExternalLink("other.h5", "inner")
        file["dangling"], file["lost"] = h5py.SoftLink("/no"), h5py.ExternalLink("no.h5", "x")
    assert_array_equal(stored(path), X)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("virtual", layout, fillvalue=-1)
        expected = {name: file[name][()] for name in ("far", "hard", "soft", "group/y", "virtual")}
    for name, values in expected.items():
        assert_array_equal(stored(path, variable=name), values)
    with pytest.raises(InputError, match=r"links\.h5 \(lost\)"):
        open_matrix(path, variable="lost")


def test_odd_members_and_attributes_bar_nothing(tmp_path, X, stored):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"] = X
        odd = {"missing_value": "n/a", "_FillValue": h5py.Empty("f"), "add_offset": file["x"].ref}
        file["x"].attrs.update(odd)
        file["empty"], file["type"], file[b"\xff"] = h5py.Empty("f"), np.dtype("f4"), [1]
        file["records"] = np.zeros((2, 2), [("a", "f4", 3), ("b", [("c", "i2")])])
        file.create_dataset("ragged", (2, 2), h5py.vlen_dtype("i4"))
        file.create_dataset("references", (2,), h5py.ref_dtype)
        h5py.h5d.create(file.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((3,)))
        file.create_group("g").attrs.update({"encoding-type": [1, 2], "shape": "round"})
        file.create_group("half").attrs["encoding-type"] = "csr_matrix"
    assert_array_equal(stored(path, variable="x"), X)
    with pytest.raises(InputError, match=r"half \(unreadable\), x|x \(23×7\), half \(unreadable\)"):
        open_matrix(path)


def test_dimension_scales_are_names(tmp_path, X):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"], file["scales/band"] = X, np.array(list("abcdefg"), "S")
        file["scales/band"].make_scale("band")
        file["x"].dims[1].attach_scale(file["scales/band"])
        file["x"].dims[0].label = "plot"
        assert list(open_matrix(file["x"]).feature_names) == list("abcdefg")
    assert list(open_matrix(path, features="plot").row_names) == list("abcdefg")


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_netcdf_4_under_the_name_of_hdf5_keeps_its_coordinates(tmp_path, X):
    field = xr.DataArray(X, {"x": np.arange(7.0) / 2}, ("t", "x"), "v")
    field.to_netcdf(tmp_path / "x.h5", engine="netcdf4")
    folded = open_matrix(tmp_path / "x.h5").unflatten_features(X[0])
    xr.testing.assert_equal(folded, field[0])


@pytest.mark.parametrize(("gene", "cell"), [("Gene", "CellID"), ("var_names", "obs_names")])
def test_loom(tmp_path, counts, stored, gene, cell):
    with h5py.File(path := tmp_path / "x.loom", "w") as file:
        file["matrix"], file["layers/spliced"] = counts.T, 2 * counts.T
        file[f"row_attrs/{gene}"] = np.array(
            [g.encode("ascii", "xmlcharrefreplace") for g in GENES]
        )
        file[f"col_attrs/{cell}"], file["col_attrs/umap"] = CELLS, counts[:, :2]
    assert_array_equal(stored(path, features=0), counts)
    assert names_of(path, features=0) == (CELLS, GENES)
    assert names_of(path, variable="layers/spliced") == (CELLS, GENES)
    assert list(open_matrix(path, variable="col_attrs/umap").row_names) == CELLS


def records(names):
    return np.array([(name.encode(), 1) for name in names], [("index", "S9"), ("n", "i4")])


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_anndata_before_0_7(tmp_path, counts, stored):
    genes = [f"gene{i}" for i in range(12)]
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file["obs"], file["var"], file["raw.var"] = map(records, (CELLS, genes, genes[:5]))
        file["X"], file["obsm"] = counts, np.array([(r,) for r in counts], [("X_pca", ">f4", 12)])
        raw = sp.csr_array(counts[:, :5])
        file.create_group("raw.X").attrs.update(h5sparse_format="csr", h5sparse_shape=raw.shape)
        for part in ("data", "indices", "indptr"):
            file[f"raw.X/{part}"] = getattr(raw, part)
    expected = anndata.read_h5ad(path)
    assert_array_equal(stored(path), expected.X)
    assert names_of(path) == (list(expected.obs_names), genes)
    assert_array_equal(stored(path, variable="raw.X"), expected.raw.X.toarray())
    assert names_of(path, variable="raw.X") == (CELLS, genes[:5])
    assert_array_equal(stored(path, variable="obsm/X_pca"), expected.obsm["X_pca"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "form",
    ["h5ad", "memory", "backed"]
    + [pytest.param(f, marks=pytest.mark.slow) for f in ("zarr2", "zarr3", "lazy")],
)
def test_everything_that_anndata_writes(tmp_path, counts, stored, form):
    annotated = anndata.AnnData(sp.csr_matrix(counts), layers={"by_gene": sp.csc_matrix(counts)})
    annotated.obs_names, annotated.var_names = CELLS, pd.Index(GENES, name="symbol")
    annotated.raw = annotated.copy()
    annotated.obs["kind"] = pd.Categorical(list("ab") * 15 + [None])
    annotated.obs["n"] = pd.array([1, None] * 15 + [3], "Int64")
    annotated.obsm = {
        "X_pca": counts[:, :3],
        "frame": annotated.obs.copy(),
        "words": np.full((31, 2), "word", object),
    }
    annotated.varm["axes"], annotated.obsp["graph"] = counts.T, sp.eye(31, format="csr")
    annotated.uns = {"ranks": np.zeros(3, [("a", "f4"), ("b", "i4")]), "grid": np.eye(3), "n": 1}
    source = annotated
    if form.startswith("zarr") or form == "lazy":
        source = tmp_path / "a.zarr"
        group = zarr.create_group(source, zarr_format=2 if form == "zarr2" else 3)
        anndata.io.write_elem(group, "/", annotated)
        source = anndata.experimental.read_lazy(source) if form == "lazy" else source
    elif form != "memory":
        annotated.write_h5ad(source := tmp_path / "a.h5ad")
        source = anndata.read_h5ad(source, backed="r") if form == "backed" else source
    elements = {
        None: counts,
        "layers/by_gene": counts,
        "obsm/X_pca": counts[:, :3],
        "obsp/graph": np.eye(31),
    } | ({} if form == "lazy" else {"raw/X": counts})
    for variable, expected in elements.items():
        assert_array_equal(stored(source, variable=variable), expected)
        assert list(open_matrix(source, variable=variable).row_names) == CELLS
    assert list(open_matrix(source).feature_names) == GENES
    assert list(open_matrix(source, variable="varm/axes").row_names) == GENES
    annotation = open_matrix(source).row_annotation
    assert annotation("kind").tolist() == list("ab") * 15 + [None]
    assert_array_equal(annotation("n"), [1, np.nan] * 15 + [3])
    if form == "backed":
        assert_array_equal(stored(source.X), counts)


def test_an_index_of_categories_in_a_nested_anndata_with_rs_attributes(tmp_path, counts):
    annotated = anndata.AnnData(sp.csr_matrix(counts))
    annotated.var_names = GENES
    with h5py.File(path := tmp_path / "x.h5mu", "w") as file:
        anndata.io.write_elem(file, "mod/rna", annotated)
        anndata.io.write_elem(file, "mod/rna/obs/_index", pd.Categorical(CELLS))
        file["mod/rna/X"].attrs["encoding-type"] = np.array([b"csr_matrix"])
    assert names_of(path) == (CELLS, GENES)


def test_a_broken_x_is_refused_and_no_other_array_takes_its_place(tmp_path, counts, stored):
    anndata.AnnData(sp.csr_matrix(counts), obsm={"a": counts}).write_h5ad(path := tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        del file["X/indptr"]
    with pytest.raises(InputError, match=r"a\.h5/X: it has no indptr"):
        open_matrix(path)
    assert_array_equal(stored(path, variable="obsm/a"), counts)


def test_a_file_may_gain_members_after_it_was_opened_but_not_be_cut(tmp_path, X, values_of):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"] = X
    matrix = open_matrix(path)
    with h5py.File(path, "a") as file:
        file["labels"] = np.arange(1000)
    assert_array_equal(values_of(matrix), X)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"x\.h5 can no longer be read: .*truncated"):
        values_of(matrix)
