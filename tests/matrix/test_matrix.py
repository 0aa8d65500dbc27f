import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from mvca_dask import open_matrix


def test_a_matrix_says_what_it_is():
    cube = xr.DataArray(np.ones((40, 50, 3), "f4"), {"band": list("rgb")}, ("y", "x", "band"))
    matrix = open_matrix(cube, mask=np.tri(40, 50) == 0, normalize="l1", log1p=True)
    assert repr(matrix).splitlines() == [
        "Matrix of 1,180 × 3 float32",
        "  source:  the DataArray",
        "  rows:    y (40) × x (50), with 820 left out",
        "  columns: band (3)",
        "  names:   'r', 'g', 'b'",
        "  steps:   normalize l1 to 1, then log(1 + x)",
    ]


def test_names_stay_text_in_a_notebook(tmp_path):
    pd.DataFrame({"<img src=x>": [1.5, 2], "a&b": [3, 1]}).to_csv(path := tmp_path / "<b>.csv")
    page = open_matrix(path)._repr_html_()
    assert "<img" not in page
    assert "<b>" not in page
    assert all(text in page for text in ("&lt;img src=x&gt;", "a&amp;b", "&lt;b&gt;.csv"))


@pytest.mark.parametrize(
    ("source", "unwanted"),
    [("numpy.ones((3, 2))", "zarr xarray pandas"), ("sys.argv[1]", "xarray pandas h5py")],
)
def test_opening_imports_only_what_the_source_needs(tmp_path, X, source, unwanted):
    zarr.create_array(tmp_path, data=X)
    program = (
        "import sys, numpy, mvca_dask, mvca_dask._storage.results;"
        f"mvca_dask.open_matrix({source}); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert not set(unwanted.split()) & set(imported.split())
