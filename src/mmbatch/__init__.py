"""Run a multimodal model over a whole dataset, doing each piece of work once."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmbatch.models.errors import JobError, RunError

if TYPE_CHECKING:
    from mmbatch.jobs.spec.job import Job

__all__ = ["Job", "JobError", "RunError", "run"]


def __getattr__(name: str) -> "type[Job]":
    """`Job` is imported on first use, since every process of a run begins with this module."""
    if name != "Job":
        raise AttributeError(f"module 'mmbatch' has no attribute '{name}'")
    from mmbatch.jobs.spec.job import Job

    return Job


def run(
    job: "str | os.PathLike[str] | Mapping[str, Any] | Job | None" = None, **overrides: Any
) -> dict[str, Any]:
    """Run a job, given as a file's path, a dict or a `Job`, and return its report.

    `overrides` are job keys, and beat the job's own. Failed rows are counted in the report's
    `rows_failed`. A refused job raises `JobError`, and a run that broke off `RunError`.
    """
    from mmbatch.jobs.run.driver import run_job
    from mmbatch.jobs.spec.load import load_job

    return run_job(load_job(job, overrides))
