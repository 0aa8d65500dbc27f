"""The figures that a fit of a large store is judged by, and where they are kept.

Each entry of the file is named after a fit and the shape of its store. It has its source, and one
figure: `variances` by their place from 1, MVCA's `ranks`, or an `objective`.
"""

import json
from pathlib import Path
from typing import Any

import mvca_dask as md

FILE = Path(__file__).with_suffix(".json")

Figures = dict[str, Any]


def figures_of(model: Any) -> Figures:
    if isinstance(model, md.MVCA):
        return {"ranks": model.eigenvalue_ranks_.tolist(), "proved": int(model.n_proved_)}
    if isinstance(model, md.PCA):
        variances = enumerate(model.explained_variance_.tolist(), 1)
        return {"variances": {str(place): value for place, value in variances}}
    if isinstance(model, md.KMeans):
        return {"objective": float(model.inertia_)}
    if model.beta_loss == "kullback-leibler":
        return {"objective": float(model.reconstruction_err_) ** 2 / 2}
    return {"objective": float(model.reconstruction_err_)}


def look_up(path: Path, name: str, shape: tuple[int, int]) -> Figures | None:
    """Debian's updates change a store a little, and figures of another shape are not its own."""
    return _read(path).get(_key(name, shape))


def record(path: Path, name: str, shape: tuple[int, int], found: Figures, source: str) -> None:
    """Keep the figures, unless a lower objective is known or some rank is unproved."""
    known = look_up(path, name, shape)
    if "objective" in found and known is not None and known["objective"] <= found["objective"]:
        return
    if "ranks" in found and found["proved"] < len(found["ranks"]):
        return
    entries = _read(path) | {_key(name, shape): {**found, "source": source}}
    path.write_text(json.dumps(entries, indent=2) + "\n", "utf-8")


def verdict(found: Figures, known: Figures | None) -> str:
    if "ranks" in found:
        proved = f"{found['proved']} proved"
        if known is None:
            return f"{proved}; no reference"
        alike = sum(a == b for a, b in zip(found["ranks"], known["ranks"], strict=True))
        return f"{proved}; {alike} of {len(known['ranks'])} ranks as the reference's"
    if "variances" in found:
        if known is None:
            return "no reference"
        errors = [
            abs(found["variances"][at] / value - 1) for at, value in known["variances"].items()
        ]
        return f"{len(errors)} known variances within {max(errors):.1g}"
    if known is None:
        return f"objective {found['objective']:.6g}; no reference"
    excess = found["objective"] / known["objective"] - 1
    return f"objective {found['objective']:.6g}, {excess:+.2%} on the best known"


def _key(name: str, shape: tuple[int, int]) -> str:
    return f"{name}, {shape[0]}x{shape[1]}"


def _read(path: Path) -> dict[str, Figures]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}
