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
from mmbatch.jobs.output.writer import Output
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer


@dataclass(frozen=True)
class Mirror:
    """A row's `prompt` is its request, and is not kept. An answer is its task and its prompt."""

    rows: list
    tasks: tuple = ("",)
    failing: frozenset = frozenset()  # prompts
    overwrite: bool = False
    mark: str = ""  # is added to the answers, and is in no hash

    def run(self, location):
        """Returns the number of requests that were computed."""
        table = (
            pa.Table.from_pylist(self.rows).drop_columns("prompt") if self.rows else pa.table({})
        )
        with ExitStack() as resources:
            folder = resources.enter_context(closing(open_output(location)))
            ledger = resources.enter_context(closing(Ledger(len(self.tasks))))
            kept = resources.enter_context(closing(KeptColumns(table.schema)))
            output = Output(folder, ledger, kept, {}, tuple(map(AnswerColumns, self.tasks)))
            if not self.overwrite:
                output.load_answers()
            for batch in table.to_batches(7):
                kept.append(batch)
            queue = self._scan(ledger)
            try:
                output.reconcile(self.overwrite)
                for number, (request, answer) in enumerate(queue, 1):
                    ledger.learn([(request, answer)])
                    output.add_early(request, answer)
                    for row in ledger.rows_completed_by(request):
                        output.add(row)
                    if number % 8 == 0:
                        output.commit()
                output.finish()
            except KeyboardInterrupt:
                output.flush()
                raise
        return len(queue)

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

    def _scan(self, ledger):
        """The requests to compute, in an order that is not the input's."""
        queue = {}
        for row in self.rows:
            for task in self.tasks:
                request = hash_fields(task, row["prompt"])
                ledger.add(request)
                if not ledger.has_answer(request):
                    queue[request] = self._answer(task, row["prompt"])
        ledger.end_scan()
        return random.Random(0).sample(list(queue.items()), len(queue))

    def _answer(self, task, prompt):
        if prompt in self.failing:
            return Answer.failed("decode", f"{prompt} is broken")
        return Answer(task + prompt + self.mark, "stop", 1, 1)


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
