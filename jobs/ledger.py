"""Which request each input row makes, which rows the output holds, and the answers known."""

from collections.abc import Iterable, Iterator

from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import Appender, scratch_database

AnsweredRow = tuple[int, RequestHash, Answer]


class Ledger:
    """Scratch state of one run, rebuilt from the input and the output's parts every time."""

    def __init__(self) -> None:
        self.row_count = 0
        self._knows_answers = False
        self._database = scratch_database(
            """
            CREATE TABLE rows (row_index INTEGER PRIMARY KEY, request BLOB);
            CREATE TABLE placed (row_index INTEGER PRIMARY KEY);
            CREATE TABLE answers (
                request BLOB UNIQUE, response TEXT, finish_reason TEXT,
                prompt_tokens INTEGER, output_tokens INTEGER, error TEXT
            )
            """
        )
        self._rows = Appender(self._database, "rows")

    def learn(self, answers: Iterable[tuple[RequestHash, Answer]]) -> None:
        self._knows_answers = True
        self._database.executemany(
            "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?, ?)",
            ((request, *answer) for request, answer in answers),
        )

    def has_answer(self, request: RequestHash) -> bool:
        query = "SELECT 1 FROM answers WHERE request = ? AND error IS NULL"
        return self._knows_answers and bool(self._database.execute(query, (request,)).fetchone())

    def add_row(self, request: RequestHash) -> None:
        self._rows.add((self.row_count, request))
        self.row_count += 1

    def end_scan(self) -> None:
        self._rows.flush()
        self._database.execute("CREATE INDEX rows_by_request ON rows (request)")

    def rows_of(self, request: RequestHash) -> Iterator[int]:
        query = "SELECT row_index FROM rows WHERE request = ?"
        return (row for (row,) in self._database.execute(query, (request,)))

    def awaits(self, row_index: int, request: RequestHash) -> bool:
        """Whether the input makes this request at this row, and no part holds the row yet."""
        query = """
            SELECT 1 FROM rows WHERE row_index = ?1 AND request = ?2
            AND NOT EXISTS (SELECT 1 FROM placed WHERE row_index = ?1)
        """
        return self._database.execute(query, (row_index, request)).fetchone() is not None

    def place(self, row_indices: Iterable[int]) -> None:
        self._database.executemany("INSERT INTO placed VALUES (?)", ((row,) for row in row_indices))

    def answered_but_not_placed(self) -> Iterator[AnsweredRow]:
        query = """
            SELECT row_index, answers.* FROM rows JOIN answers USING (request)
            WHERE row_index NOT IN placed
        """
        for row_index, request, *answer in self._database.execute(query):
            yield row_index, request, Answer(*answer)

    def answers_without_a_row(self) -> Iterator[AnsweredRow]:
        query = "SELECT * FROM answers WHERE request NOT IN (SELECT request FROM rows)"
        for request, *answer in self._database.execute(query):
            yield -1, request, Answer(*answer)

    def close(self) -> None:
        self._database.close()
