"""A Dask worker of the local cluster: `python -m mmbatch.jobs.worker ADDRESS NAME RESOURCE DIR`."""

import asyncio
import gc
import logging
import os
import sys
import threading
from typing import Any

import dask
from distributed import Worker

from mmbatch.jobs.workers import build_stage
from mmbatch.pipeline.messages import Setup

PREPARE, MODEL = "prepare", "model"
LOOPBACK: dict[str, Any] = {"host": "127.0.0.1", "protocol": "tcp://"}
DASK_SETTINGS = {
    # Every wake-up of an idle thread stalls all of the model's threads at their next barrier.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.admin.large-graph-warning-threshold": "1TB",
    "distributed.scheduler.worker-ttl": None,  # the driver watches the processes themselves
}

_stages: dict[int | None, Any] = {}


def call_stage(setup: Setup, replica: int | None, method: str, *args: Any) -> Any:
    """The task behind every stage. A stage is built once in each process."""
    if replica not in _stages:
        # Imports make millions of lasting objects, which the collector would scan again and again.
        gc.disable()
        try:
            _stages[replica] = build_stage(setup, replica)
        finally:
            gc.freeze()
            gc.enable()
    return getattr(_stages[replica], method)(*args)


async def _serve(address: str, name: str, resource: str, scratch: str) -> None:
    async with Worker(
        address,
        name=name,
        nthreads=1,
        resources={resource: 1},
        memory_limit=0,  # the store's mapped pages would count against a limit
        local_directory=scratch,
        dashboard=False,
        dashboard_address="127.0.0.1:0",
        **LOOPBACK,
    ) as worker:
        await worker.finished()


def _exit_with_driver() -> None:
    """The driver holds the other end of standard input, which closes however it dies."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_driver, daemon=True).start()
    # A task's exception reaches the user through the driver.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dask.config.set(DASK_SETTINGS)
    asyncio.run(_serve(*sys.argv[1:]))


if __name__ == "__main__":
    main()
