"""The progress bar on a terminal, with all else that goes to standard error printed above it."""

import os
import sys
import threading
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

STDERR = 2
BAR_CELLS = 16
LAST_LINE = b"\0mmbatch: the bar has ended\n"
DRAIN_SECONDS = 2.0


def has_terminal() -> bool:
    """One on which the cursor can move."""
    return sys.stderr.isatty() and os.isatty(STDERR) and Console(stderr=True).is_interactive


class StatusLine:
    """While it is shown, standard error is a pipe, which a thread prints line by line.

    Libraries keep their own hold on that file, and child processes inherit it. So nothing short
    of replacing the descriptor would reach them all.
    """

    def __init__(self) -> None:
        sys.stderr.flush()
        self._terminal = os.fdopen(
            os.dup(STDERR), "w", encoding=sys.stderr.encoding, errors="replace"
        )
        self._console = Console(file=self._terminal)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=False,
        )
        self._live.start()
        self._console.show_cursor()  # a killed run could not give it back
        self._drawing = threading.Lock()
        self._drained = threading.Event()
        reading, writing = os.pipe()
        os.dup2(writing, STDERR)
        self._pipe = writing
        threading.Thread(target=self._relay, args=[reading], daemon=True).start()

    def show(self, text: str, done: int, total: int | None) -> None:
        """Always one line: a narrow terminal loses the bar, and then the text's end."""
        with self._drawing, suppress(OSError):  # a terminal that is gone ends no run
            width = os.get_terminal_size(self._terminal.fileno()).columns or 80
            self._console.width = width - 1
            words = Text(text, no_wrap=True, overflow="ellipsis")
            line = Table.grid(padding=(0, 1))
            if total and BAR_CELLS + len(text) + 2 <= width:
                line.add_row(ProgressBar(total, done, BAR_CELLS), words)
            else:
                line.add_row(words)
            self._live.update(line, refresh=True)

    def close(self) -> None:
        sys.stderr.flush()
        os.dup2(self._terminal.fileno(), STDERR)
        os.write(self._pipe, LAST_LINE)
        os.close(self._pipe)
        self._drained.wait(DRAIN_SECONDS)

    def _relay(self, reading: int) -> None:
        with open(reading, "rb") as lines:
            for line in lines:
                self._print_above(line.removesuffix(LAST_LINE))
                if line.endswith(LAST_LINE):
                    break
            with suppress(OSError), self._terminal:
                self._live.stop()
            self._drained.set()
            for line in lines:  # of a child that outlives the run
                with suppress(OSError):
                    os.write(STDERR, line)

    def _print_above(self, line: bytes) -> None:
        if not line:
            return
        text = line.decode(self._terminal.encoding, errors="replace").rstrip("\r\n")
        with self._drawing, suppress(OSError):
            self._console.print(Text.from_ansi(text), soft_wrap=True)
