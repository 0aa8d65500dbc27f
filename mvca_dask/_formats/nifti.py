"""NIfTI images, with the frame times of their BIDS sidecars."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.raw import RawArray, open_unpacked, spill
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.location import Location
from mvca_dask._sources.packing import Unpacked
from mvca_dask._sources.stored import Stored
from mvca_dask._sources.variable import Catalog, Variable
from mvca_dask._sources.whole import Whole

_DIMS = ("x", "y", "z", "frame", "u", "v", "w")
_TIMING = {"FrameTimesStart": "frame_start", "FrameDuration": "frame_duration"}


def read(location: Location) -> Catalog:
    return {"": read_image(nibabel.load(location.url))}


def read_image(image: Any) -> Variable:
    dims = _DIMS[: image.ndim]
    if not nibabel.is_proxy(image.dataobj) or image.get_filename() is None:
        return Variable(np.asarray(image.dataobj), dims, geometry=_geometry(image))
    path = Path(image.dataobj.file_like).absolute()
    variable = Variable(None, dims, _frames(path, image.shape), geometry=_geometry(image))
    if path.suffix.lower() == ".nii":
        return replace(variable, data=_mapped(path, image.dataobj))
    dtype = _dtype(image.dataobj)
    unpack = partial(_unpack, path, variable)
    return replace(variable, data=Whole(image.shape, dtype, partial(_load, path), unpack=unpack))


def _geometry(image: Any) -> dict[str, Any]:
    """Return what a result needs to overlay the image in any viewer."""
    header = image.header
    return {
        "affine": (header.get_best_affine() if image.affine is None else image.affine).tolist(),
        "sform_code": int(header["sform_code"]),
        "qform": header.get_qform().tolist(),
        "qform_code": int(header["qform_code"]),
        "units": header.get_xyzt_units()[0],
    }


def _is_scaled(proxy: Any) -> bool:
    return bool(proxy.slope != 1 or proxy.inter != 0)


def _dtype(proxy: Any) -> np.dtype[Any]:
    stored = np.dtype(proxy.dtype).newbyteorder("=")
    return np.dtype(np.float64) if _is_scaled(proxy) and stored.kind in "iu" else stored


def _mapped(path: Path, proxy: Any) -> Stored:
    raw = RawArray(path, int(proxy.offset), proxy.shape, proxy.dtype, fortran=True)
    if not _is_scaled(proxy):
        return raw
    return Unpacked(raw, _dtype(proxy), scale=float(proxy.slope), offset=float(proxy.inter))


def _load(path: Path) -> Array:
    """Load the last axis's slabs in turn, since nibabel's own read of a gzip takes two copies."""
    image: Any = nibabel.load(path, keep_file_open=True)
    values = np.empty(image.shape, _dtype(image.dataobj), order="F")
    for index in range(image.shape[-1]):
        values[..., index] = image.dataobj[..., index]
    return values


def _unpack(path: Path, variable: Variable, scratch: Path) -> Variable:
    with open_unpacked(path) as stream:
        plain = spill(stream, scratch / "image.nii")
    image: Any = nibabel.load(plain)
    return replace(variable, data=_mapped(plain, image.dataobj))


def _frames(path: Path, shape: tuple[int, ...]) -> dict[str, Coordinate]:
    stem = path.name[: path.name.lower().rfind(".nii")]
    sidecar = path.with_name(f"{stem}.json")
    # A mask or a mean image often carries a copy of its scan's sidecar.
    if not sidecar.is_file() or (len(shape) < 4 and not stem.endswith("_pet")):
        return {}
    n_frames = shape[3] if len(shape) > 3 else 1
    coordinates = {}
    with Location.of(sidecar).explaining("read the sidecar"):
        fields = json.loads(sidecar.read_bytes())
        for key in _TIMING.keys() & fields.keys():
            seconds = np.ravel(np.asarray(fields[key], np.float64))
            if len(seconds) != n_frames:
                raise InputError(
                    f"{path} has {n_frames} frames, but its sidecar {sidecar.name} lists "
                    f"{len(seconds)} frames. Mend the sidecar, or move it away."
                )
            if not np.isfinite(seconds).all():
                raise InputError(f"{key} in {sidecar} holds something that is not a number.")
            coordinates[_TIMING[key]] = Coordinate(("frame",), seconds, {"units": "s"})
    return dict(sorted(coordinates.items(), reverse=True)) if len(shape) > 3 else {}
