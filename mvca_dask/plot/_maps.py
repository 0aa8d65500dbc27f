"""Results in the shape of their source, drawn as one slice of an image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import LIGHT_GREY, VERBATIM, Key, shown

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

COMPONENT = "component"
#: A longer side is subsampled to at most this many pixels.
MOST_PIXELS = 1000
#: Names of axes that are drawn horizontally, and vertically.
_ACROSS = ("x", "lon", "longitude")
_UP = ("y", "lat", "latitude")


def label_map(
    labels: Any, *, at: Mapping[str, int] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw one slice of an image of labels. Only the chunks that the slice crosses are read.

    Parameters
    ----------
    labels : xarray.DataArray or array, with two or more axes
        As from ``matrix.unflatten(model.labels_)``, or a saved result's ``labels``. Masked places,
        which hold -1 or NaN, stay blank.
    at : dict, optional
        Where to cut, such as ``{"z": 12}``. An axis that must be cut and is not named is cut in
        the middle. The axes of a plain array are ``dim_0``, ``dim_1`` and so on.
    """
    array = _with_axes(labels)
    if COMPONENT in array.dims:
        raise InputError("These have a value for each component; component_maps draws them.")
    plane = Plane.of(array, at)
    values = plane.image.to_numpy()
    inside = values >= 0
    numbers = canvas.whole_numbers(values[inside])
    if not numbers.size:
        raise InputError("This slice is wholly masked. Choose another with at.")
    key = Key.of(dict(zip(*np.unique(numbers, return_counts=True), strict=True)))
    picture = np.zeros((*values.shape, 4))
    picture[inside, :3], picture[inside, 3] = key.colours[key.entries(numbers)], 1
    ax = canvas.one_axes(ax)
    plane.draw(ax, picture)
    ax.set_title(plane.where, **VERBATIM)
    canvas.legend(ax, key.patches(), key.names, title="label")
    return ax


def component_maps(
    values: Any,
    *,
    which: Iterable[int] | None = None,
    at: Mapping[str, int] | None = None,
    ax: Any = None,
) -> Array:
    """Draw one slice of each component's memberships or scores, a panel each.

    Parameters
    ----------
    values : xarray.DataArray or array
        As from ``matrix.unflatten(model.transform(matrix))``, or a saved result's ``memberships``
        or ``scores``. The components run along ``component``, or else along the last axis.
    which : iterable of int, optional
        The components to draw. By default the first ten.
    at : dict, optional
        As in :func:`label_map`.
    ax : Axes or array of Axes, optional
        One to divide, or one for each component.
    """
    array = _with_axes(values)
    if COMPONENT not in array.dims:
        array = array.rename({array.dims[-1]: COMPONENT})
    indices = canvas.chosen(which, array.sizes[COMPONENT])
    plane = Plane.of(array.isel({COMPONENT: indices}), at)
    noun = "cluster" if array.name == "memberships" else "component"
    return plane.draw_each(ax, [f"{noun} {index}" for index in indices])


def plane_dims(sizes: Mapping[Any, int]) -> list[Any]:
    """Return the two axes that a map shows: the spatial ones by name, or else the last two."""
    dims = [dim for dim, size in sizes.items() if size > 1]
    dims = dims if len(dims) > 1 else list(sizes)
    spatial = [dim for dim in dims if str(dim).lower() in _ACROSS + _UP]
    return spatial if len(spatial) == 2 else dims[-2:]


