"""The requests that no feeder has: those still in the queue, and those that a lost worker left."""

import threading
from collections import Counter, deque
from collections.abc import Iterable

from mmbatch.jobs.cluster.calls import ReplicaClient
from mmbatch.jobs.cluster.workers import Worker
from mmbatch.jobs.run.feeding.router import Router
from mmbatch.pipeline.request import Answer, Request, RequestHash
from mmbatch.pipeline.stages.ordering import RequestQueue

LOSSES_BEFORE_ISOLATION = 2
LOSSES_BEFORE_FAILURE = 5
SUSPECTS_AT_ONCE = 32
MOST_HALVINGS = 3


class Backlog:
    """A request that keeps being there when a worker dies runs in a small group, then alone."""

    def __init__(self, queue: RequestQueue) -> None:
        self.halvings = 0  # of the batch: most workers that die twice over are out of memory
        self._router = Router(queue)
        self._returned: deque[Request] = deque()
        self._suspects: deque[Request] = deque()
        self._losses: Counter[RequestHash] = Counter()
        self._lock = threading.Lock()

    @property
    def has_more(self) -> bool:
        return bool(self._returned or self._suspects or self._router.has_more)

    def join(self, replica: ReplicaClient) -> None:
        """A feeder starts. It waits a moment if all that is left is for other hosts."""
        self._router.join(replica)
        if not (self._returned or self._suspects):
            self._router.wait_for_work(replica.worker)

    def next_parcel(self, most_items: int, enough_requests: int, worker: Worker) -> list[Request]:
        """It may be empty although there is more, if that is for other hosts."""
        with self._lock:
            if self._returned:
                # As many requests as items: their sizes are no longer known.
                count = min(most_items, len(self._returned))
                return [self._returned.popleft() for _ in range(count)]
        return self._router.next_parcel(most_items, enough_requests, worker)

    def next_suspects(self) -> list[Request]:
        """To be run with nothing else. Most were only there when a host was preempted."""
        group: list[Request] = []
        with self._lock:
            while self._suspects and len(group) < SUSPECTS_AT_ONCE:
                if self._losses[self._suspects[0].hash] > LOSSES_BEFORE_ISOLATION:
                    return group or [self._suspects.popleft()]
                group.append(self._suspects.popleft())
        return group

    def give_back(
        self, requests: Iterable[Request], *, replica_died: bool
    ) -> dict[RequestHash, Answer]:
        """Returns the failures of requests that won't be tried again."""
        failures = {}
        suspects = 0
        with self._lock:
            for request in requests:
                self._losses[request.hash] += 1
                losses = self._losses[request.hash]
                if losses >= LOSSES_BEFORE_FAILURE:
                    cause = f"a worker died {losses} times with this row, as it does out of memory"
                    failures[request.hash] = Answer.failed("worker", cause)
                elif losses >= LOSSES_BEFORE_ISOLATION:
                    self._suspects.append(request)
                    suspects += 1
                else:
                    self._returned.append(request)
            # Small batches are slow, so deaths alone don't shrink them far.
            if replica_died and suspects > SUSPECTS_AT_ONCE:
                self.halvings = min(self.halvings + 1, MOST_HALVINGS)
        return failures
