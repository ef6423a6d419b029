"""Which requests each input row makes, which rows the output holds, and the answers known."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import Appender, scratch_database

NOT_ANSWERED_YET = Answer(None, "error", 0, 0, "not answered yet: the run has not reached this row")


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
            CREATE TABLE placed (row_index INTEGER PRIMARY KEY, part TEXT);
            CREATE INDEX placed_by_part ON placed (part) WHERE part IS NOT NULL;
            CREATE TABLE shown_errors (part, request, error, PRIMARY KEY (part, request));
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

    def place(self, part: str, rows: list[AnsweredRow]) -> None:
        """Notes that a part holds these rows. Its name is needed only if some have failed."""
        failed = [row for row in rows if row.failure]
        name = part if failed else None
        self._database.executemany(
            "INSERT INTO placed VALUES (?, ?)", ((row.row_index, name) for row in rows)
        )
        self.note_errors(part, failed)

    def assign(self, pairs: Iterable[tuple[int, str, bool]]) -> None:
        """Takes a row's index, the part that is to hold it, and whether it may lack an answer."""
        query = f"""
            INSERT INTO placed SELECT ?1, ?2 WHERE ?3 OR {self._task_count} = (
                SELECT count(*) FROM slots CROSS JOIN answers USING (request)
                WHERE slot >= ?1 * {self._task_count} AND slot < (?1 + 1) * {self._task_count}
            )
        """
        self._database.executemany(query, pairs)

    def hand_over(self, part: str, other: str, after_row: int) -> None:
        """Gives a part's later rows to another."""
        query = "UPDATE placed SET part = ? WHERE part = ? AND row_index > ?"
        if self._database.execute(query, (other, part, after_row)).rowcount:
            query = (
                "INSERT INTO shown_errors SELECT ?, request, error FROM shown_errors WHERE part = ?"
            )
            self._database.execute(query, (other, part))

    def note_errors(self, part: str, rows: Iterable[AnsweredRow]) -> None:
        """Those that a part shows. They stand until their requests have been tried again."""
        for row in rows:
            for request, answer in zip(row.requests, row.answers, strict=True):
                if answer.error:
                    values = (part, request, answer.error)
                    self._database.execute("REPLACE INTO shown_errors VALUES (?, ?, ?)", values)

    def part_of(self, row_index: int) -> str | None:
        """The part that holds a row which has been tried again."""
        query = "SELECT part FROM placed WHERE row_index = ?"
        found = self._database.execute(query, (row_index,)).fetchone()
        return found[0] if found else None

    def is_news_to(self, part: str, row: AnsweredRow) -> bool:
        """Whether the row has now gone otherwise than its part shows."""
        query = "SELECT 1 FROM shown_errors WHERE part = ? AND request = ? AND error IS NOT ?"
        for request, answer in zip(row.requests, row.answers, strict=True):
            if self._database.execute(query, (part, request, answer.error)).fetchone():
                return True
        return False

    def rows_in(self, part: str) -> Iterator[AnsweredRow]:
        """As they are now. A request without an answer has its earlier error, or a stand-in."""
        query = f"""
            SELECT row_index, slots.request, shown_errors.error, response, finish_reason,
                prompt_tokens, output_tokens, answers.error, details
            FROM placed
            CROSS JOIN slots ON slot >= row_index * {self._task_count}
                AND slot < (row_index + 1) * {self._task_count}
            LEFT JOIN answers USING (request)
            LEFT JOIN shown_errors USING (part, request)
            WHERE placed.part = ? ORDER BY row_index, slot
        """
        for row_index, slots in groupby(self._database.execute(query, (part,)), itemgetter(0)):
            row = AnsweredRow(row_index, [], [])
            for _, request, shown_error, *fields in slots:
                answer = Answer(*fields)
                if answer.finish_reason is None:
                    answer = NOT_ANSWERED_YET._replace(error=shown_error or NOT_ANSWERED_YET.error)
                row.requests.append(request)
                row.answers.append(answer)
            yield row

    def not_placed(self) -> Iterator[tuple[int, list[RequestHash]]]:
        """The index and the requests of each row that no part holds."""
        query = f"""
            SELECT slot / {self._task_count} AS row_index, request FROM slots
            WHERE row_index NOT IN (SELECT row_index FROM placed) ORDER BY slot
        """
        for row_index, slots in groupby(self._database.execute(query), itemgetter(0)):
            yield row_index, [request for _, request in slots]

    def answers_to(self, requests: Iterable[RequestHash]) -> Iterator[tuple[RequestHash, Answer]]:
        """Leaves out the requests that have none, or have failed."""
        query = "SELECT * FROM answers WHERE request = ? AND error IS NULL"
        for request in requests:
            for _, *answer in self._database.execute(query, (request,)):
                yield request, Answer(*answer)

    def answered_but_not_placed(self) -> Iterator[AnsweredRow]:
        return self._whole_rows(
            f"""
            slots CROSS JOIN answers USING (request)
            WHERE slot / {self._task_count} NOT IN (SELECT row_index FROM placed)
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
