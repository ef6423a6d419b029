"""`mmbatch verify`."""

from typing import Annotated

import typer

from mmbatch.jobs.cli.exit_codes import ROWS_FAILED
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.served import refuse_served


def verify(
    job: Job, rows: Annotated[int, typer.Option(min=1, help="Rows to compare.")] = 8
) -> None:
    """Answer a job's first rows with plain transformers too, and print the agreement."""
    refuse_served(job, "verify", "it compares with transformers, which needs the weights here.")
    from mmbatch.jobs.run.verify import verify_job

    verdict = verify_job(job, rows)
    typer.echo("\n".join(verdict.lines))
    if not verdict.passed:
        raise typer.Exit(ROWS_FAILED)
