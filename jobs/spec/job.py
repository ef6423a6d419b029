"""A job: every key, with its type and its default."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mmbatch.jobs.spec.input_settings import CsvSettings, DatasetSettings, FetchSettings
from mmbatch.jobs.spec.locations import Location, is_url, without_secrets
from mmbatch.jobs.spec.task import Task
from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.checkpoint import Checkpoint
from mmbatch.pipeline.protocol import Remote, Setup
from mmbatch.pipeline.settings import AudioSettings, EngineSettings, Limits, VideoSettings

IN_PROCESS = "inline"
_SHARED = ("model", "processor", "precision", "video", "audio")


def default_store() -> Path:
    return cache_folder() / "store"


class Job(Task):
    """What to run. The keys are those of a job file; docs/jobs.md describes each."""

    input: Any
    csv: CsvSettings = CsvSettings()
    dataset: DatasetSettings = DatasetSettings()
    output: Location | None = None
    model: str = Field(min_length=1)
    revision: str | None = None
    tasks: dict[str, Task] = Field(default_factory=dict)
    media: dict[str, Literal["image", "video", "audio", "text"]] = Field(default_factory=dict)
    media_root: Location | None = None
    confine_media: bool = False
    fetch: FetchSettings = FetchSettings()
    processor: dict[str, Any] = Field(default_factory=dict)
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    keep: list[str] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    store: Path = Field(default_factory=default_store)
    store_size: ByteSize = Field(default=ByteSize(20 * 10**9), ge=0)
    engine: EngineSettings = EngineSettings()
    scheduler: str | None = None
    timeout_seconds: PositiveFloat = 1800.0
    decode_workers: PositiveInt | None = None
    commit_seconds: float = Field(default=30.0, ge=0)
    allow_failed: float = Field(default=0.0, ge=0, le=1)
    limits: Limits = Limits()
    limit: NonNegativeInt | None = None
    overwrite: bool = False
    progress: bool = True

    @field_validator("model", mode="before")
    @classmethod
    def _folder_as_text(cls, model: Any) -> Any:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    @field_validator("output", "media_root")
    @classmethod
    def _local_folder_as_path(cls, folder: Location | None) -> Location | None:
        return folder and (str(folder).rstrip("/") if is_url(folder) else Path(folder))

    @field_validator("keep", mode="before")
    @classmethod
    def _one_column_as_list(cls, keep: Any) -> Any:
        return [keep] if isinstance(keep, str) else keep

    @field_validator("tasks", mode="before")
    @classmethod
    def _prompts_as_tasks(cls, tasks: Any) -> Any:
        if not isinstance(tasks, Mapping):
            return tasks
        return {name: {"prompt": t} if isinstance(t, str) else t for name, t in tasks.items()}

    @model_validator(mode="after")
    def _tasks_ask(self) -> Self:
        if self.tasks and (self.prompt or self.messages):
            raise ValueError("give `tasks` in place of `prompt` or `messages`, not beside it")
        for name, task in self.tasks.items():
            if not (name and (task.prompt or task.messages)):
                raise ValueError(f"the task '{name}' needs a name, and a `prompt` or `messages`")
        return self

    @property
    def all_tasks(self) -> dict[str, Task]:
        """The tasks, with what they inherit. A job without any is one, whose name is empty."""
        return {name: task.under(self) for name, task in (self.tasks or {"": Task()}).items()}

    questions = all_tasks  # its name in the first release

    def named_columns(self) -> dict[str, list[str]]:
        """The input's columns, by where the job names them."""
        tasks = self.all_tasks.values()
        return {
            "The prompt": [name for task in tasks for name in task.template_columns],
            "`messages`": [name for task in tasks if (name := task.messages_column)],
            "`label`": [task.label for task in tasks if task.label],
            "`media`": list(self.media),
            "`keep`": self.keep or [],
        }

    def setup(self, checkpoint: Checkpoint, generates: bool, pools: bool = False) -> Setup:
        """What the stages are told."""
        remote = None
        if self.scheduler not in (None, IN_PROCESS):
            # A hub download's folder is named after its commit.
            revision = None if Path(self.model).is_dir() else checkpoint.folder.name
            remote = Remote(
                self.model, revision, self.store if "store" in self.model_fields_set else None
            )
        own: dict[str, Any] = {
            "checkpoint": checkpoint,
            "fingerprint": checkpoint.fingerprint(),
            "generates": generates,
            "pools": pools,
            "answering": tuple(task.answering for task in self.all_tasks.values()),
        }
        own |= {"remote": remote, "run": uuid.uuid4().hex}
        shared = {one.name: getattr(self, one.name) for one in fields(Setup) if one.name not in own}
        return Setup(**shared | own)

    def answer_settings(self, weights: str, pooled: bool = False) -> dict[str, Any]:
        """What shapes an answer, apart from its row. `weights` is the model's fingerprint."""
        shaping = self.model_dump(mode="json", include=set(_SHARED), exclude_defaults=True)
        # Defaults are left out, so that a key added in a later release changes no request hash.
        shared = {name: value for name, value in shaping.items() if value} | {"model": weights}
        if pooled:
            return shared | {"pooled": True}
        own = {name: task.own_settings() for name, task in self.all_tasks.items()}
        return shared | ({"tasks": own} if self.tasks else own[""])

    def describe(self) -> dict[str, Any]:
        """The job as JSON, for the report, without the secrets of its URLs."""
        source = self.input if isinstance(self.input, str) else f"<{type(self.input).__name__}>"
        described = {"input": source, **self.model_dump(mode="json", exclude={"input"})}
        for key in ("input", "output", "scheduler", "media_root"):
            described[key] = described[key] and without_secrets(described[key])
        described["dataset"] = self.dataset.model_dump(exclude_none=True)
        if self.tasks:
            described["tasks"] = {n: t.model_dump(mode="json") for n, t in self.all_tasks.items()}
        return described


def shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a job's `answer_settings` that holds for all its tasks."""
    return {name: value for name, value in settings.items() if name in _SHARED}


def settings_by_task(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's, as a job of that task alone has them. So a task's name is in no hash."""
    if "tasks" not in settings:
        return {"": settings}
    return {name: shared_settings(settings) | own for name, own in settings["tasks"].items()}
