"""Seeded nights of shards that run side by side and are killed, while N and the input change."""

import os
import random

import pytest

from mmbatch.jobs.output.files import OutputFiles
from tests.support.shards import Interleaving, ShardedJob, all_shards, rows_for

SEEDS = range(int(os.environ.get("MMBATCH_TEST_SEEDS", "2")))  # more, to search


def edited(ids, rng):
    ids = [number for number in ids if rng.random() < 0.9]
    for number in rng.sample(range(60), 4):
        if number not in ids:
            ids.insert(rng.randrange(len(ids) + 1), number)
    return ids


@pytest.mark.parametrize("seed", SEEDS)
def test_no_row_is_lost_or_doubled_and_no_answer_is_paid_twice(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    order = Interleaving(seed)
    ids = list(range(24))
    answered = set()
    system = "a"
    mark = ""
    for night in range(4):
        if rng.random() < 0.6:
            ids = edited(ids, rng)
        overwrite = rng.random() < 0.25
        if overwrite:
            system += rng.choice(["", "b"])
            mark = f" of night {night}"
            answered = set()
        settings = {"system": system, "overwrite": overwrite, "mark": mark}
        job = ShardedJob(rows_for(ids), **settings)
        if rng.random() < 0.5:  # a night that never comes to its end
            stopped = ShardedJob(rows_for(edited(ids, rng)), **settings)
            shards = all_shards(rng.randint(1, 4))
            shards = rng.sample(shards, rng.randint(1, len(shards)))
            order.run(monkeypatch, stopped, tmp_path, shards, {shards[0]: rng.randrange(120)})
        shards = all_shards(rng.randint(1, 4))
        kills = {shard: rng.randrange(120) for shard in shards if rng.random() < 0.4}
        killed = order.run(monkeypatch, job, tmp_path, shards, kills)
        if killed:
            assert not order.run(monkeypatch, job, tmp_path, killed)
        job.assert_mirrored(tmp_path)
        assert not answered & set(job.computed)
        answered |= set(job.computed)
        leftovers = (".copy", ".partial", ".settings")
        assert not [
            name for name in OutputFiles(tmp_path).hidden_files() if name.endswith(leftovers)
        ]
