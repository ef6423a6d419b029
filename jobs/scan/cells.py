"""Reads cells: a media cell to its items, any other to text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from mmbatch.models.errors import RowError, cause_of


class CellItem(NamedTuple):
    """An item as its cell gives it: not yet fetched or hashed."""

    modality: str
    value: Any  # bytes, a path or a URL
    column: str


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


def media_values(cell: Any) -> Iterator[Any]:
    """The bytes, path or URL of each item in a cell. A null holds none."""
    if isinstance(cell, str) and cell.startswith(("[", '{"')):  # as text files hold lists
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list):
        for element in cell:
            yield from media_values(element)
    elif isinstance(cell, dict) and cell.keys() & {"bytes", "path", "url"}:
        path = cell.get("path") or cell.get("url")
        if path and not cell.get("bytes"):
            yield from media_values(path)
        else:
            yield from media_values(cell.get("bytes"))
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


def _with_json_read(cell: Any, arrow_type: pa.DataType) -> Any:
    if isinstance(cell, list):
        return [_with_json_read(element, arrow_type.value_type) for element in cell]
    if isinstance(cell, dict):
        return {name: _with_json_read(cell[name], arrow_type.field(name).type) for name in cell}
    if isinstance(cell, str) and isinstance(arrow_type, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
