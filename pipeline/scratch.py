"""Tables that may outgrow memory, in a temporary file that vanishes with the process."""

import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mmbatch.models.errors import RunError, cause_of

CACHE_KIB = 8 * 1024
BATCH_BYTES = 256 << 10
ROW_OVERHEAD_BYTES = 256


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private SQLite database under TMPDIR. Its user serialises access between threads."""
    database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
    database.executescript(
        f"""
        PRAGMA page_size = 8192; PRAGMA cache_size = -{CACHE_KIB};
        PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
        {schema}; BEGIN;
        """
    )
    return database


@contextmanager
def scratch_errors_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(
            f"{cause_of(error)}. If the disk under {tempfile.tempdir or 'TMPDIR'} is full, "
            "free some space, or point TMPDIR at another."
        ) from error


class Appender:
    """Inserts rows in batches, which is several times faster than one by one.

    A query is sure to see a row only after `flush`.
    """

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database = database
        self._table = table
        self._rows: list[tuple[object, ...]] = []
        self._size = 0

    def add(self, row: tuple[object, ...], size: int = 0) -> None:
        """`size` is the number of bytes in the row's large values."""
        self._rows.append(row)
        self._size += size + ROW_OVERHEAD_BYTES
        if self._size > BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        rows = self._rows
        self._rows = []
        self._size = 0
        if rows:
            placeholders = ", ".join("?" * len(rows[0]))
            self._database.executemany(f"INSERT INTO {self._table} VALUES ({placeholders})", rows)


class DistinctCounter:
    """Tells which values are new, in each of several sets."""

    def __init__(self) -> None:
        self._database = scratch_database(
            "CREATE TABLE seen (value BLOB, name TEXT, PRIMARY KEY (value, name)) WITHOUT ROWID"
        )

    def add(self, name: str, values: Iterable[bytes]) -> int:
        """Returns how many of them were new to that set."""
        rows = ((value, name) for value in values)
        return self._database.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows).rowcount

    def has(self, name: str, value: bytes) -> bool:
        query = "SELECT 1 FROM seen WHERE value = ? AND name = ?"
        return bool(self._database.execute(query, (value, name)).fetchone())

    def close(self) -> None:
        self._database.close()
