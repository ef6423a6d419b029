"""A job: every key, with its type and its default."""

import os
import uuid
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mmbatch.jobs.locations import Location, is_url, without_secrets
from mmbatch.jobs.template import Template, parse_template
from mmbatch.models.checkpoint import Checkpoint
from mmbatch.pipeline.messages import Remote, Setup
from mmbatch.pipeline.settings import AudioSettings, EngineSettings, Limits, Sampling, VideoSettings

IN_PROCESS = "inline"


def default_store() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmbatch" / "store"


class Job(Sampling):
    """What to run. The keys are those of a job file; docs/jobs.md describes each."""

    input: Any
    output: Location | None = None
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
    scheduler: str | None = None
    timeout_seconds: PositiveFloat = 1800.0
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

    @field_validator("output")
    @classmethod
    def _local_output_as_path(cls, output: Location | None) -> Location | None:
        return output if output is None or is_url(output) else Path(output)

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
        remote = None
        if self.scheduler not in (None, IN_PROCESS):
            # A hub download's folder is named after its commit.
            revision = None if Path(self.model).is_dir() else checkpoint.folder.name
            remote = Remote(
                self.model, revision, self.store if "store" in self.model_fields_set else None
            )
        own: dict[str, Any] = {
            "checkpoint": checkpoint,
            "weights": checkpoint.fingerprint(),
            "generates": generates,
        }
        own |= {"remote": remote, "run": uuid.uuid4().hex}
        shared = {one.name: getattr(self, one.name) for one in fields(Setup) if one.name not in own}
        return Setup(**shared | own)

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
        """The job as JSON, for the report, without the secrets of its URLs."""
        source = self.input if isinstance(self.input, str) else f"<{type(self.input).__name__}>"
        described = {"input": source, **self.model_dump(mode="json", exclude={"input"})}
        for key in ("input", "output", "scheduler"):
            described[key] = described[key] and without_secrets(described[key])
        return described
