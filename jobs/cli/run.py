"""`mmbatch run`."""

import typer

from mmbatch.jobs.cli.exit_codes import exit_if_rows_failed
from mmbatch.jobs.report.summary import summarise
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import without_secrets


def run(job: Job) -> None:
    """Run a job. Run again, it answers only new, changed and failed rows."""
    from mmbatch.jobs.run.driver import run_job

    report = run_job(job)
    typer.echo(f"{summarise(report)}\nOutput:  {without_secrets(str(job.output))}")
    exit_if_rows_failed(report, job.allow_failed)
