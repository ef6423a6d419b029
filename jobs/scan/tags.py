"""Gives the media beside a row's messages, as in a column `images`, to the tags in them."""

from collections.abc import Iterator

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import Clip, values_of
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message, items_of

Messages = list[Message[CellItem]]


def with_tags_as_items(messages: Messages, modality: str, column: str) -> Messages:
    """Each `<image>`, or the like, becomes an empty item, as a part without media is."""
    split = []
    for role, parts in messages:
        new_parts: list[str | CellItem] = []
        for part in parts:
            if isinstance(part, str) and f"<{modality}>" in part:
                new_parts += _split_at_tags(part, CellItem(modality, None, column))
            else:
                new_parts.append(part)
        split.append(Message(role, new_parts))
    return split


def with_items(messages: Messages, modality: str, column: str, items: list[CellItem]) -> Messages:
    """The empty items of this modality take `items`, in order."""
    places = len(empty_items(messages, modality))
    if places != len(items):
        raise RowError(
            f"the messages have {places} <{modality}> tags or empty parts, "
            f"but the column '{column}' has {len(items)} items"
        )
    remaining = iter(items)
    filled = []
    for role, parts in messages:
        new_parts = list(parts)
        for index, part in enumerate(parts):
            if not isinstance(part, str) and part.modality == modality and is_empty(part):
                new_parts[index] = _with_view_of(part, next(remaining))
        filled.append(Message(role, new_parts))
    return filled


def empty_items(messages: Messages, modality: str) -> list[CellItem]:
    return [item for item in items_of(messages) if item.modality == modality and is_empty(item)]


def is_empty(item: CellItem) -> bool:
    return values_of(item)[0] is None


def _split_at_tags(text: str, empty: CellItem) -> Iterator[str | CellItem]:
    for number, piece in enumerate(text.split(f"<{empty.modality}>")):
        if number:
            yield empty
        if piece:
            yield piece


def _with_view_of(empty: CellItem, item: CellItem) -> CellItem:
    if not isinstance(empty.value, Clip):
        return item
    view = empty.value.view
    own = item.value.view if isinstance(item.value, Clip) else None
    if view and own and view.start is None:
        view = view._replace(start=own.start, end=own.end)
    return item._replace(value=Clip(values_of(item), view))
