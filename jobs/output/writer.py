"""Keeps the output a mirror of the input: one row for each, and no answer ever lost."""

import logging
import math
from collections.abc import Collection
from typing import Any

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.answer_table import Unsaved
from mmbatch.jobs.output.aside import AsideFiles
from mmbatch.jobs.output.earlier_answers import load_answers, may_hold_answers
from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.merging import Capacity
from mmbatch.jobs.output.outdated import confirm_part, find_outdated
from mmbatch.jobs.output.parts import PLAIN
from mmbatch.jobs.output.placement import Placement
from mmbatch.jobs.output.signals import signals_held
from mmbatch.jobs.output.table import Table
from mmbatch.models.errors import RunError

PART_ROWS = 25_000
PART_BYTES = 128 << 20
COMMIT_FILL = 0.8
"""A commit is due at this share of a part, so that the answers still fit in one when it comes."""
logger = logging.getLogger("mmbatch")


class Output:
    """The parts are the only record of progress, so a kill at any moment leaves a valid output.

    A row stays in the part that first held it, and a part is replaced under its own name. So any
    mix of old and new parts has each row once, however slowly a reader goes through them.

    The table takes new rows only when it is sure that no old part holds an earlier form of them.
    Until then, a commit sets the answers aside.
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
        self._capacity = Capacity(PART_ROWS, PART_BYTES)
        self._unsaved = ledger.unsaved = Unsaved()
        self._placement = Placement(ledger)
        self._aside = AsideFiles(folder, ledger, settings, self._capacity)
        self._table = Table(
            folder, ledger, self._placement, kept, self._aside, settings, tasks, self._capacity
        )
        self._last_rows: dict[str, int] = {}  # of the old parts
        self._unconfirmed: list[tuple[float, str]] = []  # the same, with the lowest last
        self._behind: dict[str, None] = {}  # parts with rows that were tried again, oldest first
        self._orders_seen: int | None = None  # when a part was first confirmed or written
        self._input_rows = 0
        self._has_begun = False
        self._awaits_end_of_scan = False
        self._holds_old_answers = False  # that are to be overwritten

    @property
    def is_full(self) -> bool:
        """Whether so many answers wait in memory that a commit is due."""
        rows = len(self._unsaved.answers) // self._ledger.task_count
        return self._capacity.fill(rows, self._unsaved.size) >= COMMIT_FILL

    def load_answers(self, redone: Collection[str] = ()) -> None:
        """The `redone` tasks may have had other settings."""
        self._last_rows = load_answers(self._folder, self._ledger, self._settings, redone)

    def begin(self, overwrite: bool) -> None:
        """When the job is accepted. Nothing is written before this."""
        self._folder.confirm_lock()
        self._holds_old_answers = overwrite and may_hold_answers(self._folder)
        self._awaits_end_of_scan = self._folder.awaits_adoption()
        parts = [(self._last_rows.get(part, math.inf), part) for part in self._folder.parts()]
        self._unconfirmed = sorted(parts, reverse=True)
        self._has_begun = True

    def commit(self) -> bool:
        """Writes what has come since the last time. False if there was nothing."""
        if not self._has_begun:
            return False
        had_answers = bool(self._unsaved.answers)
        if self._holds_old_answers:
            if not had_answers:
                return False
            self._overwrite()
        self._confirm_scanned_parts()
        rows_written = 0
        if not (self._unconfirmed or self._awaits_end_of_scan):
            try:
                rows_written = self._write_ready_rows()
            except RunError:
                self._set_aside_unsaved()  # without their kept columns, they may still fit
                raise
        self._set_aside_unsaved()
        # One retried row may cost a whole part, so a commit rewrites only a few.
        rows_rewritten = 0
        while self._behind and rows_rewritten < PART_ROWS:
            rows_rewritten += self._catch_up()
        return had_answers or rows_written + rows_rewritten > 0

    def end_scan(self, input_rows: int) -> bool:
        """Replaces the parts that are outdated, and commits. `input_rows` counts every shard's."""
        self._input_rows = input_rows
        if not self._holds_old_answers:
            self._reconcile()
        return self.commit()

    def flush(self) -> None:
        """The last commit, after which every answer is saved."""
        self.commit()
        while self._behind:
            self._catch_up()

    def finish(self) -> None:
        """When every row has its answer."""
        self.flush()
        if self._holds_old_answers and not may_hold_answers(self._folder):
            self._holds_old_answers = False  # another shard has overwritten them
            self._reconcile()
            self.flush()
        if self._holds_old_answers:
            self._spare_old_answers()
        else:
            self._aside.tidy()
            self._table.merge_small_parts()
        if not self._ledger.row_count and not self._table.current:
            self._table.add_empty_part()

    def _confirm_scanned_parts(self) -> None:
        """Where rows were only appended to the input, this opens the table during the scan."""
        while self._unconfirmed and self._ledger.row_count and not self._awaits_end_of_scan:
            last_row, part = self._unconfirmed[-1]
            if last_row > self._ledger.last_row:
                return
            self._note_orders()
            with signals_held():
                if confirm_part(self._table, part):
                    self._unconfirmed.pop()
                else:
                    self._awaits_end_of_scan = True

    def _reconcile(self) -> None:
        self._awaits_end_of_scan = True  # in case this is cut short
        self._folder.adopt(self._placement.are_own, self._input_rows)
        self._replace_outdated_parts()
        self._unconfirmed = []
        self._awaits_end_of_scan = False

    def _note_orders(self) -> None:
        if self._orders_seen is None:
            self._orders_seen = self._kept.orders_seen

    def _replace_outdated_parts(self) -> None:
        if self._orders_seen not in (None, self._kept.orders_seen):
            # Later rows have brought ordered categories, which every part has to list.
            self.flush()
            self._table.forget()
        outdated = find_outdated(self._table)
        if not outdated.parts:
            return
        self._set_aside_unsaved()  # the rewrite may be long
        if outdated.other_schema:
            self._table.replace_at_once(outdated.parts)
        else:
            for part in outdated.parts:
                self._table.replace(part)

    def _write_ready_rows(self) -> int:
        """Returns their number."""
        if not self._ledger.ready_count:
            return 0
        self._note_orders()
        with signals_held():
            self._behind.update(dict.fromkeys(self._placement.parts_behind()))
        row_count = 0
        while self._ledger.ready_count:
            with signals_held():
                rows = self._table.add_ready_rows()
                self._unsaved.drop(rows.requests)
            row_count += len(rows)
        return row_count

    def _set_aside_unsaved(self) -> None:
        if self._unsaved.answers:
            with signals_held():
                self._aside.add(self._unsaved.answers)
                self._unsaved.clear()
            self._aside.merge()

    def _catch_up(self) -> int:
        """Rewrites the part that has been behind for longest. Returns its number of rows."""
        with signals_held():
            part = next(iter(self._behind))
            del self._behind[part]
            return self._table.replace(part)

    def _overwrite(self) -> None:
        """The first new answers are written before the old ones go, in case that fails."""
        with signals_held():
            first = self._folder.stage(self._aside.writer(self._unsaved.answers))
            self._folder.discard()
            self._holds_old_answers = False
            self._awaits_end_of_scan = False
            self._unconfirmed = []
            self._folder.publish(first, self._folder.new_aside_name())

    def _spare_old_answers(self) -> None:
        """They were to be overwritten, but the run has ended without any answer."""
        if self._ledger.row_count:
            outcome = "Every row failed, so %s still holds its earlier rows and answers."
        else:
            cause = "This shard has no rows" if self._input_rows else "The input is empty"
            outcome = f"{cause}, so the earlier answers in %s are only set aside."
            self._folder.adopt(self._placement.are_own, self._input_rows)
            for part in self._folder.parts():
                try:
                    self._folder.set_aside(part)
                except RunError:
                    if self._folder.exists(part):  # else another shard has overwritten it
                        raise
        logger.warning(f"Nothing was overwritten. {outcome}", self._folder.shown)
