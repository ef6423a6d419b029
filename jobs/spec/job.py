"""A job: every key, with its type and its default."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mmbatch.jobs.spec.answer_settings import SHARED_KEYS
from mmbatch.jobs.spec.each import Each
from mmbatch.jobs.spec.input_settings import CsvSettings, DatasetSettings, FetchSettings, Recheck
from mmbatch.jobs.spec.locations import Location, is_url, without_secrets
from mmbatch.jobs.spec.model_keys import ModelKeys
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.jobs.spec.task import Task
from mmbatch.models.cache_folder import default_store
from mmbatch.pipeline.server_settings import ServerSettings, base_url
from mmbatch.pipeline.settings import (
    AudioSettings,
    EngineSettings,
    ImageSettings,
    Limits,
    VideoSettings,
)

INLINE = "inline"
UNNAMED_TASK = "response"  # the column of a job without `tasks`
SERVER_BACKENDS = ("auto", "server")  # these use a `server` that is named


class Job(Task):
    """What to run. The keys are those of a job file; docs/jobs.md describes each."""

    model_config = ConfigDict(hide_input_in_errors=True)  # a URL may hold a password

    input: Any
    csv: CsvSettings = CsvSettings()
    dataset: DatasetSettings = DatasetSettings()
    output: Location | None = None
    model: str = Field(min_length=1)
    backend: Literal["auto", "engine", "transformers", "server"] = "auto"
    server: ServerSettings | None = None
    tasks: dict[str, Task] = Field(default_factory=dict)
    each: Each | None = None
    media: dict[str, Literal["image", "video", "audio", "document", "text"]] = Field(
        default_factory=dict
    )
    media_root: Location | None = None
    examples_root: Path | None = None
    confine_media: bool = False
    fetch: FetchSettings = FetchSettings()
    recheck: Recheck = "changed"
    scratch_size: ByteSize = Field(default=ByteSize(10 * 10**9), ge=0)
    processor: dict[str, Any] = Field(default_factory=dict)
    image: ImageSettings = ImageSettings()
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    keep: list[str] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8", "int8-full"] = "auto"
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
    sample: PositiveInt | None = None
    shard: str | None = None
    overwrite: bool = False
    redo: list[str] = Field(default_factory=list)
    progress: bool = True

    @model_validator(mode="before")
    @classmethod
    def _needs_no_model_if_each_task_has_one(cls, keys: Any) -> Any:
        tasks = keys.get("tasks") if isinstance(keys, Mapping) else None
        if not (tasks and isinstance(tasks, Mapping)) or "model" in keys:
            return keys
        models = [isinstance(task, Mapping) and task.get("model") for task in tasks.values()]
        return {**keys, "model": models[0]} if all(models) else keys

    @field_validator("output", "media_root")
    @classmethod
    def _local_folder_as_path(cls, folder: Location | None) -> Location | None:
        if not folder:
            return folder
        if is_url(folder):
            return str(folder).rstrip("/")
        return Path(folder)

    @field_validator("shard")
    @classmethod
    def _shard_in_one_form(cls, shard: str | None) -> str | None:
        return None if shard is None else str(Shard.parse(shard))

    @field_validator("each", mode="before")
    @classmethod
    def _way_as_each(cls, each: Any) -> Any:
        return {"by": each} if isinstance(each, str | int | float) else each

    @field_validator("keep", "redo", mode="before")
    @classmethod
    def _one_name_as_list(cls, names: Any) -> Any:
        return [names] if isinstance(names, str) else names

    @field_validator("tasks", mode="before")
    @classmethod
    def _prompts_as_tasks(cls, tasks: Any) -> Any:
        if not isinstance(tasks, Mapping):
            return tasks
        expanded = dict(tasks)
        for name, task in tasks.items():
            if isinstance(task, str):
                expanded[name] = {"prompt": task}
        return expanded

    @model_validator(mode="after")
    def _tasks_ask(self) -> Self:
        if self.tasks and (self.prompt or self.messages):
            raise ValueError("give `tasks` in place of `prompt` or `messages`, not beside it")
        for name, task in self.tasks.items():
            if not (name and (task.prompt or task.messages)):
                raise ValueError(f"the task '{name}' needs a name, and a `prompt` or `messages`")
        return self

    @model_validator(mode="after")
    def _redoes_own_tasks(self) -> Self:
        names = list(self.tasks) or [UNNAMED_TASK]
        for name in self.redo:
            if name not in names:
                raise ValueError(f"`redo` names '{name}', and the tasks are {', '.join(names)}")
        return self

    @model_validator(mode="after")
    def _server_is_named(self) -> Self:
        if self.backend == "server" and not self.server:
            raise ValueError("`backend: server` needs `server`, its URL")
        return self

    @property
    def used_server(self) -> ServerSettings | None:
        """None if the model runs here."""
        return self.server if self.backend in SERVER_BACKENDS else None

    @property
    def own_shard(self) -> Shard:
        return Shard.parse(self.shard) if self.shard else WHOLE

    @property
    def all_tasks(self) -> dict[str, Task]:
        """The tasks, with what they inherit. A job without any is one, whose name is empty."""
        tasks = self.tasks or {"": Task()}
        return {name: task.under(self) for name, task in tasks.items()}

    questions = all_tasks  # its name in the first release

    @property
    def redone_tasks(self) -> frozenset[str]:
        """As `all_tasks` names them."""
        return frozenset(name if self.tasks else "" for name in self.redo)

    @property
    def takes_all_rows(self) -> bool:
        return self.limit is None and self.sample is None

    def with_model_of(self, keys: ModelKeys) -> "Job":
        """The job as it would be with a task's or a cascade's own model keys."""
        return self.model_copy(update=keys.laid_over(self))

    def named_columns(self) -> dict[str, list[str]]:
        """The input's columns, by where the job names them. A prompt may name a task instead."""
        tasks = self.all_tasks.values()
        return {
            "The prompt": [name for task in tasks for name in task.template_columns],
            "`messages`": [task.messages_column for task in tasks if task.messages_column],
            "`label`": [task.label for task in tasks if task.label],
            "`each`": [self.each.column] if self.each and self.each.column else [],
            "`media`": list(self.media),
            "`keep`": self.keep or [],
        }

    def answer_settings(self, weights: str, pooled: bool = False) -> dict[str, Any]:
        """What shapes an answer, apart from its row. `weights` is the model's fingerprint."""
        shaping = self.model_dump(mode="json", include=set(SHARED_KEYS), exclude_defaults=True)
        # Defaults are left out, so that a key added in a later release changes no request hash.
        settings = {name: value for name, value in shaping.items() if value}
        settings["model"] = weights
        if pooled:
            settings["pooled"] = True
        elif self.tasks:
            settings["tasks"] = {name: task.own_settings() for name, task in self.all_tasks.items()}
        else:
            settings.update(self.all_tasks[""].own_settings())
        return settings

    def describe(self) -> dict[str, Any]:
        """The job as JSON, for the report, without the secrets of its URLs."""
        source = self.input if isinstance(self.input, str) else f"<{type(self.input).__name__}>"
        described = {"input": source, **self.model_dump(mode="json", exclude={"input"})}
        for key in ("input", "output", "scheduler", "media_root"):
            if described[key]:
                described[key] = without_secrets(described[key])
        if self.server:
            described["server"]["url"] = [base_url(url) for url in self.server.url]
        described["dataset"] = self.dataset.model_dump(exclude_none=True)
        if self.tasks:
            described["tasks"] = {
                name: task.model_dump(mode="json") for name, task in self.all_tasks.items()
            }
        for task in [described, *described["tasks"].values()]:
            task["examples"] = _without_secrets_in(task["examples"])
        return described


def _without_secrets_in(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets_in(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets_in, value))
    return without_secrets(value) if isinstance(value, str) and is_url(value) else value
