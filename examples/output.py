"""What an example prints and leaves behind."""

from pathlib import Path

import dask
import numpy as np
import pandas as pd


def quiet():
    """Turn off the progress bars, of which hundreds of small fits would each draw one."""
    return dask.config.set({"mvca.progress": False})


def publish(stem: Path, figure, findings) -> None:
    """Save the figure as STEM.png and the findings as STEM.txt, and print those."""
    text = "".join(f"{name}:{_shown(value)}\n" for name, value in findings.items())
    stem.parent.mkdir(parents=True, exist_ok=True)
    if figure is not None:
        figure.savefig(stem.with_suffix(".png"))
    stem.with_suffix(".txt").write_text(text, encoding="utf-8")
    print(f"== {stem.name}\n{text}", flush=True)


def _shown(value):
    if isinstance(value, pd.DataFrame | pd.Series):
        with pd.option_context("display.max_colwidth", None):
            return "\n" + value.to_string(float_format="{:.4g}".format)
    return " " + ", ".join(f"{number:.6g}" for number in np.ravel(value))
