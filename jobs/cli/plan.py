"""`mmbatch plan`."""

import json
from typing import Annotated

import typer

from mmbatch.jobs.report.summary import summarise_plan
from mmbatch.jobs.spec.job import Job


def plan(
    job: Job, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what a run would do and cost, without loading the model's weights."""
    from mmbatch.jobs.run.dry_run import plan_job

    planned = plan_job(job)
    typer.echo(json.dumps(planned, indent=2) if as_json else summarise_plan(planned))
