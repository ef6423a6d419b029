"""How many decode workers this host has room for. Dask's figures heed a container's quotas."""

from contextlib import suppress

import psutil
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from mmbatch.pipeline.protocol import SHIPMENT_BYTES

LEAST_WORKER_BYTES = 512 << 20


def spare_cores(replicas: int) -> int:
    """The driver needs one, and so does each replica."""
    return max(0, int(CPU_COUNT) - replicas - 1)


def more_decoders_in_memory(supervisor_pid: int) -> int:
    """How many more like the largest would fit in half of the memory that is left."""
    used = _own_bytes(psutil.Process())
    largest = LEAST_WORKER_BYTES
    with suppress(psutil.Error):  # a process may end at any time
        for worker in psutil.Process(supervisor_pid).children():
            size = sum(map(_own_bytes, [worker, *worker.children()]))
            used += size
            if worker.name() == "mmbatch-decode":
                largest = max(largest, size)
    left = min(psutil.virtual_memory().available, int(MEMORY_LIMIT) - used)
    return max(0, left // 2 // (largest + 2 * SHIPMENT_BYTES))


def _own_bytes(process: psutil.Process) -> int:
    """Without mapped files, such as the store, which the system can drop."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
