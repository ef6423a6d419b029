"""The requests that no lane has: those still in the plan, and those that a lost worker left."""

import threading
from collections import Counter, deque
from collections.abc import Iterable

from mmbatch.pipeline.plan import Plan
from mmbatch.pipeline.request import Answer, Request, RequestHash

LOSSES_BEFORE_ISOLATION = 2
LOSSES_BEFORE_FAILURE = 4


class Backlog:
    """A request that keeps being there when a worker dies is run alone, and at last fails alone."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.halvings = 0  # of the batch: most workers that die twice over are out of memory
        self._returned: deque[Request] = deque()
        self._suspects: deque[Request] = deque()
        self._losses: Counter[RequestHash] = Counter()
        self._lock = threading.Lock()

    @property
    def has_more(self) -> bool:
        return bool(self._returned or self._suspects or self.plan.has_more)

    def next_shard(self, most_items: int) -> list[Request]:
        with self._lock:
            # As many requests as items: their sizes are no longer known.
            count = min(most_items, len(self._returned))
            return [self._returned.popleft() for _ in range(count)] or self.plan.next_shard(
                most_items
            )

    def next_suspect(self) -> Request | None:
        with self._lock:
            return self._suspects.popleft() if self._suspects else None

    def give_back(
        self, requests: Iterable[Request], replica_died: bool
    ) -> dict[RequestHash, Answer]:
        """Returns the failures of requests that won't be tried again."""
        failures, suspects = {}, 0
        with self._lock:
            for request in requests:
                self._losses[request.hash] += 1
                if (losses := self._losses[request.hash]) >= LOSSES_BEFORE_FAILURE:
                    cause = f"a worker died {losses} times with this row, as it does out of memory"
                    failures[request.hash] = Answer.failed("worker", cause)
                elif losses >= LOSSES_BEFORE_ISOLATION:
                    self._suspects.append(request)
                    suspects += 1
                else:
                    self._returned.append(request)
            self.halvings += replica_died and suspects > 1
        return failures
