"""Reads cells: a media cell to its items, any other to text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mmbatch.jobs.scan.arrays import (
    Picture,
    Recording,
    array_cells_of,
    as_array,
    has_arrays,
    picture_in,
    pictures_in,
    png_of,
    recording_in,
    wav_of,
)
from mmbatch.jobs.scan.text_forms import (
    BYTES_OF_TEXT,
    MAY_STAND_FOR_MORE,
    check_not_printed,
    literal_in,
    media_bytes_in,
    unreadable_form,
)
from mmbatch.models.errors import RowError, cause_of

MOST_DEPTH = 32
# The fields of a struct that hold its item, in the order in which they are tried.
_MEDIA_KEYS = (
    *("bytes", "base64", "b64_json", "path", "url", "data", "src", "uri"),
    *("image_url", "video_url", "audio_url", "input_audio", "inline_data", "file_data", "file_url"),
)
# These count only where no field beside them, such as a caption, would be lost.
_WRAPPING_KEYS = ("image", "video", "audio", "source", "content", "file", "array")
_DESCRIBING_KEYS = {"type", "mime_type", "media_type", "format", "name", "width", "height"}


class CellItem(NamedTuple):
    """An item as its cell gives it: not yet fetched or hashed."""

    modality: str
    value: Any  # bytes, a path or a URL
    column: str


class WithTimes(NamedTuple):
    """A value of a struct that also has a `start` or an `end`, as they stand there."""

    value: Any
    start: Any
    end: Any


def cells_of(column: pa.Array) -> list[Any]:
    """The column's values. One that Python can't hold, such as invalid UTF-8, is a `RowError`."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [RowError(f"the cell can't be read ({cause_of(error)})")]
    return [cells_of(column.slice(index, 1))[0] for index in range(len(column))]


def message_cells_of(column: pa.Array) -> list[Any]:
    """`datasets` keeps a field of mixed types, such as a message's content, as JSON."""
    cells = cells_of(column)
    if "arrow.json" not in str(column.type):
        return cells
    return [_with_json_read(cell, column.type) for cell in cells]


def media_cells_of(column: pa.Array, field: pa.Field) -> list[Any]:
    """A cell that is bytes here is a file's own bytes."""
    if has_arrays(field.type):
        return [_array_cell(column.slice(index, 1), field) for index in range(len(column))]
    cells = cells_of(column)
    for index, cell in enumerate(cells):
        has_bytes = isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes)
        if has_bytes and cell["bytes"] and not _has_times(cell):
            cell = cells[index] = cell["bytes"]
        if isinstance(cell, bytes) and BYTES_OF_TEXT.match(cell):
            cells[index] = cell.decode(errors="replace")
    return cells


def text_cells_of(column: pa.Array, name: str) -> list[Any]:
    """A cell that holds no readable text is a `RowError`."""
    cells = cells_of(column)
    if pa.types.is_primitive(column.type):
        return cells
    # The commonest columns need no look into each cell.
    texts = cells_of(column.flatten()) if pa.types.is_list(column.type) else cells
    are_strings = set(map(type, texts)) <= {str, type(None)}
    if are_strings and not any(map(MAY_STAND_FOR_MORE.match, filter(None, texts))):
        return cells
    for index, form in enumerate(map(unreadable_form, cells)):
        if form:
            cells[index] = RowError(
                f"the cell holds {form}, in a column that was taken for text; "
                f"set media.{name} to image, video, audio, document or text"
            )
    return cells


def media_values(cell: Any) -> Iterator[Any]:
    """The bytes, path or URL of each item in a cell. A null holds none."""
    for value in values_in(cell):
        yield from _as_files(value)


def without_times(value: Any) -> Any:
    return value.value if isinstance(value, WithTimes) else value


