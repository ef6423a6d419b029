"""Each entry's size and last use. Time is the store's own clock, which ticks at every use."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from mmbatch.models.inputs.layout import ItemKey

KEY_BYTES = 32  # of an item's key; that of a window has its number after these
LAYOUTS = "descriptors"  # the name under which format 1 stores that table
TENSORS = "tensors"


class Account(NamedTuple):
    last_use: int
    size: int  # in bytes


class Accounts:
    """Its methods work inside the caller's transaction."""

    def __init__(self, tables: dict[str, Any]) -> None:
        self.tables = tables

    def get(self, txn: Any, key: ItemKey) -> Account | None:
        usage = txn.get(key, db=self.tables["usage"])
        if usage is None:
            return None
        return Account(int.from_bytes(usage[:8]), int.from_bytes(usage[8:]))

    def sizes(self, txn: Any, keys: Iterable[ItemKey]) -> dict[ItemKey, int]:
        """Of the items that are here, each with its windows."""
        sizes: dict[ItemKey, int] = {}
        for key in keys:
            for own_key in self.with_windows(txn, key):
                account = self.get(txn, own_key)
                assert account
                sizes[key] = sizes.get(key, 0) + account.size
        return sizes

    def count(self, txn: Any) -> int:
        """Of entries and windows."""
        return int(txn.stat(self.tables["usage"])["entries"])

    def last_used(self, txn: Any, start: int, end: int) -> Iterator[ItemKey]:
        """The keys last used in that range, oldest first. Any may be deleted meanwhile."""
        cursor = txn.cursor(self.tables["by_age"])
        while cursor.set_range(start.to_bytes(8)):
            time, key = cursor.item()
            if int.from_bytes(time) >= end:
                return
            start = int.from_bytes(time) + 1
            yield key

    def with_windows(self, txn: Any, key: ItemKey) -> list[ItemKey]:
        """The keys that are here of an item and its windows. `key` is any of them."""
        item_key = key[:KEY_BYTES]
        cursor = txn.cursor(self.tables["usage"])
        if not cursor.set_range(item_key):
            return []
        following = cursor.iternext(values=False)
        return list(takewhile(lambda found: found[:KEY_BYTES] == item_key, following))

    def delete(self, txn: Any, key: ItemKey) -> int:
        """Delete an item with its windows, and return their size."""
        size = 0
        for own_key in {key, *self.with_windows(txn, key)}:
            size += self.unmark(txn, own_key)
            txn.delete(own_key, db=self.tables[LAYOUTS])
            txn.delete(own_key, db=self.tables[TENSORS])
        return size

    def mark_used(self, txn: Any, key: ItemKey, size: int) -> None:
        time = self.add_to_counter(txn, b"clock", 1).to_bytes(8)
        txn.put(key, time + size.to_bytes(8), db=self.tables["usage"])
        txn.put(time, key, db=self.tables["by_age"])
        self.add_to_counter(txn, b"bytes", size)

    def unmark(self, txn: Any, key: ItemKey) -> int:
        """Take an entry out of the accounts, and return its size."""
        usage = txn.pop(key, db=self.tables["usage"])
        if usage is None:
            return 0
        size = int.from_bytes(usage[8:])
        txn.delete(usage[:8], db=self.tables["by_age"])
        self.add_to_counter(txn, b"bytes", -size)
        return size

    def counter(self, txn: Any, name: bytes) -> int:
        return int.from_bytes(txn.get(name, b"", db=self.tables["meta"]))

    def add_to_counter(self, txn: Any, name: bytes, change: int) -> int:
        value = self.counter(txn, name) + change
        txn.put(name, value.to_bytes(8), db=self.tables["meta"])
        return value
