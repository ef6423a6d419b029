"""Changes the parts of the table: adds new ones, replaces outdated ones, and merges small ones."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.answer_table import ANSWERS_A_QUERY, AnsweredRows, size_of
from mmbatch.jobs.output.aside import AsideFiles
from mmbatch.jobs.output.folder import OutputFolder, Writer
from mmbatch.jobs.output.kept import KeptColumns, digest_table
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.merging import Capacity, file_to_extend, files_to_merge
from mmbatch.jobs.output.parts import Footer, answer_table, own_columns, stored_part, write_part
from mmbatch.jobs.output.placement import Placement
from mmbatch.jobs.output.signals import signals_held

MOST_GROWTH = 2
"""A part is split when its rows have grown to this many times the bytes of a full one."""


class CurrentPart(NamedTuple):
    fill: float
    lacks_answers: bool  # such parts are kept apart from the others, since they are rewritten


class _Content(NamedTuple):
    answers: pa.Table  # all columns but the kept ones
    has_answers: bool
    caps: set[int]  # the lower `max_tokens` under which some were given


@dataclass
class Table:
    """No change lets a row stand in two parts, and none drops an answer that is not set aside."""

    folder: OutputFolder
    ledger: Ledger
    placement: Placement
    kept: KeptColumns
    aside: AsideFiles
    settings: dict[str, Any]
    tasks: tuple[AnswerColumns, ...]
    capacity: Capacity
    current: dict[str, CurrentPart] = field(default_factory=dict)  # parts that agree with the input

    @property
    def most_rows(self) -> int:
        """In a part that is rewritten."""
        fitting = MOST_GROWTH * self.capacity.size / max(self.kept.bytes_per_row, 1)
        return min(self.capacity.rows, math.ceil(fitting))

    def kept_of(self, row_keys: list[int]) -> pa.Table:
        return self.kept.take(self.ledger.row_columns.row_indices(row_keys))

    def add_ready_rows(self) -> AnsweredRows:
        """Writes and returns as many as fit in a part. Failed rows get a part of their own."""
        rows = self._fitting(self.placement.next_ready(self.capacity.rows), self.capacity.size)
        # Taken first: if this fails, rows are written by the next run, but never twice.
        self.placement.drop_ready(rows.row_keys[-1])
        failed = {position // rows.task_count for position in rows.errors()}
        if not failed:
            self._add(rows, have_failed=False)
            return rows
        succeeded = [row for row in range(len(rows)) if row not in failed]
        if succeeded:
            self._add(rows.select(succeeded), have_failed=False)
        self._add(rows.select(sorted(failed)), have_failed=True)
        return rows

    def add_empty_part(self) -> None:
        self.folder.add_part(self._writer(self._content_of(self.placement.rows([]))))

    def forget(self) -> None:
        """Every part is then held against the input again."""
        self.current.clear()
        self.placement.forget()

    def replace(self, part: str) -> int:
        """Returns the number of rows written."""
        row_count = 0
        with signals_held():
            for name, count, write in self._successors(part):
                self.folder.replace(name, write)
                row_count += count
            if not row_count:
                self.folder.remove(part)
        return row_count

    def replace_at_once(self, parts: list[str]) -> None:
        """Parts of two schemas are no table, so all are written before the first is swapped."""
        staged = {}
        try:
            for part in parts:
                for name, _, write in self._successors(part):
                    staged[name] = self.folder.stage(write)
            with signals_held():
                for part in parts:
                    if part not in staged:
                        self.folder.remove(part)
                for name, file in staged.items():
                    self.folder.publish(file, name)
        finally:
            self.folder.drop_staged()

    def merge_small_parts(self) -> None:
        """Commits leave few. Many come from deleted rows, a change of N, or the first release."""
        for lacks_answers in (False, True):
            while parts := files_to_merge(self._fills(lacks_answers=lacks_answers)):
                self._merge(parts)

    def _add(self, rows: AnsweredRows, *, have_failed: bool) -> None:
        """Extending a small part is one atomic step, which a later merge could not be."""
        content = self._content_of(rows)
        fill = self._fill(content)
        name = file_to_extend(self._fills(lacks_answers=have_failed), fill)
        if name:
            content = self._joined([content, self._stored_content(name)])
        else:
            name = self.folder.new_part_name()
        self.folder.replace(name, self._writer(content))
        self.placement.place(rows.row_keys, name if have_failed else None)
        self.current[name] = CurrentPart(self._fill(content), lacks_answers=have_failed)

    def _merge(self, parts: list[str]) -> None:
        """No filesystem swaps several files at once, so for a moment these rows are only set aside.

        The new part has a new name. A reader that has listed the old ones then fails, where under
        one of their names it would get rows twice.
        """
        content = self._joined([self._stored_content(part) for part in parts])
        waiting = self.folder.new_aside_name()
        merged = self.folder.new_part_name()
        with signals_held():
            self.folder.replace(waiting, self._writer(content))
            for part in parts:
                self.folder.remove(part)
            self.folder.publish(waiting, merged)
        self.current[merged] = self.current[parts[0]]._replace(fill=self._fill(content))
        for part in parts:
            del self.current[part]

    def _successors(self, part: str) -> Iterator[tuple[str, int, Writer]]:
        """The name and row count of what replaces a part: itself, and new ones if it has grown.

        It first sets aside the answers that the part will no longer hold.
        """
        self.ledger.earlier.copy(part)
        self.current.pop(part, None)
        rows = self._first_rows_in(part)
        staying = self.placement.formers_answered(rows.row_keys)
        for request, answer in zip(rows.requests, rows.answers, strict=True):
            if not answer.error:
                staying.add(request)
        self.aside.add_from(part, staying)
        while rows:
            errors = rows.errors()
            shows_formers = self.placement.note_shown(rows.row_keys, errors)
            caps = self.ledger.earlier_max_tokens if shows_formers else set()
            content = self._content_of(rows, caps)
            self.current[part] = CurrentPart(self._fill(content), bool(errors) or shows_formers)
            yield part, len(rows), self._writer(content)
            next_part = self.folder.new_part_name()
            self.placement.hand_over(part, next_part, after_row=rows.row_keys[-1])
            part = next_part
            rows = self._first_rows_in(part)

    def _first_rows_in(self, part: str) -> AnsweredRows:
        row_keys = self.placement.rows_in(part, self.most_rows)
        return self._fitting(row_keys, MOST_GROWTH * self.capacity.size)

    def _fitting(self, row_keys: list[int], most_bytes: int) -> AnsweredRows:
        """The first of these rows, up to the one that fills a part."""
        rows = AnsweredRows(self.ledger.task_count)
        room = float(most_bytes)
        step = ANSWERS_A_QUERY
        while room > 0 and len(rows) < len(row_keys):
            some = self.placement.rows(row_keys[len(rows) : len(rows) + step])
            size = size_of(some.answers) + len(some) * self.kept.bytes_per_row
            if size > room and len(some) > 1:
                step = len(some) // 2
            else:
                rows.extend(some)
                room -= size
        return rows

    def _fills(self, *, lacks_answers: bool) -> dict[str, float]:
        parts = self.current.items()
        return {name: part.fill for name, part in parts if part.lacks_answers == lacks_answers}

    def _fill(self, content: _Content) -> float:
        row_count = len(content.answers)
        size = content.answers.nbytes + row_count * self.kept.bytes_per_row
        return self.capacity.for_merging.fill(row_count, size)

    def _content_of(self, rows: AnsweredRows, caps: Collection[int] = ()) -> _Content:
        has_answers = any(not answer.error for answer in rows.answers)
        return _Content(
            answer_table(rows, self.tasks, self.ledger.row_columns), has_answers, set(caps)
        )

    def _stored_content(self, part: str) -> _Content:
        """Of a part that is about to be replaced or removed."""
        self.ledger.earlier.copy(part)
        with stored_part(self.folder, part) as stored:
            answers = stored.columns(own_columns(self.tasks, self.ledger.row_columns))
            return _Content(answers, stored.footer.answers, set(stored.footer.earlier_max_tokens))

    def _writer(self, content: _Content) -> Writer:
        answers, has_answers, caps = content
        kept = self.kept.take(answers["row_index"].to_pylist())
        rows = self.ledger.row_columns
        footer = Footer(
            self.settings, digest_table(kept), has_answers, self.tasks, sorted(caps), rows
        )
        return partial(write_part, answers=answers, kept=kept, footer=footer)

    def _joined(self, contents: list[_Content]) -> _Content:
        schema = contents[0].answers.schema  # Parquet gives the fields of lists other names
        answers = pa.concat_tables(content.answers.cast(schema) for content in contents)
        has_answers = any(content.has_answers for content in contents)
        caps = set().union(*(content.caps for content in contents))
        return _Content(self.ledger.row_columns.in_order(answers), has_answers, caps)
