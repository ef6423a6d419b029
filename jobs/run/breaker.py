"""Stops a run that is going nowhere: nearly every row fails alike, or workers keep dying."""

import re
from collections import defaultdict
from collections.abc import Callable

from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.jobs.run.feeding.dispatch import Event
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Encoded, Generated, Prepared
from mmbatch.pipeline.request import Answer, RequestHash

LEAST_FAILURES = 100
SHARE = 0.95
SAMPLE_REQUESTS = 32
MOST_LOSSES = 8
MOST_CAUSES = 1000
_PARTICULARS = re.compile(r"\S*[\d/]\S*")  # numbers and paths


def without_particulars(error: str) -> str:
    """What errors with one cause have in common."""
    return _PARTICULARS.sub("", error)


class _Causes:
    def __init__(self) -> None:
        self._rows: dict[str, float] = defaultdict(float)
        self._examples: dict[str, str] = {}

    def count(self, answer: Answer, share: float) -> None:
        if not answer.error:
            return
        cause = without_particulars(answer.error)
        if cause in self._rows or len(self._rows) < MOST_CAUSES:
            self._rows[cause] += share
            self._examples.setdefault(cause, answer.error)

    def of_nearly_all(self, tried: float, least: int) -> str | None:
        """An example, if nearly all of these rows have one cause."""
        commonest = max(self._rows, key=lambda cause: self._rows[cause], default=None)
        if commonest is not None and self._rows[commonest] >= max(least, SHARE * tried):
            return self._examples[commonest]
        return None


class CircuitBreaker:
    """A row counts as good from its handoff on, since failures come back sooner than answers.

    Rows come in about the input's order, and only its first ones may be bad. So before it stops a
    run, it has a sample of the other rows tried.
    """

    def __init__(self, allow_failed: float, sample: Callable[[int], list[RequestHash]]) -> None:
        """`sample` lets about this many requests from all over the queue come next."""
        self._enabled = allow_failed < SHARE
        self._take_sample = sample
        self._tried = 0.0
        self._in_scan = _Causes()
        self._in_stages = _Causes()
        self._shares: dict[RequestHash, float] = {}  # how much of a row each request counts for
        self._sample: dict[RequestHash, Answer | None] = {}
        self._losses = 0

    def count_split(self, rows_reused: int, failures: list[Answer]) -> None:
        """Reused rows count as good."""
        self._tried += rows_reused
        for failure in failures:
            self._in_scan.count(failure, 1)

    def end_scan(self, rows: int) -> None:
        example = self._in_scan.of_nearly_all(rows, LEAST_FAILURES)
        if example and self._enabled:
            raise _stop(example)

    def watch(self, event: Event | None, replicas: int, rows_left: int | None) -> None:
        """`rows_left` is None while the scan goes on."""
        if isinstance(event, WorkerLost):
            self._count_loss(event, replicas)
        elif isinstance(event, Encoded):
            self._count_tried(event.prepared)
        elif isinstance(event, Generated) and event.answers:
            self._losses = 0
            for request, answer in event.answers.items():
                self._in_stages.count(answer, self._shares.pop(request, 0.0))
                if request in self._sample:
                    self._sample[request] = answer
            if self._enabled and (rows_left is None or rows_left > LEAST_FAILURES):
                self._check(has_scan_ended=rows_left is not None)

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

    def _check(self, *, has_scan_ended: bool) -> None:
        """The sample is asked for early, since it comes behind the parcels on their way."""
        if not self._sample:
            if not self._in_stages.of_nearly_all(self._tried, LEAST_FAILURES // 4):
                return
            self._sample = dict.fromkeys(self._take_sample(SAMPLE_REQUESTS))
            if not (self._sample or has_scan_ended):
                return
        in_sample = _Causes()
        for answer in self._sample.values():
            if answer is None:
                return
            in_sample.count(answer, 1)
        if self._sample and not in_sample.of_nearly_all(len(self._sample), least=1):
            self._sample = {}
            self._in_stages = _Causes()
        example = self._in_stages.of_nearly_all(self._tried, LEAST_FAILURES)
        if example:
            raise _stop(example)


def _stop(example: str) -> RunError:
    return RunError(
        "Stopped early, because nearly every row fails alike:\n"
        f"  {example}\n"
        "Mend that, or set allow_failed to 1 to go through all rows."
    )
