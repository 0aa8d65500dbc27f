"""What Cell Ranger's, loom's and anndata's files declare. All counts are simulated."""

import gzip
import pickle
from dataclasses import replace

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import mvca_dask as md
from mvca_dask._storage.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore::mvca_dask.FitWarning")

GENES, ANTIBODIES = "Gene Expression", "Antibody Capture"
TYPES = np.array([GENES] * 5 + [ANTIBODIES] * 3 + [GENES] * 4)
GENOMES = np.array(["hg19"] * 5 + [""] * 3 + ["mm10"] * 4)
IDS, CELLS = np.array([f"g{i}" for i in range(12)]), [f"cell{i}" for i in range(31)]


def cell_ranger(folder, counts, form):
    """Write counts in one of Cell Ranger 3's forms, and return the path."""
    stored = sp.csc_array(counts.T)
    if form == "h5":
        with h5py.File(folder / "counts.h5", "w") as file:
            for name in ("data", "indices", "indptr", "shape"):
                file[f"matrix/{name}"] = getattr(stored, name)
            file["matrix/barcodes"] = np.array(CELLS, "S")
            features = {"id": IDS, "name": IDS, "feature_type": TYPES, "genome": GENOMES}
            for name, texts in features.items():
                file[f"matrix/features/{name}"] = texts.astype("S")
        return folder / "counts.h5"
    prefix = "GSM1_" if form == "prefixed" else ""
    opener, end = (open, "") if form == "plain" else (gzip.open, ".gz")
    with opener(folder / f"{prefix}matrix.mtx{end}", "wb") as file:
        scipy.io.mmwrite(file, stored)
    with opener(folder / f"{prefix}barcodes.tsv{end}", "wt") as file:
        file.writelines(f"{cell}\n" for cell in CELLS)
    with opener(folder / f"{prefix}features.tsv{end}", "wt") as file:
        file.writelines(f"{i}\t{i}\t{kind}\n" for i, kind in zip(IDS, TYPES, strict=True))
    return folder


@pytest.mark.parametrize("form", ["h5", "gzip", "plain", "prefixed"])
def test_cells_are_rows_and_genes_are_columns(tmp_path, tmp_path_factory, counts, stored, form):
    path, genes = cell_ranger(tmp_path, counts, form), TYPES == GENES
    for options in ({}, {"features": 0}):
        assert_array_equal(stored(path, **options), counts[:, genes])
    matrix = pickle.loads(pickle.dumps(md.open_matrix(path)))
    assert (list(matrix.row_names), list(matrix.feature_names)) == (CELLS, list(IDS[genes]))
    assert_array_equal(stored(path, variable=ANTIBODIES), counts[:, ~genes])
    assert_array_equal(stored(path, variable="matrix"), counts)
    if form != "prefixed":
        convert(path, copy := tmp_path_factory.mktemp("copy") / "cells.zarr")
        assert_array_equal(stored(copy), counts[:, genes])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_as_scanpy_reads_cell_ranger(tmp_path, counts, stored):
    scanpy = pytest.importorskip("scanpy")
    folder, file = (cell_ranger(tmp_path, counts, form) for form in ("gzip", "h5"))
    assert_array_equal(stored(folder), scanpy.read_10x_mtx(folder).X.toarray())
    assert_array_equal(stored(file), scanpy.read_10x_h5(file).X.toarray())
    mouse = scanpy.read_10x_h5(file, genome="mm10")
    assert_array_equal(stored(file, variable="mm10"), mouse.X.toarray())


def test_a_model_passes_between_cell_ranger_and_cells_in_rows(tmp_path, counts):
    path, genes = cell_ranger(tmp_path, counts, "h5"), counts[:, TYPES == GENES].astype(float)
    for fitted, given in ((path, genes), (genes, path)):
        model = md.PCA(2).fit(fitted)
        assert_allclose(model.transform(given), model.transform(fitted), atol=1e-4)


