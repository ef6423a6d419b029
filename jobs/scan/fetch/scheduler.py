"""Shares a process's connections between hosts, and follows redirects and retries.

A thread only ever makes one request. Whatever must wait, for a retry or for its host, waits in a
queue, so that it takes no thread from other hosts.
"""

import heapq
import itertools
import math
import random
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from mmbatch.jobs.scan.fetch.hosts import Host, host_of, pause_after
from mmbatch.jobs.scan.fetch.outcomes import Failure, Redirect, UnreachableError, too_slow
from mmbatch.jobs.scan.recent import Recent
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError

MOST_REDIRECTS = 10
REMEMBERED_HOSTS = 10_000
TAKEN_FOR_EACH_FREE = 3  # among several hosts, one leaves a thread free for each three it takes
OVERDUE_SECONDS = 1.0
SWEEP_SECONDS = 0.2

Result = TypeVar("Result")


class Fetch(Generic[Result]):
    """One URL on its way. `request` takes the URL to ask now, and a deadline."""

    def __init__(self, url: str, request: Callable[[str, float], Result | Redirect]) -> None:
        self.url = url
        self.request = request
        self.outcome: Future[Result | Failure] = Future()
        self.next_url = url
        self.redirects = 0
        self.failed_tries = 0
        self.seconds = 0.0  # in requests and pauses, but not behind other URLs
        self.is_urgent = False


class _Request(NamedTuple):
    host_name: str
    host: Host
    began: float
    deadline: float


