"""The store `patches`: 16×16 colour patches of 33 photographs, in the photographs' order."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import zarr
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from benchmarks.builders import debian
from benchmarks.builders.writing import unseen

PATCH = (16, 16, 3)
N_COLUMNS = 768
# A stride of 8 would put every patch in step with JPEG's blocks.
STRIDE = 9
CHUNK_ROWS = 4096
# These two packages also hold drawings, so their photographs are named.
LOMIRI = (
    "Bridge", "Dragonfly", "Picture_0B", "Picture_1A", "Wine", "aitzgorri", "friends", "life",
    "picosdeeuropa", "seeding", "sunset",
)  # fmt: skip
PLASMA = (
    "BytheWater", "ColdRipple", "ColorfulCups", "DarkestHour", "EveningGlow", "FallenLeaf", "Kite",
    "OneStandsOut", "Path", "summer_1am",
)  # fmt: skip


def build(path: Path) -> None:
    packages = "lomiri-wallpapers-16.04", "mate-backgrounds", "plasma-workspace-wallpapers"
    with debian.unpacked(*packages) as root:
        write_patches(path, photographs(root / "usr/share"))


def photographs(share: Path) -> Iterator[NDArray[np.uint8]]:
    from PIL import Image

    patterns = [
        *(f"backgrounds/{name}_by_*.jpg" for name in LOMIRI),
        "backgrounds/mate/nature/*.jpg",
        *(f"wallpapers/{name}/contents/images/2560x1600.jpg" for name in PLASMA),
    ]
    for pattern in patterns:
        files = sorted(share.glob(pattern))
        if not files:
            raise FileNotFoundError(f"Debian's wallpapers no longer hold {pattern}.")
        for file in files:
            with Image.open(file) as image:
                yield np.asarray(image.convert("RGB"))


def write_patches(path: Path, images: Iterable[NDArray[np.uint8]]) -> None:
    """Write each distinct patch of the images, which are height×width×3, as a float32 row."""
    store = zarr.create_array(
        path, shape=(0, N_COLUMNS), chunks=(CHUNK_ROWS, N_COLUMNS), dtype=np.float32
    )
    seen: set[bytes] = set()
    for image in images:
        windows = sliding_window_view(image, PATCH)[::STRIDE, ::STRIDE]
        rows = np.ascontiguousarray(windows).reshape(-1, N_COLUMNS)
        store.append(rows[unseen(rows, seen)].astype(np.float32))
