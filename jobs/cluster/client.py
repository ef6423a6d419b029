"""Sends calls through a Dask client, and keeps track of the workers that are there."""

import asyncio
import itertools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Generic

from distributed import Client, Future, KilledWorker
from distributed.client import AllExit
from distributed.comm.core import CommClosedError

from mmbatch.jobs.cluster.calls import ready
from mmbatch.jobs.cluster.on_worker import CannotStart, Packed, Place, call_beside, call_packed
from mmbatch.jobs.cluster.workers import (
    DECODE,
    MODEL,
    Pending,
    Result,
    Role,
    Worker,
    WorkerLost,
    host_of,
)
from mmbatch.models.errors import RunError
from mmbatch.pipeline.protocol import Setup

HOST_BONUS = 1.5  # in open calls, for a decode worker on the host that has the contents
logger = logging.getLogger("mmbatch")


def hide_closed_connections() -> None:
    """Dask logs them with a traceback, also after its cluster has closed. The driver says what a
    lost worker or scheduler means for the run.
    """
    names = [name for name in logging.root.manager.loggerDict if name.startswith("distributed")]
    for name in [*names, "asyncio", "tornado.application"]:
        logging.getLogger(name).addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    # A fetch that timed out leaves a coroutine behind, which raises AllExit if its worker dies.
    endings = (AllExit, CommClosedError, asyncio.CancelledError)
    return not (record.exc_info and isinstance(record.exc_info[1], endings))


