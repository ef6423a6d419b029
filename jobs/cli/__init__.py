"""The `mmbatch` command. Heavy imports wait until a command needs them."""

import functools
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mmbatch.jobs.cli import store as store_commands
from mmbatch.jobs.cli.store import StoreOption
from mmbatch.jobs.report.summary import summarise, summarise_plan
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job, parse_assignments
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, RunError

BROKE_OFF, REFUSED, ROWS_FAILED = 1, 2, 3

app = typer.Typer(
    help="Run a multimodal model over a whole dataset, doing each piece of work once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _job_from_flags(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="A job file.")
    ] = None,
    input: Annotated[
        str | None, typer.Option(help="A file, folder, glob, URL or hub dataset.")
    ] = None,
    output: Annotated[str | None, typer.Option(help="The folder for the answers.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a folder.")] = None,
    prompt: Annotated[
        str | None, typer.Option(help="The message, with {column} for cells.")
    ] = None,
    store: StoreOption = None,
    device: Annotated[str | None, typer.Option(help="auto, cpu or cuda.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="auto, float32, bfloat16, float16 or int8.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="A Dask scheduler's address, or 'inline'.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Take only this many rows.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard earlier output.")] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY.SUB=VALUE", help="Set any job key.")
    ] = None,
) -> Job:
    flags = {
        "input": input,
        "output": output,
        "model": model,
        "prompt": prompt,
        "store": store,
        "device": device,
        "precision": precision,
        "scheduler": scheduler,
        "limit": limit,
        "overwrite": overwrite or None,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    return load_job(job_file, parse_assignments(assignments or []) | given)


def _job_command(command: Callable[..., None]) -> None:
    """Register a command whose first parameter is a `Job`, with the flags that build one."""
    shared = inspect.signature(_job_from_flags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        command(_job_from_flags(**{name: values.pop(name) for name in shared}), **values)

    with_flags.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {}
    app.command()(with_flags)


@_job_command
def run(job: Job) -> None:
    """Run a job. Run again, it answers only new, changed and failed rows."""
    from mmbatch.jobs.run.driver import run_job

    report = run_job(job)
    typer.echo(f"{summarise(report)}\nOutput:  {without_secrets(str(job.output))}")
    _exit_for_failures(job, report)


@_job_command
def plan(
    job: Job, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what a run would do and cost, without loading the model's weights."""
    from mmbatch.jobs.run.dry_run import plan_job

    planned = plan_job(job)
    typer.echo(json.dumps(planned, indent=2) if as_json else summarise_plan(planned))


@_job_command
def encode(
    job: Job,
    embeddings: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write one pooled vector for each row.")
    ] = None,
) -> None:
    """Fill the store with a job's embeddings, so that a later run encodes nothing."""
    from mmbatch.jobs.run.driver import run_job

    pools = embeddings is not None
    encoding = load_job(job, {"output": embeddings}) if pools else job
    counts = run_job(encoding, False, [*filter(None, [job.output, encoding.output])], pools)
    typer.echo(f"{summarise(counts, 'encoded')}\nStore:   {job.store}")
    if pools:
        typer.echo(f"Vectors: {without_secrets(str(encoding.output))}")
    _exit_for_failures(job, counts)


@_job_command
def verify(
    job: Job, rows: Annotated[int, typer.Option(min=1, help="Rows to compare.")] = 8
) -> None:
    """Answer a job's first rows with plain transformers too, and print the agreement."""
    from mmbatch.jobs.run.verify import verify_job

    verdict = verify_job(job, rows)
    typer.echo("\n".join(verdict.lines))
    raise typer.Exit(0 if verdict.passed else ROWS_FAILED)


@app.command()
def report(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's output folder.")],
    to: Annotated[
        Path | None,
        typer.Option(help="The file to write. By default, OUTPUT/_mmbatch/report.html."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Where the input is now, if it moved.")] = None,
) -> None:
    """Write one self-contained HTML page about a run."""
    from mmbatch.jobs.report.page import write_page

    typer.echo(f"Report:  {write_page(os.path.expanduser(output), to, input)}")


@app.command()
def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("mmbatch-demo")) -> None:
    """Draw a small dataset, answer it with SmolVLM2-256M, and print answers and savings."""
    from mmbatch.jobs.cli.demo_data import format_answers, write_demo
    from mmbatch.jobs.run.driver import run_job

    job_file = write_demo(folder)
    job = load_job(job_file, {})
    counts = run_job(job)
    assert job.output
    typer.echo(f"{format_answers(Path(job.output))}\n\n{summarise(counts)}\nJob:     {job_file}")
    report(str(job.output))
    _exit_for_failures(job, counts)


app.add_typer(store_commands.app, name="store")


def _exit_for_failures(job: Job, report: dict[str, Any]) -> None:
    if report["rows_failed"] and report["rows_failed"] / report["rows"] > job.allow_failed:
        raise typer.Exit(ROWS_FAILED)


class _Interrupted(BaseException):
    """Not KeyboardInterrupt, which typer would turn into an exit code of its own."""


def _interrupt(number: int, frame: object) -> None:
    # A second signal ends the process at once, in place of breaking into the last commit.
    for stopping in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stopping, signal.SIG_DFL)
    raise _Interrupted(signal.Signals(number).name)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        app()
    except JobError as error:
        typer.echo(f"mmbatch: {error}", err=True)
        sys.exit(REFUSED)
    except (RunError, _Interrupted) as error:
        cause = f"Stopped by {error}." if isinstance(error, _Interrupted) else error
        typer.echo(
            f"mmbatch: {cause}\nWhat was committed stays; the same command resumes.", err=True
        )
        sys.exit(BROKE_OFF)
