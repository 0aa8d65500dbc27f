"""The layouts of anndata, 10x Genomics and loom, in zarr or HDF5, read without their libraries."""

import html
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._formats.annotations import Categorical, Nullable
from mvca_dask._formats.labelled import labelled_catalog
from mvca_dask._sources import variable as variables
from mvca_dask._sources.compressed import CompressedVariable
from mvca_dask._sources.stack import Picked
from mvca_dask._sources.variable import Annotations, Box, Catalog, Coordinate, Unreadable, Variable

#: The attributes of each group, by its path.
Groups: TypeAlias = Mapping[str, Mapping[str, Any]]

#: The attributes in which each of anndata's elements states how it is stored.
ENCODING = ("encoding-type", "encoding-version")
_OF_FRAMES = ("_index", "df:index", "column-order")
#: The attributes of a group that say what it holds.
LAYOUT_ATTRIBUTES = (*ENCODING, *_OF_FRAMES, "shape", "h5sparse_format", "h5sparse_shape")
# The encodings that are known, up to anndata 0.14, by their versions.
_KNOWN = {
    "0.1.0": "anndata MuData raw dict dataframe csr_matrix csc_matrix null accessor awkward-array "
    "nullable-boolean nullable-integer nullable-string-array",
    "0.2.0": "dict dataframe array string-array rec-array categorical numeric-scalar string bytes",
    "0.3.0": "dataframe",
}
_GENES = "Gene Expression"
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
    if roots := _anndata_roots(members, groups):
        members, groups = _by_keys(*_known_only(members, groups, roots, source))
    arrays = dict(members)
    counts: Catalog = {}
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
            counts |= _cell_ranger(members, path, name)
    if counts:
        return counts
    catalog = labelled_catalog(arrays, groups.get("", {}), source)
    if "matrix" in catalog and groups.keys() >= _LOOM_NAMES.keys():
        return _loom(catalog, members)
    # An AnnData may itself be an item of a dictionary, and so have gained a name.
    for root in sorted({*roots, *_anndata_roots(members, groups)}):
        catalog |= _anndata(catalog, members, groups, root, source)
    return catalog


def _anndata_roots(members: Catalog, groups: Groups) -> list[str]:
    nodes = groups.keys() | members.keys()
    return [root for root in groups if {_join(root, "obs"), _join(root, "var")} <= nodes]


def _known_only(
    members: Catalog, groups: Groups, roots: list[str], source: str
) -> tuple[Catalog, Groups]:
    """Make unreadable each element of an AnnData whose encoding is unknown, and all within it."""
    members, groups = dict(members), dict(groups)
    for path, attributes in [*groups.items(), *((p, m.attributes) for p, m in members.items())]:
        kind, version = map(attributes.get, ENCODING)
        known = _KNOWN.get(str(version), "") if version else " ".join(_KNOWN.values())
        if kind and kind not in known.split() and any(_within(path, root) for root in roots):
            reason = (
                f"its encoding, {kind} {version}, is not known here. Upgrade mvca-dask, or pass "
                "the AnnData that anndata reads from it"
            )
            refused = Unreadable(_join(source, path), reason)
            members |= {p: refused for p in (*members, *groups) if p and _within(p, path)}
            groups = {p: group for p, group in groups.items() if not _within(p, path)}
    return members, groups


def _by_keys(members: Catalog, groups: Groups) -> tuple[Catalog, Groups]:
    """Add paths such as layers/counts for what anndata 0.14 stores as layers/item_0."""
    members, groups = dict(members), dict(groups)
    for path in sorted(groups, reverse=True):  # Inner dictionaries first.
        if tuple(map(groups[path].get, ENCODING)) == ("dict", "0.2.0"):
            stored = _first(members, path, "keys")
            keys = groups[path].get("dict:keys", ()) if stored is None else stored.load()
            for number, key in enumerate(keys):
                old, new = _join(path, f"item_{number}"), _join(path, key)
                members |= {new + p[len(old) :]: m for p, m in members.items() if _within(p, old)}
                groups |= {new + p[len(old) :]: g for p, g in groups.items() if _within(p, old)}
    return members, groups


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
    matrix = CompressedVariable(arrays, (n_rows, n_columns), name, by_rows=by_rows)
    return matrix.labelled(dims=dims)


