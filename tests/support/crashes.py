"""Crashes an output at seeded file operations, night after night, and checks what is left."""

import random
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from mmbatch.jobs.output import merging, names, writer
from mmbatch.jobs.output.folder import DiskOutput, ObjectStoreOutput
from mmbatch.jobs.output.table import Table
from tests.support.mirror import Mirror, rows_of

NIGHTS_AN_OUTPUT = 8
CHANCE = 0.02  # of a crash just before an operation, and again just after it
CHANCE_IN_A_MERGE = 0.15


class Crash(BaseException):
    pass


def check_crashes(root, count, seed=0):
    """Makes outputs under `root`, a folder or URL, until `count` runs have crashed.

    Raises AssertionError if a row is doubled or lost, or a committed answer is computed again.
    Returns the numbers of `crashes`, `crashes_in_merges` and `runs`.
    """
    rng = random.Random(seed)
    counts = Counter(crashes=0, crashes_in_merges=0, runs=0)
    with ExitStack() as patches:
        patches.enter_context(patch.object(writer, "PART_ROWS", 8))
        patches.enter_context(patch.multiple(merging, FEW_SMALL_FILES=2, MOST_SMALL_FILES=2))
        seeded = SimpleNamespace(uuid4=lambda: uuid.UUID(int=rng.getrandbits(128)))
        patches.enter_context(patch.object(names, "uuid", seeded))
        crasher = _Crasher(rng, patches)
        while counts["crashes"] < count:
            history = _History(f"{root}/{counts['runs']}", rng)
            for _ in range(NIGHTS_AN_OUTPUT):
                if counts["crashes"] == count:
                    break
                history.change_input()
                while counts["crashes"] < count:
                    history.run(crasher, counts)
                    if not crasher.has_crashed or rng.random() < 0.5:
                        break  # the input may also change after a crash
            history.run(crasher, counts, may_crash=False)
    return dict(counts)


class _Crasher:
    """After a crash every operation fails, so that no handler cleans up: the process is dead."""

    def __init__(self, rng, patches):
        self._rng = rng
        self.restart(may_crash=False)
        for folder in (DiskOutput, ObjectStoreOutput):
            for name in ("_commit", "_move", "_remove"):
                crashing = self._crashing(getattr(folder, name))
                patches.enter_context(patch.object(folder, name, crashing))
        patches.enter_context(patch.object(Table, "_merge", self._noting(Table._merge)))

    def restart(self, may_crash):
        self._may_crash = may_crash
        self.has_crashed = False
        self.is_merging = False

    def _crashing(self, operation):
        def crashing(*arguments):
            self._take_chance()
            operation(*arguments)
            self._take_chance()

        return crashing

    def _noting(self, merge):
        def noting(*arguments):
            self.is_merging = True
            merge(*arguments)
            self.is_merging = False

        return noting

    def _take_chance(self):
        chance = CHANCE_IN_A_MERGE if self.is_merging else CHANCE
        if self.has_crashed or (self._may_crash and self._rng.random() < chance):
            self.has_crashed = True
            raise Crash


class _History:
    """One output, and a job whose input and settings change."""

    def __init__(self, location, rng):
        self._location = location
        self._rng = rng
        self._next_id = 0
        self._committed = {}  # the `max_tokens` of each committed answer, by its task and prompt
        self._in_table = set()  # ids, each with its prompt
        tasks = rng.choice([("",), ("a",)])
        failing = frozenset(self._prompt() for _ in range(12))
        self._job = Mirror(self._new_rows(24), tasks, failing, max_tokens=3)

    def change_input(self):
        rng = self._rng
        rows = self._job.rows
        thinned = [row for row in rows if rng.random() < 0.4]
        edited = [row | {"prompt": self._prompt()} if rng.random() < 0.2 else row for row in rows]
        changes = [
            {"rows": rows + self._new_rows(rng.randint(1, 20))},
            {"rows": rows + self._new_rows(rng.randint(1, 3))},
            {"rows": self._new_rows(2) + rows},
            {"rows": thinned + self._new_rows(1)},
            {"rows": thinned[::-1]},
            {"rows": edited},
            {"rows": [row | {"note": rng.randint(0, 1)} for row in rows]},
            {"max_tokens": self._job.max_tokens + 1},
        ]
        if self._job.tasks != ("",):
            changes.append({"tasks": rng.choice([("a",), ("a", "b"), ("b",)])})
        # A prompt that has once worked may have an answer, so none begins to fail.
        failing = frozenset(prompt for prompt in sorted(self._job.failing) if rng.random() < 0.7)
        self._job = replace(
            self._job,
            **rng.choice(changes),
            failing=failing,
            answers_a_commit=rng.choice([2, 8]),
        )

    def run(self, crasher, counts, may_crash=True):
        crasher.restart(may_crash)
        with suppress(Crash):
            self._job.run(self._location, on_commit=self._note_commit)
        counts["runs"] += 1
        counts["crashes"] += crasher.has_crashed
        counts["crashes_in_merges"] += crasher.is_merging

        ids = [row["id"] for row in rows_of(self._location)]
        assert len(ids) == len(set(ids)), f"{self._location} has a row twice"
        wanted = {(row["id"], row["prompt"]) for row in self._job.rows}
        if not crasher.has_crashed:
            self._job.assert_mirrored(self._location)
            self._in_table = wanted
        elif crasher.is_merging:  # its rows may wait aside, until the next run
            self._in_table = {row for row in self._in_table if row[0] in ids}
        self._in_table &= wanted
        assert {row[0] for row in self._in_table} <= set(ids), f"{self._location} has lost a row"

    def _note_commit(self, slots):
        for task, prompt in slots:
            if (task, prompt) in self._committed:
                cap = self._committed[task, prompt]
                was_cut_off = cap < min(len(task + prompt), self._job.max_tokens)
                assert was_cut_off, f"{self._location} has lost the answer to {task + prompt}"
            if prompt not in self._job.failing:
                self._committed[task, prompt] = self._job.max_tokens

    def _new_rows(self, count):
        ids = range(self._next_id, self._next_id + count)
        self._next_id += count
        return [{"id": number, "note": 0, "prompt": self._prompt()} for number in ids]

    def _prompt(self):
        """Some are repeated, and some are cut off."""
        number = self._rng.randrange(60)
        return str(number) + "x" * (number % 5)
