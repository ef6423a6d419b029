"""Stops a run that is going nowhere: nearly every row fails alike, or workers keep dying."""

import re
from collections import defaultdict

from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.jobs.run.feeding.dispatch import Event
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Encoded, Generated, Prepared
from mmbatch.pipeline.request import Answer, RequestHash

LEAST_FAILURES = 100
SHARE = 0.95
MOST_LOSSES = 8
MOST_CAUSES = 1000
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # numbers and paths


def without_particulars(error: str) -> str:
    """What errors with one cause have in common."""
    return _PARTICULARS.sub("", error)


class CircuitBreaker:
    """A row counts as good from its handoff on, since failures come back sooner than answers."""

    def __init__(self, allow_failed: float) -> None:
        self._enabled = allow_failed < SHARE
        self._tried = 0.0
        self._causes: dict[str, float] = defaultdict(float)
        self._examples: dict[str, str] = {}
        self._shares: dict[RequestHash, float] = {}  # how much of a row each request counts for
        self._losses = 0

    def count_scan_failure(self, failure: Answer) -> None:
        self._count(failure, 1)

    def end_scan(self, rows: int, rows_reused: int) -> None:
        """From here on, the scan's failures no longer count, and reused rows count as good."""
        self._check(rows)
        self._causes.clear()
        self._tried = rows_reused

    def watch(self, event: Event | None, replicas: int, rows_left: int) -> None:
        if isinstance(event, WorkerLost):
            self._count_loss(event, replicas)
        elif isinstance(event, Encoded):
            self._count_tried(event.prepared)
        elif isinstance(event, Generated) and event.answers:
            self._losses = 0
            for request, answer in event.answers.items():
                self._count(answer, self._shares.pop(request, 0.0))
            if rows_left > LEAST_FAILURES:
                self._check(self._tried)

    def _count_loss(self, loss: WorkerLost, replicas: int) -> None:
        self._losses += 1
        if self._losses >= MOST_LOSSES * max(replicas, 1):
            raise RunError(
                f"Workers died {self._losses} times with no row answered, last {loss.worker.name}. "
                "If memory is short, lower engine.kv_tokens or decode_workers."
            )

    def _count_tried(self, prepared: Prepared) -> None:
        """The queue puts rows on one item side by side, and one bad item is one failure."""
        requests = [*prepared.handoffs, *prepared.failures]
        share = 1.0
        if prepared.keys and requests:
            share = min(1.0, len(prepared.keys) / len(requests))
        self._shares.update(dict.fromkeys(requests, share))
        self._tried += share * len(requests)

    def _count(self, answer: Answer, share: float) -> None:
        if not answer.error:
            return
        cause = without_particulars(answer.error)
        if cause in self._causes or len(self._causes) < MOST_CAUSES:
            self._causes[cause] += share
            self._examples.setdefault(cause, answer.error)

    def _check(self, tried: float) -> None:
        if not (self._enabled and self._causes):
            return
        commonest = max(self._causes, key=lambda cause: self._causes[cause])
        if self._causes[commonest] >= max(LEAST_FAILURES, SHARE * tried):
            raise RunError(
                "Stopped early, because nearly every row fails alike:\n"
                f"  {self._examples[commonest]}\n"
                "Mend that, or set allow_failed to 1 to go through all rows."
            )
