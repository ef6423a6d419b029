"""Reads JSON Lines, OpenAI batch files among them. A line that can't be read fails alone."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import pyarrow as pa

from mmbatch.jobs.sources.json_types import Shape, arrow_type, widen
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.openai_batch import batch_row, is_batch_line
from mmbatch.jobs.sources.rows import OPTIONS, PROBLEM, Record, batches_of
from mmbatch.jobs.sources.text_files import NOT_TEXT, find_encoding, open_text
from mmbatch.models.errors import JobError

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ARRAY_START = re.compile(r"\[\s*([{\]]|$)")


class JsonFiles:
    """A first pass finds the columns' types. One of mixed types is text, with JSON for the rest."""

    def __init__(self, files: list[InputFile], wanted: Sequence[str]) -> None:
        self._files = [(file, find_encoding(file, "utf-8")) for file in files]
        self._mixed_columns = set()
        types = {}
        for name, shape in self._find_shapes().items():
            types[name] = arrow_type(shape)
            if types[name] is None:
                self._mixed_columns.add(name)
                types[name] = pa.string()
        self.schema = pa.schema(types or dict.fromkeys(wanted, pa.string()))

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        return batches_of(self._records(names), self.schema, names)

    def _find_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        first_problem = None
        for row, _ in self._parse_files():
            if first_problem is None:
                first_problem = row.get(PROBLEM)
            for name, value in row.items():
                if name not in (PROBLEM, OPTIONS):
                    shapes[name] = widen(shapes.get(name), value)
        if first_problem and not shapes:
            raise JobError(f"The input is not JSON Lines: {first_problem}.")
        return shapes

    def _records(self, names: list[str]) -> Iterator[Record]:
        mixed_columns = self._mixed_columns.intersection(names)
        for row, size in self._parse_files():
            for name in mixed_columns:
                row[name] = as_text(row.get(name))
            yield row, size

    def _parse_files(self) -> Iterator[tuple[dict[str, Any], int]]:
        for file, encoding in self._files:
            file_name = file.shown
            with open_text(file, encoding) as text:
                for place, line in _lines(text):
                    yield _parse_line(line, f"{place} of {file_name}"), len(line)


def _lines(text: TextIO) -> Iterator[tuple[str, str]]:
    """Each row's place and JSON text. The file may also be one array of rows."""
    is_first = True
    for number, line in enumerate(text, 1):
        line = line.lstrip("\ufeff").strip()  # files that were joined keep their byte order marks
        if not line:
            continue
        if is_first and _ARRAY_START.match(line):
            for index, row in enumerate(json.loads(line + text.read()), 1):
                yield f"element {index}", json.dumps(row)
            return
        is_first = False
        yield f"line {number}", line


def _parse_line(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
        if _ESCAPED_SURROGATE.search(line):  # written out, half of a pair shows as NOT_TEXT
            line = json.dumps(row, ensure_ascii=False)
    except json.JSONDecodeError as error:
        return {PROBLEM: f"{place} is not valid JSON ({error.msg}, character {error.pos + 1})"}
    except (ValueError, RecursionError):
        return {PROBLEM: f"{place} has a number that is too long, or is nested too deeply"}
    if not isinstance(row, dict):
        return {PROBLEM: f"{place} is not a JSON object"}
    if NOT_TEXT.search(line):
        return {PROBLEM: f"{place} is not valid UTF-8 text"}
    # A file can't set the columns that are ours.
    row.pop(PROBLEM, None)
    row.pop(OPTIONS, None)
    if is_batch_line(row):
        return batch_row(row)
    return row


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
