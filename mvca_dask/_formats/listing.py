"""The sources that a folder, a glob or a list stands for, and the files that are passed over."""

import glob
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from mvca_dask._core.errors import InputError
from mvca_dask._formats import REMOTE_SUFFIXES, SUFFIXES
from mvca_dask._formats.rasters import envi_files
from mvca_dask._sources.location import Location, retrying

_ZARR = {"zarr.json", ".zarray", ".zgroup"}
# Folders with these endings are one source, whatever they hold.
_STORES = (".parquet", ".pq", ".zarr")
# These patterns are for names in lower case. First, prose, pictures, code and sidecars.
_NO_DATA = re.compile(
    r"(~\$|\._).*|[._][a-z_]+|readme.*\.txt|(readme|licen[cs]e|change(s|log)|md5sums?)(\.txt)?"
    r"|.*\.(md|rst|pdf|docx?|html?|log|png|svg|py|r|m|sh|ipynb|json|ya?ml|toml|xml|ini|db|md5"
    r"|sha256|crc|ovr|msk|tfw|prj|sta|enp|ome|bval|bvec)"
)
# The names of a Matrix Market file's rows or columns, with what its own name must then be.
_NAMES = {
    r"(.*)\.(rows|columns)\.txt": (".mtx", ".mtx.gz", ".mm", ".mm.gz"),
    r"(.*)(barcodes|features|genes)\.tsv(\.gz)?": ("matrix.mtx", "matrix.mtx.gz"),
}
# What follows the stem of an ENVI or Analyze header in the name of its values.
_VALUES = ("", ".img", ".img.gz", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".sli", ".hyspex")


@dataclass
class Listing:
    #: Locations, and any objects of a list.
    sources: list[Any] = field(default_factory=list)
    #: Why each other file or folder is passed over.
    reasons: dict[str, str] = field(default_factory=dict)
    #: Those of them that may hold rows which are not read.
    unread: list[str] = field(default_factory=list)

    def pass_over(self, location: Location, reason: str, *, unread: bool = False) -> None:
        self.reasons[str(location)] = reason
        if unread:
            self.unread.append(str(location))


def in_natural_order(path: str) -> list[Any]:
    """Put part2 before part10, as the programs that number their parts mean."""
    pieces = re.split(r"(\d+)", path.replace(os.sep, "/"))
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)]


def _matches(location: Location) -> list[Location] | None:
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


def find(items: Sequence[Any], *, remote_folder: bool = False) -> Listing:
    """Expand the globs and folders among some locations and objects, so that no row comes twice.

    What is named outright stays as often as it is named, unless it is a companion of another.
    A URL is listed only if it is said to be a `remote_folder`, since that takes requests.
    """
    listing = Listing()
    named = {item.url for item in items if isinstance(item, Location)}
    seen = set(named)
    for item in items:
        if not isinstance(item, Location):
            listing.sources.append(item)
            continue
        matches = _matches(item)
        if matches and item.local and (item.path.parent / "_delta_log").is_dir():
            live = _contents(Location(str(item.path.parent)), listing) or []
            matched = {match.url for match in matches}
            matches = [one for one in live if matched & {one.url, *_parents(one.url)}]
        for match in [item] if matches is None else matches:
            is_folder = remote_folder or (match.local and match.path.is_dir())
            inside = _contents(match, listing) if is_folder else None
            for one in [match] if inside is None else inside:
                if one is item or one.url not in seen:
                    listing.sources.append(one)
                    seen.add(one.url)
    if len(listing.sources) > 1 or listing.sources != list(items):
        listing.sources = _without_companions(listing.sources, seen - named, listing)
    # A recursive glob matches a folder as well as the files in it.
    read = [str(one) for one in listing.sources if isinstance(one, Location)]
    for name in {folder for path in read for folder in (path, *_parents(path))}:
        listing.reasons.pop(name, None)
    listing.unread = [name for name in dict.fromkeys(listing.unread) if name in listing.reasons]
    return listing


def _parents(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer(r"[/\\]", path)]


