"""Tells without reading a file whether it is still what was hashed."""

import os
import time
from typing import Any, NamedTuple

from mmbatch.pipeline.keys import Digest

SECOND_NS = 1_000_000_000
FINE_GRAIN_NS = 20_000_000  # Linux stamps files by its timer tick, and exFAT to 10 ms
COARSE_GRAIN_NS = 2_000_000_000  # FAT's


class Seen(NamedTuple):
    """What a file or a URL held when it was last read."""

    digest: Digest
    size: int
    start: bytes  # its first bytes
    derived: dict[bytes, Any] | None  # see `ItemDigests.derive`
    stamp: str | None  # changes whenever the content does; None if nothing can be trusted to


def stamp_of(status: os.stat_result) -> str:
    """Tools can set a file's time of modification back, but not its time of change."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Stamper:
    """Stamps files that are about to be read. Threads may share it.

    A second write within the grain of a file's times would leave them as they are, so a file gets
    a stamp only once that grain has passed. One short pause settles all files written before it.
    """

    def __init__(self) -> None:
        self._pause_end_ns = 0

    def settled_stamp(self, status: os.stat_result) -> str | None:
        """None for a file that is too fresh, which the next run then reads again."""
        has_fine_times = status.st_ctime_ns % SECOND_NS != 0
        settled_ns = status.st_ctime_ns + (FINE_GRAIN_NS if has_fine_times else COARSE_GRAIN_NS)
        now_ns = time.time_ns()
        if now_ns >= settled_ns:
            return stamp_of(status)
        may_pause = now_ns > self._pause_end_ns + SECOND_NS  # files may be written all the time
        if may_pause and settled_ns <= now_ns + FINE_GRAIN_NS:
            self._pause_end_ns = now_ns + FINE_GRAIN_NS
        pause_end_ns = self._pause_end_ns
        if settled_ns > pause_end_ns:
            return None
        time.sleep(min(pause_end_ns - now_ns, FINE_GRAIN_NS) / SECOND_NS)
        return stamp_of(status)


def stamp_now(path: str | bytes) -> str | None:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None


def same_file(stamp: str | None, other: str | None) -> bool:
    """Whether two hosts see one file. Only its size and time of modification are the same there."""
    return bool(stamp and other and stamp.split()[:2] == other.split()[:2])
