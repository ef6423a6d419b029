"""The parts of a job that the stages read."""

from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sampling(Settings):
    max_tokens: PositiveInt = 256
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    seed: int = 0


class EngineSettings(Settings):
    """Sizes left out are chosen from the device and its free memory."""

    kv_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    block_tokens: PositiveInt = 16
    prefix_cache: bool = True
    events: Path | None = None


class VideoSettings(Settings):
    """Which frames are kept. What is left out comes from the model."""

    frames: PositiveInt | None = None
    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None

    @model_validator(mode="after")
    def _one_way_to_sample(self) -> Self:
        if self.frames and self.fps:
            raise ValueError("give `frames` or `fps`, not both")
        return self

    def with_defaults(self, fps: float, max_frames: int) -> "VideoSettings":
        if self.frames:
            return self
        return VideoSettings(fps=self.fps or fps, max_frames=self.max_frames or max_frames)


class AudioSettings(Settings):
    """For speech models."""

    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None

    @field_validator("language", mode="before")
    @classmethod
    def _norwegian(cls, language: object) -> object:
        return "no" if language is False else language  # as YAML reads that code


class Limits(Settings):
    """Caps on one media item."""

    bytes: ByteSize = Field(default=ByteSize(8 * 10**9), gt=0)
    pixels: PositiveInt = 250_000_000
    seconds: PositiveFloat = 12 * 3600.0
    decode_seconds: PositiveFloat = 600.0
