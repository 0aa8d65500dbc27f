"""Results as scanpy keeps them in an AnnData, written to an .h5ad file a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mvca_dask._core.block import Array
from mvca_dask._kernels.tiles import tiles
from mvca_dask._matrix.annotations import SOURCE, to_write
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.variable import Variable, is_text, read_box
from mvca_dask._storage.group import as_text

#: The name, among the rows' results, of the scores that the model was given.
INPUT = "input"
_LABELS_AT_ONCE = 2**16
# An annotation of text is stored as categories unless it has more distinct values than this.
_MOST_CATEGORIES = 2**15 - 1


@dataclass(frozen=True)
class Components:
    """What netCDF and anndata files hold of the model, beside the rows' results."""

    #: The model's key in an AnnData.
    key: str
    #: The components or centres, (k, d), if it has any, and the labels of their columns.
    vectors: Array | None
    features: Axes
    #: What goes into `uns`.
    about: Mapping[str, Array] = field(default_factory=dict)
    #: The model that gave the scores `INPUT`.
    earlier: "Components | None" = None


def anndata_slot(result: str, key: str) -> tuple[str, str]:
    """Return the attribute of an AnnData, and the key in it, where scanpy looks for a result."""
    if result in ("scores", "memberships", INPUT):
        return "obsm", f"X_{key}"
    if result == "shares":
        return "obsm", f"{key}_shares"
    return "obs", key if result == "labels" else f"{key}_{result}"


def vectors_slot(key: str) -> str:
    """Return the name in `varm` of the components or centres."""
    return "PCs" if key == "pca" else key


class AnnDataWriter:
    def __init__(self, file: Any, model: Components) -> None:
        self._file, self._model = _encoded(file, "anndata", "0.1.0"), model
        for name in ("obsm", "varm", "uns"):
            _encoded(file.create_group(name), "dict", "0.1.0")
        for name in ("obs", "var"):
            _encoded(file.create_group(name, track_order=True), "dataframe")

    def key_of(self, result: str) -> str:
        return self._slot(result)[1]

    def _slot(self, result: str) -> tuple[str, str]:
        owner = self._model.earlier if result == INPUT else self._model
        assert owner is not None
        return anndata_slot(result, owner.key)

    def add_rows(
        self, labels: Mapping[str, Array], dims: Sequence[str], results: Mapping[str, Array]
    ) -> None:
        self.add_labels("obs", labels, dims)
        for name, values in results.items():
            path = "/".join(self._slot(name))
            if name == "labels" and path not in self._file:
                assert self._model.vectors is not None
                _categorical(self._file, path, np.arange(len(self._model.vectors)).astype(str))
            _append(self._file, f"{path}/codes" if name == "labels" else path, values)

    def add_labels(self, side: str, labels: Mapping[str, Array], dims: Sequence[str]) -> None:
        """Add coordinates to `obs` or `var`. Those of all the axes make up the index."""
        places = zip(*(labels[dim].astype(str) for dim in dims), strict=True)
        _append(self._file[side], "_index", np.array(["_".join(place) for place in places]))
        for name, values in labels.items():
            if [name] != list(dims) and name != SOURCE:  # A single axis's are the index itself.
                _append(self._file[side], name, values)

    def finish(self, obs: Axes, var: Axes) -> None:
        """Add the annotations, and what describes the models."""
        import h5py

        for frame, axes in ((self._file["obs"], obs), (self._file["var"], var)):
            _make_unique(frame["_index"])
            source = {SOURCE: axes.spread(SOURCE).values} if SOURCE in axes.coordinates else {}
            for name, values in {**source, **to_write(axes)}.items():
                name = name.replace("/", "_") or "_"
                while name in frame or name == ".":  # An earlier result keeps its column too.
                    name = f"source_{name}"
                _write_annotation(frame, name, values)
            order = np.array([name for name in frame if name != "_index"], h5py.string_dtype())
            frame.attrs.update({"_index": "_index", "column-order": order})
        for model in filter(None, (self._model, self._model.earlier)):
            if model.vectors is not None and model.features is self._model.features:
                _append(self._file["varm"], vectors_slot(model.key), model.vectors.T)
            for name, values in model.about.items():
                group = _encoded(self._file["uns"].require_group(model.key), "dict", "0.1.0")
                _append(group, name, values)


def _write_annotation(frame: Any, name: str, values: Array | Variable) -> None:
    def pieces() -> Iterator[Array]:
        return (read_box(values, (at,)) for at in tiles(values.shape[0], _LABELS_AT_ONCE))

    distinct: set[Any] = set()
    for piece in pieces() if is_text(values) else ():
        if len(distinct) <= _MOST_CATEGORIES:
            distinct.update(piece[pd.notna(piece)])
    if not 0 < len(distinct) <= _MOST_CATEGORIES:
        for piece in pieces():
            _append(frame, name, piece)
        return
    categories = pd.Index(list(distinct)).factorize(sort=True)[1]
    group = _categorical(frame, name, categories.to_numpy())
    for piece in pieces():
        _append(group, "codes", categories.get_indexer(piece).astype(np.int16))


def _make_unique(names: Any) -> None:
    """End the repeats of a name with -1, -2 and so on, as anndata does. Only hashes are held."""
    places, renamed = list(tiles(len(names), _LABELS_AT_ONCE)), np.zeros(len(names), bool)
    while True:
        hashes = pd.Series(np.concatenate([pd.util.hash_array(names.asstr()[at]) for at in places]))
        if hashes.is_unique:
            return
        # If a new name is one that the source has too, the source's row keeps it.
        hashes = hashes.iloc[np.argsort(renamed, kind="stable")]
        repeats = hashes.groupby(hashes).cumcount().sort_index().to_numpy()
        renamed |= repeats > 0
        for at in places:
            pairs = zip(names.asstr()[at], repeats[at], strict=True)
            names[at] = np.array([f"{name}-{n}" if n else name for name, n in pairs], object)


def _categorical(parent: Any, name: str, categories: Array) -> Any:
    """Make the group of a categorical column, to which its "codes" are still to be added."""
    group = _encoded(parent.create_group(name), "categorical")
    group.attrs["ordered"] = False
    _append(group, "categories", categories)
    return group


def _append(group: Any, name: str, values: Array) -> None:
    """Add rows to an array. The first call makes it."""
    import h5py

    text, row = values.dtype.kind not in "biuf", values.shape[1:]
    if name not in group:
        dtype = h5py.string_dtype() if text else values.dtype
        array = group.create_dataset(name, (0, *row), dtype, maxshape=(None, *row))
        _encoded(array, "string-array" if text else "array")
    start = len(group[name])
    group[name].resize(start + len(values), axis=0)
    group[name][start:] = as_text(values) if text else values


def _encoded(node: Any, kind: str, version: str = "0.2.0") -> Any:
    node.attrs.update({"encoding-type": kind, "encoding-version": version})
    return node
