"""AnnData objects, in memory, backed by a file, or lazy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._formats.anndata_groups import frames_of
from mvca_dask._sources.coordinates import Coordinate, as_labels
from mvca_dask._sources.variable import Catalog, Variable


def read_anndata(annotated: Any, read_element: Callable[[Any], Variable]) -> Catalog:
    if annotated.isbacked and annotated.is_view:
        raise InputError(
            "A view of a backed AnnData would be loaded whole. Pass the AnnData itself, and "
            "choose its rows with `mask`."
        )
    elements = {"X": annotated.X}
    indexes = {"obs": annotated.obs_names, "var": annotated.var_names}
    for kind in ("layers", "obsm", "obsp", "varm", "varp"):
        elements |= {f"{kind}/{name}": value for name, value in getattr(annotated, kind).items()}
    if annotated.raw is not None:
        elements["raw/X"], indexes["raw/var"] = annotated.raw.X, annotated.raw.var_names
    names = {frame: as_labels(index) for frame, index in indexes.items()}

    catalog = {}
    for path, element in elements.items():
        # X may be None, and the others data frames or ragged arrays.
        if not hasattr(element, "dtype"):
            continue
        # A sparse matrix on disk is a view of its group.
        variable = read_element(getattr(element, "group", element))
        coordinates = {
            dim: Coordinate((dim,), names[frame])
            for dim, frame in zip(variable.dims, frames_of(path), strict=False)
        }
        catalog[path] = replace(variable, coordinates=coordinates, auxiliary=path != "X")
    return catalog
