"""Shows a run's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

BAR_SECONDS = 0.2
LINE_SECONDS = 10.0


class ProgressDisplay:
    """It may be called at any rate: it draws only every BAR_SECONDS, or LINE_SECONDS.

    In plain lines, the one that says that all rows are done is never skipped.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar = None
        self._done = 0
        self._first_update: float | None = None
        self._last_shown = time.monotonic()
        self._last_text = ""
        if enabled and sys.stderr.isatty():
            self._bar = Progress(
                BarColumn(16),
                TextColumn("{task.description}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
            )
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()

    def note(self, text: str) -> None:
        """What happens before the first row is answered."""
        self._show(text, 0, None)

    def update(self, done: int, total: int, failed: int, encoded: int) -> None:
        now = time.monotonic()
        self._first_update = self._first_update or now
        parts = [f"{done:,}/{total:,} rows"]
        if failed:
            parts.append(f"{failed:,} failed")
        if encoded:
            parts.append(f"{encoded:,} media encoded")
        if done and now > self._first_update:
            rate = done / (now - self._first_update)
            left = timedelta(seconds=round((total - done) / rate))
            parts += [f"{rate:,.2f} rows/s", f"{left} left"]
        if done != self._done or done != total:  # the last line comes once
            self._show(", ".join(parts), done, total)
        self._done = done

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show(self, text: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        waited = now - self._last_shown
        if self._bar:
            if waited < BAR_SECONDS:
                return
            self._bar.update(
                self._task, description=text, completed=done, total=total, refresh=True
            )
        else:
            is_due = waited >= LINE_SECONDS or done == total
            if not self._enabled or not is_due or text == self._last_text:
                return
            print(text, file=sys.stderr, flush=True)
        self._last_shown = now
        self._last_text = text
