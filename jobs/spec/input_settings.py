"""The parts of a job that say how its input is read."""

import codecs
from typing import Literal

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from mmbatch.pipeline.settings import Settings

Recheck = Literal["changed", "all", "new"]


class CsvSettings(Settings):
    """What is left out is detected."""

    delimiter: str | None = Field(default=None, pattern=r'^[^"\r\n]$')
    encoding: str | None = None
    header_line: PositiveInt | None = None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _tab_by_name(cls, delimiter: object) -> object:
        if delimiter in ("tab", r"\t"):
            return "\t"
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _standard_name(cls, encoding: str | None) -> str | None:
        if not encoding:
            return encoding
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("no text encoding has that name") from None
        return codecs.lookup(encoding).name


class DatasetSettings(Settings):
    """Which part of a Hugging Face dataset is read."""

    config: str | None = None
    split: str | None = None
    revision: str | None = None


class FetchSettings(Settings):
    """How URLs in cells are fetched."""

    allow_private: bool = False
    connections: int = Field(default=32, ge=1, le=512)
    host_connections: PositiveInt | None = None  # of all processes; by default, `connections`
    retries: NonNegativeInt = 3
    timeout_seconds: PositiveFloat = 15.0  # of silence
    total_seconds: PositiveFloat = 600.0  # for one URL, with its retries
    bytes: ByteSize = Field(default=ByteSize(2 * 10**9), gt=0)
