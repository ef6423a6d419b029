"""Which requests each input row makes, which rows the output holds, and the answers known."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import Appender, scratch_database


class AnsweredRow(NamedTuple):
    """With one request, and its answer, for each task."""

    row_index: int
    requests: list[RequestHash]
    answers: list[Answer]

    @property
    def failure(self) -> Answer | None:
        for answer in self.answers:
            if answer.error:
                return answer
        return None


class Ledger:
    """Scratch state of one run, rebuilt from the input and the output's parts every time.

    A slot is one task of one row, and its number is `row_index * tasks + task`.
    """

    def __init__(self, tasks: int = 1) -> None:
        self._task_count = tasks
        self._slot_count = 0
        self._label_count = 0
        self._knows_answers = False
        self._database = scratch_database(
            """
            CREATE TABLE slots (slot INTEGER PRIMARY KEY, request BLOB);
            CREATE TABLE labels (slot INTEGER PRIMARY KEY, label TEXT);
            CREATE TABLE placed (row_index INTEGER PRIMARY KEY);
            CREATE TABLE answers (
                request BLOB UNIQUE, response TEXT, finish_reason TEXT,
                prompt_tokens INTEGER, output_tokens INTEGER, error TEXT, details BLOB
            )
            """
        )
        self._slots = Appender(self._database, "slots")

    @property
    def row_count(self) -> int:
        return self._slot_count // self._task_count

    def learn(self, answers: Iterable[tuple[RequestHash, Answer]]) -> None:
        self._knows_answers = True
        self._database.executemany(
            "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)",
            ((request, *answer) for request, answer in answers),
        )

    def has_answer(self, request: RequestHash) -> bool:
        if not self._knows_answers:
            return False
        query = "SELECT 1 FROM answers WHERE request = ? AND error IS NULL"
        return self._database.execute(query, (request,)).fetchone() is not None

    def add(self, request: RequestHash) -> None:
        """Fills the next slot."""
        self._slots.add((self._slot_count, request))
        self._slot_count += 1

    def add_labels(self, labels: list[str | None]) -> None:
        """Those of the next slots."""
        numbered = enumerate(labels, self._label_count)
        labelled = ((slot, label) for slot, label in numbered if label is not None)
        self._database.executemany("INSERT INTO labels VALUES (?, ?)", labelled)
        self._label_count += len(labels)

    def end_scan(self) -> None:
        self._slots.flush()
        self._database.execute("CREATE INDEX slots_by_request ON slots (request)")

    def uses_of(self, request: RequestHash) -> int:
        query = "SELECT count(*) FROM slots WHERE request = ?"
        return int(self._database.execute(query, (request,)).fetchone()[0])

    def rows_completed_by(self, request: RequestHash) -> Iterator[AnsweredRow]:
        """Those that make this request, and have an answer for every task."""
        return self._whole_rows(
            f"""
            (SELECT DISTINCT slot / {self._task_count} * {self._task_count} AS first FROM slots
                WHERE request = ?)
            CROSS JOIN slots ON slot >= first AND slot < first + {self._task_count}
            CROSS JOIN answers USING (request)
            """,
            request,
        )

    def awaits(self, row: AnsweredRow) -> bool:
        """Whether the input makes these requests at this row, and no part holds the row yet."""
        query = f"""
            SELECT request FROM slots WHERE slot >= ?1 * {self._task_count}
            AND slot < (?1 + 1) * {self._task_count}
            AND NOT EXISTS (SELECT 1 FROM placed WHERE row_index = ?1) ORDER BY slot
        """
        requests = [request for (request,) in self._database.execute(query, (row.row_index,))]
        return requests == row.requests

    def place(self, row_indices: Iterable[int]) -> None:
        self._database.executemany("INSERT INTO placed VALUES (?)", ((row,) for row in row_indices))

    def answered_but_not_placed(self) -> Iterator[AnsweredRow]:
        return self._whole_rows(
            f"""
            slots CROSS JOIN answers USING (request)
            WHERE slot / {self._task_count} NOT IN placed
            """
        )

    def answers_without_a_row(self) -> Iterator[tuple[RequestHash, Answer]]:
        query = "SELECT * FROM answers WHERE request NOT IN (SELECT request FROM slots)"
        return ((request, Answer(*answer)) for request, *answer in self._database.execute(query))

    def labelled(self, task: int) -> Iterator[tuple[int, str, str]]:
        """The index, label and response of each answered row that has a label."""
        query = f"""
            SELECT slot / {self._task_count}, label, response
            FROM labels CROSS JOIN slots USING (slot) CROSS JOIN answers USING (request)
            WHERE slot % {self._task_count} = ? AND error IS NULL
        """
        return self._database.execute(query, (task,))

    def close(self) -> None:
        self._database.close()

    def _whole_rows(self, joined: str, *values: object) -> Iterator[AnsweredRow]:
        query = f"SELECT slot / {self._task_count}, answers.* FROM {joined} ORDER BY slot"
        for row_index, group in groupby(self._database.execute(query, values), itemgetter(0)):
            slots = list(group)  # each is the row's index, the request, and the answer's fields
            if len(slots) == self._task_count:
                requests = [slot[1] for slot in slots]
                answers = [Answer(*slot[2:]) for slot in slots]
                yield AnsweredRow(row_index, requests, answers)
