"""Chooses what leaves a full store: first what this run is least likely to ask for.

A job uses each item about once, and the next job uses them all again. Least recent use would then
always evict what comes next. So a run that meets the items of an earlier dataset spares that
dataset's entries, and makes room among those that it has already used.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.store.accounts import KEY_BYTES, Accounts
from mmbatch.pipeline.store.environment import EVICTED
from mmbatch.pipeline.store.key_filter import SHORT_KEY_BYTES
from mmbatch.pipeline.store.periods import Periods, StoreRun
from mmbatch.pipeline.store.pins import pinned_keys

RECENT_SHARE = 0.05  # of the entries: those used last go last, as a request may follow for them
EVICTIONS_PER_ENTRY = 16  # that are remembered
FEWEST_EVICTIONS = 250_000
NEIGHBOURS_COMPARED = 8


class _Evicted(NamedTuple):
    last_use: int
    time: int


class Eviction:
    """Its methods work inside the caller's write transaction."""

    def __init__(self, accounts: Accounts, run: StoreRun | None) -> None:
        self._accounts = accounts
        self._periods = Periods(accounts, run)
        self._item_count = run.item_count if run else None
        self._datasets_met: set[bytes] = set()
        self._has_misjudged = False  # it evicted an earlier run's entry, and then needed it
        self._written_items = 0
        self._written_bytes = 0

    def note_look_up(self, txn: Any, keys: list[ItemKey]) -> None:
        """Learns which datasets the run draws on. It comes before the keys are marked as used."""
        periods = self._periods
        periods.refresh(txn)
        for key in keys:
            last_use = self._note_miss(txn, key)
            account = self._accounts.get(txn, key)
            if account:
                last_use = account.last_use
            if last_use is not None and last_use < periods.start:
                self._datasets_met.add(periods.at(last_use).dataset)

    def make_room(self, txn: Any, capacity: int, written: Mapping[ItemKey, int]) -> None:
        """`written` has the sizes of what was just put.

        A dataset that changes must lose its former items. So an item that the store has never had
        may replace any spared entry, and one that an earlier run used may replace an entry that
        has lain unused since that run began.
        """
        self._periods.refresh(txn)
        replacing: Counter[int] = Counter()
        for key, size in written.items():
            is_whole = self._accounts.get(txn, key) is not None  # windows come before their entry
            self._written_items += is_whole
            self._written_bytes += size
            evicted = self._evicted(txn, key)
            if evicted is None:
                replacing[self._periods.start] += size
                continue
            replacing[self._periods.start_of_run_at(evicted.last_use)] += size
            if is_whole:
                txn.delete(key[:SHORT_KEY_BYTES], db=self._accounts.tables[EVICTED])
        self.evict(txn, capacity, replacing)

    def evict(self, txn: Any, capacity: int, replacing: Mapping[int, int]) -> None:
        """`replacing` maps a time to how many bytes may go of spared entries used before it."""
        accounts = self._accounts
        excess = accounts.counter(txn, b"bytes") - capacity
        if excess <= 0:
            return
        self._periods.refresh(txn)
        pinned = pinned_keys(txn, accounts.tables["pins"])
        start = self._periods.start
        end = accounts.counter(txn, b"clock") + 1
        recent = max(start, end - int(accounts.count(txn) * RECENT_SHARE))

        freed = self._free(txn, self._of_other_datasets(txn), excess, pinned)
        if self._run_fits(capacity):
            replacing = {start: excess}
        for time, size in sorted(replacing.items()):
            spared = accounts.last_used(txn, 0, time)
            freed += self._free(txn, spared, min(size, excess - freed), pinned)
        used = accounts.last_used(txn, start, recent)
        freed += self._free(txn, used, excess - freed, pinned, count_pinned=True)
        self._free(txn, accounts.last_used(txn, 0, end), excess - freed, pinned)

    def _note_miss(self, txn: Any, key: ItemKey) -> int | None:
        """If the store has evicted the item, returns its last use."""
        evicted = self._evicted(txn, key)
        if evicted is None:
            return None
        start = self._periods.start
        if evicted.last_use < start <= evicted.time:
            self._has_misjudged = True
        distance = self._accounts.counter(txn, b"clock") - evicted.last_use
        if evicted.last_use >= start and distance >= self._accounts.count(txn):
            self._periods.begin(txn)  # the run goes through its items again, as for another task
        return evicted.last_use

    def _run_fits(self, capacity: int) -> bool:
        """Whether all its items would, by the size of those that it has written."""
        if self._item_count is None or not self._written_items:
            return False
        return self._item_count * self._written_bytes <= capacity * self._written_items

    def _of_other_datasets(self, txn: Any) -> Iterator[ItemKey]:
        if self._has_misjudged:
            return
        for period in self._periods.earlier:
            if period.dataset not in self._datasets_met:
                yield from self._accounts.last_used(txn, period.start, period.end)

    def _free(
        self,
        txn: Any,
        keys: Iterable[ItemKey],
        wanted: int,
        pinned: set[ItemKey],
        *,
        count_pinned: bool = False,
    ) -> int:
        """Evicts `keys` in order until `wanted` bytes are free, and returns how many are.

        With `count_pinned`, a pinned entry counts as free, because it can go once it is released.
        """
        freed = 0
        if wanted <= 0:
            return freed
        for key in keys:
            account = self._accounts.get(txn, key)
            assert account
            if key[:KEY_BYTES] not in pinned:
                freed += self._accounts.delete(txn, key)
                self._remember(txn, key, account.last_use)
            elif count_pinned:
                freed += account.size
            if freed >= wanted:
                break
        return freed

    def _evicted(self, txn: Any, key: ItemKey) -> _Evicted | None:
        record = txn.get(key[:SHORT_KEY_BYTES], db=self._accounts.tables[EVICTED])
        if record is None:
            return None
        return _Evicted(int.from_bytes(record[:8]), int.from_bytes(record[8:]))

    def _remember(self, txn: Any, key: ItemKey, last_use: int) -> None:
        table = self._accounts.tables[EVICTED]
        short_key = key[:SHORT_KEY_BYTES]
        most = max(FEWEST_EVICTIONS, EVICTIONS_PER_ENTRY * self._accounts.count(txn))
        if txn.stat(table)["entries"] >= most:
            # Keys are hashes, so a key's neighbours are a random sample. The oldest of them goes.
            cursor = txn.cursor(table)
            if not cursor.set_range(short_key):
                cursor.first()
            neighbours = dict(islice(cursor, NEIGHBOURS_COMPARED))
            txn.delete(min(neighbours, key=neighbours.__getitem__), db=table)
        now = self._accounts.counter(txn, b"clock")
        txn.put(short_key, last_use.to_bytes(8) + now.to_bytes(8), db=table)
