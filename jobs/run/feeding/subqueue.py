"""Requests that have left the queue, and wait for one store's replicas."""

from collections import deque
from typing import NamedTuple

from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.stages.ordering import PARCEL_REQUESTS

REQUEST_BYTES = 2048  # of memory, beside its text


class Waiting(NamedTuple):
    request: Request
    items: list[Item]
    share: float  # of the queue's parcel that it came in, which had a limit on its media's bytes
    size: int  # in memory

    @classmethod
    def of(cls, request: Request, share: float) -> "Waiting":
        items = []
        size = REQUEST_BYTES + len(request.options)
        for message in request.messages:
            for part in message.parts:
                if isinstance(part, str):
                    size += len(part)
                else:
                    items.append(part.item)
        return cls(request, items, share, size)


class Subqueue:
    """Requests in the queue's order, so that those which share an item are still neighbours."""

    def __init__(self) -> None:
        self.waiting: deque[Waiting] = deque()
        self.size = 0

    def __len__(self) -> int:
        return len(self.waiting)

    def add(self, waiting: Waiting) -> None:
        self.waiting.append(waiting)
        self.size += waiting.size

    def take_all(self) -> list[Waiting]:
        taken = list(self.waiting)
        self.waiting.clear()
        self.size = 0
        return taken

    def next_parcel(self, most_items: int, enough_requests: int) -> list[Request]:
        """Like the queue's, it ends where a new item begins, if it can."""
        parcel: list[Request] = []
        items: set[Item] = set()
        share = 0.0
        while self.waiting and len(parcel) < PARCEL_REQUESTS:
            first = self.waiting[0]
            is_new = not items.issuperset(first.items)
            share += first.share
            if parcel and is_new and (len(items) >= most_items or share > 1.001):
                break
            if len(parcel) >= enough_requests and (is_new or not items):
                break
            self.waiting.popleft()
            self.size -= first.size
            parcel.append(first.request)
            items.update(first.items)
        return parcel
