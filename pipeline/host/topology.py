"""The cores that this process may use, and which of them share memory or a cache."""

import functools
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from mmbatch.pipeline.host import limits


class Core(NamedTuple):
    node: int  # its NUMA node
    cache: int  # the first CPU of those that share its level 3 cache
    cpus: tuple[int, ...]  # its hyperthreads that are in the affinity mask


class Topology(NamedTuple):
    cores: tuple[Core, ...]  # sorted, so that those of a node or a cache are neighbours
    usable_cpus: int  # those in the mask, with hyperthreads, or the quota if that is less
    host_cores: int  # also those outside the mask

    @property
    def threads(self) -> int:
        """For a model that has all of it."""
        return min(self.usable_cpus, self.host_cores)


def cpus_of(cores: tuple[Core, ...]) -> frozenset[int]:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def current_topology() -> Topology:
    if hasattr(os, "sched_getaffinity"):
        mask = frozenset(os.sched_getaffinity(0))
    else:
        mask = frozenset(range(psutil.cpu_count(logical=False) or 1))
    return Topology(
        _read_cores(limits.ROOT / "sys/devices/system/cpu", mask),
        usable_cpus=min(len(mask), limits.quota_cpus() or len(mask)),
        host_cores=psutil.cpu_count(logical=False) or len(mask),
    )


@functools.cache
def _read_cores(sysfs: Path, mask: frozenset[int]) -> tuple[Core, ...]:
    """Where sysfs is silent, each CPU is a core, and all share a node and a cache."""
    siblings = defaultdict(list)
    for cpu in sorted(mask):
        file = sysfs / f"cpu{cpu}/topology/thread_siblings_list"
        siblings[limits.read_text(file) or str(cpu)].append(cpu)
    cores = []
    for cpus in siblings.values():
        folder = sysfs / f"cpu{cpus[0]}"
        cores.append(Core(_node(folder), _cache(folder), tuple(cpus)))
    return tuple(sorted(cores))


def _node(cpu: Path) -> int:
    for link in cpu.glob("node[0-9]*"):
        return int(link.name.removeprefix("node"))
    return 0


def _cache(cpu: Path) -> int:
    for cache in cpu.glob("cache/index*"):
        if limits.read_text(cache / "level") == "3":
            sharers = limits.read_text(cache / "shared_cpu_list")  # such as 8-15,104-111
            return int(sharers.replace("-", ",").partition(",")[0] or 0)
    return 0
