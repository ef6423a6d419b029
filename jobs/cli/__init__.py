"""The `mmbatch` command. Each command imports what is heavy only when it runs."""

import signal
import sys
from typing import NoReturn

import typer

from mmbatch.jobs.cli import demo, encode, plan, report, run, store, verify
from mmbatch.jobs.cli.exit_codes import BROKE_OFF, REFUSED
from mmbatch.jobs.cli.job_flags import with_job_flags
from mmbatch.jobs.cluster.logs import prepare_log
from mmbatch.models.errors import JobError, RunError

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)

app = typer.Typer(
    help="Run a multimodal model over a whole dataset, doing each piece of work once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(with_job_flags(run.run))
app.command()(with_job_flags(plan.plan))
app.command()(with_job_flags(encode.encode))
app.command()(with_job_flags(verify.verify))
app.command()(report.report)
app.command()(demo.demo)
app.add_typer(store.app, name="store")


class _Interrupted(BaseException):
    """Not KeyboardInterrupt, which typer would turn into an exit code of its own."""


def main() -> None:
    for number in STOPPING_SIGNALS:
        signal.signal(number, _interrupt)
    prepare_log()
    try:
        app()
    except JobError as error:
        typer.echo(f"mmbatch: {error}", err=True)
        sys.exit(REFUSED)
    except RunError as error:
        _break_off(str(error))
    except _Interrupted as interruption:
        _break_off(f"Stopped by {interruption}.")


def _interrupt(number: int, frame: object) -> None:
    # A second signal ends the process at once, in place of breaking into the last commit.
    for stopping in STOPPING_SIGNALS:
        signal.signal(stopping, signal.SIG_DFL)
    raise _Interrupted(signal.Signals(number).name)


def _break_off(cause: str) -> NoReturn:
    typer.echo(f"mmbatch: {cause}\nWhat was committed stays; the same command resumes.", err=True)
    sys.exit(BROKE_OFF)
