"""One run, from the job to its report: refuse what is wrong, scan, order, answer, commit."""

import json
import time
import uuid
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from mmbatch.jobs.cluster.calls import DecodeClient, ReplicaClient
from mmbatch.jobs.cluster.launch import SupervisorProcess, start_supervisor
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Worker
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.earlier_answers import fingerprint_to_go_on_with
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.run.accuracy import LabelReader, score_tasks
from mmbatch.jobs.run.backend_choice import note_fallback
from mmbatch.jobs.run.bottleneck import bottleneck
from mmbatch.jobs.run.breaker import CircuitBreaker
from mmbatch.jobs.run.feeding.backlog import Backlog
from mmbatch.jobs.run.feeding.decode_pool import DecodePool
from mmbatch.jobs.run.feeding.dispatch import Dispatcher, Emit, Event, Routines
from mmbatch.jobs.run.feeding.feeder import GPU_PACE, SLOW_PACE, Feeder
from mmbatch.jobs.run.feeding.replicas import replicas_on, with_cpu_replicas
from mmbatch.jobs.run.ingest import Ingestion, collecting_rarely
from mmbatch.jobs.run.preflight import CheckedJob, check_job, make_setup
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import remember_rates
from mmbatch.jobs.run.startup import load_model, load_processor_if_needed, settled, start_cluster
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.sources.features import kept_schema
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.protocol import Generated, Mode
from mmbatch.pipeline.request import Answer, RequestHash
from mmbatch.pipeline.scratch import scratch_errors_explained
from mmbatch.pipeline.stages.ordering import RequestQueue


def run_job(job: Job, mode: Mode = Mode.ANSWER, excluded: Outputs = None) -> dict[str, Any]:
    """`excluded` is a folder that is no part of the input; by default, the output."""
    if mode is not Mode.ENCODE and not job.output:
        raise JobError("The job has no `output`. Set it in the job file, or pass --output.")
    with scratch_errors_explained(), ExitStack() as resources:
        supervisor = start_supervisor(job.scheduler, served=bool(job.used_server))
        if supervisor:
            resources.callback(supervisor.close)
        checked = check_job(job, excluded or job.output)
        return _Driver(checked, supervisor, mode, resources).run()


