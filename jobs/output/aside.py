"""Answers that no part of the table holds: their row has left the input, or is not written yet."""

import json
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.answer_table import FAILED, HASH_AT_KEY, AnsweredRows
from mmbatch.jobs.output.earlier_answers import earlier_max_tokens
from mmbatch.jobs.output.folder import OutputFolder, Writer
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.merging import Capacity, files_to_merge
from mmbatch.jobs.output.parts import PLAIN, Footer, answer_table, stored_part, write_part
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import select_columns

NO_ROW = -1
"""The row index of an answer that is set aside by itself."""


class AsideFiles:
    """An answer may lie in several files. So a new one is written before an old one is removed."""

    def __init__(
        self, folder: OutputFolder, ledger: Ledger, settings: dict[str, Any], capacity: Capacity
    ) -> None:
        self._folder = folder
        self._ledger = ledger
        self._database = ledger.database
        self._settings = settings
        self._capacity = capacity
        self._fills: dict[str, float] = {}
        self._has_grown = False

    def add(self, answers: Mapping[RequestHash, Answer], caps: Collection[int] = ()) -> None:
        """`caps` are the lower `max_tokens` under which some of them may have been given."""
        pairs = list(answers.items())
        for start in range(0, len(pairs), self._capacity.rows):
            some = dict(pairs[start : start + self._capacity.rows])
            self._folder.add_aside(self.writer(some, caps))
            self._has_grown = True

    def writer(self, answers: Mapping[RequestHash, Answer], caps: Collection[int] = ()) -> Writer:
        rows = AnsweredRows(1, [NO_ROW] * len(answers), list(answers), list(answers.values()))
        details: set[str] = set()
        for answer in rows.answers:
            if answer.details:
                details.update(answer.unpacked_details())
        packed = AnswerColumns(form="packed", reasoning="reasoning" in details)
        tasks = (packed,) if details else PLAIN
        footer = Footer(self._settings, "", True, tasks, earlier_max_tokens=sorted(caps))
        table = answer_table(rows, tasks)
        return partial(write_part, answers=table, kept=pa.table({}), footer=footer)

    def add_from(self, name: str, staying: Collection[bytes]) -> None:
        """The answers of a part that is about to be replaced or removed, but for these requests."""
        self.add(*self._answers_in(name, staying))

    def merge(self) -> None:
        while self._has_grown:
            self._has_grown = False
            self._rewrite(files_to_merge(self._current_fills()), drop_used=False)

    def tidy(self) -> None:
        """When every row is in the table: drops the answers that are there too, where many are."""
        names = self._folder.parts_set_aside()
        if not names:
            return
        self._database.execute("CREATE TABLE aside (request BLOB, file INTEGER)")
        due = set()
        for number, name in enumerate(names):
            with stored_part(self._folder, name) as part:
                outcomes = part.outcomes()
                # A whole part has kept values, and other settings would refuse a later job.
                if part.footer.kept or part.footer.settings != self._settings:
                    due.add(number)
            self._database.execute(
                f"INSERT INTO aside SELECT {HASH_AT_KEY}, value FROM json_each(?1)",
                (json.dumps([number] * len(outcomes.failed)), outcomes.hashes),
            )
        self._note_used()
        query = "SELECT file FROM aside GROUP BY file HAVING 2 * sum(request IN used) >= count(*)"
        due.update(number for (number,) in self._database.execute(query))
        for number in sorted(due):
            self._rewrite([names[number]], drop_used=True)
        self._has_grown = True
        self.merge()

    def _note_used(self) -> None:
        """The requests set aside to which the table has an answer, or a better one.

        The hashes of a cascade's stages differ from their request's in the first byte alone.
        """
        self._database.execute("CREATE TABLE used (request BLOB PRIMARY KEY) WITHOUT ROWID")
        succeeded = f"answer AND NOT answer & {FAILED}"
        self._database.execute(
            f"""
            INSERT OR IGNORE INTO used SELECT request FROM aside WHERE substr(request, 2) IN (
                SELECT substr(request, 2) AS tail FROM (
                    SELECT request FROM slots WHERE {succeeded} UNION ALL
                    SELECT former FROM formers CROSS JOIN slots USING (slot) WHERE {succeeded}
                ) WHERE tail IN (SELECT substr(request, 2) FROM aside)
            )
            """
        )

    def _rewrite(self, names: list[str], *, drop_used: bool) -> None:
        answers: dict[RequestHash, Answer] = {}
        caps: set[int] = set()
        for name in names:
            own_answers, own_caps = self._answers_in(name, self._used(name) if drop_used else ())
            answers |= own_answers
            caps |= own_caps
        self.add(answers, caps)
        for name in names:
            self._ledger.earlier.copy(name)
            self._folder.remove(name)

    def _used(self, name: str) -> set[bytes]:
        with stored_part(self._folder, name) as part:
            outcomes = part.outcomes()
        source = f"json_each(?1) CROSS JOIN used ON request = {HASH_AT_KEY}"
        positions = json.dumps([0] * len(outcomes.failed))
        (used,) = select_columns(
            self._database, ["hex(request)"], source, positions, outcomes.hashes
        )
        return set(map(bytes.fromhex, used))

    def _answers_in(
        self, name: str, but: Collection[bytes]
    ) -> tuple[dict[RequestHash, Answer], set[int]]:
        """With the lower `max_tokens` under which they may have been given."""
        with stored_part(self._folder, name) as part:
            outcomes = part.outcomes()
            requests = outcomes.requests()
            succeeded = np.flatnonzero(~outcomes.failed).tolist()
            answers = dict(part.answers_at([at for at in succeeded if requests[at] not in but]))
            return answers, earlier_max_tokens(part.footer, self._settings) if answers else set()

    def _current_fills(self) -> dict[str, float]:
        fills = {}
        for name in self._folder.parts_set_aside():
            if name not in self._fills:
                with stored_part(self._folder, name) as part:
                    count = part.file.metadata.num_rows * len(part.footer.tasks)
                    self._fills[name] = self._capacity.for_merging.fill(count, part.size)
            fills[name] = self._fills[name]
        self._fills = fills
        return fills
