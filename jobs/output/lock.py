"""Who may write to an output: one run without `shard`, or one run of each shard of one N."""

import fcntl
import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from mmbatch.jobs.output.names import owner_of, tagged
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.models.errors import JobError

TURNS = "turns"
"""The subfolder for the short locks that siblings take in turn."""


class Lock(Protocol):
    def is_ours(self) -> bool: ...

    def is_alive(self, sibling: Shard) -> bool: ...

    def turn(self, name: str) -> AbstractContextManager[object]:
        """Waits until no sibling has a turn of that name. A dead shard's turn is over."""

    def release(self) -> None: ...


def in_use(output: object, shard: Shard = WHOLE) -> JobError:
    which = "" if shard == WHOLE else f" of shard {shard}"
    return JobError(f"Another run{which} is writing to {output}. Wait for it to end.")


def in_use_with_other_shards(output: object) -> JobError:
    return JobError(
        f"Another run is writing to {output}, with another number of shards. Wait for it to end."
    )


class DiskLock:
    """It dies with its process, so a killed run leaves none behind.

    A run without `shard` holds the file `lock` alone, as the first release does. Shards share
    that file, and each holds one of its own.
    """

    def __init__(self, folder: Path, shard: Shard, output: Path) -> None:
        self._folder = folder
        self._files: dict[Path, os.stat_result] = {}
        with ExitStack() as held:
            if shard == WHOLE:
                self._take(shard, held, output)
                self._clear_other_totals(shard, output)
            else:
                self._share(held, output)
                with self.turn("locks"):
                    self._clear_other_totals(shard, output)
                    self._take(shard, held, output)
            self._held = held.pop_all()

    def is_ours(self) -> bool:
        """A lock is on a file and not on its name, under which a later run makes another."""
        try:
            return all(os.path.samestat(was, path.stat()) for path, was in self._files.items())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_alive(self, sibling: Shard) -> bool:
        with self.turn("locks"):  # a look holds the lock, which would refuse a run that starts
            return _is_held(self._folder / tagged("lock", sibling))

    def turn(self, name: str) -> AbstractContextManager[object]:
        (self._folder / TURNS).mkdir(exist_ok=True)
        return FileLock(self._folder / TURNS / name)

    def release(self) -> None:
        self._held.close()

    def _take(self, shard: Shard, held: ExitStack, output: Path) -> None:
        path = self._folder / tagged("lock", shard)
        try:
            held.enter_context(FileLock(path, blocking=False))
        except Timeout:
            raise in_use(output, shard) from None
        self._files[path] = path.stat()

    def _share(self, held: ExitStack, output: Path) -> None:
        path = self._folder / "lock"
        file = held.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # filelock has no shared form
        except BlockingIOError:
            raise in_use_with_other_shards(output) from None
        held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough after a fork
        self._files[path] = os.fstat(file.fileno())

    def _clear_other_totals(self, shard: Shard, output: Path) -> None:
        for path in list(self._folder.glob("lock.*-of-*")):
            if owner_of(path.name).total != shard.total:
                if _is_held(path):
                    raise in_use_with_other_shards(output)
                path.unlink(missing_ok=True)


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
