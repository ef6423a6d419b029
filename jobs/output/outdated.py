"""Holds the parts against the input: which are outdated, and which rows each is to hold."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.kept import KeptColumns, digest_table
from mmbatch.jobs.output.ledger import AnsweredRow, Ledger
from mmbatch.jobs.output.matching import OldRow, RowMatcher
from mmbatch.jobs.output.parts import Footer, schema_of_parts, stored_part


@dataclass
class Outdated:
    parts: list[str] = field(default_factory=list)
    other_schema: bool = False  # whether any of them has one


@dataclass(frozen=True)
class Comparison:
    folder: OutputFiles
    ledger: Ledger
    kept: KeptColumns
    tasks: tuple[AnswerColumns, ...]
    most_rows: int  # whose kept columns are in memory at once

    def run(self) -> Outdated:
        """Places in the ledger each input row that a part holds, in any form."""
        outdated = Outdated()
        no_rows = self.kept.take([])
        schema = schema_of_parts(no_rows, self.tasks)
        with closing(RowMatcher(_columns_of(no_rows))) as matcher:
            for name in self.folder.parts():
                with stored_part(self.folder, name) as part:
                    rows = list(part.rows())
                    if self._is_current(part.footer, rows):
                        self.ledger.place(name, rows)
                        continue
                    kept = part.kept(self.kept.schema.names)
                    outdated.other_schema |= not schema.equals(part.file.schema_arrow)
                self.ledger.note_errors(name, rows)
                matcher.add_old(len(outdated.parts), self._old_rows(part.footer, rows), kept)
                outdated.parts.append(name)
            if outdated.parts:
                self._assign_rows(matcher, outdated.parts)
        return outdated

    def _is_current(self, footer: Footer, rows: list[AnsweredRow]) -> bool:
        if footer.tasks != self.tasks or not 0 < len(rows) <= self.most_rows:
            return False
        for row in rows:
            if not self.ledger.awaits(row):
                return False
            for request, answer in zip(row.requests, row.answers, strict=True):
                if answer.error and self.ledger.has_answer(request):
                    return False
        kept = self.kept.take([row.row_index for row in rows])
        return footer.kept == digest_table(kept)

    def _old_rows(self, footer: Footer, rows: list[AnsweredRow]) -> list[OldRow]:
        """A row waits in the table for a second try or a new task. An edited one is a new row."""
        other_tasks = footer.tasks != self.tasks
        return [
            OldRow(row.row_index, row.requests, may_wait=other_tasks or row.failure is not None)
            for row in rows
        ]

    def _assign_rows(self, matcher: RowMatcher, parts: list[str]) -> None:
        not_placed = self.ledger.not_placed()
        while rows := dict(islice(not_placed, self.most_rows)):
            matcher.add_new(rows, _columns_of(self.kept.take(list(rows))))
        self.ledger.assign(
            (row_index, parts[number], may_wait) for row_index, number, may_wait in matcher.pairs()
        )


def _columns_of(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
