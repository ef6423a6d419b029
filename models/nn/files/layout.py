"""Which files hold a model's weights, and which tensors those hold."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mmbatch.models.errors import JobError, cause_of

WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
Shapes = dict[str, tuple[int, ...]]


def weight_files(source: Path) -> list[Path]:
    """`source` is a model's folder, or one file. As in transformers, a whole file comes first."""
    if not source.is_dir():
        return [source]
    if (source / WHOLE).exists() or not (source / INDEX).exists():
        return [source / WHOLE]
    shards = read_json(source / INDEX).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise JobError(f"{source / INDEX} has no weight_map.")
    return [source / name for name in sorted(set(shards.values()))]


def open_tensors(path: Path, framework: str) -> safe_open:
    try:
        # Not mapped: the mapping would stay resident beside the packed copies.
        return safe_open(path, framework, backend="pread")
    except (OSError, SafetensorError) as error:
        raise JobError(f"The weights in {path} can't be read: {error}") from error


def tensor_shapes(path: Path) -> Shapes:
    file = open_tensors(path, "np")
    return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(f"{path} can't be read: {cause_of(error)}") from error
    if not isinstance(content, dict):
        raise JobError(f"{path} holds no JSON object.")
    return content