class FetchScheduler:
    """Threads may share it. `probe` is a request that reads no content."""

    def __init__(self, settings: FetchSettings, probe: Callable[[str, float], None]) -> None:
        self._settings = settings
        self._probe = probe
        self._changed = threading.Condition(threading.Lock())
        self._hosts: Recent[str, Host] = Recent(REMEMBERED_HOSTS)
        self._queues: OrderedDict[str, tuple[Host, deque[Fetch[Any]]]] = OrderedDict()
        self._retries: list[tuple[float, int, Fetch[Any]]] = []  # a heap, by when each is due
        self._retry_numbers = itertools.count()
        self._active: dict[Fetch[Any], _Request] = {}
        self._host_limit = settings.host_connections or settings.connections
        self._threads = 0
        self._random = random.Random(0)
        self._is_closed = False

    def share_hosts(self, processes: int) -> None:
        with self._changed:
            whole = self._settings.host_connections or self._settings.connections
            self._host_limit = max(1, whole // processes)
            self._changed.notify()

    def submit(self, fetches: Iterable[Fetch[Any]], is_urgent: bool = False) -> None:
        with self._changed:
            for fetch in fetches:
                fetch.is_urgent = is_urgent
                if self._is_closed:
                    fetch.outcome.cancel()
                else:
                    self._enqueue(fetch)
            self._wake_a_thread()

    def wait(self, fetch: Fetch[Result]) -> Result | Failure:
        while True:
            try:
                return fetch.outcome.result(SWEEP_SECONDS)
            except TimeoutError:
                self._sweep()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            unfinished = [*self._active, *(fetch for *_, fetch in self._retries)]
            for _, queue in self._queues.values():
                unfinished += queue
            self._active.clear()
            self._retries.clear()
            self._queues.clear()
            for fetch in unfinished:
                fetch.outcome.cancel()
            self._changed.notify_all()

    def _work(self) -> None:
        while taken := self._take():
            fetch, request = taken
            try:
                reply = fetch.request(fetch.next_url, request.deadline)
            except Exception as error:
                reply = error
            with self._changed:
                if fetch not in self._active:  # closed or abandoned
                    return
                self._settle(fetch, reply)
            del taken, fetch, reply  # an idle thread must not hold on to a download

    def _take(self) -> tuple[Fetch[Any], _Request] | None:
        """Waits for a request that may start. None once closed."""
        with self._changed:
            while not self._is_closed:
                now = time.monotonic()
                while self._retries and self._retries[0][0] <= now:
                    self._enqueue(heapq.heappop(self._retries)[2])
                wake_at = self._retries[0][0] if self._retries else math.inf
                for name, (host, _) in self._queues.items():
                    if host.paused_until > now:
                        wake_at = min(wake_at, host.paused_until)
                    elif self._has_room(host):
                        return self._begin(name, now)
                self._changed.wait(wake_at - now if wake_at < math.inf else None)
            return None

    def _has_room(self, host: Host) -> bool:
        if host.active >= min(self._host_limit, host.limit):
            return False
        free = self._settings.connections - len(self._active)
        return len(self._hosts) == 1 or host.active < TAKEN_FOR_EACH_FREE * free

    def _begin(self, name: str, now: float) -> tuple[Fetch[Any], _Request]:
        host, queue = self._queues.pop(name)
        if host.is_failing:  # bad URLs tend to be neighbours, so the next is drawn from all
            queue.rotate(self._random.randrange(len(queue)))
        if host.needs_probe:
            host.note_probe(now)
            fetch: Fetch[Any] = Fetch(queue[0].next_url, self._probe)
            fetch.failed_tries = self._settings.retries  # it gets no second try
        else:
            fetch = queue.popleft()
        if queue:
            self._queues[name] = host, queue  # hosts take turns
        host.active += 1
        request = _Request(name, host, now, now + self._settings.total_seconds - fetch.seconds)
        self._active[fetch] = request
        self._wake_a_thread()
        return fetch, request

    def _wake_a_thread(self) -> None:
        """Each thread that begins a request wakes the next, as long as there is work."""
        if not self._queues and not self._retries:
            return
        if len(self._active) < self._threads:
            self._changed.notify()
        elif self._threads < self._settings.connections:
            self._threads += 1
            # Unlike an executor's, these threads don't hold up the exit after Ctrl-C.
            threading.Thread(target=self._work, name="fetch", daemon=True).start()

    def _enqueue(self, fetch: Fetch[Any]) -> None:
        name = host_of(fetch.next_url)
        if name in self._queues:
            host, queue = self._queues[name]
        else:
            host, queue = self._hosts.get(name) or Host(self._settings), deque()
            self._hosts.put(name, host)
        if host.is_dead(time.monotonic()) or (host.needs_probe and fetch.failed_tries):
            _fail_for_dead_host(fetch, host)
            return
        self._queues[name] = host, queue
        if fetch.is_urgent or fetch.redirects:  # a signed redirect soon expires
            queue.appendleft(fetch)
        else:
            queue.append(fetch)

    def _settle(self, fetch: Fetch[Any], reply: object) -> None:
        """Takes what a request returned or raised."""
        name, host, began, _ = self._active.pop(fetch)
        now = time.monotonic()
        fetch.seconds += now - began
        if isinstance(reply, UnreachableError):
            host.note_failure(reply, fetch.failed_tries == 0, began, now)
        elif not isinstance(reply, Redirect) or host_of(reply.url) != name:
            host.note_answer(now)
        host.active -= 1
        self._fail_queue_if_dead(name, now)

        if isinstance(reply, UnreachableError):
            self._retry(fetch, reply, now)
        elif isinstance(reply, Redirect):
            self._redirect(fetch, reply.url)
        elif isinstance(reply, RowError):
            fetch.outcome.set_result(Failure(str(reply), is_lasting=True))
        elif isinstance(reply, Exception):
            cause = f"the URL can't be read ({type(reply).__name__})"  # its text may hold secrets
            fetch.outcome.set_result(Failure(cause, is_lasting=False))
        else:
            fetch.outcome.set_result(reply)

    def _redirect(self, fetch: Fetch[Any], url: str) -> None:
        fetch.redirects += 1
        fetch.next_url = url
        if fetch.redirects > MOST_REDIRECTS:
            cause = f"the URL redirects more than {MOST_REDIRECTS} times"
            fetch.outcome.set_result(Failure(cause, is_lasting=True))
        else:
            self._enqueue(fetch)

    def _retry(self, fetch: Fetch[Any], error: UnreachableError, now: float) -> None:
        fetch.failed_tries += 1
        pause = max(error.retry_after, pause_after(fetch.failed_tries))
        fetch.seconds += pause
        if not error.may_retry:
            cause = str(error)
        elif fetch.failed_tries > self._settings.retries:
            cause = f"{error}; tries: {fetch.failed_tries} (fetch.retries)"
        elif fetch.seconds > self._settings.total_seconds:
            cause = f"{error}, and waiting {pause:g} s would pass fetch.total_seconds"
        else:
            fetch.next_url = fetch.url
            fetch.redirects = 0
            heapq.heappush(self._retries, (now + pause, next(self._retry_numbers), fetch))
            return
        fetch.outcome.set_result(Failure(cause, is_lasting=False))

    def _sweep(self) -> None:
        """Ends the waits for probes and requests that take too long."""
        with self._changed:
            now = time.monotonic()
            for fetch, request in list(self._active.items()):
                self._fail_queue_if_dead(request.host_name, now)
                if now > request.deadline + OVERDUE_SECONDS:
                    # A thread that hangs in a library can't be stopped, so another takes its place.
                    self._threads -= 1
                    self._settle(fetch, too_slow(self._settings))
                    self._wake_a_thread()

    def _fail_queue_if_dead(self, name: str, now: float) -> None:
        if name in self._queues and self._queues[name][0].is_dead(now):
            host, queue = self._queues.pop(name)
            for fetch in queue:
                _fail_for_dead_host(fetch, host)


def _fail_for_dead_host(fetch: Fetch[Any], host: Host) -> None:
    cause = f"the host is taken for dead, since its last URLs all failed: {host.last_cause}"
    fetch.outcome.set_result(Failure(cause, is_lasting=False))
