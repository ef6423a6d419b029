"""Gives each file of an export a name of its own, before any is written."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mmbatch.jobs.export.names import stem_of
from mmbatch.pipeline.scratch import scratch_database


class Source(NamedTuple):
    """What one file of the export is about."""

    name: str  # of the media file
    number: str  # tells rows on one file apart
    ending: str

    def choices(self) -> list[str]:
        """From the usual name, to one that only this row has."""
        stem = stem_of(self.name)
        return [stem + self.ending, self.name + self.ending, f"{stem}.{self.number}{self.ending}"]


class Targets:
    """A source takes the first name that no other could take. So no order of rows matters."""

    def __init__(self, folder: Path, sources: Iterable[Source]) -> None:
        self._ignores_case = _ignores_case(folder)
        self._database = scratch_database(
            "CREATE TABLE wanted (name TEXT PRIMARY KEY, first INTEGER, any INTEGER) WITHOUT ROWID"
        )
        statement = """
            INSERT INTO wanted VALUES (?1, ?2, 1)
            ON CONFLICT DO UPDATE SET first = first + ?2, any = any + 1
        """
        for source in sources:
            keys = list(dict.fromkeys(map(self._key, source.choices())))
            self._database.executemany(statement, [(key, key == keys[0]) for key in keys])

    def name_for(self, source: Source) -> str | None:
        """None if even its last choice is another file's name."""
        for place, name in enumerate(source.choices()):
            query = "SELECT first, any FROM wanted WHERE name = ?"
            first, any_place = self._database.execute(query, (self._key(name),)).fetchone()
            if (any_place if place else first) == 1:
                return name
        return None

    def close(self) -> None:
        self._database.close()

    def _key(self, name: str) -> str:
        return name.casefold() if self._ignores_case else name


def _ignores_case(folder: Path) -> bool:
    """As a share from Windows or macOS does."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".mmbatch-", dir=folder) as file:
        return (folder / Path(file.name).name.upper()).exists()
