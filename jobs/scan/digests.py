"""Hashes the bytes of each item, whether they lie in its cell, in a file or behind a URL."""

import os
import threading
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from blake3 import blake3

from mmbatch.jobs.scan.fetch.outcomes import Failure, check_download_size
from mmbatch.jobs.scan.files import FileHasher
from mmbatch.jobs.scan.spool import Spool
from mmbatch.jobs.scan.stamps import Seen, stamp_now
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest, digest_of
from mmbatch.pipeline.media.content import (
    START_BYTES,
    Content,
    check_size,
    check_unchanged,
    hash_content,
)
from mmbatch.pipeline.media.excerpts.search import Search
from mmbatch.pipeline.media.isolated import IsolatedDecoder
from mmbatch.pipeline.settings import Limits

if TYPE_CHECKING:
    from mmbatch.jobs.scan.fetch.downloads import Check, Downloads

LazyContent = Content | Callable[[], bytes]
"""A function reads on demand, as from the spool or a URL, and may raise RowError."""

Fact = TypeVar("Fact")


def loaded(content: LazyContent) -> Content:
    return content() if callable(content) else content


def source_key(place: Path | str) -> bytes:
    """Names a file or a URL in the record. A URL may hold secrets, so only its hash is used."""
    if isinstance(place, str):
        return b"\0" + blake3(place.encode(errors="surrogatepass")).digest(16)
    return os.fsencode(place)


class MediaReader:
    """Reads files and URLs for one process in one run. Each thread uses it for its own split."""

    def __init__(self, fetch: FetchSettings, limits: Limits) -> None:
        self.fetch = fetch
        self.limits = limits
        self._closed = threading.Event()
        self.files = FileHasher(limits, self._closed)
        self.searcher = IsolatedDecoder()  # not the stage's, which a long search would hold up
        self._lock = threading.Lock()
        self._downloads: Downloads | None = None
        self._processes = 1

    def for_split(
        self,
        known: Mapping[bytes, Seen] | None = None,
        trusted: Container[bytes] = (),
        spool: Spool | None = None,
    ) -> "ItemDigests":
        """`known` is what earlier runs saw. What is also `trusted` is taken without a look."""
        return ItemDigests(self, {} if known is None else known, trusted, spool)

    def share_hosts(self, processes: int) -> None:
        """This many processes fetch now, so each takes its part of the limit for a host."""
        with self._lock:
            self._processes = max(1, processes)
            if self._downloads:
                self._downloads.share_hosts(self._processes)

    def download(self, urls: Iterable[str]) -> dict[str, bytes | RowError]:
        """The content of each URL, or why it can't be had. They are fetched together."""
        distinct = list(dict.fromkeys(urls))
        if not distinct:
            return {}
        return self.downloads().contents(distinct)

    def close(self) -> None:
        """Returns at once. Threads that read or wait raise CancelledError."""
        with self._lock:
            self._closed.set()
            if self._downloads:
                self._downloads.close()
        self.searcher.close()

    def downloads(self) -> "Downloads":
        """An input without URLs pays for no threads and no imports."""
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            if self._downloads is None:
                from mmbatch.jobs.scan.fetch.downloads import Downloads

                self._downloads = Downloads(self.fetch, self.limits)
                self._downloads.share_hosts(self._processes)
            return self._downloads


