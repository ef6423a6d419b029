"""Works out which input columns are media, and which are copied to the output."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from mmbatch.jobs.scan.cells import cells_of, media_values, message_cells_of
from mmbatch.jobs.scan.locator import is_address
from mmbatch.jobs.scan.openai_messages import read_messages
from mmbatch.jobs.sources.features import declared_modality
from mmbatch.jobs.sources.rows import Rows
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import JobError, RowError
from mmbatch.models.inputs.message import items_of
from mmbatch.pipeline.media.sniff import MODALITIES, modality_of_bytes, modality_of_name

TEXT = "text"
MESSAGES = "messages"
SAMPLE_CELLS = 16
_MEDIA_NAME = re.compile(r"(image|video|audio)s?(_?(url|uri|path|file)s?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    kinds: dict[str, str]  # of the columns in the prompts: a modality, `TEXT` or `MESSAGES`
    kept: list[str]
    modalities: tuple[str, ...] = MODALITIES  # that the model takes


def resolve_columns(
    rows: Rows, tasks: Collection[Task], media: Mapping[str, str], keep: list[str] | None
) -> Columns:
    """`media` and `keep` are the job's keys. What they leave open is told from the first cells."""
    kinds: dict[str, str] = {}
    for task in tasks:
        for name in task.template_columns:
            if name not in kinds:
                kinds[name] = media.get(name) or _detected_kind(name, rows)
    for task in tasks:
        if task.messages_column:
            name = task.messages_column
            if kinds.setdefault(name, MESSAGES) != MESSAGES:
                raise JobError(
                    f"The column '{name}' can't be both the messages and part of a prompt."
                )
    if keep is not None:
        return Columns(kinds, list(dict.fromkeys(keep)))
    known = {**media, **kinds}
    kept = []
    for name in rows.schema.names:
        if not _holds_media_bytes(name, rows, known.get(name)):
            kept.append(name)
    return Columns(kinds, kept)


def _detected_kind(name: str, rows: Rows) -> str:
    element = _element_type(rows.schema.field(name).type)
    if _is_media_struct(element) or _is_binary(element):
        stated = declared_modality(rows.schema, name) or _sampled_modality(name, rows)
        return stated or _named_modality(name) or "image"
    is_link = pa.types.is_struct(element) and "url" in element.names
    if _is_text(element) or is_link:
        return _sampled_modality(name, rows) or TEXT
    return TEXT


def _holds_media_bytes(name: str, rows: Rows, kind: str | None) -> bool:
    """`kind` is None for a column that the job doesn't name."""
    element = _element_type(rows.schema.field(name).type)
    if kind == MESSAGES:
        return any(map(_is_inline, _values_in_messages(name, rows)))
    if _is_media_struct(element):
        return "bytes" in element.names
    if _is_binary(element):
        return (kind or _sampled_modality(name, rows)) in MODALITIES
    return kind in MODALITIES and any(map(_is_inline, _sample(name, rows)))


def _sampled_modality(name: str, rows: Rows) -> str | None:
    """What the first items look like. Text counts as paths or URLs only if most of it does."""
    votes: Counter[str] = Counter()
    plain_texts = 0
    for value in _sample(name, rows):
        modality = None
        if isinstance(value, bytes):
            modality = modality_of_bytes(value)
        elif isinstance(value, str):
            modality = _modality_of_text(value, name, rows)
            plain_texts += modality is None
        if modality:
            votes[modality] += 1
    if not votes or votes.total() < plain_texts:
        return None
    return max(votes, key=lambda modality: votes[modality])


def _modality_of_text(text: str, column: str, rows: Rows) -> str | None:
    by_extension = modality_of_name(text)
    if by_extension:
        return by_extension
    # Without an extension, only the column's name can tell.
    by_name = _named_modality(column)
    if by_name and (is_address(text) or os.path.isfile(os.path.join(rows.folder, text))):
        return by_name
    return None


def _named_modality(name: str) -> str | None:
    found = _MEDIA_NAME.fullmatch(name)
    return found[1].lower() if found else None


def _sample(name: str, rows: Rows) -> Iterator[Any]:
    return islice(filter(None, _values(name, rows)), SAMPLE_CELLS)


def _values(name: str, rows: Rows) -> Iterator[Any]:
    for batch in rows.batches([name]):
        for cell in cells_of(batch[name].drop_null()):
            yield from media_values(cell)


def _values_in_messages(name: str, rows: Rows) -> Iterator[Any]:
    for batch in rows.batches([name], SAMPLE_CELLS):
        for cell in message_cells_of(batch[name]):
            try:
                messages = read_messages(cell, name)
            except RowError:
                continue
            for item in items_of(messages):
                yield item.value


def _is_inline(value: Any) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:"))


def _element_type(arrow_type: pa.DataType) -> pa.DataType:
    while hasattr(arrow_type, "value_type"):  # lists and dictionaries
        arrow_type = arrow_type.value_type
    return arrow_type


def _is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _is_binary(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_media_struct(arrow_type: pa.DataType) -> bool:
    if not pa.types.is_struct(arrow_type):
        return False
    return "bytes" in arrow_type.names or arrow_type.names == ["path"]