def _as_files(value: Any) -> Iterator[Any]:
    if isinstance(value, WithTimes):
        yield from (value._replace(value=file) for file in _as_files(value.value))
    elif isinstance(value, np.ndarray):
        yield from map(png_of, pictures_in(value))
    elif isinstance(value, Picture):
        yield png_of(value)
    elif isinstance(value, Recording):
        yield wav_of(value)
    elif isinstance(value, dict):
        fields = ", ".join(map(str, value))[:200]
        raise RowError(f"a struct with the fields {fields} is no known form of media")
    else:
        yield value


def values_in(cell: Any, depth: int = 0) -> Iterator[Any]:
    """Like `media_values`, with pixels and samples still as arrays."""
    if depth > MOST_DEPTH:
        raise RowError("the cell is nested too deeply")
    if isinstance(cell, bytes) and BYTES_OF_TEXT.match(cell):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str) and MAY_STAND_FOR_MORE.match(cell):
        check_not_printed(cell)
        inner = media_bytes_in(cell) or literal_in(cell)
        if inner is not None:
            yield from values_in(inner, depth + 1)
            return
    if isinstance(cell, str | bytes):
        yield cell
        return
    array = as_array(cell)
    if array is not None:
        if array.size:
            yield array
    elif isinstance(cell, list):
        for element in cell:
            yield from values_in(element, depth + 1)
    elif isinstance(cell, dict) and _has_times(cell):
        for value in _values_in_struct(cell | {"start": None, "end": None}, depth + 1):
            yield WithTimes(without_times(value), cell.get("start"), cell.get("end"))
    elif isinstance(cell, dict):
        yield from _values_in_struct(cell, depth + 1)
    elif cell is not None:
        yield cell


def text_of(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, list) and all(element is None for element in cell):
        return ""
    if not isinstance(cell, bytes):
        return str(cell)
    try:
        return cell.decode()
    except UnicodeDecodeError:
        raise RowError("the cell's bytes are not UTF-8 text") from None


def _array_cell(column: pa.Array, field: pa.Field) -> Any:
    try:
        return array_cells_of(column, field)[0]
    except (ValueError, OverflowError) as error:
        return RowError(f"the cell can't be read ({cause_of(error)})")


def _values_in_struct(cell: dict[str, Any], depth: int) -> Iterator[Any]:
    """What the cell holds itself beats its path, which often names a file that is long gone."""
    if _is_filled(cell.get("bytes")):
        yield from values_in(_as_bytes(cell["bytes"]), depth)
        return
    arrays = recording_in(cell) or picture_in(cell)
    if arrays:
        yield arrays
        return
    filled = [key for key in cell if _is_filled(cell[key])]
    keys = [key for key in _MEDIA_KEYS if key in filled]
    if not keys and len(set(filled) - _DESCRIBING_KEYS) == 1:
        keys = [key for key in _WRAPPING_KEYS if key in filled]
    if isinstance(cell.get("data"), bytes) and "data" in filled:
        keys = ["data"]
    if keys:
        yield from values_in(cell[keys[0]], depth)
    elif cell.get("bytes") is not None:
        yield cell["bytes"]  # empty, which is an error and not a null
    elif unreadable_form(cell) or (filled and cell.keys().isdisjoint(_MEDIA_KEYS)):
        yield cell


def _has_times(cell: dict[str, Any]) -> bool:
    return cell.get("start") is not None or cell.get("end") is not None


def _is_filled(value: Any) -> bool:
    return bool(value.size if isinstance(value, np.ndarray) else value)


def _as_bytes(value: Any) -> Any:
    """JSON has no bytes, so some tools write a list of their values."""
    array = as_array(value)
    if array is None or array.dtype.kind not in "iu":
        return value
    return array.astype(np.uint8).tobytes()


def _with_json_read(cell: Any, arrow_type: pa.DataType) -> Any:
    if isinstance(cell, list):
        return [_with_json_read(element, arrow_type.value_type) for element in cell]
    if isinstance(cell, dict):
        return {name: _with_json_read(cell[name], arrow_type.field(name).type) for name in cell}
    if isinstance(cell, str) and isinstance(arrow_type, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
