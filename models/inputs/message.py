"""A chat message. Every step of a row has the same messages, and knows more of their items."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

ItemT = TypeVar("ItemT")


class Message(NamedTuple, Generic[ItemT]):
    role: str
    parts: list[str | ItemT]


def items_of(messages: Iterable[Message[ItemT]]) -> list[ItemT]:
    return [part for message in messages for part in message.parts if not isinstance(part, str)]
