"""Joins a cluster that is already running. Its workers may come and go."""

import logging
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from importlib.metadata import version

import dask
from distributed import Client, Future, KilledWorker, fire_and_forget

from mmbatch.jobs.cluster.client import DaskCluster, hide_closed_connections
from mmbatch.jobs.cluster.gpus import assign_gpus
from mmbatch.jobs.cluster.on_worker import CannotStart, Place, end_run, gpus_here, own_topology
from mmbatch.jobs.cluster.supervisor import CLIENT_SETTINGS
from mmbatch.jobs.cluster.workers import MODEL, Worker
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.host.topology import Topology
from mmbatch.pipeline.protocol import Setup

MUST_MATCH = ("mmbatch", "transformers")
logger = logging.getLogger("mmbatch")


class RemoteDaskCluster(DaskCluster):
    """An unfit worker refuses the job before it begins. One that joins later is left out."""

    def __init__(self, address: str, run_id: str, *, uses_gpus: bool) -> None:
        hide_closed_connections()
        self._run_id = run_id
        self._begun = False
        self._uses_gpus = uses_gpus
        self._without_gpu: dict[Worker, Future[list[str]]] = {}  # each with the GPUs that it sees
        self._warned: set[Worker] = set()
        self._gpus: dict[Worker, str] = {}
        self._topologies: dict[str, Topology] = {}  # of model workers, by address
        self._settings = ExitStack()
        self._settings.enter_context(dask.config.set(CLIENT_SETTINGS))
        try:
            super().__init__(Client(address, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            self._settings.close()
            raise JobError(
                f"No Dask scheduler answers at {without_secrets(address)}. {cause_of(error)}"
            ) from error

    def begin(self, replicas: int, decode_workers: int) -> None:
        self._begun = True

    def room_for_decoders(self, *, model_is_idle: bool = False) -> int:
        return 0

    def poll(self) -> None:
        super().poll()
        if self._without_gpu:
            self._give_out_gpus()

    def cannot_start(self, worker: Worker, error: CannotStart) -> None:
        if not self._begun:
            raise error
        logger.warning("%s The job goes on without it.", error)
        self._gone.add(worker.address)

    def close(self) -> None:
        with suppress(Exception):  # the scheduler may be what was lost
            for worker in self._workers:
                ending = self._client.submit(
                    end_run,
                    self._run_id,
                    worker.role,
                    pure=False,
                    workers=[worker.address],
                    resources={worker.role: 1},
                )
                fire_and_forget(ending)
            self._client.scheduler_info()  # a round trip, so that they are sent
        with self._settings:
            self._client.close()

    def _admit(self, worker: Worker) -> Worker | None:
        if worker.role == MODEL and worker.address in self._waiting_addresses():
            return None
        for library in MUST_MATCH:
            replies = self._client.run(
                version, library, workers=[worker.address], on_error="return"
            )
            found = replies.get(worker.address)
            if found is None or isinstance(found, OSError):  # it has left already
                return None
            if found != version(library):
                has = f"{library} {found}" if isinstance(found, str) else f"no {library}"
                refusal = (
                    f"The worker {worker.name} has {has}, and the driver has {version(library)}."
                )
                self.cannot_start(worker, CannotStart(refusal))
                return None
        if worker.role == MODEL:
            replies = self._client.run(own_topology, workers=[worker.address], on_error="return")
            if isinstance(replies.get(worker.address), Topology):  # or it has left
                self._topologies[worker.address] = replies[worker.address]
        if worker.role == MODEL and self._uses_gpus:
            self._without_gpu[worker] = self._client.submit(
                gpus_here, pure=False, workers=[worker.address], resources={MODEL: 1}
            )
            return None
        return worker

    def _place(self, setup: Setup, worker: Worker) -> Place:
        """Workers that were given different cores, as by Slurm or numactl, each keep their own."""
        own = self._topologies.get(worker.address)
        numbers = {worker.number}
        for other in self._on_host(MODEL, worker.address):
            if self._topologies.get(other.address) == own:
                numbers.add(other.number)
        return Place(sorted(numbers).index(worker.number), len(numbers))

    def _waiting_addresses(self) -> set[str]:
        return {worker.address for worker in self._without_gpu}

    def _give_out_gpus(self) -> None:
        """A model worker joins once it has a GPU of its own, or has said that it sees none."""
        seen = self._gpus_seen()
        self._gpus = {one: self._gpus[one] for one in self.workers(MODEL) if one in self._gpus}
        chosen = assign_gpus(seen, taken=set(self._gpus.values()))
        for worker, gpus in seen.items():
            if gpus and worker not in chosen:
                continue
            del self._without_gpu[worker]
            joining = worker._replace(number=self._free_number(MODEL, worker.address))
            if gpus:
                joining = joining._replace(gpu=gpus.index(chosen[worker]))
                self._gpus[joining] = chosen[worker]
            self._workers = [*self._workers, joining]
        for worker in (seen.keys() & self._without_gpu.keys()) - self._warned:
            self._warned.add(worker)
            holders = [one.name for one, gpu in self._gpus.items() if gpu in seen[worker]]
            logger.warning(
                "The worker %s has no GPU of its own: those that it sees are taken by %s. It waits "
                "until one is free. Start one model worker for each GPU, or give each its own "
                "CUDA_VISIBLE_DEVICES.",
                worker.name,
                ", ".join(holders),
            )

    def _gpus_seen(self) -> dict[Worker, list[str]]:
        """Of the waiting workers, on those hosts where all have answered."""
        for worker in list(self._without_gpu):
            if worker.address not in self._listed or worker.address in self._gone:
                del self._without_gpu[worker]
        asked = self._without_gpu
        slow_hosts = {one.host for one in asked if not asked[one].done()}
        seen = {}
        for worker, asking in asked.items():
            if worker.host in slow_hosts:
                continue
            try:
                seen[worker] = asking.result(timeout=20)
            except (TimeoutError, CancelledError, KilledWorker):
                continue  # it has left, as the next poll will show
            except Exception as error:  # CUDA may raise anything
                cause = f"The worker {worker.name} can't list its GPUs. {cause_of(error)}"
                self.cannot_start(worker, CannotStart(cause))
        return seen
