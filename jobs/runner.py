"""One run, from the job to its report: refuse what is wrong, scan, plan, answer, commit."""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmbatch.jobs.columns import resolve_columns
from mmbatch.jobs.dispatch import Dispatcher
from mmbatch.jobs.job import IN_PROCESS, Job
from mmbatch.jobs.kept import KeptColumns
from mmbatch.jobs.lane import Event, Lane
from mmbatch.jobs.ledger import Ledger
from mmbatch.jobs.output import Output
from mmbatch.jobs.output_folder import OutputFolder
from mmbatch.jobs.progress import ProgressDisplay
from mmbatch.jobs.scan import Scanner
from mmbatch.jobs.sources import open_rows
from mmbatch.jobs.tally import Tally
from mmbatch.jobs.workers import InlineWorkers, Workers
from mmbatch.models.checkpoint import find_checkpoint
from mmbatch.models.errors import JobError, RunError, cause_of
from mmbatch.pipeline.messages import Generated, Hardware
from mmbatch.pipeline.plan import Plan


def run_job(job: Job, generates: bool = True, excluded: Path | None = None) -> dict[str, Any]:
    """Without `generates`, only the stages up to the store run, and no output is touched.

    `excluded` is a folder that is no part of the input; by default, the output.
    """
    if generates and not job.output:
        raise JobError("The job has no `output`. Set it in the job file, or pass --output.")
    try:
        with ExitStack() as resources:
            return _Run(job, generates, excluded or job.output, resources).run()
    except (OSError, sqlite3.OperationalError) as error:
        raise RunError(f"{cause_of(error)}. Check the space and rights under TMPDIR.") from error


class _Run:
    def __init__(
        self, job: Job, generates: bool, excluded: Path | None, resources: ExitStack
    ) -> None:
        def owned(resource: Any) -> Any:
            return resources.enter_context(closing(resource))

        self._job = job
        self._tally: Tally = owned(Tally())
        self._rows = open_rows(job.input, excluded)
        columns = resolve_columns(job, self._rows)
        checkpoint = find_checkpoint(job.model, job.revision)
        self._columns = columns.for_model(job, checkpoint.family)
        self._folder: OutputFolder | None = None
        if generates and job.output:
            self._folder = owned(OutputFolder(job.output))
        self._ledger: Ledger = owned(Ledger())
        self._plan: Plan = owned(Plan())
        # Started now, the workers come up while the model is hashed and the input scanned.
        self._workers = _start_workers(job)
        self._dispatcher: Dispatcher = owned(Dispatcher(self._workers))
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
        replicas = self._load_model() if self._plan.request_count else 0
        # Nothing before this line has changed the output.
        self._tally.seconds["startup"] = self._tally.elapsed
        try:
            if output:
                with self._timed("commit"):
                    output.reconcile(self._job.overwrite)
            self._answer(replicas)
            if output:
                with self._timed("commit"):
                    output.finish()
        except BaseException:
            with suppress(RunError):
                if output:
                    output.commit()
                self._report(finished=False)
            raise
        return self._report(finished=True)

    def _scan(self) -> None:
        tally, ledger = self._tally, self._ledger
        names = list(dict.fromkeys([*self._columns.kinds, *self._kept.schema.names]))
        with closing(
            Scanner(self._job, self._columns, self._rows.folder, self._settings)
        ) as scanner:
            for batch in self._rows.batches(names, self._job.limit):
                self._kept.append(batch)
                items = []
                for request, sources, failure in scanner.scan(batch):
                    ledger.add_row(request.hash)
                    if failure:
                        ledger.learn([(request.hash, failure)])
                        tally.count_row(failure)
                    elif ledger.has_answer(request.hash):
                        tally.counts["rows_reused"] += 1
                    else:
                        self._plan.add(request, sources)
                        items += [part.item for part in request.media()]
                tally.counts["media_items"] += len(items)
                tally.count_distinct("media_unique", items)
                self._progress.note(f"scanned {ledger.row_count:,} rows")
        ledger.end_scan()
        tally.counts["rows"] = ledger.row_count

    def _load_model(self) -> int:
        """Build the stages, which may still refuse the job. Returns the number of replicas."""

        def start(emit: Callable[[Hardware], None]) -> None:
            preparer = self._workers.on_preparer(self._setup, "ready")
            replica = self._workers.on_replica(self._setup, 0, "hardware")
            preparer.result()
            emit(replica.result())

        try:
            for hardware in self._dispatcher.stream([start]):
                self._progress.note("loading the model")
                self._tally.hardware = hardware or self._tally.hardware
        except RunError as error:
            raise JobError(f"The model {self._job.model} can't be loaded. {error}") from error
        hardware = self._tally.hardware
        assert hardware
        replicas = min(hardware.replicas, self._plan.request_count)
        # On a CPU the model needs the cores; beside a GPU they are free for decoding.
        cores = os.cpu_count() or 1
        spare = cores // 16 if hardware.device == "cpu" else min(cores - replicas, 8 * replicas)
        preparers = self._job.decode_workers or max(1, min(spare, self._plan.source_count // 32))
        self._workers.grow(replicas, preparers)
        return replicas

    def _answer(self, replicas: int) -> None:
        def drive(replica: int, emit: Callable[[Event], None]) -> None:
            Lane(self._workers, self._setup, replica, self._plan, emit).run()

        counts, last_commit = self._tally.counts, time.monotonic()
        for event in self._dispatcher.stream([partial(drive, index) for index in range(replicas)]):
            if event:
                self._tally.count_event(event)
            if isinstance(event, Generated):
                self._record(event)
            if self._output and time.monotonic() - last_commit >= self._job.commit_seconds:
                with self._timed("commit"):
                    last_commit = time.monotonic() if self._output.commit() else last_commit
            self._progress.update(
                done=counts["rows_answered"] + counts["rows_failed"],
                total=counts["rows"] - counts["rows_reused"],
                failed=counts["rows_failed"],
                encoded=counts["media_encoded"],
            )

    def _record(self, generated: Generated) -> None:
        for request, answer in generated.answers.items():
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
    from mmbatch.jobs.cluster import LocalWorkers

    return LocalWorkers()
