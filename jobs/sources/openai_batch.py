"""A line of a batch file, written for OpenAI or vLLM, as a row."""

import functools
import json
import logging
from typing import Any

from pydantic import ValidationError

from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import RowError
from mmbatch.pipeline.answers.line_settings import FORMS, LineSettings
from mmbatch.pipeline.nesting import TooNested, check_nesting

STOPS = ("stop", "stop_token_ids")
AGAINST_REPEATS = ("repetition_penalty", "frequency_penalty", "presence_penalty", "loops")
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "min_p", *AGAINST_REPEATS)
UNSERVED = {
    "n": 1,
    "best_of": 1,
    "use_beam_search": False,
    "tools": [],
    "functions": [],
    "documents": [],
    "logit_bias": {},
    "logits_processors": [],
    "allowed_token_ids": [],
    "bad_words": [],
    "min_tokens": 0,
    "ignore_eos": False,
    "echo": False,
    "include_stop_str_in_output": False,
    "skip_special_tokens": True,
    "add_special_tokens": False,
    "chat_template": "",
    "guided_grammar": "",
    "structural_tag": "",
    "mm_processor_kwargs": {},
    "media_io_kwargs": {},
}
"""Keys that would change the answer, each with the value at which it doesn't."""
JOB_KEYS = {
    "mm_processor_kwargs": "processor",
    "media_io_kwargs": "video",
    "logprobs": "logprobs",
    "top_logprobs": "logprobs",
}
"""For some keys that a line can't set, the job's key that comes nearest."""
FOR_THE_SERVER = (
    "model",
    "user",
    "metadata",
    "store",
    "stream",
    "stream_options",
    "service_tier",
    "priority",
    "request_id",
    "prompt_cache_key",
    "safety_identifier",
    "cache_salt",
    "tool_choice",
    "parallel_tool_calls",
    "guided_decoding_backend",
)
LEAST_TOP_P = 1e-9  # keeps only the likeliest token
LINE_DEFAULTS = LineSettings().model_dump()
logger = logging.getLogger("mmbatch")

Body = dict[str, Any]


def is_batch_line(line: dict[str, Any]) -> bool:
    return "custom_id" in line and isinstance(line.get("body"), dict)


def batch_row(line: dict[str, Any]) -> dict[str, Any]:
    """The job's model answers, whichever one the line names."""
    body = _without_nulls(line["body"])
    if isinstance(body.get("extra_body"), dict):  # as OpenAI's client takes vLLM's keys
        extra = body.pop("extra_body")
        body |= _without_nulls(extra)
    row = {name: cell for name, cell in line.items() if name not in ("body", "method", "url")}
    if "messages" not in body:
        problem = "its body has no `messages`; only /v1/chat/completions is served"
        return row | {"messages": None, PROBLEM: problem}
    row["messages"] = json.dumps(body["messages"], ensure_ascii=False)
    try:
        options = _options(body)
    except RowError as error:
        return row | {PROBLEM: str(error)}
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
    if "chat_template_kwargs" in given:
        variables = line_values["chat_template_kwargs"] | task.chat_template_kwargs
        keys["chat_template_kwargs"] = variables
    if keys.get("temperature") or keys.get("loops") == "retry":
        for key in ("top_p", "top_k", "min_p"):  # the job's now take effect
            if key in set_by_job:
                keys[key] = getattr(task, key)
    retries = keys.get("loops", task.loops) == "retry"
    if not (retries or keys.get("temperature", task.temperature)):
        _drop(keys, "min_p")
    if not task.generates:
        _drop(keys, "min_p", *AGAINST_REPEATS)
    if task.choices or task.schema_:
        _drop(keys, *STOPS, *FORMS)
    if "schema" in set_by_job:
        _drop(keys, *FORMS)
    if "stop" in set_by_job:
        _drop(keys, *STOPS)
    if keys.keys() & FORMS:
        keys["stop"] = []  # not the job's either

    job_values = LINE_DEFAULTS | task.answering.model_dump()
    return {key: value for key, value in keys.items() if value != job_values[key]}


def _options(body: Body) -> Body:
    """Each step takes the keys that it knows out of `body`, so that none is lost unnoticed."""
    messages = body.pop("messages")
    _refuse_unserved(body)
    sampling = _take_sampling(body)
    stops = _take_stops(body)
    form = _take_form(body)
    template = _take_template_options(body, messages)
    for key, value in body.items():
        if value and key not in FOR_THE_SERVER:
            _warn_once(f"`{key:.60}` in the batch lines is ignored{_advice(key)}.")
    # A form ends its answer itself, and a stop string could only break it.
    options = sampling | (form or stops) | template
    try:
        check_nesting(options)
    except TooNested as error:
        raise RowError(f"its body can't be served: {error}") from None
    return options


