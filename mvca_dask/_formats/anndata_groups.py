"""The layouts of anndata and of 10x Genomics, in zarr or HDF5, read without their libraries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._sources.compressed import Compressed, CsrSource
from mvca_dask._sources.coordinates import Coordinate
from mvca_dask._sources.stored import read_all
from mvca_dask._sources.variable import Catalog, Variable, unlabelled, unnamed_dims

LAYOUT_ATTRIBUTES = ("encoding-type", "shape", "h5sparse_format", "h5sparse_shape", "_index")
_PARTS = ("data", "indices", "indptr")


def tree_catalog(members: Catalog, groups: Mapping[str, Mapping[str, Any]], source: str) -> Catalog:
    """Return the variables of a zarr or HDF5 tree, given its arrays and its groups' attributes."""
    arrays = dict(members)
    for path, attributes in groups.items():
        encoding = attributes.get("encoding-type") or attributes.get("h5sparse_format")
        if encoding in ("csr_matrix", "csc_matrix", "csr", "csc"):
            data, indices, indptr = (arrays.pop(_join(path, part)).data for part in _PARTS)
            n_rows, n_columns = map(int, attributes.get("shape", attributes.get("h5sparse_shape")))
            by_rows = encoding.startswith("csr")
            shape = (n_rows, n_columns) if by_rows else (n_columns, n_rows)
            lines = CsrSource(data, indices, indptr, shape, _join(source, path))
            dims = tuple(attributes.get("dimension_names", ())) or unnamed_dims(2)
            arrays[path] = Variable(Compressed(lines, by_rows), dims)

    counts = {path: _cell_ranger(arrays, path, source) for path in groups if _is_10x(arrays, path)}
    if counts:
        return counts
    catalog = labelled_catalog(arrays, str(groups.get("", {}).get("coordinates", "")))
    if "obs" not in groups or "var" not in groups:
        return catalog
    for path, variable in catalog.items():
        coordinates = {}
        for dim, size, frame in zip(variable.dims, variable.shape, frames_of(path), strict=False):
            index = _join(frame, str(groups.get(frame, {}).get("_index")))
            names = members.get(index) or members.get(f"{index}/values")
            if names is not None and names.data.shape == (size,):
                coordinates[dim] = Coordinate((dim,), names.data)
        catalog[path] = replace(variable, coordinates=coordinates, auxiliary=path != "X")
    return catalog


def _is_10x(members: Catalog, path: str) -> bool:
    return all(_join(path, part) in members for part in (*_PARTS, "shape", "barcodes"))


def _cell_ranger(members: Catalog, path: str, source: str) -> Variable:
    """Return 10x Genomics' counts, which are genes by cells and CSC."""
    data, indices, indptr, shape = (members[_join(path, p)].data for p in (*_PARTS, "shape"))
    n_genes, n_cells = map(int, read_all(shape))
    cells = CsrSource(data, indices, indptr, (n_cells, n_genes), _join(source, path))
    variable = unlabelled(Compressed(cells, by_rows=False))
    coordinates = {
        variable.dims[axis]: Coordinate((variable.dims[axis],), members[_join(path, name)].data)
        for axis, name in ((0, "genes"), (0, "features/id"), (1, "barcodes"))
        if _join(path, name) in members
    }
    return replace(variable, coordinates=coordinates)


def frames_of(path: str) -> tuple[str, ...]:
    """Return the data frames whose indexes name an element's axes."""
    if path == "raw/X":
        return ("obs", "raw/var")
    return {
        "X": ("obs", "var"),
        "layers": ("obs", "var"),
        "obsm": ("obs",),
        "obsp": ("obs", "obs"),
        "varm": ("var",),
        "varp": ("var", "var"),
    }.get(path.partition("/")[0], ())


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
