"""A line of an OpenAI batch file as a row."""

import json
from typing import Any

from pydantic import ValidationError

from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import RowError
from mmbatch.pipeline.settings import AnswerSettings

HONOURED = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
UNSERVED = {
    "n": 1,
    "tools": None,
    "functions": None,
    "logit_bias": None,
    "presence_penalty": None,
    "frequency_penalty": None,
}
"""Keys that would change the answer, each with the value at which it doesn't."""


def is_batch_line(line: dict[str, Any]) -> bool:
    return "custom_id" in line and isinstance(line.get("body"), dict)


def batch_row(line: dict[str, Any]) -> dict[str, Any]:
    """The job's model answers, whichever one the line names."""
    body = {key: value for key, value in line["body"].items() if value is not None}
    row = {name: cell for name, cell in line.items() if name not in ("body", "method", "url")}
    if "messages" not in body:
        problem = "its body has no `messages`; only /v1/chat/completions is served"
        return row | {"messages": None, PROBLEM: problem}
    row["messages"] = json.dumps(body["messages"], ensure_ascii=False)
    for key, harmless in UNSERVED.items():
        if body.get(key) and body[key] != harmless:
            return row | {PROBLEM: f"its body sets `{key}`, which is not supported"}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body["max_completion_tokens"]
    options = {key: body[key] for key in HONOURED if key in body}
    match body.get("response_format", {"type": "text"}):
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            options["schema"] = schema
        case {"type": "json_object"}:
            options["schema"] = {"type": "object"}
        case {"type": "text"}:
            pass
        case _:
            return row | {PROBLEM: "its `response_format` is none of OpenAI's"}
    row[OPTIONS] = json.dumps(options) if options else None
    return row


def own_answer_keys(options: str, task: Task) -> dict[str, Any]:
    """Those of a line that take effect. A key that the job sets wins, but a lower cap holds."""
    given = json.loads(options)
    line_values = _validate(given)
    set_by_job = {name.rstrip("_") for name in task.model_fields_set}
    keys = {key: line_values[key] for key in given if key not in set_by_job}

    if "max_tokens" in given and line_values["max_tokens"] < task.max_tokens:
        keys["max_tokens"] = line_values["max_tokens"]
    if keys.get("temperature"):  # which brings the job's other sampling keys into effect
        for key in ("top_p", "top_k"):
            if key in set_by_job:
                keys[key] = getattr(task, key)
    if task.choices or task.schema_ or (task.stop and "schema" in keys):
        keys.pop("stop", None)
        keys.pop("schema", None)

    job_values = task.answering.model_dump()
    return {key: value for key, value in keys.items() if value != job_values[key]}


def _validate(given: dict[str, Any]) -> dict[str, Any]:
    try:
        return AnswerSettings.model_validate(given).model_dump(include={*HONOURED, "schema_"})
    except ValidationError as error:
        first = error.errors()[0]
        # The one check of several keys together is that of `stop` beside a schema.
        key = first["loc"][0] if first["loc"] else "stop"
        raise RowError(f"`{key}` in its body is wrong: {first['msg']}") from None
