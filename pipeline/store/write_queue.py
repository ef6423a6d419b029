"""Writes to the store in a thread of its own, so that the model never waits for the disk."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.store.pins import new_pin
from mmbatch.pipeline.store.store import Store

QUEUED_BYTES = 512 << 20


class QueuedEntry(NamedTuple):
    layout: ItemLayout
    size: int  # in bytes
    tensors: Callable[[], bytes]  # as safetensors; it may wait for a copy from the device


class _Write(NamedTuple):
    future: Future[object]
    entries: Mapping[ItemKey, QueuedEntry]


class WriteQueue:
    """A view of the store that includes what is still to be written. Writes keep their order.

    It serves one caller at a time. A write that failed raises its error from a later call.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = ThreadPoolExecutor(1, "mmbatch-store")
        self._writes: deque[_Write] = deque()  # oldest first

    def look_up(self, keys: list[ItemKey]) -> tuple[bytes, dict[ItemKey, ItemLayout]]:
        """Like the store's. Only a hit needs its pin at once, and may wait for the disk."""
        pin = new_pin()
        if not self._layouts(keys):
            self._queue(partial(self._store.look_up, keys, pin), {})
            return pin, {}
        self._store.look_up(keys, pin)
        return pin, self._layouts(keys)  # again, since one may have gone before the pin held

    def put(self, entries: Mapping[ItemKey, QueuedEntry]) -> float:
        """Returns the seconds that it waited for room in the queue."""
        started = time.perf_counter()
        size = _size(entries)
        while self._writes and self._queued_bytes() + size > QUEUED_BYTES:
            self._finish_oldest()
        waited = time.perf_counter() - started
        self._queue(partial(self._write, entries), entries)
        return waited

    def release(self, pin: bytes) -> None:
        """The pin holds until all that was put before is written."""
        self._queue(partial(self._store.release, pin), {})

    def tensors(self, key: ItemKey) -> bytes | None:
        for write in self._writes:
            if key in write.entries:
                return write.entries[key].tensors()
        return self._store.tensors(key)

    def flush(self) -> None:
        while self._writes:
            self._finish_oldest()

    def close(self) -> None:
        """Writes what is queued. Only `flush` tells whether that succeeded."""
        self._writer.shutdown()
        self._writes.clear()

    def _layouts(self, keys: list[ItemKey]) -> dict[ItemKey, ItemLayout]:
        """The queue is asked first, because entries move from it to the disk."""
        self._forget_finished()
        queued = {}
        for write in self._writes:
            for key in write.entries.keys() & keys:
                queued[key] = write.entries[key].layout
        return queued | self._store.layouts(keys)

    def _queue(self, action: Callable[[], object], entries: Mapping[ItemKey, QueuedEntry]) -> None:
        self._forget_finished()
        self._writes.append(_Write(self._writer.submit(action), entries))

    def _write(self, entries: Mapping[ItemKey, QueuedEntry]) -> None:
        self._store.put({key: (entry.layout, entry.tensors()) for key, entry in entries.items()})

    def _queued_bytes(self) -> int:
        return sum(_size(write.entries) for write in self._writes)

    def _forget_finished(self) -> None:
        while self._writes and self._writes[0].future.done():
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        self._writes.popleft().future.result()


def _size(entries: Mapping[ItemKey, QueuedEntry]) -> int:
    return sum(entry.size for entry in entries.values())
