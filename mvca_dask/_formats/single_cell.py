"""The layouts of anndata, 10x Genomics and loom, in zarr or HDF5, read without their libraries."""

import html
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._sources.compressed import Compressed, CsrSource
from mvca_dask._sources.stored import Box, Stored, Unreadable, read_all
from mvca_dask._sources.variable import (
    Catalog,
    Coordinate,
    Variable,
    as_labels,
    attempt,
    unlabelled,
)

#: The attributes of each group, by its path.
Groups: TypeAlias = Mapping[str, Mapping[str, Any]]

LAYOUT_ATTRIBUTES = ("encoding-type", "shape", "h5sparse_format", "h5sparse_shape", "_index")
_PARTS = ("data", "indices", "indptr")
# The data frames whose indexes name the axes of each kind of element.
_FRAMES = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "obsm": ("obs",),
    "obsp": ("obs", "obs"),
    "varm": ("var",),
    "varp": ("var", "var"),
    "raw/X": ("obs", "raw/var"),
    "raw.X": ("obs", "raw.var"),
}
# Loom leaves these to convention: loompy's, then anndata's, then others in use.
_LOOM_NAMES = {
    "row_attrs": ("Gene", "var_names", "gene_names", "Accession"),
    "col_attrs": ("CellID", "obs_names", "cell_names"),
}


class _Derived(Stored):
    """A function of each value of a vector: one of its fields, say."""

    def __init__(self, vector: Stored, function: Callable[[Array], Array], dtype: Any) -> None:
        self.vector, self.function = vector, function
        self.shape, self.dtype = (*vector.shape, *np.dtype(dtype).shape), np.dtype(dtype).base
        self.dtype = self.dtype.newbyteorder("=") if self.dtype.kind in "biuf" else np.dtype(object)

    def read(self, box: Box) -> Array:
        values = self.function(self.vector.read(box[:1]))[(slice(None), *box[1:])]
        return as_labels(values).astype(self.dtype, copy=False)


def tree_catalog(members: Catalog, groups: Groups, source: str) -> Catalog:
    """Return the variables of a zarr or HDF5 tree, given its arrays and its groups' attributes."""
    arrays, counts = dict(members), {}
    for path, attributes in groups.items():
        name = _join(source, path)
        if _encoding(attributes) in ("csr_matrix", "csc_matrix", "csr", "csc"):
            parts = {p: arrays.pop(_join(path, p)) for p in _PARTS if _join(path, p) in arrays}
            arrays[path] = attempt(partial(_sparse, parts, attributes, name), name)
        elif all(_join(path, part) in members for part in (*_PARTS, "shape", "barcodes")):
            counts[path] = attempt(partial(_cell_ranger, members, path, name), name)
    if counts:
        return counts
    catalog = labelled_catalog(arrays, groups.get("", {}), source)
    if "matrix" in catalog and groups.keys() >= _LOOM_NAMES.keys():
        return _loom(catalog, members)
    nodes = groups.keys() | members.keys()
    for root in sorted(groups):
        if {_join(root, "obs"), _join(root, "var")} <= nodes:
            catalog |= _anndata(catalog, members, groups, root)
    return catalog


def frames_of(path: str) -> tuple[str, ...]:
    """Return the data frames whose indexes name the axes of one of anndata's elements."""
    return _FRAMES.get(path) or _FRAMES.get(path.partition("/")[0], ())


def with_names(variable: Variable, *names: Any) -> Variable:
    """Return the variable with these vectors, where they are not None, along its first axes."""
    coordinates = dict(variable.coordinates)
    for dim, size, vector in zip(variable.dims, variable.shape, names, strict=False):
        if isinstance(vector, Unreadable):
            return replace(variable, data=vector.with_shape(variable.shape))
        if vector is not None and vector.shape == (size,):
            coordinates[dim] = Coordinate((dim,), vector)
    return replace(variable, coordinates=coordinates)


def _encoding(attributes: Mapping[str, Any]) -> str:
    return str(attributes.get("encoding-type", attributes.get("h5sparse_format")))


