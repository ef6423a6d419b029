"""Stages that answer at once, for today's mmbatch and for ea2282d.

A row's answer is the start of the hash of each item that was read for it, followed by its text.
They have no store, so the driver must have every item's content brought to a decode worker.
"""

import os
import time
from importlib.resources import files

from blake3 import blake3

from mmbatch.pipeline.request import Answer

# A trial import would not tell: an editable install lends ea2282d the modules that it lacks.
if files("mmbatch.pipeline").joinpath("protocol.py").is_file():
    from mmbatch.pipeline.protocol import Encoded, Generated, Hardware, Prepared, StoreLookup
else:  # ea2282d
    from mmbatch.pipeline.messages import Encoded, Generated, Hardware, Prepared
    from mmbatch.pipeline.messages import Holdings as StoreLookup

ROW_SECONDS = float(os.environ.get("INSTANT_ROW_SECONDS", 0))  # makes a small job last


class InstantPreparer:
    def __init__(self, setup):
        self._setup = setup

    def prepare(self, parcel):
        started = time.perf_counter()
        prepared = Prepared(keys=parcel.keys)
        contents = parcel.contents if hasattr(parcel, "contents") else parcel.sources
        marks = {}
        for item, content in contents.items():
            data = content if isinstance(content, bytes) else content.read_bytes()
            marks[item] = blake3(data).hexdigest(8)
        for request in parcel.requests:
            answer = ""
            for part in request.messages[-1].parts:
                answer += part if isinstance(part, str) else marks[part.item]
            prepared.handoffs[request.hash] = answer.encode()
        prepared.decoded = list(marks)
        prepared.seconds = time.perf_counter() - started
        return prepared

    def expect_media(self):
        """There is no processor to load."""

    def close(self):
        """It holds nothing."""

    def ready(self):
        """ea2282d's first call."""

    def describe(self, prepared):
        """ea2282d's call for the layouts of shipped items."""
        return {}


class InstantBackend:
    def hardware(self):
        return Hardware("cpu", "float32", 1)

    def store_identity(self):
        return b""

    def store_contents(self, most_bytes):
        """It has no store."""

    def look_up(self, items):
        return StoreLookup(os.urandom(16), {item: item.digest for item in items}, {})

    def encode(self, prepared):
        return Encoded(prepared, prepared.decoded, {}, 0, 1e-6)

    def generate(self, handoffs, pin=None, drain=False):
        time.sleep(ROW_SECONDS * len(handoffs))
        answers = {}
        for request, answer in handoffs.items():
            answers[request] = Answer(answer.decode(), "stop", 1, 1)
        return Generated(answers, seconds=1e-6)

    def reset(self, halvings):
        """It holds no request between calls."""

    def flush(self):
        """It has no store."""

    def close(self):
        """It holds nothing."""
