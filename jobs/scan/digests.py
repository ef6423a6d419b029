"""Hashes the bytes of each item, whether they lie in its cell, in a file or behind a URL."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import START_BYTES, Content, check_size, hash_content, hash_file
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
        self._hash_file = lru_cache(REMEMBERED_FILES)(partial(hash_file, limits=limits))
        self._downloads: Downloads | None = None

    def prefetch(self, urls: Iterable[str]) -> None:
        for url in urls:
            self._started_downloads().start(url)

    def hash(self, place: Content | str) -> tuple[Digest, LazyContent]:
        """Text is a URL."""
        if isinstance(place, bytes):
            return hash_content(place, self._limits), place
        if isinstance(place, Path):
            return self._hash_file(place).digest, place
        downloads = self._started_downloads()
        return downloads.digest(place), partial(downloads.content, place)

    def start(self, place: Content | str) -> bytes:
        """The first bytes of what has been hashed."""
        if isinstance(place, bytes):
            return place[:START_BYTES]
        if isinstance(place, Path):
            return self._hash_file(place).start
        return self._started_downloads().first_bytes(place)

    def check_size(self, size: int) -> None:
        check_size(size, self._limits)

    def release(self, urls: Iterable[str]) -> None:
        if self._downloads:
            self._downloads.release(urls)

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _started_downloads(self) -> "Downloads":
        """An input without URLs pays for no threads and no imports."""
        if self._downloads is None:
            from mmbatch.jobs.scan.fetch.downloads import Downloads

            self._downloads = Downloads(self._fetch, self._limits)
        return self._downloads
