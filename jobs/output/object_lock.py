"""A lock for object stores, which have none: a file that its holder rewrites every few seconds."""

import json
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from mmbatch.models.errors import JobError

BEAT_SECONDS = 3.0
SILENT_BEATS = 4
POLLS_PER_BEAT = 4


class ObjectLock:
    """No clocks are compared: a lock file that stays unchanged for a few beats is a dead run's.

    A holder that was only slow, or lost a race for the file, finds out before its next write.
    A beat may put back a lease that was just deleted, so a second file is written only once.
    """

    def __init__(self, filesystem: Any, folder: str, output: str) -> None:
        self._filesystem = filesystem
        self._lease = f"{folder}/lease"
        self._claim = f"{folder}/claim"
        self._output = output
        self._holder = uuid.uuid4().hex
        self._released = threading.Event()
        self._refuse_if_in_use()
        self._write(self._lease, beats=0)
        self._write(self._claim, beats=0)
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def is_ours(self) -> bool:
        return self._is_named_in(self._claim) and self._is_named_in(self._lease)

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(Exception):  # left behind, it costs the next run a short wait
            if self.is_ours():
                self._filesystem.rm_file(self._claim)
                self._filesystem.rm_file(self._lease)

    def _refuse_if_in_use(self) -> None:
        first_seen = self._read(self._lease)
        if not first_seen:
            return
        for _ in range(SILENT_BEATS * POLLS_PER_BEAT):
            time.sleep(BEAT_SECONDS / POLLS_PER_BEAT)
            content = self._read(self._lease)
            if content is None:
                return
            if content != first_seen:
                raise JobError(f"Another run is writing to {self._output}. Wait for it to end.")

    def _beat(self) -> None:
        beats = 0
        while not self._released.wait(BEAT_SECONDS):
            with suppress(Exception):  # a store that stays away fails the next commit
                if not self.is_ours():
                    return
                beats += 1
                self._write(self._lease, beats)

    def _is_named_in(self, path: str) -> bool:
        return self._holder.encode() in (self._read(path) or b"")

    def _read(self, path: str) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(path))
        except FileNotFoundError:
            return None

    def _write(self, path: str, beats: int) -> None:
        content = json.dumps({"holder": self._holder, "beats": beats})
        self._filesystem.pipe_file(path, content.encode())
