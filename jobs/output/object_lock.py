"""A lock for object stores, which have none: a file that its holder rewrites every few seconds."""

import json
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from mmbatch.models.errors import JobError, RunError

BEAT_SECONDS = 3.0
SILENT_BEATS = 4
POLLS_PER_BEAT = 4


class ObjectLock:
    """No clocks are compared: a lock file that stays unchanged for a few beats is a dead run's.

    A holder that was only slow, or lost a race for the file, finds out before its next write.
    """

    def __init__(self, filesystem: Any, path: str, output: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._output = output
        self._holder = uuid.uuid4().hex
        self._released = threading.Event()
        self._refuse_if_in_use()
        self._write(beats=0)
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def confirm(self) -> None:
        if not self._is_ours():
            raise RunError(f"Another run has taken over {self._output}.")

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(Exception):  # left behind, it costs the next run a short wait
            if self._is_ours():
                self._filesystem.rm_file(self._path)

    def _refuse_if_in_use(self) -> None:
        first_seen = self._read()
        if not first_seen:
            return
        for _ in range(SILENT_BEATS * POLLS_PER_BEAT):
            time.sleep(BEAT_SECONDS / POLLS_PER_BEAT)
            content = self._read()
            if content is None:
                return
            if content != first_seen:
                raise JobError(f"Another run is writing to {self._output}. Wait for it to end.")

    def _beat(self) -> None:
        beats = 0
        while not self._released.wait(BEAT_SECONDS):
            with suppress(Exception):  # a store that stays away fails the next commit
                if not self._is_ours():
                    return
                beats += 1
                self._write(beats)

    def _is_ours(self) -> bool:
        return self._holder.encode() in (self._read() or b"")

    def _read(self) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(self._path))
        except FileNotFoundError:
            return None

    def _write(self, beats: int) -> None:
        content = json.dumps({"holder": self._holder, "beats": beats})
        self._filesystem.pipe_file(self._path, content.encode())
