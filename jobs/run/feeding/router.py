"""Sends each request to the host whose store has its items, unless another would stand idle."""

import threading
import time
from dataclasses import dataclass, field

from mmbatch.jobs.cluster.calls import ReplicaClient
from mmbatch.jobs.cluster.workers import MODEL, Worker
from mmbatch.jobs.run.feeding.store_choice import best_stores
from mmbatch.jobs.run.feeding.subqueue import Subqueue, Waiting
from mmbatch.pipeline.protocol import StoreContents
from mmbatch.pipeline.request import Request
from mmbatch.pipeline.stages.ordering import PARCEL_REQUESTS, RequestQueue

FILTER_BYTES = 128 << 20  # for all stores together
WAITING_BYTES = 32 << 20  # of the requests in all subqueues
LONG_WAIT_SECONDS = 10.0  # for a subqueue's own replicas; after that, any may serve it
LOADING_SECONDS = 30.0  # that the first replica waits for the others to tell of their stores
FEWEST_FOUND = 0.005  # of the requests; filters find fewer than this by chance
IDLE_SECONDS = 1.0
POLL_SECONDS = 0.1


@dataclass
class _Store:
    """Its pace counts from when its subqueue was last empty, as while it waited for the scan."""

    contents: StoreContents
    subqueue: Subqueue = field(default_factory=Subqueue)
    busy_since: float = 0.0
    last_served: float = 0.0
    served: int = 0  # requests that its replicas have taken since then

    def add(self, waiting: Waiting) -> None:
        if not self.subqueue:
            self.busy_since = self.last_served = time.monotonic()
            self.served = 0
        self.subqueue.add(waiting)

    def wait_seconds(self, now: float) -> float:
        """How long its subqueue will take at the pace so far, or has already stood still."""
        busy = now - self.busy_since
        if busy < LONG_WAIT_SECONDS:  # too early to tell
            return busy
        at_pace = len(self.subqueue) * busy / max(self.served, 1)
        return max(at_pace, now - self.last_served)


