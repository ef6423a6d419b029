"""Remembers what transformers made of a model's files, so that a later run need not import it.

Its auto classes and processors take seconds to import. This is only a cache: an entry that is
missing, damaged or outdated is made again. It needs no torch.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

from blake3 import blake3

from mmbatch.models.cache_folder import cache_folder

VERSION = 1
"""Raise this when an entry begins to mean something else, or a check to refuse more."""

LIBRARIES = ("mmbatch", "transformers", "tokenizers", "huggingface-hub", "torch", "torchvision")
Value = TypeVar("Value")


class Memo:
    """Each entry is a file: a checksum, then a value as JSON."""

    def __init__(self, model: Path, adapter: Path | None, fingerprint: str) -> None:
        self._folder = _folder_of(model, adapter)
        self._fingerprint = fingerprint

    def recall(self, name: str, compute: Callable[[], Value]) -> Value:
        """What `compute` gave under this name. Its value must be of JSON's own types."""
        entry = self._folder / blake3(name.encode()).hexdigest()
        with suppress(OSError):
            checksum, _, content = entry.read_bytes().partition(b"\n")
            if checksum == self._checksum(name, content):
                remembered: Value = json.loads(content)
                return remembered
        value = compute()
        content = json.dumps(value).encode()
        with suppress(OSError):  # a cache that can't be written only costs time
            self._folder.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(self._checksum(name, content) + b"\n" + content)
        return value

    def _checksum(self, name: str, content: bytes) -> bytes:
        """It also fails for other files of the model, other libraries, and a write in progress."""
        state = [name, self._fingerprint, *map(_version_of, LIBRARIES)]
        return blake3(json.dumps(state).encode() + content).hexdigest().encode()


def has_memo(model: Path, adapter: Path | None) -> bool:
    """A guess that needs no fingerprint: the entries may turn out to be outdated."""
    return os.path.isdir(_folder_of(model, adapter))


@cache
def _version_of(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:  # it runs from a source folder
        return None


def _folder_of(model: Path, adapter: Path | None) -> Path:
    """By place, so that the entries of a model that is saved again replace the old ones."""
    place = os.fsencode(f"{model}\0{adapter}")
    return cache_folder() / f"memos-{VERSION}" / blake3(place).hexdigest()
