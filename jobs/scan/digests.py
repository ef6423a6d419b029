"""Hashes the bytes of each item, whether they lie in its cell, in a file or behind a URL."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content, check_size, hash_content
from mmbatch.pipeline.media.pictures.pages import START_BYTES
from mmbatch.pipeline.settings import Limits

if TYPE_CHECKING:
    from mmbatch.jobs.scan.fetch.downloads import Downloads

REMEMBERED_FILES = 100_000

LazyContent = Content | Callable[[], bytes]
"""A function stands for a download, whose bytes wait on disk."""


def loaded(content: LazyContent) -> Content:
    return content() if callable(content) else content


class ItemDigests:
    def __init__(self, fetch: FetchSettings, limits: Limits) -> None:
        self._fetch = fetch
        self._limits = limits
        self._by_file: dict[Path, Digest] = {}
        self._start_of_file = lru_cache(REMEMBERED_FILES)(_start_of_file)
        self._downloads: Downloads | None = None

    def prefetch(self, urls: Iterable[str]) -> None:
        for url in urls:
            self._started_downloads().start(url)

    def hash(self, place: Content | str) -> tuple[Digest, LazyContent]:
        """Text is a URL."""
        if isinstance(place, bytes):
            return hash_content(place, self._limits), place
        if isinstance(place, Path):
            return self._hash_file(place), place
        downloads = self._started_downloads()
        return downloads.digest(place), partial(downloads.content, place)

    def start(self, place: Content | str) -> bytes:
        """The first bytes of what has been hashed."""
        if isinstance(place, bytes):
            return place[:START_BYTES]
        if isinstance(place, Path):
            return self._start_of_file(place)
        return self._started_downloads().first_bytes(place)

    def check_size(self, size: int) -> None:
        check_size(size, self._limits)

    def release(self, urls: Iterable[str]) -> None:
        if self._downloads:
            self._downloads.release(urls)

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _hash_file(self, file: Path) -> Digest:
        if file not in self._by_file:
            if len(self._by_file) >= REMEMBERED_FILES:
                self._by_file.clear()
            self._by_file[file] = hash_content(file, self._limits)
        return self._by_file[file]

    def _started_downloads(self) -> "Downloads":
        """An input without URLs pays for no threads and no imports."""
        if self._downloads is None:
            from mmbatch.jobs.scan.fetch.downloads import Downloads

            self._downloads = Downloads(self._fetch, self._limits)
        return self._downloads


def _start_of_file(file: Path) -> bytes:
    try:
        with file.open("rb", buffering=0) as stream:
            return stream.read(START_BYTES)
    except OSError:
        return b""  # its rows will fail when it is decoded
