"""anndata's files, with the kept rows' results where scanpy looks for them, and no X."""

from typing import Any

import h5py
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._matrix.axes import Axes
from mvca_dask._storage.exports.annotated import slot_of, vectors_slot
from mvca_dask._storage.exports.pieces import Export, labels_in, pieces


def write(export: Export) -> None:
    results, fit, axes = export.results, export.fit, export.axes.kept()
    assert fit is not None
    with h5py.File(export.file, "w") as file:
        _marked(file, "anndata", "0.1.0")
        for name in ("obsm", "varm"):
            _marked(file.create_group(name), "dict", "0.1.0")
        obs, var, start = file.create_group("obs"), file.create_group("var"), 0
        slots = {name: "/".join(slot_of(name, fit.key)) for name in results}
        if "labels" in slots:
            assert fit.vectors is not None
            group = _marked(file.create_group(slots["labels"]), "categorical")
            group.attrs["ordered"] = False
            _append(group, "categories", np.arange(len(fit.vectors)).astype(str), 0, None)
            slots["labels"] += "/codes"
        for box, piece in pieces(results, axes):
            columns = _frame(axes, box, {slot.split("/")[1] for slot in slots.values()})
            for name, values in columns.items():
                _append(obs, name, values, start, axes.size)
            for name, values in piece.items():
                _append(file, slots[name], values, start, axes.size)
            start += len(columns["_index"])
        features = fit.features.kept()
        for name, values in _frame(features, tuple(slice(0, n) for n in features.shape)).items():
            _append(var, name, values, 0, None)
        if fit.vectors is not None:
            _append(file["varm"], vectors_slot(fit.key), fit.vectors.T, 0, None)
        for frame in (obs, var):
            order = np.array([name for name in frame if name != "_index"], h5py.string_dtype())
            _marked(frame, "dataframe").attrs.update({"_index": "_index", "column-order": order})


def _frame(axes: Axes, box: Any, taken: Any = ()) -> dict[str, Array]:
    axes = axes.renamed(axes.avoiding({"_index", *taken}))
    columns = labels_in(axes, box)
    if len(axes.dims) == 1:
        return {"_index": columns.pop(axes.dims[0]).astype(str), **columns}
    joined = [
        "_".join(map(str, row)) for row in zip(*(columns[dim] for dim in axes.dims), strict=True)
    ]
    return {"_index": np.array(joined), **columns}


def _append(group: Any, name: str, values: Array, start: int, length: int | None) -> None:
    text = values.dtype.kind not in "biuf"
    if not start:
        shape = (length or len(values), *values.shape[1:])
        array = group.create_dataset(name, shape, h5py.string_dtype() if text else values.dtype)
        _marked(array, "string-array" if text else "array")
    group[name][start : start + len(values)] = values.astype(str).astype(object) if text else values


def _marked(node: Any, kind: str, version: str = "0.2.0") -> Any:
    node.attrs.update({"encoding-type": kind, "encoding-version": version})
    return node
