"""Joins a cluster that is already running. Its workers may come and go."""

import logging
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any

import dask
from distributed import Client, fire_and_forget

from mmbatch.jobs.cluster.client import Call, DaskWorkers
from mmbatch.jobs.cluster.on_worker import CannotStart, end_run
from mmbatch.jobs.cluster.supervisor import CLIENT_SETTINGS
from mmbatch.jobs.cluster.workers import Member
from mmbatch.jobs.spec.locations import without_secrets
from mmbatch.models.errors import JobError, cause_of
from mmbatch.pipeline.protocol import Setup

MUST_MATCH = ("mmbatch", "transformers")
logger = logging.getLogger("mmbatch")


class RemoteWorkers(DaskWorkers):
    """An unfit worker refuses the job before it begins. One that joins later is left out."""

    def __init__(self, address: str) -> None:
        self._run, self._begun = "", False
        self._settings = ExitStack()
        self._settings.enter_context(dask.config.set(CLIENT_SETTINGS))
        try:
            super().__init__(Client(address, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            self._settings.close()
            raise JobError(
                f"No Dask scheduler answers at {without_secrets(address)}. {cause_of(error)}"
            ) from error

    def begin(self, replicas: int, preparers: int) -> None:
        self._begun = True

    def on_replica(self, setup: Setup, replica: Member, method: str, *args: Any) -> Call:
        self._run = setup.run
        return super().on_replica(setup, replica, method, *args)

    def cannot_start(self, member: Member, error: CannotStart) -> None:
        if not self._begun:
            raise error
        logger.warning("%s The job goes on without it.", error)
        self._gone.add(member.address)

    def close(self) -> None:
        with suppress(Exception):  # the scheduler may be what was lost
            for role, _, address, _ in self._members:
                where = {"workers": [address], "resources": {role: 1}}
                fire_and_forget(self._client.submit(end_run, self._run, role, pure=False, **where))
            self._client.scheduler_info()  # a round trip, so that they are sent
        with self._settings:
            self._client.close()

    def _welcome(self, newcomer: Member) -> Member | None:
        for library in MUST_MATCH:
            replies = self._client.run(
                version, library, workers=[newcomer.address], on_error="return"
            )
            found = replies.get(newcomer.address)
            if found is None or isinstance(found, OSError):  # it has left already
                return None
            if found != version(library):
                has = f"{library} {found}" if isinstance(found, str) else f"no {library}"
                refusal = (
                    f"The worker {newcomer.name} has {has}, and the driver has {version(library)}."
                )
                self.cannot_start(newcomer, CannotStart(refusal))
                return None
        return newcomer
