"""Cuts the store's clock into periods, so that an entry's last use tells which run used it."""

from bisect import bisect_right
from typing import Any, NamedTuple

import msgpack

from mmbatch.pipeline.store.accounts import Accounts
from mmbatch.pipeline.store.environment import PERIODS

MOST_PERIODS = 1000  # earlier ones count as one


class StoreRun(NamedTuple):
    """The run that uses a store. All its replicas give the same."""

    run_id: str
    dataset: bytes  # equal for runs on one input
    item_count: int | None = None  # of the distinct items that it will use, if that is known


class Period(NamedTuple):
    start: int
    end: int
    run_id: str
    dataset: bytes


class Periods:
    """A period begins with a run, or with its next pass over its items, and lasts until the next.

    What concurrent runs use falls in the period of the one that began last.
    """

    def __init__(self, accounts: Accounts, run: StoreRun | None) -> None:
        self._accounts = accounts
        self._run = run
        self._last_read: tuple[bytes, bytes] | None = None
        self.start = 0  # of this run's current period
        self.earlier: list[Period] = []  # oldest first
        self._run_starts: dict[str, int] = {}  # of the other runs, by their id

    def refresh(self, txn: Any) -> None:
        """Begins the run's first period, or follows one that another replica has begun."""
        if self._run is None:
            return
        cursor = txn.cursor(self._accounts.tables[PERIODS])
        if cursor.last() and cursor.item() == self._last_read:
            return
        if not self._read(txn, self._run):
            self.begin(txn)

    def begin(self, txn: Any) -> None:
        if self._run is None:
            return
        table = self._accounts.tables[PERIODS]
        start = self._accounts.add_to_counter(txn, b"clock", 1)
        txn.put(start.to_bytes(8), msgpack.packb([self._run.run_id, self._run.dataset]), db=table)
        cursor = txn.cursor(table)
        if txn.stat(table)["entries"] > MOST_PERIODS and cursor.first():
            cursor.delete()
        self._read(txn, self._run)

    def at(self, time: int) -> Period:
        """`time` is before `start`."""
        position = bisect_right(self.earlier, time, key=lambda period: period.start)
        return self.earlier[position - 1]

    def start_of_run_at(self, time: int) -> int:
        """When the earlier run that was going at `time` began. 0 if that was this run."""
        if time >= self.start:
            return 0
        return self._run_starts.get(self.at(time).run_id, 0)

    def _read(self, txn: Any, run: StoreRun) -> bool:
        """False if the run has no period."""
        periods = []
        start, run_id, dataset = 0, "", b""
        own_count = 0
        run_starts: dict[str, int] = {}
        for key, record in txn.cursor(self._accounts.tables[PERIODS]):
            periods.append(Period(start, int.from_bytes(key), run_id, dataset))
            start = int.from_bytes(key)
            run_id, dataset = msgpack.unpackb(record)
            if run_id == run.run_id:
                self.start = start
                own_count = len(periods)
            else:
                run_starts.setdefault(run_id, start)
            self._last_read = (key, record)
        self.earlier = periods[:own_count]
        self._run_starts = run_starts
        return own_count > 0
