"""Reads a cell of OpenAI-style chat messages."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmbatch.jobs.scan.cells import media_values
from mmbatch.jobs.scan.locator import decode_base64
from mmbatch.jobs.sources.text_files import NOT_TEXT
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.sniff import MODALITIES

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class CellItem(NamedTuple):
    """An item as its cell gives it: not yet found, fetched or hashed."""

    modality: str
    value: Any
    column: str


Draft = list[tuple[str, list[str | CellItem]]]
"""Messages, each as its role and its parts."""


def read_conversation(cell: Any, column: str) -> Draft:
    """From a list, or its JSON. Arrow gives every part every key, so nulls are skipped."""
    if isinstance(cell, str | bytes):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise RowError("the cell is not a list of messages in JSON") from None
    if not isinstance(cell, list) or not cell:
        raise RowError("the cell holds no list of messages")
    draft: Draft = []
    for number, message in enumerate(cell, 1):
        try:
            draft.append(_message(message, column))
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
    if draft[-1][0] != "user":
        raise RowError(f"the last message is the {draft[-1][0]}'s, so there is nothing to answer")
    return draft


def _message(message: Any, column: str) -> tuple[str, list[str | CellItem]]:
    if not isinstance(message, dict):
        raise RowError("it is not an object with a role and content")
    role, content = message.get("role"), message.get("content")
    if message.get("tool_calls") or role in ("tool", "function"):
        raise RowError("tool calls are not supported")
    if not isinstance(role, str) or role not in ROLES:
        raise RowError(f"its role is not one of {', '.join(ROLES)}")
    if content is None or content == []:
        raise RowError("it has no content")
    listed = content if isinstance(content, list) else [content]
    return ROLES[role], [piece for part in listed for piece in _pieces(part, column)]


def _pieces(part: Any, column: str) -> Iterator[str | CellItem]:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        raise RowError("a part has no type")
    modality = kind.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if modality == "text":
        if not isinstance(text := part.get("text"), str) or NOT_TEXT.search(text):
            raise RowError("a text part has no valid text")
        yield text
        return
    if modality not in MODALITIES:
        raise RowError(f"parts of type {kind[:40]!r} are not supported")
    keys = (kind, f"{modality}_url", modality, "url", "path")
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(value, dict) and value.get("url"):
        value = value["url"]
    elif isinstance(value, dict) and isinstance(data := value.get("data"), str | bytes):
        value = data if isinstance(data, bytes) or data.startswith("data:") else decode_base64(data)
    if not (values := list(media_values(value))):
        raise RowError(f"a part of type {kind!r} has no URL, path or data")
    yield from (CellItem(modality, one, column) for one in values)
