"""The local Dask cluster: a scheduler in the driver, and workers under a supervisor."""

import logging
from contextlib import ExitStack

import dask
from distributed import Client, LocalCluster

from mmbatch.jobs.cluster.client import DaskCluster, hide_closed_connections
from mmbatch.jobs.cluster.launch import SupervisorProcess
from mmbatch.jobs.cluster.room import more_decoders_in_memory, spare_cores
from mmbatch.jobs.cluster.supervisor import DASK_SETTINGS, LOOPBACK
from mmbatch.jobs.cluster.threads import chosen_threads
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Role, Worker
from mmbatch.models.errors import RunError
from mmbatch.pipeline.host.topology import current_topology


class LocalDaskCluster(DaskCluster):
    """Dask's own way to start workers would run the caller's script again in each."""

    def __init__(self, supervisor: SupervisorProcess) -> None:
        self._supervisor = supervisor
        hide_closed_connections()
        self._counts: dict[Role, int] = {MODEL: 0, DECODE: 0}
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(DASK_SETTINGS))
            cluster = LocalCluster(
                n_workers=0,
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
                **LOOPBACK,
            )
            address = stack.enter_context(cluster).scheduler_address
            stack.callback(self._supervisor.close)  # the workers end before their scheduler
            self._supervisor.order(f"join {address}")
            self.begin(replicas=1, decode_workers=1)
            client = Client(cluster, set_as_default=False, direct_to_workers=True)
            super().__init__(stack.enter_context(client))
            self._resources = stack.pop_all()

    def begin(self, replicas: int, decode_workers: int) -> None:
        threads = chosen_threads() or max(1, current_topology().threads // replicas)
        self._grow(MODEL, replicas, threads)
        self._grow(DECODE, decode_workers, threads=1)

    def room_for_decoders(self, *, model_is_idle: bool = False) -> int:
        by_memory = self._counts[DECODE] + more_decoders_in_memory(self._supervisor.pid)
        if model_is_idle:  # the driver then has little to do too
            return min(current_topology().usable_cpus, by_memory)
        return min(spare_cores(self._counts[MODEL]), by_memory)

    def poll(self) -> None:
        status = self._supervisor.poll()
        if status is not None:
            raise RunError(f"The process that starts the workers ended with status {status}.")
        super().poll()

    def lose(self, worker: Worker) -> None:
        super().lose(worker)
        self._supervisor.order(f"end {worker.name}")  # the scheduler also drops one that is frozen

    def close(self) -> None:
        self._resources.close()

    def _admit(self, worker: Worker) -> Worker | None:
        """A worker that replaces another takes its number, and so its GPU."""
        _, number, _ = worker.name.split("-")
        return worker._replace(number=int(number), gpu=int(number))

    def _grow(self, role: Role, count: int, threads: int) -> None:
        while self._counts[role] < count:
            self._supervisor.order(f"start {role} {self._counts[role]} {threads}")
            self._counts[role] += 1
