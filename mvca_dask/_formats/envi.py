"""ENVI images: a text header, which Spectral Python reads, beside raw values."""

import warnings
from pathlib import Path

import numpy as np
from spectral.io import envi

from mvca_dask._formats.raw import RawArray
from mvca_dask._sources.location import Location
from mvca_dask._sources.stored import unpack
from mvca_dask._sources.variable import Catalog, Coordinate, Variable, as_labels

_DIMS = {"bsq": ("band", "y", "x"), "bil": ("y", "band", "x"), "bip": ("y", "x", "band")}


def read(location: Location) -> Catalog:
    with warnings.catch_warnings(action="ignore"):  # Of keys that are not in lower case.
        image = envi.open(str(header_of(location.path)))
    image.fid.close()
    header = image.metadata
    dims = _DIMS[header["interleave"].lower()]
    sizes = dict(zip(_DIMS["bip"], image.shape, strict=True))
    shape = tuple(sizes[dim] for dim in dims)
    raw = RawArray(Path(image.filename), image.offset, shape, image.dtype, fortran=False)
    packing = {"_FillValue": header.get("data ignore value")}
    if image.scale_factor != 1:
        packing["scale_factor"] = 1 / image.scale_factor
    coordinates = {}
    if len(image.bands.centers or ()) == sizes["band"]:
        units = {"units": image.bands.band_unit} if image.bands.band_unit else {}
        coordinates["band"] = Coordinate(("band",), np.array(image.bands.centers), units)
    elif len(header.get("band names", ())) == sizes["band"]:
        coordinates["band"] = Coordinate(("band",), as_labels(header["band names"]))
    values = unpack(raw, packing)
    return {"": Variable(values, dims, coordinates, feature_axes=(dims.index("band"),))}


def header_of(path: Path) -> Path:
    appended = path.with_name(f"{path.name}.hdr")
    return appended if appended.is_file() else path.with_suffix(".hdr")
