"""Has many splits scanned at once, and gives them out in the input's order."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace

from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.run.scanning.open_splits import OpenSplit, OpenSplits
from mmbatch.jobs.run.scanning.readers import Readers
from mmbatch.jobs.run.scanning.record import Record
from mmbatch.jobs.run.scanning.scanners import Scanners
from mmbatch.jobs.run.scanning.sizes import SplitSizes
from mmbatch.jobs.run.scanning.split_in_scan import SplitInScan
from mmbatch.jobs.run.steps.resolving import Resolver
from mmbatch.jobs.scan.prompts import MOST_WARNINGS
from mmbatch.jobs.scan.request_hashes import RequestHasher
from mmbatch.jobs.scan.splits import BatchSplit, FileSplit
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask

FEWEST_AT_ONCE = 8  # so that one slow host doesn't leave the other connections idle
MOST_AT_ONCE = 128
logger = logging.getLogger("mmbatch")


class Scan:
    def __init__(
        self,
        readers: Readers,
        scanners: Scanners,
        record: Record,
        hasher: RequestHasher,
        resolver: Resolver,
        sizes: SplitSizes,
        splits: OpenSplits,
    ) -> None:
        self._settings = readers.settings
        self._spools = readers.spools
        self._scanners = scanners
        self._record = record
        self._hasher = hasher
        self._resolver = resolver
        self._sizes = sizes
        self._splits = splits
        self._numbers = itertools.count()
        self._warnings: set[str] = set()
        self._stopped = threading.Event()
        self._pending: deque[Future[SplitInScan]] = deque()

    @property
    def lacks_workers(self) -> bool:
        """More would not speed up one long file."""
        return len(self._pending) > max(1, len(self._scanners.workers))

    def splits(
        self, cuts: Iterable[Cut], when_full: Callable[[], None]
    ) -> Generator[SplitInScan, None, None]:
        """`when_full` is called while the scan waits for room in the scratch folder.

        Each split that is given out must be finished in `OpenSplits`, sooner or later.
        """
        pending = self._pending = deque()
        pool = ThreadPoolExecutor(MOST_AT_ONCE, "mmbatch-scan")
        try:
            self._sizes.fit_into(self._download_room)
            for cut in cuts:
                while not self._may_open(cut, len(pending)):
                    if pending:
                        yield self._complete(pending.popleft().result())
                    else:
                        when_full()
                before = pending[-1] if pending and cut.follows else None
                pending.append(pool.submit(self._scan, self._open(cut), before))
                self._sizes.fit_into(self._download_room)
            while pending:
                yield self._complete(pending.popleft().result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        self._stopped.set()
        self._scanners.stop()

    @property
    def _at_once(self) -> int:
        return min(max(FEWEST_AT_ONCE, 2 * len(self._scanners.workers)), MOST_AT_ONCE)

    @property
    def _download_room(self) -> int:
        """Of one split. The scratch folder's other half is for those that wait for the model."""
        return self._splits.scratch_size // (2 * self._at_once)

    def _may_open(self, cut: Cut, in_scan: int) -> bool:
        if self._stopped.is_set():
            raise CancelledError
        for number, split in self._splits.take_finished().items():
            self._scanners.remove_spool(number, split.spooling_workers)
        return in_scan < self._at_once and self._splits.has_room(self._room_for(cut))

    def _room_for(self, cut: Cut) -> int:
        return self._download_room + (cut.split.size if isinstance(cut.split, BatchSplit) else 0)

    def _open(self, cut: Cut) -> SplitInScan:
        number = next(self._numbers)
        file = None
        if isinstance(cut.split, FileSplit):
            file = replace(cut.split, start=0)
        self._splits.open(number, OpenSplit(self._room_for(cut), file))
        recorded = self._record.notes_of(cut.span)
        return SplitInScan(number, cut, self._settings.slots_a_row, self._download_room, recorded)

    def _scan(self, split: SplitInScan, before: Future[SplitInScan] | None) -> SplitInScan:
        """In a thread of the pool. It can only guess how a sampled row's repeats are numbered."""
        if before:
            split.worker = before.result().worker
        notes = split.recorded
        recheck = self._settings.recheck
        if notes:
            split.scanned = ScannedSplit(notes)
            self._find_lacking(split)
        if not notes or recheck == "all" or (notes.has_sources and recheck == "changed"):
            self._scan_once(split, checks_notes=True)
        self._scan_lacking(split)
        return split

    def _complete(self, split: SplitInScan) -> SplitInScan:
        if split.scanned.notes.seeds:
            self._find_lacking(split)
            self._scan_lacking(split)
        scanned = split.scanned
        self._hasher.count(split.hashes)
        self._sizes.learn(scanned)
        used = scanned.spooled_bytes
        if split.lacking:
            for file, content in scanned.held.items():
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(content)
                used += len(content)
        self._splits.resize(split.number, used)
        for warning in scanned.warnings:
            if warning not in self._warnings and len(self._warnings) < MOST_WARNINGS:
                self._warnings.add(warning)
                logger.warning("%s", warning)
        return split

    def _scan_lacking(self, split: SplitInScan) -> None:
        """A row may turn out to have changed, and that numbers its later repeats anew."""
        while split.wanted:
            self._scan_once(split, checks_notes=False)

    def _scan_once(self, split: SplitInScan, *, checks_notes: bool) -> None:
        task = ScanTask(
            split.number,
            split.cut.split,
            held_file=self._spools.folder_of(split.number) / f"cells-{split.passes}",
            room=split.download_room - split.scanned.spooled_bytes,
            notes=split.notes,
            wanted=split.wanted,
            checks_notes=checks_notes,
            sampled=split.cut.sampled,
        )
        scanned, split.worker = self._scanners.scan(task, split.worker)
        split.passes += 1
        if split.worker and scanned.spooled_bytes:
            self._splits[split.number].spooling_workers.add(split.worker)
        if task.notes:
            split.scanned.add(scanned)
        else:
            split.scanned = scanned
        if not task.notes or not scanned.notes.has_hashes_of(task.notes):
            self._find_lacking(split)

    def _find_lacking(self, split: SplitInScan) -> None:
        notes = split.scanned.notes
        split.hashes = self._hasher.hashes(notes.row_hashes, notes.seeds)
        split.resolution = self._resolver.resolve(split.hashes, notes.failed)
