"""The temporary folders in which a process keeps its splits' downloads."""

import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "mmbatch-spool-"


class SpoolFolders:
    """They lie beside a lock that dies with the process, so a later run can clear them away."""

    def __init__(self) -> None:
        remove_abandoned_spools()
        self._root = Path(tempfile.gettempdir(), f"{PREFIX}{uuid.uuid4().hex}")
        self._lock = _lock_of(self._root)
        self._lock.acquire()
        self._root.mkdir(mode=0o700)

    def folder_of(self, split_number: int) -> Path:
        """It is made when something is written there."""
        return self._root / str(split_number)

    def remove(self, split_number: int) -> None:
        shutil.rmtree(self.folder_of(split_number), ignore_errors=True)

    def close(self) -> None:
        _remove(self._root)
        self._lock.release()


def remove_abandoned_spools() -> None:
    for root in Path(tempfile.gettempdir()).glob(f"{PREFIX}{'?' * 32}"):
        # A lock that is held raises an OSError, and so does another user's.
        with suppress(OSError), _lock_of(root).acquire(blocking=False):
            _remove(root)


def _lock_of(root: Path) -> FileLock:
    return FileLock(root.with_suffix(".lock"), mode=0o600, thread_local=False)


def _remove(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    root.with_suffix(".lock").unlink(missing_ok=True)
