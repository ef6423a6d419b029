"""Runs the lanes in the background, and hands what they do to the driver's thread."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import TypeVar

from mmbatch.jobs.workers import Workers
from mmbatch.models.errors import JobError, RunError, cause_of

Value = TypeVar("Value")
TICK_SECONDS = 0.25


class Dispatcher:
    """The driver's thread never blocks on a worker, so it notices a dead one, or Ctrl-C."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def stream(
        self, tasks: Sequence[Callable[[Callable[[Value], None]], None]]
    ) -> Iterator[Value | None]:
        """Run each task in a thread. Yields what they emit, and None when a tick passes idle."""
        inbox: queue.SimpleQueue[tuple[Value] | BaseException | None] = queue.SimpleQueue()

        def emit(value: Value) -> None:
            inbox.put((value,))
            if self._closed.is_set():
                raise CancelledError

        def run(task: Callable[[], None]) -> None:
            try:
                task()
                inbox.put(None)
            except BaseException as error:
                inbox.put(error)

        for task in tasks:
            self._threads.append(
                threading.Thread(target=run, args=[partial(task, emit)], daemon=True)
            )
            self._threads[-1].start()
        running = len(tasks)
        while running:
            try:
                message = inbox.get(timeout=TICK_SECONDS)
            except queue.Empty:
                self._workers.check()
                yield None
                continue
            if isinstance(message, JobError | RunError):
                raise message
            if isinstance(message, BaseException):
                self._workers.check()
                raise RunError(f"A stage failed. {cause_of(message)}") from message
            if message is None:
                running -= 1
            else:
                yield message[0]

    def close(self) -> None:
        """Stop the tasks, and the workers."""
        self._closed.set()
        self._workers.interrupt()
        for thread in self._threads:
            thread.join()
        self._workers.close()
