"""What the timing of a dynamic scan gives: its frames' weights, and their sampled blood."""

import os

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.axes import Axes
from mvca_dask._sources.location import Location

BLOOD = "whole_blood_radioactivity"


def timing(features: Axes, source: str) -> tuple[Array, Array]:
    starts, durations = features.labels("frame_start"), features.labels("frame_duration")
    if starts is None or durations is None:
        raise InputError(
            f"{source} has no frame times: they come from FrameTimesStart and FrameDuration in a "
            "BIDS sidecar."
        )
    return starts.astype(np.float64), durations.astype(np.float64)


def decayed_durations(features: Axes, source: str) -> Array:
    """Counts go as these, so the variance of corrected values goes as their inverse."""
    starts, durations = timing(features, source)
    if (half_life := features.coordinates["frame_duration"].attrs.get("half_life")) is None:
        raise InputError(
            f"The half-life for {source} is unknown. Give RadionuclideHalfLife, in seconds, in its "
            "sidecar."
        )
    rate = np.log(2) / float(half_life)
    return np.asarray(np.exp(-rate * starts) * -np.expm1(-rate * durations) / rate)


def blood_by_frame(path: str | os.PathLike[str], features: Axes, source: str) -> Array:
    import pandas as pd

    starts, durations = timing(features, source)
    with Location.of(path).explaining(f"read the columns time and {BLOOD} of"):
        samples = pd.read_csv(path, sep="\t", usecols=["time", BLOOD], dtype=float).dropna()
    times = samples["time"].to_numpy()
    inside = (times >= starts[:, None]) & (times < (starts + durations)[:, None])
    if not inside.any():
        raise InputError(f"No sample of {path} lies within a frame. Its times must be in seconds.")
    counts = inside.sum(axis=1)
    return np.asarray(inside @ samples[BLOOD].to_numpy() / np.where(counts > 0, counts, np.nan))
