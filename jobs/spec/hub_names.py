"""Tells the name of a dataset on the Hugging Face hub from a path."""

import os
import re
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(parquet|parq|pq|csv|tsv|txt|jsonl?|ndjson|gz|bz2|xz|zst)", re.I)


def is_hub_name(text: str, base: Path, *, has_settings: bool) -> bool:
    """OWNER/NAME is one, unless it could be a path from `base`.

    In a job that `has_settings` for a dataset, so is any name that no file has.
    """
    if has_settings and re.fullmatch(r"\w[\w./-]*", text):
        return not os.path.exists(base / text)
    if not _HUB_NAME.fullmatch(text) or _FILE_NAME.fullmatch(text):
        return False
    return not os.path.exists((base / text).parent)
