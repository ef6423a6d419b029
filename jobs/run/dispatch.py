"""Runs tasks in the background, and hands what they do to the driver's thread."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from mmbatch.jobs.cluster.workers import DECODE, MODEL, WorkerLost, Workers
from mmbatch.models.errors import JobError, RunError, cause_of

Task = Callable[[Callable[[Any], None]], None]
"""Takes the function through which it emits events."""

TICK_SECONDS = 0.1
POLL_SECONDS = 0.5
logger = logging.getLogger("mmbatch")


class _Ended(NamedTuple):
    key: Hashable
    error: BaseException | None


class Dispatcher:
    """The driver's thread never blocks on a worker, so it notices a lost one, or Ctrl-C."""

    def __init__(self, workers: Workers, timeout: float) -> None:
        self._workers, self._timeout = workers, timeout
        self._closed = threading.Event()
        self._threads: dict[Hashable, threading.Thread] = {}
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._quiet_since = self._next_warning = 0.0

    def stream(self, wanted: Callable[[], Mapping[Any, Task] | None]) -> Iterator[Any]:
        """Keep a thread running for each wanted task, until none runs and `wanted` gives None.

        Yields their events, a `WorkerLost` for each that ended so, and None for an idle tick.
        """
        last_poll = 0.0
        self._hear()
        while (tasks := wanted()) is not None or self._threads:
            for key, task in (tasks or {}).items():
                if key not in self._threads:
                    self._threads[key] = threading.Thread(
                        target=self._run, args=[key, task], daemon=True
                    )
                    self._threads[key].start()
            if time.monotonic() - last_poll >= (POLL_SECONDS if self._threads else 0):
                self._workers.poll()
                last_poll = time.monotonic()
            try:
                message = self._inbox.get(timeout=TICK_SECONDS)
            except queue.Empty:
                self._mind_the_wait()
                yield None
                continue
            if isinstance(message, _Ended):
                self._threads.pop(message.key).join()
                message = _only_if_lost(message.error)
            yield message
            self._hear()

    def left_over(self) -> Iterator[Any]:
        """Events that were emitted, but not yet yielded when the stream broke off."""
        while not self._inbox.empty():
            yield self._inbox.get()

    def close(self) -> None:
        """Stop the tasks, and the workers."""
        self._closed.set()
        self._workers.interrupt()
        for thread in self._threads.values():
            if thread.is_alive():
                thread.join()
        self._workers.close()

    def _run(self, key: Hashable, task: Task) -> None:
        try:
            task(self._emit)
            self._inbox.put(_Ended(key, None))
        except BaseException as error:
            self._inbox.put(_Ended(key, error))

    def _emit(self, event: Any) -> None:
        self._inbox.put(event)
        if self._closed.is_set():
            raise CancelledError

    def _hear(self) -> None:
        self._quiet_since, self._next_warning = time.monotonic(), 20.0

    def _mind_the_wait(self) -> None:
        waited = time.monotonic() - self._quiet_since
        missing = [role for role in (MODEL, DECODE) if not self._workers.members(role)]
        awaited = (
            f'a Dask worker with --resources "{missing[0]}=1"' if missing else "a worker's reply"
        )
        if waited > self._timeout:
            raise RunError(
                f"Gave up waiting for {awaited} after {waited:.0f} s (`timeout_seconds`)."
            )
        if waited > (self._next_warning if missing else 15 * self._next_warning):
            logger.warning("Waiting for %s, for %.0f s now.", awaited, waited)
            self._next_warning *= 2


def _only_if_lost(error: BaseException | None) -> WorkerLost | None:
    if error is None or isinstance(error, WorkerLost):
        return error and error.with_traceback(None)
    if isinstance(error, JobError | RunError):
        raise error
    raise RunError(f"A stage failed. {cause_of(error)}") from error
