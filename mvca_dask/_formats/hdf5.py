"""HDF5 files, anndata's .h5ad among them."""

import os
from typing import Any

import h5py
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.anndata_groups import LAYOUT_ATTRIBUTES, tree_catalog
from mvca_dask._formats.raw import check_visible
from mvca_dask._sources.coordinates import as_labels, is_text
from mvca_dask._sources.location import Location
from mvca_dask._sources.packing import PACKING_ATTRIBUTES
from mvca_dask._sources.stored import Box, Stored, box_shape, boxes_in_chunks
from mvca_dask._sources.variable import Catalog, unlabelled


class Hdf5Array(Stored):
    """A dataset, with its axes reversed if it is MATLAB's. The file is opened for each read."""

    def __init__(self, dataset: Any, *, reverse: bool = False) -> None:
        self.path, self.name = os.path.abspath(dataset.file.filename), dataset.name
        self.step = -1 if reverse else 1
        self.shape = dataset.shape[:: self.step]
        self.chunks = dataset.chunks and dataset.chunks[:: self.step]
        self.dtype = dataset.dtype
        self.dtype = np.dtype(object) if is_text(self) else self.dtype.newbyteorder("=")

    def read(self, box: Box) -> Array:
        check_visible(self.path)
        with h5py.File(self.path, "r") as file:
            dataset = file.get(self.name)
            if dataset is None or dataset.shape[:: self.step] != self.shape:
                raise InputError(f"{self.path} has been rewritten since it was opened.")
            if 0 in box_shape(box):
                return np.empty(box_shape(box), self.dtype)
            try:
                values = np.asarray(dataset[box[:: self.step]])
            except OSError as error:
                if error.errno is None:  # The library's own failure, and not the disk's.
                    self._name_corrupt_chunk(dataset, box[:: self.step])
                raise
        values = values.T if self.step < 0 else values
        return as_labels(values) if is_text(self) else values.astype(self.dtype, copy=False)

    def _name_corrupt_chunk(self, dataset: Any, box: Box) -> None:
        for index, part in boxes_in_chunks(box, dataset.chunks or dataset.shape):
            try:
                dataset[part]
            except OSError as error:
                raise InputError(
                    f"The chunk {index} of {self.name} in {self.path} is corrupt, or needs a "
                    f"filter that is not installed: {error}"
                ) from None


def read(location: Location) -> Catalog:
    with h5py.File(location.url, "r") as file:
        return read_node(file)


def read_node(node: Any) -> Catalog:
    """Return the variables of an open dataset or group."""
    if not os.path.isfile(node.file.filename):
        raise InputError("This HDF5 file is not on a disk. Pass its values, as dataset[()].")
    nodes = {"": node, **descendants(node)}
    members = {
        path: unlabelled(Hdf5Array(item), attributes=_attributes(item, PACKING_ATTRIBUTES))
        for path, item in nodes.items()
        if isinstance(item, h5py.Dataset) and item.shape is not None
    }
    groups = {
        path: _attributes(item, LAYOUT_ATTRIBUTES)
        for path, item in nodes.items()
        if isinstance(item, h5py.Group)
    }
    return tree_catalog(members, groups, node.file.filename)


def descendants(node: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if isinstance(node, h5py.Group):
        node.visititems(found.__setitem__)
    return found


def _attributes(node: Any, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: node.attrs[name] for name in names if name in node.attrs}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}
