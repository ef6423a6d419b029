"""One run, from the job to its report: refuse what is wrong, scan, order, answer, commit."""

import threading
import time
import uuid
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mmbatch.jobs.cluster.calls import DecodeClient, ReplicaClient
from mmbatch.jobs.cluster.launch import SupervisorProcess, start_supervisor
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Worker
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.output.kept import KeptColumns
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.row_columns import RowColumns
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.run.accuracy import LabelReader, score_tasks
from mmbatch.jobs.run.bottleneck import bottleneck
from mmbatch.jobs.run.breaker import CircuitBreaker
from mmbatch.jobs.run.committing import Committer
from mmbatch.jobs.run.feeding.backlog import Backlog
from mmbatch.jobs.run.feeding.decode_pool import DecodePool
from mmbatch.jobs.run.feeding.delivery import Delivery
from mmbatch.jobs.run.feeding.dispatch import Dispatcher, Emit, Event, Routines
from mmbatch.jobs.run.feeding.feeder import Feeder
from mmbatch.jobs.run.feeding.parcel_sizes import GPU_PACE, SLOW_PACE, ParcelSizes
from mmbatch.jobs.run.ingest import Ingestion, collecting_rarely
from mmbatch.jobs.run.preflight import CheckedJob, check_job
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.rates import remember_rates
from mmbatch.jobs.run.reporting import Reporter
from mmbatch.jobs.run.scanning.assembly import open_scanning
from mmbatch.jobs.run.scanning.background import BackgroundScan
from mmbatch.jobs.run.scanning.split_in_scan import SplitInScan
from mmbatch.jobs.run.startup import expected_work, start_cluster
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.run.steps.flow import Flow
from mmbatch.jobs.run.turns import Turns
from mmbatch.jobs.sources.features import kept_schema
from mmbatch.jobs.spec.job import INLINE, Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.models.errors import JobError, RunError
from mmbatch.pipeline.protocol import Generated, Mode
from mmbatch.pipeline.scratch import scratch_errors_explained

# The scan's head start. A small job is thus ordered as a whole, and refused before any change.
HEAD_START_SECONDS = 10.0
HEAD_START_REQUESTS = 8192
LONG_SCAN_SECONDS = 3.0  # about what further decode workers take to start


def run_job(
    job: Job, mode: Mode = Mode.ANSWER, excluded: Outputs = None, *, keeps_model: bool = False
) -> dict[str, Any]:
    """`excluded` is a folder that is no part of the input; by default, the output.

    `keeps_model` leaves an inline run's model in this process, for the next such run.
    """
    if mode is not Mode.ENCODE and not job.output:
        raise JobError("The job has no `output`. Set it in the job file, or pass --output.")
    with scratch_errors_explained(), ExitStack() as resources:
        supervisor = start_supervisor(job.scheduler, served=bool(job.used_server))
        if supervisor:
            resources.callback(supervisor.close)
        checked = check_job(job, excluded or job.output, mode)
        resources.enter_context(collecting_rarely())
        return _Driver(checked, supervisor, mode, resources, keeps_model=keeps_model).run()


