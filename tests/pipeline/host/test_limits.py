"""A container's limits, from stand-in files."""

import pytest

from mmbatch.pipeline.host.limits import free_memory, quota_cpus
from tests.support.hosts import GIB, V2_MOUNT

V1_HELD = {"rss": 1, "shmem": 1, "total_rss": 2, "total_shmem": 1}


def v1_mount(controllers, top="/"):
    return f"35 25 0:30 {top} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}"


def test_a_system_without_cgroups_has_no_limit(described):
    described.free_memory(7)
    assert (quota_cpus(), free_memory()) == (None, 7 * GIB)


@pytest.mark.parametrize(
    ("job", "step", "expected"),
    [("max", "max", None), ("max", 105_000, 3), (200_000, "max", 4), (25_000, 400_000, 1)],
)
def test_in_v2_the_least_quota_of_all_ancestors_holds(described, job, step, expected):
    described.write(
        {
            "proc/self/cgroup": "0::/job/step/task",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/job/cpu.max": f"{job} 50000",
            "sys/fs/cgroup/job/step/cpu.max": f"{step} 50000",
            "sys/fs/cgroup/other/cpu.max": "1000 50000",
        }
    )
    assert quota_cpus() == expected


@pytest.mark.parametrize(
    ("controllers", "top", "limited"),
    [
        ("cpu,cpuacct", "/docker/abc", ""),  # a container, which sees only its own group
        ("cpu", "/", "docker/abc"),
        ("cpu,cpuacct", "/", "docker"),
    ],
)
def test_v1_beside_an_unused_v2(described, controllers, top, limited):
    unified = V2_MOUNT.replace("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
    mounts = [v1_mount("cpuset"), v1_mount(controllers, top), unified]
    folder = f"sys/fs/cgroup/{controllers}"
    described.write(
        {
            "proc/self/cgroup": f"4:{controllers}:/docker/abc\n3:cpuset:/elsewhere\n0::/",
            "proc/self/mountinfo": "\n".join(mounts),
            f"{folder}/cpu.cfs_quota_us": -1,
            f"{folder}/cpu.cfs_period_us": 100_000,
            f"{folder}/{limited}/cpu.cfs_quota_us": 250_000,
            f"{folder}/{limited}/cpu.cfs_period_us": 100_000,
        }
    )
    assert quota_cpus() == 3


@pytest.mark.parametrize(
    ("own", "mount", "limit", "held"),
    [
        ("0::/job/step", V2_MOUNT, "job/memory.max", {"anon": 2, "shmem": 1}),
        ("0::/job/step", V2_MOUNT, "job/memory.high", {"anon": 3}),
        ("5:memory:/job", v1_mount("memory"), "memory/job/memory.limit_in_bytes", V1_HELD),
    ],
)
def test_free_memory_is_what_the_limit_leaves(described, own, mount, limit, held):
    lines = [f"{name} {gib * GIB}" for name, gib in (held | {"file": 4}).items()]
    folder = limit.rpartition("/")[0]
    described.write(
        {
            "proc/self/cgroup": own,
            "proc/self/mountinfo": mount,
            f"sys/fs/cgroup/{limit}": 8 * GIB,
            f"sys/fs/cgroup/{folder}/memory.stat": "\n".join(lines),
        }
    )
    described.free_memory(100)
    assert free_memory() == 5 * GIB
    described.free_memory(2)
    assert free_memory() == 2 * GIB
