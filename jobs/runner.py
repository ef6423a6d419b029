"""One run, from the job to its report: refuse what is wrong, scan, plan, answer, commit."""

import json
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa

from mmbatch.jobs.backlog import Backlog
from mmbatch.jobs.breaker import Breaker
from mmbatch.jobs.columns import resolve_columns
from mmbatch.jobs.dispatch import Dispatcher, Task
from mmbatch.jobs.intake import Intake
from mmbatch.jobs.job import IN_PROCESS, Job
from mmbatch.jobs.kept import KeptColumns
from mmbatch.jobs.lane import Event, Lane
from mmbatch.jobs.ledger import Ledger
from mmbatch.jobs.locations import Location
from mmbatch.jobs.output import Output
from mmbatch.jobs.output_folder import open_output
from mmbatch.jobs.progress import ProgressDisplay
from mmbatch.jobs.scan import Scanner
from mmbatch.jobs.sources import open_rows
from mmbatch.jobs.tally import Tally
from mmbatch.jobs.workers import DECODE, MODEL, InlineWorkers, Member, WorkerLost, Workers
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, RunError, cause_of
from mmbatch.pipeline.messages import Generated, Hardware
from mmbatch.pipeline.plan import Plan
from mmbatch.pipeline.request import Answer

MOST_FAILED_LOADS = 3


def run_job(job: Job, generates: bool = True, excluded: Location | None = None) -> dict[str, Any]:
    """Without `generates`, only the stages up to the store run, and no output is touched.

    `excluded` is a folder that is no part of the input; by default, the output.
    """
    if generates and not job.output:
        raise JobError("The job has no `output`. Set it in the job file, or pass --output.")
    try:
        with ExitStack() as resources:
            return _Run(job, generates, excluded or job.output, resources).run()
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(
            f"{cause_of(error)}. If the disk under {tempfile.tempdir or 'TMPDIR'} is full, "
            "free some space, or point TMPDIR at another."
        ) from error


