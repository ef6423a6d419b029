"""Sends each request to the host whose store has its items, unless another would stand idle."""

import threading
import time
from dataclasses import dataclass, field

from mmbatch.jobs.cluster.calls import ReplicaClient
from mmbatch.jobs.cluster.workers import MODEL, Worker
from mmbatch.jobs.run.feeding.lanes import Lane, Waiting, best_stores
from mmbatch.pipeline.protocol import StoreContents
from mmbatch.pipeline.request import Request
from mmbatch.pipeline.stages.ordering import PARCEL_REQUESTS, RequestQueue

FILTER_BYTES = 128 << 20  # for all stores together
WAITING_BYTES = 32 << 20  # of the requests in all lanes
LONG_WAIT_SECONDS = 10.0  # for a lane's own replicas; after that, any may serve it
LOADING_SECONDS = 30.0  # that the first replica waits for the others to tell of their stores
FEWEST_FOUND = 0.005  # of the requests; filters find fewer than this by chance
IDLE_SECONDS = 1.0
POLL_SECONDS = 0.1


@dataclass
class _Store:
    """Its pace counts from when its lane was last empty: before that, it waited for the scan."""

    contents: StoreContents
    lane: Lane = field(default_factory=Lane)
    busy_since: float = 0.0
    last_served: float = 0.0
    served: int = 0  # requests that its replicas have taken since then

    def add(self, waiting: Waiting) -> None:
        if not self.lane:
            self.busy_since = self.last_served = time.monotonic()
            self.served = 0
        self.lane.add(waiting)

    def wait_seconds(self, now: float) -> float:
        """How long its lane will take at the pace so far, or has already stood still."""
        busy = now - self.busy_since
        if busy < LONG_WAIT_SECONDS:  # too early to tell
            return busy
        return max(len(self.lane) * busy / max(self.served, 1), now - self.last_served)


class Router:
    """It reads ahead in the queue, into a lane for each store and a common one for the rest.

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
        self._common = Lane()
        self._routed = 0
        self._found = 0

    @property
    def has_more(self) -> bool:
        with self._lock:
            return self._queue.has_more or any(self._lanes())

    def join(self, replica: ReplicaClient) -> None:
        if replica.setup.remote and not replica.setup.server:
            with self._lock:
                self._replicas[replica.worker] = replica

    def wait_for_work(self, worker: Worker) -> None:
        """Returns when the worker has some, or nobody has, or after a moment."""
        deadline = time.monotonic() + IDLE_SECONDS
        while self._is_routed(worker) and self.has_more and time.monotonic() < deadline:
            with self._lock:
                if self._lane_for(worker, 1):
                    return
            time.sleep(POLL_SECONDS)

    def next_parcel(self, most_items: int, enough_requests: int, worker: Worker) -> list[Request]:
        is_routed = self._is_routed(worker)
        with self._lock:
            if not is_routed:
                return self._queue.next_parcel(most_items, enough_requests)
            lane = self._lane_for(worker, enough_requests)
            parcel = lane.next_parcel(most_items, enough_requests) if lane else []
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
            return self._has_choice() or any(self._lanes())

    def _has_choice(self) -> bool:
        stores = [store.contents for store in self._stores.values()]
        has_keys = any(store.held.count or store.evicted.count for store in stores)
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
                self._route_again(self._lanes())

    def _follow(self, present: list[Worker]) -> None:
        """Forgets the stores that have no replica left."""
        for worker in self._store_of.keys() - set(present):
            del self._store_of[worker]
        gone = self._stores.keys() - self._store_of.values()
        if gone:
            self._route_again([self._stores.pop(identity).lane for identity in gone])
        self._loading = len(present) - len(self._store_of)

    def _lane_for(self, worker: Worker, wanted: int) -> Lane | None:
        store = self._own_store(worker)
        own = store.lane if store else Lane()
        while self._has_choice() and self._has_room():
            common = 0 if self._awaits_stores() else len(self._common)
            if max(len(own), common) >= wanted or not self._read_ahead():
                break
        if not self._awaits_stores() and len(self._common) > len(own):
            return self._common
        return own or self._lane_to_help()

    def _lane_to_help(self) -> Lane | None:
        """A miss costs an idle replica nothing, but a hit that comes soon is sooner done."""
        stores = list(self._stores.values())
        is_held_up = not self._has_room() and self._queue.has_more
        if not is_held_up or self._awaits_stores():
            now = time.monotonic()
            stores = [store for store in stores if store.wait_seconds(now) > LONG_WAIT_SECONDS]
        return max((store.lane for store in stores), key=len, default=None)

    def _awaits_stores(self) -> bool:
        """Whether the common lane is kept for replicas that are loading, and may have its items.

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

    def _route_again(self, lanes: list[Lane]) -> None:
        batch = []
        for lane in lanes:
            batch += lane.take_all()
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

    def _lanes(self) -> list[Lane]:
        return [self._common, *(store.lane for store in self._stores.values())]

    def _has_room(self) -> bool:
        return sum(lane.size for lane in self._lanes()) < WAITING_BYTES
