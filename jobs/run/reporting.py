"""Tells how far a run is: on standard error, and in a report.json that it keeps fresh."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from mmbatch.jobs.output.folder import OutputFolder
from mmbatch.jobs.run.progress import Progress, ProgressDisplay
from mmbatch.jobs.run.recent_rate import RecentRate
from mmbatch.jobs.run.shard_reports import TotalReport
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.shard import WHOLE
from mmbatch.models.errors import RunError

REFRESH_SECONDS = 10.0
MOST_REFRESH_SHARE = 0.02  # of the run's time, where the output is slow or the shards are many


class Reporter:
    """One thread at a time may call it, and none may change the stats meanwhile."""

    def __init__(
        self,
        stats: RunStats,
        progress: ProgressDisplay,
        folder: OutputFolder | None,
        job: Job,
        details: Callable[[], dict[str, Any]],
    ) -> None:
        """`details` gives the keys that only the driver knows. It is asked for each report."""
        self._stats = stats
        self._display = progress
        self._folder = folder
        self._job = job.describe()
        self._details = details
        self._scanning = RecentRate(time.monotonic(), 0)
        self._answering: RecentRate | None = None
        self._next_refresh: float | None = None
        self._total = None
        if folder and folder.shard != WHOLE:
            self._total = TotalReport(folder)

    def begin(self) -> None:
        """The job is accepted. Until now, the report of the run before this one has stayed."""
        self._answering = RecentRate(time.monotonic(), self._stats.rows_done)
        self._refresh()

    def tick(self) -> None:
        """It may be called at any rate."""
        if self._answering:
            self._display.update(self._progress())
        elif not self._stats.scan_has_ended:
            self._display.note(f"scanned {self._stats.input_rows:,} rows")
        if self._next_refresh is not None and time.monotonic() >= self._next_refresh:
            self._refresh()

    def last_report(
        self, *, finished: bool, scores: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Writes and returns this run's own report. `scores` are the keys on accuracy."""
        self._next_refresh = None
        if finished:
            self._display.update(self._progress())
        report = self._report(finished=finished, running=False) | (scores or {})
        self._write(report)
        if self._total:
            report["shards_unfinished"] = self._total.write()["shards_unfinished"]
        return report

    def _refresh(self) -> None:
        started = time.monotonic()
        with suppress(RunError):  # if the fault lasts, the next commit ends the run
            self._write(self._report(finished=False, running=True))
            if self._total:
                self._total.refresh()
        now = time.monotonic()
        self._next_refresh = now + max(REFRESH_SECONDS, (now - started) / MOST_REFRESH_SHARE)

    def _write(self, report: dict[str, Any]) -> None:
        if self._folder:
            self._folder.write_report(json.dumps(report, indent=2) + "\n")

    def _report(self, *, finished: bool, running: bool) -> dict[str, Any]:
        progress = self._progress()
        report = self._stats.report(self._job, finished=finished) | self._details()
        report["running"] = running
        report["updated"] = datetime.now(UTC).isoformat(timespec="milliseconds")
        report["rows_left"] = self._stats.rows_left
        report["rows_per_second"] = _rounded(progress.rows_per_second)
        report["seconds_left"] = _rounded(progress.seconds_left) if running or finished else None
        if self._folder and self._total:
            report["settings_digest"] = self._folder.settings_digest
        return report

    def _progress(self) -> Progress:
        stats = self._stats
        now = time.monotonic()
        rate = None
        if self._answering:
            rate = self._answering.per_second(now, stats.rows_done)
        # The scan and the model work side by side, so the slower one decides.
        scan_rate = self._scanning.per_second(now, stats.input_rows)
        times = [_time_for(stats.rows_left, rate), _time_for(stats.input_rows_left, scan_rate)]
        known_times = [seconds for seconds in times if seconds is not None]
        return Progress(
            done=stats.rows_done,
            total=stats.rows_done + stats.rows_left if stats.rows_left else stats.rows_to_do,
            failed=stats.counts["rows_failed"],
            encoded=stats.counts["media_encoded"],
            rows_per_second=rate,
            seconds_left=max(known_times) if known_times == times else None,
            scanned=None if stats.scan_has_ended else stats.input_rows,
        )


def _time_for(rows: int | None, rate: float | None) -> float | None:
    if rows == 0:
        return 0.0
    if rows is None or rate is None:
        return None
    return rows / rate


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
