"""Builds a `Job` from a file, a dict and overrides, and explains what is wrong with one."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mmbatch.jobs.spec.hub_names import is_hub_name
from mmbatch.jobs.spec.job import SERVER_BACKENDS, Job
from mmbatch.jobs.spec.locations import LONGEST_PATH, is_url
from mmbatch.jobs.spec.task import Task
from mmbatch.jobs.spec.yaml_reader import parse_yaml
from mmbatch.models.errors import JobError, suggest
from mmbatch.pipeline.nesting import TooNested, check_nesting

URL_KEYS = ("input", "output", "media_root")
PATH_KEYS = (*URL_KEYS, "store", "examples_root")
HUB_KEYS = ("model", "adapter")  # a folder, or a name on the hub
TEXT_KEYS = (
    *PATH_KEYS,
    *HUB_KEYS,
    "revision",
    "prompt",
    "system",
    "scheduler",
    "shard",
    "csv.delimiter",
    "audio.prompt",
    "each.column",
)
SHORT_FORMS = {"server": "url", "each": "by"}  # the key that a plain value stands for


def load_job(
    job: str | os.PathLike[str] | Mapping[str, Any] | Job | None, overrides: Mapping[str, Any]
) -> Job:
    """Paths in a file start at that file; all others at the working directory."""
    if isinstance(job, str | os.PathLike):
        keys = _read_file(Path(job))
        base = Path(job).absolute().parent
    else:
        keys = _as_dict(job or {})
        base = Path.cwd()
    given = {**keys, **overrides}
    served = bool(given.get("server")) and given.get("backend", "auto") in SERVER_BACKENDS
    keys = _with_full_paths(keys, base, served=served)
    _refuse_nested(keys)
    _refuse_nested(overrides)
    keys = merged_keys(keys, _with_full_paths(overrides, Path.cwd(), served=served))
    try:
        return Job.model_validate(keys)
    except ValidationError as error:
        raise JobError("\n".join(map(_explain, error.errors()))) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Overrides from `--set key.sub=value`. A value is YAML, unless its key takes text."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise JobError(f"--set takes key=value, not '{assignment}'.")
        value: Any = text
        if not _takes_text(key):
            value = parse_yaml(text, f"The value of --set {key}", key)
        for name in reversed(key.split(".")):
            value = {name: value}
        _refuse_nested(value)
        overrides = merged_keys(overrides, value)
    return overrides


def _refuse_nested(keys: Mapping[str, Any]) -> None:
    """A dict may have come from YAML too."""
    for key, value in keys.items():
        if key == "input":  # from Python, it holds the data
            continue
        try:
            check_nesting(value)
        except TooNested as error:
            raise JobError(f"`{key}` is refused: {error}.") from None


def _takes_text(key: str) -> bool:
    return key in TEXT_KEYS or bool(
        re.fullmatch(r"tasks\.[^.]+\.(prompt|system|model|adapter)", key)
    )


def _read_file(path: Path) -> dict[str, Any]:
    try:
        keys = parse_yaml(path.read_bytes(), f"The job file {path}")
    except OSError as error:
        raise JobError(f"The job file {path} can't be read: {error.strerror}.") from None
    if not isinstance(keys, dict):
        raise JobError(
            f"The job file {path} must hold keys and values, such as 'input: a.parquet'."
        )
    # A job key that is left empty takes its default.
    return {
        key: value
        for key, value in keys.items()
        if value is not None or key not in Job.model_fields
    }


def _as_dict(keys: Mapping[str, Any] | BaseModel) -> dict[str, Any]:
    if isinstance(keys, BaseModel):
        fields = type(keys).model_fields
        return {fields[name].alias or name: getattr(keys, name) for name in keys.model_fields_set}
    return dict(keys)


def merged_keys(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if key in SHORT_FORMS and value and base.get(key):
            merged[key] = _long_form(key, base[key]) | _long_form(key, value)
            continue
        is_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping | BaseModel)
        is_whole_schema = is_nested and key == "schema" and "type" in value
        if is_nested and not is_whole_schema:
            merged[key] = merged_keys(_as_dict(base[key]), value)
        else:
            merged[key] = value
    return merged


def _long_form(key: str, value: Any) -> dict[str, Any]:
    """So that `--server URL` keeps a job file's other keys, and `--set server.KEY` its URL."""
    return _as_dict(value) if isinstance(value, Mapping | BaseModel) else {SHORT_FORMS[key]: value}


