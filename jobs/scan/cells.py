"""Reads cells: a media cell to its items, any other to text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from mmbatch.models.errors import RowError, cause_of


def cells_of(column: pa.Array) -> list[Any]:
    """The column's values. One that Python can't hold, such as invalid UTF-8, is a `RowError`."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(column) == 1:
            return [RowError(f"the cell can't be read ({cause_of(error)})")]
    return [cells_of(column.slice(index, 1))[0] for index in range(len(column))]


def _with_json_read(cell: Any, kind: pa.DataType) -> Any:
    """`datasets` keeps a field of mixed types, such as a message's content, as JSON."""
    if isinstance(cell, list):
        return [_with_json_read(one, kind.value_type) for one in cell]
    if isinstance(cell, dict):
        return {name: _with_json_read(one, kind.field(name).type) for name, one in cell.items()}
    if isinstance(cell, str) and isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def conversations_of(column: pa.Array) -> list[Any]:
    has_json = "arrow.json" in str(column.type)
    return [_with_json_read(one, column.type) if has_json else one for one in cells_of(column)]


def media_values(cell: Any) -> Iterator[Any]:
    """The bytes, path or URL of each item in a cell. A null holds none."""
    if isinstance(cell, str) and cell.startswith(("[", '{"')):  # as text files hold lists
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list):
        for element in cell:
            yield from media_values(element)
    elif isinstance(cell, dict) and cell.keys() & {"bytes", "path", "url"}:
        content, path = cell.get("bytes"), cell.get("path") or cell.get("url")
        yield from media_values(content if content or not path else path)
    elif cell is not None:
        yield cell


def text_of(cell: Any) -> str:
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            raise RowError("the cell's bytes are not UTF-8 text") from None
    is_blank = cell is None or (isinstance(cell, list) and all(one is None for one in cell))
    return "" if is_blank else str(cell)
