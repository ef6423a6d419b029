"""What a terminal shows, and what a log holds."""

import logging
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from distributed.comm import CommClosedError

from mmbatch.jobs.cluster.client import hide_closed_connections
from mmbatch.jobs.run import driver, progress
from tests.support.jobs import questions

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
NOISY_RUN = """
import logging, os, subprocess, sys, warnings
from mmbatch.jobs.cluster.logs import prepare_log
from mmbatch.jobs.run import progress

prepare_log()
logging.getLogger("library").addHandler(logging.StreamHandler())  # holds the old sys.stderr
progress.BAR_SECONDS = 0
display = progress.ProgressDisplay(True)
for done, warn in enumerate([
    lambda: logging.getLogger("mmbatch").warning("Ours, with [bold] in it and %s.", "x" * 50),
    lambda: logging.getLogger("library").warning("A library's."),
    lambda: warnings.warn("Python's."),
    lambda: subprocess.run(["sh", "-c", "printf 'A chi' >&2; echo ld >&2"]),
]):
    display.update(progress.Progress(done, 5, 1, 1234567))
    warn()
display.update(progress.Progress(5, 5, 1, 1234567, 2.5, 0))
display.close()
print("The end.", file=sys.stderr)
"""
WARNINGS = [
    f"Ours, with [bold] in it and {'x' * 50}.",
    "A library's.",
    "<string>:13: UserWarning: Python's.",
    "A child",
]


def on_a_terminal(columns, term):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    environment = {**os.environ, "TERM": term, "PYTHONUTF8": "1"}
    written = b""
    with subprocess.Popen([sys.executable, "-c", NOISY_RUN], stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                written += piece
    return written.decode()


@pytest.mark.parametrize("columns", [20, 120])
def test_warnings_stand_whole_above_a_bar_of_one_line(columns):
    written = re.sub(r"\x1b\[(\?25[hl]|[\d;]*m)", "", on_a_terminal(columns, "xterm"))
    lines = written.replace("\r\n\r\x1b[1A", "\r").split("\r\n")  # down and up again
    left = []
    erased = []
    for line in lines:
        *earlier, last = line.split("\r\x1b[2K")
        erased += earlier
        left.append(last)
    assert left == [*WARNINGS, "The end.", ""]
    assert any("5/5 rows, 1 failed" in bar for bar in erased)
    assert max(map(len, erased)) < columns


def test_a_dumb_terminal_gets_plain_lines():
    written = on_a_terminal(80, "dumb")
    assert "\x1b" not in written
    assert re.search(f"\n{TIME} 5/5 rows", written)


def test_a_log_has_whole_lines_with_times():
    environment = {**os.environ, "FORCE_COLOR": "1"}
    done = subprocess.run([sys.executable, "-c", NOISY_RUN], capture_output=True, env=environment)
    ours, *others, last, _, _ = done.stderr.decode().split("\n")
    assert re.fullmatch(f"{TIME} {re.escape(WARNINGS[0])}", ours)
    assert others == WARNINGS[1:]
    assert re.fullmatch(f"{TIME} 5/5 rows, 1 failed, 0:00:00 left, [ -~]*", last)


def test_the_log_of_a_day_is_short(monkeypatch, capsys):
    second = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: second)
    display = progress.ProgressDisplay(True)
    for second in range(1, 86_401):
        display.update(progress.Progress(second, 86_400))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[2] for line in (*lines[:2], lines[-1])] == [
        "10/86,400", "20/86,400", "86,400/86,400"
    ]  # fmt: skip
    assert 144 < len(lines) < 200


def test_the_bar_comes_before_the_workers(jobs, monkeypatch):
    """They take the standard error that is there when the cluster starts."""
    made = []
    for name in ("ProgressDisplay", "start_cluster"):
        real = getattr(driver, name)
        monkeypatch.setattr(
            driver, name, lambda *a, real=real, **k: made.append(real) or real(*a, **k)
        )
    jobs.run(questions(1, 1))
    assert made[0] is progress.ProgressDisplay


@pytest.mark.parametrize("name", ["distributed.batched", "distributed.core", "asyncio"])
def test_dask_s_closed_connections_are_no_news(name):
    def is_logged(error):
        record = logging.makeLogRecord({"exc_info": (type(error), error, None)})
        return bool(logging.getLogger(name).filter(record))

    hide_closed_connections()
    assert (is_logged(CommClosedError()), is_logged(KeyError())) == (False, True)
