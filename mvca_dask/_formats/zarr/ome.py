"""OME-Zarr images, whose groups name the axes of their arrays."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mvca_dask._sources.coordinates import Coordinate, as_labels
from mvca_dask._sources.variable import Variable, unlabelled


def as_image(variable: Variable, leaf: str, group: Mapping[str, Any]) -> Variable:
    """Return a level of an image with its channels as the columns, and anything else as it is."""
    try:
        described = group.get("ome", group)
        pyramids = {str(d["path"]): p for p in described["multiscales"] for d in p["datasets"]}
        # Before version 0.3 there were always five axes, and before 0.4 they had only names.
        listed = pyramids[leaf].get("axes", "tczyx")
        axes = [axis if isinstance(axis, Mapping) else {"name": axis} for axis in listed]
        names = [str(axis["name"]) for axis in axes]
    except (LookupError, TypeError, AttributeError):
        return variable
    if unlabelled(variable.data, names).dims != tuple(names):
        return variable
    kinds = [axis.get("type", {"c": "channel", "t": "time"}.get(axis["name"])) for axis in axes]
    found = [kinds.index(kind) for kind in ("channel", "time") if kind in kinds]
    # One channel over time is a curve for each pixel.
    features = [axis for axis in found if variable.shape[axis] > 1] or found or [-1]
    coordinates = dict(variable.coordinates) if variable.dims == tuple(names) else {}
    with suppress(LookupError, TypeError, ValueError):
        axis = kinds.index("channel")
        labels = as_labels([str(channel["label"]) for channel in described["omero"]["channels"]])
        if len(labels) == variable.shape[axis]:
            coordinates.setdefault(names[axis], Coordinate((names[axis],), labels))
    return replace(
        variable,
        dims=tuple(names),
        coordinates=coordinates,
        feature_axes=(features[0],),
        auxiliary=leaf != next(iter(pyramids)) or "image-label" in described,
    )
