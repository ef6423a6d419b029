"""Stops a run that is going nowhere: nearly every row fails alike, or workers keep dying."""

import re
from collections import defaultdict

from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Encoded, Generated
from mmbatch.pipeline.request import Answer

LEAST_FAILURES = 100
SHARE = 0.95
MOST_LOSSES = 8
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # numbers and paths


def without_particulars(error: str) -> str:
    """What errors with one cause have in common."""
    return _PARTICULARS.sub("", error)


class Breaker:
    """A row counts as good from its handoff on, since failures come back sooner than answers."""

    def __init__(self, allow_failed: float) -> None:
        self._enabled = allow_failed < SHARE
        self._tried = 0.0
        self._causes: dict[str, float] = defaultdict(float)
        self._examples: dict[str, str] = {}
        self._weights: dict[bytes, float] = {}
        self._losses = 0

    def count_scanned(self, failure: Answer | None) -> None:
        """A row that the scan settled: failed, or answered by an earlier run."""
        self._tried += 1
        if failure and failure.error:
            self._count(failure.error, 1)

    def check_scan(self, rows: int) -> None:
        self._check(rows)
        self._tried -= sum(self._causes.values())
        self._causes.clear()

    def watch(self, event: object, replicas: int, rows_left: int) -> None:
        if isinstance(event, WorkerLost):
            self._losses += 1
            if self._losses >= MOST_LOSSES * max(replicas, 1):
                raise RunError(
                    f"Workers died {self._losses} times with no row answered, last {event}. "
                    "If memory is short, lower engine.kv_tokens or decode_workers."
                )
        elif isinstance(event, Encoded):
            # The plan puts rows on one item side by side, and one bad item is one failure.
            prepared = event.prepared
            names = [*prepared.handoffs, *prepared.failures]
            weight = min(1.0, len(prepared.keys) / len(names)) if prepared.keys and names else 1.0
            self._weights |= dict.fromkeys(names, weight)
            self._tried += weight * len(names)
        elif isinstance(event, Generated) and event.answers:
            self._losses = 0
            for name, answer in event.answers.items():
                weight = self._weights.pop(name, 0.0)
                if answer.error:
                    self._count(answer.error, weight)
            if rows_left > LEAST_FAILURES:
                self._check(self._tried)

    def _count(self, error: str, weight: float) -> None:
        cause = without_particulars(error)
        if cause in self._causes or len(self._causes) < 1000:
            self._causes[cause] += weight
            self._examples.setdefault(cause, error)

    def _check(self, tried: float) -> None:
        cause = max(self._causes, key=self._causes.__getitem__, default="")
        if self._enabled and self._causes[cause] >= max(LEAST_FAILURES, SHARE * tried):
            raise RunError(
                f"Stopped early, because nearly every row fails alike:\n  {self._examples[cause]}\n"
                "Mend that, or set allow_failed to 1 to go through all rows."
            )
