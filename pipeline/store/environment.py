"""One LMDB handle per process and path. Its map grows with the file, and damage resets it."""

import logging
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import lmdb

from mmbatch.models.errors import RunError
from mmbatch.pipeline.store.files import StoreFiles

Result = TypeVar("Result")
# These two only guide eviction, and a release that lacks them can share the store. So each has its
# own version, in its name.
PERIODS = "periods-1"
EVICTED = "evicted-1"
TABLES = ("meta", "descriptors", "tensors", "usage", "by_age", "pins", PERIODS, EVICTED)
FIRST_MAP_BYTES = 256 << 20
DAMAGE = (
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.VersionMismatchError,
)
logger = logging.getLogger("mmbatch")

_open: dict[Path, "Environment"] = {}
_open_lock = threading.Lock()


class Environment:
    """LMDB refuses a second handle in one process, so `acquire` shares the first.

    Each `acquire` needs a `release`. The process runs one write at a time, and one read beside it.
    `tables` stays the same dict when the LMDB is opened anew, so a table must be looked up inside
    each transaction.
    """

    def __init__(self, folder: Path) -> None:
        self._files = StoreFiles(folder)
        self._users = 0
        # The map may be resized or replaced only while no transaction is open: under both locks.
        self._lock = threading.Lock()
        self._reading = threading.RLock()  # taken second
        self._lmdb: Any = None
        self.tables: dict[str, Any] = {}
        with self._files.opening():
            try:
                self._connect()
            except DAMAGE as error:
                self._rebuild(error)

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
                del _open[self._files.folder]
                self._lmdb.close()
                self._files.close()

    @property
    def identity(self) -> bytes:
        return self._files.identity

    def read(self, action: Callable[[Any], Result]) -> Result:
        """It waits for a write only if the map has to grow, or is damaged."""
        with self._reading, suppress(lmdb.Error), self._lmdb.begin() as txn:
            return action(txn)
        return self._transact(action, write=False)

    def write(self, action: Callable[[Any], Result]) -> Result:
        """Run `action` in a transaction, again from its start if the map had to grow."""
        return self._transact(action, write=True)

    def forget_pages(self) -> None:
        """Pages that were read count as the process's memory until the file is mapped anew."""
        with self._lock, self._reading:
            self._lmdb.set_mapsize(self._lmdb.info()["map_size"])

    def compact(self) -> bool:
        """Give free pages back to the disk. False if another process has the store open."""
        with self._lock, self._reading, self._files.alone() as alone:
            if alone:
                with tempfile.TemporaryDirectory(dir=self._files.folder) as copy:
                    self._lmdb.copy(copy, compact=True)
                    self._lmdb.close()
                    self._files.discard()
                    os.replace(Path(copy) / "data.mdb", self._files.data)
                self._connect()
            return alone

    def _connect(self) -> None:
        # Without metasync a power cut may undo the last write, but can't damage the file.
        self._lmdb = lmdb.open(
            os.fspath(self._files.folder),
            map_size=FIRST_MAP_BYTES,
            max_dbs=len(TABLES),
            max_readers=1024,
            metasync=False,
            readahead=False,
        )
        self._inode = self._files.data.stat().st_ino
        # Before any page is touched: reading past the file's end would kill the process.
        if self._used_bytes() > self._files.data.stat().st_size:
            raise lmdb.CorruptedError("its file is truncated")
        self._lmdb.reader_check()
        self.tables |= self._attempt(self._open_tables, write=True)

    def _open_tables(self, txn: Any) -> dict[str, Any]:
        return {name: self._lmdb.open_db(name.encode(), txn=txn) for name in TABLES}

    def _rebuild(self, cause: Exception) -> None:
        logger.warning(
            "The store at %s is damaged (%s), so it starts afresh.", self._files.folder, cause
        )
        if self._lmdb is not None:
            self._lmdb.close()
        self._files.discard()
        self._connect()

    def _transact(self, action: Callable[[Any], Result], *, write: bool) -> Result:
        with self._lock:
            try:
                try:
                    return self._attempt(action, write=write)
                except DAMAGE as error:
                    with self._reading, self._files.opening():
                        self._rebuild(error)
                    return self._attempt(action, write=write)
            except (lmdb.Error, OSError) as error:
                raise RunError(
                    f"The store at {self._files.folder} failed: {error}. If its disk is full, free "
                    "some space, or lower `store_size`."
                ) from error

    def _attempt(self, action: Callable[[Any], Result], *, write: bool) -> Result:
        while True:
            try:
                with self._lmdb.begin(write=write) as txn:
                    result = action(txn)
            except (lmdb.MapFullError, lmdb.MapResizedError):
                with self._reading:
                    self._lmdb.set_mapsize(2 * self._lmdb.info()["map_size"])
                continue
            if write and self._is_file_in_place():
                self._files.extend(self._used_bytes())
            return result

    def _is_file_in_place(self) -> bool:
        """False once the file that is open here has been deleted or replaced."""
        data = self._files.data
        return data.exists() and data.stat().st_ino == self._inode

    def _used_bytes(self) -> int:
        return int((self._lmdb.info()["last_pgno"] + 1) * self._lmdb.stat()["psize"])
