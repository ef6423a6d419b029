"""Which requests each output row makes, and which of them have their answers."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mmbatch.jobs.output.answer_index import AnswerIndex
from mmbatch.jobs.output.answer_table import (
    CUT_OFF,
    FAILED,
    NO_ANSWER,
    PREFIX_AT_KEY,
    AnswerTable,
    Unsaved,
    answer_id,
)
from mmbatch.jobs.output.row_columns import WHOLE_ROWS, RowColumns
from mmbatch.jobs.spec.each import Excerpt
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database, select_columns

SLOTS_A_QUERY = 4096


class Finished(NamedTuple):
    """The rows that one call has completed."""

    answered: int
    failures: list[Answer]  # the first of each row that failed
    prompt_tokens: int  # of this run's answers, for each slot that has now got one


class Intake(NamedTuple):
    waiting: list[int]  # the positions that have no answer yet
    new: list[int]  # those of them whose request no earlier position has made
    reused: int  # rows that earlier runs have wholly answered
    finished: Finished  # rows that failed in the scan, or repeat what this run has answered


class Ledger:
    """Scratch state of one run, rebuilt from the input and the output's parts every time.

    A slot is one task of one row, and its number is `row_key * tasks + task`. A position is a
    slot's place in one call's lists, which go row by row. Only `lacking` and `earlier` are for
    other threads.

    A *deferred* slot needs other answers of its row. Until `resolve`, its request is a stand-in.
    """

    def __init__(self, tasks: int = 1, row_columns: RowColumns = WHOLE_ROWS) -> None:
        self.row_columns = row_columns
        self.task_count = tasks
        self.row_count = 0
        self.last_row = -1
        self.ready_count = 0
        self.earlier = AnswerIndex()
        self.earlier_max_tokens: set[int] = set()
        self.unsaved: Unsaved | None = None  # an output sets it, and empties it
        self.database = scratch_database(
            """
            CREATE TABLE slots (slot INTEGER PRIMARY KEY, request BLOB, answer INTEGER);
            -- A slot's request under a lower max_tokens, and the answer to that.
            CREATE TABLE formers (slot INTEGER PRIMARY KEY, former BLOB, former_answer INTEGER);
            -- The first slot to make each request, and the later ones that wait for its answer.
            CREATE TABLE asked (request BLOB PRIMARY KEY, first INTEGER) WITHOUT ROWID;
            CREATE TABLE repeats (slot INTEGER PRIMARY KEY, first INTEGER);
            CREATE INDEX repeats_by_first ON repeats (first);
            -- Rows that have got an answer, until their deferred slots have been looked at.
            CREATE TABLE advanced (row_key INTEGER PRIMARY KEY);
            -- Rows with an answer for each task, until the output has dealt with them.
            CREATE TABLE ready (row_key INTEGER PRIMARY KEY);
            CREATE TABLE excerpts (row_key INTEGER PRIMARY KEY, page, start, stop);
            -- By the slots that the input's rows would have without `each`.
            CREATE TABLE labels (slot INTEGER PRIMARY KEY, label TEXT)
            """,
            page_bytes=2048,
        )
        self._answers = AnswerTable(self.database)
        self._answer_count = 0
        self._label_count = 0
        self._cut_off_count = 0
        self._has_deferred = False

    def lacking(self, requests: Sequence[RequestHash], row_hashes: Sequence[bytes]) -> list[int]:
        """The positions for which no earlier run has left an answer that can be reused."""
        found = self.earlier.find(requests, row_hashes)
        return [position for position, answer in enumerate(found.answers) if not answer]

    def add_labels(self, labels: list[str | None]) -> None:
        """Those of the next slots, also of other shards' rows."""
        numbered = enumerate(labels, self._label_count)
        labelled = [(slot, label) for slot, label in numbered if label is not None]
        execute_for_rows(self.database, "INSERT INTO labels {rows}", labelled)
        self._label_count += len(labels)

    def add_excerpts(self, row_keys: list[int], excerpts: Sequence[Sequence[object]]) -> None:
        rows = [(key, *excerpt) for key, excerpt in zip(row_keys, excerpts, strict=True)]
        execute_for_rows(self.database, "INSERT INTO excerpts {rows}", rows)

    def excerpts(self, row_keys: list[int]) -> list[Excerpt]:
        """None without `each`."""
        if not self.row_columns.excerpts:
            return []
        source = "json_each(?) CROSS JOIN excerpts ON row_key = value"
        names = ["page", "start", "stop"]
        return list(
            map(Excerpt, *select_columns(self.database, names, source, json.dumps(row_keys)))
        )

    def add_rows(
        self,
        row_keys: list[int],
        requests: Sequence[RequestHash],
        row_hashes: Sequence[bytes],
        unasked: Mapping[int, Answer],
        deferred: Collection[int] = (),
    ) -> Intake:
        """The next rows of the input. `unasked` has the positions that failed or are skipped."""
        slots = self.slots_of(row_keys)
        ids, formers = self.earlier.find(requests, row_hashes)
        self._put_unasked(unasked, ids)
        lacking = [position for position, answer in enumerate(ids) if not answer]
        if deferred:
            lacking = [position for position in lacking if position not in deferred]
            for position in deferred:
                ids[position] = NO_ANSWER
                formers.pop(position, None)
            self._has_deferred = True
            self._note_advanced([slots[position] for position in deferred])
        repeated = self._ask(lacking, slots, requests, ids)
        waiting = [position for position in lacking if not ids[position]]
        new = [position for position in waiting if position not in repeated]
        late = [ids[position] for position in repeated if ids[position]]

        rows = list(zip(slots, requests, ids, strict=True))
        execute_for_rows(self.database, "INSERT INTO slots {rows}", rows)
        former_rows = [(slots[position], *former) for position, former in formers.items()]
        execute_for_rows(self.database, "INSERT INTO formers {rows}", former_rows)
        self.row_count += len(row_keys)
        self.last_row = max(row_keys[-1:], default=self.last_row)

        reused, answered, failed = self._complete(row_keys, ids)
        return Intake(waiting, new, reused, Finished(answered, failed, self._prompt_tokens(late)))

    def resolve(
        self,
        task: int,
        slots: list[int],
        requests: Sequence[RequestHash],
        row_hashes: Sequence[bytes],
        unasked: Mapping[int, Answer],
    ) -> Intake:
        """Gives deferred slots of one task their requests. The rest is as for `add_rows`."""
        statement = "UPDATE slots SET request = column2 FROM ({rows}) WHERE slot = column1"
        execute_for_rows(self.database, statement, list(zip(slots, requests, strict=True)))
        ids, formers = self.earlier.find(requests, row_hashes, task)
        self._put_unasked(unasked, ids)
        former_rows = [(slots[at], *former) for at, former in formers.items() if at not in unasked]
        execute_for_rows(self.database, "INSERT INTO formers {rows}", former_rows)
        lacking = [position for position, answer in enumerate(ids) if not answer]
        repeated = self._ask(lacking, slots, requests, ids)
        waiting = [position for position in lacking if not ids[position]]
        new = [position for position in waiting if position not in repeated]
        late = [ids[position] for position in repeated if ids[position]]
        filled = [position for position, answer in enumerate(ids) if answer]
        reused, answered, failed = self._fill(
            [slots[position] for position in filled], [ids[position] for position in filled]
        )
        return Intake(waiting, new, reused, Finished(answered, failed, self._prompt_tokens(late)))

    def take_advanced(self) -> list[int]:
        """Some of the rows in which a deferred slot may now have all that it needs."""
        source = f"(SELECT row_key FROM advanced ORDER BY row_key LIMIT {SLOTS_A_QUERY})"
        (rows,) = select_columns(self.database, ["row_key"], source)
        self.database.execute("DELETE FROM advanced WHERE row_key <= ?", (max(rows, default=-1),))
        return rows

    def answers_in(self, slots: Iterable[int]) -> dict[int, Answer]:
        """Of those that have one."""
        source = "json_each(?) CROSS JOIN slots ON slot = value WHERE answer"
        found, ids = select_columns(
            self.database, ["slot", "answer"], source, json.dumps(sorted(set(slots)))
        )
        answers = self.answers(ids)
        return {slot: answers[answer] for slot, answer in zip(found, ids, strict=True)}

    def save(self, answers: Mapping[RequestHash, Answer]) -> None:
        """Answers of a cascade's stages. No slot has them, so the next commit sets them aside."""
        if self.unsaved:
            self.unsaved.add(answers)

    def add_answers(self, answers: Mapping[RequestHash, Answer]) -> Finished:
        """A second answer to a request is ignored."""
        requests = list(answers)
        positions, firsts = select_columns(
            self.database,
            ["key", "first"],
            f"""
            json_each(?1) CROSS JOIN asked ON asked.request = {PREFIX_AT_KEY}
            CROSS JOIN slots ON slot = first WHERE NOT answer
            """,
            json.dumps([0] * len(requests)),
            b"".join(requests),
        )
        fresh = {requests[position]: answers[requests[position]] for position in positions}
        if self.unsaved:
            self.unsaved.add(fresh)
        ids = dict(zip(firsts, self._store(fresh.values()), strict=True))
        by_first = dict(zip(firsts, fresh.values(), strict=True))
        answered = 0
        failures = []
        prompt_tokens = 0
        for slots, their_firsts in self._slots_waiting_for(firsts):
            _, count, failed = self._fill(slots, [ids[first] for first in their_firsts])
            answered += count
            failures += failed
            prompt_tokens += sum(by_first[first].prompt_tokens for first in their_firsts)
        return Finished(answered, failures, prompt_tokens)

    def rows_cut_off(self) -> int:
        """Among the rows that have all their answers, also from earlier runs."""
        return self._cut_off_count

    def labelled(self, task: int) -> Iterator[tuple[int, str, str]]:
        """The key, label and response of each answered row whose input row has a label."""
        tasks = self.task_count
        slots_an_input_row = tasks << self.row_columns.part_bits
        query = f"""
            SELECT slots.slot, label, answer FROM labels CROSS JOIN slots
            ON slots.slot >= labels.slot / {tasks} * {slots_an_input_row}
            AND slots.slot < (labels.slot / {tasks} + 1) * {slots_an_input_row}
            WHERE labels.slot % {tasks} = ?1 AND slots.slot % {tasks} = ?1
            AND answer AND NOT answer & {FAILED}
        """
        cursor = self.database.execute(query, (task,))
        while rows := cursor.fetchmany(SLOTS_A_QUERY):
            answers = self.answers(answer for _, _, answer in rows)
            for slot, label, answer in rows:
                if not answers[answer].is_skipped:
                    yield slot // self.task_count, label, answers[answer].response or ""

    def answers(self, ids: Iterable[int]) -> dict[int, Answer]:
        wanted = set(ids)
        own = self._answers.get(answer for answer in wanted if answer > 0)
        return own | self.earlier.get(answer for answer in wanted if answer < 0)

    def slots_of(self, row_keys: list[int]) -> list[int]:
        if self.task_count == 1:
            return row_keys
        tasks = range(self.task_count)
        return [row * self.task_count + task for row in row_keys for task in tasks]

    def close(self) -> None:
        self.database.close()
        self.earlier.close()

    def _store(self, answers: Iterable[Answer]) -> list[int]:
        numbered = enumerate(answers, self._answer_count + 1)
        by_id = {answer_id(number, answer): answer for number, answer in numbered}
        self._answer_count += len(by_id)
        self._answers.put(by_id)
        return list(by_id)

    def _put_unasked(self, unasked: Mapping[int, Answer], ids: list[int]) -> None:
        """A slot that an earlier run skipped too counts as reused."""
        own = {at: answer for at, answer in unasked.items() if answer.error or not ids[at]}
        for position, answer in zip(own, self._store(own.values()), strict=True):
            ids[position] = answer

    def _prompt_tokens(self, ids: list[int]) -> int:
        answers = self._answers.get(ids)
        return sum(answers[answer].prompt_tokens for answer in ids)

    def _note_advanced(self, slots: list[int]) -> None:
        statement = (
            f"INSERT OR IGNORE INTO advanced SELECT value / {self.task_count} FROM json_each(?)"
        )
        self.database.execute(statement, (json.dumps(slots),))

    def _ask(
        self, lacking: list[int], slots: list[int], requests: Sequence[RequestHash], ids: list[int]
    ) -> set[int]:
        """Returns the positions whose request was made before. Puts what answers it in `ids`."""
        values = (
            json.dumps([slots[position] for position in lacking]),
            b"".join([requests[position] for position in lacking]),
        )
        statement = f"INSERT OR IGNORE INTO asked SELECT {PREFIX_AT_KEY}, value FROM json_each(?1)"
        if self.database.execute(statement, values).rowcount == len(lacking):
            return set()
        keys, firsts, answers = select_columns(
            self.database,
            ["key", "first", "answer"],
            f"""
            json_each(?1) CROSS JOIN asked ON asked.request = {PREFIX_AT_KEY}
            LEFT JOIN slots ON slot = first WHERE first != value
            """,
            *values,
        )
        repeats = []
        for key, first, answer in zip(keys, firsts, answers, strict=True):
            if answer:
                ids[lacking[key]] = answer
            else:
                repeats.append((slots[lacking[key]], first))
        execute_for_rows(self.database, "INSERT INTO repeats {rows}", repeats)
        return {lacking[key] for key in keys}

    def _slots_waiting_for(self, firsts: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """Some at a time, with the first slot of each. A request may be repeated in every row."""
        yield firsts, firsts
        source = f"""
            (SELECT slot, first FROM json_each(?) CROSS JOIN repeats ON first = value
            LIMIT {SLOTS_A_QUERY})
        """
        while True:
            slots, theirs = select_columns(
                self.database, ["slot", "first"], source, json.dumps(firsts)
            )
            if not slots:
                return
            statement = "DELETE FROM repeats WHERE slot IN (SELECT value FROM json_each(?))"
            self.database.execute(statement, (json.dumps(slots),))
            yield slots, theirs

    def _fill(self, slots: list[int], ids: list[int]) -> tuple[int, int, list[Answer]]:
        statement = "UPDATE slots SET answer = column2 FROM ({rows}) WHERE slot = column1"
        execute_for_rows(self.database, statement, list(zip(slots, ids, strict=True)))
        if self.task_count == 1:
            return self._complete(slots, ids)
        if self._has_deferred:
            self._note_advanced(slots)
        rows = sorted({slot // self.task_count for slot in slots})
        source = "json_each(?) CROSS JOIN slots ON slot = value"
        (row_ids,) = select_columns(
            self.database, ["answer"], source, json.dumps(self.slots_of(rows))
        )
        return self._complete(rows, row_ids)

    def _complete(self, rows: list[int], ids: list[int]) -> tuple[int, int, list[Answer]]:
        """Of rows with these answers in their slots: those reused, answered, and failed."""
        table = np.array(ids, np.int64).reshape(-1, self.task_count)
        is_complete = table.all(axis=1)
        table = table[is_complete]
        if not len(table):
            return 0, 0, []
        if self.unsaved:
            ready = json.dumps(np.array(rows)[is_complete].tolist())
            self.database.execute("INSERT INTO ready SELECT value FROM json_each(?)", (ready,))
            self.ready_count += len(table)
        self._cut_off_count += int((table & CUT_OFF).any(axis=1).sum())
        reused = int((table < 0).all(axis=1).sum())
        failed = table[(table & FAILED).any(axis=1)]
        first_failures = failed[np.arange(len(failed)), (failed & FAILED).argmax(axis=1)].tolist()
        answers = self._answers.get(first_failures)
        failures = [answers[failure] for failure in first_failures]
        return reused, len(table) - reused - len(failures), failures
