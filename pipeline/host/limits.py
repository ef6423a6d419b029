"""A container's limits on CPU time and memory, from cgroup v1 or v2.

A limit may be on any ancestor of the process's group, as under Slurm and systemd. Dask's
`CPU_COUNT` and `MEMORY_LIMIT` each read one group, and torch reads none.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")


def quota_cpus() -> int | None:
    """The CPU quota, or None. It is rounded up, so that threads can use all of it."""
    quotas = []
    for group in _groups("cpu"):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        if not quota:
            quota = read_text(group / "cpu.cfs_quota_us")
            period = read_text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # no limit is "max" or -1
            quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def free_memory() -> int:
    """In bytes, on the host and in the container. Cached files count as free."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = read_text(group / name)
            if limit.isdigit():
                free = min(free, int(limit) - _held_bytes(group))
    return max(free, 0)


def read_text(file: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _held_bytes(group: Path) -> int:
    counts = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
    names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")  # v1, v2
    return sum(int(counts.get(name, 0)) for name in names)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, as far as they are mounted."""
    own = {}  # by the type of the filesystem
    for line in read_text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)
    for line in read_text(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        options = filesystem.rpartition(" ")[2].split(",")
        if kind not in own or (kind == "cgroup" and controller not in options):
            continue
        top_group, mount_point = mount.split()[3:5]
        below = PurePosixPath()
        if own[kind].is_relative_to(top_group):  # a container may see only its own subtree
            below = own[kind].relative_to(top_group)
        for group in (below, *below.parents):
            yield ROOT / mount_point.lstrip("/") / group
