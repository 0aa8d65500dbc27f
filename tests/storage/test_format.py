"""A result of format version 1, byte for byte. It must open for ever, so never edit it."""

import json
import struct

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from mvca_dask._matrix.opening import as_matrix
from mvca_dask._storage.result_reader import read_result

NAN = float("nan")
ATTRIBUTES = {
    "mvca_dask": "result",
    "format_version": 1,
    "package_version": "0.1.0",
    "id": "00000000000000000000000000000001",
    "method": "KMeans",
    "parameters": {"n_clusters": 1, "init": {"array": "parameters/init"}},
    "values": {"inertia": {"float": "inf"}},
    "arrays": {"cluster_centers": ["component", "feature"]},
    "rows": ["labels"],
    "recipe": {
        "features": {
            "dims": ["band"],
            "shape": [3],
            "coordinates": ["band"],
            "mask": "feature_mask",
            "renamed": {},
        },
        "positions": [-1],
        "variable": "cube",
        "dropped": [],
        "feature_scale": "feature_scale",
        "normalize": "l1",
        "row_total": 10.0,
        "log1p": False,
    },
    "samples": {
        "dims": ["y", "source_labels"],
        "shape": [2, 2],
        "coordinates": [],
        "mask": "sample_mask",
        "renamed": {"source_labels": "labels"},
    },
    "source": {"description": "/data/cube.nc (cube)", "shape": [3, 2], "geometry": None},
    "coordinates": "band feature_mask sample_mask",
}
# Each array's type, dimensions, shape and only chunk.
ARRAYS = {
    "band": ("string", ["band"], [3], b"\3\0\0\0\1\0\0\0r\1\0\0\0g\1\0\0\0b"),
    "feature_mask": ("bool", ["band"], [3], b"\1\0\1"),
    "feature_scale": ("float64", ["band"], [3], struct.pack("<3d", 1, NAN, 3)),
    "cluster_centers": ("float64", ["component", "band"], [1, 3], struct.pack("<3d", 4, NAN, 6)),
    "parameters/init": ("float64", ["init_0", "init_1"], [1, 2], struct.pack("<2d", 5, 5)),
    "sample_mask": ("bool", ["y", "source_labels"], [2, 2], b"\1\0\1\1"),
    "labels": ("int32", ["y", "source_labels"], [2, 2], struct.pack("<4i", 0, -1, 0, 0)),
}


def write_version_1(folder):
    nodes = {"parameters": {"zarr_format": 3, "node_type": "group", "attributes": {}}}
    for name, (kind, dims, shape, chunk) in ARRAYS.items():
        binary = {"name": "bytes", "configuration": {"endian": "little"}}
        nodes[name] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": kind,
            "dimension_names": dims,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"string": "", "bool": False, "int32": -1}.get(kind, "NaN"),
            "codecs": [{"name": "vlen-utf8", "configuration": {}} if kind == "string" else binary],
            "attributes": {},
        }
        path = folder.joinpath(name, "c", *"0" * len(shape))
        path.parent.mkdir(parents=True)
        path.write_bytes(chunk)
    consolidated = {"kind": "inline", "must_understand": False, "metadata": nodes}
    root = {"zarr_format": 3, "node_type": "group", "attributes": ATTRIBUTES}
    for name, node in {**nodes, "": {**root, "consolidated_metadata": consolidated}}.items():
        (folder / name / "zarr.json").write_text(json.dumps(node))


def test_version_1_opens(tmp_path, values_of):
    write_version_1(tmp_path)
    result = read_result(tmp_path)
    assert (result.method, result.values) == ("KMeans", {"inertia": np.inf})
    assert_array_equal(result.parameters["init"], [[5, 5]])
    assert_array_equal(result.arrays["cluster_centers"][1], [[4, 6]])
    assert result.rows["labels"].compute().tolist() == [0, 0, 0]
    assert (result.samples.dims, result.origin.description) == (
        ("y", "labels"),
        "/data/cube.nc (cube)",
    )
    assert list(result.recipe.features.names) == ["r", "b"]
    assert_allclose(values_of(as_matrix([[2, 99, 1]], result.recipe)), [[4, 6]])
