"""Images with several bands or pages: GeoTIFF and ENVI through rasterio, other TIFF by tifffile."""

import gzip
import math
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.labelled import Unpacked, numbers_in, unpack
from mvca_dask._formats.raw import RawArray
from mvca_dask._sources import variable as variables
from mvca_dask._sources.location import FileStamp, Location, cut_short
from mvca_dask._sources.variable import LEFT_OUT, Box, Catalog, Coordinate, Variable, box_shape

# The order of a scene's axes, by its interleave.
_DIMS = {"bsq": ("band", "y", "x"), "bil": ("y", "band", "x"), "bip": ("y", "x", "band")}
# The names of a TIFF's axes, by tifffile's letters.
_NAMES = {"S": "band", "C": "channel", "T": "time", "Z": "z", "Y": "y", "X": "x"}
_TIFF = (".tif", ".tiff", ".btf", ".tf8")
# The endings under which an ENVI header's data is looked for, in order.
_ENVI = ("", ".img", ".dat", ".sli", ".hyspex", ".raw", ".bin", ".bsq", ".bil", ".bip", *_TIFF)
_ENVI_TYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 6: "c8", 9: "c16", 12: "u2", 13: "u4"}
_ENVI_TYPES |= {14: "i8", 15: "u8"}
# A field of an ENVI header is `name = value`, or `name = {a, b}` on any number of lines.
_FIELD = re.compile(r"^[ \t]*(\w[^=\n]*)=[ \t]*(?:\s*\{([^}]*)\}|(.*))", re.M)
# The tags that make a TIFF a GeoTIFF: those of its georeferencing, and GDAL's metadata and nodata.
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 50844, 42112, 42113)
# Unless told, GDAL copies even uncompressed pixels through its cache, a line at a time.
_GDAL = {"GTIFF_DIRECT_IO": True, "GDAL_ONE_BIG_READ": True, "CPL_VSIL_GZIP_WRITE_PROPERTIES": "NO"}
# The most that GDAL reads at once. What it has decoded stays in its cache until the file is closed.
_PIECE_BYTES = 2**22
# Warning filters belong to the process, so only one thread may change them at a time.
_OPENING = threading.Lock()


def read(location: Location, options: ReadOptions) -> Catalog:
    path = location.path
    if path.suffix.lower() not in _TIFF:
        if not (pair := envi_files(path, options.earlier)):
            raise InputError(f"{path} has no ENVI header. Put {path.stem}.hdr beside it.")
        header, path = pair
    if path.suffix.lower() in _TIFF:
        return _read_tiff(path, options.earlier)
    return {"": _read_envi(header, path, options.earlier)}


@contextmanager
def open_dataset(name: str | Path, driver: str, mode: str = "r", **options: Any) -> Iterator[Any]:
    """Open a file with rasterio, which may lack georeferencing."""
    import rasterio

    try:
        with rasterio.Env(**_GDAL):
            with _OPENING, warnings.catch_warnings(action="ignore"):
                dataset = rasterio.open(name, mode, driver=driver, **options)
            with dataset:
                yield dataset
    except rasterio.errors.RasterioIOError as error:
        reason = str(error.__cause__ or error).rstrip(".")
        if mode != "r":
            raise OSError(reason) from error
        raise InputError(f"Cannot read {name}: {reason}. Copy or write it again.") from error


