"""How the command and its workers write warnings."""

import logging
import os
import sys

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
PLAIN_LOG = "MMBATCH_PLAIN_LOG"  # set for the workers, whose own standard error may be a pipe


def prepare_log() -> None:
    """For a command without a terminal: times on warnings, and no library's progress bar."""
    if sys.stderr.isatty():
        return
    os.environ[PLAIN_LOG] = "1"
    for library in ("HF_HUB", "HF_DATASETS"):
        os.environ.setdefault(f"{library}_DISABLE_PROGRESS_BARS", "1")
    add_times()


def add_times() -> None:
    """To all warnings that have no handler of their own."""
    if logging.lastResort and PLAIN_LOG in os.environ:
        logging.lastResort.setFormatter(logging.Formatter("%(asctime)s %(message)s", TIME_FORMAT))