def _contents(location: Location, listing: Listing) -> list[Location] | None:
    """Return the files and stores in a folder, or None if it is itself one source.

    Other folders are entered only if there is no source beside them, and then if there is just
    one, or if they are named like `year=2020`.
    """
    if location.url.lower().endswith(_STORES):
        return None
    filesystem, root = location.filesystem()
    suffixes = SUFFIXES if location.local else REMOTE_SUFFIXES

    def entries_of(folder: str) -> dict[str, bool]:
        """Return the paths in a folder, and whether each is itself a folder."""
        entries = filesystem.ls(folder, detail=True)
        named = {e["name"].rstrip("/"): e["type"] == "directory" for e in entries}
        # A link's entry does not say what it leads to.
        links = {e["name"]: os.path.isdir(e["name"]) for e in entries if e.get("islink")}
        return {path: is_folder for path, is_folder in (named | links).items() if path != folder}

    def is_matrix(entries: dict[str, bool]) -> bool:
        names = set(map(os.path.basename, entries))
        return bool(names & _ZARR) or any(name.startswith("matrix.mtx") for name in names)

    def found_in(entries: dict[str, bool]) -> list[str]:
        files, stores, others = [], [], {}
        has_source = False
        for path, is_folder in entries.items():
            name, one = os.path.basename(path).lower(), location.sibling(path)
            is_data = not _NO_DATA.fullmatch(name)
            if name.startswith((".", "_")):
                unread = name.startswith("_") and name.endswith(SUFFIXES)
                listing.pass_over(one, "it is hidden", unread=unread)
            elif not (is_folder or location.local or name.endswith(suffixes)):
                listing.pass_over(one, "it is not read from a URL", unread=is_data)
            elif not is_folder:
                files.append(path)
                has_source |= is_data and name.endswith(suffixes)
            elif name.endswith(_STORES) or is_matrix(inner := entries_of(path)):
                stores.append(path)
            elif inner:
                others[path] = inner
        partitioned = all("=" in os.path.basename(path) for path in others)
        if not (has_source or stores) and (len(others) == 1 or partitioned):
            return files + [path for inner in others.values() for path in found_in(inner)]
        for path in others:
            listing.pass_over(location.sibling(path), "it is a subfolder", unread=True)
        return files + stores

    with location.explaining("list"):
        if not filesystem.isdir(root) or _ZARR & set(
            map(os.path.basename, top := entries_of(root))
        ):
            return None
        paths = sorted(found_in(top), key=in_natural_order)
        live = set(live_files(location, paths))
    for path in set(paths) - live:
        listing.pass_over(location.sibling(path), "it is no longer part of the Delta table")
    found = [location.sibling(path) for path in paths if path in live]
    if not is_matrix(top):
        return found
    for other in _without_companions(found, {one.url for one in found}, listing):
        if not other.path.name.startswith("matrix.mtx"):
            listing.pass_over(other, "its folder is read as matrix.mtx", unread=True)
    return None


def _without_companions(sources: list[Any], unnamed: set[str], listing: Listing) -> list[Any]:
    """Return the sources to read. Pass over files that belong to another, or that hold no data.

    Of the `unnamed` ones, which a folder or a glob gave, pass over copies and other formats too.
    """
    paths = {str(one).lower(): one for one in sources if isinstance(one, Location)}
    owners: dict[str, Location] = {}
    headers: dict[str, Location] = {}
    # NAME.img.hdr comes before NAME.hdr, so that it has the first claim to NAME.img.
    for path in sorted(paths, key=len, reverse=True):
        if header := re.fullmatch(r"(.*)\.hdr(\.gz)?", path):
            values = [header[1] + end for end in _VALUES if header[1] + end in paths]
            values = [name for name in values if not paths[name].path.is_dir()]
            if len(values) == 1 and values[0] not in owners and not values[0].endswith(".tif"):
                owners[values[0]] = headers[header[1]] = paths[path]
            elif values := values or list(paths.keys() & {f"{header[1]}.tif"}):
                owners[path] = paths[values[0]]  # The header is shared, or is not the only one.
        candidates = _parents(path)  # A recursive glob matches the files inside a store.
        for pattern, ends in _NAMES.items():
            if names := re.fullmatch(pattern, path):
                candidates += [names[1] + end for end in ends]
        if owner := next((paths[other] for other in candidates if other in paths), None):
            owners[path] = owner
    for path, one in paths.items():
        if path not in owners and len(paths) > 1:
            owners |= dict.fromkeys(_ome_members(one), one)

    kept = []
    for one in sources:
        path = str(one).lower() if isinstance(one, Location) else ""
        name, found = os.path.basename(path), bool(path) and one.url in unnamed
        # Such as a.nii.gz beside a.nii, or Cell Ranger's .h5 beside its folder.
        packed = re.fullmatch(r"(.*)\.(gz|bz2|xz|zip|h5)", path)
        twin = paths.get(packed[1]) if packed else None
        if (stem := os.path.splitext(path))[1] not in (*_VALUES, ".hdr", ".gz"):
            twin = twin or headers.get(stem[0])
        if path in owners:
            listing.pass_over(one, f"it is read with {os.path.basename(str(owners[path]))}")
        elif _NO_DATA.fullmatch(name) and not one.path.is_dir() and (found or one.path.is_file()):
            listing.pass_over(one, "it holds no data")
        elif found and one.local and not _has_reader(one.path):
            listing.pass_over(one, "it is in no format that is read", unread=True)
        elif found and twin:
            listing.pass_over(one, f"it looks like a copy of {twin}", unread=True)
        else:
            kept.append(one)
    return kept


def _has_reader(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or path.is_dir() or bool(envi_files(path))


def _ome_members(location: Location) -> list[str]:
    """Return, in lower case, the other files whose planes an OME-TIFF's XML includes."""
    if location.local and location.url.lower().endswith((".tif", ".tiff", ".btf", ".tf8")):
        with suppress(Exception):  # Its reader will explain a bad file or a missing library.
            import tifffile

            with tifffile.TiffFile(location.url) as file:
                root = ElementTree.fromstring(file.ome_metadata or "<none/>")
            own = root.get("UUID")
            # Each position of a slide may be an image in a file of its own, which is not merged.
            images = [image.findall(".//{*}UUID") for image in root.findall("{*}Image")]
            shared = [tags for tags in images if any(tag.text == own for tag in tags)]
            names = {tag.attrib["FileName"] for tags in shared for tag in tags if tag.text != own}
            paths = {str(location.path.parent / name).lower() for name in names}
            return list(paths - {location.url.lower()})
    return []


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
