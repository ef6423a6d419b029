"""Runs shards with a stand-in for the model, in a seeded order of their file operations."""

import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pyarrow as pa

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.folder import DiskOutput, open_output
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.lock import DiskLock
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.spec.shard import Shard
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.request import Answer
from tests.support.mirror import rows_of

SPLIT_ROWS = 8


def rows_for(ids):
    return [{"id": number, "prompt": f"p{number}"} for number in ids]


def all_shards(total):
    return [Shard(number, total) for number in range(total)]


class ShardedJob:
    """A row's `prompt` is its request, and chooses its shard. Its answer names the settings."""

    def __init__(self, rows, *, system="", overwrite=False, mark="", failing=()):
        self.rows = rows
        self.settings = {"system": system}
        self.overwrite = overwrite
        self.mark = mark  # is added to the answers, and is in no hash
        self.failing = failing
        self.computed = []

    def run(self, location, shard):
        table = pa.table({"id": pa.array([row["id"] for row in self.rows], pa.int64())})
        with ExitStack() as resources:
            folder = resources.enter_context(closing(open_output(location, shard)))
            folder.announce(self.settings, ["id"], overwrite=self.overwrite)
            ledger = resources.enter_context(closing(Ledger(1)))
            kept = resources.enter_context(closing(KeptColumns(table.schema)))
            output = Output(folder, ledger, kept, self.settings, (AnswerColumns(),))
            if not self.overwrite:
                output.load_answers()
            output.begin(self.overwrite)
            answers = {}
            for start in range(0, len(self.rows), SPLIT_ROWS):
                ledger.add_answers(answers)  # those of the last split come after the scan
                output.commit()
                kept.append(table.slice(start, SPLIT_ROWS).to_batches()[0])
                answers = self._scan(ledger, start, shard)
            output.end_scan(len(self.rows))
            ledger.add_answers(answers)
            output.finish()
            folder.finish()

    def run_all(self, location, total):
        """Returns the prompts that were computed."""
        self.computed = []
        for shard in all_shards(total):
            self.run(location, shard)
        return sorted(self.computed)

    def assert_mirrored(self, location):
        columns = ("row_index", "id", "response")
        found = sorted(tuple(row[name] for name in columns) for row in rows_of(location))
        assert found == [
            (index, row["id"], self._answer(row["prompt"]).response)
            for index, row in enumerate(self.rows)
        ]

    def _scan(self, ledger, start, shard):
        own = {}
        for index, row in enumerate(self.rows[start : start + SPLIT_ROWS], start):
            if zlib.crc32(row["prompt"].encode()) % shard.total == shard.number:
                own[index] = row["prompt"]
        prompts = list(own.values())
        hashes = [hash_fields(prompt) for prompt in prompts]
        settings = hash_fields(canonical(self.settings))
        requests = [hash_fields(settings, row_hash) for row_hash in hashes]
        new = ledger.add_rows(list(own), requests, hashes, {}).new
        self.computed += [prompts[position] for position in new]
        return {requests[position]: self._answer(prompts[position]) for position in new}

    def _answer(self, prompt):
        if prompt in self.failing:
            return Answer.failed("decode", "it is broken")
        return Answer(self.settings["system"] + prompt + self.mark, "stop", 1, 1)


class Killed(BaseException):
    pass


class Interleaving:
    """One thread runs at a time. Before each file operation, a seeded draw says which goes on."""

    def __init__(self, seed):
        self._rng = random.Random(seed)
        self._changed = threading.Condition()
        self._living = []
        self._current = None
        self._steps_left = {}
        self._turns = set()

    def run(self, monkeypatch, job, location, shards, kills=None):
        """`kills` says after how many file operations a shard dies. Returns those that died."""
        self._steps_left = dict(kills or {})
        self._living = list(shards)
        self._current = shards[0]
        self._local = threading.local()
        with monkeypatch.context() as patch, ThreadPoolExecutor(len(shards)) as pool:
            patch.setattr("os.fsync", lambda descriptor: None)
            patch.setattr(DiskLock, "turn", self._turn)
            for name in ("_move", "_remove", "_names", "_sizes", "_stream", "read", "exists"):
                patch.setattr(DiskOutput, name, self._stepping(getattr(DiskOutput, name)))
            runs = [pool.submit(self._run_one, job, location, shard) for shard in shards]
            return [shard for shard, run in zip(shards, runs, strict=True) if not run.result()]

    def _run_one(self, job, location, shard):
        self._local.shard = shard
        with self._changed:
            self._changed.wait_for(lambda: self._current == shard)
            try:
                job.run(location, shard)
                return True
            except Killed:
                return False
            finally:
                self._living.remove(shard)
                self._current = self._rng.choice(self._living or [None])
                self._changed.notify_all()

    def _stepping(self, method):
        def step(*arguments):
            shard = self._local.shard
            if shard in self._steps_left:
                self._steps_left[shard] -= 1
                if self._steps_left[shard] < 0:
                    raise Killed
            if self._rng.random() < 0.3:
                self._switch()
            return method(*arguments)

        return step

    def _switch(self):
        self._current = self._rng.choice(self._living)
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._current == self._local.shard)

    @contextmanager
    def _turn(self, name):
        while name in self._turns:
            self._switch()
        self._turns.add(name)
        try:
            yield
        finally:
            self._turns.remove(name)