@dataclass(frozen=True)
class Plane:
    """A 2-D slice of an image or volume, in memory."""

    #: Its axes are ([component,] vertical, horizontal).
    image: "xr.DataArray"
    #: Where it was cut, for a title, such as "z = 12".
    where: str
    #: Whether the vertical axis grows upwards, and not downwards as a picture's rows do.
    upwards: bool

    @classmethod
    def of(cls, array: "xr.DataArray", at: Mapping[str, int] | None) -> "Plane":
        """Read the slice at the indices in `at`, and at the middle of any other extra axis."""
        sizes = {dim: size for dim, size in array.sizes.items() if dim != COMPONENT}
        cuts: dict[Any, int] = dict(at or {})
        for dim, place in cuts.items():
            if dim not in sizes:
                raise InputError(f"at names {dim!r}, but the axes are {list(sizes)}.")
            if not isinstance(place, int | np.integer) or not 0 <= place < sizes[dim]:
                raise InputError(f"at[{dim!r}] must be from 0 to {sizes[dim] - 1}, not {place!r}.")
        free = {dim: size for dim, size in sizes.items() if dim not in cuts}
        if len(free) < 2:
            raise InputError(
                f"A map needs two axes, but this has {len(free)} to draw. Fold per-row results "
                "back into their image first, with matrix.unflatten."
            )
        down, across = plane_dims(free)
        # A scan is stored as (x, y, z), where a picture is (row, column).
        transposed = str(down).lower() in _ACROSS or list(sizes)[:3] == ["x", "y", "z"]
        down, across = (across, down) if transposed else (down, across)
        upwards = transposed or _coordinate(array, down) is not None
        cuts |= {dim: size // 2 for dim, size in free.items() if dim not in (down, across)}
        array = array.isel(cuts).transpose(..., down, across)
        for dim in (down, across):
            if _coordinate(array, dim) is None:
                array = array.assign_coords({dim: np.arange(sizes[dim])})
            array = array.isel({dim: slice(None, None, math.ceil(sizes[dim] / MOST_PIXELS))})
        where = ", ".join(_place(array, dim, cuts[dim]) for dim in cuts if sizes[dim] > 1)
        return cls(array.compute(), where, upwards)

    def draw(self, ax: "Axes", values: Array, **scale: Any) -> Any:
        """Draw values or colours on this slice's coordinates, and return the mesh."""
        up, across = (self.image[dim] for dim in self.image.dims[-2:])
        mesh = ax.pcolormesh(_edges(across), _edges(up), values, rasterized=True, **scale)
        ax.yaxis.set_inverted(not self.upwards)
        # A strip would be too thin to see at its true shape.
        shape = abs(np.ptp(_edges(up)) / np.ptp(_edges(across)))
        ax.set_aspect("equal" if 0.2 <= shape <= 5 else "auto")
        for axis, coordinate in ((ax.xaxis, across), (ax.yaxis, up)):
            axis.set_label_text(titled(coordinate.name, coordinate.attrs), **VERBATIM)
            if coordinate.dtype.kind in "iu":
                canvas.whole_ticks(axis)
        return mesh

    def draw_each(self, ax: Any, titles: Sequence[str]) -> Array:
        """Draw each component in a panel with its own colour bar, and return the panels."""
        images = self.image.to_numpy()
        up, across = (np.ptp(_edges(self.image[dim])) for dim in self.image.dims[-2:])
        shape = float(np.clip(up / across, 0.4, 1.6))
        n_columns = canvas.even_columns(len(titles), 4 if shape > 0.7 else 2)
        width = min(9 / n_columns, 4.4 if shape <= 0.7 else 3.4) + 0.2
        axes = canvas.panels(ax, len(titles), n_columns, (width, 0.75 + (width - 0.95) * shape))
        for index, (panel, image, title) in enumerate(zip(axes, images, titles, strict=True)):
            mesh = self.draw(panel, image, **canvas.colour_scale(image))
            panel.set_facecolor(LIGHT_GREY)  # A masked place is not a zero, which may be white.
            bar = panel.figure.colorbar(mesh, cax=panel.inset_axes((1.04, 0, 0.05, 1)))
            for axes_ in (panel, bar.ax):
                axes_.tick_params(labelsize="small")
            panel.set_title(", ".join(filter(None, [title, self.where])), size="medium", **VERBATIM)
            if index % n_columns:
                panel.set_ylabel("")
        return axes


def titled(name: object, attributes: Mapping[Any, Any]) -> str:
    """Return an axis's name with its units."""
    return shown(name) + (f" ({shown(attributes['units'])})" if "units" in attributes else "")


def _place(cut: "xr.DataArray", dim: Any, index: int) -> str:
    """Say where an axis was cut: the index, and the coordinate there if the axis has any."""
    if dim not in cut.coords:
        return f"{shown(dim)} = {index}"
    value = cut[dim].to_numpy()
    if value.dtype.kind == "M":
        return f"{shown(dim)}[{index}] = {np.datetime_as_string(value, 'auto')}"
    return f"{shown(dim)}[{index}] = {shown(f'{value:.4g}' if value.dtype.kind == 'f' else value)}"


def _with_axes(values: Any) -> "xr.DataArray":
    """Return any array of numbers as a DataArray, without reading it."""
    import dask.array as da
    import xarray as xr

    if not getattr(values, "shape", None) and not isinstance(values, list):
        raise InputError(f"A map takes an array, not a {type(values).__name__}.")
    if not isinstance(values, xr.DataArray):
        stored = hasattr(values, "chunks") and not isinstance(values, da.Array)
        values = xr.DataArray(da.from_array(values) if stored else values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"A map takes numbers, not {values.dtype}.")
    array: xr.DataArray = values
    return array.astype(np.int8) if array.dtype == bool else array


def _coordinate(array: "xr.DataArray", dim: Any) -> Array | None:
    """Return an axis's coordinates if they are numbers in strict order, or else None."""
    if dim not in array.coords or array[dim].dtype.kind not in "iuf":
        return None
    values = array[dim].to_numpy()
    steps = np.diff(values.astype(float))
    return values if (steps > 0).all() or (steps < 0).all() else None


def _edges(coordinate: "xr.DataArray") -> Array:
    """Return the n + 1 edges of the pixels that have these n centres."""
    centres: Array = coordinate.to_numpy().astype(float)
    if len(centres) == 1:
        return np.linspace(centres[0] - 0.5, centres[0] + 0.5, 2)
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return np.asarray((padded[:-1] + padded[1:]) / 2)