def _refuse_unserved(body: Body) -> None:
    for key, harmless in UNSERVED.items():
        value = body.pop(key, harmless)
        if value != harmless and (value or harmless is True):
            raise RowError(f"its body sets `{key}`, which is not supported{_advice(key)}")


def _take_sampling(body: Body) -> Body:
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    options = {key: body.pop(key) for key in SAMPLING if key in body}
    for key in ("max_tokens", "top_k"):
        if options.get(key) == -1:  # no limit
            del options[key]
    if options.get("top_p") == 0:
        options["top_p"] = LEAST_TOP_P
    if options.get("repetition_penalty") == 1:
        # It is vLLM's default. As a setting, it would change the hashes of all such lines.
        del options["repetition_penalty"]
        _warn_once("`repetition_penalty: 1` in the batch lines leaves a model's own penalty on.")
    return options


def _take_stops(body: Body) -> Body:
    options = {key: body.pop(key) for key in STOPS if key in body}
    if options.get("stop") == "":
        del options["stop"]
    if isinstance(options.get("stop"), list):
        options["stop"] = [stop for stop in options["stop"] if stop not in ("", None)]
    return options


def _take_form(body: Body) -> Body:
    """One of `FORMS`, or none. vLLM's keys win over `response_format`."""
    standard = _response_format(body.pop("response_format", {}))
    asked = {name: body.pop(f"guided_{name}", None) for name in ("json", "choice", "regex")}
    structured = body.pop("structured_outputs", {})
    if not isinstance(structured, dict):
        raise RowError("its `structured_outputs` is not an object")
    forms = {}
    for name, value in (asked | _without_nulls(structured)).items():
        if value is None or value is False:
            continue
        if name == "json":
            forms["schema"] = _parsed_schema(value)
        elif name == "json_object":
            forms["schema"] = {"type": "object"}
        elif name in ("choice", "regex"):
            forms[f"guided_{name}"] = value
        elif name in ("grammar", "structural_tag"):
            raise RowError(f"its body sets `structured_outputs.{name}`, which is not supported")
        else:
            body[f"structured_outputs.{name}"] = value
    if len(forms) > 1:
        raise RowError("its body asks for more than one of a schema, a choice and a regex")
    return forms or standard


def _response_format(response_format: Any) -> Body:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"schema": schema}
        case {"type": "json_object"}:
            return {"schema": {"type": "object"}}
        case {"type": "text"}:
            return {}
    if response_format:
        raise RowError("its `response_format` is none of OpenAI's")
    return {}


def _parsed_schema(schema: Any) -> Body:
    """Text is JSON. In a job it may also be a path, but a line must not name files to read."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            raise RowError("the schema in its body is not valid JSON") from None
    if not isinstance(schema, dict):
        raise RowError("the schema in its body is not a JSON object")
    return schema or {"description": "any JSON"}  # an empty one would count as none


def _take_template_options(body: Body, messages: Any) -> Body:
    """The prompt's ending is among them only if it is not what the last role implies."""
    options = body.pop("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise RowError("its `chat_template_kwargs` is not an object")
    match messages:
        case [*_, {"role": "assistant"}]:
            implied = True
        case _:
            implied = False
    options = dict(options)
    opens = options.pop("add_generation_prompt", body.pop("add_generation_prompt", None))
    continues = options.pop("continue_final_message", body.pop("continue_final_message", None))
    if continues is None:
        continues = implied and not opens
    if opens is None:
        opens = not continues
    if not (isinstance(opens, bool) and isinstance(continues, bool)) or (opens and continues):
        raise RowError(
            "`continue_final_message` and `add_generation_prompt` in its body must be true or "
            "false, and not both true"
        )
    if (continues, opens) != (implied, not implied):
        options |= {"continue_final_message": continues, "add_generation_prompt": opens}
    return {"chat_template_kwargs": options} if options else {}


def _validate(given: Body) -> Body:
    try:
        return LineSettings.model_validate(given).model_dump()
    except ValidationError as error:
        first = error.errors()[0]
        raise RowError(f"`{first['loc'][0]}` in its body is wrong: {first['msg']}") from None


def _without_nulls(body: Body) -> Body:
    return {key: value for key, value in body.items() if value is not None}


def _drop(keys: Body, *names: str) -> None:
    for name in names:
        keys.pop(name, None)


def _advice(key: str) -> str:
    return f"; set the job's `{JOB_KEYS[key]}` in its place" if key in JOB_KEYS else ""


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)
