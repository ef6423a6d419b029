"""A lock for object stores, which have none: a file that its holder rewrites every few seconds."""

import json
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmbatch.jobs.output.files import names_in
from mmbatch.jobs.output.lock import TURNS, in_use, in_use_with_other_shards
from mmbatch.jobs.output.names import owner_of, stem_of, tagged
from mmbatch.jobs.spec.shard import WHOLE, Shard

BEAT_SECONDS = 3.0
SILENT_BEATS = 4
POLLS_PER_BEAT = 4
FIRST_PAUSE_SECONDS = 0.05


class ObjectLock:
    """No clocks are compared: a lock file that stays unchanged for a few beats is a dead run's.

    A holder that was only slow, or lost a race for the file, finds out before its next write.
    A beat may put back a lease that was just deleted, so a second file is written only once.

    Each shard has a lease of its own. Together they also keep the *common* lease beating, which
    is that of a run without `shard`. It names their N, and so keeps every other N out.
    """

    def __init__(self, filesystem: Any, folder: str, shard: Shard, output: str) -> None:
        self._filesystem = filesystem
        self._folder = folder
        self._shard = shard
        self._lease = self._path("lease", shard)
        self._claim = self._path("claim", shard)
        self._common = self._path("lease", WHOLE)
        self._holder = uuid.uuid4().hex
        self._released = threading.Event()
        self._watched: dict[Shard, tuple[bytes, float]] = {}  # each lease, and since when
        if self.is_alive(shard):
            raise in_use(output, shard)
        if shard != WHOLE:
            if self._common_is_taken():
                raise in_use_with_other_shards(output)
            self._write(self._common, beats=0)
        self._write(self._lease, beats=0)
        self._write(self._claim, beats=0)
        self._clear_up()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def is_ours(self) -> bool:
        if not (self._is_named_in(self._claim) and self._is_named_in(self._lease)):
            return False
        return self._shard == WHOLE or self._admits_us(self._read(self._common))

    def is_alive(self, sibling: Shard) -> bool:
        return self._next_content(self._path("lease", sibling)) is not None

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Of two shards that raise a flag and then look, at least one sees the other's."""
        flag = self._path(f"{TURNS}/{name}", self._shard)
        longest_pause = FIRST_PAUSE_SECONDS
        try:
            while not self._try_turn(name, flag):
                time.sleep(random.uniform(0, longest_pause))
                longest_pause = min(2 * longest_pause, BEAT_SECONDS)
            yield
        finally:
            self._remove(flag)

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(Exception):  # left behind, it costs the next run a short wait
            if self.is_ours():
                self._remove(self._claim)
                self._remove(self._lease)
                if self._shard != WHOLE and not self._siblings_have_leases():
                    self._remove(self._common)

    def _try_turn(self, name: str, flag: str) -> bool:
        rivals = self._rivals(name)
        if not rivals:
            self._filesystem.pipe_file(flag, b"")
            if not self._rivals(name):
                return True
            self._remove(flag)
        for rival in rivals:
            if self._has_gone_silent(rival):
                for stem in ("claim", "lease", f"{TURNS}/{name}"):
                    self._remove(self._path(stem, rival))
        return False

    def _rivals(self, name: str) -> list[Shard]:
        flags = names_in(self._filesystem, f"{self._folder}/{TURNS}")
        owners = [owner_of(flag) for flag in flags if stem_of(flag) == name]
        return [owner for owner in owners if owner != self._shard]

    def _has_gone_silent(self, sibling: Shard) -> bool:
        content = self._read(self._path("lease", sibling))
        if content is None:
            return True
        if sibling not in self._watched or self._watched[sibling][0] != content:
            self._watched[sibling] = (content, time.monotonic())
        return time.monotonic() - self._watched[sibling][1] > SILENT_BEATS * BEAT_SECONDS

    def _common_is_taken(self) -> bool:
        if self._admits_us(self._read(self._common)):
            return False
        return not self._admits_us(self._next_content(self._common))

    def _admits_us(self, common: bytes | None) -> bool:
        """The last sibling to end removes the common lease, perhaps just as this shard starts."""
        return common is None or f'"shards": {self._shard.total},'.encode() in common

    def _next_content(self, lease: str) -> bytes | None:
        """None if the lease is not there, goes, or stays silent."""
        first_seen = self._read(lease)
        if not first_seen:
            return None
        for _ in range(SILENT_BEATS * POLLS_PER_BEAT):
            time.sleep(BEAT_SECONDS / POLLS_PER_BEAT)
            content = self._read(lease)
            if content != first_seen:
                return content
        return None

    def _clear_up(self) -> None:
        """A run of another N that was only slow loses its files, and so writes no more."""
        for name in names_in(self._filesystem, self._folder):
            is_former = owner_of(name).total != self._shard.total
            if is_former and stem_of(name) in ("lease", "claim") and name != "lease":
                self._remove(f"{self._folder}/{name}")
        for flag in names_in(self._filesystem, f"{self._folder}/{TURNS}"):
            owner = owner_of(flag)
            if owner == self._shard or owner.total != self._shard.total:
                self._remove(f"{self._folder}/{TURNS}/{flag}")

    def _siblings_have_leases(self) -> bool:
        return any(name.startswith("lease.") for name in names_in(self._filesystem, self._folder))

    def _beat(self) -> None:
        beats = 0
        last_common = None
        while not self._released.wait(BEAT_SECONDS):
            with suppress(Exception):  # a store that stays away fails the next commit
                if not self.is_ours():
                    return
                beats += 1
                self._write(self._lease, beats)
                if self._shard != WHOLE:
                    last_common = self._beat_in_common(last_common, beats)

    def _beat_in_common(self, last_seen: bytes | None, beats: int) -> bytes:
        """Only if no sibling has done so, since stores limit the writes to one object."""
        content = self._read(self._common)
        if content is None or content == last_seen:
            return self._write(self._common, beats)
        return content

    def _is_named_in(self, path: str) -> bool:
        return self._holder.encode() in (self._read(path) or b"")

    def _path(self, stem: str, shard: Shard) -> str:
        return f"{self._folder}/{tagged(stem, shard)}"

    def _read(self, path: str) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(path))
        except FileNotFoundError:
            return None

    def _write(self, path: str, beats: int) -> bytes:
        lease = {"holder": self._holder, "shards": self._shard.total, "beats": beats}
        content = json.dumps(lease).encode()
        self._filesystem.pipe_file(path, content)
        return content

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(path)
