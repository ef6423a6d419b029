"""`mmbatch encode`."""

from typing import Annotated

import typer

from mmbatch.jobs.cli.exit_codes import exit_if_rows_failed
from mmbatch.jobs.report.summary import summarise
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.load import load_job
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.jobs.spec.served import refuse_served


def encode(
    job: Job,
    embeddings: Annotated[
        str | None, typer.Option(metavar="DIR", help="Also write one pooled vector for each row.")
    ] = None,
) -> None:
    """Fill the store with a job's embeddings, so that a later run encodes nothing."""
    refuse_served(job, "encode", "a server neither gives nor takes a model's embeddings.")
    from mmbatch.jobs.run.driver import run_job
    from mmbatch.pipeline.protocol import Mode

    mode = Mode.ENCODE
    outputs = [job.output]
    if embeddings is not None:
        mode = Mode.EMBED
        job = load_job(job, {"output": embeddings})
        outputs.append(job.output)
    report = run_job(job, mode, excluded=[output for output in outputs if output])
    typer.echo(f"{summarise(report, 'encoded')}\nStore:   {job.store}")
    if mode is Mode.EMBED:
        typer.echo(f"Vectors: {without_secrets(str(job.output))}")
    exit_if_rows_failed(report, job.allow_failed)
