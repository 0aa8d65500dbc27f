"""netCDF, with results and components in the source's shapes."""

from typing import Any

import netCDF4

from mvca_dask._matrix.axes import Axes, missing_value, unflatten
from mvca_dask._sources.stored import box_shape, chunk_boxes, contiguous_chunks, read_box
from mvca_dask._sources.variable import is_text
from mvca_dask._storage.exports.pieces import Export, pieces

_LABELS_AT_ONCE = 2**16


def write(export: Export) -> None:
    results, fit = export.results, export.fit
    taken = {"component", "components", *results}
    with netCDF4.Dataset(export.file, "w") as file:
        axes = _declare(file, export.axes, taken)
        for name, values in results.items():
            if values.ndim == 2 and "component" not in file.dimensions:
                file.createDimension("component", values.shape[1])
            _variable(file, name, values.dtype, axes, values.ndim == 2)
        for box, piece in pieces(results, export.axes):
            for name, values in piece.items():
                folded = values.T.reshape(*values.shape[1:], *box_shape(box))
                file[name][(..., *box)] = folded
        if fit is not None and fit.vectors is not None:
            if "component" not in file.dimensions:
                file.createDimension("component", len(fit.vectors))
            features = _declare(file, fit.features, {*taken, *axes.dims, *axes.coordinates})
            maps = _variable(file, "components", fit.vectors.dtype, features, True)
            maps[:] = unflatten(fit.vectors, features, 1)


def _variable(file: Any, name: str, dtype: Any, axes: Axes, several: bool) -> Any:
    fill = missing_value(dtype) if dtype.kind == "f" else None
    dims = ("component",) * several + axes.dims
    variable = file.createVariable(name, dtype, dims, fill_value=fill)
    if others := [n for n in axes.coordinates if n not in axes.dims and len(n.split()) == 1]:
        variable.coordinates = " ".join(others)
    return variable


def _declare(file: Any, axes: Axes, taken: set[str]) -> Axes:
    """Write dimensions and coordinates, and return the axes under the names that they got."""
    axes = axes.renamed(axes.avoiding(taken))
    for dim, size in zip(axes.dims, axes.shape, strict=True):
        file.createDimension(dim, size)
    for name, coordinate in axes.coordinates.items():
        values = coordinate.values
        dtype = str if is_text(values) else "i1" if values.dtype.kind == "b" else values.dtype
        variable = file.createVariable(name, dtype, coordinate.dims)
        variable.setncatts(coordinate.attrs)
        for box in chunk_boxes(values.shape, contiguous_chunks(values.shape, _LABELS_AT_ONCE)):
            variable[box or ...] = read_box(values, box)
    return axes
