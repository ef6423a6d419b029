"""Joins a cluster that is already running. Its workers may come and go."""

import logging
from contextlib import ExitStack, suppress
from importlib.metadata import version

import dask
from distributed import Client, fire_and_forget

from mmbatch.jobs.cluster.client import DaskCluster, hide_closed_connections
from mmbatch.jobs.cluster.on_worker import CannotStart, end_run
from mmbatch.jobs.cluster.supervisor import CLIENT_SETTINGS
from mmbatch.jobs.cluster.workers import Worker
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, cause_of

MUST_MATCH = ("mmbatch", "transformers")
logger = logging.getLogger("mmbatch")


class RemoteDaskCluster(DaskCluster):
    """An unfit worker refuses the job before it begins. One that joins later is left out."""

    def __init__(self, address: str, run_id: str) -> None:
        hide_closed_connections()
        self._run_id = run_id
        self._begun = False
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
        return worker
