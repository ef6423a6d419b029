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


class ObjectLock:
    """No clocks are compared: a lease that stays unchanged for a few beats is a dead run's.

    A holder that was only slow, or lost a race for the file, finds out before its next write.
    """

    def __init__(self, filesystem: Any, path: str, output: str) -> None:
        self._filesystem, self._path, self._output = filesystem, path, output
        self._holder, self._released = uuid.uuid4().hex, threading.Event()
        found = self._read()
        for _ in range(4 * SILENT_BEATS if found else 0):
            time.sleep(BEAT_SECONDS / 4)
            if (now := self._read()) is None:
                break
            if now != found:
                raise JobError(f"Another run is writing to {output}. Wait for it to end.")
        self._write(0)
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()

    def confirm(self) -> None:
        if not self._is_ours():
            raise RunError(f"Another run has taken over {self._output}.")

    def release(self) -> None:
        self._released.set()
        self._beating.join()
        with suppress(Exception):  # left behind, it costs the next run a short wait
            if self._is_ours():
                self._filesystem.rm_file(self._path)

    def _beat(self) -> None:
        beats = 0
        while not self._released.wait(BEAT_SECONDS):
            with suppress(Exception):  # a store that stays away fails the next commit
                if not self._is_ours():
                    return
                self._write(beats := beats + 1)

    def _is_ours(self) -> bool:
        return self._holder.encode() in (self._read() or b"")

    def _read(self) -> bytes | None:
        try:
            return bytes(self._filesystem.cat_file(self._path))
        except FileNotFoundError:
            return None

    def _write(self, beats: int) -> None:
        self._filesystem.pipe_file(
            self._path, json.dumps({"holder": self._holder, "beats": beats}).encode()
        )
