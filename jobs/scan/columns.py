"""Works out which input columns are media, and which are copied to the output."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from mmbatch.jobs.scan.arrays import MOST_NUMBERS, Picture, Recording, is_surely_pixels
from mmbatch.jobs.scan.cells import (
    cells_of,
    media_cells_of,
    media_values,
    message_cells_of,
    text_cells_of,
    values_in,
    without_times,
)
from mmbatch.jobs.scan.clips import values_of
from mmbatch.jobs.scan.locator import is_address
from mmbatch.jobs.scan.modality_memo import remembered_modality
from mmbatch.jobs.scan.openai_messages import MessageReader
from mmbatch.jobs.scan.text_forms import media_bytes_in, unreadable_form
from mmbatch.jobs.sources.features import declared_modality
from mmbatch.jobs.sources.rows import BATCH_BYTES, BATCH_ROWS, Rows
from mmbatch.jobs.spec.each import Each
from mmbatch.jobs.spec.locations import is_url
from mmbatch.jobs.spec.task import Task
from mmbatch.models.errors import JobError, RowError
from mmbatch.models.inputs.message import items_of
from mmbatch.pipeline.media.sniff import (
    CELL_MODALITIES,
    DOCUMENT,
    MODALITIES,
    modality_of_bytes,
    modality_of_name,
)

TEXT = "text"
MESSAGES = "messages"
SAMPLE_CELLS = 16
# As text files spell a missing value. It says nothing about its column.
_MISSING = {"", "-", "na", "n/a", "nan", "none", "null", "<na>", "#n/a", "\\n", "[]"}

_MEDIA_WORDS = {
    **dict.fromkeys(["image", "img", "photo", "picture", "jpg", "jpeg", "png", "webp"], "image"),
    **dict.fromkeys(["video", "mp4"], "video"),
    **dict.fromkeys(["audio", "wav", "mp3", "flac", "waveform"], "audio"),
}
# Columns of these names hold text about as often as media.
_LOOSE_WORDS = {
    **dict.fromkeys(["pic", "thumbnail", "screenshot", "frame", "pixel"], "image"),
    **dict.fromkeys(["clip"], "video"),
    **dict.fromkeys(["sound", "speech", "recording"], "audio"),
}
_MEDIA_NAME = re.compile(
    rf"(?P<before>.*_)?(?P<word>{'|'.join(_MEDIA_WORDS | _LOOSE_WORDS)})s?"
    r"(_?\d+)?(?P<form>(_?(url|uri|link|src|path|file_?name|file|base64|b64|byte|data|array)s?)*)"
    r"(_?values|_?\d+)?"
)

logger = logging.getLogger("mmbatch")


@dataclass(frozen=True)
class Columns:
    kinds: dict[str, str]  # of the columns in the prompts: a modality, `TEXT` or `MESSAGES`
    kept: list[str]
    schema: pa.Schema
    stated: Mapping[str, str]  # the job's `media`
    beside_messages: dict[str, str]  # by modality, the column that fills the messages' tags
    modalities: tuple[str, ...] = CELL_MODALITIES  # that a model of the job takes
    tested: tuple[str, ...] = ()  # by `when`

    @property
    def names(self) -> list[str]:
        """Of all that the scan reads."""
        return list(dict.fromkeys([*self.kinds, *self.beside_messages.values(), *self.tested]))

    def cells(self, name: str, column: pa.Array) -> list[Any]:
        """One that can't be of its column's kind is a `RowError`."""
        kind = self.kinds[name]
        if kind == MESSAGES:
            return message_cells_of(column)
        if kind != TEXT:
            return media_cells_of(column, self.schema.field(name))
        if name in self.stated:
            return cells_of(column)
        return text_cells_of(column, name)


def resolve_columns(
    rows: Rows, tasks: Collection[Task], media: Mapping[str, str], keep: list[str] | None
) -> Columns:
    """`media` and `keep` are the job's keys. What they leave open is told from the first cells."""
    kinds: dict[str, str] = {}
    for task in tasks:
        for name in task.template_columns:
            if name not in kinds and name in rows.schema.names:  # else it is a task's answer
                kinds[name] = media.get(name) or _detected_kind(name, rows)
    for task in tasks:
        if task.messages_column:
            name = task.messages_column
            if kinds.setdefault(name, MESSAGES) != MESSAGES:
                raise JobError(
                    f"The column '{name}' can't be both the messages and part of a prompt."
                )
    beside = _beside_messages(rows, media) if MESSAGES in kinds.values() else {}
    if keep is None:
        keep = _without_media_bytes(rows, {**media, **kinds})
    return Columns(kinds, list(dict.fromkeys(keep)), rows.schema, media, beside)


