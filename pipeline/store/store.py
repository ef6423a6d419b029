"""Embeddings and their layouts by key, capped in size, evicted by least recent use."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import msgpack
from blake3 import blake3

from mmbatch.models.errors import JobError, RunError
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.store.environment import TABLES, Environment
from mmbatch.pipeline.store.pins import add_pin, new_pin, pinned_keys

STORE_VERSION = 1
CHECKSUM_BYTES = 16
KEY_BYTES = 32  # of an item's key; that of a window has its number after these
LAYOUTS = "descriptors"  # the name under which format 1 stores that table
TENSORS = "tensors"
logger = logging.getLogger("mmbatch")


class Usage(NamedTuple):
    entries: int
    size: int  # in bytes


class Store:
    """A disposable cache: a missing or damaged entry is a miss, and costs only time.

    Pinned entries are never evicted, so the store may pass its cap until they are released.
    An entry's layout, tensors and size are written and deleted in one transaction.
    A long recording's windows are written before its entry, and used, pinned and deleted with it.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self._capacity = capacity
        self._pins: set[bytes] = set()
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

    def look_up(
        self, keys: Iterable[ItemKey], pin: bytes | None = None
    ) -> tuple[bytes, dict[ItemKey, ItemLayout]]:
        """Pin `keys`. Returns the pin, and the layouts of those that are here."""
        wanted = list(keys)
        pin = pin or new_pin()

        def action(txn: Any) -> dict[ItemKey, ItemLayout]:
            layouts = self._layouts(txn, wanted)
            for key in layouts:
                for own_key in self._with_windows(txn, key):
                    size = self._unmark(txn, own_key)
                    self._mark_used(txn, own_key, size)
            add_pin(txn, self._tables["pins"], pin, wanted)
            return layouts

        layouts = self._environment.write(action)
        self._pins.add(pin)
        return pin, layouts

    def layouts(self, keys: Iterable[ItemKey]) -> dict[ItemKey, ItemLayout]:
        """Like `look_up`, but it pins nothing, and counts as no use."""
        return self._environment.read(partial(self._layouts, keys=list(keys)))

    def release(self, *pins: bytes) -> None:
        """Unpin, and evict down to the cap."""
        self._pins.difference_update(pins)

        def action(txn: Any) -> None:
            for pin in pins:
                txn.delete(pin, db=self._tables["pins"])
            self._evict(txn)

        self._environment.write(action)

    def release_all(self) -> None:
        if self._pins:
            self.release(*self._pins)

    def put(self, entries: Mapping[ItemKey, tuple[ItemLayout, bytes]]) -> None:
        """Write layouts and tensors (as safetensors) in one transaction."""

        def action(txn: Any) -> None:
            for key, (layout, tensors) in entries.items():
                record = msgpack.packb(layout.to_record())
                self._write(txn, key, {LAYOUTS: record, TENSORS: tensors})
            self._evict(txn)

        self._environment.write(action)

    def put_windows(self, key: ItemKey, first_number: int, windows: list[bytes]) -> None:
        def action(txn: Any) -> None:
            for number, tensors in enumerate(windows, first_number):
                self._write(txn, _window_key(key, number), {TENSORS: tensors})
            self._evict(txn)

        self._environment.write(action)

    def tensors(self, key: ItemKey) -> bytes | None:
        found = self._environment.read(lambda txn: self._read(txn, TENSORS, key))
        if found is None:  # its layout must not promise a hit again
            self._environment.write(lambda txn: self._delete(txn, key))
        return found

    def window(self, key: ItemKey, number: int) -> bytes | None:
        found = self.tensors(_window_key(key, number))
        self._environment.forget_pages()
        return found

    def usage(self) -> Usage:
        def action(txn: Any) -> Usage:
            return Usage(txn.stat(self._tables[LAYOUTS])["entries"], self._counter(txn, b"bytes"))

        return self._environment.read(action)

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
        damaged = 0
        last_key = b""
        while entry := self._environment.read(partial(self._check_next, after=last_key)):
            key, is_whole = entry
            if not is_whole:
                self._environment.write(partial(self._delete, key=key))
                damaged += 1
            last_key = key
        return damaged

    def compact(self) -> bool:
        return self._environment.compact()

    def close(self) -> None:
        with suppress(RunError):  # the pins of a process die with it anyway
            self.release_all()
        self._environment.release()

    def _format_version(self, txn: Any) -> int:
        """The store's format. A new store is given this one's."""
        version = self._counter(txn, b"version")
        if not version:
            version = self._add_to_counter(txn, b"version", STORE_VERSION)
        return version

    def _layouts(self, txn: Any, keys: list[ItemKey]) -> dict[ItemKey, ItemLayout]:
        layouts = {}
        for key in keys:
            record = self._read(txn, LAYOUTS, key)
            if record:
                layouts[key] = ItemLayout.from_record(msgpack.unpackb(record))
        return layouts

    def _check_next(self, txn: Any, after: bytes) -> tuple[ItemKey, bool] | None:
        """The first key past `after`, and whether its entry is whole."""
        cursor = txn.cursor(self._tables["usage"])
        if not cursor.set_range(after + b"\0"):
            return None
        key = cursor.key()
        tables = [TENSORS] if len(key) > KEY_BYTES else [LAYOUTS, TENSORS]
        return key, all(self._read(txn, table, key) for table in tables)

    def _with_windows(self, txn: Any, key: ItemKey) -> list[ItemKey]:
        """The keys that are here of an item and its windows. `key` is any of them."""
        item_key = key[:KEY_BYTES]
        cursor = txn.cursor(self._tables["usage"])
        if not cursor.set_range(item_key):
            return []
        following = cursor.iternext(values=False)
        return list(takewhile(lambda found: found[:KEY_BYTES] == item_key, following))

    def _write(self, txn: Any, key: ItemKey, values: dict[str, bytes]) -> None:
        self._unmark(txn, key)
        for table, value in values.items():
            txn.put(key, _checksum(key, value) + value, db=self._tables[table])
        self._mark_used(txn, key, sum(map(len, values.values())))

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
        if self._counter(txn, b"bytes") <= self._capacity:
            return
        pinned = pinned_keys(txn, self._tables["pins"])
        age = bytes(8)
        cursor = txn.cursor(self._tables["by_age"])
        while self._counter(txn, b"bytes") > self._capacity and cursor.set_range(age + b"\0"):
            age, key = cursor.item()
            if key[:KEY_BYTES] not in pinned:
                self._delete(txn, key)

    def _delete(self, txn: Any, key: ItemKey) -> None:
        for own_key in {key, *self._with_windows(txn, key)}:
            self._unmark(txn, own_key)
            txn.delete(own_key, db=self._tables[LAYOUTS])
            txn.delete(own_key, db=self._tables[TENSORS])

    def _mark_used(self, txn: Any, key: ItemKey, size: int) -> None:
        age = self._add_to_counter(txn, b"clock", 1).to_bytes(8)
        txn.put(key, age + size.to_bytes(8), db=self._tables["usage"])
        txn.put(age, key, db=self._tables["by_age"])
        self._add_to_counter(txn, b"bytes", size)

    def _unmark(self, txn: Any, key: ItemKey) -> int:
        """Take an entry out of the accounts, and return its size."""
        usage = txn.pop(key, db=self._tables["usage"])
        if usage is None:
            return 0
        size = int.from_bytes(usage[8:])
        txn.delete(usage[:8], db=self._tables["by_age"])
        self._add_to_counter(txn, b"bytes", -size)
        return size

    def _counter(self, txn: Any, name: bytes) -> int:
        return int.from_bytes(txn.get(name, b"", db=self._tables["meta"]))

    def _add_to_counter(self, txn: Any, name: bytes, change: int) -> int:
        value = self._counter(txn, name) + change
        txn.put(name, value.to_bytes(8), db=self._tables["meta"])
        return value


def _window_key(key: ItemKey, number: int) -> ItemKey:
    return ItemKey(key + number.to_bytes(4))


def _checksum(key: ItemKey, value: bytes) -> bytes:
    return blake3(key).update(value).digest(CHECKSUM_BYTES)
