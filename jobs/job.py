"""A job: every key, with its type and its default."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt, field_validator

from mmbatch.jobs.template import Template, parse_template
from mmbatch.models.checkpoint import Checkpoint
from mmbatch.pipeline.messages import Setup
from mmbatch.pipeline.settings import AudioSettings, EngineSettings, Limits, Sampling, VideoSettings

IN_PROCESS = "inline"


def default_store() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmbatch" / "store"


class Job(Sampling):
    """What to run. The keys are those of a job file; docs/jobs.md describes each."""

    input: Any
    output: Path | None = None
    model: str = Field(min_length=1)
    revision: str | None = None
    system: str | None = None
    prompt: str = Field(min_length=1)
    media: dict[str, Literal["image", "video", "audio", "text"]] = Field(default_factory=dict)
    media_root: Path | None = None
    processor: dict[str, Any] = Field(default_factory=dict)
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()
    keep: list[str] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    store: Path = Field(default_factory=default_store)
    store_size: ByteSize = Field(default=ByteSize(20 * 10**9), ge=0)
    engine: EngineSettings = EngineSettings()
    scheduler: Literal["inline"] | None = None
    decode_workers: PositiveInt | None = None
    commit_seconds: float = Field(default=30.0, ge=0)
    allow_failed: float = Field(default=0.0, ge=0, le=1)
    limits: Limits = Limits()
    limit: NonNegativeInt | None = None
    overwrite: bool = False
    progress: bool = True

    @field_validator("prompt", "system")
    @classmethod
    def _is_template(cls, text: str | None) -> str | None:
        parse_template(text or "")
        return text

    @field_validator("model", mode="before")
    @classmethod
    def _folder_as_text(cls, model: Any) -> Any:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    @field_validator("keep", mode="before")
    @classmethod
    def _one_column_as_list(cls, keep: Any) -> Any:
        return [keep] if isinstance(keep, str) else keep

    @property
    def templates(self) -> dict[str, Template]:
        """Each message's template, by role."""
        texts = {"system": self.system, "user": self.prompt}
        return {role: parse_template(text) for role, text in texts.items() if text}

    @property
    def sampling(self) -> Sampling:
        """Settings that change nothing for greedy answers are left at their defaults."""
        names = Sampling.model_fields if self.temperature else ["max_tokens"]
        return Sampling(**{name: getattr(self, name) for name in names})

    def setup(self, checkpoint: Checkpoint, generates: bool) -> Setup:
        """What the stages are told."""
        own = {field.name for field in fields(Setup)} - {"checkpoint", "weights", "generates"}
        values = {name: getattr(self, name) for name in own}
        return Setup(checkpoint, checkpoint.fingerprint(), generates=generates, **values)

    def answer_settings(self, weights: str) -> dict[str, Any]:
        """What shapes an answer, apart from its row. `weights` is the model's fingerprint."""
        shaping = self.model_dump(
            mode="json",
            include={"system", "prompt", "processor", "precision", "video", "audio"},
            exclude_defaults=True,
        )
        # Defaults are left out, so that a key added in a later release changes no request hash.
        chosen = {name: value for name, value in shaping.items() if value}
        return {"model": weights, **chosen, **self.sampling.model_dump(exclude_defaults=True)}

    def describe(self) -> dict[str, Any]:
        """The job as JSON, for the report."""
        source = self.input if isinstance(self.input, str) else f"<{type(self.input).__name__}>"
        return {"input": source, **self.model_dump(mode="json", exclude={"input"})}