def with_named_pdfs(rows: Rows, columns: Columns, each: Each | None) -> Columns:
    """Takes columns that name PDFs for documents.

    Beside other media, or where no such file is, the name itself is more likely what is meant.
    """
    cuts_pages = each is not None and each.by == "page"
    has_media = any(kind != TEXT for kind in columns.kinds.values())
    kinds = dict(columns.kinds)
    for name, kind in columns.kinds.items():
        is_named = each is not None and cuts_pages and each.column == name
        if kind != TEXT or name in columns.stated or (has_media and not is_named):
            continue
        texts = [value for value in _values(_first_cells(name, rows)) if isinstance(value, str)]
        pdfs = [text.strip() for text in texts if modality_of_name(text) == DOCUMENT]
        if 2 * len(pdfs) > len(texts) and (cuts_pages or any(_is_there(one, rows) for one in pdfs)):
            kinds[name] = DOCUMENT
    return replace(columns, kinds=kinds)


def unused_media(rows: Rows, columns: Columns) -> dict[str, str]:
    """The input's media columns with their modalities, if the prompts use no media at all."""
    for name, kind in columns.kinds.items():
        has_parts = kind == MESSAGES and any(_values_in_messages(name, rows))
        if kind in CELL_MODALITIES or has_parts:
            return {}
    unused = [name for name in rows.schema.names if name not in columns.names]
    found = {}
    for name in unused:
        if columns.stated.get(name) in CELL_MODALITIES:
            found[name] = columns.stated[name]
        elif declared_modality(rows.schema, name) or _has_media_struct(name, rows):
            found[name] = declared_modality(rows.schema, name) or _named_modality(name) or "image"
    # Beside such columns, one of paths mostly names the same files.
    if not found:
        for name, cells in _top_cells(unused, rows).items():
            modality = _sampled_modality(name, cells, rows)
            is_text = bool(cells) and not any(map(unreadable_form, cells))
            if not modality and not is_text and _is_named_like_media(name):
                modality = _named_modality(name)
            if modality:
                found[name] = modality
    return {name: kind for name, kind in found.items() if columns.stated.get(name) != TEXT}


def _beside_messages(rows: Rows, media: Mapping[str, str]) -> dict[str, str]:
    """Training sets keep a conversation's media in `images`, `videos` and `audios`."""
    found = {}
    for modality in MODALITIES:
        for name in (modality, f"{modality}s"):
            if name in rows.schema.names and media.get(name) != TEXT:
                found[modality] = name
    return found


def _detected_kind(name: str, rows: Rows) -> str:
    declared = declared_modality(rows.schema, name)
    is_bytes = _has_media_struct(name, rows) or _is_binary(_element_type(name, rows))
    if is_bytes and declared:
        return declared
    file = next(rows.files([name]), None) if is_bytes and rows.files else None
    if file:
        in_file = Rows(rows.schema, file.read, rows.folder)
        modality = remembered_modality(file, name, partial(_modality_of_bytes, name, in_file))
        if modality:
            return modality
    cells = _first_cells(name, rows)
    modality = _sampled_modality(name, cells, rows) or declared
    if modality:
        return modality
    if is_bytes:
        return _named_modality(name) or "image"
    _check_is_text(name, cells, rows)
    return TEXT


def _modality_of_bytes(name: str, rows: Rows) -> str | None:
    """None where further rows, or files that the cells name, would have a say."""
    cells = _first_cells(name, rows)
    if len(cells) < SAMPLE_CELLS or not all(isinstance(value, bytes) for value in _values(cells)):
        return None
    return _sampled_modality(name, cells, rows)


