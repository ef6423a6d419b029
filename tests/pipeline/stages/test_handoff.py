import dataclasses

import msgpack
import numpy as np
import pytest

from mmbatch.models.inputs.layout import PlacedItem, Prompt, Run
from mmbatch.pipeline.stages.handoff import Handoff
from mmbatch.pipeline.stages.replica import Replica
from tests.support.jobs import questions


def test_round_trip():
    item = PlacedItem(b"k" * 32, (Run(1, 3, (0, 2)), Run(5, 2)))
    prompt = Prompt(list(range(8)), (item,), np.arange(24).reshape(8, 3), "vision", (b"a" * 32,))
    back = Handoff.from_bytes(Handoff(prompt, b"seed").to_bytes())
    assert np.array_equal(back.prompt.positions, prompt.positions)
    assert dataclasses.replace(back.prompt, positions=None) == dataclasses.replace(
        prompt, positions=None
    )
    assert back.seed == b"seed"


def with_runs(change):
    return lambda record: {"items": [[key, change(runs)] for key, runs in record["items"]]}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_runs(lambda runs: [runs[0], *runs]), "overlaps"),
        (with_runs(lambda runs: runs[::-1]), "out of order"),
        (with_runs(lambda runs: [*runs, [5000, 4, []]]), "out of range"),
        (with_runs(lambda runs: runs[1:]), "take 16 embeddings, but the encoder gave 20"),
        (with_runs(lambda runs: [[0.5, 4, []]]), "malformed"),
        (lambda record: {"version": 2}, "version 2"),
        (lambda record: {"positions": [1, 2, 3]}, "positions"),
        (lambda record: {"token_ids": [*record["token_ids"], 10**6]}, "vocabulary"),
        (lambda record: {"items": 3}, "malformed"),
    ],
)
def test_a_malformed_handoff_fails_its_row_alone(jobs, monkeypatch, damage, cause):
    generate, damaged = Replica.generate, []

    def damage_first(self, handoffs, **options):
        for name in [] if damaged else list(handoffs)[:1]:
            record = msgpack.unpackb(handoffs[name])
            handoffs[name] = msgpack.packb(record | damage(record))
            damaged.append(name)
        return generate(self, handoffs, **options)

    monkeypatch.setattr(Replica, "generate", damage_first)
    (error,) = filter(None, jobs.run(questions()).column("error"))
    assert error.startswith("generate: ")
    assert cause in error
