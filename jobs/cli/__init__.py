"""The `mmbatch` command. It starts the supervisor before it imports anything slow."""

import atexit
import gc
import signal
import sys
from contextlib import ExitStack
from typing import NoReturn

from mmbatch.jobs.cli.exit_codes import BROKE_OFF, REFUSED
from mmbatch.jobs.cluster.launch import supervisor_started_early
from mmbatch.jobs.cluster.logs import prepare_log
from mmbatch.models.errors import JobError, RunError

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SUPERVISED = ("run", "encode", "demo")  # the commands that start a local cluster by default


class _Interrupted(BaseException):
    """Not KeyboardInterrupt, which typer would turn into an exit code of its own."""


def main() -> None:
    for number in STOPPING_SIGNALS:
        signal.signal(number, _interrupt)
    prepare_log()
    atexit.register(gc.freeze)  # spares the collector its last passes over every library
    try:
        _run_command()
    except JobError as error:
        print(f"mmbatch: {error}", file=sys.stderr)
        sys.exit(REFUSED)
    except RunError as error:
        _break_off(str(error))
    except _Interrupted as interruption:
        _break_off(f"Stopped by {interruption}.")


def _run_command() -> None:
    with ExitStack() as stack:
        if sys.argv[1:] and sys.argv[1] in SUPERVISED:
            stack.enter_context(supervisor_started_early())
        from mmbatch.jobs.cli.commands import app

        app()


def _interrupt(number: int, frame: object) -> None:
    # A second signal ends the process at once, in place of breaking into the last commit.
    for stopping in STOPPING_SIGNALS:
        signal.signal(stopping, signal.SIG_DFL)
    raise _Interrupted(signal.Signals(number).name)


def _break_off(cause: str) -> NoReturn:
    print(f"mmbatch: {cause}\nWhat was committed stays; the same command resumes.", file=sys.stderr)
    sys.exit(BROKE_OFF)
