"""The parts of a job that the stages read."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import yaml
from PIL import ImageColor
from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mmbatch.models.errors import RowError
from mmbatch.pipeline.nesting import TOO_DEEP, TooNested, check_nesting, compose_yaml

RETRY_RISES = (0.3, 0.6, 0.9)
"""What `loops: retry` adds to the temperature, attempt by attempt."""


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sampling(Settings):
    max_tokens: PositiveInt = 256
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    seed: int = 0


class AnswerSettings(Sampling):
    """How one task is answered."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    stop: list[str] = []
    choices: list[str] | None = None
    # Pydantic's models have a method named `schema`.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    logprobs: bool = False
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None  # None for the model's own
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    loops: Literal["keep", "stop", "retry"] = "keep"
    reasoning: Literal["inline", "separate"] = "inline"
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def may_think(self) -> bool:
        """Whether the model may reason before `choices` or a schema apply."""
        if self.reasoning == "separate":
            return True
        return self.chat_template_kwargs.get("enable_thinking") is True

    @property
    def generates(self) -> bool:
        """Choices alone are only scored."""
        return self.may_think or not self.choices

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_as_list(cls, stop: Any) -> Any:
        if stop is None:
            return []
        if isinstance(stop, str):
            stop = [stop]
        if isinstance(stop, list | tuple) and "" in stop:
            raise ValueError("one of them is empty")
        return stop

    @field_validator("choices", mode="before")
    @classmethod
    def _distinct_words(cls, choices: Any) -> Any:
        if not isinstance(choices, list | tuple):
            return choices
        words = []
        for choice in choices:
            if isinstance(choice, str | int | float):
                words.append(str(choice).strip())
            else:
                words.append(choice)  # for pydantic to refuse
        if len(words) < 2 or "" in words:
            raise ValueError("give two or more, none of them empty")
        for word, count in Counter(map(str, words)).items():
            if count > 1:
                raise ValueError(f"'{word}' is there twice")
        return words

    @field_validator("schema_", mode="before")
    @classmethod
    def _from_model_or_file(cls, schema: Any) -> Any:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            return schema.model_json_schema()
        if isinstance(schema, str | Path):
            return _read_schema(schema)
        return schema

    @model_validator(mode="after")
    def _one_form_of_answer(self) -> Self:
        given = [bool(self.choices), self.schema_ is not None, bool(self.stop)]
        if given.count(True) > 1:
            raise ValueError("give only one of `choices`, `schema` and `stop`")
        return self


def _read_schema(source: str | Path) -> Any:
    """`source` is JSON text, or the path of a JSON or YAML file."""
    try:
        if isinstance(source, str) and source.lstrip().startswith("{"):
            content = source.encode()
        else:
            content = Path(source).read_bytes()
        if str(source).endswith((".yaml", ".yml")):
            # Not the job file's reader: it takes `enum: [yes, no]` for words, which changes hashes.
            compose_yaml(yaml.SafeLoader(content))
            return yaml.safe_load(content)
        schema = json.loads(content)
        check_nesting(schema)
        return schema
    except TooNested:
        raise
    except RecursionError:
        raise TooNested(TOO_DEEP) from None
    except OSError as error:
        raise ValueError(f"the file can't be read: {error.strerror}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


class EngineSettings(Settings):
    """Sizes left out are chosen from the device and its free memory."""

    replicas: PositiveInt | None = None
    kv_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    max_sequences: PositiveInt | None = None
    block_tokens: int = Field(default=16, gt=0, le=1 << 16)
    prefix_cache: bool = True
    events: Path | None = None


class ImageSettings(Settings):
    background: str = "white"  # behind what is transparent
    max_pixels: PositiveInt | None = None

    @field_validator("background")
    @classmethod
    def _one_name_for_each_colour(cls, colour: str) -> str:
        """So that `#fff` changes no request hash."""
        levels = ImageColor.getrgb(colour.strip())
        if len(levels) != 3:
            raise ValueError('give a colour without transparency, such as black or "#808080"')
        if levels == (255, 255, 255):
            return "white"
        return "#" + bytes(levels).hex()


class VideoSettings(Settings):
    """Which frames are kept. What is left out comes from the model."""

    frames: PositiveInt | None = None
    fps: PositiveFloat | None = None
    max_frames: PositiveInt | None = None
    max_pixels: PositiveInt | None = None  # of each frame

    @model_validator(mode="after")
    def _one_way_to_sample(self) -> Self:
        if self.frames and self.fps:
            raise ValueError("give `frames` or `fps`, not both")
        return self

    def with_defaults(self, fps: float, max_frames: int) -> "VideoSettings":
        if self.frames:
            return self
        keys = {"fps": self.fps or fps, "max_frames": self.max_frames or max_frames}
        return self.model_copy(update=keys)

    def with_own(self, own: dict[str, Any]) -> "VideoSettings":
        """One clip's own keys win, but the lower cap holds."""
        keys = self.model_dump()
        if "fps" in own or "frames" in own:
            keys.update(fps=own.get("fps"), frames=own.get("frames"))
        if "max_frames" in own:
            keys["max_frames"] = min(own["max_frames"], self.max_frames or own["max_frames"])
        return VideoSettings(**keys)


class AudioSettings(Settings):
    """All but `track` is for speech models."""

    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    timestamps: bool = False
    prompt: str | None = Field(default=None, max_length=10_000)  # the glossary
    track: int | str | None = None  # its number from 0, or its language tag

    @property
    def for_speech_models(self) -> dict[str, Any]:
        """The keys that are set."""
        return self.model_dump(exclude_defaults=True, exclude={"track"})

    @field_validator("prompt")
    @classmethod
    def _blank_is_none(cls, prompt: str | None) -> str | None:
        return " ".join((prompt or "").split()) or None

    @field_validator("track", mode="before")
    @classmethod
    def _number_or_tag(cls, track: object) -> object:
        if track is None:
            return None
        text = str(track).strip().lower()
        if text.isdecimal():
            return int(text)
        if isinstance(track, str) and text[:1].isalpha():
            return text
        raise ValueError("give a sound track's number, from 0, or its language tag, such as eng")

    @field_validator("language", mode="before")
    @classmethod
    def _norwegian(cls, language: object) -> object:
        if language is False:  # as YAML reads that code
            return "no"
        return language


class Limits(Settings):
    """Caps on one media item."""

    bytes: ByteSize = Field(default=ByteSize(8 * 10**9), gt=0)
    pixels: PositiveInt = 250_000_000
    seconds: PositiveFloat = 12 * 3600.0
    decode_seconds: PositiveFloat = 600.0


class Stretch(NamedTuple):
    """Of a clip or a recording, in seconds from its start."""

    start: float
    end: float | None  # None for the file's own

    def end_within(self, duration: float) -> float:
        if self.start >= duration:
            raise RowError(
                f"the stretch starts at {self.start:g} s, but the file ends at {duration:.2f} s"
            )
        return duration if self.end is None else min(self.end, duration)


@dataclass(frozen=True)
class Decoding:
    """All that the decoding of one item depends on, beside its content."""

    image: ImageSettings
    video: VideoSettings
    limits: Limits
    frame: int = 0  # of an image file that has several, such as the pages of a TIFF
    context_seconds: float = float("inf")  # the longest recording that the model can take
    audio: AudioSettings = field(default_factory=AudioSettings)
    dpi: int | None = None  # with one, the content is a PDF, and `frame` its page
    stretch: Stretch | None = None
