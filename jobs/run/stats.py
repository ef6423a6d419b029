"""Counts what a run did, from what the stages say they did."""

import platform
import time
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.jobs.run.rates import Work
from mmbatch.jobs.spec.job import Job
from mmbatch.pipeline.protocol import Encoded, Generated, Hardware, StoreLookup
from mmbatch.pipeline.request import Answer, Item
from mmbatch.pipeline.scratch import DistinctCounter

REPORT_VERSION = 1
COUNTS = (
    "rows",
    "rows_reused",
    "rows_answered",
    "rows_failed",
    "media_items",
    "media_unique",
    "media_decoded",
    "media_encoded",
    "encoder_units",
    "store_hits",
    "late_misses",
    "worker_losses",
    "shipped_bytes",
    "prompt_tokens",
    "prefill_tokens",
    "output_tokens",
)
LIBRARIES = (
    "mmbatch",
    "torch",
    "torchvision",
    "transformers",
    "pyarrow",
    "distributed",
    "lmdb",
    "pillow",
    "av",
)
ERRORS_KEPT = 20


class RunStats:
    def __init__(self, started: float) -> None:
        self._started = started
        self._requests = 0
        self.counts = dict.fromkeys(COUNTS, 0)
        self.seconds = dict.fromkeys(
            ("startup", "scan", "decode", "encode", "generate", "commit"), 0.0
        )
        self.hardware: Hardware | None = None
        self._errors: Counter[str] = Counter()
        self._seen = DistinctCounter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def errors(self) -> dict[str, int]:
        return dict(self._errors.most_common())

    def _count_distinct(self, name: str, items: Iterable[Item]) -> None:
        self.counts[name] += self._seen.add(name, map(_identity, items))

    def count_event(self, event: object) -> None:
        if isinstance(event, StoreLookup):
            # What this run encoded itself is no hit.
            self._count_distinct("store_hits", [i for i in event.layouts if not self._encoded(i)])
        elif isinstance(event, Encoded):
            self._count_distinct("media_decoded", event.prepared.decoded)
            self._count_distinct("media_encoded", event.stored)
            self.counts["shipped_bytes"] += event.shipped_bytes
            self.counts["encoder_units"] += event.units
            self.seconds["decode"] += event.prepared.seconds
            self.seconds["encode"] += event.seconds
        elif isinstance(event, WorkerLost):
            self.counts["worker_losses"] += 1
        elif isinstance(event, Generated):
            self.counts["late_misses"] += len(event.missed)
            self.counts["prefill_tokens"] += event.prefill_tokens
            self.counts["output_tokens"] += sum(one.output_tokens for one in event.answers.values())
            self._requests += sum(1 for one in event.answers.values() if one.output_tokens)
            self.seconds["generate"] += event.seconds

    def count_settled(self, failure: Answer | None) -> None:
        """A row with nothing to run: it failed in the scan, or an earlier run answered it."""
        if failure:
            self.count_row(failure)
        else:
            self.counts["rows_reused"] += 1

    def count_row(self, failure: Answer | None) -> None:
        self.counts["rows_failed" if failure else "rows_answered"] += 1
        error = failure and failure.error
        if error and (error in self._errors or len(self._errors) < ERRORS_KEPT):
            self._errors[error] += 1

    def work(self) -> Work:
        seconds, counts = self.seconds, self.counts
        tokens = counts["prefill_tokens"], counts["output_tokens"]
        return Work(counts["encoder_units"], *tokens, self._requests, self.elapsed, seconds)

    def report(self, job: Job, finished: bool) -> dict[str, Any]:
        seconds = {"total": self.elapsed, **self.seconds}
        return {
            "format": REPORT_VERSION,
            "finished": finished,
            **self.counts,
            "errors": self.errors,
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
            "job": job.describe(),
            "versions": {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
            "device": self.hardware and self.hardware.device,
            "precision": self.hardware and self.hardware.precision,
        }

    def close(self) -> None:
        self._seen.close()

    def _encoded(self, item: Item) -> bool:
        return self._seen.has("media_encoded", _identity(item))


def _identity(item: Item) -> bytes:
    return item.digest + item.modality.encode()
