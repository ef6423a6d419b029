"""Shows a run's progress on standard error: a bar on a terminal, lines with times elsewhere."""

import sys
import time
from datetime import timedelta
from typing import NamedTuple

from mmbatch.jobs.cluster.logs import TIME_FORMAT
from mmbatch.jobs.run.status_line import StatusLine, has_terminal

BAR_SECONDS = 0.2
LEAST_LINE_SECONDS = 10.0
MOST_LINE_SECONDS = 600.0
LINE_SHARE = 0.2  # of the time so far, so that a run of days leaves a short log


class Progress(NamedTuple):
    done: int
    total: int  # an estimate, until the scan has ended
    failed: int = 0
    encoded: int = 0
    rows_per_second: float | None = None
    seconds_left: float | None = None
    scanned: int | None = None  # input rows, while the scan goes on


class ProgressDisplay:
    """It may be called at any rate, and draws at its own pace.

    In plain lines, the one that says that all rows are done is never skipped.
    """

    def __init__(self, enabled: bool) -> None:
        """Make it before any child process, so that their warnings stay clear of the bar."""
        self._enabled = enabled
        self._bar = None
        self._has_ended = False
        self._started = time.monotonic()
        self._last_shown = self._started
        self._last_text = ""
        if enabled and has_terminal():
            self._bar = StatusLine()
            self._bar.show("starting", 0, None)

    def note(self, text: str) -> None:
        """What happens before the first row is answered."""
        self._show(text, 0, None)

    def update(self, progress: Progress) -> None:
        is_last = progress.scanned is None and progress.done == progress.total
        if is_last and (self._has_ended or not progress.total):
            return
        self._has_ended = is_last
        self._show(_text_of(progress), progress.done, progress.total, is_last=is_last)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _show(self, text: str, done: int, total: int | None, *, is_last: bool = False) -> None:
        now = time.monotonic()
        waited = now - self._last_shown
        if self._bar:
            if waited < BAR_SECONDS:
                return
            self._bar.show(text, done, total)
        else:
            pause = max(LEAST_LINE_SECONDS, LINE_SHARE * (now - self._started))
            is_due = waited >= min(pause, MOST_LINE_SECONDS) or is_last
            if not self._enabled or not is_due or text == self._last_text:
                return
            # One write, since workers share the file.
            sys.stderr.write(f"{time.strftime(TIME_FORMAT)} {text}\n")
            sys.stderr.flush()
        self._last_shown = now
        self._last_text = text


def _text_of(progress: Progress) -> str:
    """First comes what a narrow terminal should keep."""
    parts = [f"{progress.done:,}/{progress.total:,} rows"]
    if progress.failed:
        parts.append(f"{progress.failed:,} failed")
    if progress.seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    if progress.rows_per_second:
        parts.append(f"{progress.rows_per_second:,.2f} rows/s")
    if progress.scanned is not None:
        parts.append(f"{progress.scanned:,} scanned so far")
    if progress.encoded:
        parts.append(f"{progress.encoded:,} media encoded")
    return ", ".join(parts)
