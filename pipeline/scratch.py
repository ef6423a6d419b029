"""Tables that may outgrow memory, in a temporary file that vanishes with the process."""

import sqlite3

CACHE_KIB = 16 * 1024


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
