"""The files that a glob or a folder stands for."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from mvca_dask._core.errors import InputError
from mvca_dask._sources.location import Location, retrying

_ZARR = {"zarr.json", ".zarray", ".zgroup"}
# Files that hold the names or the values of another, which is read in their place.
_COMPANION = re.compile(r"\.(rows|columns)\.txt$|(barcodes|features|genes)\.tsv(\.gz)?$", re.I)
_PROSE = re.compile(r"(readme|licen[cs]e|changes)\b", re.I)


def in_natural_order(path: str) -> list[Any]:
    """Put part2 before part10, as the programs that number their parts mean."""
    pieces = re.split(r"(\d+)", path.replace(os.sep, "/"))
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]


def matches(location: Location) -> list[Location] | None:
    """Return what a glob matches, or None if it is no glob."""
    if location.local:
        if os.path.exists(location.url) or not re.search(r"[*?[]", location.url):
            return None
        # Only what follows the last folder that exists is a pattern.
        root = next(folder for folder in location.path.parents if folder.is_dir())
        pattern = os.path.join(glob.escape(str(root)), location.path.relative_to(root))
        paths = glob.glob(pattern, recursive=True)
    elif "*" not in str(location):
        return None
    else:
        with location.explaining("list"):
            filesystem, pattern = location.filesystem()
            paths = retrying(lambda: filesystem.glob(pattern), str(location), location.scrub)
    if not paths:
        raise InputError(f"No file matches {location}.")
    return [location.sibling(path) for path in sorted(paths, key=in_natural_order)]


def contents(location: Location, suffixes: Sequence[str]) -> list[Location]:
    """Return the matrices in a folder, or none if it is itself one.

    Other folders are entered only if there is just one, or if they are named like `year=2020`.
    """
    with location.explaining("list"):
        filesystem, root = location.filesystem()

        def listed(folder: str) -> dict[str, bool]:
            """Return the paths in a folder, and whether each is itself a folder."""
            entries = filesystem.ls(folder, detail=True)
            named = {e["name"].rstrip("/"): e["type"] == "directory" for e in entries}
            # A link's entry does not say what it leads to.
            links = {e["name"]: os.path.isdir(e["name"]) for e in entries if e.get("islink")}
            return {
                path: is_folder for path, is_folder in (named | links).items() if path != folder
            }

        def is_matrix(entries: dict[str, bool]) -> bool:
            names = set(map(os.path.basename, entries))
            return bool(names & _ZARR) or any(name.startswith("matrix.mtx") for name in names)

        def found_in(entries: dict[str, bool]) -> list[str]:
            shown = [path for path in entries if not os.path.basename(path).startswith((".", "_"))]
            headed = {path[:-4] for path in shown if path.lower().endswith(".hdr")}
            found, others = [], {}
            for path in shown:
                name = os.path.basename(path)
                if not entries[path]:
                    paired = os.path.splitext(path)[0] in headed and not name.endswith(".hdr")
                    aside = paired or _COMPANION.search(name) or _PROSE.match(name)
                    if name.lower().endswith(tuple(suffixes)) and not aside:
                        found.append(path)
                elif is_matrix(inner := listed(path)) or name.endswith((".parquet", ".zarr")):
                    found.append(path)
                else:
                    others[name] = inner
            if not found and (len(others) == 1 or all("=" in name for name in others)):
                return [path for inner in others.values() for path in found_in(inner)]
            return found

        entries = listed(root) if filesystem.isdir(root) else {}
        paths = [] if is_matrix(entries) else found_in(entries)
    return [location.sibling(path) for path in sorted(paths, key=in_natural_order)]
