"""Which of the ledger's rows the parts hold, and which of those a part shows without an answer."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import itemgetter
from typing import cast

import pyarrow as pa

from mmbatch.jobs.output.answer_table import FAILED, HASH_AT_KEY, AnsweredRows
from mmbatch.jobs.output.ledger import SLOTS_A_QUERY, Ledger
from mmbatch.jobs.output.parts import Outcomes
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import execute_for_rows, select_columns

NOT_ANSWERED_YET = Answer(None, "error", 0, 0, "not answered yet: the run has not reached this row")
EACH_SLOT = "json_each(?1) CROSS JOIN slots ON slots.slot = value"


class Placement:
    """Its tables lie beside the ledger's. A part is named only if it may have to be rewritten."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._tasks = ledger.task_count
        self._database = ledger.database
        for statement in (
            "CREATE TABLE placed (row_key INTEGER PRIMARY KEY, part TEXT)",
            "CREATE INDEX placed_by_part ON placed (part) WHERE part IS NOT NULL",
            # Slots for which a part shows an error or, if that is null, an answer that was cut off.
            "CREATE TABLE shown (slot INTEGER PRIMARY KEY, error TEXT)",
            "CREATE TABLE old_errors (request BLOB PRIMARY KEY, old_error TEXT)",
        ):
            self._database.execute(statement)

    def awaits(self, part: Outcomes) -> bool:
        """Whether the input makes these requests at these rows, and no part holds one of them."""
        slots = self._ledger.slots_of(part.row_keys)
        query = f"""
            SELECT count(*) FROM {EACH_SLOT} WHERE request = {HASH_AT_KEY}
            AND NOT EXISTS (SELECT 1 FROM placed WHERE row_key = slot / {self._tasks})
        """
        (count,) = self._database.execute(query, (json.dumps(slots), part.hashes)).fetchone()
        return bool(count == len(slots)) and part.row_keys == sorted(set(part.row_keys))

    def are_own(self, row_indices: pa.Array) -> pa.Array:
        """Whether each of these input rows is in the ledger, and so is this shard's."""
        slots_an_input_row = self._tasks << self._ledger.row_columns.part_bits
        source = f"json_each(?) LEFT JOIN slots ON slot = value * {slots_an_input_row}"
        listed = json.dumps(row_indices.to_pylist())
        (slots,) = select_columns(self._database, ["slot"], source, listed)
        return pa.array(slots, pa.int64()).is_valid()

    def place(self, row_keys: list[int], part: str | None) -> None:
        statement = "INSERT INTO placed SELECT value, ? FROM json_each(?)"
        self._database.execute(statement, (part, json.dumps(row_keys)))

    def forget(self) -> None:
        self._database.execute("DELETE FROM placed")

    def assign(self, pairs: Iterable[tuple[int, str, bool]]) -> None:
        """Takes a row's key, the part that is to hold it, and whether it may lack an answer."""
        statement = f"""
            INSERT INTO placed SELECT column1, column2 FROM ({{rows}}) WHERE column3 OR NOT EXISTS (
                SELECT 1 FROM slots LEFT JOIN formers USING (slot)
                WHERE slot >= column1 * {self._tasks} AND slot < (column1 + 1) * {self._tasks}
                AND NOT answer AND former IS NULL
            )
        """
        remaining = iter(pairs)
        while some := list(islice(remaining, SLOTS_A_QUERY)):
            execute_for_rows(self._database, statement, some)

    def hand_over(self, part: str, other: str, after_row: int) -> None:
        """Gives a part's later rows to another."""
        statement = "UPDATE placed SET part = ? WHERE part = ? AND row_key > ?"
        self._database.execute(statement, (other, part, after_row))

    def note_old_errors(self, failures: Iterable[tuple[RequestHash, Answer]]) -> None:
        """They stand until their requests have been tried again."""
        rows = [(request, failure.error) for request, failure in failures]
        execute_for_rows(self._database, "REPLACE INTO old_errors {rows}", rows)

    def note_shown(self, row_keys: list[int], errors: Mapping[int, str]) -> bool:
        """What a part shows for these rows. `errors` are by position.

        Returns whether a slot without an error still waits, and so shows its former answer.
        """
        slots = self._ledger.slots_of(row_keys)
        listed = (json.dumps(slots),)
        statement = "DELETE FROM shown WHERE slot IN (SELECT value FROM json_each(?))"
        self._database.execute(statement, listed)
        rows = [(slots[position], error) for position, error in errors.items()]
        execute_for_rows(self._database, "INSERT INTO shown {rows}", rows)
        statement = (
            f"INSERT OR IGNORE INTO shown SELECT slot, NULL FROM {EACH_SLOT} WHERE NOT answer"
        )
        return self._database.execute(statement, listed).rowcount > 0

    def parts_behind(self) -> list[str]:
        """Those with a ready row that has gone otherwise than they show. Each is told once."""
        query = f"""
            SELECT part, error, answer FROM ready CROSS JOIN placed USING (row_key)
            CROSS JOIN shown ON slot >= row_key * {self._tasks}
                AND slot < (row_key + 1) * {self._tasks}
            CROSS JOIN slots USING (slot) WHERE part IS NOT NULL
        """
        behind: dict[str, None] = {}
        cursor = self._database.execute(query)
        while slots := cursor.fetchmany(SLOTS_A_QUERY):
            failures = self._ledger.answers(answer for _, _, answer in slots if answer & FAILED)
            for part, shown_error, answer in slots:
                if answer not in failures or failures[answer].error != shown_error:
                    behind[part] = None
        statement = """
            DELETE FROM ready
            WHERE EXISTS (SELECT 1 FROM placed WHERE placed.row_key = ready.row_key)
        """
        self._ledger.ready_count -= self._database.execute(statement).rowcount
        return list(behind)

    def next_ready(self, most: int) -> list[int]:
        """Right after `parts_behind`, these are rows that no part holds."""
        source = "(SELECT row_key FROM ready ORDER BY row_key LIMIT ?)"
        return select_columns(self._database, ["row_key"], source, most)[0]

    def drop_ready(self, last_row: int) -> None:
        statement = "DELETE FROM ready WHERE row_key <= ?"
        self._ledger.ready_count -= self._database.execute(statement, (last_row,)).rowcount

    def rows_in(self, part: str, most: int) -> list[int]:
        source = "(SELECT row_key FROM placed WHERE part = ? ORDER BY row_key LIMIT ?)"
        return select_columns(self._database, ["row_key"], source, part, most)[0]

    def rows(self, row_keys: list[int]) -> AnsweredRows:
        """As they are now. A waiting slot has its old error, its former answer, or a stand-in."""
        slots = self._ledger.slots_of(row_keys)
        columns = ["hex(request)", "answer"]
        hashes, ids = select_columns(self._database, columns, EACH_SLOT, json.dumps(slots))
        requests = cast(list[RequestHash], list(map(bytes.fromhex, hashes)))
        unsaved = self._ledger.unsaved.answers if self._ledger.unsaved else {}
        answers = [unsaved.get(request, NOT_ANSWERED_YET) for request in requests]
        saved = [at for at, answer in enumerate(answers) if answer is NOT_ANSWERED_YET and ids[at]]
        by_id = self._ledger.answers(ids[position] for position in saved)
        for position in saved:
            answers[position] = by_id[ids[position]]
        if not all(ids):
            self._fill_waiting(slots, requests, answers)
        excerpts = self._ledger.excerpts(row_keys)
        return AnsweredRows(self._tasks, row_keys, requests, answers, excerpts)

    def formers_answered(self, row_keys: list[int]) -> set[bytes]:
        """The requests under a lower `max_tokens` whose answers these rows no longer need."""
        source = (
            f"{EACH_SLOT} CROSS JOIN formers USING (slot) WHERE answer AND NOT answer & {FAILED}"
        )
        slots = json.dumps(self._ledger.slots_of(row_keys))
        (formers,) = select_columns(self._database, ["hex(former)"], source, slots)
        return set(map(bytes.fromhex, formers))

    def not_placed(self) -> Iterator[tuple[int, list[RequestHash]]]:
        """Each row that no part holds, with the requests that an old part would show for it."""
        query = f"""
            SELECT slot / {self._tasks} AS row_key, coalesce(former, request)
            FROM slots LEFT JOIN formers USING (slot)
            WHERE row_key NOT IN (SELECT row_key FROM placed) ORDER BY slot
        """
        for row_key, slots in groupby(self._database.execute(query), itemgetter(0)):
            yield row_key, [request for _, request in slots]

    def _fill_waiting(
        self, slots: list[int], requests: list[RequestHash], answers: list[Answer]
    ) -> None:
        source = f"""
            {EACH_SLOT} LEFT JOIN formers USING (slot) LEFT JOIN old_errors USING (request)
            WHERE NOT answer
        """
        columns = ["key", "hex(former)", "former_answer", "old_error"]
        positions, formers, ids, errors = select_columns(
            self._database, columns, source, json.dumps(slots)
        )
        former_answers = self._ledger.answers(filter(None, ids))
        for position, former, one, error in zip(positions, formers, ids, errors, strict=True):
            if error:
                answers[position] = NOT_ANSWERED_YET._replace(error=error)
            elif former:
                requests[position] = RequestHash(bytes.fromhex(former))
                answers[position] = former_answers[one]
