"""Embeddings and their layouts by key, capped in size."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import msgpack
from blake3 import blake3

from mmbatch.models.errors import JobError, RunError
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.store.accounts import KEY_BYTES, LAYOUTS, TENSORS, Accounts
from mmbatch.pipeline.store.environment import EVICTED, PERIODS, TABLES, Environment
from mmbatch.pipeline.store.eviction import Eviction
from mmbatch.pipeline.store.key_filter import KeyFilter
from mmbatch.pipeline.store.periods import StoreRun
from mmbatch.pipeline.store.pins import add_pin, new_pin, pinned_keys

STORE_VERSION = 1
CHECKSUM_BYTES = 16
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

    def __init__(self, folder: Path, capacity: int, run: StoreRun | None = None) -> None:
        """Without a `run`, it simply evicts the least recently used entries."""
        self.capacity = capacity
        self._pins: set[bytes] = set()
        try:
            self._environment = Environment.acquire(folder)
        except (OSError, lmdb.Error) as error:
            raise JobError(
                f"The store at {folder} can't be opened ({error}). Choose another with --store, or "
                "delete that one: it is only a cache."
            ) from error
        self._tables = self._environment.tables
        self.identity = self._environment.identity
        self._accounts = Accounts(self._tables)
        self._eviction = Eviction(self._accounts, run)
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
            self._eviction.note_look_up(txn, wanted)
            for key in layouts:
                for own_key in self._accounts.with_windows(txn, key):
                    size = self._accounts.unmark(txn, own_key)
                    self._accounts.mark_used(txn, own_key, size)
            add_pin(txn, self._tables["pins"], pin, wanted)
            return layouts

        layouts = self._environment.write(action)
        self._pins.add(pin)
        return pin, layouts

    def layouts(self, keys: Iterable[ItemKey]) -> dict[ItemKey, ItemLayout]:
        """Like `look_up`, but it pins nothing, and counts as no use."""
        return self._environment.read(partial(self._layouts, keys=list(keys)))

    def sizes(self, keys: Iterable[ItemKey]) -> dict[ItemKey, int]:
        """In bytes, of those that are here."""
        return self._environment.read(partial(self._accounts.sizes, keys=list(keys)))

    def key_filters(self, most_bytes: int) -> tuple[KeyFilter, KeyFilter]:
        """Of the items that it holds, and of those that it remembers evicting."""

        def filter_of(txn: Any, name: str, room: int) -> KeyFilter:
            table = self._tables[name]
            keys = txn.cursor(table).iternext(values=False)
            return KeyFilter(keys, txn.stat(table)["entries"], room)

        stored = self._environment.read(lambda txn: filter_of(txn, "usage", most_bytes * 3 // 4))
        room = most_bytes - stored.size
        return stored, self._environment.read(lambda txn: filter_of(txn, EVICTED, room))

    def release(self, *pins: bytes) -> None:
        """Unpin, and evict down to the cap."""
        self._pins.difference_update(pins)

        def action(txn: Any) -> None:
            for pin in pins:
                txn.delete(pin, db=self._tables["pins"])
            self._eviction.evict(txn, self.capacity, replacing={})

        self._environment.write(action)

    def release_all(self) -> None:
        if self._pins:
            self.release(*self._pins)

    def put(self, entries: Mapping[ItemKey, tuple[ItemLayout, bytes]]) -> None:
        """Write layouts and tensors (as safetensors) in one transaction."""

        def action(txn: Any) -> None:
            sizes = {}
            for key, (layout, tensors) in entries.items():
                values = {LAYOUTS: packed_layout(layout), TENSORS: tensors}
                sizes[key] = self._write(txn, key, values)
            self._eviction.make_room(txn, self.capacity, sizes)

        self._environment.write(action)

    def put_windows(self, key: ItemKey, first_number: int, windows: list[bytes]) -> None:
        def action(txn: Any) -> None:
            for number, tensors in enumerate(windows, first_number):
                self._write(txn, _window_key(key, number), {TENSORS: tensors})
            self._eviction.make_room(txn, self.capacity, {key: sum(map(len, windows))})

        self._environment.write(action)

    def tensors(self, key: ItemKey) -> bytes | None:
        found = self._environment.read(lambda txn: self._read(txn, TENSORS, key))
        if found is None:  # its layout must not promise a hit again
            self._environment.write(lambda txn: self._accounts.delete(txn, key))
        return found

    def window(self, key: ItemKey, number: int) -> bytes | None:
        found = self.tensors(_window_key(key, number))
        self._environment.forget_pages()
        return found

    def usage(self) -> Usage:
        def action(txn: Any) -> Usage:
            return Usage(
                txn.stat(self._tables[LAYOUTS])["entries"], self._accounts.counter(txn, b"bytes")
            )

        return self._environment.read(action)

    def clear(self) -> None:
        """Drop every entry. A job that is running sends what it misses again."""

        def action(txn: Any) -> None:
            for table in set(TABLES) - {"meta", "pins", PERIODS}:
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
                self._environment.write(partial(self._accounts.delete, key=key))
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
        version = self._accounts.counter(txn, b"version")
        if not version:
            version = self._accounts.add_to_counter(txn, b"version", STORE_VERSION)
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

    def _write(self, txn: Any, key: ItemKey, values: dict[str, bytes]) -> int:
        """Returns the entry's size."""
        self._accounts.unmark(txn, key)
        for table, value in values.items():
            txn.put(key, _checksum(key, value) + value, db=self._tables[table])
        size = sum(map(len, values.values()))
        self._accounts.mark_used(txn, key, size)
        return size

    def _read(self, txn: Any, table: str, key: ItemKey) -> bytes | None:
        stored: bytes | None = txn.get(key, db=self._tables[table])
        if stored is None:
            return None
        value = stored[CHECKSUM_BYTES:]
        if stored[:CHECKSUM_BYTES] != _checksum(key, value):
            logger.warning("A damaged entry in the store will be encoded again.")
            return None
        return value


def packed_layout(layout: ItemLayout) -> bytes:
    return bytes(msgpack.packb(layout.to_record()))


def _window_key(key: ItemKey, number: int) -> ItemKey:
    return ItemKey(key + number.to_bytes(4))


def _checksum(key: ItemKey, value: bytes) -> bytes:
    return blake3(key).update(value).digest(CHECKSUM_BYTES)
