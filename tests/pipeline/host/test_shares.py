"""How many replicas a machine gets, and which cores each has."""

import pytest

from mmbatch.pipeline.host.shares import divide, replicas_for
from mmbatch.pipeline.host.topology import cpus_of, current_topology

XEON = {"cores": 64, "nodes": 2, "hyperthreads": 2}
EPYC = {"cores": 96, "per_cache": 8}


def cpus(*spans):
    return {cpu for first, last in spans for cpu in range(first, last + 1)}


def default_shares():
    topology = current_topology()
    return divide(topology, replicas_for(topology))


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ({"cores": 2}, [(2, {0, 1})]),
        ({"cores": 16, "hyperthreads": 2}, [(16, cpus((0, 31)))]),
        (XEON, [(16, cpus((n, n + 15), (n + 64, n + 79))) for n in range(0, 64, 16)]),
        # Without hyperthreads, each replica leaves a core to a decode worker.
        (EPYC, [(7, cpus((n, n + 7))) for n in range(0, 96, 8)]),
        ({"cores": 64}, [(15, cpus((n, n + 15))) for n in range(0, 64, 16)]),
        ({"cores": 16, "per_cache": 1}, [(7, cpus((0, 7))), (7, cpus((8, 15)))]),
        (XEON | {"mask": range(26, 44)}, [(6, cpus((26, 31))), (11, cpus((32, 43)))]),
        (XEON | {"mask": range(31, 40)}, [(9, cpus((31, 39)))]),
        (XEON | {"mask": [0, 1, 64, 65]}, [(4, {0, 1, 64, 65})]),
    ],
    ids=["small", "16", "xeon", "epyc", "graviton", "vm", "across", "corner", "siblings"],
)
def test_replicas_follow_the_topology(described, host, expected):
    described.host(**host)
    assert default_shares() == expected


@pytest.mark.parametrize(
    ("host", "quota", "expected"),
    [
        (XEON, 0.5, [(1, 128)]),
        (XEON, 2.5, [(3, 128)]),
        (XEON, 16, [(16, 128)]),
        (XEON, 32, [(15, 64)] * 2),
        (XEON, 100, [(16, 32)] * 4),
        (EPYC, 48, [(15, 32)] * 3),
        ({"cores": 2}, 1.5, [(2, 2)]),
    ],
)
def test_a_quota_lowers_the_threads_and_leaves_all_cpus(described, host, quota, expected):
    described.host(**host)
    described.container(cpus=quota)
    assert [(share.threads, len(share.cpus)) for share in default_shares()] == expected


def test_no_quota_is_passed_and_most_of_it_is_used(described):
    described.host(**EPYC, nodes=2)
    for quota in range(1, 97):
        described.container(cpus=quota)
        assert 0.75 * quota <= sum(share.threads for share in default_shares()) <= quota


def test_a_quota_with_its_own_cpuset_is_pinned(described):
    described.host(**EPYC, mask=range(8, 24))
    described.container(cpus=16)
    assert default_shares() == [(7, cpus((8, 15))), (7, cpus((16, 23)))]


@pytest.mark.parametrize(
    ("host", "replicas", "sizes"),
    [(XEON, 3, [32, 32, 64]), (EPYC, 3, [32] * 3), (EPYC, 5, [16, 16, 16, 24, 24])],
)
def test_fewer_replicas_keep_nodes_and_caches_whole(described, host, replicas, sizes):
    described.host(**host)
    assert sorted(len(share.cpus) for share in divide(current_topology(), replicas)) == sizes


@pytest.mark.parametrize("host", [XEON | {"mask": range(31, 60)}, EPYC | {"mask": range(5, 43)}])
def test_any_number_of_shares_covers_every_core_once(described, host):
    described.host(**host)
    topology = current_topology()
    for replicas in range(1, len(topology.cores) + 1):
        shares = divide(topology, replicas)
        assert len(shares) == replicas
        assert sorted(cpu for share in shares for cpu in share.cpus) == list(host["mask"])
        assert all(1 <= share.threads <= len(share.cpus) for share in shares)
    crowded = divide(topology, len(topology.cores) + 1)
    assert set(crowded) == {(1, cpus_of(topology.cores))}


def test_without_sysfs_each_cpu_is_a_core(described):
    described.host(cores=0, mask=[3, 5])
    assert divide(current_topology(), 2) == [(1, {3}), (1, {5})]
