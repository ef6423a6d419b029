"""Requests that wait for one store's replicas, and which store a request should wait for."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmbatch.pipeline.protocol import StoreContents
from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.stages.ordering import PARCEL_REQUESTS
from mmbatch.pipeline.store.key_filter import Probes

HELD_SCORE = 1000  # an item that a store has evicted scores 1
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


class Lane:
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


def best_stores(batch: list[Waiting], stores: Mapping[bytes, StoreContents]) -> list[bytes | None]:
    """For each request, the store that holds most of its items. None if no store is better.

    An item that none holds goes to the store that evicted it. Any other would take it for new data,
    and evict for it what this run still needs.
    """
    numbers: dict[Item, int] = {}
    uses = []
    starts = []
    positions = []
    for position, waiting in enumerate(batch):
        if waiting.items:
            positions.append(position)
            starts.append(len(uses))
            for item in waiting.items:
                uses.append(numbers.setdefault(item, len(numbers)))
    best: list[bytes | None] = [None] * len(batch)
    if not (uses and stores):
        return best

    scores, spread = _item_scores(list(numbers), stores)
    # The fraction settles a tie, alike for requests that begin with the same item.
    by_request = np.add.reduceat(scores[:, uses], starts, axis=1)
    first_items = np.array(uses)[starts]
    winners = (by_request + spread[:, first_items]).argmax(axis=0).tolist()
    worst = by_request.min(axis=0) if len(stores) > 1 else 0
    is_better = (by_request.max(axis=0) > worst).tolist()
    identities = list(stores)
    for position, winner, counts in zip(positions, winners, is_better, strict=True):
        if counts:
            best[position] = identities[winner]
    return best


def _item_scores(
    items: list[Item], stores: Mapping[bytes, StoreContents]
) -> tuple[np.ndarray, np.ndarray]:
    """By store and item: what the store knows of it, and a fraction that is as good as random."""
    probes_by_recipe: dict[bytes, Probes] = {}  # hosts with other hardware may have other keys
    scores = np.empty((len(stores), len(items)), np.int64)
    spread = np.empty(scores.shape)
    for row, (identity, contents) in enumerate(stores.items()):
        recipe = contents.keys.recipe
        if recipe not in probes_by_recipe:
            keys = [contents.keys(item.modality, item.identity) for item in items]
            probes_by_recipe[recipe] = Probes(keys)
        probes = probes_by_recipe[recipe]
        scores[row] = np.where(contents.held.has(probes), HELD_SCORE, contents.evicted.has(probes))
        spread[row] = (probes.words ^ int.from_bytes(identity[:4])) / 2**32
    return scores, spread