def _with_full_paths(keys: Mapping[str, Any], base: Path, *, served: bool) -> dict[str, Any]:
    """A `served` model's name stays as it is, even where it looks like a path."""
    resolved = dict(keys)
    engine = keys.get("engine")
    if isinstance(engine, Mapping) and isinstance(engine.get("events"), str | os.PathLike):
        resolved["engine"] = {**engine, "events": base / os.path.expanduser(engine["events"])}
    tasks = keys.get("tasks")
    if isinstance(tasks, Mapping):
        resolved["tasks"] = {
            name: _with_task_paths(one, base, served) for name, one in tasks.items()
        }
    for task in [keys, *tasks.values()] if isinstance(tasks, Mapping) else [keys]:
        if isinstance(task, Mapping) and task.get("examples"):
            resolved.setdefault("examples_root", base)
    for key in PATH_KEYS:
        if isinstance(keys.get(key), str | os.PathLike):
            resolved[key] = _full_path(key, keys[key], base)
    source = keys.get("input")
    if isinstance(source, str) and is_hub_name(source, base, has_settings="dataset" in keys):
        resolved["input"] = source
    return dict(_with_task_paths(resolved, base, served))


def _full_path(key: str, given: str | os.PathLike[str], base: Path) -> str:
    """A URL, or a model's name on the hub, stays as it is."""
    text = os.fspath(given).removeprefix("file://")
    if not text.strip() or "\0" in text or len(text) > LONGEST_PATH:
        raise JobError(f"`{key}` is empty, or no path.")
    if is_url(text):
        if key not in URL_KEYS:
            raise JobError(f"`{key}` is a URL. Only `input`, `output` and `media_root` can be.")
        return text
    path = base / os.path.expanduser(text)
    if key in HUB_KEYS and not os.path.isdir(path) and not text.startswith((".", "~")):
        return text
    return str(path)


def _with_task_paths(task: Any, base: Path, served: bool) -> Any:
    """Also for a job, and for a cascade."""
    if not isinstance(task, Mapping):
        return task
    resolved = dict(task)
    schema = task.get("schema")
    if isinstance(schema, str | os.PathLike) and not os.fspath(schema).lstrip().startswith("{"):
        resolved["schema"] = str(base / os.path.expanduser(schema))
    for key in HUB_KEYS:
        if isinstance(task.get(key), str | os.PathLike) and not (served and key == "model"):
            resolved[key] = _full_path(key, task[key], base)
    if "cascade" in task:
        resolved["cascade"] = _with_task_paths(task["cascade"], base, served)
    return resolved


def _explain(error: ErrorDetails) -> str:
    place = [str(part) for part in error["loc"]]
    key = ".".join(place)
    if error["type"] == "missing" and key == "server.url":
        return "The job has no `server.url`. Set it in the job file, or pass --server."
    if error["type"] == "missing" and key == "each.by":
        return "`each` has no `by`. Give page, scene, speech, or a length such as 10s."
    if error["type"] == "missing":
        return f"The job has no `{key}`. Set it in the job file, or pass --{key}."
    if error["type"] == "extra_forbidden":
        return f"The key '{key}' is unknown. {suggest(place[-1], _keys_under(place[:-1]))}"
    reason = error["msg"].removeprefix("Value error, ")
    if place[:1] == ["server"]:  # its value may hold a secret
        return f"`{key}` is refused: {reason[0].lower()}{reason[1:]}."
    if error["type"] == "string_type":
        return f"`{key}` must be text, but reads as {error['input']!r:.80}. Put it in quotes."
    if not key:
        return f"The job's keys don't go together: {reason}."
    return f"`{key}` can't be {error['input']!r:.80}: {reason[0].lower()}{reason[1:]}."


def _keys_under(parents: list[str]) -> list[str]:
    """The keys that a job may have at this place, such as under ["engine"]."""
    model: Any = Job
    if parents[:1] == ["tasks"]:
        model, parents = Task, parents[2:]
    for name in parents:
        annotation = model.model_fields[name].annotation
        model = (*get_args(annotation), annotation)[0]  # without `| None`
    return [field.alias or name for name, field in model.model_fields.items()]
