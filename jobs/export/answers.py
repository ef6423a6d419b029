"""Finds the column that an export writes, and puts its cells into text."""

import base64
import json
import math
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import Any

from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.models.errors import JobError, suggest


@dataclass(frozen=True)
class Chosen:
    name: str
    task: AnswerColumns  # whose outcome goes with it

    @property
    def error_name(self) -> str:
        return self.task.outcome("error")

    @property
    def reason_name(self) -> str:
        return self.task.outcome("finish_reason")

    def is_answered(self, row: dict[str, Any]) -> bool:
        return row[self.reason_name] not in ("error", "skipped")

    def text_in(self, row: dict[str, Any]) -> str:
        return as_text(row[self.name])


def choose_column(rows: OrderedRows, name: str | None) -> Chosen:
    tasks = rows.footer.tasks
    if name is None:
        if len(tasks) > 1:
            names = ", ".join(task.value for task in tasks)
            raise JobError(f"The output has several tasks: {names}. Choose one with --column.")
        return Chosen(tasks[0].value, tasks[0])
    check_column(rows, name, "--column")
    owners = [task for task in tasks if name in task.names]
    return Chosen(name, owners[0] if owners else AnswerColumns())


def check_column(rows: OrderedRows, name: str, flag: str) -> None:
    if name not in rows.schema.names:
        known = suggest(name, rows.schema.names)
        raise JobError(f"{flag} names '{name}', which the output lacks. {known}")


def as_text(value: Any) -> str:
    plain = as_plain(value)
    if plain is None:
        return ""
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_plain(value: Any) -> Any:
    """In JSON's types: bytes as base64, times as ISO 8601, and null for what is not a number."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: as_plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return str(value)