class _Driver:
    def __init__(
        self,
        checked: CheckedJob,
        supervisor: SupervisorProcess | None,
        mode: Mode,
        resources: ExitStack,
    ) -> None:
        """What it opens is closed with `resources`."""
        job = checked.job
        self._job = job
        self._checked = checked
        self._breaker = CircuitBreaker(job.allow_failed)
        self._stats = resources.enter_context(closing(RunStats(checked.started)))
        self._progress = resources.enter_context(closing(ProgressDisplay(job.progress)))
        self._folder = None
        kept_names = []
        if job.output and mode is not Mode.ENCODE:
            self._folder = resources.enter_context(closing(open_output(job.output)))
            kept_names = checked.columns.kept
        answer_columns = checked.answer_columns
        if mode is Mode.EMBED:
            answer_columns = (AnswerColumns(form="embedding"),)
        self._ledger = resources.enter_context(closing(Ledger(len(answer_columns))))
        self._queue = resources.enter_context(closing(RequestQueue()))

        # Started now, the workers come up while the model is hashed and the input scanned.
        run_id = uuid.uuid4().hex
        self._cluster = start_cluster(checked, supervisor, run_id)
        self._decode_pool = DecodePool(self._cluster, job.decode_workers)
        dispatcher = Dispatcher(self._cluster, job.timeout_seconds)
        self._dispatcher = resources.enter_context(closing(dispatcher))
        self._setup = make_setup(job, checked.checkpoint, mode, run_id)
        fingerprint = self._setup.fingerprint
        if self._folder and not job.overwrite:
            former = checked.checkpoint.former_fingerprint
            fingerprint = fingerprint_to_go_on_with(self._folder, fingerprint, former)
        self._settings = job.answer_settings(fingerprint, pooled=mode is Mode.EMBED)

        kept = kept_schema(checked.rows.schema, kept_names, job.media | checked.columns.kinds)
        self._kept = resources.enter_context(closing(KeptColumns(kept)))
        self._labels = None
        if mode is Mode.ANSWER and any(task.label for task in job.all_tasks.values()):
            self._labels = LabelReader(job.all_tasks.values(), checked.rows.schema)
        self._output = None
        if self._folder:
            self._output = Output(
                self._folder, self._ledger, self._kept, self._settings, answer_columns
            )

    def run(self) -> dict[str, Any]:
        output = self._output
        if output and not self._job.overwrite:
            with collecting_rarely():
                output.load_answers()
        with self._stats.timing("scan"):
            self._scan()
        if self._queue.has_more:
            self._start_workers()
            items = self._queue.next_items
            load_processor_if_needed(self._cluster, self._setup, self._dispatcher, items)
        # Nothing before this line has changed the output.
        self._stats.seconds["startup"] = self._stats.elapsed
        try:
            if output:
                with self._stats.timing("commit"), collecting_rarely():
                    output.reconcile(overwrite=self._job.overwrite)
            self._answer()
            if output:
                with self._stats.timing("commit"):
                    output.finish()
        except BaseException:
            with suppress(RunError):
                self._save_what_is_done()
            raise
        return self._report(finished=True)

    def _scan(self) -> None:
        ingestion = Ingestion(
            self._ledger,
            self._queue,
            self._kept,
            self._stats,
            self._progress,
            self._labels,
            on_failure=self._breaker.count_scan_failure,
        )
        ingestion.run(self._checked.rows, self._checked.scanner(self._settings), self._job.limit)
        self._setup = replace(self._setup, modalities=tuple(sorted(ingestion.modalities)))
        self._breaker.end_scan(self._ledger.row_count, self._stats.counts["rows_reused"])

    def _start_workers(self) -> None:
        pa.array([])  # Arrow's first array imports pandas, and now the driver has time for that
        rows = self._stats.counts["rows"] - self._stats.counts["rows_reused"]
        self._setup = with_cpu_replicas(self._setup, self._job, rows, self._queue.content_count)
        hardware = load_model(self._cluster, self._setup, self._dispatcher, self._progress)
        self._setup = settled(self._setup, hardware)
        if hardware.obstacle:
            note_fallback(hardware.obstacle)
        if not self._setup.server:  # which does not say what it runs on
            self._stats.hardware = hardware
        replicas = replicas_on(hardware, self._setup, self._job, rows)
        self._decode_pool.start(hardware.device, replicas, self._queue.content_count)

    def _answer(self) -> None:
        backlog = Backlog(self._queue)
        counts = self._stats.counts
        total = counts["rows"] - counts["rows_reused"]
        last_commit = time.monotonic()
        for event in self._dispatcher.stream(partial(self._wanted_feeders, backlog)):
            self._record(event)
            self._decode_pool.watch(event)
            done = counts["rows_answered"] + counts["rows_failed"]
            self._breaker.watch(event, len(self._cluster.workers(MODEL)), total - done)
            is_due = time.monotonic() - last_commit >= self._job.commit_seconds
            if self._output and (is_due or self._output.is_full):
                with self._stats.timing("commit"):
                    if self._output.commit():
                        last_commit = time.monotonic()
            self._progress.update(done, total, counts["rows_failed"], counts["media_encoded"])

    def _wanted_feeders(self, backlog: Backlog) -> Routines | None:
        if not backlog.has_more:
            return None
        workers = self._cluster.workers(MODEL)
        return {worker: partial(self._feed, worker, backlog) for worker in workers}

    def _feed(self, worker: Worker, backlog: Backlog, emit: Emit) -> None:
        replica = ReplicaClient(self._cluster, self._setup, worker)
        hardware = self._stats.hardware
        pace = GPU_PACE if hardware and hardware.device == "cuda" else SLOW_PACE
        Feeder(replica, DecodeClient(self._cluster, self._setup), backlog, emit, pace).run()

    def _record(self, event: Event | None) -> None:
        self._stats.count_event(event)
        if isinstance(event, Generated):
            for request, answer in event.answers.items():
                self._record_answer(request, answer)

    def _record_answer(self, request: RequestHash, answer: Answer) -> None:
        self._ledger.learn([(request, answer)])
        self._stats.counts["prompt_tokens"] += answer.prompt_tokens * self._ledger.uses_of(request)
        if self._output:
            self._output.add_early(request, answer)
        for row in self._ledger.rows_completed_by(request):
            self._stats.count_row(row.failure)
            if self._output:
                self._output.add(row)

    def _save_what_is_done(self) -> None:
        for event in self._dispatcher.left_over():
            self._record(event)
        if self._output:
            self._output.flush()
        self._report(finished=False)

    def _report(self, *, finished: bool) -> dict[str, Any]:
        report = self._stats.report(self._job.describe(), finished=finished)
        if self._labels:
            report.update(score_tasks(self._job.all_tasks, self._ledger))
        report["backend"] = self._setup.backend
        report["columns"] = self._checked.columns.kinds
        report["replicas"] = len(self._cluster.workers(MODEL))
        report["decode_workers"] = len(self._cluster.workers(DECODE))
        report["bottleneck"] = bottleneck(self._stats, self._job, report["decode_workers"])
        if self._folder:
            self._folder.write_report(json.dumps(report, indent=2) + "\n")
        if finished and not self._setup.server:
            remember_rates(self._setup, self._stats.work())
        return report
