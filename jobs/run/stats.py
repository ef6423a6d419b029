"""Counts what a run did, from what the stages say they did."""

import platform
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

from mmbatch.jobs.cluster.workers import WorkerLost
from mmbatch.jobs.output.ledger import Finished
from mmbatch.jobs.run.feeding.dispatch import Event, Fed
from mmbatch.jobs.run.feeding.store_fit import StoreFit
from mmbatch.jobs.run.item_counts import ItemCounts
from mmbatch.jobs.run.rates import Work
from mmbatch.models.inputs.reasoning import MARKS, split_without_prompt
from mmbatch.pipeline.protocol import Encoded, Generated, Hardware, StoreLookup
from mmbatch.pipeline.request import Answer

REPORT_VERSION = 1
COUNTS = (
    "rows",
    "rows_reused",
    "rows_answered",
    "rows_failed",
    "rows_unchecked",
    "rows_cut_off",
    "media_items",
    "media_unique",
    "media_decoded",
    "media_encoded",
    "media_bytes_read",
    "encoder_units",
    "store_hits",
    "late_misses",
    "worker_losses",
    "shipped_bytes",
    "prompt_tokens",
    "prefill_tokens",
    "output_tokens",
    "steps",
    "graph_steps",
    "answers_with_reasoning",
    "answers_looping",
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
_ANY_MARK = re.compile("|".join(re.escape(mark) for marks in MARKS for mark in marks[:2]))


class RunStats:
    def __init__(self, started: float) -> None:
        self._started = started
        self._generations = 0  # requests that generated tokens
        self._kernels: dict[str, set[str]] = defaultdict(set)
        self.counts = dict.fromkeys(COUNTS, 0)
        self.seconds = dict.fromkeys(
            ("startup", "scan", "decode", "encode", "generate", "commit"), 0.0
        )
        self.store_seconds = 0.0  # of encoding, spent waiting for the store's disk
        self.scan_waited = 0.0  # the seconds in which the run had nothing to do but scan
        self.fed_seconds = 0.0  # summed over the feeders
        self.feeding: Fed | None = None  # from the first feeder's start to the last one's end
        self.hardware: Hardware | None = None
        self.input_rows = 0  # scanned so far, with those of other shards
        self.expected_input_rows: int | None = None  # it may be an estimate
        self.scan_has_ended = False
        self._first_commit: float | None = None
        self._store_fit = StoreFit()
        self._errors: Counter[str] = Counter()
        self._items = ItemCounts()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @property
    def errors(self) -> dict[str, int]:
        return dict(self._errors.most_common())

    @property
    def rows_to_do(self) -> int:
        """Of the rows scanned so far, those that earlier runs have not answered."""
        return self.counts["rows"] - self.counts["rows_reused"]

    @property
    def rows_done(self) -> int:
        return self.counts["rows_answered"] + self.counts["rows_failed"]

    @property
    def input_rows_left(self) -> int | None:
        """To scan. None if the input's size is unknown, or has turned out larger than expected."""
        if self.scan_has_ended:
            return 0
        if self.expected_input_rows is None or self.expected_input_rows < self.input_rows:
            return None
        return self.expected_input_rows - self.input_rows

    @property
    def rows_left(self) -> int | None:
        """To answer, if the rest of the input is like what has been scanned."""
        waiting = self.rows_to_do - self.rows_done
        unscanned = self.input_rows_left
        if unscanned == 0:
            return waiting
        if unscanned is None or not self.input_rows:
            return None
        return waiting + round(unscanned * self.rows_to_do / self.input_rows)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started

    def count_scanned(self, *, input_rows: int, rows: int, reused: int) -> None:
        """One split: all its rows, those of this shard, and those that earlier runs answered."""
        self.input_rows += input_rows
        self.counts["rows"] += rows
        self.counts["rows_reused"] += reused

    def begin_turn(self, model_number: int) -> None:
        self._items.model_number = model_number

    def end_scan(self) -> None:
        self.scan_has_ended = True

    def count_finished(self, finished: Finished) -> None:
        self.counts["rows_answered"] += finished.answered
        self.counts["rows_failed"] += len(finished.failures)
        self.counts["prompt_tokens"] += finished.prompt_tokens
        for failure in finished.failures:
            if failure.error in self._errors or len(self._errors) < ERRORS_KEPT:
                self._errors[str(failure.error)] += 1

    def note_commit(self) -> None:
        if self._first_commit is None:
            self._first_commit = round(self.elapsed, 3)

    def count_event(self, event: Event | None) -> None:
        self._store_fit.watch(event)
        if isinstance(event, StoreLookup):
            self.counts["store_hits"] += self._items.add_found(event.layouts)
        elif isinstance(event, Encoded):
            self._count_encoded(event)
        elif isinstance(event, Generated):
            self._count_generated(event)
        elif isinstance(event, Fed):
            self._count_round(event)
        elif isinstance(event, WorkerLost):
            self.counts["worker_losses"] += 1

    def work(self) -> Work:
        return Work(
            self.counts["encoder_units"],
            self.counts["prefill_tokens"],
            self.counts["output_tokens"],
            self._generations,
            self.elapsed,
            self.seconds,
        )

    def report(self, job: dict[str, Any], *, finished: bool) -> dict[str, Any]:
        seconds = {"total": self.elapsed, **self.seconds}
        rounded = {name: round(value, 3) for name, value in seconds.items()}
        return {
            "format": REPORT_VERSION,
            "finished": finished,
            "scan_finished": self.scan_has_ended,
            "input_rows": self.input_rows,
            **self.counts,
            **self._store_fit.report(),
            "errors": self.errors,
            "seconds": {**rounded, "first_commit": self._first_commit},
            "job": job,
            "versions": {"python": platform.python_version(), **_library_versions()},
            "device": self.hardware.device if self.hardware else None,
            "precision": self.hardware.precision if self.hardware else None,
            "kernels": {operation: sorted(names) for operation, names in self._kernels.items()},
        }

    def close(self) -> None:
        self._items.close()

    def _count_encoded(self, encoded: Encoded) -> None:
        self.counts["media_decoded"] += self._items.add_decoded(encoded.prepared.decoded)
        self.counts["media_encoded"] += self._items.add_encoded(encoded.stored)
        self.counts["shipped_bytes"] += encoded.shipped_bytes
        self.counts["media_bytes_read"] += encoded.prepared.bytes_read
        self.counts["encoder_units"] += encoded.units
        self.seconds["decode"] += encoded.prepared.seconds
        self.seconds["encode"] += encoded.seconds
        self.store_seconds += encoded.store_seconds

    def _count_round(self, fed: Fed) -> None:
        self.fed_seconds += fed.ended - fed.started
        so_far = self.feeding or fed
        self.feeding = Fed(min(so_far.started, fed.started), max(so_far.ended, fed.ended))

    def _count_generated(self, generated: Generated) -> None:
        self.counts["late_misses"] += len(generated.missed)
        self.counts["prefill_tokens"] += generated.prefill_tokens
        self.counts["steps"] += generated.steps
        self.counts["graph_steps"] += generated.graph_steps
        self.seconds["generate"] += generated.seconds
        for answer in generated.answers.values():
            self.counts["answers_with_reasoning"] += _holds_reasoning(answer)
            self.counts["answers_looping"] += answer.finish_reason == "repetition"
            if answer.output_tokens:
                self.counts["output_tokens"] += answer.output_tokens
                self._generations += 1
        for operation, names in generated.kernels.items():
            self._kernels[operation].update(names)


@cache
def _library_versions() -> dict[str, str]:
    return {library: version(library) for library in LIBRARIES}


def _holds_reasoning(answer: Answer) -> bool:
    if answer.details and "holds_reasoning" in answer.unpacked_details():
        return True
    if not (answer.response and _ANY_MARK.search(answer.response)):  # the usual case, and cheap
        return False
    return split_without_prompt(answer.response).reasoning is not None
