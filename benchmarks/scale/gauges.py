"""What /proc shows of running processes. Each gauge is sampled while they run."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.scale.processes import Host, Process


def _proc_number(pid: int, file: str, name: str) -> int:
    """0 once the process has ended."""
    with suppress(OSError):
        found = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)
        if found:
            return int(found[1])
    return 0


class PeakMemory:
    """The kernel's own note of the most that each process had resident."""

    def __init__(self, processes: list[Process]) -> None:
        self.mib = dict.fromkeys(processes, 0.0)

    def sample(self) -> None:
        for process, peak in self.mib.items():
            self.mib[process] = max(peak, _proc_number(process.pid, "status", "VmHWM") / 1024)


class TemporaryDisk:
    """The most that a host's temporary folder held, with deleted files that are still open."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.peak = 0
        self.deleted_at_peak = 0

    def sample(self) -> None:
        files = {}  # by inode
        for path in self._open_files() + self._named_files():
            with suppress(OSError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    files[status.st_dev, status.st_ino] = status
        size = sum(status.st_blocks * 512 for status in files.values())
        if size > self.peak:
            self.peak = size
            deleted = [status for status in files.values() if not status.st_nlink]
            self.deleted_at_peak = sum(status.st_blocks * 512 for status in deleted)

    def _named_files(self) -> list[str]:
        paths = []
        for folder, _, names in os.walk(self._host.temporary):
            paths += [os.path.join(folder, name) for name in names]
        return paths

    def _open_files(self) -> list[str]:
        """Those that are deleted, wherever they were."""
        paths = []
        for command in self._host.processes:
            for process in command.family():
                with suppress(OSError, psutil.Error):
                    for link in os.scandir(f"/proc/{process.pid}/fd"):
                        with suppress(OSError):
                            if os.readlink(link).endswith(" (deleted)"):
                                paths.append(link.path)
        return paths
