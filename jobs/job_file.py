"""Builds a `Job` from a file, a dict and overrides, and explains what is wrong with one."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mmbatch.jobs.job import Job
from mmbatch.jobs.locations import is_url
from mmbatch.models.errors import JobError, suggest

PATH_KEYS = ("input", "output", "store", "media_root")
TEXT_KEYS = (*PATH_KEYS, "model", "revision", "prompt", "system", "scheduler")


def load_job(
    job: str | os.PathLike[str] | Mapping[str, Any] | Job | None, overrides: Mapping[str, Any]
) -> Job:
    """Paths in a file start at that file; all others at the working directory."""
    if isinstance(job, str | os.PathLike):
        keys = _with_full_paths(_read_file(Path(job)), Path(job).absolute().parent)
    else:
        keys = _with_full_paths(_as_dict(job or {}), Path.cwd())
    try:
        return Job.model_validate(_merged(keys, _with_full_paths(overrides, Path.cwd())))
    except ValidationError as error:
        raise JobError("\n".join(map(_explain, error.errors()))) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Overrides from `--set key.sub=value`. A value is YAML, unless its key takes text."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise JobError(f"--set takes key=value, not '{assignment}'.")
        value: Any = text if key in TEXT_KEYS else _parse_yaml(text, f"The value of --set {key}")
        for name in reversed(key.split(".")):
            value = {name: value}
        overrides = _merged(overrides, value)
    return overrides


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(
                    f"the key '{key.value}' repeats on line {key.start_mark.line + 1}"
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, what: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(
            f"{what} is not valid YAML: {error}\n"
            "Text that starts with { or holds ': ' needs quotes, as in prompt: \"{image}Why?\"."
        ) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        keys = _parse_yaml(path.read_bytes(), f"The job file {path}")
    except OSError as error:
        raise JobError(f"The job file {path} can't be read: {error.strerror}.") from None
    if not isinstance(keys, dict):
        raise JobError(
            f"The job file {path} must hold keys and values, such as 'input: a.parquet'."
        )
    return {
        key: value
        for key, value in keys.items()
        if value is not None or key not in Job.model_fields
    }


def _as_dict(keys: Mapping[str, Any] | BaseModel) -> dict[str, Any]:
    if isinstance(keys, BaseModel):
        return {name: getattr(keys, name) for name in keys.model_fields_set}
    return dict(keys)


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping | BaseModel)
        merged[key] = _merged(_as_dict(base[key]), value) if nested else value
    return merged


def _with_full_paths(keys: Mapping[str, Any], base: Path) -> dict[str, Any]:
    resolved = dict(keys)
    engine = keys.get("engine")
    if isinstance(engine, Mapping) and isinstance(engine.get("events"), str | os.PathLike):
        resolved["engine"] = {**engine, "events": base / os.path.expanduser(engine["events"])}
    for key in (*PATH_KEYS, "model"):
        if not isinstance(keys.get(key), str | os.PathLike):
            continue
        text = os.fspath(keys[key]).removeprefix("file://")
        if not text.strip():
            raise JobError(f"`{key}` is empty.")
        if is_url(text) and key in ("input", "output"):
            continue
        if is_url(text):
            raise JobError(f"`{key}` is a URL. Only `input` and `output` can be.")
        path = base / os.path.expanduser(text)
        if key != "model" or path.is_dir() or text.startswith((".", "~")):
            resolved[key] = str(path)
    return resolved


def _explain(error: ErrorDetails) -> str:
    place = [str(part) for part in error["loc"]]
    key = ".".join(place)
    if error["type"] == "missing":
        return f"The job has no `{key}`. Set it in the job file, or pass --{key}."
    if error["type"] == "extra_forbidden":
        model: Any = Job
        for name in place[:-1]:
            model = model.model_fields[name].annotation
        return f"The key '{key}' is unknown. {suggest(place[-1], model.model_fields)}"
    if error["type"] == "string_type":
        return f"`{key}` must be text, but reads as {error['input']!r:.80}. Put it in quotes."
    reason = error["msg"].removeprefix("Value error, ")
    return f"`{key}` can't be {error['input']!r:.80}: {reason[0].lower()}{reason[1:]}."
