"""Runs the scan in a thread of its own, so that rows are answered while it goes on."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

from mmbatch.jobs.run.scanning.assembly import Scanning
from mmbatch.jobs.run.scanning.split_in_scan import SplitInScan
from mmbatch.jobs.run.steps.queues import Queues

WAIT_SECONDS = 0.2
FAR_AHEAD_REQUESTS = 32_768
PAUSE_TIMES_SCAN = 3
STOP_SECONDS = 2.0  # a thread that hangs on the input is left behind


class BackgroundScan:
    def __init__(
        self,
        scanning: Scanning,
        limit: int | None,
        queues: Queues,
        take: Callable[[SplitInScan], None],
        wake: Callable[[], None],
    ) -> None:
        """`take` gets each split. `wake` is called whenever the driver may have more to do."""
        self._scanning = scanning
        self._limit = limit
        self._queues = queues
        self._take = take
        self._wake = wake
        self._thread = threading.Thread(target=self._run, name="mmbatch-scan", daemon=True)
        self._stopped = threading.Event()
        self._error: BaseException | None = None
        self._started = time.perf_counter()
        self._ended: float | None = None
        self._seconds_paused = 0.0
        self.waits_for_room = False  # in the scratch folder

    @property
    def has_ended(self) -> bool:
        """Raises the error that ended it, if there was one."""
        if self._error:
            raise self._error
        return self._ended is not None

    @property
    def seconds(self) -> float:
        """Without its waits for a first worker and for the model."""
        waited = self._seconds_paused + self._scanning.scanners.seconds_without_workers
        return max(0.0, (self._ended or time.perf_counter()) - self._started - waited)

    @property
    def lacks_workers(self) -> bool:
        return self._scanning.scan.lacks_workers

    def start(self) -> None:
        self._started = time.perf_counter()
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._scanning.scan.stop()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        cuts = self._scanning.cutter.cuts(self._limit)
        try:
            with closing(self._scanning.scan.splits(cuts, self._wait_for_room)) as splits:
                for split in splits:
                    self.waits_for_room = False
                    self._take(split)
                    self._wake()
                    self._yield_to_decoding(split.scanned.seconds)
            self._ended = time.perf_counter()
        except BaseException as error:
            self._error = error
        self._wake()

    def _yield_to_decoding(self, scan_seconds: float) -> None:
        """At full speed, a scan that is far ahead of the model would starve it of parcels."""
        started = time.perf_counter()
        workers = len(self._scanning.scanners.workers) or 1
        end = started + PAUSE_TIMES_SCAN * scan_seconds / workers
        while self._queues.current.waiting >= FAR_AHEAD_REQUESTS and time.perf_counter() < end:
            if self._stopped.wait(min(WAIT_SECONDS, end - time.perf_counter())):
                break
        self._seconds_paused += time.perf_counter() - started

    def _wait_for_room(self) -> None:
        started = time.perf_counter()
        self.waits_for_room = True
        self._wake()
        self._scanning.splits.wait_for_finished(WAIT_SECONDS)
        self._seconds_paused += time.perf_counter() - started
