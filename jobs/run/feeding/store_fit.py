"""Works out what `store_size` would hold all the items that a run uses."""

import math
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.protocol import Encoded, StoreLookup

SAMPLE_ITEMS = 8192  # at most, for each store
SAMPLING_MARGIN = 1.05
UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "KB": 10**3}


class DistinctSize:
    """The size of distinct items together. Of many, it keeps only those with the lowest keys."""

    def __init__(self) -> None:
        self._sizes: dict[ItemKey, int] = {}
        self._halvings = 0
        self._limit = b"\xff" * 33  # above every key

    @property
    def total(self) -> int:
        return sum(self._sizes.values()) << self._halvings

    @property
    def margin(self) -> float:
        return SAMPLING_MARGIN if self._halvings else 1.0

    def add(self, sizes: Mapping[ItemKey, int]) -> None:
        for key, size in sizes.items():
            if key < self._limit:
                self._sizes[key] = size
        while len(self._sizes) > SAMPLE_ITEMS:
            self._halvings += 1
            self._limit = (1 << 64 - self._halvings).to_bytes(8)
            self._sizes = {key: size for key, size in self._sizes.items() if key < self._limit}


class StoreFit:
    def __init__(self) -> None:
        self._by_store: dict[bytes, DistinctSize] = defaultdict(DistinctSize)
        self._capacity = 0

    def watch(self, event: object) -> None:
        if isinstance(event, StoreLookup | Encoded) and event.use:
            self._by_store[event.use.store].add(event.use.sizes)
            self._capacity = event.use.capacity

    def report(self) -> dict[str, Any]:
        """`store_size` caps each host's store, so the one that was given the most decides."""
        fullest = max(self._by_store.values(), key=attrgetter("total"), default=DistinctSize())
        return fit_of(fullest.total, self._capacity, fullest.margin)


def fit_of(size: int, capacity: int, margin: float = 1.0) -> dict[str, Any]:
    """The keys of a report or a plan. The size is rounded up to two digits."""
    needed = math.ceil(size * margin)
    step = 10 ** max(0, len(str(needed)) - 2)
    return {
        "store_size_needed": math.ceil(needed / step) * step,
        "store_too_small": 0 < capacity < size,  # 0 asks for no store
    }


def size_advice(size_needed: int) -> str:
    size = str(size_needed)
    for unit, unit_bytes in UNITS.items():
        if size_needed >= unit_bytes:
            size = f"{size_needed / unit_bytes:g}{unit}"
            break
    return (
        "The items don't all fit in the store, so another job on them encodes some again. "
        f"`store_size: {size}` would hold them."
    )
