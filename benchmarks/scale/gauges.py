"""What /proc and `ss` show of running processes. Each gauge is sampled while they run."""

import os
import re
import stat
import subprocess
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


class FileReads:
    """The bytes that a command's processes read from files and pipes."""

    def __init__(self, command: Process) -> None:
        self._command = command
        self._by_process: dict[int, int] = {}

    @property
    def total(self) -> int:
        """A child that has ended counts again with the parent that waited for it."""
        return sum(self._by_process.values())

    def sample(self) -> None:
        for process in self._command.family():
            read = _proc_number(process.pid, "io", "rchar")
            self._by_process[process.pid] = max(read, self._by_process.get(process.pid, 0))


class Traffic:
    """The bytes that one process reads, writes, sends and receives."""

    def __init__(self, process: Process, inputs: list[Path]) -> None:
        """It also notes which `inputs` the process maps, since no counter shows such reads."""
        self._pid = process.pid
        self._inputs = inputs
        self.mapped: set[Path] = set()
        self.file_bytes = 0
        self._sockets: dict[str, int] = {}  # by inode

    @property
    def socket_bytes(self) -> int:
        return sum(self._sockets.values())

    def sample(self) -> None:
        now = sum(_proc_number(self._pid, "io", name) for name in ("rchar", "wchar"))
        self.file_bytes = max(self.file_bytes, now)
        maps = Path(f"/proc/{self._pid}/maps").read_text()
        self.mapped.update(place for place in self._inputs if str(place) in maps)
        command = ["ss", "--tcp", "--info", "--extended", "--processes", "--oneline", "--numeric"]
        for line in subprocess.check_output(command, text=True).splitlines():
            inode = re.search(r"ino:(\d+)", line)
            if inode and f"pid={self._pid}," in line:
                counts = re.findall(r"bytes_(?:acked|received):(\d+)", line)
                self._sockets[inode[1]] = sum(map(int, counts))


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