class _Run:
    def __init__(
        self, job: Job, generates: bool, excluded: Location | None, resources: ExitStack
    ) -> None:
        def owned(resource: Any) -> Any:
            return resources.enter_context(closing(resource))

        self._job, self._breaker = job, Breaker(job.allow_failed)
        self._tally: Tally = owned(Tally())
        self._rows = open_rows(job.input, excluded)
        columns = resolve_columns(job, self._rows)
        checkpoint = find_checkpoint(job.model, job.revision)
        self._columns = columns.for_model(job, checkpoint.family)
        self._folder = owned(open_output(job.output)) if generates and job.output else None
        self._ledger: Ledger = owned(Ledger())
        self._plan: Plan = owned(Plan())
        # Started now, the workers come up while the model is hashed and the input scanned.
        self._workers = _start_workers(job)
        self._dispatcher: Dispatcher = owned(Dispatcher(self._workers, job.timeout_seconds))
        self._setup = job.setup(checkpoint, generates)
        self._settings = job.answer_settings(self._setup.weights)
        kept = [self._rows.schema.field(name) for name in self._columns.kept if generates]
        self._kept: KeptColumns = owned(KeptColumns(pa.schema(kept)))
        self._output = self._folder and Output(
            self._folder, self._ledger, self._kept, self._settings
        )
        self._progress: ProgressDisplay = owned(ProgressDisplay(job.progress))

    def run(self) -> dict[str, Any]:
        output = self._output
        if output and not self._job.overwrite:
            output.load_answers()
        with self._timed("scan"):
            self._scan()
        if self._plan.has_more:
            self._load_model()
        # Nothing before this line has changed the output.
        self._tally.seconds["startup"] = self._tally.elapsed
        try:
            if output:
                with self._timed("commit"):
                    output.reconcile(self._job.overwrite)
            self._answer()
            if output:
                with self._timed("commit"):
                    output.finish()
        except BaseException:
            with suppress(RunError):
                for event in self._dispatcher.left_over():
                    self._record(event)
                if output:
                    output.commit()
                self._report(finished=False)
            raise
        return self._report(finished=True)

    def _scan(self) -> None:
        tally, ledger = self._tally, self._ledger

        def on_settled(failure: Answer | None) -> None:
            self._breaker.count_scanned(failure)
            if failure:
                tally.count_row(failure)
            else:
                tally.counts["rows_reused"] += 1

        items = Intake(ledger, self._plan, self._kept).take(
            self._rows,
            Scanner(self._job, self._columns, self._rows.folder, self._settings),
            self._job.limit,
            on_settled,
            lambda: self._progress.note(f"scanned {ledger.row_count:,} rows"),
        )
        tally.counts.update(
            rows=ledger.row_count, media_items=items, media_unique=self._plan.source_count
        )
        self._breaker.check_scan(ledger.row_count)

    def _load_model(self) -> None:
        """Build one of each stage, which may still refuse the job."""
        workers, tally, losses = self._workers, self._tally, 0

        def start(replica: Member, emit: Callable[[Hardware], None]) -> None:
            hardware = workers.on_replica(self._setup, replica, "hardware")
            workers.on_preparer(self._setup, "ready").result()
            emit(hardware.result())

        def wanted() -> dict[str, Task] | None:
            replicas = workers.members(MODEL) if workers.members(DECODE) else []
            if tally.hardware:
                return None
            return {"start": partial(start, replicas[0])} if replicas else {}

        for event in self._dispatcher.stream(wanted):
            self._progress.note("loading the model")
            tally.hardware = event if isinstance(event, Hardware) else tally.hardware
            if (losses := losses + isinstance(event, WorkerLost)) >= MOST_FAILED_LOADS:
                raise RunError(
                    f"Workers died {losses} times as they loaded the model. Is memory short?"
                )
        assert tally.hardware
        replicas, cores = tally.hardware.replicas, os.cpu_count() or 1
        # On a CPU the model needs the cores; beside a GPU they are free for decoding.
        spare = (
            cores // 16 if tally.hardware.device == "cpu" else min(cores - replicas, 8 * replicas)
        )
        preparers = self._job.decode_workers or max(1, min(spare, self._plan.source_count // 32))
        workers.begin(min(replicas, self._ledger.row_count), preparers)

    def _answer(self) -> None:
        workers, backlog = self._workers, Backlog(self._plan)
        counts, last_commit = self._tally.counts, time.monotonic()
        total = counts["rows"] - counts["rows_reused"]

        def drive(replica: Member, emit: Callable[[Event], None]) -> None:
            Lane(workers, self._setup, replica, backlog, emit).run()

        def wanted() -> dict[Member, Task] | None:
            return (
                {one: partial(drive, one) for one in workers.members(MODEL)}
                if backlog.has_more
                else None
            )

        for event in self._dispatcher.stream(wanted):
            self._record(event)
            done = counts["rows_answered"] + counts["rows_failed"]
            self._breaker.watch(event, len(workers.members(MODEL)), total - done)
            if self._output and time.monotonic() - last_commit >= self._job.commit_seconds:
                with self._timed("commit"):
                    last_commit = time.monotonic() if self._output.commit() else last_commit
            self._progress.update(done, total, counts["rows_failed"], counts["media_encoded"])

    def _record(self, event: object) -> None:
        self._tally.count_event(event)
        for request, answer in event.answers.items() if isinstance(event, Generated) else ():
            for row_index in self._ledger.rows_of(request):
                self._tally.count_row(answer)
                if self._output:
                    self._output.add((row_index, request, answer))

    def _report(self, finished: bool) -> dict[str, Any]:
        report = self._tally.report(self._job, finished)
        if self._folder:
            self._folder.write_report(json.dumps(report, indent=2) + "\n")
        return report

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._tally.seconds[stage] += time.perf_counter() - started


def _start_workers(job: Job) -> Workers:
    if job.scheduler == IN_PROCESS:
        return InlineWorkers()
    if job.scheduler:
        from mmbatch.jobs.cluster.remote import RemoteWorkers

        return RemoteWorkers(job.scheduler)
    from mmbatch.jobs.cluster.local import LocalWorkers

    return LocalWorkers()
