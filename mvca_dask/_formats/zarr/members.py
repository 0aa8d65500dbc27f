"""The members of a zarr group, found so that one which zarr cannot open hides no other."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
import zarr.api.asynchronous
from zarr.storage import StorePath

from mvca_dask._core.errors import InputError
from mvca_dask._formats.zarr.views import CheckedStore
from mvca_dask._sources.retrying import retrying
from mvca_dask._sources.stored import Unreadable

_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")


class _Screened(CheckedStore):
    """Lists only the members that open, and keeps why the others do not."""

    def __init__(
        self, group: zarr.Group, known: Collection[str], name: str, scrub: Callable[[str], str]
    ) -> None:
        super().__init__(group.store, name, scrub)
        self.root, self.version = f"{group.path}/".lstrip("/"), group.metadata.zarr_format
        #: The paths to try, where the store is not to be listed.
        self.known = [self.root + path for path in known]
        self.documents: dict[str, Any] = {}
        self.unreadable: dict[str, Unreadable] = {}

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self.documents:
            self.documents[key] = await super().get(key, prototype, byte_range)
        return self.documents[key]

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        names = [
            path.rpartition("/")[2] for path in self.known if path.rpartition("/")[0] == prefix
        ]
        if not self.known:
            names = [name async for name in self.inner.list_dir(prefix) if name not in _DOCUMENTS]
        tries = (self._opens(f"{prefix}/{name}".lstrip("/")) for name in names)
        for name, opens in zip(names, await asyncio.gather(*tries), strict=True):
            if opens:
                yield name

    async def _opens(self, path: str) -> bool:
        where: dict[str, Any] = {"store": StorePath(self, path), "zarr_format": self.version}
        try:
            try:
                await zarr.AsyncArray.open(**where)
            except (FileNotFoundError, zarr.errors.NodeTypeValidationError):
                await zarr.AsyncGroup.open(**where, use_consolidated=False)
        except FileNotFoundError:  # Such as .DS_Store.
            return False
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001  (zarr's parsers share no base class)
            if (shape := self._numeric_shape(path)) is not None:
                member = path.removeprefix(self.root)
                self.unreadable[member] = Unreadable(f"{self.name} ({member})", error, shape)
            return False
        return True

    def _numeric_shape(self, path: str) -> tuple[int, ...] | None:
        """Return a member's shape, empty if that is lost, or None if it never held numbers."""
        try:
            key = f"{path}/{'zarr.json' if self.version == 3 else '.zarray'}"
            document = json.loads(self.documents[key].to_bytes())
            shape, kind = document["shape"], document.get("dtype", document.get("data_type"))
        except (ValueError, LookupError, TypeError, AttributeError):
            return ()
        numeric = isinstance(kind, str) and kind.lstrip("<>|")[:1] not in "OSUV"
        return tuple(np.ravel(shape).tolist()) if numeric else None


def members_of(group: zarr.Group, name: str, scrub: Callable[[str], str]) -> dict[str, Any]:
    """Return every array and group below a group, and an `Unreadable` for any that is damaged.

    Consolidated metadata says which members there are, but an append leaves their shapes stale.
    """
    known: dict[str, Any]
    known = dict(group.members(max_depth=None)) if group.metadata.consolidated_metadata else {}
    store = _Screened(group, known, name, scrub)
    metadata = replace(group.metadata, consolidated_metadata=None)
    view = zarr.Group(zarr.AsyncGroup(metadata, StorePath(store, group.path)))
    fresh = dict(retrying(lambda: view.members(max_depth=None), name, scrub))
    if not known:
        return dict(sorted((fresh | store.unreadable).items()))
    pairs = [(known[p], n) for p, n in fresh.items() if isinstance(n, zarr.Array) and p in known]
    # While one of our stores replaces another, which names chunks differently, only the root is
    # of the new one.
    same = all(_first_key(old) == _first_key(new) for old, new in pairs)
    resized = same and any(old.shape != new.shape for old, new in pairs)
    return dict(sorted((known | fresh if resized else known).items()))


def _first_key(node: Any) -> str | None:
    return node.metadata.encode_chunk_key((0,)) if isinstance(node, zarr.Array) else None
