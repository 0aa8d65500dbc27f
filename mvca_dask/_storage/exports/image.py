"""NIfTI images that overlay the input, written with one volume in memory."""

import math
from collections.abc import Mapping
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import Opener

from mvca_dask._storage.exports.pieces import Export, pieces

_LONGEST_NIFTI1_AXIS = 2**15 - 1


def write(export: Export) -> None:
    results, axes, files, geometry = export.results, export.axes, export.files, export.geometry
    assert geometry is not None
    # Few viewers read 64-bit integers.
    dtypes = {n: np.dtype(v.dtype if v.dtype.kind == "f" else np.int32) for n, v in results.items()}
    # Rows come with z fastest and a file has x fastest, so each volume is gathered first.
    volumes = {
        name: [files[name].with_name(f"{name}.{i}") for i in range(math.prod(values.shape[1:]))]
        for name, values in results.items()
    }
    for _, piece in pieces(results, axes):
        for name, values in piece.items():
            for path, column in zip(volumes[name], values.reshape(len(values), -1).T, strict=True):
                with path.open("ab") as scratch:
                    scratch.write(column.astype(dtypes[name]).tobytes())

    for name, values in results.items():
        header = _header((*axes.shape, *values.shape[1:]), dtypes[name], geometry)
        with Opener(str(files[name]), "wb") as file:
            header.write_to(file)
            for path in volumes[name]:
                volume = np.fromfile(path, dtypes[name]).reshape(axes.shape)
                for plane in volume.T:
                    file.write(plane.tobytes())
                path.unlink()


def _header(shape: tuple[int, ...], dtype: np.dtype[Any], geometry: Mapping[str, Any]) -> Any:
    header = (
        nibabel.Nifti1Header() if max(shape) <= _LONGEST_NIFTI1_AXIS else nibabel.Nifti2Header()
    )
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_qform(np.array(geometry["qform"]), geometry["qform_code"])
    header.set_sform(np.array(geometry["affine"]), geometry["sform_code"])
    header.set_xyzt_units(geometry["units"])
    if dtype.kind == "i":
        header.set_intent("label")
    return header
