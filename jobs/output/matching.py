"""Finds the input's row for each row of an outdated part, so that it can stay in that part."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.pipeline.request import RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database

MOST_COLUMNS = 16
LONGEST_KEY = 3
NAMED_LIKE_AN_ID = re.compile(r"(^|[\W_])(?i:id|uuid|key)$|[a-z]I[dD]$")

FieldPath = tuple[str, ...]
"""A kept column's name, and those of the fields down to a value in it."""


class OldRow(NamedTuple):
    row_key: int
    requests: list[RequestHash]
    may_wait: bool  # whether it stays in the table while it has no answer


class RowMatcher:
    """Rows are told apart by their requests and their kept values, any of which may be edited.

    No column is known to be the id, so equal rows are paired first, and the others by the columns
    that still tell most of them apart. A wrong pair costs no answer and leaves no wrong table,
    but a reader may meet that row twice while the parts are replaced.
    """

    def __init__(self, kept: Mapping[str, pa.ChunkedArray]) -> None:
        """`kept` shows the kept columns, and needs no rows."""
        paths = sorted(_plain_columns(kept), key=lambda path: not _is_named_like_an_id(path))
        self._paths = {f"kept{number}": path for number, path in enumerate(paths[:MOST_COLUMNS])}
        self._columns = [*self._paths, "requests"]  # in the tables, each holds its values' hashes
        hashes = ", ".join([*self._columns, "whole"])
        self._database = scratch_database(
            f"""
            CREATE TABLE old (row_key, part, may_wait, {hashes});
            CREATE TABLE new (row_key INTEGER PRIMARY KEY, {hashes});
            CREATE TABLE pairs (row_key INTEGER PRIMARY KEY, old_row, part, may_wait)
            """
        )

    def add_old(
        self, part: int, rows: Sequence[OldRow], kept: Mapping[str, pa.ChunkedArray]
    ) -> None:
        """`part` is any number for the part that holds them."""
        hashes = self._hashes([row.requests for row in rows], kept)
        records = [
            (row.row_key, part, row.may_wait, *cells)
            for row, cells in zip(rows, hashes, strict=True)
        ]
        execute_for_rows(self._database, "INSERT INTO old {rows}", records)

    def add_new(
        self, rows: Mapping[int, list[RequestHash]], kept: Mapping[str, pa.ChunkedArray]
    ) -> None:
        """`rows` are the requests of input rows that no part holds, by their keys."""
        hashes = self._hashes(list(rows.values()), kept)
        records = [(row_key, *cells) for row_key, cells in zip(rows, hashes, strict=True)]
        execute_for_rows(self._database, "INSERT INTO new {rows}", records)

    def pairs(self) -> Iterator[tuple[int, int, bool]]:
        """Each new row's key, with the part and `may_wait` of its old row, if it has one."""
        self._pair_by(["whole"])
        best = self._telling_columns()[:LONGEST_KEY]
        for length in range(len(best), 0, -1):
            self._pair_by(best[:length])
        self._pair_by(["requests"])
        self._pair_by(list(self._paths))
        return self._database.execute("SELECT row_key, part, may_wait FROM pairs")

    def close(self) -> None:
        self._database.close()

    def _hashes(
        self, requests: list[list[RequestHash]], kept: Mapping[str, pa.ChunkedArray]
    ) -> Iterator[tuple[int, ...]]:
        plain = _plain_columns(kept)
        columns = []
        for path in self._paths.values():
            values = _comparable(plain[path]) if path in plain else None
            columns.append(list(map(hash, values or [None] * len(requests))))
        columns.append([hash(tuple(of_row)) for of_row in requests])
        return ((*cells, hash(cells)) for cells in zip(*columns, strict=True))

    def _pair_by(self, key: list[str]) -> None:
        """Takes the rows that agree in these columns out of both tables. Equal ones go in order."""
        if not self._count("SELECT 1 FROM old, new LIMIT 1"):
            return
        columns = ", ".join(key) or "NULL"
        turn = f"row_number() OVER (PARTITION BY {columns} ORDER BY row_key) AS turn"
        self._database.execute(
            f"""
            INSERT INTO pairs SELECT news.row_key, old_row, part, may_wait
            FROM (SELECT row_key, {columns}, {turn} FROM new) AS news
            JOIN (SELECT rowid AS old_row, part, may_wait, {columns}, {turn} FROM old)
            USING ({", ".join([*key, "turn"])})
            """
        )
        self._database.execute("DELETE FROM new WHERE row_key IN (SELECT row_key FROM pairs)")
        self._database.execute("DELETE FROM old WHERE rowid IN (SELECT old_row FROM pairs)")

    def _telling_columns(self) -> list[str]:
        """Those with a value in both tables: unique ids first, then by how many they have."""
        ranks = {}
        for column in self._columns:
            shared = self._count(f"SELECT {column} FROM old INTERSECT SELECT {column} FROM new")
            if shared:
                ranks[column] = (self._is_unique_id(column), shared)
        return sorted(ranks, key=lambda column: ranks[column], reverse=True)

    def _is_unique_id(self, column: str) -> bool:
        if column not in self._paths or not _is_named_like_an_id(self._paths[column]):
            return False
        return not self._count(f"SELECT 1 FROM new GROUP BY {column} HAVING count(*) > 1")

    def _count(self, query: str) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM ({query})").fetchone()[0])


def _is_named_like_an_id(path: FieldPath) -> bool:
    return bool(NAMED_LIKE_AN_ID.search(path[-1]))


def _plain_columns(
    columns: Mapping[str, pa.ChunkedArray], parents: FieldPath = ()
) -> dict[FieldPath, pa.ChunkedArray]:
    """A struct gives its fields. Lists and maps are left out, since they are no one's ids."""
    plain: dict[FieldPath, pa.ChunkedArray] = {}
    for name, column in columns.items():
        if pa.types.is_struct(column.type):
            fields = dict(zip(column.type.names, column.flatten(), strict=True))
            plain |= _plain_columns(fields, (*parents, name))
        elif not pa.types.is_nested(column.type):
            plain[(*parents, name)] = column
    return plain


def _comparable(column: pa.ChunkedArray) -> list[Any] | None:
    """As bytes or text, which stay the same through Parquet, and when an id changes its type."""
    if pa.types.is_timestamp(column.type) and column.type.unit == "s":  # which Parquet lacks
        column = column.cast(pa.timestamp("ms", column.type.tz), safe=False)
    for target in (pa.large_binary(), pa.large_string()):
        try:
            return list(column.cast(target).cast(pa.large_binary()).to_pylist())
        except pa.ArrowException:
            continue
    return None
