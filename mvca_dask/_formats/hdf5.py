"""HDF5 files, anndata's .h5ad among them."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import h5py
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats import ReadOptions, may_be_matrix
from mvca_dask._formats.labelled import (
    PACKING_ATTRIBUTES,
    VALUE_ATTRIBUTES,
    plain_attributes,
    unpack,
)
from mvca_dask._formats.single_cell import ENCODING, LAYOUT_ATTRIBUTES, tree_catalog
from mvca_dask._sources import variable as variables
from mvca_dask._sources.location import FileStamp, Location, changed
from mvca_dask._sources.variable import Box, Catalog, Coordinate, Unreadable, Variable

# What h5py raises for an attribute, a link or a type that it cannot make sense of.
_H5PY_ERRORS = (OSError, LookupError, TypeError, ValueError, RuntimeError)
_SCALE_ATTRIBUTES = (*PACKING_ATTRIBUTES, "NAME", "units", "calendar")


class Hdf5Array(Variable):
    """A dataset, with its axes reversed if it is MATLAB's. The file is opened for each read."""

    def __init__(self, dataset: Any, *, reverse: bool = False) -> None:
        self.file, self.name = FileStamp(dataset.file.filename, least_size=0), dataset.name
        self.layout = (dataset.shape, dataset.dtype)
        self.step = -1 if reverse else 1
        self.shape = dataset.shape[:: self.step]
        self.chunks = dataset.chunks and dataset.chunks[:: self.step]
        self.dtype = dataset.dtype
        self.dtype = np.dtype(object) if variables.is_text(self) else self.dtype.newbyteorder("=")

    def read(self, box: Box) -> Array:
        self.file.check()
        try:
            file = h5py.File(self.file.path, "r")
        except OSError as error:
            if error.errno is None:  # The file is damaged, and the disk is sound.
                raise InputError(f"{self.file.path} can no longer be read: {error}") from None
            raise
        with file:
            dataset = file.get(self.name)
            if dataset is None or (dataset.shape, dataset.dtype) != self.layout:
                raise changed(self.file.path)
            if 0 in variables.box_shape(box):
                return np.empty(variables.box_shape(box), self.dtype)
            try:
                values = np.asarray(dataset[box[:: self.step]])
            except OSError as error:
                if error.errno is None:  # The library's own failure, and not the disk's.
                    self._name_corrupt_chunk(dataset, box[:: self.step])
                raise
        return self.cast(values.T if self.step < 0 else values)

    def _name_corrupt_chunk(self, dataset: Any, box: Box) -> None:
        for index, part in variables.boxes_in_chunks(box, dataset.chunks or dataset.shape):
            try:
                dataset[part]
            except OSError as error:
                raise InputError(
                    f"The chunk {index} of {self.name} in {self.file.path} is corrupt, or needs a "
                    f"filter that is not installed: {error}"
                ) from None


def read(location: Location, _options: ReadOptions) -> Catalog:
    with h5py.File(location.url, "r") as file:
        return read_node(file)


def read_node(node: Any) -> Catalog:
    source = node.file.filename
    if not os.path.isfile(source):
        raise InputError("This HDF5 file is not on a disk. Pass its values, as dataset[()].")
    nodes, linked = descendants(node)
    members: Catalog = {}
    groups = {}
    for path, item in nodes.items():
        if isinstance(item, h5py.Group):
            groups[path] = attributes_of(item, LAYOUT_ATTRIBUTES)
        elif isinstance(item, Unreadable):
            members[path] = item
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            make = partial(_member, item)
            members[path] = variables.attempt(make, f"{source} ({path})", item.shape)
    # A link is usually a second name for an array, so prefer the matrices that are not links.
    if any(may_be_matrix(member) for path, member in members.items() if path not in linked):
        members |= {p: members[p].labelled(auxiliary=True) for p in linked & members.keys()}
    return tree_catalog(members, groups, source)


def descendants(root: Any) -> tuple[dict[str, Any], set[str]]:
    """Return what is in a group by its path, and the paths that are only links to something."""
    nodes, linked, seen = {"": root}, set(), {root.id}
    pending: list[Any] = [("", root, (root.id,))] if isinstance(root, h5py.Group) else []
    for prefix, group, above in pending:
        for name in (name for name in group if isinstance(name, str)):
            path = f"{prefix}/{name}".lstrip("/")
            hard = group.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD
            if prefix in linked or not hard:
                linked.add(path)
            try:
                nodes[path] = node = group[name]
            except _H5PY_ERRORS as error:
                nodes[path] = Unreadable(f"{root.file.filename} ({path})", error)
                continue
            if node.id in seen:
                linked.add(path)
            elif path not in linked:
                seen.add(node.id)
            # Links to groups are followed one deep, so that a web of them stays small.
            chained = prefix in linked and not hard
            if isinstance(node, h5py.Group) and node.id not in above and not chained:
                pending.append((path, node, (*above, node.id)))
    return dict(sorted(nodes.items())), linked


def attributes_of(node: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Return those of the attributes that can be read, with text as `str`."""
    found = {}
    for name in names:
        with suppress(*_H5PY_ERRORS):
            value = np.asarray(node.attrs[name])
            # R writes even one string as an array.
            one_text = variables.is_text(value) and value.size == 1
            found[name] = variables.as_labels(value).item() if one_text else value
    return found


def _member(dataset: Any) -> Variable:
    """Return a dataset with the labels and scales of its dimensions, where it has any."""
    scales, dims = {}, list(variables.unnamed_dims(dataset.ndim))
    for axis in range(dataset.ndim):
        with suppress(*_H5PY_ERRORS):
            scale = dataset.file[dataset.attrs["DIMENSION_LIST"][axis][0]]
            dims[axis], scales[axis] = scale.name.rpartition("/")[2], scale
        with suppress(*_H5PY_ERRORS):
            dims[axis] = variables.as_labels(dataset.attrs["DIMENSION_LABELS"])[axis] or dims[axis]
    attributes = attributes_of(dataset, (*VALUE_ATTRIBUTES, *ENCODING))
    variable, coordinates = Hdf5Array(dataset).labelled(dims=dims, attributes=attributes), {}
    for axis, scale in scales.items():
        dim, described = variable.dims[axis], attributes_of(scale, _SCALE_ATTRIBUTES)
        placeholder = "but not a netCDF variable" in str(described.get("NAME"))
        if scale.shape == (dataset.shape[axis],) and scale.dtype.kind != "V" and not placeholder:
            values = unpack(Hdf5Array(scale), described)
            coordinates[dim] = Coordinate((dim,), values, plain_attributes(described))
    return variable.labelled(coordinates=coordinates)