def _check_is_text(name: str, cells: list[Any], rows: Rows) -> None:
    forms = [form for form in map(unreadable_form, cells) if form]
    is_named = _is_named_like_media(name)
    if forms and (is_named or 2 * len(forms) >= len(cells)):
        problem = f"holds {forms[0]}, which is neither text nor media that can be read"
        try:
            list(media_values(next(filter(unreadable_form, cells))))
        except RowError as error:
            problem += f": {error}"
    elif is_named and cells:
        problem = "is named like media, but its first cells hold none, and name no file or URL"
    else:
        if is_named:
            logger.warning("The column '%s' is empty, so the model gets no media from it.", name)
        return
    arrow_type = str(rows.schema.field(name).type)[:200]
    raise JobError(
        f"The column '{name}', of type {arrow_type}, {problem}. If it is media, say which, as in "
        f"`media: {{{name}: {_named_modality(name) or 'image'}}}`. To put it into the prompt as "
        f"text, set `media: {{{name}: text}}`."
    )


def _without_media_bytes(rows: Rows, kinds: Mapping[str, str]) -> list[str]:
    left_out = set()
    unknown = []
    for name in rows.schema.names:
        element = _element_type(name, rows)
        if name in kinds or _has_media_struct(name, rows) or _is_binary(element):
            if _holds_media_bytes(name, rows, kinds.get(name)):
                left_out.add(name)
        else:
            unknown.append(name)
    for name, cells in _top_cells(unknown, rows).items():
        if any(map(_is_inline, _values(cells))):
            is_named = _is_named_like_media(name) and any(map(unreadable_form, cells))
            if is_named or _sampled_modality(name, cells, rows) in MODALITIES:
                left_out.add(name)
    return [name for name in rows.schema.names if name not in left_out]


def _holds_media_bytes(name: str, rows: Rows, kind: str | None) -> bool:
    """`kind` is None for a column that the job doesn't name."""
    element = _element_type(name, rows)
    if kind == MESSAGES:
        return any(map(_is_inline, _values_in_messages(name, rows)))
    if _has_media_struct(name, rows):
        return "bytes" in element.names
    if _is_binary(element):
        if kind:
            return kind in CELL_MODALITIES
        return _sampled_modality(name, _first_cells(name, rows), rows) in MODALITIES
    return kind in CELL_MODALITIES and any(map(_is_inline, _values(_first_cells(name, rows))))


def _sampled_modality(name: str, cells: list[Any], rows: Rows) -> str | None:
    """What the first items look like. Most must be media, unless the column's name says so."""
    votes: Counter[str] = Counter()
    others = 0
    for value in _values(cells):
        modality = _modality_of(value, name, rows)
        if modality:
            votes[modality] += 1
        elif not isinstance(value, bytes):
            others += 1
    if not votes or (votes.total() < others and not _is_named_like_media(name)):
        return None
    return max(votes, key=lambda modality: votes[modality])


def _modality_of(value: Any, column: str, rows: Rows) -> str | None:
    if isinstance(value, str):
        return _modality_of_text(value, column, rows)
    if isinstance(value, bytes):
        return modality_of_bytes(value)
    if isinstance(value, Recording):
        return "audio"
    if isinstance(value, Picture):
        return "image"
    if isinstance(value, np.ndarray):
        is_named = _named_modality(column) in ("image", "video")
        is_large = _is_named_like_media(column) or value.size > MOST_NUMBERS
        if is_surely_pixels(value) or (is_named and is_large and value.ndim > 1):
            return "image"
    return None


def _modality_of_text(text: str, column: str, rows: Rows) -> str | None:
    by_extension = modality_of_name(text)
    is_data = text[:5].lower() == "data:"
    if by_extension in MODALITIES or (by_extension and is_data):  # see `with_named_pdfs`
        return by_extension
    if is_data:  # of a type such as application/octet-stream
        with suppress(RowError):
            return modality_of_bytes(media_bytes_in(text.partition(",")[2]) or b"")
    # Without an extension, only the column's name can tell.
    by_name = _named_modality(column)
    if by_name and (is_address(text) or os.path.isfile(os.path.join(rows.folder, text))):
        return by_name
    return None


