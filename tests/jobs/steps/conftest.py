import os

import pytest

from mmbatch import RunError
from mmbatch.jobs.cluster import inline
from mmbatch.jobs.cluster.workers import DECODE
from mmbatch.pipeline.protocol import Encoded, Generated, Hardware, Prepared, StoreLookup


class Killed(RunError):
    pass


class Script:
    """Stands in for every stage of an inline run. `reply` takes a setup, a task and a prompt."""

    def __init__(self):
        self.reply = None
        self.asked = []
        self.loaded = []
        self.answers_left = float("inf")

    def build(self, setup, worker):
        if worker.role != DECODE:
            self.loaded.append(setup.model_number)
        return _Stage(self, setup)


class _Stage:
    def __init__(self, script, setup):
        self._script, self._setup = script, setup

    def prepare(self, parcel):
        prompts = {
            request.hash: (request.task, "".join(map(str, request.messages[-1].parts)))
            for request in parcel.requests
        }
        return Prepared(handoffs=prompts)

    def generate(self, handoffs, *, pin, drain):
        result = Generated()
        for request, (task, prompt) in handoffs.items():
            self._script.answers_left -= 1
            if self._script.answers_left < 0:
                raise Killed
            self._script.asked.append((self._setup.model_number, prompt))
            result.answers[request] = self._script.reply(self._setup, task, prompt)
        return result

    def hardware(self):
        return Hardware("cpu", "float32", 1)

    def look_up(self, items):
        return StoreLookup(os.urandom(8), {}, {})

    def encode(self, prepared):
        return Encoded(prepared, [], {}, 0, 0.0)

    def reset(self, halvings=0):
        pass

    flush = close = expect_media = reset


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(inline, "build_stage", script.build)
    monkeypatch.setattr(inline, "free_closed_stages", lambda: None)  # it takes a second here
    return script
