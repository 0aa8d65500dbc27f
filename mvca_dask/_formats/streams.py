"""The bytes of packed files, read so that their checksums are compared."""

import shutil
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import fsspec

from mvca_dask._core.errors import InputError


def open_unpacked(path: str | Path) -> Any:
    """Return a context that opens a file's bytes, decompressed as its suffix says."""
    packing = fsspec.utils.infer_compression(str(path))
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rb", packing)


def spill(stream: IO[bytes], target: Path) -> Path:
    with target.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return target


def drain(stream: IO[bytes]) -> None:
    """Read to the end, since only there do gzip and zip compare their checksums."""
    while stream.read(2**20):
        pass


def zip_members(path: str | Path) -> list[str]:
    """Return the names in a zip, whose directory no checksum covers, once its entries agree."""
    with ZipFile(path) as archive:
        for entry in archive.infolist():
            # A wrong length hides the next entries in this one's last fields.
            if b"PK\1\2" in entry.extra + entry.comment:
                raise InputError(f"{path} is corrupt: its directory is damaged.")
            archive.open(entry).close()
        return archive.namelist()
