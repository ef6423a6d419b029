"""Embeddings and their descriptors by key, capped in size, evicted by least recent use."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import lmdb
import msgpack
from blake3 import blake3

from mmbatch.models.errors import JobError, RunError
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.store.environment import TABLES, Environment
from mmbatch.pipeline.store.pins import pin, pinned_keys

STORE_VERSION = 1
CHECKSUM_BYTES = 16
logger = logging.getLogger("mmbatch")


class Store:
    """A disposable cache: a missing or damaged entry is a miss, and costs only time.

    Pinned entries are never evicted, so the store may pass its cap until they are released.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self._capacity = capacity
        self._leases: set[bytes] = set()
        try:
            self._environment = Environment.acquire(folder)
        except (OSError, lmdb.Error) as error:
            raise JobError(
                f"The store at {folder} can't be opened ({error}). Choose another with --store, or "
                "delete that one: it is only a cache."
            ) from error
        self._tables = self._environment.tables
        found = self._environment.write(self._format_version)
        if found != STORE_VERSION:
            self.close()
            raise JobError(
                f"The store at {folder} has format {found}, which a newer mmbatch wrote. Upgrade, "
                "or choose another with --store."
            )

    def look_up(self, keys: Iterable[ItemKey]) -> tuple[bytes, dict[ItemKey, ItemLayout]]:
        """Pin `keys`. Returns the lease, and the descriptors of those that are here."""
        wanted = list(keys)

        def action(txn: Any) -> tuple[bytes, dict[ItemKey, ItemLayout]]:
            for key in (layouts := self._layouts(txn, wanted)):
                self._mark_used(txn, key, self._unmark(txn, key))
            return pin(txn, self._tables["pins"], wanted), layouts

        lease, layouts = self._environment.write(action)
        self._leases.add(lease)
        return lease, layouts

    def layouts(self, keys: Iterable[ItemKey]) -> dict[ItemKey, ItemLayout]:
        """Like `look_up`, but it pins nothing, and counts as no use."""
        return self._environment.read(partial(self._layouts, keys=list(keys)))

    def release(self, *leases: bytes) -> None:
        """Unpin, and evict down to the cap."""
        self._leases.difference_update(leases)

        def action(txn: Any) -> None:
            for lease in leases:
                txn.delete(lease, db=self._tables["pins"])
            self._evict(txn)

        self._environment.write(action)

    def release_all(self) -> None:
        if self._leases:
            self.release(*self._leases)

    def put(self, entries: Mapping[ItemKey, tuple[ItemLayout, bytes]]) -> None:
        """Write descriptors and tensors (as safetensors) in one transaction."""

        def action(txn: Any) -> None:
            for key, (layout, tensors) in entries.items():
                self._unmark(txn, key)
                values = {"descriptors": msgpack.packb(layout.to_record()), "tensors": tensors}
                for table, value in values.items():
                    txn.put(key, _checksum(key, value) + value, db=self._tables[table])
                self._mark_used(txn, key, sum(map(len, values.values())))
            self._evict(txn)

        self._environment.write(action)

    def tensors(self, key: ItemKey) -> bytes | None:
        found = self._environment.read(lambda txn: self._read(txn, "tensors", key))
        if found is None:  # its descriptor must not promise a hit again
            self._environment.write(lambda txn: self._delete(txn, key))
        return found

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        return self._environment.read(
            lambda txn: (txn.stat(self._tables["usage"])["entries"], self._count(txn, b"bytes"))
        )

    def clear(self) -> None:
        """Drop every entry. A job that is running sends what it misses again."""

        def action(txn: Any) -> None:
            for table in set(TABLES) - {"meta", "pins"}:
                txn.drop(self._tables[table], delete=False)
            txn.delete(b"bytes", db=self._tables["meta"])

        self._environment.write(action)

    def pinned_count(self) -> int:
        return len(self._environment.write(lambda txn: pinned_keys(txn, self._tables["pins"])))

    def drop_damaged(self) -> int:
        """Read every entry, each in a transaction of its own, so that running jobs go on."""

        def next_entry(txn: Any) -> tuple[ItemKey, bool] | None:
            cursor = txn.cursor(self._tables["usage"])
            if not cursor.set_range(last + b"\0"):
                return None
            key = cursor.key()
            return key, all(self._read(txn, table, key) for table in ("descriptors", "tensors"))

        last, damaged = b"", 0
        while entry := self._environment.read(next_entry):
            last, whole = entry
            if not whole:
                self._environment.write(partial(self._delete, key=entry[0]))
                damaged += 1
        return damaged

    def compact(self) -> bool:
        return self._environment.compact()

    def close(self) -> None:
        with suppress(RunError):  # the pins of a process die with it anyway
            self.release_all()
        self._environment.release()

    def _format_version(self, txn: Any) -> int:
        return self._count(txn, b"version") or self._count(txn, b"version", STORE_VERSION)

    def _layouts(self, txn: Any, keys: list[ItemKey]) -> dict[ItemKey, ItemLayout]:
        records = ((key, self._read(txn, "descriptors", key)) for key in keys)
        return {key: ItemLayout.from_record(msgpack.unpackb(one)) for key, one in records if one}

    def _read(self, txn: Any, table: str, key: ItemKey) -> bytes | None:
        stored: bytes | None = txn.get(key, db=self._tables[table])
        if stored is None:
            return None
        value = stored[CHECKSUM_BYTES:]
        if stored[:CHECKSUM_BYTES] != _checksum(key, value):
            logger.warning("A damaged entry in the store will be encoded again.")
            return None
        return value

    def _evict(self, txn: Any) -> None:
        if self._count(txn, b"bytes") <= self._capacity:
            return
        pinned, age = pinned_keys(txn, self._tables["pins"]), bytes(8)
        cursor = txn.cursor(self._tables["by_age"])
        while self._count(txn, b"bytes") > self._capacity and cursor.set_range(age + b"\0"):
            age, key = cursor.item()
            if key not in pinned:
                self._delete(txn, key)

    def _delete(self, txn: Any, key: ItemKey) -> None:
        self._unmark(txn, key)
        txn.delete(key, db=self._tables["descriptors"])
        txn.delete(key, db=self._tables["tensors"])

    def _mark_used(self, txn: Any, key: ItemKey, size: int) -> None:
        age = self._count(txn, b"clock", 1).to_bytes(8)
        txn.put(key, age + size.to_bytes(8), db=self._tables["usage"])
        txn.put(age, key, db=self._tables["by_age"])
        self._count(txn, b"bytes", size)

    def _unmark(self, txn: Any, key: ItemKey) -> int:
        """Take an entry out of the accounts, and return its size."""
        usage = txn.pop(key, db=self._tables["usage"])
        if usage is None:
            return 0
        size = int.from_bytes(usage[8:])
        txn.delete(usage[:8], db=self._tables["by_age"])
        self._count(txn, b"bytes", -size)
        return size

    def _count(self, txn: Any, name: bytes, change: int = 0) -> int:
        value = int.from_bytes(txn.get(name, b"", db=self._tables["meta"])) + change
        if change:
            txn.put(name, value.to_bytes(8), db=self._tables["meta"])
        return value


def _checksum(key: ItemKey, value: bytes) -> bytes:
    return blake3(key).update(value).digest(CHECKSUM_BYTES)
