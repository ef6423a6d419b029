"""Finds a file or a URL in the record, when its row has moved or its prompt has changed."""

import threading

import msgpack

from mmbatch.jobs.run.scanning.record import Record
from mmbatch.jobs.scan.notes import packed_seen, unpacked_seen
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database

KEYS_A_QUERY = 256


class KnownSources:
    """The record is indexed only once a split asks. Threads may share it."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._lock = threading.Lock()
        self._is_indexed = False
        self._database = scratch_database(
            """
            CREATE TABLE noted (key BLOB PRIMARY KEY, seen BLOB) WITHOUT ROWID;
            CREATE TABLE fetched (key BLOB PRIMARY KEY, seen BLOB) WITHOUT ROWID
            """
        )
        self.has_any = record.has_sources

    def add_fetched(self, packed: bytes) -> None:
        """So that no other worker downloads these URLs again."""
        if packed:
            with self._lock:
                self._insert("fetched", unpacked_seen(packed))
                self.has_any = True

    def find(self, keys: list[bytes]) -> tuple[bytes, bytes]:
        """What earlier runs saw of these, and what this run has fetched. Both are packed."""
        with self._lock:
            if not self._is_indexed:
                self._is_indexed = True
                for notes in self._record.notes_with_sources():
                    self._insert("noted", notes.seen())
            return self._select("noted", keys), self._select("fetched", keys)

    def close(self) -> None:
        self._database.interrupt()
        with self._lock:
            self._database.close()

    def _insert(self, table: str, seen: dict[bytes, Seen]) -> None:
        rows = [(key, msgpack.packb((key, value))) for key, value in seen.items()]
        execute_for_rows(self._database, f"REPLACE INTO {table} {{rows}}", rows)

    def _select(self, table: str, keys: list[bytes]) -> bytes:
        unpacker = msgpack.Unpacker()
        for start in range(0, len(keys), KEYS_A_QUERY):
            some = keys[start : start + KEYS_A_QUERY]
            query = f"""
                SELECT CAST(group_concat(seen, '') AS BLOB) FROM {table}
                WHERE key IN ({",".join("?" * len(some))})
            """
            unpacker.feed(self._database.execute(query, some).fetchone()[0] or b"")
        return packed_seen({key: Seen(*fields) for key, fields in unpacker})