def _is_there(path: str, rows: Rows) -> bool:
    """As far as can be told without a request."""
    return (
        is_address(path) or is_url(rows.folder) or os.path.isfile(os.path.join(rows.folder, path))
    )


def _named_modality(name: str) -> str | None:
    """Also of names that may be text's, such as `speech` and `has_image`."""
    found = _match_name(name)
    return (_MEDIA_WORDS | _LOOSE_WORDS)[found["word"]] if found else None


def _is_named_like_media(name: str) -> bool:
    """Like `image`, `img_2` and `cover_photo_url`, but not `image_id` or `text_in_image`."""
    found = _match_name(name)
    if not found or found["word"] not in _MEDIA_WORDS:
        return False
    if found["before"] in (None, "input_", "source_", "query_"):
        return True
    return bool(found["form"]) and not re.match("(has|is|n|num|total)_", found["before"])


def _match_name(name: str) -> re.Match[str] | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[ .-]+", "_", name.strip())
    return _MEDIA_NAME.fullmatch(words.lower())


def _first_cells(name: str, rows: Rows) -> list[Any]:
    """The first that hold anything, however far down they are."""
    cells: list[Any] = []
    for batch in rows.batches([name]):
        cells += _filled_cells(batch[name], rows.schema.field(name))
        if len(cells) >= SAMPLE_CELLS:
            break
    return cells[:SAMPLE_CELLS]


def _top_cells(names: list[str], rows: Rows) -> dict[str, list[Any]]:
    """Of columns that the job doesn't use, and so from the top rows only, in one pass."""
    cells: dict[str, list[Any]] = {}
    for name in names:
        if not pa.types.is_primitive(rows.schema.field(name).type):
            cells[name] = []
    bytes_read = 0
    for batch in rows.batches(list(cells), BATCH_ROWS if cells else 0):
        for name, found in cells.items():
            if len(found) < SAMPLE_CELLS:
                found += _filled_cells(batch[name], rows.schema.field(name))
        bytes_read += batch.nbytes
        if bytes_read >= BATCH_BYTES or min(map(len, cells.values())) >= SAMPLE_CELLS:
            break
    return {name: found[:SAMPLE_CELLS] for name, found in cells.items()}


def _filled_cells(column: pa.Array, field: pa.Field) -> list[Any]:
    if column.null_count == len(column):
        return []
    return list(islice(filter(holds_anything, media_cells_of(column, field)), SAMPLE_CELLS))


def holds_anything(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell) > 8 or cell.strip().lower() not in _MISSING
    if isinstance(cell, np.ndarray):
        return cell.size > 0
    if isinstance(cell, dict):
        cell = list(cell.values())
    if isinstance(cell, list):
        return any(map(holds_anything, cell))
    return cell is not None and cell != b""


def _values(cells: list[Any]) -> list[Any]:
    """Of the first items. A cell that can't be read is left for the scan to fail."""
    values: list[Any] = []
    for cell in cells:
        with suppress(RowError):
            found = filter(holds_anything, map(without_times, values_in(cell)))
            values += islice(found, SAMPLE_CELLS - len(values))
    return values


def _values_in_messages(name: str, rows: Rows) -> Iterator[Any]:
    for batch in rows.batches([name], SAMPLE_CELLS):
        for cell in message_cells_of(batch[name]):
            try:
                messages = MessageReader(name).read(cell)
            except RowError:
                continue
            for item in items_of(messages):
                yield from values_of(item)


def _is_inline(value: Any) -> bool:
    if isinstance(value, str):
        return unreadable_form(value) is not None
    return isinstance(value, bytes | np.ndarray | Picture | Recording)


def _element_type(name: str, rows: Rows) -> pa.DataType:
    arrow_type = rows.schema.field(name).type
    while isinstance(getattr(arrow_type, "value_type", None), pa.DataType):  # lists, dictionaries
        arrow_type = arrow_type.value_type
    return arrow_type


def _is_binary(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view())


def _has_media_struct(name: str, rows: Rows) -> bool:
    arrow_type = _element_type(name, rows)
    if not pa.types.is_struct(arrow_type):
        return False
    return "bytes" in arrow_type.names or arrow_type.names == ["path"]
