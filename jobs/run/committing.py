"""Says when a run writes to its output, and keeps the scan's record in step with that."""

import time

from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.output.writer import Output
from mmbatch.jobs.run.scanning.record import Record
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import Job


class Committer:
    """For a run without an output, it does nothing."""

    def __init__(
        self,
        job: Job,
        folder: OutputFolder | None,
        output: Output | None,
        record: Record,
        stats: RunStats,
    ) -> None:
        self._job = job
        self._folder = folder
        self._output = output
        self._record = record
        self._stats = stats
        self._last_commit = time.monotonic()
        self.has_begun = False

    def begin(self) -> None:
        if self._output:
            self._output.begin(self._job.overwrite)
        self._last_commit = time.monotonic()
        self.has_begun = True

    def commit_if_due(self, *, now: bool = False) -> None:
        is_due = now or time.monotonic() - self._last_commit >= self._job.commit_seconds
        if self._output and (is_due or self._output.is_full):
            with self._stats.timing("commit"):
                self._after(has_written=self._output.commit())

    def end_scan(self) -> None:
        if self._output:
            with self._stats.timing("commit"):
                self._after(has_written=self._output.end_scan(self._stats.input_rows))
                if self._job.takes_all_rows:
                    self._record.tidy()

    def flush(self) -> None:
        if self._output:
            self._after(has_written=self._output.commit())
            self._output.flush()
            self._record.save()

    def finish(self) -> None:
        if self._output and self._folder:
            with self._stats.timing("commit"):
                self._after(has_written=self._output.commit())
                self._output.finish()
                self._record.save()
                self._folder.finish()

    def _after(self, *, has_written: bool) -> None:
        if has_written:
            self._stats.note_commit()
            self._record.save()  # so that a run after a kill need not read the media again
            self._last_commit = time.monotonic()
