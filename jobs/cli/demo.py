"""`mmbatch demo`."""

from pathlib import Path
from typing import Annotated

import typer

from mmbatch.jobs.cli.exit_codes import exit_if_rows_failed
from mmbatch.jobs.cli.report import report
from mmbatch.jobs.report.summary import summarise
from mmbatch.jobs.spec.load import load_job


def demo(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("mmbatch-demo")) -> None:
    """Draw a small dataset, answer it with SmolVLM2-256M, and print answers and savings."""
    from mmbatch.jobs.cli.demo_data import format_answers, write_demo
    from mmbatch.jobs.run.driver import run_job

    job_file = write_demo(folder)
    job = load_job(job_file, {})
    counts = run_job(job)
    assert job.output
    typer.echo(f"{format_answers(Path(job.output))}\n\n{summarise(counts)}\nJob:     {job_file}")
    report([str(job.output)])
    exit_if_rows_failed(counts, job.allow_failed)
