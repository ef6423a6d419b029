"""Runs routines in background threads, and hands their events to the driver's thread."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import NamedTuple

from mmbatch.jobs.cluster.workers import DECODE, MODEL, Cluster, Worker, WorkerLost
from mmbatch.models.errors import JobError, RunError, cause_of
from mmbatch.pipeline.protocol import Encoded, Generated, Hardware, StoreLookup


class Fed(NamedTuple):
    """One round of a feeder, by `time.perf_counter`. Its replica worked, or waited for parcels."""

    started: float
    ended: float


Event = Hardware | StoreLookup | Encoded | Generated | Fed | WorkerLost
Emit = Callable[[Event], None]
Routine = Callable[[Emit], None]
Routines = Mapping[Worker | str, Routine]
"""At most one thread runs for each key."""

TICK_SECONDS = 0.1
POLL_SECONDS = 0.5
FIRST_WARNING_SECONDS = 20.0  # for a missing worker
REPLY_PATIENCE = 15  # a worker that is there may take this many times as long
MOST_WAITING_ANSWERS = 32_768  # then the routines wait for the driver's thread
logger = logging.getLogger("mmbatch")


class _Ended(NamedTuple):
    key: Worker | str
    error: BaseException | None


class Dispatcher:
    """The driver's thread never blocks on a worker, so it notices a lost one, or Ctrl-C."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        self._cluster = cluster
        self._timeout = timeout
        self._closed = threading.Event()
        self._threads: dict[Worker | str, threading.Thread] = {}
        self._inbox: queue.SimpleQueue[Event | _Ended | None] = queue.SimpleQueue()
        self._waiting_answers = 0  # in the inbox
        self._room = threading.Condition()
        self._restart_wait()

    @property
    def is_resting(self) -> bool:
        return not self._threads

    def wake(self) -> None:
        """Any thread may call it, when other routines may be wanted."""
        self._inbox.put(None)

    def stream(
        self, wanted: Callable[[], Routines | None], is_idle: Callable[[], bool] = lambda: False
    ) -> Iterator[Event | None]:
        """Keep a thread running for each wanted routine, until none runs and `wanted` gives None.

        Yields their events, a `WorkerLost` for each that ended so, and None for a tick.
        While no routine runs and the run `is_idle`, it awaits no worker, and so can't time out.
        """
        last_poll = 0.0
        self._restart_wait()
        while True:
            routines = wanted()
            if routines is None and not self._threads:
                return
            self._start_missing(routines or {})
            is_staffed = self._cluster.workers(MODEL) and self._cluster.workers(DECODE)
            pause = POLL_SECONDS if self._threads or is_staffed else TICK_SECONDS / 2
            if time.monotonic() - last_poll >= pause:
                self._cluster.poll()
                last_poll = time.monotonic()
            try:
                event = self._inbox.get(timeout=TICK_SECONDS)
            except queue.Empty:
                event = None
            if event is None:
                if self.is_resting and is_idle():
                    self._restart_wait()
                self._check_wait()
                yield None
                continue
            if isinstance(event, _Ended):
                yield self._join(event)
            else:
                self._count_waiting(-_answers_in(event))
                yield event
            self._restart_wait()

    def left_over(self) -> Iterator[Event]:
        """Events that were emitted, but not yet yielded when the stream broke off."""
        while not self._inbox.empty():
            event = self._inbox.get()
            if event is not None and not isinstance(event, _Ended):
                yield event

    def close(self) -> None:
        """Stop the routines, and the workers."""
        self._closed.set()
        with self._room:
            self._room.notify_all()
        self._cluster.interrupt()
        for thread in self._threads.values():
            if thread.is_alive():
                thread.join()
        self._cluster.close()

    def _start_missing(self, routines: Routines) -> None:
        for key, routine in routines.items():
            if key not in self._threads:
                thread = threading.Thread(target=self._run, args=[key, routine], daemon=True)
                self._threads[key] = thread
                thread.start()

    def _run(self, key: Worker | str, routine: Routine) -> None:
        try:
            routine(self._emit)
            self._inbox.put(_Ended(key, None))
        except BaseException as error:
            self._inbox.put(_Ended(key, error))

    def _emit(self, event: Event) -> None:
        """Without the wait, answers that outrun the commits would pile up in memory."""
        self._count_waiting(_answers_in(event))
        self._inbox.put(event)
        with self._room:
            while self._waiting_answers > MOST_WAITING_ANSWERS and not self._closed.is_set():
                self._room.wait()
        if self._closed.is_set():
            raise CancelledError

    def _count_waiting(self, change: int) -> None:
        with self._room:
            self._waiting_answers += change
            self._room.notify_all()

    def _join(self, ended: _Ended) -> WorkerLost | None:
        """A lost worker is an event. Any other error ends the run."""
        self._threads.pop(ended.key).join()
        if ended.error is None:
            return None
        if isinstance(ended.error, WorkerLost):
            return ended.error.with_traceback(None)
        if isinstance(ended.error, JobError | RunError):
            raise ended.error
        raise RunError(f"A stage failed. {cause_of(ended.error)}") from ended.error

    def _restart_wait(self) -> None:
        self._quiet_since = time.monotonic()
        self._next_warning = FIRST_WARNING_SECONDS

    def _check_wait(self) -> None:
        waited = time.monotonic() - self._quiet_since
        missing = [role for role in (MODEL, DECODE) if not self._cluster.workers(role)]
        if missing:
            awaited = f'a Dask worker with --resources "{missing[0]}=1"'
            warning_due = self._next_warning
        else:
            awaited = "a worker's reply"
            warning_due = REPLY_PATIENCE * self._next_warning
        if waited > self._timeout:
            raise RunError(
                f"Gave up waiting for {awaited} after {waited:.0f} s (`timeout_seconds`)."
            )
        if waited > warning_due:
            logger.warning("Waiting for %s, for %.0f s now.", awaited, waited)
            self._next_warning *= 2


def _answers_in(event: Event) -> int:
    return len(event.answers) if isinstance(event, Generated) else 0
