"""Where a replica's embeddings are: fresh on the device, queued for the store, or in it."""

from collections.abc import Callable, Mapping
from functools import partial

import safetensors.torch

from mmbatch.models.families.base import Embeddings
from mmbatch.models.hardware import start_copy_to_host
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.engine.active_embeddings import size_of
from mmbatch.pipeline.store.store import Store, packed_layout
from mmbatch.pipeline.store.write_queue import QueuedEntry, WriteQueue

FRESH_BYTES = 512 << 20
"""The most that waits on the device for its requests. The rest takes the way through the host."""
HEADER_BYTES = 128  # what safetensors adds to a tensor


class EmbeddingCache:
    """Fresh embeddings stay where the encoder made them, for as long as a pin names them."""

    def __init__(self, store: Store, *, keep_fresh: bool) -> None:
        self.store = store
        self._queue = WriteQueue(store)
        self._most_fresh_bytes = FRESH_BYTES if keep_fresh else 0
        self._fresh: dict[ItemKey, Embeddings] = {}
        self._pins: dict[bytes, list[ItemKey]] = {}

    def look_up(self, keys: list[ItemKey]) -> tuple[bytes, dict[ItemKey, ItemLayout]]:
        """Pin `keys`. Returns the pin, and the layouts of those that are here."""
        pin, layouts = self._queue.look_up(keys)
        self._pins[pin] = keys
        return pin, layouts

    def put(self, entries: Mapping[ItemKey, tuple[ItemLayout, Embeddings]]) -> float:
        """Returns the seconds that it waited for the store's disk."""
        room = self._most_fresh_bytes - sum(map(size_of, self._fresh.values()))
        queued = {}
        for key, (layout, embeddings) in entries.items():
            size = size_of(embeddings)
            if size <= room:
                self._fresh[key] = embeddings
                room -= size
            tensors = partial(_serialised, start_copy_to_host(embeddings))
            queued[key] = QueuedEntry(layout, size, tensors)
        return self._queue.put(queued)

    def embeddings(self, key: ItemKey) -> Embeddings | None:
        """On the device if they are fresh, and otherwise on the host. None on a late miss."""
        if key in self._fresh:
            return self._fresh[key]
        stored = self._queue.tensors(key)
        return safetensors.torch.load(stored) if stored else None

    def release(self, pin: bytes) -> None:
        released = set(self._pins.pop(pin, ()))
        for key in released.difference(*self._pins.values()):
            self._fresh.pop(key, None)
        self._queue.release(pin)

    def release_all(self) -> None:
        self._pins.clear()
        self._fresh.clear()
        self.flush()
        self.store.release_all()

    def flush(self) -> None:
        self._queue.flush()

    def close(self) -> None:
        self._queue.close()


def entry_size(layout: ItemLayout, embeddings: Embeddings) -> int:
    """The most bytes that it will take in the store, known before it has left the device."""
    return len(packed_layout(layout)) + size_of(embeddings) + HEADER_BYTES * len(embeddings)


def _serialised(wait_for_copy: Callable[[], Embeddings]) -> bytes:
    return safetensors.torch.save(wait_for_copy())