def _cell_ranger(members: Catalog, path: str, name: str) -> Catalog:
    """Return 10x Genomics' counts, which are genes by cells and CSC."""
    parts, shape = {part: members[_join(path, part)] for part in _PARTS}, _join(path, "shape")
    counts = variables.attempt(
        lambda: _compressed(parts, members[shape].load(), (), name, by_rows=False), name
    )
    genes, cells = _first(members, path, "features/id", "genes"), _first(members, path, "barcodes")
    types, genomes = (_first(members, path, f"features/{n}") for n in ("feature_type", "genome"))
    symbols = _first(members, path, "features/name", "gene_names")
    about = {"gene_symbols": symbols, "feature_types": types, "genome": genomes}  # As in scanpy.
    about = {name: vector for name, vector in about.items() if vector and vector.shape}
    counts = with_names(counts.labelled(samples_in_columns=True, annotations=[about]), genes, cells)
    if types is None or isinstance(counts, Unreadable):
        return {path: counts}
    return by_feature_type(counts, path, types.load(), () if genomes is None else genomes.load())


def by_feature_type(counts: Any, name: str, types: Array, genomes: Any = ()) -> Catalog:
    """Split Cell Ranger's features × cells: a variable for each type, and each genome's genes.

    The genes are read by default, as in scanpy. All the features together are under `name`.
    """
    kinds = {kind: types == kind for kind in dict.fromkeys(types)}
    catalog = {name: counts.labelled(auxiliary=True)}
    if _GENES in kinds and len(found := set(genomes) - {""}) > 1:
        kinds |= {genome: kinds[_GENES] & (genomes == genome) for genome in sorted(found)}
    for kind, flags in kinds.items():
        if len(rows := np.flatnonzero(flags)):
            # Each type's features are usually together, and a slice is less to send with a task.
            together = rows[-1] - rows[0] + 1 == len(rows)
            kept = slice(int(rows[0]), int(rows[-1]) + 1) if together else rows
            part = counts if flags.all() else counts.with_rows(kept).labelled(**counts.labels)
            names = counts.coordinates.get(counts.dims[0])
            part = with_names(part, names and Picked(names.values, rows))
            # A stack holds every file's annotations, and a range takes no memory.
            places = range(kept.start, kept.stop) if isinstance(kept, slice) else rows
            about = [{n: Picked(v, places) for n, v in own.items()} for own in counts.annotations]
            aside = _GENES in kinds and kind != _GENES
            catalog[kind] = part.labelled(auxiliary=aside, annotations=about)
    return catalog


def _loom(catalog: Catalog, members: Catalog) -> Catalog:
    """Label a loom file's arrays with its genes, which are the rows, and its cells."""
    found = [_first(members, group, *names) for group, names in _LOOM_NAMES.items()]
    names, about = list(map(_from_loom, found)), []
    for group, index in zip(_LOOM_NAMES, found, strict=True):
        others = {p: m for p, m in members.items() if _within(p, group) and m is not index}
        about.append({p.partition("/")[2]: _from_loom(m) for p, m in others.items()})
    for path, variable in catalog.items():
        sides = {"matrix": names, "layers": names, "row_attrs": names[:1], "col_attrs": names[1:]}
        variable = with_names(variable, *sides.get(path.partition("/")[0], ()))
        turned = path.partition("/")[0] in ("matrix", "layers")
        variable = variable.labelled(annotations=about) if turned else variable
        catalog[path] = variable.labelled(auxiliary=path != "matrix", samples_in_columns=turned)
    return catalog


def _from_loom(vector: Any) -> Any:
    return _Derived(vector, _unescaped, object) if vector and vector.dtype == object else vector


def _unescaped(names: Array) -> Array:
    """Undo the XML escapes in which loom stores characters that are not ASCII."""
    return np.array([html.unescape(name) for name in names], object)


