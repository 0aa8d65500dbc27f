"""AnnData objects, in memory, backed by a file, or lazy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._formats.single_cell import frames_of, with_names
from mvca_dask._sources.variable import Catalog, Variable, as_labels, attempt


def read_anndata(annotated: Any, read_element: Callable[[Any], Variable]) -> Catalog:
    if annotated.isbacked and annotated.is_view:
        raise InputError(
            "A view of a backed AnnData would be loaded whole. Pass the AnnData itself, and "
            "choose its rows with `mask`."
        )
    absent = annotated.isbacked and "X" not in annotated.file
    elements = {"X": None if absent else annotated.X}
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
        variable = attempt(partial(read_element, element), f"the AnnData's {path}")
        variable = with_names(variable, *(names[frame] for frame in frames_of(path)))
        logged = "log1p" in annotated.uns if path == "X" else None
        catalog[path] = replace(variable, auxiliary=path != "X", logged=logged)
    return catalog
