"""Reads JSON Lines, OpenAI batch files among them. A line that can't be read fails alone."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.openai_batch import batch_row, is_batch_line
from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM, batches_of
from mmbatch.jobs.sources.text_files import NOT_TEXT, marked_encoding, open_text
from mmbatch.models.errors import JobError

MOST_DEPTH = 16
MOST_FIELDS = 256
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ARRAY = re.compile(r"\[\s*([{\]]|$)")
_MIXED, _WIDE = "mixed", "wide"

Shape = Any
"""None, a scalar's Python type, `_WIDE` for integers that a float can't hold, `[shape]`,
`{name: shape}`, or `_MIXED` for values with no Arrow type in common."""


class JsonFiles:
    """One pass finds the columns' types. One of mixed types is text, with JSON for the rest."""

    def __init__(self, files: list[InputFile], wanted: Sequence[str]) -> None:
        self._files = [(file, marked_encoding(file) or "utf-8") for file in files]
        shapes: dict[str, Shape] = {}
        problem = None
        for row, _ in self._parsed():
            problem = problem or row.get(PROBLEM)
            for name, value in row.items():
                if name not in (PROBLEM, OPTIONS):
                    shapes[name] = _widened(shapes.get(name), value)
        if problem and not shapes:
            raise JobError(f"The input is not JSON Lines: {problem}.")
        types = {name: _arrow_type(shape) for name, shape in shapes.items()}
        self._mixed = {name for name, kind in types.items() if kind is None}
        self.schema = pa.schema(
            {
                name: pa.string() if types.get(name) is None else types[name]
                for name in types or wanted
            }
        )

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        mixed = self._mixed.intersection(names)
        records = (
            (row | {name: _as_text(row.get(name)) for name in mixed}, size)
            for row, size in self._parsed()
        )
        return batches_of(records, self.schema, names)

    def _parsed(self) -> Iterator[tuple[dict[str, Any], int]]:
        for file, encoding in self._files:
            with open_text(file, encoding) as text:
                for place, line in _lines(text, file):
                    yield _parse(line, f"{place} of {file.shown}"), len(line)


def _lines(text: TextIO, file: InputFile) -> Iterator[tuple[str, str]]:
    """The file may also be one array of rows."""
    first = True
    for number, line in enumerate(text, 1):
        # Files that were joined keep their byte order marks.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if first and _ARRAY.match(line):
            for index, row in enumerate(json.loads(line + text.read()), 1):
                yield f"element {index}", json.dumps(row)
            return
        first = False
        yield f"line {number}", line


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if _ESCAPED_SURROGATE.search(line):
            line = json.dumps(row, ensure_ascii=False)
    except json.JSONDecodeError as error:
        return {PROBLEM: f"{place} is not valid JSON ({error.msg}, character {error.pos + 1})"}
    except (ValueError, RecursionError):
        return {PROBLEM: f"{place} has a number that is too long, or is nested too deeply"}
    if not isinstance(row, dict):
        return {PROBLEM: f"{place} is not a JSON object"}
    if NOT_TEXT.search(line):
        return {PROBLEM: f"{place} is not valid UTF-8 text"}
    row = {name: value for name, value in row.items() if name not in (PROBLEM, OPTIONS)}
    return batch_row(row) if is_batch_line(row) else row


def _widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    if value is None or shape is _MIXED:
        return shape
    if isinstance(value, list | dict):
        if depth >= MOST_DEPTH or not isinstance(shape, type(value) | None):
            return _MIXED
        if isinstance(value, list):
            shape = shape or [None]
            for element in value:
                shape[0] = _widened(shape[0], element, depth + 1)
            return shape
        shape = shape or {}
        for name, element in value.items():
            shape[name] = _widened(shape.get(name), element, depth + 1)
        return shape if len(shape) <= MOST_FIELDS else _MIXED
    own: Shape = type(value)
    if own is int and abs(value) > 2**53:
        own = _WIDE if abs(value) < 2**63 else _MIXED
    if shape is None or shape is own:
        return own
    wider = own if shape is int else shape if own is int else None
    return wider if wider in (float, _WIDE) else _MIXED


def _arrow_type(shape: Shape) -> pa.DataType | None:
    if isinstance(shape, list):
        element = _arrow_type(shape[0])
        return None if element is None else pa.list_(element)
    if isinstance(shape, dict):
        fields = {name: _arrow_type(one) for name, one in shape.items()}
        whole = fields and all(kind is not None for kind in fields.values())
        return pa.struct(fields) if whole else None  # Parquet has no struct without fields
    return pa.null() if shape is None else _SCALARS.get(int if shape is _WIDE else shape)


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
