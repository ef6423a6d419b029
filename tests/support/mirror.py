"""Drives an output as a run does, with a stand-in for the model, and watches it as a reader."""

import random
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.folder import OutputFiles, open_output
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.setting_changes import with_max_tokens
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.spec.answer_settings import settings_by_task
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.request import Answer

SPLIT_ROWS = 7


@dataclass(frozen=True)
class Mirror:
    """A row's `prompt` is its request, and is not kept. An answer is its task and its prompt."""

    rows: list
    tasks: tuple = ("",)
    failing: frozenset = frozenset()  # prompts
    overwrite: bool = False
    mark: str = ""  # is added to the answers, and is in no hash
    max_tokens: int = 100  # a token is a character
    answers_a_commit: int = 4
    answers_in_scan: bool = True

    def run(self, location, on_commit=lambda slots: None):
        """Returns the number of requests that were computed.

        `on_commit` gets the task and the prompt of each one that a commit has dealt with.
        """
        batches = self.kept_batches()
        schema = batches[0].schema if batches else pa.schema([])
        with ExitStack() as resources:
            folder = resources.enter_context(closing(open_output(location)))
            ledger = resources.enter_context(closing(Ledger(len(self.tasks))))
            kept = resources.enter_context(closing(KeptColumns(schema)))
            columns = tuple(map(AnswerColumns, self.tasks))
            output = Output(folder, ledger, kept, self._settings(), columns)
            folder.announce(self._settings(), schema.names, overwrite=self.overwrite)
            if not self.overwrite:
                output.load_answers()
            output.begin(self.overwrite)
            queue, computed = [], []

            def answer_some():
                random.Random(0).shuffle(queue)
                some = queue[: self.answers_a_commit]
                del queue[: self.answers_a_commit]
                computed.extend(some)
                ledger.add_answers({self.request(*slot): self._answer(*slot) for slot in some})
                output.commit()
                on_commit(some)

            try:
                for number, batch in enumerate(batches):
                    kept.append(batch)
                    queue += self._scan(ledger, number * SPLIT_ROWS)
                    if self.answers_in_scan:
                        answer_some()
                output.end_scan(len(self.rows))
                while queue:
                    answer_some()
                output.finish()
                folder.finish()
            except KeyboardInterrupt:
                output.flush()
                raise
        return len(computed)

    def kept_batches(self):
        """One for each split."""
        if not self.rows:
            return []
        table = pa.Table.from_pylist(self.rows)
        return [batch.drop_columns("prompt") for batch in table.to_batches(SPLIT_ROWS)]

    def assert_mirrored(self, location):
        found = sorted(rows_of(location), key=lambda row: row["row_index"])
        assert [row["row_index"] for row in found] == list(range(len(self.rows)))
        for stored, row in zip(found, self.rows, strict=True):
            assert stored | row == stored | {"prompt": row["prompt"]}
            for task in self.tasks:
                answer = self._answer(task, row["prompt"])
                columns = AnswerColumns(task)
                assert stored[columns.value] == answer.response
                assert stored[columns.outcome("error")] == answer.error
                request = self.request(task, row["prompt"])
                assert stored[columns.outcome("request_hash")] == request.hex()

    def request(self, task, prompt):
        settings = settings_by_task(self._settings())[task]
        return hash_fields(hash_fields(canonical(settings)), hash_fields(prompt))

    def _settings(self):
        if self.tasks == ("",):
            return with_max_tokens({}, self.max_tokens)
        tasks = {task: with_max_tokens({"prompt": task}, self.max_tokens) for task in self.tasks}
        return {"tasks": tasks}

    def _scan(self, ledger, start):
        """The task and the prompt of each request that is to be computed for one split."""
        prompts = [row["prompt"] for row in self.rows[start : start + SPLIT_ROWS]]
        slots = [(task, prompt) for prompt in prompts for task in self.tasks]
        requests = [self.request(*slot) for slot in slots]
        row_hashes = [hash_fields(prompt) for _, prompt in slots]
        intake = ledger.add_rows(list(range(start, start + len(prompts))), requests, row_hashes, {})
        return [slots[position] for position in intake.new]

    def _answer(self, task, prompt):
        if prompt in self.failing:
            return Answer.failed("decode", f"{prompt} is broken")
        text = task + prompt + self.mark
        if len(text) > self.max_tokens:
            return Answer(text[: self.max_tokens], "length", 1, self.max_tokens)
        return Answer(text, "stop", 1, len(text))


def parts_of(location):
    folder = OutputFiles(location)
    parts = {}
    for name in folder.parts():
        with folder.open(name) as stream:
            parts[name] = pq.ParquetFile(stream).read(use_threads=False)
    return parts


def rows_of(location):
    return [row for part in parts_of(location).values() for row in part.to_pylist()]


@dataclass
class Reader:
    """Looks at the output after every change of a file."""

    location: object
    id_of: object = None
    views: list = field(default_factory=list)  # each has the ids in every part

    def look(self):
        id_of = self.id_of or (lambda row: row["id"])
        parts = parts_of(self.location).items()
        self.views.append({name: list(map(id_of, part.to_pylist())) for name, part in parts})

    def assert_whole(self, ids):
        """However slowly it reads the parts that it has listed, it gets each of these once."""
        for start, listed in enumerate(self.views):
            always, ever = Counter(), Counter()
            for name in listed:
                versions = [view.get(name, []) for view in self.views[start:]]
                assert all(len(version) == len(set(version)) for version in versions)
                always.update(set.intersection(*map(set, versions)))
                ever.update(set.union(*map(set, versions)))
            assert [one for one, count in ever.items() if count > 1] == []
            assert set(ids) - set(always) == set()


@contextmanager
def after_each_change(monkeypatch, folder_class, call):
    def calling(method):
        def changed(*arguments):
            method(*arguments)
            call()

        return changed

    with monkeypatch.context() as patch:
        for name in ("_commit", "_move", "_remove"):
            patch.setattr(folder_class, name, calling(getattr(folder_class, name)))
        yield