@pytest.mark.parametrize("features", [0, 1])
def test_an_earlier_model_still_reads_every_feature(tmp_path, counts, features):
    path = cell_ranger(tmp_path, counts, "plain")
    model = md.PCA(2).fit(md.open_matrix(path, variable="matrix", features=features))
    expected = model.transform(path)
    model._recipe = replace(model._recipe.noting(reading=1), variable=None)
    assert_array_equal(model.transform(path), expected)
    assert len(expected) == counts.shape[features]


def test_every_layer_of_a_loom_file_has_cells_as_rows(tmp_path, counts, stored):
    with h5py.File(path := tmp_path / "cells.loom", "w") as file:
        file["matrix"], file["layers/spliced"] = counts.T, 2 * counts.T
        file["row_attrs/Gene"], file["col_attrs/CellID"] = IDS.astype("S"), np.array(CELLS, "S")
    assert_array_equal(stored(path), counts)
    assert_array_equal(stored(path, variable="layers/spliced"), 2 * counts)


def test_the_genes_of_anndata_0_14_are_matched(real_data, stored):
    paths = sorted((real_data / "written" / "anndata_0.14").glob("d*.h5ad"))
    parts = []
    for path in paths:
        with h5py.File(path) as file:
            names = file["var/column_0/values"].asstr()[:]
            parts.append(dict(zip(names, file["X"][:].T, strict=True)))
    assert list(parts[0]) != list(parts[1])
    assert_array_equal(stored(paths).T, [[*parts[0][g], *parts[1][g]] for g in parts[0]])

    by_position = np.vstack([np.transpose([*part.values()]) for part in parts])
    model = md.PCA(1).fit(by_position)
    model._recipe = replace(model._recipe.noting(reading=1), variable="X")
    assert_allclose(model.transform(paths), model.transform(by_position))


def logs(counts, base):
    cells = anndata.AnnData(np.log1p(counts.astype(float)) / np.log(base or np.e))
    cells.uns["log1p"], cells.layers["counts"] = {"base": base}, counts
    cells.obsm["X_pca"] = np.ones((len(counts), 2))
    return cells


def test_the_numbered_items_of_a_dictionary(tmp_path, counts, stored):
    logs(counts, 2).write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "a") as file:
        for name, key in (("uns/log1p", "base"), ("uns", "log1p"), ("layers", "counts")):
            file[name].move(key, "item_0")
            file[name]["keys"], file[name].attrs["encoding-version"] = [key], "0.2.0"
    assert_array_equal(stored(path, variable="layers/counts"), counts)
    assert md.open_matrix(path)._recipe.history.log_base == 2


@pytest.mark.parametrize("attribute", ["encoding-type", "encoding-version"])
@pytest.mark.parametrize("element", ["/", "X", "var", "var/_index", "uns"])
def test_an_unknown_encoding_is_refused(tmp_path, counts, element, attribute):
    cells = logs(counts, None)
    cells.X = sp.csr_matrix(cells.X)
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "a") as file:
        file[element].attrs[attribute] = "9.0"
    with pytest.raises(md.InputError, match=r"9\.0.*is not known here"):
        md.open_matrix(path)


@pytest.mark.filterwarnings("ignore")
def test_logarithms_of_different_bases_are_not_mixed(tmp_path, counts):
    logs(counts, 2).write_h5ad(binary := tmp_path / "binary.h5ad")
    logs(counts, None).write_zarr(natural := tmp_path / "natural.zarr")
    convert(binary, copy := tmp_path / "copy.zarr")
    model = md.PCA(2).fit(natural)
    for source in (binary, copy, logs(counts, 2)):
        with pytest.raises(md.InputError, match="bases of the logarithms differ"):
            md.open_matrix([natural, source])
        with pytest.raises(md.InputError, match="bases of the logarithms differ"):
            model.transform(source)
    assert md.open_matrix([binary, logs(counts, 2)]).shape == (62, 12)


def test_variable_genes_do_not_depend_on_the_base(rng):
    counts = rng.poisson(rng.gamma(0.7, rng.uniform(1, 20, 300), (60, 300)))
    natural, decimal = (md.open_matrix(logs(counts, b)).highly_variable(40) for b in (None, 10))
    assert_array_equal(decimal.feature_names, natural.feature_names)
