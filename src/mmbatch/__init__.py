"""Run a multimodal model over a whole dataset, doing each piece of work once."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from mmbatch.models.errors import JobError, RunError

if TYPE_CHECKING:
    import pyarrow as pa

    from mmbatch.jobs.spec.job import Job

# Without `map`, which would hide Python's own after `from mmbatch import *`.
__all__ = ["Job", "JobError", "RunError", "read", "run"]

_Frame = TypeVar("_Frame")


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
    from mmbatch.jobs.notebook.printed import Report
    from mmbatch.jobs.run.driver import run_job
    from mmbatch.jobs.spec.load import load_job

    return Report(run_job(load_job(job, overrides)))


def map(
    frame: _Frame,
    job: "str | os.PathLike[str] | Mapping[str, Any] | Job | None" = None,
    **overrides: Any,
) -> _Frame:
    """Answer a table's rows, and return the same kind of table with the answers, in order.

    `frame` is a pandas or polars frame, an Arrow table, a `datasets.Dataset` or a list of dicts.
    Its cells may be Pillow images, arrays or paths. `job` and `overrides` are as for `run`, and
    need no `input` or `output`. The model stays in this process for the next call.
    """
    from mmbatch.jobs.notebook.mapping import map_frame

    answered: _Frame = map_frame(frame, job, overrides)
    return answered


def read(output: "str | os.PathLike[str]") -> "pa.Table":
    """An output's rows, in the input's order. `output` is a folder or a URL."""
    from mmbatch.jobs.notebook.mapping import read_output

    return read_output(output)
