"""Keeps the output a mirror of the input: one row for each, and no answer ever lost."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.earlier_answers import load_answers, may_hold_answers
from mmbatch.jobs.output.folder import OutputFolder, Writer, new_aside_name, new_part_name
from mmbatch.jobs.output.kept import KeptColumns, digest_table
from mmbatch.jobs.output.ledger import AnsweredRow, Ledger
from mmbatch.jobs.output.outdated import Comparison
from mmbatch.jobs.output.parts import PLAIN, Footer, stored_part, write_part
from mmbatch.jobs.output.signals import signals_held
from mmbatch.pipeline.request import Answer, RequestHash

PART_ROWS = 25_000
PART_BYTES = 128 << 20
MOST_GROWTH = 2
"""A part is split when its rows have grown to this many times PART_BYTES."""
NO_ROW = -1
"""The row index of an answer that is set aside by itself."""
logger = logging.getLogger("mmbatch")


class Output:
    """The parts are the only record of progress, so a kill at any moment leaves a valid output.

    A row stays in the part that first held it, and a part is replaced under its own name. So any
    mix of old and new parts has each row once, however slowly a reader goes through them.
    """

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
        self._early_bytes = 0
        self._behind: dict[str, None] = {}  # parts with rows that were tried again, oldest first
        self._aside_is_stale = False
        self._holds_old_answers = False  # that are to be overwritten

    @property
    def is_full(self) -> bool:
        """Whether so many answers wait in memory that a commit is due."""
        return len(self._early) >= PART_ROWS or self._early_bytes >= PART_BYTES

    def load_answers(self) -> None:
        load_answers(self._folder, self._ledger, self._settings)

    def reconcile(self, overwrite: bool) -> None:
        """After the scan: replace the parts that are outdated, and write the other known rows."""
        self._folder.confirm_lock()
        if overwrite and may_hold_answers(self._folder):
            self._holds_old_answers = True
            return
        most_rows = self._most_rows()
        outdated = Comparison(self._folder, self._ledger, self._kept, self._tasks, most_rows).run()
        if outdated.parts:
            self._aside_is_stale = True
        if outdated.other_schema:
            self._replace_at_once(outdated.parts)
        else:
            for part in outdated.parts:
                self._replace(part)
        # Only now is it sure that no part has an earlier form of these rows.
        for row in self._ledger.answered_but_not_placed():
            if row.failure is None:
                self._aside_is_stale = True
            self._add_new(row)
        self.commit()

    def add(self, row: AnsweredRow) -> None:
        """A row that this run has completed. Each of its new answers has been to `add_early`."""
        if self._holds_old_answers:
            return  # the ledger has it
        part = self._ledger.part_of(row.row_index)
        if part is None:
            self._add_new(row)
        elif self._ledger.is_news_to(part, row):
            self._behind[part] = None

    def add_early(self, request: RequestHash, answer: Answer) -> None:
        """An answer that is in no part yet. Unless its row is written, a commit sets it aside."""
        if not answer.error:
            self._early[request] = answer
            self._early_bytes += _details_size(answer)

    def commit(self) -> bool:
        """Write what has come since the last time. False if there was nothing."""
        if self._holds_old_answers:
            if not self._early:
                return False
            self._overwrite()
            return True
        had_news = bool(self._pending or self._early or self._behind)
        self._write_pending()
        # One retried row may cost a whole part, so a commit rewrites only a few.
        rows_written = 0
        while self._behind and rows_written < PART_ROWS:
            rows_written += self._catch_up()
        return had_news

    def flush(self) -> None:
        """The last commit, after which every finished row is in the table."""
        self.commit()
        while self._behind:
            self._catch_up()

    def finish(self) -> None:
        self.flush()
        if self._holds_old_answers:
            self._spare_old_answers()
        if not self._ledger.row_count:
            self._folder.add_part(self._part_writer([]))
        if self._aside_is_stale:
            earlier = self._folder.parts_set_aside()
            self._write_aside(self._ledger.answers_without_a_row())
            for path in earlier:
                self._folder.remove(path)

    def _add_new(self, row: AnsweredRow) -> None:
        self._pending.append(row)
        self._pending_bytes += self._size_of(row)
        if len(self._pending) >= PART_ROWS or self._pending_bytes >= PART_BYTES:
            self._write_pending()

    def _write_pending(self) -> None:
        with signals_held():
            # Taken first: if this fails, rows are answered again, but never written twice.
            rows = sorted(self._pending, key=lambda row: row.row_index)
            early = self._early
            self._pending = []
            self._pending_bytes = 0.0
            self._early = {}
            self._early_bytes = 0
            succeeded = [row for row in rows if row.failure is None]
            failed = [row for row in rows if row.failure is not None]
            if succeeded:
                self._folder.add_part(self._part_writer(succeeded))
            if failed:
                self._folder.add_part(self._part_writer(failed))
            for row in rows:
                for request in row.requests:
                    early.pop(request, None)
            if early:
                self._aside_is_stale = True
            self._write_aside(early.items())

    def _overwrite(self) -> None:
        """The first new answers are written before the old ones go, in case that fails."""
        with signals_held():
            first = self._folder.stage(next(self._aside_writers(self._early.items())))
            self._folder.discard()
            self._holds_old_answers = False
            self._aside_is_stale = True
            self._folder.publish(first, new_aside_name())
            for row in self._ledger.answered_but_not_placed():
                self._add_new(row)
            self._write_pending()

    def _spare_old_answers(self) -> None:
        """They were to be overwritten, but the run has ended without any answer."""
        if self._ledger.row_count:
            outcome = "Every row failed, so %s still holds its earlier rows and answers."
        else:
            outcome = "The input is empty, so the earlier answers in %s are only set aside."
            for part in self._folder.parts():
                self._folder.set_aside(part)
        logger.warning(f"Nothing was overwritten. {outcome}", self._folder.shown)

    def _catch_up(self) -> int:
        """Rewrites the part that has been behind for longest. Returns its number of rows."""
        with signals_held():
            part = next(iter(self._behind))
            del self._behind[part]
            return self._replace(part)

    def _replace(self, part: str) -> int:
        """Returns the number of rows written."""
        row_count = 0
        with signals_held():
            for name, rows in self._successors(part):
                self._folder.replace(name, self._part_writer(rows))
                row_count += len(rows)
            if not row_count:
                self._retire(part)
        return row_count

    def _replace_at_once(self, parts: list[str]) -> None:
        """Parts of two schemas are no table, so all are written before the first is swapped."""
        staged = {}
        try:
            for part in parts:
                for name, rows in self._successors(part):
                    staged[name] = self._folder.stage(self._part_writer(rows))
            with signals_held():
                for part in parts:
                    if part not in staged:
                        self._retire(part)
                for name, file in staged.items():
                    self._folder.publish(file, name)
        finally:
            self._folder.drop_staged()

    def _successors(self, part: str) -> Iterator[tuple[str, list[AnsweredRow]]]:
        """The name and rows of what replaces a part: itself, and new parts if it has grown.

        It first sets aside the answers that the part will no longer hold.
        """
        rows = self._first_rows_in(part)
        if rows:
            self._set_aside_all_but(rows, part)
        while rows:
            self._ledger.note_errors(part, rows)
            yield part, rows
            next_part = new_part_name()
            self._ledger.hand_over(part, next_part, after_row=rows[-1].row_index)
            part = next_part
            rows = self._first_rows_in(part)

    def _first_rows_in(self, part: str) -> list[AnsweredRow]:
        """As many as fit."""
        rows = []
        size = 0.0
        for row in islice(self._ledger.rows_in(part), self._most_rows()):
            rows.append(row)
            size += self._size_of(row)
            if size >= MOST_GROWTH * PART_BYTES:
                break
        return rows

    def _set_aside_all_but(self, staying: list[AnsweredRow], part: str) -> None:
        with stored_part(self._folder, part) as stored:
            leaving = stored.requests()
        for row in staying:
            leaving.difference_update(row.requests)
        self._write_aside(self._ledger.answers_to(leaving))

    def _retire(self, part: str) -> None:
        with stored_part(self._folder, part) as stored:
            has_answers = stored.footer.answers
        if has_answers:
            self._folder.set_aside(part)
        else:
            self._folder.remove(part)

    def _most_rows(self) -> int:
        """In a part that is rewritten."""
        fitting = MOST_GROWTH * PART_BYTES / max(self._kept.bytes_per_row, 1)
        return min(PART_ROWS, math.ceil(fitting))

    def _size_of(self, row: AnsweredRow) -> float:
        return self._kept.bytes_per_row + sum(map(_details_size, row.answers))

    def _part_writer(self, rows: list[AnsweredRow]) -> Writer:
        kept = self._kept.take([row.row_index for row in rows])
        has_answers = any(_has_answer(row) for row in rows)
        footer = Footer(self._settings, digest_table(kept), answers=has_answers, tasks=self._tasks)
        return partial(write_part, rows=rows, kept=kept, footer=footer)

    def _write_aside(self, answers: Iterable[tuple[RequestHash, Answer]]) -> None:
        for write in self._aside_writers(answers):
            self._folder.add_aside(write)

    def _aside_writers(self, answers: Iterable[tuple[RequestHash, Answer]]) -> Iterator[Writer]:
        rowless = (AnsweredRow(NO_ROW, [request], [answer]) for request, answer in answers)
        while rows := list(islice(rowless, PART_ROWS)):
            details: set[str] = set()
            for row in rows:
                details.update(row.answers[0].unpacked_details())
            packed = AnswerColumns(form="packed", reasoning="reasoning" in details)
            tasks = (packed,) if details else PLAIN
            footer = Footer(self._settings, kept="", answers=True, tasks=tasks)
            yield partial(write_part, rows=rows, kept=pa.table({}), footer=footer)


def _details_size(answer: Answer) -> int:
    return 4 * len(answer.details or b"")  # as Python floats


def _has_answer(row: AnsweredRow) -> bool:
    return any(not answer.error for answer in row.answers)
