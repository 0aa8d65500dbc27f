"""Views of a store, through which zarr's own reads are retried, checked and noted."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from zarr.abc.store import RangeByteRequest, Store
from zarr.storage import WrapperStore

from mvca_dask._sources.retrying import pause_after


class CheckedStore(WrapperStore[Store]):
    """Asks again for an object whose failure may pass, and notes the first that is absent."""

    def __init__(self, store: Store, name: str, scrub: Callable[[str], str]) -> None:
        super().__init__(store)
        self.inner, self.name, self.scrub = store, name, scrub
        self.absent: str | None = None

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        tries = 0
        while True:
            try:
                value = await self.inner.get(key, prototype, byte_range)
                break
            except FileNotFoundError:  # The whole folder has gone.
                value = None
                break
            except Exception as error:
                tries += 1
                pause = pause_after(error, tries, f"{key} of {self.name}", self.scrub)
                if pause is None:
                    raise
            await asyncio.sleep(pause)
        ranged = isinstance(byte_range, RangeByteRequest)
        if value is None:
            self.absent = self.absent or key
        # Zarr would take the missing bytes of a shard for chunks that were never written.
        elif len(value) < (byte_range.end - byte_range.start if ranged else 1):
            raise ValueError("it is cut short")
        return value


class KeyListing(WrapperStore[Store]):
    """Notes the keys that zarr lists to count chunks: it has no public call that returns them."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.inner = store
        self.keys: set[str] = set()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        async for key in self.inner.list_prefix(prefix):
            self.keys.add(key)
            yield key
