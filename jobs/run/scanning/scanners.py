"""Chooses who scans a split: a decode worker, or the driver where no worker can."""

import pickle
import threading
import time
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace

from mmbatch.jobs.cluster.workers import DECODE, Cluster, Worker, WorkerLost
from mmbatch.jobs.run.scanning.known_sources import KnownSources
from mmbatch.jobs.run.scanning.readers import Readers, RunOnWorker, remove_spool, scan_split
from mmbatch.jobs.scan.reach import sees_these_files
from mmbatch.jobs.scan.split_scanner import still_hold
from mmbatch.jobs.scan.splits import BatchSplit
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask, Unknown

HEAVY_ROW_BYTES = 8 << 10  # to hash such rows is less work than to send them
MOST_LOSSES = 3
WORKER_SECONDS = 60.0  # that the scan waits for a local worker to come up
POLL_SECONDS = 0.02


class Scanners:
    """Threads may share it."""

    def __init__(
        self,
        readers: Readers,
        known: KnownSources,
        cluster: Cluster | None = None,
        run_id: str = "",
        *,
        is_remote: bool = False,
    ) -> None:
        """Without a cluster, the driver scans everything."""
        self.run = RunOnWorker(run_id, pickle.dumps(readers.settings), is_remote)
        self._readers = readers
        self._known = known
        self._cluster = cluster
        self._lock = threading.Lock()
        self._load: Counter[Worker] = Counter()
        self._blind_hosts: set[str] = set()
        self._stopped = threading.Event()
        self.seconds_without_workers = 0.0
        self._waits = bool(cluster) and not is_remote and readers.settings.may_have_media

    @property
    def workers(self) -> list[Worker]:
        """Those that see what the driver sees, as far as is known."""
        present = self._cluster.workers(DECODE) if self._cluster else []
        return list(filter(self.can_read, present))

    def can_read(self, worker: Worker) -> bool:
        return bool(self._cluster) and worker.host not in self._blind_hosts

    def scan(self, task: ScanTask, preferred: Worker | None) -> tuple[ScannedSplit, Worker | None]:
        """Also returns the worker that did it."""
        split = task.split
        if isinstance(split, BatchSplit) and split.size > HEAVY_ROW_BYTES * split.row_count:
            return self._scan_on(None, task), None
        needs_no_media = not (task.wanted or self.workers)  # so an idle night awaits no worker
        if needs_no_media and task.notes and still_hold(task.notes, self._readers.settings):
            return ScannedSplit(task.notes), None
        for _ in range(MOST_LOSSES):
            worker = self._choose(preferred)
            if worker is None:
                break
            try:
                return self._scan_with_check(worker, task)
            except WorkerLost:
                if not (self.run.is_remote or task.notes):
                    self._readers.spools.remove(task.number)
            finally:
                with self._lock:
                    self._load[worker] -= 1
        return self._scan_on(None, task), None

    def remove_spool(self, split_number: int, workers: set[Worker]) -> None:
        self._readers.spools.remove(split_number)
        if self._cluster and self.run.is_remote:
            for worker in workers.intersection(self._cluster.workers(DECODE)):
                with suppress(WorkerLost):
                    self._cluster.submit_beside(
                        worker, remove_spool, self.run, split_number
                    ).result()

    def stop(self) -> None:
        self._stopped.set()
        self._readers.stop()

    def _choose(self, preferred: Worker | None) -> Worker | None:
        with self._lock:
            deadline = time.monotonic() + WORKER_SECONDS
            while self._waits and not self.workers:
                started = time.monotonic()
                if self._stopped.wait(POLL_SECONDS):
                    raise CancelledError
                self.seconds_without_workers += time.monotonic() - started
                self._waits = started < deadline
            workers = self.workers
            if not workers:
                return None
            worker = min(workers, key=lambda one: (one != preferred, self._load[one]))
            self._load[worker] += 1
            return worker

    def _scan_with_check(
        self, worker: Worker, task: ScanTask
    ) -> tuple[ScannedSplit, Worker | None]:
        """The driver has the last word on whatever a worker can't read."""
        try:
            scanned = self._scan_on(worker, task)
        except (WorkerLost, CancelledError):
            raise
        except Exception:  # its host may lack a file, a library or credentials
            own = self._scan_on(None, task)
            self._leave_out(worker)
            return own, None
        if not self.run.is_remote:
            return scanned, worker
        sees_files = sees_these_files(scanned.stamps, scanned.notes)
        if sees_files and not scanned.has_silent_scheme:
            return scanned, worker
        if scanned.spooled_bytes and not task.notes:
            self.remove_spool(task.number, {worker})
        own = self._scan_on(None, task)
        own.bytes_read += scanned.bytes_read
        if not (sees_files and own.has_silent_scheme):
            self._leave_out(worker)
        return own, None

    def _leave_out(self, worker: Worker) -> None:
        if self.run.is_remote:
            self._blind_hosts.add(worker.host)

    def _scan_on(self, worker: Worker | None, task: ScanTask) -> ScannedSplit:
        """Without a worker, on the driver."""
        task = replace(
            task,
            is_remote=bool(worker) and self.run.is_remote,
            fetching_processes=len(self.workers) if worker else 1,
            asks=self._known.has_any and self._readers.settings.may_have_media,
        )
        while True:
            if worker and self._cluster:
                reply = self._cluster.submit_beside(worker, scan_split, self.run, task).result()
            else:
                reply = self._readers.scan(task)
            if not isinstance(reply, Unknown):
                self._known.add_fetched(reply.fetched)
                return reply
            known, fetched = self._known.find(reply.keys)
            task = replace(task, known=known, fetched=fetched, asks=False)
