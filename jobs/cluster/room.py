"""How many decode workers this host has room for, within a container's limits."""

from contextlib import suppress

import psutil

from mmbatch.pipeline.host.limits import free_memory
from mmbatch.pipeline.host.topology import current_topology
from mmbatch.pipeline.protocol import SHIPMENT_BYTES

LEAST_WORKER_BYTES = 512 << 20


def spare_cores(replicas: int) -> int:
    """The driver needs one, and so does each replica."""
    return max(0, current_topology().usable_cpus - replicas - 1)


def more_decoders_in_memory(supervisor_pid: int) -> int:
    """How many more like the largest would fit in half of the memory that is left."""
    largest = LEAST_WORKER_BYTES
    with suppress(psutil.Error):  # a process may end at any time
        for worker in psutil.Process(supervisor_pid).children():
            if worker.name() == "mmbatch-decode":
                largest = max(largest, sum(map(_own_bytes, [worker, *worker.children()])))
    return free_memory() // 2 // (largest + 2 * SHIPMENT_BYTES)


def _own_bytes(process: psutil.Process) -> int:
    """Without mapped files, such as the store, which the system can drop."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
