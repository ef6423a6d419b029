"""Calls stages through a Dask client, and keeps track of the workers that are there."""

import itertools
import logging
import threading
import weakref
from collections import Counter
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.client import AllExit

from mmbatch.jobs.cluster.on_worker import CannotStart, call_stage
from mmbatch.jobs.cluster.workers import DECODE, MODEL, Member, Pending, WorkerLost
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Setup

logger = logging.getLogger("mmbatch")


def _is_news(record: logging.LogRecord) -> bool:
    """A fetch that timed out leaves a task behind in Dask, which raises if its worker then dies."""
    return not (record.exc_info and isinstance(record.exc_info[1], AllExit))


class DaskWorkers:
    """Every task is pinned to one worker. Dask would run one that kills its worker on three more,
    and a replica's state is on no other; so a lost worker's rows are the driver's to send again.
    """

    def __init__(self, client: Client) -> None:
        logging.getLogger("asyncio").addFilter(_is_news)
        self._client = client
        self._members: list[Member] = []
        self._gone: set[str] = set()
        self._order = itertools.count()
        self._preparing: weakref.WeakSet[Call] = weakref.WeakSet()
        self._lock, self._interrupted = threading.Lock(), threading.Event()

    def members(self, role: str) -> list[Member]:
        return [one for one in self._members if one.role == role and one.address not in self._gone]

    def on_preparer(self, setup: Setup, method: str, *args: Any) -> Pending:
        if earlier := next((one for one in args if isinstance(one, Call)), None):
            return self.on_replica(setup, earlier.member, method, *args)
        while not (preparers := self.members(DECODE)):
            if self._interrupted.wait(0.1):
                raise CancelledError
        with self._lock:
            load = Counter(call.member for call in self._preparing if not call.future.done())
            call = self.on_replica(setup, min(preparers, key=load.__getitem__), method, *args)
            self._preparing.add(call)
        return call

    def on_replica(self, setup: Setup, replica: Member, method: str, *args: Any) -> "Call":
        order = next(self._order)
        future = self._client.submit(
            call_stage,
            *(setup, replica, max(1, len(self._neighbours(replica.role, replica.address))), method),
            *(one.future if isinstance(one, Call) else one for one in args),
            key=(f"{method}-{setup.run}", order),  # one Dask task group for each method
            priority=-order,
            workers=[replica.address],
            resources={replica.role: 1},
        )
        return Call(self, future, replica, [one for one in args if isinstance(one, Call)])

    def poll(self) -> None:
        present = self._client.scheduler_info(n_workers=-1).get("workers", {})
        if self._client.status != "running":
            raise RunError("The connection to the Dask scheduler was lost.")
        for member in self._members:
            if member.address not in present:
                self.lose(member)
        self._members = [one for one in self._members if one.address not in self._gone]
        self._gone &= present.keys()  # a later worker may get the same address
        known = {member.address for member in self._members} | self._gone
        for address, details in sorted(present.items()):
            roles = [role for role in (MODEL, DECODE) if details["resources"].get(role, 0) >= 1]
            for role in roles if address not in known else ():
                taken = {one.number for one in self._neighbours(role, address)}
                free = next(number for number in itertools.count() if number not in taken)
                if welcomed := self._welcome(Member(role, str(details["name"]), address, free)):
                    self._members = [*self._members, welcomed]

    def lose(self, member: Member) -> None:
        with self._lock:
            if member in self.members(member.role) and not self._interrupted.is_set():
                logger.warning("The worker %s is gone. Its rows will be done again.", member.name)
            self._gone.add(member.address)

    def is_gone(self, member: Member) -> bool:
        if self._interrupted.is_set():
            raise CancelledError
        return member not in self.members(member.role)

    def cannot_start(self, member: Member, error: CannotStart) -> None:
        """Returns if the job can go on without this worker."""
        raise error

    def interrupt(self) -> None:
        self._interrupted.set()

    def _welcome(self, newcomer: Member) -> Member | None:
        return newcomer

    def _neighbours(self, role: str, address: str) -> list[Member]:
        host = address.rpartition(":")[0]
        return [one for one in self.members(role) if one.address.rpartition(":")[0] == host]


class Call:
    def __init__(
        self, workers: DaskWorkers, future: "Future[Any]", member: Member, inputs: list["Call"]
    ) -> None:
        self._workers, self.future, self.member = workers, future, member
        self._needed = [member, *(one.member for one in inputs)]
        self._inputs = inputs

    def result(self) -> Any:
        while True:
            try:
                # Waiting is kept apart from fetching. Dask shares a fetch between callers, and a
                # timeout that cancels one reaches the others as an UnboundLocalError.
                self.future.exception(timeout=0.5)
                return self.future.result(timeout=20)
            except (TimeoutError, UnboundLocalError):
                if self.future.status == "error":
                    raise
            except (KilledWorker, CannotStart) as error:
                failed = next((one for one in self._inputs if one.future.status == "error"), self)
                if isinstance(error, CannotStart):
                    self._workers.cannot_start(failed.member, error)
                self._workers.lose(failed.member)
            for member in self._needed:
                if self._workers.is_gone(member):
                    raise WorkerLost(member.name)
