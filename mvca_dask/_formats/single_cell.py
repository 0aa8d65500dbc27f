"""The layouts of anndata, 10x Genomics and loom, in zarr or HDF5, read without their libraries."""

import html
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._sources import variable as variables
from mvca_dask._sources.compressed import CompressedVariable
from mvca_dask._sources.variable import Box, Catalog, Coordinate, Unreadable, Variable

#: The attributes of each group, by its path.
Groups: TypeAlias = Mapping[str, Mapping[str, Any]]

#: The attributes of a group that say what it holds.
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
# Where loom files keep the names of genes and cells: loompy's choice, anndata's, then others.
_LOOM_NAMES = {
    "row_attrs": ("Gene", "var_names", "gene_names", "Accession"),
    "col_attrs": ("CellID", "obs_names", "cell_names"),
}


class _Derived(Variable):
    """A function of each value of a vector: one of its fields, say."""

    def __init__(self, vector: Variable, function: Callable[[Array], Array], dtype: Any) -> None:
        self.vector, self.function = vector, function
        self.shape, self.dtype = (*vector.shape, *np.dtype(dtype).shape), np.dtype(dtype).base
        self.dtype = self.dtype.newbyteorder("=") if self.dtype.kind in "biuf" else np.dtype(object)

    def read(self, box: Box) -> Array:
        values = self.function(self.vector.read(box[:1]))[(slice(None), *box[1:])]
        return variables.as_labels(values).astype(self.dtype, copy=False)


def tree_catalog(members: Catalog, groups: Groups, source: str) -> Catalog:
    """Return the variables of a zarr or HDF5 tree, given its arrays and its groups' attributes."""
    arrays, counts = dict(members), {}
    for path, attributes in groups.items():
        name = _join(source, path)
        encoding = str(attributes.get("encoding-type", attributes.get("h5sparse_format")))
        if encoding in ("csr_matrix", "csc_matrix", "csr", "csc"):
            parts = {p: arrays.pop(_join(path, p)) for p in _PARTS if _join(path, p) in arrays}
            shape = attributes.get("shape", attributes.get("h5sparse_shape"))
            dims, by_rows = attributes.get("dimension_names", ()), encoding.startswith("csr")
            make = partial(_compressed, parts, shape, dims, name, by_rows=by_rows)
            arrays[path] = variables.attempt(make, name)
        elif all(_join(path, part) in members for part in (*_PARTS, "shape", "barcodes")):
            counts[path] = variables.attempt(partial(_cell_ranger, members, path, name), name)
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
    return _FRAMES.get(path) or _FRAMES.get(path.partition("/")[0], ())


def with_names(variable: Variable, *names: Any) -> Variable:
    """Label the variable's first axes with these vectors of names. None leaves an axis bare."""
    coordinates = dict(variable.coordinates)
    for dim, size, vector in zip(variable.dims, variable.shape, names, strict=False):
        if isinstance(vector, Unreadable):
            return vector.in_place_of(variable)
        if vector is not None and vector.shape == (size,):
            coordinates[dim] = Coordinate((dim,), vector)
    return variable.labelled(coordinates=coordinates)


def _compressed(parts: Catalog, shape: Any, dims: Any, name: str, *, by_rows: bool) -> Variable:
    for part in _PARTS:
        if part not in parts:
            raise ValueError(f"it has no {part}")
        if isinstance(parts[part], Unreadable):
            parts[part].load()  # Raises the reason.
    n_rows, n_columns = map(int, shape)
    arrays = [parts[part] for part in _PARTS]
    return CompressedVariable(arrays, (n_rows, n_columns), name, by_rows=by_rows).labelled(
        dims=dims
    )


def _cell_ranger(members: Catalog, path: str, name: str) -> Variable:
    """Return 10x Genomics' counts, which are genes by cells and CSC."""
    parts = {part: members[_join(path, part)] for part in _PARTS}
    counts = _compressed(parts, members[_join(path, "shape")].load(), (), name, by_rows=False)
    genes, cells = _first(members, path, "features/id", "genes"), _first(members, path, "barcodes")
    return with_names(counts.labelled(samples_in_columns=True), genes, cells)


def _loom(catalog: Catalog, members: Catalog) -> Catalog:
    """Label a loom file's arrays with its genes, which are the rows, and its cells."""
    found = [_first(members, group, *names) for group, names in _LOOM_NAMES.items()]
    names = [_Derived(n, _unescaped, object) if n and n.dtype == object else n for n in found]
    for path, variable in catalog.items():
        sides = {"matrix": names, "layers": names, "row_attrs": names[:1], "col_attrs": names[1:]}
        variable = with_names(variable, *sides.get(path.partition("/")[0], ()))
        catalog[path] = variable.labelled(
            auxiliary=path != "matrix", samples_in_columns=path == "matrix"
        )
    return catalog


def _unescaped(names: Array) -> Array:
    """Undo the XML escapes in which loom stores characters that are not ASCII."""
    return np.array([html.unescape(name) for name in names], object)


def _anndata(catalog: Catalog, members: Catalog, groups: Groups, root: str) -> Catalog:
    """Return the elements of the AnnData in one group, with their names."""
    prefix = f"{root}/".lstrip("/")
    elements = {p.removeprefix(prefix): v for p, v in catalog.items() if p.startswith(prefix)}
    for kind in ("obsm", "varm"):
        fields = _fields(_first(members, root, kind)).items()
        elements |= {f"{kind}/{name}": a for name, a in fields if a.dtype != object}
    named = {}
    for path, variable in elements.items():
        names = [_index(members, groups, _join(root, frame)) for frame in frames_of(path)]
        logged = _join(root, "uns/log1p") in groups if path == "X" else None
        variable = variable.labelled(auxiliary=path != "X", logged=logged)
        named[prefix + path] = with_names(variable, *names)
    return named


def _index(members: Catalog, groups: Groups, frame: str) -> Any:
    """Return the row names of one of anndata's data frames, or None."""
    if frame in members:
        records = members[frame]
        return next(iter(_fields(records).values()), records)
    index = _join(frame, str(groups.get(frame, {}).get("_index")))
    codes, categories = _first(members, index, "codes"), _first(members, index, "categories")
    if codes is None or categories is None:
        return _first(members, "", index, f"{index}/values")
    return _Derived(codes, partial(_look_up, categories), categories.dtype)


def _look_up(categories: Variable, codes: Array) -> Array:
    return variables.read_all(categories).take(codes)


def _fields(records: Variable | None) -> dict[str, Variable]:
    """Return the columns of an array of records, which is how anndata before 0.7 kept frames."""
    if records is None or len(records.shape) != 1:
        return {}
    dtype = records.dtype
    return {name: _Derived(records, itemgetter(name), dtype[name]) for name in dtype.names or ()}


def _first(members: Catalog, group: str, *names: str) -> Any:
    paths = (_join(group, name) for name in names)
    return next((members[path] for path in paths if path in members), None)


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
