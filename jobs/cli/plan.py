"""`mmbatch plan`."""

import json
from typing import Annotated

import typer

from mmbatch.jobs.report.summary import summarise_plan
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.served import refuse_served


def plan(
    job: Job, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False
) -> None:
    """Show what a run would do and cost, without loading the model's weights."""
    reason = "only the server can count its tokens. Try the job with `mmbatch run --limit 20`."
    refuse_served(job, "plan", reason)
    from mmbatch.jobs.run.dry_run import plan_job

    planned = plan_job(job)
    typer.echo(json.dumps(planned, indent=2) if as_json else summarise_plan(planned))
