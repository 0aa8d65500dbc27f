"""Write the chunks of an unfinished group, from any process, for as long as the group is ours."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._sources.stored import Box
from mvca_dask._storage.folder import Folder

if TYPE_CHECKING:
    import zarr

#: Present while a group is being written, or if its writer died. It holds the write's identifier.
UNFINISHED = ".mvca-unfinished"

# The identifier of each chunk's write that is under way in this process.
_writing: list[str] = []
_changed = threading.Condition()


@dataclass(frozen=True)
class Permit:
    """Lets tasks write to a group. They may run elsewhere, and outlive the lock of their driver."""

    folder: Folder
    identifier: str

    def grant(self) -> None:
        self.folder.write(UNFINISHED, self.identifier.encode())

    def check(self) -> None:
        if self.folder.read(UNFINISHED) != self.identifier.encode():
            raise InputError(
                f"A worker cannot see the output {self.folder.location}, or another process has "
                "begun to write it. On a cluster, write to a shared disk or to an object store."
            )

    def revoke(self) -> None:
        """Let no task begin to write, and wait for those in this process that have.

        Dask raises at the first task that fails, while the others run on.
        """
        self.check()
        self.folder.write(UNFINISHED, b"")
        with _changed:
            _changed.wait_for(lambda: self.identifier not in _writing)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with _changed:
            _writing.append(self.identifier)
        try:
            self.check()
            yield
        finally:
            with _changed:
                _writing.remove(self.identifier)
                _changed.notify_all()


@dataclass(frozen=True)
class ArrayWriter:
    array: "zarr.Array[Any]"
    permit: Permit

    def write(self, box: Box, values: Array) -> None:
        """Store whole chunks. A part of one would be read and rewritten, and so could be lost."""
        with self.permit.in_use():
            self.permit.folder.insist(lambda: self.array.set_basic_selection(box, values))

    def write_chunk(self, index: tuple[int, ...], values: Array) -> None:
        sides = zip(index, self.array.chunks, strict=True)
        self.write(tuple(slice(at * side, (at + 1) * side) for at, side in sides), values)
