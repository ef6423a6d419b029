"""What every command does first: open the input, find the model, and refuse a job that is wrong."""

import time
from dataclasses import dataclass
from typing import Any

from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.parts import own_columns
from mmbatch.jobs.scan.columns import Columns, resolve_columns
from mmbatch.jobs.scan.scanner import Scanner
from mmbatch.jobs.sources.open import Rows, open_input
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import Outputs
from mmbatch.jobs.spec.task import Task
from mmbatch.models.checkpoint import Checkpoint, find_checkpoint
from mmbatch.models.errors import JobError
from mmbatch.pipeline.answers.grammar import grammar_of


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    rows: Rows
    columns: Columns
    checkpoint: Checkpoint
    tasks: tuple[AnswerColumns, ...]
    started: float

    def scanner(self, settings: dict[str, Any]) -> Scanner:
        return Scanner(self.job, self.columns, self.rows.folder, settings)


def check_job(job: Job, excluded: Outputs) -> CheckedJob:
    """`excluded` is a folder that is no part of the input."""
    started = time.perf_counter()
    tasks = tuple(_answer_columns(name, task) for name, task in job.all_tasks.items())
    own_columns(tasks)
    rows = open_input(job, excluded)
    columns = resolve_columns(job, rows)
    checkpoint = find_checkpoint(job.model, job.revision)
    columns = columns.for_model(job, checkpoint.family)
    return CheckedJob(job, rows, columns, checkpoint, tasks, started)


def _answer_columns(name: str, task: Task) -> AnswerColumns:
    try:
        columns = AnswerColumns.of_task(name, task)
        if task.schema_:
            grammar_of(task.schema_)
    except JobError as error:
        key = f"tasks.{name}.schema" if name else "schema"
        raise JobError(f"`{key}` can't be served: {str(error).rstrip('.')}.") from error
    return columns
