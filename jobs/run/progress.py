"""Shows a run's progress on standard error: a bar on a terminal, lines with times elsewhere."""

import sys
import time
from datetime import timedelta

from mmbatch.jobs.cluster.logs import TIME_FORMAT
from mmbatch.jobs.run.status_line import StatusLine, has_terminal

BAR_SECONDS = 0.2
LEAST_LINE_SECONDS = 10.0
MOST_LINE_SECONDS = 600.0
LINE_SHARE = 0.2  # of the time so far, so that a run of days leaves a short log


class ProgressDisplay:
    """It may be called at any rate, and draws at its own pace.

    In plain lines, the one that says that all rows are done is never skipped.
    """

    def __init__(self, enabled: bool) -> None:
        """Make it before any child process, so that their warnings stay clear of the bar."""
        self._enabled = enabled
        self._bar = None
        self._done = 0
        self._first_update: float | None = None
        self._started = time.monotonic()
        self._last_shown = self._started
        self._last_text = ""
        if enabled and has_terminal():
            self._bar = StatusLine()
            self._bar.show("starting", 0, None)

    def note(self, text: str) -> None:
        """What happens before the first row is answered."""
        self._show(text, 0, None)

    def update(self, done: int, total: int, failed: int, encoded: int) -> None:
        now = time.monotonic()
        self._first_update = self._first_update or now
        parts = [f"{done:,}/{total:,} rows"]  # first what a narrow terminal should keep
        if failed:
            parts.append(f"{failed:,} failed")
        if done and now > self._first_update:
            rate = done / (now - self._first_update)
            left = timedelta(seconds=round((total - done) / rate))
            parts += [f"{left} left", f"{rate:,.2f} rows/s"]
        if encoded:
            parts.append(f"{encoded:,} media encoded")
        if done != self._done or done != total:  # the last line comes once
            self._show(", ".join(parts), done, total)
        self._done = done

    def close(self) -> None:
        if self._bar:
            self._bar.close()

    def _show(self, text: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        waited = now - self._last_shown
        if self._bar:
            if waited < BAR_SECONDS:
                return
            self._bar.show(text, done, total)
        else:
            pause = max(LEAST_LINE_SECONDS, LINE_SHARE * (now - self._started))
            is_due = waited >= min(pause, MOST_LINE_SECONDS) or done == total
            if not self._enabled or not is_due or text == self._last_text:
                return
            # One write, since workers share the file.
            sys.stderr.write(f"{time.strftime(TIME_FORMAT)} {text}\n")
            sys.stderr.flush()
        self._last_shown = now
        self._last_text = text