class _Scene(Variable):
    """The stored numbers of a GDAL dataset, read by windows. With a mask, they may be NaN."""

    def __init__(
        self, file: FileStamp, dataset: Any, order: tuple[str, ...], apply_mask: bool
    ) -> None:
        self.file, self.name, self.driver, self.order = file, dataset.name, dataset.driver, order
        sizes = dict(zip(_DIMS["bsq"], (dataset.count, *dataset.shape), strict=True))
        self.shape = tuple(sizes[dim] for dim in order)
        # A nodata value that all the bands share is left to `Unpacked`, which is faster.
        kinds = {tuple(flag.name for flag in flags) for flags in dataset.mask_flag_enums}
        has_mask = not kinds <= {("all_valid",), ("nodata",)}
        self.masked = apply_mask and (has_mask or not _shared(dataset.nodatavals))
        stored = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        self.dtype = np.dtype(np.float64) if self.masked and stored.kind in "iu" else stored
        # The least that GDAL reads. Where a pixel's bands lie together, it reads them all.
        height, width = dataset.block_shapes[0] if dataset.compression else (1, dataset.width)
        sizes = {"band": dataset.count if order[-1] == "band" else 1, "y": height, "x": width}
        self.unit = tuple(sizes[dim] for dim in order)
        self.chunks = self.unit if dataset.compression else None

    def read(self, box: Box) -> Array:
        values = np.empty(box_shape(box), self.dtype)
        most = max(1, _PIECE_BYTES // (math.prod(self.unit) * self.dtype.itemsize))
        # GDAL caches only what it has to decompress or mask.
        most = most if self.chunks or self.masked else values.size
        with self.file.unchanged():
            for part in variables.split_box(box, self.unit, most):
                self._read_into(values[variables.relative(part, box)], part)
        return values

    def _read_into(self, out: Array, box: Box) -> None:
        out = out.transpose([self.order.index(dim) for dim in _DIMS["bsq"] if dim in self.order])
        sides = {"band": slice(0, 1)} | dict(zip(self.order, box, strict=True))
        bands = list(range(sides["band"].start + 1, sides["band"].stop + 1))
        window = tuple((sides[dim].start, sides[dim].stop) for dim in "yx")
        with open_dataset(self.name, self.driver) as dataset:
            dataset.read(bands, out if out.ndim == 3 else out[None], window)
            if self.masked:
                out[dataset.read_masks(bands, window=window).reshape(out.shape) == 0] = np.nan


def _shared(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the one value that every band has, or nothing. As text, NaN equals itself."""
    return values[:1] if len(set(map(str, values))) == 1 else ()


def _declared(dataset: Any) -> dict[str, Any]:
    """Return what GDAL knows of a dataset's bands, under the names of an ENVI header's fields."""
    tags = [dataset.tags(band) | dataset.tags(band, "IMAGERY") for band in dataset.indexes]
    fields = {
        "data gain values": dataset.scales,
        "data offset values": dataset.offsets,
        "data ignore value": _shared(dataset.nodatavals),
        "band names": dataset.descriptions,
        "wavelength": [own.get("wavelength") for own in tags],
        "wavelength units": [tags[0].get("wavelength_units")],
        "bbl": [own.get("bbl") for own in tags],
        "units": _shared(dataset.units),
    }
    if None in fields["wavelength"] and "CENTRAL_WAVELENGTH_UM" in tags[0]:
        fields["wavelength"] = [own.get("CENTRAL_WAVELENGTH_UM") for own in tags]
        fields["wavelength units"] = ["Micrometers"]
    return {name: values for name, values in fields.items() if values and None not in values}


def _as_declared(data: Variable, dims: tuple[str, ...], fields: Mapping[str, Any]) -> Variable:
    """Scale, mask and label stored numbers as the fields of an ENVI header say."""
    axis = dims.index("band") if "band" in dims else len(dims)
    count = math.prod(data.shape[axis : axis + 1])

    def numbers(name: str, default: float, length: int = count) -> Array:
        found = numbers_in(fields.get(name, [default] * length)).astype(np.float64)
        if len(found) != length or not np.isfinite(found).all():
            raise ValueError(f"its '{name}' must be {length} number(s). Correct its header")
        return found

    gains, offsets = numbers("data gain values", 1), numbers("data offset values", 0)
    factor = numbers("reflectance scale factor", 1, 1)[0] or 1
    # Some headers state one scale twice, as gains and as the factor.
    if not np.allclose(gains * factor, 1):
        gains, offsets = gains / factor, offsets / factor
    data = unpack(data, {"_FillValue": fields.get("data ignore value")})
    if data.dtype.kind != "c" and ((gains != 1).any() or offsets.any()):
        along = (count, *(1,) * (len(dims) - axis - 1))
        data = Unpacked(data, np.float64, (gains.reshape(along), offsets.reshape(along)))

    labels = {}
    if len(centres := numbers_in(fields.get("wavelength"))) == count:
        units = {"units": fields["wavelength units"][0]} if "wavelength units" in fields else {}
        labels["band"] = Coordinate(("band",), centres, units)
    elif len(fields.get("band names", ())) == count:
        labels["band"] = Coordinate(("band",), variables.as_labels(fields["band names"]))
    if (bad := numbers("bbl", 1) == 0).any():
        labels[LEFT_OUT] = Coordinate(("band",), bad)
    coordinates = labels if "band" in dims else {}
    return data.labelled(dims=dims, coordinates=coordinates, units=fields.get("units", [None])[0])


def _geometry(dataset: Any) -> dict[str, Any] | None:
    """Return a scene's place on the ground. Its `affine` maps a column and a row to the CRS."""
    from rasterio.transform import from_gcps

    points, crs = dataset.gcps
    if not dataset.transform.is_identity:
        points, crs = [], dataset.crs
    elif not (points or dataset.rpcs):
        return None
    a, b, c, d, e, f = (from_gcps(points) if points else dataset.transform)[:6]
    return {
        "affine": [[a, b, 0, c], [d, e, 0, f], [0, 0, 1, 0], [0, 0, 0, 1]],
        "crs": crs.to_wkt() if crs else "",
        "gcps": [[point.row, point.col, point.x, point.y, point.z] for point in points],
        "rpcs": dataset.tags(ns="RPC"),
    }


def create(
    path: Path, shape: tuple[int, ...], count: int, dtype: Any, nodata: float, geometry: Any
) -> int:
    """Lay out a TIFF or ENVI image of `count` values a pixel, and return where its pixels go."""
    from rasterio import Affine
    from rasterio.control import GroundControlPoint
    from rasterio.crs import CRS

    if is_envi := path.suffix.lower() == ".img":
        layout = {"height": shape[0], "width": shape[1], "count": count, "dtype": dtype.name}
        start, opened = 0, open_dataset(path, "ENVI", "w", interleave="bip", **layout)
    else:
        import tifffile

        place = tifffile.imwrite(
            path,
            shape=(*shape, count) if count > 1 else shape,
            dtype=dtype,
            photometric="minisblack",
            planarconfig="contig" if count > 1 else None,
            rowsperstrip=1,
            extratags=[("GDAL_NODATA", "s", 0, str(nodata), False)],
            returnoffset=True,
        )
        assert place is not None
        start, opened = place[0], open_dataset(path, "GTiff", "r+")
    transform = None
    with opened as dataset:
        dataset.nodata = nodata
        if geometry and geometry.get("gcps"):
            points = [GroundControlPoint(*point) for point in geometry["gcps"]]
            dataset.gcps = points, CRS.from_wkt(geometry["crs"]) if geometry["crs"] else CRS()
        elif geometry and "crs" in geometry:
            transform = Affine(*np.array(geometry["affine"])[:2, [0, 1, 3]].flat)
            if not transform.is_identity:
                dataset.transform = transform
            if geometry["crs"]:
                dataset.crs = geometry["crs"]
        if geometry and geometry.get("rpcs"):
            dataset.update_tags(ns="RPC", **geometry["rpcs"])
    with open_dataset(path, "ENVI" if is_envi else "GTiff") as dataset:
        if transform and not np.allclose(dataset.transform[:6], transform[:6], 1e-9, 1e-12):
            raise InputError(f"{path.name} cannot hold this scene's skewed grid. Export a .tif.")
    if is_envi:  # GDAL describes a scene by its path, which is not yet the final one.
        header = path.with_suffix(".hdr")
        header.write_bytes(header.read_bytes().replace(bytes(path), bytes(Path(path.name))))
    return start


def same_crs(first: str, second: str) -> bool:
    """Compare two CRSs in WKT. ENVI and GeoTIFF word one differently, and order its axes so."""
    if first == second or "LOCAL_CS" in first + second:  # ENVI's "Arbitrary" names no system.
        return True
    from rasterio.crs import CRS

    one, other = (
        CRS.from_wkt(CRS.from_wkt(w).to_wkt(version="WKT1_ESRI")) for w in (first, second)
    )
    return bool(one == other)


def envi_files(path: Path, earlier: bool = False) -> tuple[Path, Path] | None:
    """Return the ENVI header and the data file of which `path` is one, or None if it is neither."""

    def existing(stem: Path, *endings: str) -> list[Path]:
        spelt = [Path(f"{stem}{e}") for end in endings for e in (end, end.upper(), end.title())]
        return [file for file in spelt if file.is_file()]

    stem, is_header = path.with_suffix(""), path.suffix.lower() == ".hdr"
    headers = [path] if is_header else existing(path, ".hdr") + existing(stem, ".hdr")
    if not headers or not (text := headers[0].read_bytes()).lstrip().startswith(b"ENVI"):
        return None
    if not is_header:
        return headers[0], path
    found = existing(stem, *_ENVI) or [Path(f"{stem}.img")]
    if earlier:
        return path, found[0]
    # Prefer a file with no header of its own, and then the one that this header names.
    found.sort(key=lambda f: (f != stem and bool(existing(f, ".hdr")), f.name.encode() not in text))
    return path, found[0]


def _read_envi(header: Path, path: Path, earlier: bool) -> Variable:
    if not path.is_file():
        raise InputError(f"{header} has no data file. Put {path.name} beside it, or name the file.")
    # GDAL passes over `bbl` and the reflectance scale factor, and all after a very long line.
    text = header.read_text("utf-8", errors="replace")
    fields = {
        name.strip().lower(): [word.strip() for word in (listed or single).strip(", \n").split(",")]
        for name, listed, single in _FIELD.findall(text)
        if (listed or single).strip()
    }

    def one(name: str, kind: Any, default: str = "") -> Any:
        try:
            return kind(fields.get(name, [default])[0].lower())
        except (KeyError, ValueError):
            raise InputError(f"{header} has no valid '{name}'. Correct the header.") from None

    sizes = {"y": one("lines", int), "x": one("samples", int), "band": one("bands", int)}
    dims, offset = one("interleave", _DIMS.__getitem__, "bsq"), one("header offset", int, "0")
    order = one("byte order", {"0": "<", "1": ">"}.__getitem__, "0")
    dtype = np.dtype(order + one("data type", lambda code: _ENVI_TYPES[int(code)]))
    stamp, shape = FileStamp(path), tuple(sizes[dim] for dim in dims)
    for name in ("data gain values", "data offset values", "bbl") if earlier else ():
        fields.pop(name, None)

    if "spectral library" in one("file type", str):  # GDAL refuses these tables of spectra.
        table = RawArray(stamp, offset, (sizes["y"], sizes["x"]), dtype, fortran=False)
        data = _as_declared(table, ("spectrum", "band"), fields)
        names = Coordinate(("spectrum",), variables.as_labels(fields.get("spectra names", [])))
        named = {"spectrum": names} if names.values.shape == (sizes["y"],) else {}
        return data.labelled(coordinates={**data.coordinates, **named})

    compressed = one("file compression", int, "0")
    with gzip.open(path) if compressed else path.open("rb") as file:
        size = file.seek(0, 2)
    if size < (needed := offset + math.prod(shape) * dtype.itemsize):
        raise cut_short(path, size, needed)  # GDAL would read zeros past the end.
    with open_dataset(path, "ENVI") as dataset:
        data = scene = _Scene(stamp, dataset, dims, not earlier)
        # A plain array is copied up to eight times as fast without GDAL (measured on 200 bands).
        padded = numbers_in(fields.get("major frame offsets")).any()
        if not (compressed or padded or scene.masked):
            data = RawArray(stamp, offset, shape, dtype, fortran=False)
        data = _as_declared(data, dims, fields if earlier else _declared(dataset) | fields)
        return data.labelled(feature_axes=(dims.index("band"),), geometry=_geometry(dataset))


def _read_tiff(path: Path, earlier: bool) -> Catalog:
    import tifffile

    stamp = FileStamp(path)
    with tifffile.TiffFile(path) as file:
        ends = [np.add(file.pages[n].dataoffsets, file.pages[n].databytecounts) for n in (0, -1)]
        # tifffile only logs a chain of pages that breaks off.
        file.filehandle.seek(file.pages.next_page_offset or stamp.size)
        if max(map(np.max, ends)) > stamp.size or any(file.filehandle.read(file.tiff.offsetsize)):
            raise InputError(f"{path} is cut short. Copy it again.")
        catalog = {}
        for number, series in enumerate(file.series):
            make = partial(_series, stamp, file, number, earlier)
            catalog[str(number)] = variables.attempt(make, str(path), series.shape)
        if len(catalog) == 1:
            return {"": catalog["0"]}
        kinds = {(s.kind, s.shape == s.keyframe.shape, s.keyframe.hash) for s in file.series}
    # Pages that were appended one at a time each call themselves a whole array.
    if len(kinds) == 1 and kinds.pop()[:2] == ("shaped", True):
        catalog = {name: page.labelled(auxiliary=True) for name, page in catalog.items()}
        with tifffile.TiffFile(path, is_shaped=False) as file:
            return {"": _series(stamp, file, 0, earlier), **catalog}
    return catalog


def _series(stamp: FileStamp, file: Any, number: int, earlier: bool) -> Variable:
    """Return one of the arrays that tifffile finds, which may lie in an OME-TIFF's other files."""
    series, path = file.series[number], Path(stamp.path)
    axes, first = series.axes, series.keyframe
    dims = tuple(_NAMES.get(axis, "page") for axis in axes)
    if series.kind == "ome" and any(page is None for page in series):
        raise ValueError("some of its planes are missing. Put every file of the image beside it")
    paths = {page.parent.filehandle.path for page in series} if series.kind == "ome" else ()
    stamps = [FileStamp(own) for own in paths] or [stamp]
    data: Variable
    if series.dataoffset is None or len(stamps) > 1:
        data = _Pages([stamp, *stamps], series, number)
    else:
        dtype = series.dtype.newbyteorder(first.parent.byteorder)
        data = RawArray(stamps[0], series.dataoffset, series.shape, dtype, fortran=False)

    sidecars = [f"{path}.aux.xml", f"{path}.msk"]
    sidecars += [str(path.with_suffix(end)) for end in (".tfw", ".TFW", ".tifw", ".wld")]
    has_mask = file.series[-1].keyframe.is_mask or file.series[:2][-1].keyframe.is_mask
    tagged = any(code in first.tags for code in _GEOTIFF_TAGS)
    if (tagged or has_mask or any(Path(name).exists() for name in sidecars)) and (
        first.parent is file and series.size == len(series) * first.size and not first.is_mask
    ):
        data = _read_geotiff(stamp, series, data, dims, earlier)
    elif not earlier and (calibration := file.imagej_metadata or {}).get("cf") == 0:
        # A straight line, by which ImageJ also stores signed integers as unsigned.
        data = unpack(data, {"scale_factor": calibration["c1"], "add_offset": calibration["c0"]})
    if series.kind == "ome" and "C" in axes and not earlier:
        images = ElementTree.fromstring(file.ome_metadata).findall("{*}Image")
        own = images[number] if len(images) == len(file.series) else ElementTree.Element("Image")
        names = [channel.get("Name") for channel in own.findall("{*}Pixels/{*}Channel")]
        if all(names) and len(set(names)) == len(names) == series.shape[axes.index("C")]:
            channels = Coordinate(("channel",), variables.as_labels(names))
            data = data.labelled(coordinates={"channel": channels})
    others = [axis for axis in (*"CST", *axes) if axis in axes and axis not in "YX"]
    elsewhere = bool(paths) and file.filehandle.path not in paths
    return data.labelled(
        dims=dims,
        feature_axes=(axes.index(others[0]) if others else -1,),
        auxiliary=elsewhere or first.is_mask or first.is_reduced,
    )


def _read_geotiff(
    stamp: FileStamp, series: Any, plain: Variable, dims: tuple[str, ...], earlier: bool
) -> Variable:
    """To GDAL each page is a dataset, with a nodata value and gains of its own.

    `plain` is the series as tifffile gives it, which is faster where that is one block of bytes.
    """
    order = tuple(_NAMES[axis] for axis in series.keyframe.axes)
    scenes: list[Variable] = []
    inherited: dict[str, Any] = {}
    for page in series:
        name = f"GTIFF_DIR:off:{page.offset}:{stamp.path}" if page.index else stamp.path
        with open_dataset(name, "GTiff") as dataset:
            fields = {} if earlier else inherited | _declared(dataset)
            stored = _Scene(stamp, dataset, order, not earlier)
            is_plain = series.dataoffset and stored.shape == series.shape and not stored.masked
            scene = _as_declared(plain if is_plain else stored, order, fields)
            scenes.append(scene.labelled(geometry=None if scenes else _geometry(dataset)))
        # tifffile writes a stack's tags on its first page alone.
        inherited = {key: fields[key] for key in fields.keys() & {"data ignore value"}}
    if scenes[0].shape == series.shape:
        return scenes[0]
    labels = scenes[0].labels | {"dims": dims}
    if dims[-len(order) :] != order or len(set(dims)) < len(dims):
        labels["coordinates"] = {}
    return _Pages([stamp], series, scenes).labelled(**labels)


class _Pages(Variable):
    """A TIFF series that is read a page at a time. Its first `n_outer` axes choose the page.

    `files` are the one that describes it, and then those that hold it. `pages` is the number of the
    series for tifffile to decode, or else a variable for each page.
    """

    def __init__(self, files: list[FileStamp], series: Any, pages: int | list[Variable]) -> None:
        self.files, self.pages, self.shaped = files, pages, series.kind == "shaped"
        self.shape, self.dtype = series.shape, series.dtype.newbyteorder("=")
        sizes = [math.prod(self.shape[:axis]) for axis in range(len(self.shape))]
        self.n_outer = max(axis for axis, size in enumerate(sizes) if size == len(series))
        self.page_shape = self.shape[self.n_outer :]
        self.chunks = (1,) * self.n_outer + self.page_shape
        if isinstance(pages, list):
            self.pages = [page.unlabelled() for page in pages]
            self.dtype = np.result_type(*{page.dtype for page in pages})
            if pages[0].shape == self.page_shape:
                self.chunks = pages[0].chunks and (1,) * self.n_outer + pages[0].chunks

    def read(self, box: Box) -> Array:
        import tifffile

        for stamp in self.files[1:]:
            stamp.check()
        values, path = np.empty(box_shape(box), self.dtype), self.files[0].path
        outer_shape, inner = self.shape[: self.n_outer], box[self.n_outer :]
        numbers = np.arange(math.prod(outer_shape)).reshape(outer_shape)[box[: self.n_outer]]
        with (
            self.files[0].unchanged(),
            Location(path).explaining("read"),
            tifffile.TiffFile(path, is_shaped=None if self.shaped else False) as file,
        ):
            for place, number in np.ndenumerate(numbers) if values.size else ():
                values[place] = self._read_page(file, int(number), inner)
        return values

    def _read_page(self, file: Any, number: int, box: Box) -> Any:
        if isinstance(self.pages, list):
            scene = self.pages[number]
            if scene.shape == self.page_shape:
                return scene.read(box)
            return scene.load().reshape(self.page_shape)[box]
        page = file.series[self.pages][number]
        # tifffile has closed an image's other files, and would warn of that.
        with page.parent.filehandle if page.parent is not file else nullcontext():
            page.parent.filehandle.open()
            return page.asarray(maxworkers=1).reshape(self.page_shape)[box]
