"""Drives shards through look-up, prepare, encode and generate, for one replica."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from mmbatch.jobs.cluster.workers import DECODE, MODEL, Member, Pending, WorkerLost, Workers
from mmbatch.jobs.run.backlog import Backlog
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content, as_bytes
from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Encoded, Generated, Setup, StoreLookup
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash
from mmbatch.pipeline.stages.key_cache import Layouts, Sender

Event = StoreLookup | Encoded | Generated
MOST_SENDINGS = 4
SHARD_SECONDS = 5.0
MOST_SHARD_ITEMS = 128


@dataclass
class _Flight:
    requests: list[Request]
    pin: bytes
    prepared: Pending
    encoded: Pending | None = None


class Feeder:
    """A few shards are prepared ahead, one is encoded ahead, and that bounds the memory in flight.

    Everything that happens is passed to `emit`; each request's answer exactly once.
    """

    def __init__(
        self,
        workers: Workers,
        setup: Setup,
        replica: Member,
        backlog: Backlog,
        emit: Callable[[Event], None],
    ) -> None:
        self._workers, self._setup, self._replica = workers, setup, replica
        self._backlog, self._emit = backlog, emit
        self._sender = Sender(self._look_up, self._content)
        self._ahead: deque[_Flight] = deque()
        self._again: deque[list[Request]] = deque()
        self._in_engine: set[RequestHash] = set()
        self._unanswered: dict[RequestHash, Request] = {}
        self._misses: Counter[RequestHash] = Counter()
        self._shard_items = 2

    def run(self) -> None:
        """Until the backlog is empty, or a worker is lost: then what is unanswered goes back."""
        try:
            self._on_replica("reset", self._backlog.halvings).result()
            self._pump(lambda: self._backlog.next_shard(self._shard_items))
            while suspects := self._backlog.next_suspects():
                self._again.append(suspects)
                self._pump(list)
        except WorkerLost as loss:
            replica_died = str(loss) == self._replica.name
            self._emit(Generated(self._backlog.give_back(self._unanswered.values(), replica_died)))
            raise

    def _pump(self, next_shard: Callable[[], list[Request]]) -> None:
        self._send_ahead(next_shard)
        while self._ahead or self._in_engine:
            handoffs, pin = self._receive() if self._ahead else ({}, None)
            self._send_ahead(next_shard)
            generating = self._on_replica("generate", handoffs, pin, not self._ahead)
            if self._ahead:
                self._encode(self._ahead[0])
            while self._settle(generating.result()):
                generating = self._on_replica("generate", {}, None, not self._ahead)
            if self._in_engine and not self._ahead:  # drained, so it restarted between two calls
                raise WorkerLost(self._replica.name)
            self._send_ahead(next_shard)

    def _send_ahead(self, next_shard: Callable[[], list[Request]]) -> None:
        preparers, replicas = (len(self._workers.members(role)) or 1 for role in (DECODE, MODEL))
        while len(self._ahead) <= math.ceil(preparers / replicas):
            if not (requests := self._again.popleft() if self._again else next_shard()):
                return
            self._unanswered |= {request.hash: request for request in requests}
            shard, lookup = self._sender.pack(requests)
            prepared = self._workers.on_preparer(self._setup, "prepare", shard)
            self._sender.sent(lookup.pin, shard, self._describer(prepared))
            self._ahead.append(_Flight(requests, lookup.pin, prepared))

    def _content(self, digest: Digest) -> Content:
        content = self._backlog.plan.content(digest)
        return as_bytes(content) if self._setup.remote else content

    def _describer(self, prepared: Pending) -> Callable[[], Layouts]:
        return cache(lambda: self._workers.on_preparer(self._setup, "describe", prepared).result())

    def _look_up(self, items: list[Item]) -> StoreLookup:
        lookup: StoreLookup = self._on_replica("look_up", items).result()
        self._emit(lookup)
        return lookup

    def _encode(self, flight: _Flight) -> Pending:
        flight.encoded = flight.encoded or self._on_replica("encode", flight.prepared)
        return flight.encoded

    def _receive(self) -> tuple[dict[RequestHash, bytes], bytes]:
        """Wait for the oldest shard's embeddings. Returns its handoffs and its pin."""
        flight = self._ahead.popleft()
        encoded: Encoded = self._encode(flight).result()
        self._sender.arrived(flight.pin)
        self._emit(encoded)
        self._pace(encoded)
        prepared, handoffs = encoded.prepared, {}
        settled = dict(prepared.failures)
        for request in flight.requests:
            if request.hash not in prepared.handoffs:
                continue
            if part := next((p for p in request.media() if p.item in encoded.errors), None):
                settled[request.hash] = Answer.failed(
                    "encode", encoded.errors[part.item], part.column
                )
            elif self._setup.generates or self._setup.pools:
                handoffs[request.hash] = prepared.handoffs[request.hash]
                self._in_engine.add(request.hash)
            else:
                settled[request.hash] = Answer(None, "encoded", 0, 0)
        self._pass_on(Generated(settled))
        if prepared.deferred:
            self._again.append([one for one in flight.requests if one.hash in prepared.deferred])
        return handoffs, flight.pin

    def _settle(self, generated: Generated) -> bool:
        """Pass answers on, and queue late misses to be sent again. True if the engine is busy."""
        self._misses.update(generated.missed)
        again = [name for name in generated.missed if self._misses[name] < MOST_SENDINGS]
        for name in set(generated.missed) - set(again):
            cause = f"its embeddings vanished from the store {MOST_SENDINGS} times"
            generated.answers[name] = Answer.failed("generate", cause)
        if again := again + generated.returned:
            self._again.append([self._unanswered[name] for name in again])
        self._in_engine.difference_update(again, generated.answers)
        self._pass_on(generated)
        return generated.busy

    def _pass_on(self, generated: Generated) -> None:
        for name in generated.answers:
            del self._unanswered[name], self._misses[name]
        self._emit(generated)

    def _pace(self, encoded: Encoded) -> None:
        """Size shards to a few seconds of work: far above Dask's overhead, well below a commit."""
        fitting = float(MOST_SHARD_ITEMS)
        if count := len(encoded.stored):
            seconds = max(encoded.seconds, encoded.prepared.seconds)
            share = min(SHARD_SECONDS / seconds, SHIPMENT_BYTES / 2 / max(encoded.shipped_bytes, 1))
            fitting = min(fitting, count * share)
        self._shard_items = max(1, min(round(fitting), 2 * self._shard_items))

    def _on_replica(self, method: str, *args: object) -> Pending:
        return self._workers.on_replica(self._setup, self._replica, method, *args)
