"""A server as a `Backend`. In place of a store, it holds the files of the parcels on their way."""

import asyncio
import json
import logging
import threading
import time
import uuid
from collections.abc import Coroutine
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from mmbatch.models.errors import cause_of
from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.answers.line_settings import LineSettings
from mmbatch.pipeline.protocol import (
    Encoded,
    Generated,
    Handoffs,
    Hardware,
    Prepared,
    Setup,
    StoreLookup,
)
from mmbatch.pipeline.request import Answer, Item, Request
from mmbatch.pipeline.server.answers import ReplyReader
from mmbatch.pipeline.server.calls import Call
from mmbatch.pipeline.server.credentials import Secrets
from mmbatch.pipeline.server.media import Upload
from mmbatch.pipeline.server.prepare import NO_LAYOUT, uploads_in
from mmbatch.pipeline.server.traffic import Traffic

CLIENT_LOGS = ("httpx", "httpx2", "openai._base_client")  # they note every URL
Result = TypeVar("Result")


class ServerBackend:
    """The traffic has a thread of its own, so the server stays full between two calls."""

    def __init__(self, setup: Setup) -> None:
        assert setup.server
        self._setup = setup
        self._speech = setup.audio if setup.server.transcribes else None
        self._secrets = Secrets(setup.server.settings)
        self._traffic = Traffic(setup.server, self._secrets)
        self._reader = lru_cache(256)(self._make_reader)
        self._pins: dict[bytes, list[Item]] = {}
        self._uploads: dict[Item, list[Upload]] = {}
        for name in CLIENT_LOGS:
            logging.getLogger(name).addFilter(self._secrets)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def hardware(self) -> Hardware:
        self._wait_for(self._traffic.check())
        return Hardware("server", "unknown", replicas=1)

    def reset(self, halvings: int) -> None:
        self._wait_for(self._traffic.reset())
        self._pins.clear()
        self._uploads.clear()

    def store_identity(self) -> bytes:
        return b""

    def store_contents(self, most_bytes: int) -> None:
        """It stores nothing."""

    def look_up(self, items: list[Item]) -> StoreLookup:
        pin = uuid.uuid4().bytes
        self._pins[pin] = items
        keys = {item: ItemKey(item.identity) for item in items}
        return StoreLookup(pin, keys, {item: NO_LAYOUT for item in items if item in self._uploads})

    def encode(self, prepared: Prepared) -> Encoded:
        shipped = prepared.shipped
        for item, processed in shipped.items():
            self._uploads[item] = uploads_in(processed)
        size = sum(processed.size for processed in shipped.values())
        return Encoded(replace(prepared, shipped={}), list(shipped), {}, size, seconds=0.0)

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
        started = time.perf_counter()
        calls = []
        failures = {}
        for request in map(Request.from_bytes, handoffs.values()):
            try:
                calls.append(self._call_of(request))
            except ValueError as error:
                cause = f"the row's own schema or settings: {cause_of(error)}"
                failures[request.hash] = Answer.failed("generate", cause)
        if pin:
            self._release(pin)
        generated = self._wait_for(self._traffic.exchange(calls, drain=drain))
        generated.answers.update(failures)
        generated.seconds = time.perf_counter() - started
        return generated

    def flush(self) -> None:
        """It stores nothing."""

    def close(self) -> None:
        self._wait_for(self._traffic.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for name in CLIENT_LOGS:
            logging.getLogger(name).removeFilter(self._secrets)

    def _call_of(self, request: Request) -> Call:
        uploads = {item: self._uploads[item] for item in request.distinct_items()}
        reader = self._reader(request.task, request.options)
        return Call(request, uploads, reader, self._setup.processor, self._speech)

    def _make_reader(self, task: int, options: str) -> ReplyReader:
        shared = self._setup.answering[task]
        settings = LineSettings.model_validate(shared.model_dump() | json.loads(options or "{}"))
        return ReplyReader(settings, typed=shared.schema_ is not None)

    def _release(self, pin: bytes) -> None:
        """The calls keep the files that they need."""
        released = set(self._pins.pop(pin))
        for item in released.difference(*self._pins.values()):
            self._uploads.pop(item, None)

    def _wait_for(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
