"""Tells without reading a file whether it is still what was hashed."""

import os
import time
from typing import NamedTuple

from mmbatch.pipeline.keys import Digest

FINE_GRAIN_NS = 20_000_000  # Linux stamps files by its timer tick, and exFAT to 10 ms
COARSE_GRAIN_NS = 2_000_000_000  # FAT's


class Seen(NamedTuple):
    """What a file or a URL held when it was last read."""

    digest: Digest
    size: int
    start: bytes  # its first bytes
    stamp: str | None  # changes whenever the content does; None if nothing can be trusted to


def stamp_of(status: os.stat_result) -> str:
    """Tools can set a file's time of modification back, but not its time of change."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def settled_stamp(status: os.stat_result) -> str | None:
    """The stamp of a file that is about to be read.

    A second write within the grain of the file's times would leave them as they are. So this
    waits until that grain has passed, and trusts no file whose time lies further ahead.
    """
    grain = FINE_GRAIN_NS if status.st_ctime_ns % 1_000_000_000 else COARSE_GRAIN_NS
    age = time.time_ns() - status.st_ctime_ns
    if age < -grain:
        return None
    if age < grain:
        time.sleep((grain - age) / 1e9)
    return stamp_of(status)


def stamp_now(path: str | bytes) -> str | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None


def same_file(stamp: str | None, other: str | None) -> bool:
    """Whether two hosts see one file. Only its size and time of modification are the same there."""
    return bool(stamp and other and stamp.split()[:2] == other.split()[:2])
