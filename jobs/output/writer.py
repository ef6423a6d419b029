"""Keeps the output a mirror of the input: one row for each, and no answer ever lost."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.earlier_answers import load_answers
from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.output.kept import KeptColumns, digest_table
from mmbatch.jobs.output.ledger import AnsweredRow, Ledger
from mmbatch.jobs.output.parts import PLAIN, Footer, open_part, write_part
from mmbatch.pipeline.request import Answer, RequestHash

PART_ROWS = 25_000
PART_BYTES = 128 << 20
NO_ROW = -1
"""The row index of an answer that is set aside by itself."""


class Output:
    """The parts are the only record of progress, so a kill at any moment leaves a valid output."""

    def __init__(
        self,
        folder: OutputFolder,
        ledger: Ledger,
        kept: KeptColumns,
        settings: dict[str, Any],
        tasks: tuple[AnswerColumns, ...] = PLAIN,
    ) -> None:
        self._folder = folder
        self._ledger = ledger
        self._kept = kept
        self._settings = settings
        self._tasks = tasks
        self._pending: list[AnsweredRow] = []
        self._pending_bytes = 0.0
        self._early: dict[RequestHash, Answer] = {}
        self._aside_is_stale = False

    def load_answers(self) -> None:
        load_answers(self._folder, self._ledger, self._settings)

    def reconcile(self, overwrite: bool) -> None:
        """After the scan: leave the parts that are still right, and rewrite other known rows."""
        if overwrite:
            for path in self._folder.parts() + self._folder.parts_set_aside():
                self._folder.remove(path)
        for part in self._folder.parts():
            with open_part(self._folder, part) as (footer, stored):
                rows = list(stored)
            if not footer.answers:
                self._folder.remove(part)
            elif self._is_current(footer, rows):
                self._ledger.place(row.row_index for row in rows)
            else:
                self._folder.set_aside(part)
                self._aside_is_stale = True
        for row in self._ledger.answered_but_not_placed():
            if row.failure is None:
                self._aside_is_stale = True
            self.add(row)
        self.commit()

    def add(self, row: AnsweredRow) -> None:
        self._pending.append(row)
        self._pending_bytes += self._kept.bytes_per_row
        for request, answer in zip(row.requests, row.answers, strict=True):
            self._early.pop(request, None)
            self._pending_bytes += 4 * len(answer.details or b"")  # as Python floats
        if len(self._pending) >= PART_ROWS or self._pending_bytes >= PART_BYTES:
            self.commit()

    def add_early(self, request: RequestHash, answer: Answer) -> None:
        """An answer whose row still waits for other tasks. A commit sets it aside."""
        if not answer.error:
            self._early[request] = answer

    def commit(self) -> bool:
        """Write the pending rows. False if there were none."""
        # Taken first: if this is interrupted, rows are answered again, but never written twice.
        rows = sorted(self._pending, key=lambda row: row.row_index)
        early = self._early
        self._pending = []
        self._pending_bytes = 0.0
        self._early = {}
        succeeded = [row for row in rows if row.failure is None]
        failed = [row for row in rows if row.failure is not None]
        if succeeded:
            self._add_part(succeeded)
        if failed:
            self._add_part(failed)
        if early:
            self._aside_is_stale = True
        self._write_aside(early.items())
        return bool(rows or early)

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
        kept = self._kept.take([row.row_index for row in rows])
        has_answers = any(_has_answer(row) for row in rows)
        footer = Footer(self._settings, digest_table(kept), answers=has_answers, tasks=self._tasks)
        self._folder.add_part(partial(write_part, rows=rows, kept=kept, footer=footer))

    def _write_aside(self, answers: Iterable[tuple[RequestHash, Answer]]) -> None:
        rowless = (AnsweredRow(NO_ROW, [request], [answer]) for request, answer in answers)
        while rows := list(islice(rowless, PART_ROWS)):
            has_details = any(row.answers[0].details for row in rows)
            tasks = (AnswerColumns(form="packed"),) if has_details else PLAIN
            footer = Footer(self._settings, kept="", answers=True, tasks=tasks)
            self._folder.add_aside(partial(write_part, rows=rows, kept=pa.table({}), footer=footer))

    def _is_current(self, footer: Footer, rows: list[AnsweredRow]) -> bool:
        if footer.tasks != self._tasks:
            return False
        for row in rows:
            if row.failure or not self._ledger.awaits(row):
                return False
        kept = self._kept.take([row.row_index for row in rows])
        return footer.kept == digest_table(kept)


def _has_answer(row: AnsweredRow) -> bool:
    return any(not answer.error for answer in row.answers)
