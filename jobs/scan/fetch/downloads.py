"""Hashes what URLs hold, each only once in a process, and downloads them for decoding."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

from blake3 import blake3

from mmbatch.jobs.scan.fetch.http import HttpClient, is_http
from mmbatch.jobs.scan.fetch.object_stores import open_object
from mmbatch.jobs.scan.fetch.outcomes import Body, Failure, Redirect, check_download_size, too_slow
from mmbatch.jobs.scan.fetch.scheduler import Fetch, FetchScheduler
from mmbatch.jobs.scan.recent import Recent
from mmbatch.jobs.scan.spool import Spool
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import START_BYTES
from mmbatch.pipeline.settings import Limits

REMEMBERED_URLS = 50_000
UNREACHABLE_SECONDS = 60.0  # then a later row may try such a URL again

Hashed = tuple[Seen, int]
"""With the number of bytes that were downloaded."""

Check = Callable[[], tuple[Seen | Failure, int]]
"""Waits for a URL's outcome. Its bytes count only for the caller that started the download."""


class Downloads:
    """Threads may share it."""

    def __init__(self, settings: FetchSettings, limits: Limits) -> None:
        self._settings = settings
        self._limits = limits
        self._http = HttpClient(settings)
        self._scheduler = FetchScheduler(settings, self._probe)
        self._lock = threading.Lock()
        self._running: dict[bytes, Fetch[Hashed]] = {}
        # Each outcome has the time until which it holds.
        self._outcomes: Recent[bytes, tuple[Seen | Failure, float]] = Recent(REMEMBERED_URLS)
        self._spooled: Recent[Digest, Path] = Recent(REMEMBERED_URLS)
        self._is_closed = False

    def start(
        self, urls: Mapping[bytes, str], known: Mapping[bytes, Seen], spool: Spool | None
    ) -> dict[bytes, Check]:
        """Starts to hash these URLs, which are given by their keys."""
        checks: dict[bytes, Check] = {}
        started = []
        with self._lock:
            for key, url in urls.items():
                outcome, holds_until = self._outcomes.get(key) or (None, 0.0)
                if outcome and time.monotonic() < holds_until:
                    checks[key] = partial(_remembered, outcome)
                elif key in self._running:
                    checks[key] = partial(self._wait, self._running[key], is_own=False)
                else:
                    fetch = Fetch(url, partial(self._hash, known.get(key), spool))
                    fetch.outcome.add_done_callback(partial(self._remember, key))
                    self._running[key] = fetch
                    started.append(fetch)
                    checks[key] = partial(self._wait, fetch, is_own=True)
        self._scheduler.submit(started)
        return checks

    def contents(self, urls: list[str]) -> dict[str, bytes | RowError]:
        """These go ahead of the scan's URLs, since the model waits for them."""
        fetches = [Fetch(url, self._read) for url in urls]
        self._scheduler.submit(fetches, is_urgent=True)
        contents: dict[str, bytes | RowError] = {}
        for fetch in fetches:
            outcome = self._scheduler.wait(fetch)
            if isinstance(outcome, Failure):
                contents[fetch.url] = RowError(outcome.cause)
            else:
                contents[fetch.url] = outcome
        return contents

    def copy_to(self, spool: Spool, seen: Seen) -> None:
        """Content that was downloaded for one split must be at hand for the others too."""
        with self._lock:
            file = self._spooled.get(seen.digest)
        if file:
            spool.link(seen.digest, seen.size, file)

    def share_hosts(self, processes: int) -> None:
        self._scheduler.share_hosts(processes)

    def close(self) -> None:
        self._is_closed = True
        self._scheduler.close()
        self._http.close()

    def _wait(self, fetch: Fetch[Hashed], is_own: bool) -> tuple[Seen | Failure, int]:
        outcome = self._scheduler.wait(fetch)
        if isinstance(outcome, Failure):
            return outcome, 0
        seen, bytes_read = outcome
        return seen, bytes_read if is_own else 0

    def _remember(self, key: bytes, finished: Future[Hashed | Failure]) -> None:
        with self._lock:
            del self._running[key]
            if finished.cancelled():
                return
            outcome = finished.result()
            if not isinstance(outcome, Failure):
                self._outcomes.put(key, (outcome[0], math.inf))
            elif outcome.is_lasting:
                self._outcomes.put(key, (outcome, math.inf))
            else:
                self._outcomes.put(key, (outcome, time.monotonic() + UNREACHABLE_SECONDS))

    def _hash(
        self, known: Seen | None, spool: Spool | None, url: str, deadline: float
    ) -> Hashed | Redirect:
        with self._open(url, known) as reply, ExitStack() as stack:
            if isinstance(reply, Redirect):
                return reply
            if isinstance(reply, Seen):
                return reply, 0
            writer = stack.enter_context(spool.writer()) if spool else None
            hasher = blake3()
            size = 0
            start = b""
            for piece in self._within_limits(reply, deadline):
                start += piece[: START_BYTES - len(start)]
                size += len(piece)
                hasher.update(piece)
                if writer:
                    writer.write(piece)
            digest = Digest(hasher.digest())
            if spool and writer and writer.keep(digest):
                with self._lock:
                    self._spooled.put(digest, spool.file(digest))
            return Seen(digest, size, start, derived=None, stamp=reply.stamp), size

    def _read(self, url: str, deadline: float) -> bytes | Redirect:
        with self._open(url, known=None) as reply:
            if isinstance(reply, Redirect):
                return reply
            assert isinstance(reply, Body)
            return b"".join(self._within_limits(reply, deadline))

    def _probe(self, url: str, deadline: float) -> None:
        with self._open(url, known=None):
            pass

    def _open(self, url: str, known: Seen | None) -> AbstractContextManager[Body | Seen | Redirect]:
        """Gives `known` back if the URL still holds that."""
        if is_http(url):
            return self._http.open(url, known)
        return open_object(url, known, self._settings)

    def _within_limits(self, body: Body, deadline: float) -> Iterator[bytes]:
        size = 0
        for piece in body.pieces:
            if self._is_closed:
                raise CancelledError
            if time.monotonic() > deadline:
                raise too_slow(self._settings)
            size += len(piece)
            check_download_size(max(size, body.stated_size or 0), self._settings, self._limits)
            yield piece
        check_download_size(size, self._settings, self._limits)


def _remembered(outcome: Seen | Failure) -> tuple[Seen | Failure, int]:
    return outcome, 0
