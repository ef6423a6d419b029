"""One LMDB handle per process and path, whose map grows as the file does."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import lmdb

Result = TypeVar("Result")
TABLES = ("meta", "descriptors", "tensors", "usage", "by_age", "pins")
FIRST_MAP_BYTES = 256 << 20

_open: dict[Path, "Environment"] = {}
_open_lock = threading.Lock()


class Environment:
    """LMDB refuses a second handle in one process, so `acquire` shares the first."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._users = folder, 0
        self._lock = threading.Lock()  # the map may be resized only while no transaction is open
        # Without metasync a power cut may undo the last write, but can't damage the file.
        self._lmdb = lmdb.open(
            os.fspath(folder),
            map_size=FIRST_MAP_BYTES,
            max_dbs=len(TABLES),
            max_readers=1024,
            metasync=False,
            readahead=False,
        )
        self._lmdb.reader_check()
        self.tables: dict[str, Any] = self.write(
            lambda txn: {name: self._lmdb.open_db(name.encode(), txn=txn) for name in TABLES}
        )

    @classmethod
    def acquire(cls, folder: Path) -> "Environment":
        folder = folder.resolve()
        with _open_lock:
            if folder not in _open:
                _open[folder] = cls(folder)
            _open[folder]._users += 1
            return _open[folder]

    def release(self) -> None:
        with _open_lock:
            self._users -= 1
            if not self._users:
                _open.pop(self._folder)._lmdb.close()

    def read(self, action: Callable[[Any], Result]) -> Result:
        return self._transact(action, write=False)

    def write(self, action: Callable[[Any], Result]) -> Result:
        """Run `action` in a transaction, again from its start if the map had to grow."""
        return self._transact(action, write=True)

    def _transact(self, action: Callable[[Any], Result], write: bool) -> Result:
        with self._lock:
            while True:
                try:
                    with self._lmdb.begin(write=write) as txn:
                        return action(txn)
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    self._lmdb.set_mapsize(2 * self._lmdb.info()["map_size"])
