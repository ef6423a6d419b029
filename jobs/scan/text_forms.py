"""Finds what a cell's text stands for: bytes as base64 or hex, or a value as JSON or Python."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from mmbatch.jobs.scan.arrays import MOST_NUMBERS, as_array, picture_in, recording_in
from mmbatch.jobs.scan.locator import decode_base64
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.sniff import modality_of_start

LONG = 256  # characters; shorter base64 may be an id or a key, unless it begins like an image
MOST_PYTHON = 50_000  # characters outside quotes; Python's parser takes a kilobyte for each value
_HEAD = 4096

# The smallest images take 44 characters of base64.
_BASE64 = r"[\w+/-]{44}"
_HEX_START = r"\\{1,2}x|0[xX]"  # as Postgres, and MySQL or SQL Server, write it
_LITERAL_START = r"""[\[{]|b['"]"""
MAY_STAND_FOR_MORE = re.compile(
    rf"\s*+(?:{_BASE64}|{_HEX_START}|{_LITERAL_START}|(?i:data:)|<PIL\.|array\(|tensor\()", re.ASCII
)
"""Text that doesn't begin so is just text."""
BYTES_OF_TEXT = re.compile(rf"\s*+(?:{_BASE64}|data:[\w/+.;=-]*,|\\x[0-9a-f]{{44}})".encode())

_HEX = re.compile(rf"(?:{_HEX_START})?([0-9a-fA-F]{{64}}[0-9a-fA-F]*)")
_BASE64_START = re.compile(_BASE64, re.ASCII)
_BASE64_LINES = re.compile(r"(?:[\w+/-]{60,}+\s*+)++[\w+/-]*+={0,2}", re.ASCII)
_DATA_URL = re.compile(r"data:(?:[\w/+.;=-]*;base64,|(?:image|video|audio)/[\w+.;=-]*,)", re.I)
_QUOTED = r"""b?(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_QUOTED_OR_OPEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""")
_MANY_NUMBERS = re.compile(rf"\[\s*+(?:-?\d[-\d.e+]*+[\s,\[\]]++){{{MOST_NUMBERS + 1}}}")
_NUMPY_TEXTS = re.compile(rf"\[{_QUOTED}(?:\s++{_QUOTED})++\]")
_PRINTED = re.compile(
    r"""(?:\[|\{'\w+': )?<PIL\.[\w.]+ image mode="""
    r"""|\{.{0,1000}?'(?:array|waveform)': (?:array|tensor)\("""
    r"""|(?:array|tensor)\(\[[-\d\s.,e+\[\]]{0,1000}?\.\.\.,"""
    r"""|\[++\s*+(?:-?\d[-\d.e+]*+[\s\[\]]++){3,12}\.\.\.\s""",
    re.DOTALL,
)
_WORTH_PARSING = re.compile(rf"""(?<![\w+/-]){_BASE64}|\\x|"array"|'array'""", re.ASCII)


def media_bytes_in(text: str) -> bytes | None:
    """Only where they begin like media, since a path may be valid base64 too."""
    text = text.strip()
    as_hex = _HEX.fullmatch(text)
    if as_hex and _begins_like_media(bytes.fromhex(as_hex[1][:64]), text):
        if len(as_hex[1]) % 2:
            raise RowError("the cell's hex is cut off")
        return bytes.fromhex(as_hex[1])
    if _BASE64_START.match(text) and _begins_like_media(decode_base64(text[:44]), text):
        # A dot is no base64, and most paths have one.
        return None if "." in text else decode_base64(text)
    return None


def literal_in(text: str) -> Any:
    """The list, dict or bytes that the text spells, as JSON or as pandas writes it; else None."""
    text = text.strip()
    if not re.match(_LITERAL_START, text):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if _NUMPY_TEXTS.fullmatch(text):  # no commas, so Python would join the texts into one
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    if len(_QUOTED_OR_OPEN.sub("", text)) > MOST_PYTHON:
        return _numbers_as_json(text)
    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError)
    with warnings.catch_warnings(action="ignore"), suppress(*errors):
        value = ast.literal_eval(text)
        if isinstance(value, list | dict | bytes):
            return value
    return None


def check_not_printed(text: str) -> None:
    if _PRINTED.match(text):
        raise RowError(
            "the cell has only what Python prints for an image or an array, and not its data; "
            "save the table as Parquet"
        )


def unreadable_form(cell: Any, depth: int = 0) -> str | None:
    """What a cell holds that is no readable text, such as "base64"."""
    if isinstance(cell, str):
        return _unreadable_text(cell, depth)
    if isinstance(cell, bytes):
        return "bytes" if depth else _unreadable_text(cell.decode(errors="replace"), depth)
    try:
        array = as_array(cell)
        if isinstance(cell, dict) and (recording_in(cell) or picture_in(cell)):
            return "samples or pixels"
    except RowError:
        return "an array of numbers"
    if array is not None:
        return "an array of numbers" if array.size > MOST_NUMBERS else None
    if isinstance(cell, dict):
        cell = list(cell.values())
    if isinstance(cell, list | tuple) and depth < 32:
        for inner in cell:
            form = unreadable_form(inner, depth + 1)
            if form:
                return form
    return None


def _unreadable_text(text: str, depth: int) -> str | None:
    if not MAY_STAND_FOR_MORE.match(text):
        return None
    text = text.strip()
    if _DATA_URL.match(text):
        return "a data: URL"
    if _PRINTED.match(text):
        return "what Python prints for an image or an array"
    if re.match(_LITERAL_START, text):
        return _unreadable_literal(text, depth)
    if _HEX.fullmatch(text):
        is_binary = text[0] == "\\" and len(text) >= LONG
        return "bytes in hex" if is_binary or _is_encoded_media(text[:LONG]) else None
    return "base64" if _is_long_base64(text) or _is_encoded_media(text[:LONG]) else None


def _numbers_as_json(text: str) -> Any:
    """A dict with a long list of samples differs from JSON only in its quotes and its None."""
    if '"' in text or not _MANY_NUMBERS.search(text):
        return None
    try:
        return json.loads(text.replace("'", '"').replace('": None', '": null'))
    except (ValueError, RecursionError):
        return None


def _unreadable_literal(text: str, depth: int) -> str | None:
    if _MANY_NUMBERS.search(text):
        return "an array of numbers"
    if not _WORTH_PARSING.search(text):
        return None
    value = literal_in(text)
    if value is None:  # cut off, as by a spreadsheet
        is_bytes = re.match(r"""(\[|\{'bytes': )?b['"]""", text) and text.count("\\x") > 32
        is_base64 = _is_long_base64(re.split("[\"']", text)[-1])
        return "bytes" if is_bytes or is_base64 else None
    if isinstance(value, bytes) and _is_utf8(value):  # as tweets are often saved
        return _unreadable_text(value.decode(), depth + 1)
    return unreadable_form(value, depth + 1)


def _is_long_base64(text: str) -> bool:
    """Unlike a gene, a number or a list of words, it mixes digits and letters of both cases."""
    if len(text) < LONG or not _BASE64_LINES.fullmatch(text):
        return False
    middle = max(0, len(text) // 2 - _HEAD // 2)
    sample = text[middle : middle + _HEAD]
    rarer_case = min(sum(map(str.isupper, sample)), sum(map(str.islower, sample)))
    return rarer_case > len(sample) // 8 and any(map(str.isdigit, sample))


def _is_encoded_media(text: str) -> bool:
    try:
        return media_bytes_in(text) is not None
    except RowError:  # it begins like media, and is cut off
        return True


def _begins_like_media(start: bytes, text: str) -> bool:
    """An MP3 is told by two bytes, with which one id in some thousands begins too."""
    modality = modality_of_start(start)
    return modality == "image" or (modality is not None and len(text) >= LONG)


def _is_utf8(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="replace").encode() == data
