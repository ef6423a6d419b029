"""Tables that may outgrow memory, in a temporary file that vanishes with the process."""

import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from mmbatch.models.errors import RunError, cause_of

CACHE_KIB = 8 * 1024
STATEMENT_ROWS = (256, 64, 16, 4, 1)  # few sizes, since each is compiled once and then cached


def scratch_database(schema: str, page_bytes: int = 8192) -> sqlite3.Connection:
    """A private SQLite database under TMPDIR. Its user serialises access between threads.

    Small pages suit a table of hashes, where nearly every access reads another page.
    """
    database = sqlite3.connect("", check_same_thread=False, isolation_level=None)
    database.executescript(
        f"""
        PRAGMA page_size = {page_bytes}; PRAGMA cache_size = -{CACHE_KIB};
        PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
        {schema}; BEGIN;
        """
    )
    return database


def execute_for_rows(
    database: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]
) -> None:
    """Runs a statement in which `{rows}` stands for a VALUES list, on many rows at a time.

    `executemany` gives up the interpreter's lock at each row, and then waits for other threads.
    """
    done = 0
    for count in STATEMENT_ROWS:
        while len(rows) - done >= count:
            one_row = "(" + ",".join("?" * len(rows[0])) + ")"
            values = "VALUES " + ",".join([one_row] * count)
            cells = list(chain.from_iterable(rows[done : done + count]))
            database.execute(statement.format(rows=values), cells)
            done += count


def select_columns(
    database: sqlite3.Connection, columns: Sequence[str], source: str, *values: object
) -> list[list[Any]]:
    """A list for each column, of numbers or text. They come in one step, not one for each row.

    `source` is what follows FROM. A LIMIT must stand in a subquery.
    """
    arrays = ", ".join(f"json_group_array({column})" for column in columns)
    texts = database.execute(f"SELECT {arrays} FROM {source}", values).fetchone()
    return [json.loads(text) for text in texts]


@contextmanager
def scratch_errors_explained() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(
            f"{cause_of(error)}. If the disk under {tempfile.tempdir or 'TMPDIR'} is full, "
            "free some space, or point TMPDIR at another."
        ) from error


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

    def close(self) -> None:
        self._database.close()
