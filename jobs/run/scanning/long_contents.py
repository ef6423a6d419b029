"""Puts large contents that are cut into files, so that each is read and hashed only once."""

import os
import tempfile
from pathlib import Path
from typing import IO

from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Item

LEAST_BYTES = 1 << 20


class LongContents:
    """It holds those of one parcel, since the next is likely to have more of their excerpts.

    The files have no names, so they go with this process however it ends.
    """

    def __init__(self) -> None:
        self._files: dict[Digest, IO[bytes]] = {}

    def take_for(self, items: list[Item]) -> dict[Item, Content]:
        """Those that it has of the next parcel's items. It drops all others."""
        for digest in self._files.keys() - {item.digest for item in items}:
            self._files.pop(digest).close()
        return {item: self._path(item.digest) for item in items if item.digest in self._files}

    def as_file(self, item: Item, content: Content) -> Content:
        """Small contents stay as they are, and so do all if the disk is full."""
        is_cut = item.view is not None and (item.view.is_excerpt or item.view.dpi)
        if not is_cut or isinstance(content, Path) or len(content) < LEAST_BYTES:
            return content
        if item.digest not in self._files:
            try:
                with tempfile.TemporaryFile() as file:
                    file.write(content)
                    file.flush()
                    self._files[item.digest] = os.fdopen(os.dup(file.fileno()), "rb")
            except OSError:
                return content
        return self._path(item.digest)

    def close(self) -> None:
        self.take_for([])

    def _path(self, digest: Digest) -> Path:
        return Path(f"/proc/{os.getpid()}/fd/{self._files[digest].fileno()}")
