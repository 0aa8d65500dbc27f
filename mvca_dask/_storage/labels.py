"""Store the shape, coordinates and mask of a matrix's axes in a group, and read them back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.stored import Stored, chunk_boxes, contiguous_chunks, read_all, read_box
from mvca_dask._sources.variable import Coordinate, is_text
from mvca_dask._storage.group import GroupWriter

_CHUNK_BYTES = 2**22
# What one name takes as a Python string.
_TEXT_BYTES = 128


def write_array(
    writer: GroupWriter,
    name: str,
    values: Array | Stored,
    dims: Sequence[str] | None,
    attributes: Mapping[str, Any] | None = None,
) -> None:
    """Copy an array into the group from this process, a chunk at a time."""
    item_bytes = _TEXT_BYTES if is_text(values) else values.dtype.itemsize
    chunks = contiguous_chunks(values.shape, _CHUNK_BYTES // item_bytes)
    target = writer.array(name, values.shape, values.dtype, chunks, dims, attributes)
    for box in chunk_boxes(values.shape, chunks):
        target.write(box, read_box(values, box))


def write_axes(
    writer: GroupWriter, axes: Axes, names: Mapping[str, str], mask: str
) -> dict[str, Any]:
    """Write coordinates and a mask, renamed by `names`. Return the record that finds them."""
    stored = axes.renamed(names)
    for name, coordinate in stored.coordinates.items():
        write_array(writer, name, coordinate.values, coordinate.dims, coordinate.attrs)
    if axes.keep is not None:
        write_array(writer, mask, axes.keep.reshape(axes.shape), stored.dims)
    return {
        "dims": list(stored.dims),
        "shape": list(axes.shape),
        "coordinates": list(stored.coordinates),
        "mask": None if axes.keep is None else mask,
        "affine": None if axes.affine is None else axes.affine.tolist(),
        "counted": axes.counted,
        "renamed": {new: old for old, new in names.items()},
    }


def read_axes(record: Mapping[str, Any], member: Callable[[str], Coordinate]) -> Axes:
    """Undo `write_axes`. `member` gives one of the group's arrays by its name."""
    mask = record["mask"]
    axes = Axes(
        tuple(record["dims"]),
        tuple(record["shape"]),
        {name: member(name) for name in record["coordinates"]},
        None if mask is None else np.ravel(read_all(member(mask).values)),
        np.array(record["affine"]) if record.get("affine") else None,
        record.get("counted", False),
    )
    return axes.renamed(record["renamed"])