def _lines(parts: Catalog, shape: tuple[int, int], name: str) -> CsrSource:
    for part in _PARTS:
        if part not in parts:
            raise ValueError(f"it has no {part}")
        if isinstance(parts[part].data, Unreadable):
            read_all(parts[part].data)
    return CsrSource(parts["data"].data, parts["indices"].data, parts["indptr"].data, shape, name)


def _sparse(parts: Catalog, attributes: Mapping[str, Any], name: str) -> Variable:
    n_rows, n_columns = map(int, attributes.get("shape", attributes.get("h5sparse_shape")))
    by_rows = _encoding(attributes).startswith("csr")
    lines = _lines(parts, (n_rows, n_columns) if by_rows else (n_columns, n_rows), name)
    return unlabelled(Compressed(lines, by_rows), attributes.get("dimension_names", ()))


def _cell_ranger(members: Catalog, path: str, name: str) -> Variable:
    """Return 10x Genomics' counts, which are genes by cells and CSC."""
    n_genes, n_cells = map(int, read_all(members[_join(path, "shape")].data))
    cells = _lines({p: members[_join(path, p)] for p in _PARTS}, (n_cells, n_genes), name)
    return with_names(
        unlabelled(Compressed(cells, by_rows=False), on_its_side=True),
        _first(members, path, "features/id", "genes"),
        _first(members, path, "barcodes"),
    )


def _loom(catalog: Catalog, members: Catalog) -> Catalog:
    """Name the genes, which are its rows, and the cells."""
    found = [_first(members, group, *names) for group, names in _LOOM_NAMES.items()]
    names = [_Derived(n, _unescaped, object) if n and n.dtype == object else n for n in found]
    for path, variable in catalog.items():
        sides = {"matrix": names, "layers": names, "row_attrs": names[:1], "col_attrs": names[1:]}
        variable = with_names(variable, *sides.get(path.partition("/")[0], ()))
        catalog[path] = replace(variable, auxiliary=path != "matrix", on_its_side=path == "matrix")
    return catalog


def _unescaped(names: Array) -> Array:
    """Undo loom's spelling of what is not ASCII."""
    return np.array([html.unescape(name) for name in names], object)


def _anndata(catalog: Catalog, members: Catalog, groups: Groups, root: str) -> Catalog:
    """Return the elements of the AnnData in one group, with their names."""
    prefix = f"{root}/".lstrip("/")
    elements = {p.removeprefix(prefix): v for p, v in catalog.items() if p.startswith(prefix)}
    for kind in ("obsm", "varm"):
        fields = _fields(_first(members, root, kind)).items()
        elements |= {f"{kind}/{name}": unlabelled(a) for name, a in fields if a.dtype != object}
    named = {}
    for path, variable in elements.items():
        names = [_index(members, groups, _join(root, frame)) for frame in frames_of(path)]
        logged = _join(root, "uns/log1p") in groups if path == "X" else None
        variable = replace(variable, auxiliary=path != "X", logged=logged)
        named[prefix + path] = with_names(variable, *names)
    return named


def _index(members: Catalog, groups: Groups, frame: str) -> Any:
    if frame in members:
        records = members[frame].data
        return next(iter(_fields(records).values()), records)
    index = _join(frame, str(groups.get(frame, {}).get("_index")))
    codes, categories = _first(members, index, "codes"), _first(members, index, "categories")
    if codes is None or categories is None:
        return _first(members, "", index, f"{index}/values")
    return _Derived(codes, partial(_look_up, categories), categories.dtype)


def _look_up(categories: Stored, codes: Array) -> Array:
    return read_all(categories).take(codes)


def _fields(records: Stored | None) -> dict[str, Stored]:
    """Return the columns of an array of records, which is how anndata before 0.7 kept frames."""
    if records is None or len(records.shape) != 1:
        return {}
    dtype = records.dtype
    return {name: _Derived(records, itemgetter(name), dtype[name]) for name in dtype.names or ()}


def _first(members: Catalog, group: str, *names: str) -> Any:
    paths = (_join(group, name) for name in names)
    return next((members[path].data for path in paths if path in members), None)


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