def _anndata(catalog: Catalog, members: Catalog, groups: Groups, root: str, source: str) -> Catalog:
    """Return the elements of the AnnData in one group, with their names."""
    prefix = f"{root}/".lstrip("/")
    elements = {p.removeprefix(prefix): v for p, v in catalog.items() if p.startswith(prefix)}
    for kind in ("obsm", "varm"):
        fields = _fields(_first(members, root, kind)).items()
        elements |= {f"{kind}/{name}": a for name, a in fields if a.dtype != object}
    named, columns_of = {}, cache(partial(_frame_columns, members, groups))
    for path, variable in elements.items():
        names = [_index(members, groups, _join(root, frame), source) for frame in frames_of(path)]
        if path == "X":
            logs = _first(members, root, "uns/log1p/base", "uns/log1p", "uns")
            logged = _join(root, "uns/log1p") in groups
            if isinstance(logs, Unreadable):
                variable = logs.in_place_of(variable)
            else:
                base = logs.load().item() if logged and logs else None
                variable = with_logs(variable, base, logged=logged)
        about = [columns_of(_join(root, frame)) for frame in frames_of(path)]
        variable = variable.labelled(auxiliary=path != "X", annotations=about)
        named[prefix + path] = with_names(variable, *names)
    return named


def with_logs(X: Variable, base: Any, *, logged: bool) -> Variable:
    """Label X with what uns["log1p"] says. scanpy records no base for natural logarithms."""
    return X.labelled(logged=logged, log_base=float(base or math.e) if logged else None)


def _index(members: Catalog, groups: Groups, frame: str, source: str) -> Any:
    """Return the row names of one of anndata's data frames, or None if it has none."""
    if frame in members:
        records = members[frame]
        return next(iter(_fields(records).values()), records)
    attributes = groups.get(frame, {})
    number = attributes.get("df:index")  # From anndata 0.14, columns are numbered.
    key = attributes.get("_index") if number is None else f"column_{number}"
    if key is None:
        return None
    index = _join(frame, str(key))
    absent = Unreadable(_join(source, index), "these names are absent. Save the file again")
    return _first(members, index, "values") or _column(members, frame, str(key)) or absent


def _frame_columns(members: Catalog, groups: Groups, frame: str) -> Annotations:
    """Return the columns of one of anndata's data frames, besides its index."""
    if frame in members:
        columns = dict(list(_fields(members[frame]).items())[1:])
        for name, codes in columns.items():
            if categories := members.get(f"uns/{name}_categories"):
                columns[name] = Categorical(codes, categories)
        return columns
    attributes, listed = groups.get(frame, {}), _first(members, frame, "columns")
    keys = {name: name for name in variables.as_labels(attributes.get("column-order", ())).flat}
    if "df:index" in attributes and listed is not None:
        with suppress(InputError):  # Without their names, only the columns are lost.
            numbered = enumerate(listed.load())
            keys = {str(name): f"column_{i}" for i, name in numbered if i != attributes["df:index"]}
    found = {name: _column(members, frame, key) for name, key in keys.items()}
    return {name: column for name, column in found.items() if column is not None}


def _column(members: Catalog, frame: str, key: str) -> Variable | None:
    path = _join(frame, key)
    # Before anndata 0.8 the codes were the column itself, and the categories lay beside it.
    codes = _first(members, "", f"{path}/codes", path)
    named = _first(members, path, "categories/values", "categories")
    if codes and (named := named or _first(members, frame, f"__categories/{key}")):
        return Categorical(codes, named)
    if values := _first(members, path, "values"):
        return Nullable(values, _first(members, path, "mask"))
    return members.get(path)


def _fields(records: Variable | None) -> dict[str, Variable]:
    """Return the columns of an array of records, which is how anndata before 0.7 kept frames."""
    if records is None or len(records.shape) != 1:
        return {}
    dtype = records.dtype
    return {name: _Derived(records, itemgetter(name), dtype[name]) for name in dtype.names or ()}


def _first(members: Catalog, group: str, *names: str) -> Any:
    paths = (_join(group, name) for name in names)
    return next((members[path] for path in paths if path in members), None)


def _within(path: str, group: str) -> bool:
    return not group or f"{path}/".startswith(f"{group}/")


def _join(*parts: str) -> str:
    return "/".join(filter(None, parts))