class Router:
    """It reads ahead in the queue, into a subqueue for each store and a common one for the rest.

    With one store, or only empty ones, parcels come straight from the queue. A store's contents are
    those at the time when its first replica joined.
    """

    def __init__(self, queue: RequestQueue) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._replicas: dict[Worker, ReplicaClient] = {}  # those that may have a store of their own
        self._store_of: dict[Worker, bytes] = {}
        self._stores: dict[bytes, _Store] = {}
        self._asking: dict[bytes, threading.Lock] = {}
        self._loading = 0  # replicas that have yet to tell of their store
        self._first_joined: float | None = None
        self._common = Subqueue()
        self._routed = 0
        self._found = 0

    @property
    def has_more(self) -> bool:
        with self._lock:
            return self._queue.has_more or any(self._subqueues())

    def join(self, replica: ReplicaClient) -> None:
        if replica.setup.remote and not replica.setup.server:
            with self._lock:
                self._replicas[replica.worker] = replica

    def wait_for_work(self, worker: Worker) -> None:
        """Returns when the worker has some, or nobody has, or after a moment."""
        deadline = time.monotonic() + IDLE_SECONDS
        while self._is_routed(worker) and self.has_more and time.monotonic() < deadline:
            with self._lock:
                if self._subqueue_for(worker, 1):
                    return
            time.sleep(POLL_SECONDS)

    def next_parcel(self, most_items: int, enough_requests: int, worker: Worker) -> list[Request]:
        is_routed = self._is_routed(worker)
        with self._lock:
            if not is_routed:
                return self._queue.next_parcel(most_items, enough_requests)
            subqueue = self._subqueue_for(worker, enough_requests)
            parcel = subqueue.next_parcel(most_items, enough_requests) if subqueue else []
            own = self._own_store(worker)
            if own:
                own.served += len(parcel)
                own.last_served = time.monotonic()
            return parcel

    def _is_routed(self, worker: Worker) -> bool:
        """Also brings what is known of the hosts up to date."""
        replica = self._replicas.get(worker)
        if replica is None:
            return False
        present = replica.cluster.workers(MODEL)
        if len(present) > 1 and worker not in self._store_of:
            self._ask_about_store(replica, FILTER_BYTES // len(present))
        with self._lock:
            self._follow(present)
            return self._has_choice() or any(self._subqueues())

    def _has_choice(self) -> bool:
        stores = [store.contents for store in self._stores.values()]
        has_keys = any(store.stored.count or store.evicted.count for store in stores)
        return has_keys and len(stores) + self._loading > 1

    def _ask_about_store(self, replica: ReplicaClient, most_bytes: int) -> None:
        """Only the replica's own feeder waits for this, and those that share its store."""
        identity = replica.store_identity().result()
        with self._asking.setdefault(identity, threading.Lock()):
            with self._lock:
                if identity in self._stores:
                    self._store_of[replica.worker] = identity
                    return
            contents = replica.store_contents(most_bytes).result()
            assert contents
            with self._lock:
                self._stores[identity] = _Store(contents)
                self._store_of[replica.worker] = identity
                if self._first_joined is None:
                    self._first_joined = time.monotonic()
                self._route_again(self._subqueues())

    def _follow(self, present: list[Worker]) -> None:
        """Forgets the stores that have no replica left."""
        for worker in self._store_of.keys() - set(present):
            del self._store_of[worker]
        gone = self._stores.keys() - self._store_of.values()
        if gone:
            self._route_again([self._stores.pop(identity).subqueue for identity in gone])
        self._loading = len(present) - len(self._store_of)

    def _subqueue_for(self, worker: Worker, wanted: int) -> Subqueue | None:
        store = self._own_store(worker)
        own = store.subqueue if store else Subqueue()
        while self._has_choice() and self._has_room():
            common = 0 if self._awaits_stores() else len(self._common)
            if max(len(own), common) >= wanted or not self._read_ahead():
                break
        if not self._awaits_stores() and len(self._common) > len(own):
            return self._common
        return own or self._subqueue_to_help()

    def _subqueue_to_help(self) -> Subqueue | None:
        """A miss costs an idle replica nothing, but a hit that comes soon is sooner done."""
        stores = list(self._stores.values())
        is_blocked = not self._has_room() and self._queue.has_more
        if not is_blocked or self._awaits_stores():
            now = time.monotonic()
            stores = [store for store in stores if store.wait_seconds(now) > LONG_WAIT_SECONDS]
        return max((store.subqueue for store in stores), key=len, default=None)

    def _awaits_stores(self) -> bool:
        """Whether the common subqueue is kept for loading replicas, which may have its items.

        That is likely only if the stores known so far have some of this run's.
        """
        if self._first_joined is None or not self._loading:
            return False
        is_early = time.monotonic() - self._first_joined < LOADING_SECONDS
        return is_early and self._found > FEWEST_FOUND * self._routed

    def _read_ahead(self) -> bool:
        requests = self._queue.next_parcel(PARCEL_REQUESTS, PARCEL_REQUESTS)
        self._route([Waiting.of(request, 1 / len(requests)) for request in requests])
        return bool(requests)

    def _route_again(self, subqueues: list[Subqueue]) -> None:
        batch = []
        for subqueue in subqueues:
            batch += subqueue.take_all()
        self._route(batch)

    def _route(self, batch: list[Waiting]) -> None:
        contents = {identity: store.contents for identity, store in self._stores.items()}
        for waiting, identity in zip(batch, best_stores(batch, contents), strict=True):
            if identity is None:
                self._common.add(waiting)
            else:
                self._stores[identity].add(waiting)
                self._found += 1
        self._routed += len(batch)

    def _own_store(self, worker: Worker) -> _Store | None:
        return self._stores.get(self._store_of.get(worker, b""))

    def _subqueues(self) -> list[Subqueue]:
        return [self._common, *(store.subqueue for store in self._stores.values())]

    def _has_room(self) -> bool:
        return sum(subqueue.size for subqueue in self._subqueues()) < WAITING_BYTES
