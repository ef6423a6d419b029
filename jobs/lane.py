"""Drives shards through look-up, prepare, encode and generate, for one replica."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from mmbatch.jobs.workers import Pending, Workers
from mmbatch.pipeline.key_cache import Layouts, Sender
from mmbatch.pipeline.messages import SHIPMENT_BYTES, Encoded, Generated, Holdings, Setup
from mmbatch.pipeline.plan import Plan
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash

Event = Holdings | Encoded | Generated
MOST_SENDINGS = 4
SHARD_SECONDS = 5.0
MOST_SHARD_ITEMS = 128


@dataclass
class _Flight:
    requests: list[Request]
    lease: bytes
    prepared: Pending
    encoded: Pending | None = None


class Lane:
    """A few shards are prepared ahead, one is encoded ahead, and that bounds the memory in flight.

    Everything that happens is passed to `emit`; each request's answer exactly once.
    """

    def __init__(
        self,
        workers: Workers,
        setup: Setup,
        replica: int,
        plan: Plan,
        emit: Callable[[Event], None],
    ) -> None:
        self._workers, self._setup, self._replica = workers, setup, replica
        self._plan, self._emit = plan, emit
        self._sender = Sender(self._look_up, plan.source)
        self._ahead: deque[_Flight] = deque()
        self._again: deque[list[Request]] = deque()
        self._in_engine: dict[RequestHash, Request] = {}
        self._misses: Counter[RequestHash] = Counter()
        self._shard_items = 2

    def run(self) -> None:
        self._send_ahead()
        while self._ahead or self._in_engine:
            handoffs, lease = self._receive() if self._ahead else ({}, None)
            self._send_ahead()
            generating = self._on_replica("generate", handoffs, lease, not self._ahead)
            if self._ahead:
                self._encode(self._ahead[0])
            while self._settle(generating.result()):
                generating = self._on_replica("generate", {}, None, not self._ahead)
            self._send_ahead()

    def _send_ahead(self) -> None:
        while len(self._ahead) < self._workers.preparer_count + 1:
            requests = (
                self._again.popleft() if self._again else self._plan.next_shard(self._shard_items)
            )
            if not requests:
                return
            shard, holdings = self._sender.pack(requests)
            prepared = self._workers.on_preparer(self._setup, "prepare", shard)
            self._sender.sent(holdings.lease, shard, self._describer(prepared))
            self._ahead.append(_Flight(requests, holdings.lease, prepared))

    def _describer(self, prepared: Pending) -> Callable[[], Layouts]:
        return cache(lambda: self._workers.on_preparer(self._setup, "describe", prepared).result())

    def _look_up(self, items: list[Item]) -> Holdings:
        holdings: Holdings = self._on_replica("look_up", items).result()
        self._emit(holdings)
        return holdings

    def _encode(self, flight: _Flight) -> Pending:
        flight.encoded = flight.encoded or self._on_replica("encode", flight.prepared)
        return flight.encoded

    def _receive(self) -> tuple[dict[RequestHash, bytes], bytes]:
        """Wait for the oldest shard's embeddings. Returns its handoffs and its lease."""
        flight = self._ahead.popleft()
        encoded: Encoded = self._encode(flight).result()
        self._sender.arrived(flight.lease)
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
            elif self._setup.generates:
                handoffs[request.hash] = prepared.handoffs[request.hash]
                self._in_engine[request.hash] = request
            else:
                settled[request.hash] = Answer(None, "encoded", 0, 0)
        self._emit(Generated(settled))
        if prepared.deferred:
            self._again.append([one for one in flight.requests if one.hash in prepared.deferred])
        return handoffs, flight.lease

    def _settle(self, generated: Generated) -> bool:
        """Pass answers on, and queue late misses to be sent again. True if the engine is busy."""
        self._misses.update(generated.missed)
        again = [name for name in generated.missed if self._misses[name] < MOST_SENDINGS]
        for name in set(generated.missed) - set(again):
            cause = f"its embeddings vanished from the store {MOST_SENDINGS} times"
            generated.answers[name] = Answer.failed("generate", cause)
        if again:
            self._again.append([self._in_engine.pop(name) for name in again])
        for name in generated.answers:
            del self._in_engine[name], self._misses[name]
        self._emit(generated)
        return generated.busy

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
