"""Hashes a model's files, and remembers each hash for as long as its file stays the same."""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from blake3 import blake3

from mmbatch.models.cache_folder import cache_folder
from mmbatch.models.errors import JobError

SETTLED_SECONDS = 3
"""The coarsest timestamps step by 2 s. A younger file could change again and keep its times."""


def of_files(folder: Path, files: Iterable[Path]) -> str:
    """A hash of their names within `folder`, and of their content."""
    combined = blake3()
    for file in sorted(set(files)):
        name = os.path.relpath(file, folder)
        try:
            content = bytes.fromhex(_of_file(file))
        except OSError as error:
            raise JobError(f"The model's file {file} can't be read: {error.strerror}.") from error
        combined.update(blake3(os.fsencode(name)).digest() + content)
    return combined.hexdigest()


def remembered(subject: str, state: str, compute: Callable[[], str]) -> str:
    """The hash that `compute` last gave for `subject`, if that was in the same `state`."""
    record = cache_folder() / "fingerprints-1" / blake3(os.fsencode(subject)).hexdigest()
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(record.read_bytes())[state])
    digest = compute()
    with suppress(OSError):  # a cache that can't be written only costs time
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({state: digest}))
    return digest


def _of_file(file: Path) -> str:
    now = time.time()
    status = file.stat()
    if now - max(status.st_mtime, status.st_ctime) < SETTLED_SECONDS:
        return _read_and_hash(file)
    # A copy may bring its modification time along, but nobody can set the change time.
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    return remembered(str(file.resolve()), state, partial(_read_and_hash, file))


def _read_and_hash(file: Path) -> str:
    content = blake3(max_threads=blake3.AUTO)
    with file.open("rb") as stream:
        while piece := stream.read(16 << 20):
            content.update(piece)
    return content.hexdigest()
