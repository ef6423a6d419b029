"""Writes an export's files: each whole or not at all, and counts what went into them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from mmbatch.models.errors import JobError


@dataclass
class Counts:
    rows: int = 0
    failed: int = 0
    skipped: int = 0
    cut_off: int = 0
    files: int = 0
    unwritten: int = 0  # files, for the reasons in `notes`
    notes: list[str] = field(default_factory=list)


def refuse_to_replace(file: Path) -> None:
    if os.path.lexists(file):
        raise JobError(f"{file} exists. Pass --overwrite to replace it. Nothing was written.")


@contextmanager
def new_file(file: Path) -> Iterator[BinaryIO]:
    """A link under its name is replaced, and not followed."""
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with unfinished.open("xb") as stream:
            yield stream
        os.replace(unfinished, file)
    finally:
        unfinished.unlink(missing_ok=True)
