"""Divides a host's cores among replicas."""

import math
from itertools import groupby
from typing import NamedTuple

from mmbatch.pipeline.host.topology import Core, Topology, cpus_of

MOST_CORES = 16  # of a replica; with more, each thread has too little to do between two barriers
FEW_CORES = 8  # smaller groups would hold many copies of the weights for little gain
LEAST_NODE_CORES = 4  # a mask may take in a corner of another node


class Share(NamedTuple):
    """One replica's part of the host."""

    threads: int
    cpus: frozenset[int]  # that it may run on


def replicas_for(topology: Topology) -> int:
    """One for each NUMA node, or for each cache or group of cores within it."""
    replicas = 0
    for _, group in groupby(topology.cores, key=lambda core: core.node):
        cores = list(group)
        if len(cores) >= LEAST_NODE_CORES:
            by_cache = min(len({core.cache for core in cores}), len(cores) // FEW_CORES)
            replicas += max(by_cache, math.ceil(len(cores) / MOST_CORES))
    if topology.usable_cpus < len(topology.cores):  # a quota would leave each too few threads
        replicas = min(replicas, topology.usable_cpus // MOST_CORES)
    return max(replicas, math.ceil(min(len(topology.cores), topology.usable_cpus) / MOST_CORES))


def divide(topology: Topology, replicas: int) -> list[Share]:
    """The shares always cover all cores, also under a quota, which only lowers their threads.

    So two jobs or containers on a host can't crowd into one part of it.
    """
    everywhere = cpus_of(topology.cores)
    if replicas == 1:
        return [Share(topology.threads, everywhere)]
    if replicas > len(topology.cores):
        return [Share(1, everywhere)] * replicas
    shares = []
    for part in _split(topology.cores, replicas):
        cpus = cpus_of(part)
        usable = topology.usable_cpus * len(cpus) // len(everywhere)
        shares.append(Share(_threads(min(len(part), usable), usable), cpus))
    return shares


def _threads(cores: int, cpus: int) -> int:
    """A decode worker that took a thread's CPU would hold up all the others. So one is left."""
    if cores >= FEW_CORES and cpus == cores:
        return cores - 1
    return max(cores, 1)


def _split(cores: tuple[Core, ...], parts: int) -> list[tuple[Core, ...]]:
    """Cuts between nodes if it can, or else between caches, and as evenly as those allow."""
    if parts == 1:
        return [cores]

    def parts_before(cut: int) -> float:
        return parts * cut / len(cores)

    def cost(cut: int) -> tuple[bool, bool, float]:
        before, after = cores[cut - 1], cores[cut]
        unevenness = abs(parts_before(cut) - round(parts_before(cut)))
        return before.node == after.node, before[:2] == after[:2], unevenness

    cuts = [cut for cut in range(1, len(cores)) if 0 < round(parts_before(cut)) < parts]
    cut = min(cuts, key=cost)
    first = round(parts_before(cut))
    return _split(cores[:cut], first) + _split(cores[cut:], parts - first)
