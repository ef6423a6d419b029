"""The local cluster's workers: one process imports torch, and forks them all.

So the libraries are loaded and held once, and a worker that dies is back in a moment. The arguments
are a scratch folder and, where a server answers the job, `served`: then torch is not imported.
Each line of input is an order:

    import                       several workers will need transformers' models and processors
    join ADDRESS                 the scheduler's; it comes before the first `start`
    start ROLE NUMBER THREADS
    end NAME

The input closes however the driver dies, and that ends every worker.
"""

import asyncio
import gc
import itertools
import logging
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import dask
from distributed import Worker

from mmbatch.jobs.cluster.launch import SERVED
from mmbatch.jobs.cluster.logs import add_times
from mmbatch.jobs.cluster.workers import DECODE
from mmbatch.models.kernels.native.build import compiled

LOOPBACK: dict[str, Any] = {"host": "127.0.0.1", "protocol": "tcp://"}
CLIENT_SETTINGS: dict[str, Any] = {
    # Calls carry media, and Dask would keep the last thousand messages for debugging.
    "distributed.admin.low-level-log-length": 0,
    "distributed.admin.large-graph-warning-threshold": "1TB",
}
DASK_SETTINGS = {
    **CLIENT_SETTINGS,
    # Every wake-up of an idle thread stalls all of the model's threads at their next barrier.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.allowed-failures": 0,  # a call's worker died: say so at once
}
RESTART_SECONDS = 0.1


class _Slot(NamedTuple):
    """A place in the cluster. When its worker dies, a new one takes it."""

    role: str
    number: str
    threads: str


class _Child(NamedTuple):
    name: str
    slot: _Slot


class Supervisor:
    """It starts no thread and touches no GPU, so that forking it is safe."""

    def __init__(self, scratch: str, *, served: bool) -> None:
        self._served = served
        self._address = ""
        self._scratch = scratch
        self._workers: dict[int, _Child] = {}  # by process id
        self._serials = itertools.count(1)

    def run(self) -> None:
        with open(0, "rb", buffering=0, closefd=False) as orders:
            while True:
                readable, _, _ = select.select([orders], [], [], RESTART_SECONDS)
                if readable:
                    words = orders.readline().decode().split()
                    if not words:
                        return
                    self._obey(*words)
                self._replace_dead_workers()

    def end_workers(self) -> None:
        # Nothing is lost: only the driver writes output, and the store's writes are atomic.
        for pid in self._workers:
            os.kill(pid, signal.SIGKILL)
        for pid in self._workers:
            os.waitpid(pid, 0)

    def _obey(self, order: str, *details: str) -> None:
        if order == "import":
            _import_transformers()
        elif order == "join":
            (self._address,) = details
            _follow_standard_error()
        elif order == "start":
            slot = _Slot(*details)
            if slot.role == DECODE and slot.number != "0" and not self._served:
                _import_transformers()  # or each would import its own processor
            self._fork(slot)
        elif order == "end":
            for pid, child in self._workers.items():
                if child.name == details[0]:
                    os.kill(pid, signal.SIGKILL)

    def _replace_dead_workers(self) -> None:
        for pid in list(self._workers):
            ended, _ = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._fork(self._workers.pop(pid).slot)

    def _fork(self, slot: _Slot) -> None:
        name = f"{slot.role}-{slot.number}-{next(self._serials)}"
        pid = os.fork()
        if pid:
            self._workers[pid] = _Child(name, slot)
        else:
            self._work(name, slot)

    def _work(self, name: str, slot: _Slot) -> NoReturn:
        try:
            with suppress(OSError):  # shown by top and ps
                Path("/proc/self/comm").write_text(f"mmbatch-{slot.role}")
            if not self._served:
                import torch

                torch.set_num_threads(int(slot.threads))
            asyncio.run(self._serve(name, slot.role))
        except Exception:
            logging.getLogger("mmbatch").exception("The worker %s failed.", name)
            time.sleep(5)  # before it is started again
        finally:
            os._exit(1)

    async def _serve(self, name: str, role: str) -> None:
        async with Worker(
            self._address,
            name=name,
            nthreads=1,
            resources={role: 1},
            memory_limit=0,  # the store's mapped pages would count against a limit
            local_directory=self._scratch,
            dashboard=False,
            dashboard_address="127.0.0.1:0",
            **LOOPBACK,
        ) as worker:
            await worker.finished()


def _follow_standard_error() -> None:
    """Since this process began, the driver may have put a pipe there, to keep its bar whole."""
    drivers = f"/proc/{os.getppid()}/fd/2"
    with suppress(OSError):
        if not os.path.samestat(os.stat(drivers), os.fstat(2)):
            with open(drivers, "ab") as stream:
                os.dup2(stream.fileno(), 1)
                os.dup2(stream.fileno(), 2)


@contextmanager
def _importing() -> Iterator[None]:
    """Imports make millions of lasting objects. The collector would scan them again and again,
    and in a fork that would also copy their pages.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


@_importing()
def _import_stages() -> None:
    import mmbatch.jobs.cluster.on_worker
    import mmbatch.pipeline.stages.prepare
    import mmbatch.pipeline.stages.replica  # noqa: F401


@_importing()
def _import_transformers() -> None:
    import transformers

    _ = transformers.AutoConfig, transformers.AutoProcessor, transformers.AutoTokenizer


def main() -> None:
    # A call's exception, and the loss of a peer, reach the user through the driver.
    for name in ("distributed", "tornado.application", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    add_times()
    dask.config.set(DASK_SETTINGS)
    scratch, *flags = sys.argv[1:]
    served = SERVED in flags
    if not served:
        with ThreadPoolExecutor(1) as beside:  # its thread has ended before the first fork
            beside.submit(compiled)  # a worker that finds no kernels tries again, and says why
            _import_stages()
    supervisor = Supervisor(scratch, served=served)
    try:
        supervisor.run()
    finally:
        supervisor.end_workers()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