class _Driver:
    """The scan's thread and the caller's share the ledger, the output and the stats by a lock."""

    def __init__(
        self,
        checked: CheckedJob,
        supervisor: SupervisorProcess | None,
        mode: Mode,
        resources: ExitStack,
        *,
        keeps_model: bool,
    ) -> None:
        """What it opens is closed with `resources`."""
        job = checked.job
        self._job = job
        self._checked = checked
        self._lock = threading.RLock()
        self._is_stopped = False
        self._parcel_sizes: dict[Worker, ParcelSizes] = {}  # a feeder may pause for the scan
        self._stats = resources.enter_context(closing(RunStats(checked.started)))
        self._stats.expected_input_rows = checked.row_count
        self._progress = resources.enter_context(closing(ProgressDisplay(job.progress)))
        folder = None
        kept_names = []
        if job.output and mode is not Mode.ENCODE:
            folder = resources.enter_context(closing(open_output(job.output, job.own_shard)))
            kept_names = checked.columns.kept
        answer_columns = checked.answer_columns
        ledger = Ledger(len(answer_columns), RowColumns.of(job.each))
        self._ledger = resources.enter_context(closing(ledger))
        self._reporter = Reporter(self._stats, self._progress, folder, job, self._details)

        # Started now, the workers come up while the model is hashed and old answers are found.
        run_id = uuid.uuid4().hex
        scan_resources = resources.enter_context(ExitStack())  # they outlast the workers
        self._cluster = start_cluster(checked, supervisor, run_id)
        self._decode_pool = DecodePool(self._cluster, job.decode_workers)
        dispatcher = Dispatcher(self._cluster, job.timeout_seconds)
        self._dispatcher = resources.enter_context(closing(dispatcher))
        keeps_model = keeps_model and job.scheduler == INLINE
        setups = [replace(setup, keeps_model=keeps_model) for setup in checked.setups(mode, run_id)]
        self._turns = Turns(checked, setups, self._cluster, dispatcher, self._progress)
        settings = checked.answer_settings(folder, pooled=mode is Mode.EMBED)

        schema = kept_schema(checked.rows.schema, kept_names, job.media | checked.columns.kinds)
        kept = resources.enter_context(closing(KeptColumns(schema)))
        own_names = list(kept_names)
        self._labels = None
        if mode is Mode.ANSWER and any(task.label for task in job.all_tasks.values()):
            self._labels = LabelReader(job.all_tasks.values(), checked.rows.schema)
            own_names += self._labels.column_names
        output = None
        if folder:
            folder.announce(settings, kept_names, overwrite=job.overwrite)
            output = Output(folder, self._ledger, kept, settings, answer_columns)
            if not job.overwrite:
                output.load_answers(job.redone_tasks)

        scanning = open_scanning(
            checked,
            settings,
            self._ledger,
            folder,
            scan_resources,
            own_names=list(dict.fromkeys(own_names)),
            gets_answers=mode is Mode.ANSWER,
            cluster=None if job.scheduler == INLINE else self._cluster,
            run_id=run_id,
        )
        self._committer = Committer(job, folder, output, scanning.record, self._stats)
        self._flow = Flow(checked, scanning, self._ledger, self._stats, resources, folder)
        self._queues = queues = self._flow.queues
        self._breaker = CircuitBreaker(
            job.allow_failed, lambda count: queues.current.sample_next(count)
        )
        self._ingestion = Ingestion(
            scanning, self._ledger, self._flow, self._stats, kept, self._labels
        )
        self._deliveries = [Delivery(queue, scanning) for queue in queues.by_model]
        self._scan = BackgroundScan(scanning, job.limit, queues, self._take_split, dispatcher.wake)
        resources.callback(self._stop_scan)

    def run(self) -> dict[str, Any]:
        self._cluster.poll()
        self._scan.start()
        try:
            self._wait_for_scan()
            self._start_next_model()
            self._begin()
            self._answer()
            self._end_scan_once()
            self._committer.finish()
            self._flow.end_run()
        except BaseException:
            self._stop_scan()
            if self._committer.has_begun:
                with suppress(RunError):
                    self._save_what_is_done()
            raise
        return self._report(finished=True)

    def _take_split(self, split: SplitInScan) -> None:
        """In the scan's thread."""
        with self._lock:
            if self._is_stopped:
                raise CancelledError
            intake = self._ingestion.add_split(split)
            self._breaker.count_split(intake.reused, split.first_failures)

    def _wait_for_scan(self) -> None:
        """Until it has ended, or the model should begin."""
        for _ in self._dispatcher.stream(self._no_routines_yet, is_idle=lambda: True):
            with self._lock:
                is_long = self._scan.seconds > LONG_SCAN_SECONDS
                if is_long and self._scan.lacks_workers and not self._flow.has_work:
                    self._decode_pool.grow_for_scan()
                was_accepted_before = self._stats.counts["rows_reused"] > 0
                if self._scan.seconds > HEAD_START_SECONDS and was_accepted_before:
                    self._begin()
                self._count_so_far()
                self._reporter.tick()
        self._stats.scan_waited = self._scan.seconds
        if self._scan.has_ended:
            self._breaker.end_scan(self._ledger.row_count)

    def _no_routines_yet(self) -> Routines | None:
        if self._scan.has_ended:
            return None
        if self._scan.waits_for_room and self._flow.has_work:
            return None
        is_late = self._scan.seconds > HEAD_START_SECONDS
        if self._queues.waiting >= (1 if is_late else HEAD_START_REQUESTS):
            return None
        return {}

    def _start_next_model(self) -> bool:
        """False if none has work."""
        has_ended = self._scan.has_ended
        with self._lock:
            model = self._flow.next_model()
            if model is None or model == self._turns.loaded:
                return model is not None
            if self._committer.has_begun:
                self._committer.commit_if_due(now=True)
            self._queues.turn = model
            self._stats.begin_turn(model)
            seen = set(self._ingestion.modalities) if has_ended else None
            work = expected_work(self._stats, has_ended=has_ended)
        self._parcel_sizes = {}
        hardware, replicas = self._turns.load(self._queues, work, seen)
        is_shown = model in self._checked.models.of_task or not self._stats.hardware
        if is_shown and not self._turns.setup.server:  # which does not say what it runs on
            self._stats.hardware = hardware
        self._decode_pool.start(hardware.device, replicas, work.items)
        return True

    def _begin(self) -> None:
        """Nothing before this has changed the output's rows or its report."""
        with self._lock:
            self._stats.seconds["startup"] = self._stats.elapsed
            if not self._committer.has_begun:
                self._committer.begin()
                self._reporter.begin()

    def _answer(self) -> None:
        while True:
            has_ended = self._scan.has_ended  # asked first, since the scan adds work
            if self._start_next_model():
                self._take_turn()
            elif has_ended:
                return
            else:
                self._wait_for_scan()

    def _take_turn(self) -> None:
        backlog = Backlog(self._queues.current)
        wanted = partial(self._wanted_feeders, backlog)
        last_event = time.perf_counter()
        for event in self._dispatcher.stream(wanted, is_idle=lambda: not backlog.has_more):
            with self._lock:
                if self._dispatcher.is_resting and not self._stats.scan_has_ended:
                    self._stats.scan_waited += time.perf_counter() - last_event
                self._end_scan_once()
                self._record(event)
                self._decode_pool.watch(event, self._queues.content_count)
                rows_left = self._stats.rows_left if self._stats.scan_has_ended else None
                self._breaker.watch(event, len(self._cluster.workers(MODEL)), rows_left)
                self._committer.commit_if_due()
                self._count_so_far()
                self._reporter.tick()
            last_event = time.perf_counter()

    def _end_scan_once(self) -> None:
        if self._scan.has_ended and not self._stats.scan_has_ended:
            self._breaker.end_scan(self._ledger.row_count)
            self._stats.end_scan()
            self._committer.end_scan()

    def _wanted_feeders(self, backlog: Backlog) -> Routines | None:
        has_ended = self._scan.has_ended  # asked first, since the scan adds to the backlog
        if not backlog.has_more:
            others_block = self._scan.waits_for_room and self._flow.has_work
            return None if has_ended or others_block else {}
        workers = self._cluster.workers(MODEL)
        return {worker: partial(self._feed, worker, backlog) for worker in workers}

    def _feed(self, worker: Worker, backlog: Backlog, emit: Emit) -> None:
        setup = self._turns.setup
        replica = ReplicaClient(self._cluster, setup, worker)
        decoders = DecodeClient(self._cluster, setup)
        hardware = self._stats.hardware
        pace = GPU_PACE if hardware and hardware.device == "cuda" else SLOW_PACE
        sizes = self._parcel_sizes.setdefault(worker, ParcelSizes(pace, setup))
        Feeder(replica, decoders, self._deliveries[setup.model_number], backlog, emit, sizes).run()

    def _record(self, event: Event | None) -> None:
        self._stats.count_event(event)
        if isinstance(event, Generated) and event.answers:
            self._flow.add_answers(event.answers)

    def _stop_scan(self) -> None:
        with self._lock:
            self._is_stopped = True
        self._cluster.interrupt()
        self._scan.close()

    def _save_what_is_done(self) -> None:
        for event in self._dispatcher.left_over():
            self._record(event)
        self._committer.flush()
        self._report(finished=False)

    def _report(self, *, finished: bool) -> dict[str, Any]:
        scores = score_tasks(self._job.all_tasks, self._ledger) if self._labels else None
        self._count_so_far()
        report = self._reporter.last_report(finished=finished, scores=scores)
        if finished and not self._job.used_server and len(self._queues.by_model) == 1:
            remember_rates(self._turns.setup, self._stats.work())
        return report

    def _count_so_far(self) -> None:
        self._stats.counts["rows_cut_off"] = self._ledger.rows_cut_off()
        self._stats.seconds["scan"] = self._scan.seconds

    def _details(self) -> dict[str, Any]:
        decode_workers = len(self._cluster.workers(DECODE))
        return {
            **self._flow.report(),
            "backend": self._turns.setup.backend,
            "columns": self._checked.columns.kinds,
            "replicas": len(self._cluster.workers(MODEL)),
            "decode_workers": decode_workers,
            "bottleneck": bottleneck(self._stats, self._job, decode_workers),
        }
