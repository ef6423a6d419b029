"""OpenAI's batch output: a chat completion, or an error, for each row."""

from datetime import datetime
from typing import Any, BinaryIO

from mmbatch.jobs.export.answers import Chosen, as_text
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.export.tables import json_line


def write_openai(rows: OrderedRows, chosen: Chosen, stream: BinaryIO) -> None:
    names = [*rows.footer.rows.key_names, chosen.name, *chosen.task.names, "custom_id"]
    model = rows.report.get("job", {}).get("model", "")
    updated = rows.report.get("updated")
    created = int(datetime.fromisoformat(updated).timestamp()) if updated else 0
    for row in rows.rows([name for name in names if name in rows.schema.names]):
        number = "-".join(str(row[name]) for name in rows.footer.rows.key_names)
        custom_id = as_text(row["custom_id"]) if row.get("custom_id") is not None else number
        line: dict[str, Any] = {"id": f"batch_req_{number}", "custom_id": custom_id}
        error = row[chosen.error_name]
        if error:
            line |= {"response": None, "error": {"code": "row_failed", "message": error}}
        elif not chosen.is_answered(row):
            line |= {
                "response": None,
                "error": {"code": "row_skipped", "message": "`when` does not hold"},
            }
        else:
            request = row[chosen.task.outcome("request_hash")]
            head = {"id": f"chatcmpl-{request[:32]}", "object": "chat.completion"}
            body = head | {"created": created, "model": model} | _completion(row, chosen)
            response = {"status_code": 200, "request_id": request, "body": body}
            line |= {"response": response, "error": None}
        stream.write(json_line(line))


def _completion(row: dict[str, Any], chosen: Chosen) -> dict[str, Any]:
    task = chosen.task
    message = {"role": "assistant", "content": chosen.text_in(row), "refusal": None}
    if task.reasoning:
        message["reasoning_content"] = row[f"{task.value}_reasoning"]
    # OpenAI has no word for an answer that was stopped in a loop.
    reason = "stop" if row[task.outcome("finish_reason")] == "stop" else "length"
    prompt, output = row[task.outcome("prompt_tokens")], row[task.outcome("output_tokens")]
    return {
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        },
    }
