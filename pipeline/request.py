"""A row as the stages see it, and its answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NewType

import msgpack

from mmbatch.models.inputs.message import Message, items_of
from mmbatch.pipeline.keys import Digest, canonical, hash_fields
from mmbatch.pipeline.settings import Decoding, Stretch

RequestHash = NewType("RequestHash", bytes)
"""A row's content, together with the settings that shape its answer."""


EXAMPLES = "(examples)"
"""Stands as the column of the items in a task's `examples`."""


class View(NamedTuple):
    """What is taken of a content: a page, a stretch, or a clip's frames as its message asks."""

    page: int = 0
    frame: int = 0  # that page's place in the file
    fps: float | None = None
    frames: int | None = None
    max_frames: int | None = None
    dpi: int | None = None  # at which a PDF's page is rendered
    start: float | None = None  # of a stretch, in seconds
    end: float | None = None
    is_lone_page: bool = False  # the file's other pages are not in the prompt

    @property
    def stretch(self) -> Stretch | None:
        return None if self.start is None else Stretch(self.start, self.end)

    @property
    def is_excerpt(self) -> bool:
        """Whether other rows may take other excerpts of the same content."""
        return self.is_lone_page or self.start is not None

    def applied_to(self, decoding: Decoding) -> Decoding:
        video = decoding.video.with_own(self.video_keys()) if self.video_keys() else decoding.video
        return replace(decoding, video=video, frame=self.frame, dpi=self.dpi, stretch=self.stretch)

    def video_keys(self) -> dict[str, Any]:
        keys = {"fps": self.fps, "frames": self.frames, "max_frames": self.max_frames}
        return {name: value for name, value in keys.items() if value}


class Item(NamedTuple):
    """An image, a clip or a recording. Equal bytes are one item, wherever they come from."""

    modality: str
    digest: Digest  # of its content
    view: View | None = None

    @property
    def identity(self) -> Digest:
        """It also tells two views of one content apart."""
        view = self.view and self.view._replace(is_lone_page=False)  # which changes no pixel
        if view is None or view == View():
            return self.digest
        return Digest(hash_fields(self.digest, canonical(view)))


class HashedItem(NamedTuple):
    """An item in a request, with the column that an error about it names."""

    item: Item
    column: str


@dataclass(slots=True)  # not frozen, which is slow to make
class Request:
    """One task of one row."""

    hash: RequestHash
    seed: bytes
    messages: list[Message[HashedItem]]
    task: int = 0
    options: str = ""  # answer keys of this row alone, as JSON
    body: bytes = field(default=b"", compare=False, repr=False)  # if it was made from one

    def __reduce__(self) -> tuple[Any, ...]:
        """To pickle its messages would take the driver longer."""
        return _unpickled, (self.hash, self.seed, self._body())

    def media(self) -> list[HashedItem]:
        """In the order of the prompt, each as often as it stands there."""
        return items_of(self.messages)

    def distinct_items(self) -> list[Item]:
        return distinct_items([self])

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb([self.hash, self.seed, self._body()]))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Request":
        return cls.from_body(*msgpack.unpackb(data))

    @classmethod
    def from_body(cls, request_hash: RequestHash, seed: bytes, body: bytes) -> "Request":
        records, task, options = msgpack.unpackb(body)
        messages = [Message(role, list(map(_part_of, parts))) for role, parts in records]
        return cls(request_hash, seed, messages, task, options, body)

    def _body(self) -> bytes:
        return self.body or packed_body(self.messages, self.task, self.options)


def _unpickled(request_hash: RequestHash, seed: bytes, body: bytes) -> Request:
    return Request.from_body(request_hash, seed, body)


def packed_body(messages: list[Message[HashedItem]], task: int, options: str) -> bytes:
    """All of a request but its hash and its seed, which depend on the rows before it."""
    return bytes(msgpack.packb([messages, task, options]))


def distinct_items(requests: Iterable[Request]) -> list[Item]:
    """In the order in which they first appear."""
    items: dict[Item, None] = {}
    for request in requests:
        for message in request.messages:
            for part in message.parts:
                if not isinstance(part, str):
                    items[part.item] = None
    return list(items)


def _part_of(record: Any) -> str | HashedItem:
    if isinstance(record, str):
        return record
    (modality, digest, view), column = record
    return HashedItem(Item(modality, digest, View(*view) if view else None), column)


class Answer(NamedTuple):
    response: str | None
    finish_reason: str
    prompt_tokens: int
    output_tokens: int
    error: str | None = None
    details: bytes | None = None  # from `packed_details`

    @property
    def is_skipped(self) -> bool:
        return self.finish_reason == "skipped"

    def unpacked_details(self) -> dict[str, Any]:
        return dict(msgpack.unpackb(self.details)) if self.details else {}

    @classmethod
    def failed(cls, stage: str, cause: str, column: str | None = None) -> "Answer":
        place = f"{stage}, column '{column}'" if column else stage
        return cls(None, "error", 0, 0, f"{place}: {cause}")


SKIPPED = Answer(None, "skipped", 0, 0)
"""Of a task whose `when` does not hold for the row."""


def packed_details(**details: list[Any] | str | bool | None) -> bytes | None:
    """Of `scores`, `embedding` and the other columns beside an answer, those given.

    `holds_reasoning` says that the response has some, which its text may not show.
    """
    given = {name: values for name, values in details.items() if values is not None}
    return bytes(msgpack.packb(given)) if given else None


def segment_record(start: float, end: float, text: str) -> dict[str, Any]:
    """One of an answer's `segments`."""
    return {"start": round(start, 3), "end": round(end, 3), "text": text.strip()}
