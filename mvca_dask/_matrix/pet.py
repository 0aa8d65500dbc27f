"""The frames of a dynamic PET scan: their weights, and the blood that was sampled in each."""

import json
import os
import re
from functools import partial

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.recipe import ChooseColumns, Recipe, ScaleColumns
from mvca_dask._matrix.units import ratio, value_factor
from mvca_dask._sources.location import Location

BLOOD = "whole_blood_radioactivity"


def _times(coordinate: str, features: Axes, source: str) -> Array:
    if (seconds := features.labels(coordinate)) is None:
        raise InputError(
            f"{source} has no frame times or frame durations: they come from FrameTimesStart and "
            "FrameDuration in a BIDS sidecar."
        )
    return seconds.astype(np.float64)


frame_starts, frame_durations = partial(_times, "frame_start"), partial(_times, "frame_duration")


def decayed_durations(features: Axes, source: str) -> Array:
    """Return each frame's duration weighted by decay: the integral of exp(−λt) over the frame.

    A frame's counts are proportional to this, so the variance of its decay-corrected values is
    inversely proportional to it.
    """
    starts, durations = frame_starts(features, source), frame_durations(features, source)
    if (half_life := features.coordinates["frame_duration"].attrs.get("half_life")) is None:
        raise InputError(
            f"The half-life for {source} is unknown. Give RadionuclideHalfLife, in seconds, in its "
            "sidecar."
        )
    rate = np.log(2) / float(half_life)
    return np.asarray(np.exp(-rate * starts) * -np.expm1(-rate * durations) / rate)


def blood_by_frame(path: str | os.PathLike[str], recipe: Recipe, source: str) -> Array:
    """Return each frame's mean sample, in the matrix's units if both sidecars declare theirs."""
    import pandas as pd

    starts = frame_starts(recipe.features, source)
    stops = starts + frame_durations(recipe.features, source)
    location = Location.of(path)
    with location.explaining(f"read the columns time and {BLOOD} of"):
        samples = pd.read_csv(path, sep="\t", usecols=["time", BLOOD], dtype=float).dropna()
    units = _declared_units(location)
    clock = units.get("time", "s")
    if (seconds := ratio(clock, "s")) is None or seconds > 3600:
        raise InputError(f"The times of {location} are in {clock!r}. Declare s, min or h.")
    times = samples["time"].to_numpy() * float(seconds)
    inside = (times >= starts[:, None]) & (times < stops[:, None])
    if not inside.any():
        raise InputError(f"No sample of {location} lies within a frame. Are its times in {clock}?")
    counts = inside.sum(axis=1)
    means: Array = inside @ samples[BLOOD].to_numpy() / np.where(counts > 0, counts, np.nan)
    frames = recipe.features.coordinates["frame_duration"]
    own = recipe.history.units or frames.attrs.get("activity_units")
    if own is None or BLOOD not in units:
        return means
    means *= value_factor(units[BLOOD], own, location, source)
    factors = np.ones(recipe.raw.n_kept)  # What `feature_scale` has multiplied each column by.
    for step in recipe.steps:
        if isinstance(step, ChooseColumns):
            factors = factors[step.columns]
        elif isinstance(step, ScaleColumns):
            factors = factors * step.feature_scale
    return np.asarray(means * factors)


def _declared_units(table: Location) -> dict[str, str]:
    """Return the units that a BIDS table's sidecar gives for the time and the blood."""
    filesystem, path = table.filesystem()
    sidecar = table.sibling(re.sub(r"(\.tsv(\.gz)?|\.txt)?$", ".json", path, count=1))
    with sidecar.explaining("read the sidecar"):
        if not filesystem.isfile(path := sidecar.filesystem()[1]):
            return {}
        fields = json.loads(filesystem.cat_file(path))
        units = {name: fields.get(name, {}).get("Units") for name in ("time", BLOOD)}
    return {name: str(unit) for name, unit in units.items() if unit not in (None, "", "n/a")}
