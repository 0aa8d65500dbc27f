"""The files that a glob or a folder stands for."""

import glob
import json
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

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
        paths = live_files(location, paths) if entries and not is_matrix(entries) else paths
    return [location.sibling(path) for path in sorted(paths, key=in_natural_order)]


def live_files(location: Location, paths: list[str]) -> list[str]:
    """Return those of a folder's files that hold its rows. A Delta table keeps old files too.

    Refuse a table whose rows only its own library can tell.
    """
    filesystem, root = location.filesystem()
    if paths == [root]:
        return paths
    table = re.sub(r"(/[^/]*=[^/]*)+$", "", root.rstrip("/"))  # Above any partition's folder.

    def refusal(kind: str, library: str) -> InputError:
        return InputError(
            f"{location} is {kind}, whose files may hold rows that were deleted or changed. "
            f"Read it with {library}, and pass the data frame or save that as plain Parquet."
        )

    if filesystem.exists(f"{table}/.hoodie"):
        raise refusal("a Hudi table", "hudi")
    described = filesystem.find(f"{table.removesuffix('/data')}/metadata", maxdepth=1)
    if versions := [path for path in described if path.endswith(".metadata.json")]:
        latest = json.loads(filesystem.cat_file(max(versions, key=in_natural_order)))
        summaries = [snapshot.get("summary", {}) for snapshot in latest.get("snapshots", [])]
        appended = all(summary.get("operation") == "append" for summary in summaries)
        counted = summaries and summaries[-1].get("total-data-files") == str(len(paths))
        if not (appended and counted):
            raise refusal("an Iceberg table", "pyiceberg")
    if not (log := sorted(filesystem.find(f"{table}/_delta_log", maxdepth=1))):
        return paths
    # The state is that of the last checkpoint, and then of each commit after it.
    actions, version = [], 0
    for path in [path for path in log if path.endswith(".checkpoint.parquet")][-1:]:
        from pyarrow.parquet import read_table

        version = int(os.path.basename(path)[:20]) + 1
        actions = read_table(path, filesystem=filesystem).to_pylist()
    commits = {int(m[1]): path for path in log if (m := re.search(r"/(\d{20})\.json$", path))}
    for number in range(version, max(commits, default=-1) + 1):
        if number not in commits:
            raise refusal("a Delta table with a gap in its log", "deltalake")
        actions += map(json.loads, filesystem.cat_file(commits[number]).strip().splitlines())
    live: dict[tuple[str, str], Any] = {}
    mapping = "none"
    for action in actions:
        if removed := action.get("remove"):
            live.pop((unquote(removed["path"]), str(removed.get("deletionVector"))), None)
        if added := action.get("add"):
            live[unquote(added["path"]), str(added.get("deletionVector"))] = added
        if metadata := action.get("metaData"):
            mapping = dict(metadata["configuration"]).get("delta.columnMapping.mode", "none")
    wanted = {f"{table}/{path}" for path, _ in live}
    found = [path for path in paths if path in wanted]
    whole = len(found) == sum(path.startswith(f"{root.rstrip('/')}/") for path in wanted)
    if not (found and whole) or mapping != "none" or any(key[1] != "None" for key in live):
        raise refusal("a Delta table that cannot be read file by file", "deltalake")
    return found
