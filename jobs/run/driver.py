"""One run, from the job to its report: refuse what is wrong, scan, plan, answer, commit."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from mmbatch.jobs.cluster.workers import DECODE, MODEL, InlineWorkers, Member, WorkerLost, Workers
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.run.accuracy import LabelReader, score_job
from mmbatch.jobs.run.backlog import Backlog
from mmbatch.jobs.run.breaker import Breaker
from mmbatch.jobs.run.dispatch import Dispatcher, Task
from mmbatch.jobs.run.feeder import Event, Feeder
from mmbatch.jobs.run.ingest import Intake
from mmbatch.jobs.run.preflight import CheckedJob, check_job
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import remember_rates
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.sources.features import kept_schema
from mmbatch.jobs.spec.job import IN_PROCESS, Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.protocol import Generated, Hardware
from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.scratch import scratch_errors_explained
from mmbatch.pipeline.stages.ordering import RequestQueue

MOST_FAILED_LOADS = 3


def run_job(
    job: Job, generates: bool = True, excluded: Outputs = None, pools: bool = False
) -> dict[str, Any]:
    """Without `generates`, only the stages up to the store run. No output is then touched, unless
    the run `pools`: that writes each row's embedding in place of an answer.

    `excluded` is a folder that is no part of the input; by default, the output.
    """
    if generates and not job.output:
        raise JobError("The job has no `output`. Set it in the job file, or pass --output.")
    with scratch_errors_explained(), ExitStack() as resources:
        return _Run(check_job(job, excluded or job.output), generates, pools, resources).run()


class _Run:
    def __init__(
        self, checked: CheckedJob, generates: bool, pools: bool, resources: ExitStack
    ) -> None:
        def owned(resource: Any) -> Any:
            return resources.enter_context(closing(resource))

        job, writes = checked.job, generates or pools
        self._job, self._checked, self._breaker = job, checked, Breaker(job.allow_failed)
        self._stats: RunStats = owned(RunStats(checked.started))
        self._folder = owned(open_output(job.output)) if writes and job.output else None
        tasks = (AnswerColumns(form="embedding"),) if pools else checked.tasks
        self._ledger: Ledger = owned(Ledger(len(tasks)))
        self._plan: RequestQueue = owned(RequestQueue())
        # Started now, the workers come up while the model is hashed and the input scanned.
        self._workers = _start_workers(job)
        self._dispatcher: Dispatcher = owned(Dispatcher(self._workers, job.timeout_seconds))
        self._setup = job.setup(checked.checkpoint, generates, pools)
        self._settings = job.answer_settings(self._setup.fingerprint, pools)
        schema, columns = checked.rows.schema, checked.columns
        kept = kept_schema(schema, columns.kept if writes else [], job.media | columns.kinds)
        self._kept: KeptColumns = owned(KeptColumns(kept))
        has_labels = generates and job.named_columns()["`label`"]
        self._labels = LabelReader(job, schema) if has_labels else None
        self._output = self._folder and Output(
            self._folder, self._ledger, self._kept, self._settings, tasks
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
        self._stats.seconds["startup"] = self._stats.elapsed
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
        stats, ledger = self._stats, self._ledger

        def on_settled(failure: Answer | None) -> None:
            self._breaker.count_scanned(failure)
            stats.count_settled(failure)

        items = Intake(ledger, self._plan, self._kept, self._labels).take(
            self._checked.rows,
            self._checked.scanner(self._settings),
            self._job.limit,
            on_settled,
            lambda: self._progress.note(f"scanned {ledger.row_count:,} rows"),
        )
        stats.counts.update(
            rows=ledger.row_count, media_items=items, media_unique=self._plan.content_count
        )
        self._breaker.check_scan(ledger.row_count)

    def _load_model(self) -> None:
        """Build one of each stage, which may still refuse the job."""
        workers, stats, losses = self._workers, self._stats, 0

        def start(replica: Member, emit: Callable[[Hardware], None]) -> None:
            hardware = workers.on_replica(self._setup, replica, "hardware")
            workers.on_preparer(self._setup, "ready").result()
            emit(hardware.result())

        def wanted() -> dict[str, Task] | None:
            replicas = workers.members(MODEL) if workers.members(DECODE) else []
            if stats.hardware:
                return None
            return {"start": partial(start, replicas[0])} if replicas else {}

        for event in self._dispatcher.stream(wanted):
            self._progress.note("loading the model")
            stats.hardware = event if isinstance(event, Hardware) else stats.hardware
            if (losses := losses + isinstance(event, WorkerLost)) >= MOST_FAILED_LOADS:
                raise RunError(
                    f"Workers died {losses} times as they loaded the model. Is memory short?"
                )
        assert stats.hardware
        replicas, cores = stats.hardware.replicas, os.cpu_count() or 1
        # On a CPU the model needs the cores; beside a GPU they are free for decoding.
        spare = (
            cores // 16 if stats.hardware.device == "cpu" else min(cores - replicas, 8 * replicas)
        )
        preparers = self._job.decode_workers or max(1, min(spare, self._plan.content_count // 32))
        workers.begin(min(replicas, self._ledger.row_count), preparers)

    def _answer(self) -> None:
        workers, backlog = self._workers, Backlog(self._plan)
        counts, last_commit = self._stats.counts, time.monotonic()
        total = counts["rows"] - counts["rows_reused"]

        def drive(replica: Member, emit: Callable[[Event], None]) -> None:
            Feeder(workers, self._setup, replica, backlog, emit).run()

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
        ledger, output = self._ledger, self._output
        self._stats.count_event(event)
        for request, answer in event.answers.items() if isinstance(event, Generated) else ():
            ledger.learn([(request, answer)])
            self._stats.counts["prompt_tokens"] += answer.prompt_tokens * ledger.uses_of(request)
            if output:
                output.add_early(request, answer)
            for row in ledger.rows_completed_by(request):
                self._stats.count_row(row.failure)
                if output:
                    output.add(row)

    def _report(self, finished: bool) -> dict[str, Any]:
        scores = score_job(self._job, self._ledger) if self._labels else {}
        report = self._stats.report(self._job, finished) | scores
        report["columns"] = self._checked.columns.kinds
        if self._folder:
            self._folder.write_report(json.dumps(report, indent=2) + "\n")
        if finished:
            remember_rates(self._setup, self._stats.work())
        return report

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._stats.seconds[stage] += time.perf_counter() - started


def _start_workers(job: Job) -> Workers:
    if job.scheduler == IN_PROCESS:
        return InlineWorkers()
    if job.scheduler:
        from mmbatch.jobs.cluster.remote import RemoteWorkers

        return RemoteWorkers(job.scheduler)
    from mmbatch.jobs.cluster.local import LocalWorkers

    return LocalWorkers()
