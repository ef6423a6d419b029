"""Stand-ins for sysfs and cgroups, which describe another machine."""

import os
from types import SimpleNamespace

import psutil

from mmbatch.jobs.cluster.threads import OPENMP_BINDINGS
from mmbatch.pipeline.host import limits

GIB = 1 << 30
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


class DescribedHost:
    def __init__(self, root, monkeypatch):
        self.root = root
        self._patch = monkeypatch
        monkeypatch.setattr(limits, "ROOT", root)
        for name in ("OMP_NUM_THREADS", *OPENMP_BINDINGS):
            monkeypatch.delenv(name, raising=False)

    def write(self, files):
        for name, text in files.items():
            file = self.root / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")

    def host(self, cores, nodes=1, per_cache=None, hyperthreads=1, mask=None, free_gib=512):
        """As on x86, CPU `cores + n` is the sibling of CPU n."""
        per_node = cores // nodes
        per_cache = per_cache or per_node
        for cpu in range(cores * hyperthreads):
            core = cpu % cores
            first = core - core % per_cache
            folder = f"sys/devices/system/cpu/cpu{cpu}"
            siblings = ",".join(str(core + cores * n) for n in range(hyperthreads))
            self.write(
                {
                    f"{folder}/topology/thread_siblings_list": siblings,
                    f"{folder}/node{core // per_node}": "",
                    f"{folder}/cache/index2/level": 2,
                    f"{folder}/cache/index2/shared_cpu_list": siblings,
                    f"{folder}/cache/index3/level": 3,
                    f"{folder}/cache/index3/shared_cpu_list": f"{first}-{first + per_cache - 1}",
                }
            )
        allowed = set(mask or range(cores * hyperthreads))
        self._patch.setattr(os, "sched_getaffinity", lambda pid: allowed)
        self._patch.setattr(psutil, "cpu_count", lambda logical: cores)
        self.free_memory(free_gib)

    def free_memory(self, gib):
        self._patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=gib * GIB))

    def container(self, cpus=None, memory_gib=None):
        self.write(
            {
                "proc/self/cgroup": "0::/",
                "proc/self/mountinfo": V2_MOUNT,
                "sys/fs/cgroup/cpu.max": f"{int(cpus * 100_000) if cpus else 'max'} 100000",
                "sys/fs/cgroup/memory.max": memory_gib * GIB if memory_gib else "max",
            }
        )
