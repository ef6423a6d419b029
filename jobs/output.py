"""Keeps the output a mirror of the input: one row for each, and no answer ever lost."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.kept import KeptColumns, digest_table
from mmbatch.jobs.ledger import AnsweredRow, Ledger
from mmbatch.jobs.output_folder import OutputFolder
from mmbatch.jobs.parts import Footer, open_part, write_part
from mmbatch.models.errors import JobError

PART_ROWS = 25_000
PART_BYTES = 128 << 20


class Output:
    """The parts are the only record of progress, so a kill at any moment leaves a valid output."""

    def __init__(
        self, folder: OutputFolder, ledger: Ledger, kept: KeptColumns, settings: dict[str, Any]
    ) -> None:
        self._folder, self._ledger, self._kept, self._settings = folder, ledger, kept, settings
        self._pending: list[AnsweredRow] = []
        self._aside_is_stale = False

    def load_answers(self) -> None:
        """Tell the ledger what earlier runs answered. Refuses answers from other settings."""
        for path in self._folder.parts() + self._folder.parts_set_aside():
            with open_part(self._folder, path) as (footer, rows):
                if footer.answers:
                    self._refuse_changes(footer.settings)
                    self._ledger.learn(row[1:] for row in rows)

    def reconcile(self, overwrite: bool) -> None:
        """After the scan: leave the parts that are still right, and rewrite other known rows."""
        for path in self._folder.parts() + self._folder.parts_set_aside() if overwrite else ():
            self._folder.remove(path)
        for part in self._folder.parts():
            with open_part(self._folder, part) as (footer, stored):
                rows = list(stored)
            if not footer.answers:
                self._folder.remove(part)
            elif self._is_current(footer, rows):
                self._ledger.place(row[0] for row in rows)
            else:
                self._folder.set_aside(part)
                self._aside_is_stale = True
        for row in self._ledger.answered_but_not_placed():
            self._aside_is_stale |= row[2].error is None
            self.add(row)
        self.commit()

    def add(self, row: AnsweredRow) -> None:
        self._pending.append(row)
        count = len(self._pending)
        if count >= PART_ROWS or count * self._kept.bytes_per_row >= PART_BYTES:
            self.commit()

    def commit(self) -> bool:
        """Write the pending rows. False if there were none."""
        # Taken first: if this is interrupted, rows are answered again, but never written twice.
        rows, self._pending = sorted(self._pending, key=lambda row: row[0]), []
        for failed in (False, True):
            if group := [row for row in rows if (row[2].error is not None) == failed]:
                self._add_part(group)
        return bool(rows)

    def finish(self) -> None:
        self.commit()
        if not self._ledger.row_count:
            self._add_part([])
        if self._aside_is_stale:
            earlier = self._folder.parts_set_aside()
            self._write_aside(self._ledger.answers_without_a_row())
            for path in earlier:
                self._folder.remove(path)

    def _add_part(self, rows: list[AnsweredRow]) -> None:
        kept = self._kept.take([row[0] for row in rows])
        footer = Footer(self._settings, digest_table(kept), any(not row[2].error for row in rows))
        self._folder.add_part(partial(write_part, rows=rows, kept=kept, footer=footer))

    def _write_aside(self, answers: Iterable[AnsweredRow]) -> None:
        answers, footer = iter(answers), Footer(self._settings, "", answers=True)
        while rows := list(islice(answers, PART_ROWS)):
            self._folder.add_aside(partial(write_part, rows=rows, kept=pa.table({}), footer=footer))

    def _is_current(self, footer: Footer, rows: list[AnsweredRow]) -> bool:
        return all(self._ledger.awaits(*row[:2]) for row in rows) and footer.kept == digest_table(
            self._kept.take([row[0] for row in rows])
        )

    def _refuse_changes(self, earlier: dict[str, Any]) -> None:
        names = sorted(earlier.keys() | self._settings.keys())
        changes = [
            "  model: its weights, configuration or tokenizer differ"
            if name == "model"
            else f"  {name}: was {_shown(earlier, name)}, is now {_shown(self._settings, name)}"
            for name in names
            if earlier.get(name) != self._settings.get(name)
        ]
        if changes:
            lines = "\n".join(changes)
            raise JobError(
                f"The answers in {self._folder.shown} come from other settings:\n{lines}\n"
                "Choose another output, or pass --overwrite to discard them."
            )


def _shown(settings: dict[str, Any], name: str) -> str:
    return f"{settings[name]!r:.200}" if name in settings else "the default"
