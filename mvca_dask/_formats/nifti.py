"""NIfTI and Analyze images, with the frame times of their BIDS sidecars."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import nibabel
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions
from mvca_dask._formats.labelled import FRAME_TIME, Unpacked
from mvca_dask._formats.raw import RawArray, copy_to, drain, open_unpacked
from mvca_dask._sources.arrays import as_variable
from mvca_dask._sources.loaded import LoadedVariable
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Catalog, Coordinate, Variable

#: nibabel's account of an image's values: shape, type, offset, slope and intercept.
Spec: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int, float, float]

_DIMS = ("x", "y", "z", "frame", "u", "v", "w")
# The coordinate that each field of a sidecar becomes.
_TIMING = {"FrameTimesStart": "frame_start", "FrameDuration": "frame_duration"}
# The ticks in a second for the header's codes of s, ms and µs.
_PER_SECOND = {8: 1, 16: 1e3, 24: 1e6}
# The half-lives of common PET nuclides, in seconds.
_HALF_LIVES = {"O15": 122.2, "N13": 598.0, "C11": 1220.0, "GA68": 4063.0, "F18": 6586.0}


def read(location: Location, _options: ReadOptions) -> Catalog:
    image = nibabel.load(location.url)
    if not isinstance(image, nibabel.AnalyzeImage):
        raise InputError(
            f"{location} is a {type(image).__name__}. Pass its values, as get_fdata()."
        )
    return {"": read_image(image)}


def read_image(image: Any) -> Variable:
    """Return a nibabel image's values, which stay in its file if it has one."""
    proxy, units = image.dataobj, None
    frames: dict[str, Coordinate] = {}
    if isinstance(getattr(proxy, "file_like", None), str | Path):
        path = Path(proxy.file_like).absolute()
        spec = (proxy.shape, proxy.dtype, int(proxy.offset), float(proxy.slope), float(proxy.inter))
        frames, units = _sidecar(path, image.shape)
        plain = path.suffix.lower() in (".nii", ".img")
        values = _uncompressed(path, spec) if plain else _CompressedImage(path, spec)
    else:
        values = as_variable(np.asarray(proxy))
    dims, frames = _DIMS[: image.ndim], frames or _header_times(image)
    return values.labelled(dims=dims, coordinates=frames, geometry=_geometry(image), units=units)


def _header_times(image: Any) -> dict[str, Coordinate]:
    """Return the frames' times in seconds, if the header has a time step with a unit."""
    if image.ndim < 4 or not isinstance(image, nibabel.Nifti1Pair):
        return {}
    step, start = float(image.header["pixdim"][4]), float(image.header["toffset"])
    per_second = _PER_SECOND.get(int(image.header["xyzt_units"]) & 0o70)
    # Programs that have lost the step write 0 or 1.
    if per_second is None or step in (0, 1) or not np.isfinite(start + step):
        return {}
    seconds = (start + step * np.arange(image.shape[3])) / per_second
    return {"frame_time": Coordinate(("frame",), seconds, FRAME_TIME)}


def _geometry(image: Any) -> dict[str, Any]:
    """Return what a result needs to overlay the image in any viewer."""
    header = image.header
    affine = header.get_best_affine() if image.affine is None else image.affine
    if not isinstance(image, nibabel.Nifti1Pair):  # Analyze's header has no codes.
        header = nibabel.Nifti1Header()
        header.set_sform(affine, "aligned")
    try:
        qform, qform_code = header.get_qform(), int(header["qform_code"])
    except (ValueError, nibabel.spatialimages.HeaderDataError):  # Unused fields hold anything.
        qform, qform_code = affine, 0
    return {
        "affine": affine.tolist(),
        "sform_code": int(header["sform_code"]),
        "qform": qform.tolist(),
        "qform_code": qform_code,
        "units": nibabel.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8, "unknown"),
    }


def _dtype(spec: Spec) -> np.dtype[Any]:
    stored = spec[1].newbyteorder("=")
    return np.dtype(np.float64) if spec[3:] != (1, 0) and stored.kind in "iu" else stored


def _uncompressed(path: Path, spec: Spec) -> Variable:
    shape, stored, offset, slope, intercept = spec
    raw = RawArray(path, offset, shape, stored, fortran=True)
    return raw if (slope, intercept) == (1, 0) else Unpacked(raw, _dtype(spec), (slope, intercept))


class _CompressedImage(LoadedVariable):
    def __init__(self, path: Path, spec: Spec) -> None:
        super().__init__(spec[0], _dtype(spec))
        self.path, self.spec = path, spec

    def load(self) -> Array:
        """Load one index of the last axis at a time: all at once, nibabel holds two copies."""
        values = np.empty(self.shape, self.dtype, order="F")
        with open_unpacked(self.path) as stream:
            proxy = nibabel.arrayproxy.ArrayProxy(stream, self.spec, mmap=False)
            for index in range(values.shape[-1]):
                values[..., index] = proxy[..., index]
            drain(stream)
        return values

    def in_parts(self, scratch: Path) -> Variable:
        with open_unpacked(self.path) as stream:
            path = copy_to(stream, scratch / "image.nii")
        return _uncompressed(path, self.spec).labelled(**self.labels)


def _sidecar(path: Path, shape: tuple[int, ...]) -> tuple[dict[str, Coordinate], str | None]:
    """Return the frames' starts and durations and the values' units, from the JSON sidecar."""
    stem = Path(path.name.removesuffix(".gz")).stem
    sidecar = path.with_name(f"{stem}.json")
    # A mask or a mean image often carries a copy of its scan's sidecar.
    if not sidecar.is_file() or (len(shape) < 4 and not stem.endswith("_pet")):
        return {}, None
    n_frames = shape[3] if len(shape) > 3 else 1
    coordinates = {}
    with Location.of(sidecar).explaining("read the sidecar"):
        fields = json.loads(sidecar.read_bytes())
        units = None if fields.get("Units") in (None, "", "n/a") else str(fields["Units"])
        for key in _TIMING.keys() & fields.keys():
            seconds = np.ravel(np.asarray(fields[key], np.float64))
            if len(seconds) != n_frames:
                raise InputError(
                    f"{path} has {n_frames} frames, but its sidecar {sidecar.name} lists "
                    f"{len(seconds)} frames. Mend the sidecar, or move it away."
                )
            if not np.isfinite(seconds).all():
                raise InputError(f"{key} in {sidecar} holds something that is not a number.")
            attributes = {"units": "s"}
            if key == "FrameDuration":
                # BIDS spells a nuclide C11, 11C or [11C].
                nuclide = str(fields.get("TracerRadionuclide")).upper()
                name = "".join([*filter(str.isalpha, nuclide), *filter(str.isdigit, nuclide)])
                half_life = fields.get("RadionuclideHalfLife", _HALF_LIVES.get(name))
                if isinstance(half_life, int | float) and half_life > 0:
                    attributes["half_life"] = str(half_life)
                if units:
                    attributes["activity_units"] = units
            coordinates[_TIMING[key]] = Coordinate(("frame",), seconds, attributes)
    return dict(sorted(coordinates.items(), reverse=True)) if len(shape) > 3 else {}, units