class ItemDigests:
    """The items of one split. One thread uses it."""

    def __init__(
        self,
        reader: MediaReader,
        known: Mapping[bytes, Seen],
        trusted: Container[bytes],
        spool: Spool | None,
    ) -> None:
        self.seen: dict[bytes, Seen] = {}  # each file and URL that `hash` gave a digest for
        self.unchecked: set[bytes] = set()  # unreachable URLs, for which `known` stood in
        self.bytes_read = 0
        self._reader = reader
        self._known = known
        self._trusted = trusted
        self._spool = spool
        self._checks: dict[bytes, Check] = {}  # under way
        self._outcomes: dict[bytes, Seen | Failure] = {}
        self._found_in_cells: dict[tuple[Search, Digest], list[Any]] = {}

    def prefetch(self, urls: Iterable[str]) -> None:
        wanted = {}
        for url in urls:
            key = source_key(url)
            is_started = key in self._checks or key in self._outcomes
            if not is_started and not self._trusted_seen(key):
                wanted[key] = url
        if wanted:
            self._checks |= self._reader.downloads().start(wanted, self._known, self._spool)

    def hash(self, place: Content | str) -> tuple[Digest, LazyContent]:
        """Text is a URL."""
        if isinstance(place, bytes):
            digest = hash_content(place, self._reader.limits)
            self.bytes_read += len(place)
            return digest, place
        digest = self._look_at(place).digest
        if isinstance(place, str):
            return digest, partial(self._content, place, digest)
        return digest, place

    def start(self, place: Content | str) -> bytes:
        """The first bytes of what has been hashed."""
        if isinstance(place, bytes):
            return place[:START_BYTES]
        return self._look_at(place).start

    def size(self, place: Content | str) -> int:
        if isinstance(place, bytes):
            return len(place)
        return self._look_at(place).size

    def derive(self, name: str, sources: list[Path | str], work_out: Callable[[], Fact]) -> Fact:
        """A small fact that follows from these contents alone, in types that msgpack keeps.

        It is remembered with the first source, so that later runs need not read any of them.
        """
        digests = [self._look_at(source).digest for source in sources]
        fact_key = blake3(name.encode() + b"".join(digests)).digest(16)
        key = source_key(sources[0])
        seen = self.seen[key]
        known = self._known.get(key)
        facts = dict(seen.derived or {})
        if known and known.derived and known.digest == seen.digest:
            facts |= known.derived
        if fact_key not in facts:
            facts[fact_key] = work_out()
        self.seen[key] = seen._replace(derived=facts)
        fact: Fact = facts[fact_key]
        return fact

    def find(self, search: Search, place: Content | str) -> list[Any]:
        """A file or a URL is searched once, ever; a cell once in its split."""

        def search_in(content: Content) -> list[Any]:
            return self._reader.searcher.find(search, content, self._reader.limits)

        if isinstance(place, bytes):
            key = (search, digest_of(place))
            if key not in self._found_in_cells:
                self._found_in_cells[key] = search_in(place)
            return self._found_in_cells[key]
        digest, content = self.hash(place)
        if isinstance(place, str) and self._spool and self._spool.file(digest).exists():
            content = self._spool.file(digest)
        return self.derive(repr(search), [place], lambda: search_in(loaded(content)))

    def check_size(self, size: int) -> None:
        check_size(size, self._reader.limits)

    def finish(self) -> None:
        """Waits for URLs that were prefetched but never hashed, which may write to the spool."""
        for key in list(self._checks):
            self._outcome(key)

    def _look_at(self, place: Path | str) -> Seen:
        key = source_key(place)
        seen = self.seen.get(key)
        if seen is None:
            if isinstance(place, str):
                seen = self._trusted_seen(key) or self._look_at_url(key, place)
                check_download_size(seen.size, self._reader.fetch, self._reader.limits)
                if self._spool:
                    self._reader.downloads().copy_to(self._spool, seen)
            else:
                seen = self._trusted_seen(key) or self._look_at_file(key, place)
                self.check_size(seen.size)
            self.seen[key] = seen
        return seen

    def _trusted_seen(self, key: bytes) -> Seen | None:
        if key in self._trusted:
            return self._known.get(key)
        return None

    def _look_at_file(self, key: bytes, file: Path) -> Seen:
        known = self._known.get(key)
        if known and known.stamp and known.stamp == stamp_now(key):
            return known
        seen, bytes_read = self._reader.files.hash(key, file)
        self.bytes_read += bytes_read
        return seen

    def _look_at_url(self, key: bytes, url: str) -> Seen:
        if key not in self._checks:
            self.prefetch([url])
        outcome = self._outcome(key)
        if not isinstance(outcome, Failure):
            return outcome
        known = self._known.get(key)
        if outcome.is_lasting or known is None:
            raise RowError(outcome.cause)
        check_download_size(known.size, self._reader.fetch, self._reader.limits)
        self.unchecked.add(key)
        return known

    def _outcome(self, key: bytes) -> Seen | Failure:
        if key in self._checks:
            self._outcomes[key], bytes_read = self._checks.pop(key)()
            self.bytes_read += bytes_read
        return self._outcomes[key]

    def _content(self, url: str, digest: Digest) -> bytes:
        if self._spool:
            with suppress(FileNotFoundError):
                return self._spool.file(digest).read_bytes()
        content = self._reader.download([url])[url]
        if isinstance(content, RowError):
            raise content
        self.bytes_read += len(content)
        check_unchanged(content, digest, self._reader.limits)
        return content
