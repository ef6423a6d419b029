"""The local Dask cluster: a scheduler in the driver, and a process for each worker."""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import dask
import psutil
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from mmbatch.jobs.worker import DASK_SETTINGS, LOOPBACK, MODEL, PREPARE, call_stage
from mmbatch.jobs.workers import Pending
from mmbatch.models.errors import RunError
from mmbatch.pipeline.messages import Setup


class LocalWorkers:
    """Workers are plain subprocesses. Dask's own would run the caller's script again in each."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._order = itertools.count()
        self.preparer_count = 0
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(DASK_SETTINGS))
            self._scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mmbatch-"))
            cluster = LocalCluster(
                n_workers=0,
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
                **LOOPBACK,
            )
            self._address = stack.enter_context(cluster).scheduler_address
            stack.callback(self._end_processes)
            self._client = stack.enter_context(Client(cluster, set_as_default=False))
            self.grow(replicas=1, preparers=1)
            self._resources = stack.pop_all()

    def grow(self, replicas: int, preparers: int) -> None:
        cores = min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT)
        for index in range(replicas):
            threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // replicas))
            self._start(f"{MODEL}-{index}", MODEL, threads)
        for index in range(preparers):
            self._start(f"{PREPARE}-{index}", PREPARE, "1")
        self.preparer_count = max(self.preparer_count, preparers)

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending:
        return self._submit(setup, None, method, args, resources={PREPARE: 1})

    def on_replica(self, setup: Setup, index: int, method: str, *args: Any) -> Pending:
        return self._submit(setup, index, method, args, workers=[f"{MODEL}-{index}"])

    def check(self) -> None:
        for name, process in self._processes.items():
            if (status := process.poll()) is not None:
                cause = " (killed, most often for lack of memory)" if status == -9 else ""
                raise RunError(f"The worker {name} ended with status {status}{cause}.")

    def interrupt(self) -> None:
        self._client.close()

    def close(self) -> None:
        self._resources.close()

    def _submit(
        self, setup: Setup, replica: int | None, method: str, args: tuple[Any, ...], **where: Any
    ) -> Pending:
        order = next(self._order)
        future: Pending = self._client.submit(
            call_stage,
            setup,
            replica,
            method,
            *args,
            key=f"{method}-{order}",
            priority=-order,
            **where,
        )
        return future

    def _start(self, name: str, resource: str, threads: str) -> None:
        if name in self._processes:
            return
        # -P keeps files in the working directory from shadowing libraries.
        command = [sys.executable, "-P", "-m", "mmbatch.jobs.worker"]
        self._processes[name] = subprocess.Popen(
            [*command, self._address, name, resource, self._scratch],
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the driver, which commits first
            env=_worker_environment(threads),
        )

    def _end_processes(self) -> None:
        # Nothing is lost: only the driver writes output, and the store's writes are atomic.
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.communicate()


def _worker_environment(threads: str) -> dict[str, str]:
    defaults = {
        "TRANSFORMERS_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
        # glibc would map and unmap each large activation, and pay its page faults every time.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, where the system offers them
    }
    return {**defaults, **os.environ, "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
