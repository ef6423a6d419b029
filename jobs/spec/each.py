"""`each`: how a row's file is cut into excerpts, each of which becomes an output row."""

import re
from typing import Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from mmbatch.pipeline.settings import Settings

DEFAULT_DPI = 144
MOST_EXCERPTS = 100_000  # of one file
SHORTEST_SECONDS = 0.1
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_LENGTH = re.compile(
    rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?|\.[0-9]{{1,9}}) ?({'|'.join(_UNIT_SECONDS)})"
)
_PAGE_RANGE = re.compile(r"([0-9]{1,9})(-([0-9]{1,9})?)?")


class Excerpt(NamedTuple):
    """A page, or a stretch in seconds. A file that can't be cut has one without either."""

    page: int | None = None  # from 1
    start: float | None = None
    end: float | None = None


class Each(Settings):
    by: str
    column: str | None = None
    dpi: int = Field(default=DEFAULT_DPI, ge=18, le=2400)
    pages: str | None = None
    pause: float = Field(default=0.8, ge=0.1, le=3600)  # the seconds that end a run of speech

    @field_validator("by", mode="before")
    @classmethod
    def _known_way(cls, by: Any) -> str:
        text = str(by).strip().lower()
        if text in ("page", "scene", "speech"):
            return text
        if not _LENGTH.fullmatch(text):
            raise ValueError(
                "give page, scene, speech, or a length with its unit, such as 10s or 2m"
            )
        if _seconds_in(text) < SHORTEST_SECONDS:
            raise ValueError(f"a stretch lasts at least {SHORTEST_SECONDS}s")
        return text

    @field_validator("pages", mode="before")
    @classmethod
    def _pages_as_text(cls, pages: Any) -> str | None:
        if pages is None:
            return None
        listed = pages if isinstance(pages, list | tuple | range) else [pages]
        text = ",".join(map(str, listed)).replace(" ", "").replace("\u2013", "-")
        _page_ranges(text)
        return text

    @model_validator(mode="after")
    def _keys_suit_the_way(self) -> Self:
        for key, way in {"dpi": "page", "pages": "page", "pause": "speech"}.items():
            if self.by != way and getattr(self, key) != Each.model_fields[key].default:
                raise ValueError(f"`{key}` is only for `by: {way}`")
        return self

    @property
    def seconds(self) -> float | None:
        """The length of equal stretches."""
        return _seconds_in(self.by) if _LENGTH.fullmatch(self.by) else None

    @property
    def modalities(self) -> tuple[str, ...]:
        """Those that it can cut."""
        return ("document", "image") if self.by == "page" else ("video", "audio")

    def chosen_pages(self, page_count: int) -> list[int]:
        """From 1, in the document's order."""
        chosen: set[int] = set()
        for pages in _page_ranges(self.pages or "1-"):
            chosen.update(range(pages.start, min(pages.stop, page_count + 1)))
        return sorted(chosen)


def _seconds_in(text: str) -> float:
    length = _LENGTH.fullmatch(text)
    assert length
    return float(length[1]) * _UNIT_SECONDS[length[2]]


def _page_ranges(text: str) -> list[range]:
    ranges = []
    for piece in text.split(","):
        match = _PAGE_RANGE.fullmatch(piece)
        if not match:
            raise ValueError("write pages as 3, as 1-10, as 5- for the rest, or as a list of these")
        first = int(match[1])
        last = int(match[3] or 10**9) if match[2] else first
        if not 1 <= first <= last:
            raise ValueError("pages count from 1, and a range goes upward")
        ranges.append(range(first, last + 1))
    return ranges
