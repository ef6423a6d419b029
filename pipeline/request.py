"""A row as the stages see it, and its answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NewType

import msgpack

from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import Digest

RequestHash = NewType("RequestHash", bytes)
"""A row's content, together with the settings that shape its answer."""


class Item(NamedTuple):
    """A distinct piece of media."""

    modality: str
    digest: Digest


class HashedItem(NamedTuple):
    """An item in a request, with the column that an error about it names."""

    item: Item
    column: str


@dataclass(slots=True)  # not frozen, which is slow to make
class Request:
    hash: RequestHash
    seed: bytes
    messages: list[Message[HashedItem]]
    task: int = 0
    options: str = ""  # answer keys of this row alone, as JSON

    def media(self) -> Iterator[HashedItem]:
        return (p for message in self.messages for p in message.parts if isinstance(p, HashedItem))

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb([self.hash, self.seed, self.messages, self.task, self.options]))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Request":
        request_hash, seed, records, task, options = msgpack.unpackb(data)
        messages = [
            Message(
                role, [p if isinstance(p, str) else HashedItem(Item(*p[0]), p[1]) for p in parts]
            )
            for role, parts in records
        ]
        return cls(request_hash, seed, messages, task, options)


class Answer(NamedTuple):
    response: str | None
    finish_reason: str
    prompt_tokens: int
    output_tokens: int
    error: str | None = None
    details: bytes | None = None  # from `packed_details`

    def unpacked_details(self) -> dict[str, list[float]]:
        return dict(msgpack.unpackb(self.details)) if self.details else {}

    @classmethod
    def failed(cls, stage: str, cause: str, column: str | None = None) -> "Answer":
        place = f"{stage}, column '{column}'" if column else stage
        return cls(None, "error", 0, 0, f"{place}: {cause}")


def packed_details(**details: list[float] | None) -> bytes | None:
    """Of `scores`, `logprobs` and `embedding`, those that an answer has."""
    given = {name: values for name, values in details.items() if values is not None}
    return bytes(msgpack.packb(given)) if given else None
