"""Run a multimodal model over a whole dataset, doing each piece of work once."""

import os
from collections.abc import Mapping
from typing import Any

from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError, RunError

__all__ = ["Job", "JobError", "RunError", "run"]


def run(
    job: str | os.PathLike[str] | Mapping[str, Any] | Job | None = None, **overrides: Any
) -> dict[str, Any]:
    """Run a job, given as a file's path, a dict or a `Job`, and return its report.

    `overrides` are job keys, and beat the job's own. Failed rows are counted in the report's
    `rows_failed`. A refused job raises `JobError`, and a run that broke off `RunError`.
    """
    from mmbatch.jobs.run.driver import run_job
    from mmbatch.jobs.spec.load import load_job

    return run_job(load_job(job, overrides))
