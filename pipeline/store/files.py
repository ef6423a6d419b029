"""The store's files: where they may lie, who has them open, and whether they are whole."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mmbatch.models.errors import JobError
from mmbatch.pipeline.keys import hash_fields

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
NETWORK_FILESYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "afpfs", "lustre", "gpfs", "ceph", "glusterfs", "beegfs"),
    *("wekafs", "panfs", "sshfs", "s3fs", "gcsfuse", "rclone", "mountpoint-s3", "juicefs"),
)


class StoreFiles:
    """Until it is closed it holds a shared lock, by which other processes see the store in use."""

    def __init__(self, folder: Path) -> None:
        _refuse_network_mount(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.data = folder / "data.mdb"
        self.identity = _identity(folder)
        self._users_lock = (folder / "users.lock").open("a")
        fcntl.flock(self._users_lock, fcntl.LOCK_SH)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Held while the LMDB is opened or replaced, so that its two files stay a pair."""
        with (self.folder / "opening.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """True, and keeps others out meanwhile, if no other process has the store open."""
        try:
            try:
                fcntl.flock(self._users_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True
        finally:
            fcntl.flock(self._users_lock, fcntl.LOCK_SH)

    def discard(self) -> None:
        """A process that has the old files open goes on with them, unharmed."""
        for name in ("data.mdb", "lock.mdb"):
            (self.folder / name).unlink(missing_ok=True)

    def extend(self, size: int) -> None:
        """LMDB may leave its last free pages unwritten, which would look like a truncation."""
        written = self.data.stat().st_size
        if written < size and hasattr(os, "posix_fallocate"):
            with self.data.open("r+b") as file:
                os.posix_fallocate(file.fileno(), written, size - written)

    def close(self) -> None:
        self._users_lock.close()


def _identity(folder: Path) -> bytes:
    """Containers that mount one folder agree on it. Copies, as in a disk image, differ."""
    host = BOOT_ID.read_text() if BOOT_ID.exists() else socket.gethostname()
    status = folder.stat()
    return hash_fields(host, str(status.st_dev), str(status.st_ino))


def _refuse_network_mount(folder: Path) -> None:
    partitions = psutil.disk_partitions(all=True)
    mounts = [mount for mount in partitions if folder.is_relative_to(mount.mountpoint)]
    # The deepest one holds the folder. Of two at the same point, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and mount.fstype.removeprefix("fuse.").startswith(NETWORK_FILESYSTEMS):
        raise JobError(
            f"The store {folder} is on a network filesystem ({mount.fstype}), where LMDB's locks "
            "and memory maps are unsafe. Pass --store with a folder on a local disk."
        )
