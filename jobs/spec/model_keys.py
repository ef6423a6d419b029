"""The keys that choose a model, and how it sees media. A task or a cascade may have its own."""

import os
from typing import Any, Literal

from pydantic import Field, field_validator

from mmbatch.pipeline.settings import AudioSettings, ImageSettings, Settings, VideoSettings


class ModelKeys(Settings):
    """None stands for the job's."""

    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    adapter: str | None = Field(default=None, min_length=1)
    processor: dict[str, Any] | None = None
    image: ImageSettings | None = None
    video: VideoSettings | None = None
    audio: AudioSettings | None = None

    @field_validator("model", "adapter", mode="before")
    @classmethod
    def _folder_as_text(cls, model: Any) -> Any:
        return os.fspath(model) if isinstance(model, os.PathLike) else model

    def laid_over(self, base: "ModelKeys") -> dict[str, Any]:
        """All of these keys. What belongs to one model's files does not pass to another model."""
        keys = {name: getattr(base, name) for name in ModelKeys.model_fields}
        if self.model not in (None, base.model):
            keys.update(model=self.model, revision=None, adapter=None, processor={})
        for name in ("revision", "adapter"):
            keys[name] = getattr(self, name) or keys[name]
        keys["processor"] = keys["processor"] | (self.processor or {})
        if self.video and (self.video.frames or self.video.fps):  # each rules the other out
            keys["video"] = keys["video"].model_copy(update={"frames": None, "fps": None})
        for name in ("image", "video", "audio"):
            own = getattr(self, name)
            if own:
                keys[name] = keys[name].model_copy(update=own.model_dump(exclude_unset=True))
        return keys


class Cascade(ModelKeys):
    """A cheaper way to ask first."""

    precision: Literal["int8", "int8-full"] | None = None
    agreement: float = Field(default=0.95, ge=0.5, le=0.9999)

    def laid_over(self, base: ModelKeys) -> dict[str, Any]:
        return super().laid_over(base) | ({"precision": self.precision} if self.precision else {})
