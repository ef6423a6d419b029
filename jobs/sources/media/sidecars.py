"""Reads the small files that describe a media file: a caption's text, or a JSON object."""

import json
from typing import Any

from mmbatch.jobs.sources.jsonl import as_text
from mmbatch.jobs.sources.text_files import NOT_TEXT, marked_encoding
from mmbatch.models.errors import RowError

MOST_BYTES = 16 << 20


def sidecar_text(content: bytes, name: str) -> str:
    """Without the line end that editors add. `name` is for an error."""
    if len(content) > MOST_BYTES:
        raise RowError(f"{name} has over {MOST_BYTES >> 20} MiB")
    try:
        text = content.decode(marked_encoding(content) or "utf-8")
    except UnicodeDecodeError:
        raise RowError(f"{name} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").rstrip("\n")


def json_fields(text: str, name: str) -> dict[str, str | None]:
    """Each as text, since files needn't agree on its type: a string as it is, others as JSON."""
    try:
        record: Any = json.loads(text)
        is_text = not NOT_TEXT.search(json.dumps(record, ensure_ascii=False))
    except (ValueError, RecursionError):
        raise RowError(f"{name} is not valid JSON") from None
    if not is_text:
        raise RowError(f"{name} is not UTF-8 text")
    if not isinstance(record, dict):
        return {}
    return {key: as_text(value) for key, value in record.items()}
