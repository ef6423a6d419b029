"""Decides which request goes to which URL, and when. It sends nothing itself."""

import heapq
import itertools
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 15.0
GROWTH = 0.25  # of a narrowed window, for each answer
SETBACKS_BEFORE_DOWN = 2
MOST_ROWS_TOGETHER = 256  # a prefix that all rows share must not leave the other URLs idle

CallT = TypeVar("CallT")


class Ticket(NamedTuple, Generic[CallT]):
    number: int  # its place in the job's order, which it keeps when it is sent again
    prefix: bytes
    call: CallT


@dataclass(eq=False)
class Endpoint(Generic[CallT]):
    """One URL."""

    number: int
    window: float  # how many requests it may have at once
    in_flight: int = 0
    waiting: list[Ticket[CallT]] = field(default_factory=list)  # a heap; it has their prefixes
    setbacks: int = 0  # pauses since its last answer
    paused_at: float = -1.0
    paused_until: float = 0.0
    failing_since: float | None = None

    @property
    def is_down(self) -> bool:
        return self.setbacks >= SETBACKS_BEFORE_DOWN

    def has_room(self, now: float) -> bool:
        return now >= self.paused_until and self.in_flight + 1 <= self.window


class Router(Generic[CallT]):
    """Requests come sorted, and leave in that order, so a prefix is used up while it is cached.

    A URL with room takes the next prefix, and gets the rows that share it.
    """

    def __init__(self, url_count: int, connections: int) -> None:
        self.endpoints = [Endpoint[CallT](number, connections) for number in range(url_count)]
        self._connections = connections
        self._unassigned: list[Ticket[CallT]] = []  # a heap
        self._numbers = itertools.count()
        self._prefix = b""  # the latest that was assigned
        self._home = self.endpoints[0]
        self._rows_together = 0

    @property
    def is_stocked(self) -> bool:
        """Whether every URL could be filled again from what waits."""
        return len(self._unassigned) >= self._connections * len(self.endpoints)

    def add(self, call: CallT, prefix: bytes) -> None:
        heapq.heappush(self._unassigned, Ticket(next(self._numbers), prefix, call))

    def next_to_send(self, now: float) -> tuple[Endpoint[CallT], Ticket[CallT]] | None:
        for endpoint in sorted(self.endpoints, key=lambda one: (one.is_down, one.in_flight)):
            if not endpoint.has_room(now):
                continue
            while self._unassigned and not endpoint.waiting:
                self._assign_next(endpoint)
            if endpoint.waiting:
                endpoint.in_flight += 1
                return endpoint, heapq.heappop(endpoint.waiting)
        # The last URL that looked may have passed rows to one that had looked before it.
        if any(endpoint.waiting and endpoint.has_room(now) for endpoint in self.endpoints):
            return self.next_to_send(now)
        return None

    def answered(self, endpoint: Endpoint[CallT]) -> None:
        """The URL has shown that it works."""
        endpoint.setbacks = 0
        endpoint.failing_since = None
        endpoint.window = min(endpoint.window + GROWTH, self._connections)

    def pause(
        self, endpoint: Endpoint[CallT], sent: float, now: float, wait: float, *, crowded: bool
    ) -> None:
        """After a failure. Requests that were on their way together count as one setback."""
        if endpoint.failing_since is None:
            endpoint.failing_since = now
        if sent >= endpoint.paused_at:
            wait = max(wait, min(FIRST_PAUSE * 2 ** min(endpoint.setbacks, 16), LONGEST_PAUSE))
            endpoint.setbacks += 1
            endpoint.paused_at = now
            if crowded or endpoint.is_down:
                endpoint.window = max(1.0, endpoint.window / 2)
        endpoint.paused_until = max(endpoint.paused_until, now + wait)

    def give_back(self, endpoint: Endpoint[CallT], ticket: Ticket[CallT]) -> None:
        """It stays with its prefix, unless the URL is down: then all its rows go to the others."""
        heapq.heappush(endpoint.waiting, ticket)
        if endpoint.is_down:
            while endpoint.waiting:
                heapq.heappush(self._unassigned, endpoint.waiting.pop())
            if self._home is endpoint:
                self._prefix = b""

    def outage_seconds(self, now: float) -> float:
        """For how long no URL has worked."""
        seconds = []
        for endpoint in self.endpoints:
            if endpoint.failing_since is None:
                return 0.0
            seconds.append(now - endpoint.failing_since)
        return min(seconds)

    def _assign_next(self, free: Endpoint[CallT]) -> None:
        ticket = heapq.heappop(self._unassigned)
        if ticket.prefix != self._prefix or self._rows_together >= MOST_ROWS_TOGETHER:
            self._prefix = ticket.prefix
            self._home = free
            self._rows_together = 0
        self._rows_together += 1
        heapq.heappush(self._home.waiting, ticket)