class DaskCluster:
    """Every call is pinned to one worker. Dask would run one that kills its worker on three more,
    and a replica's state is on no other; so a lost worker's rows are the driver's to send again.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._workers: list[Worker] = []  # replaced and never changed, since other threads read it
        self._listed: set[str] = set()  # the scheduler's addresses, at the last poll
        self._gone: set[str] = set()
        self._call_numbers = itertools.count()
        self._decode_calls: weakref.WeakSet[DaskCall[Any]] = weakref.WeakSet()
        self._first_calls: dict[Worker, Future[None]] = {}  # of decode workers
        self._chosen: Counter[Worker] = Counter()  # when each decode worker last was
        self._lock = threading.Lock()
        self._interrupted = threading.Event()

    def workers(self, role: Role) -> list[Worker]:
        return [worker for worker in self._present() if worker.role == role]

    def submit(
        self,
        setup: Setup,
        worker: Worker | None,
        function: Callable[..., Result],
        *args: Any,
        **kwargs: Any,
    ) -> Pending[Result]:
        worker = worker or self.choose_decoder(setup, None)
        call = DaskCall(self, worker, self._send(setup, worker, function, args, kwargs))
        if worker.role == DECODE:
            with self._lock:
                self._decode_calls.add(call)
        return call

    def choose_decoder(self, setup: Setup, host: str | None) -> Worker:
        candidates = self._wait_for_decode_workers()
        with self._lock:
            candidates = self._started(setup, candidates) or candidates
            load = Counter(call.worker for call in self._decode_calls if not call.future.done())
            # Among equals, the one that was chosen last may not have its call yet.
            worker = min(
                candidates,
                key=lambda one: (load[one] - HOST_BONUS * (one.host == host), self._chosen[one]),
            )
            self._chosen[worker] = next(self._call_numbers)
            return worker

    def submit_beside(
        self, worker: Worker, function: Callable[..., Result], *args: Any, **kwargs: Any
    ) -> Pending[Result]:
        number = next(self._call_numbers)
        future = self._client.submit(
            call_beside,
            Packed(partial(function, *args, **kwargs)),
            key=(f"{function.__name__}-{self._client.id}", number),
            priority=-number,
            workers=[worker.address],
        )
        return DaskCall(self, worker, future)

    def submit_after(
        self, setup: Setup, worker: Worker, function: Callable[..., Result], earlier: Pending[Any]
    ) -> Pending[Result]:
        assert isinstance(earlier, DaskCall)
        return DaskCall(
            self, worker, self._send(setup, worker, function, (), {}, earlier.future), earlier
        )

    def poll(self) -> None:
        listed = self._client.scheduler_info(n_workers=-1).get("workers", {})
        if self._client.status != "running":
            raise RunError("The connection to the Dask scheduler was lost.")
        for worker in self._workers:
            if worker.address not in listed:
                self.lose(worker)
        self._workers = self._present()
        self._listed = set(listed)
        self._gone &= self._listed  # a later worker may get the same address
        known = {worker.address for worker in self._workers} | self._gone
        for address in sorted(listed.keys() - known):
            self._add_process(address, listed[address])

    def lose(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._present() and not self._interrupted.is_set():
                logger.warning("The worker %s is gone. Its rows will be done again.", worker.name)
            self._gone.add(worker.address)

    def check_present(self, worker: Worker) -> None:
        if self._interrupted.is_set():
            raise CancelledError
        if worker not in self._present():
            raise WorkerLost(worker)

    def cannot_start(self, worker: Worker, error: CannotStart) -> None:
        """Returns if the job can go on without this worker."""
        raise error

    def interrupt(self) -> None:
        self._interrupted.set()

    def _send(
        self,
        setup: Setup,
        worker: Worker,
        function: Callable[..., Result],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *earlier: "Future[Any]",
    ) -> "Future[Result]":
        number = next(self._call_numbers)
        future: Future[Result] = self._client.submit(
            call_packed,
            Packed((setup, worker, self._place(setup, worker), function, args, kwargs)),
            *earlier,
            key=(f"{function.__name__}-{setup.run_id}", number),  # one Dask group for each function
            priority=-number,
            workers=[worker.address],
            resources={worker.role: 1},
        )
        return future

    def _place(self, setup: Setup, worker: Worker) -> Place:
        return Place(worker.number, setup.engine.replicas or 1)

    def _started(self, setup: Setup, workers: list[Worker]) -> list[Worker]:
        """Those that have built their stage. A parcel at a new one would hold up all behind it."""
        self._first_calls = {
            worker: self._first_calls.get(worker) or self._send(setup, worker, ready, (), {})
            for worker in workers
        }
        return [worker for worker in workers if self._first_calls[worker].done()]

    def _wait_for_decode_workers(self) -> list[Worker]:
        while True:
            workers = self.workers(DECODE)
            if workers:
                return workers
            if self._interrupted.wait(0.1):
                raise CancelledError

    def _add_process(self, address: str, details: dict[str, Any]) -> None:
        for role in (MODEL, DECODE):
            if details["resources"].get(role, 0) < 1:
                continue
            number = self._free_number(role, address)
            worker = self._admit(Worker(role, str(details["name"]), address, number))
            if worker:
                self._workers = [*self._workers, worker]

    def _free_number(self, role: Role, address: str) -> int:
        taken = {worker.number for worker in self._on_host(role, address)}
        return min(set(range(len(taken) + 1)) - taken)

    def _admit(self, worker: Worker) -> Worker | None:
        """The new worker as it will be known, or None to leave it out."""
        return worker

    def _present(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.address not in self._gone]

    def _on_host(self, role: Role, address: str) -> list[Worker]:
        host = host_of(address)
        return [worker for worker in self.workers(role) if worker.host == host]


class DaskCall(Generic[Result]):
    def __init__(
        self,
        cluster: DaskCluster,
        worker: Worker,
        future: "Future[Result]",
        earlier: "DaskCall[Any] | None" = None,
    ) -> None:
        """`earlier` is the call whose result this one takes."""
        self.worker = worker
        self.future = future
        self._cluster = cluster
        self._earlier = earlier

    def result(self) -> Result:
        while True:
            try:
                # Waiting is kept apart from fetching. Dask shares a fetch between callers, and a
                # timeout that cancels one reaches the others as an UnboundLocalError.
                if not self.future.done():
                    self.future.exception(timeout=0.5)
                return self.future.result(timeout=20)
            except (TimeoutError, UnboundLocalError):
                if self.future.status == "error":
                    raise
            except CannotStart as error:
                self._cluster.cannot_start(self._failed_worker(), error)
                self._cluster.lose(self._failed_worker())
            except KilledWorker:
                self._cluster.lose(self._failed_worker())
            self._cluster.check_present(self.worker)
            if self._earlier:
                self._cluster.check_present(self._earlier.worker)

    def _failed_worker(self) -> Worker:
        """Dask passes an earlier call's error on to this one."""
        if self._earlier and self._earlier.future.status == "error":
            return self._earlier.worker
        return self.worker
