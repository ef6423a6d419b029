"""Takes parcels through look-up, prepare, encode and generate, for one replica."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

from mmbatch.jobs.cluster.calls import DecodeClient, ReplicaClient
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Pending, WorkerLost
from mmbatch.jobs.run.feeding.backlog import Backlog
from mmbatch.jobs.run.feeding.delivery import Delivery
from mmbatch.jobs.run.feeding.dispatch import Emit, Fed
from mmbatch.jobs.run.feeding.parcel_sizes import ParcelSizes
from mmbatch.pipeline.media.content import CHANGED
from mmbatch.pipeline.protocol import (
    Encoded,
    Generated,
    Handoffs,
    Layouts,
    Mode,
    Parcel,
    Prepared,
    StoreLookup,
)
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash, distinct_items
from mmbatch.pipeline.stages.key_cache import Sender

MOST_SENDINGS = 4


class _LookingUp(NamedTuple):
    requests: list[Request]
    items: list[Item]
    lookup: Pending[StoreLookup]


@dataclass
class _ParcelInFlight:
    requests: list[Request]
    pin: bytes
    prepared: Pending[Prepared]
    encoded: Pending[Encoded] | None = None


class Feeder:
    """Only a few parcels are prepared and encoded ahead, and that bounds the memory in flight.

    Everything that happens is passed to `emit`; each request's answer exactly once.
    """

    def __init__(
        self,
        replica: ReplicaClient,
        decoders: DecodeClient,
        delivery: Delivery,
        backlog: Backlog,
        emit: Emit,
        sizes: ParcelSizes,
    ) -> None:
        self._replica = replica
        self._decoders = decoders
        self._delivery = delivery
        self._backlog = backlog
        self._emit = emit
        self._sizes = sizes
        self._sender = Sender()
        self._looking_up: deque[_LookingUp] = deque()
        self._in_flight: deque[_ParcelInFlight] = deque()
        self._to_resend: deque[list[Request]] = deque()
        self._in_engine: set[RequestHash] = set()
        self._unanswered: dict[RequestHash, Request] = {}
        self._misses: Counter[RequestHash] = Counter()
        self._read_again: set[RequestHash] = set()
        self._isolating = False  # suspects run with no other request

    def run(self) -> None:
        """Until the backlog is empty, or a worker is lost: then what is unanswered goes back."""
        try:
            self._replica.reset(self._backlog.halvings).result()
            self._backlog.join(self._replica)
            self._feed()
            self._isolating = True
            while suspects := self._backlog.next_suspects():
                self._to_resend.append(suspects)
                self._feed()
            self._replica.flush().result()
        except WorkerLost as loss:
            # By name, since one process may be both the replica and a decode worker.
            replica_died = loss.worker.name == self._replica.worker.name
            failures = self._backlog.give_back(self._unanswered.values(), replica_died=replica_died)
            self._emit(Generated(failures))
            raise

    def _feed(self) -> None:
        """Each round sends all of its calls to the replica before it waits for any of them."""
        while True:
            started = time.perf_counter()
            if not self._in_flight:
                self._look_ahead()
                self._send_looked_up()
            if not (self._in_flight or self._in_engine):
                return
            handoffs: Handoffs = {}
            pin = None
            if self._in_flight:
                parcel = self._in_flight.popleft()
                handoffs = self._receive(parcel)
                pin = parcel.pin
            self._look_ahead()
            self._generate(handoffs, pin)
            self._emit(Fed(started, time.perf_counter()))

    def _look_ahead(self) -> None:
        """Keeps a parcel for each of this replica's decode workers, and some for the encoder."""
        decode_workers = len(self._replica.cluster.workers(DECODE)) or 1
        replicas = len(self._replica.cluster.workers(MODEL)) or 1
        wanted = math.ceil(decode_workers / replicas) + self._sizes.encoded_ahead
        while len(self._in_flight) + len(self._looking_up) < wanted:
            requests = self._next_parcel()
            if not requests:
                return
            for request in requests:
                self._unanswered[request.hash] = request
            items = distinct_items(requests)
            self._looking_up.append(_LookingUp(requests, items, self._replica.look_up(items)))

    def _send_looked_up(self) -> None:
        while self._looking_up:
            requests, items, lookup = self._looking_up.popleft()
            self._send(requests, items, lookup.result())

    def _next_parcel(self) -> list[Request]:
        if self._to_resend:
            return self._to_resend.popleft()
        if self._isolating:
            return []
        worker = self._replica.worker
        return self._backlog.next_parcel(self._sizes.items, self._sizes.requests, worker)

    def _send(self, requests: list[Request], items: list[Item], lookup: StoreLookup) -> None:
        self._emit(lookup)
        parcel = Parcel(requests, lookup.keys, self._sender.layouts(items, lookup), {})
        missing = [item for item in items if item not in parcel.layouts]
        prepared = self._delivery.prepare(self._decoders, parcel, missing)

        @cache
        def wait_for_layouts() -> Layouts:
            return self._decoders.layouts(prepared).result()

        self._sender.sent(lookup.pin, missing, wait_for_layouts)
        self._in_flight.append(_ParcelInFlight(requests, lookup.pin, prepared))

    def _encode_ahead(self) -> None:
        for parcel in islice(self._in_flight, self._sizes.encoded_ahead):
            self._encode(parcel)

    def _encode(self, parcel: _ParcelInFlight) -> Pending[Encoded]:
        if parcel.encoded is None:
            parcel.encoded = self._replica.encode(parcel.prepared)
        return parcel.encoded

    def _receive(self, parcel: _ParcelInFlight) -> Handoffs:
        """Waits for the parcel's embeddings, and returns the handoffs that go on to the engine."""
        encoded = self._encode(parcel).result()
        self._sender.arrived(parcel.pin)
        self._emit(encoded)
        self._sizes.note_encoded(encoded)
        prepared = encoded.prepared
        handoffs = {}
        answers = dict(prepared.failures)
        again = list(prepared.deferred)
        unread = list(prepared.out_of_reach)
        for request in parcel.requests:
            if request.hash in answers and self._may_have_copy(request, answers[request.hash]):
                del answers[request.hash]
                again.append(request.hash)
                unread += request.distinct_items()
            if request.hash not in prepared.handoffs:
                continue
            failure = _encoding_failure(request, encoded) if encoded.errors else None
            if failure:
                answers[request.hash] = failure
            elif self._replica.setup.mode is Mode.ENCODE:
                answers[request.hash] = Answer(None, "encoded", 0, 0)
            else:
                handoffs[request.hash] = prepared.handoffs[request.hash]
                self._in_engine.add(request.hash)
        if unread:
            self._delivery.send_by_driver(parcel.prepared.worker, parcel.requests, unread)
        self._pass_on(Generated(answers))
        self._resend(again)
        return handoffs

    def _may_have_copy(self, request: Request, failure: Answer) -> bool:
        """A file went while it was decoded. Once, the driver looks for another with its bytes."""
        if request.hash in self._read_again or not str(failure.error).endswith(CHANGED):
            return False
        self._read_again.add(request.hash)
        return True

    def _generate(self, handoffs: Handoffs, pin: bytes | None) -> None:
        """Returns when the engine wants more requests."""
        drain = not (self._in_flight or self._looking_up)
        generating = self._replica.generate(handoffs, pin=pin, drain=drain)
        self._encode_ahead()
        self._send_looked_up()
        while True:
            generated = generating.result()
            self._take_answers(generated)
            if not generated.busy:
                break
            generating = self._replica.generate({}, pin=None, drain=drain)
        if drain and self._in_engine:  # it has forgotten them, so it restarted between two calls
            raise WorkerLost(self._replica.worker)

    def _take_answers(self, generated: Generated) -> None:
        """Passes answers on, and queues late misses to be sent again."""
        again = []
        for request in generated.missed:
            self._misses[request] += 1
            if self._misses[request] < MOST_SENDINGS:
                again.append(request)
            else:
                cause = f"its embeddings vanished from the store {MOST_SENDINGS} times"
                generated.answers[request] = Answer.failed("generate", cause)
        again += generated.returned
        self._resend(again)
        self._in_engine.difference_update(again, generated.answers)
        self._sizes.note_answers(sum(not answer.error for answer in generated.answers.values()))
        self._pass_on(generated)

    def _resend(self, requests: list[RequestHash]) -> None:
        if requests:
            self._to_resend.append([self._unanswered[request] for request in requests])

    def _pass_on(self, generated: Generated) -> None:
        for request in generated.answers:
            del self._unanswered[request]
            self._misses.pop(request, None)
            self._read_again.discard(request)
        self._emit(generated)


def _encoding_failure(request: Request, encoded: Encoded) -> Answer | None:
    for part in request.media():
        if part.item in encoded.errors:
            return Answer.failed("encode", encoded.errors[part.item], part.column)
    return None
