"""Has many splits scanned at once, and gives them out in the input's order."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from mmbatch.jobs.cluster.workers import Worker
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.run.scanning.open_splits import OpenSplit, OpenSplits
from mmbatch.jobs.run.scanning.readers import Readers
from mmbatch.jobs.run.scanning.record import Record
from mmbatch.jobs.run.scanning.scanners import Scanners
from mmbatch.jobs.run.scanning.sizes import SplitSizes
from mmbatch.jobs.scan.notes import Notes
from mmbatch.jobs.scan.prompts import MOST_WARNINGS
from mmbatch.jobs.scan.request_hashes import Hashes, RequestHasher
from mmbatch.jobs.scan.splits import FileSplit
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask
from mmbatch.pipeline.request import Answer

FEWEST_AT_ONCE = 8  # so that one slow host doesn't leave the other connections idle
MOST_AT_ONCE = 128
NO_NOTES = Notes([], b"", {}, [], b"", b"")
logger = logging.getLogger("mmbatch")


@dataclass
class SplitInScan:
    """Once it is given out, each lacking slot has a request."""

    number: int
    cut: Cut
    slots_a_row: int
    recorded: Notes | None
    worker: Worker | None = None  # that scanned it last
    passes: int = 0
    scanned: ScannedSplit = field(default_factory=lambda: ScannedSplit(NO_NOTES))
    hashes: Hashes = field(default_factory=lambda: Hashes([], [], {}, {}))
    lacking: list[int] = field(default_factory=list)  # slots that earlier runs have not answered

    @property
    def notes(self) -> Notes | None:
        return None if self.scanned.notes is NO_NOTES else self.scanned.notes

    @property
    def wanted(self) -> list[int]:
        """The offsets of the rows with a slot that needs its request or its failure."""
        scanned = self.scanned
        positions = {*self.lacking, *scanned.notes.failed}
        positions = positions - scanned.requests.keys() - scanned.failures.keys()
        offsets = scanned.notes.offsets
        return sorted({offsets[position // self.slots_a_row] for position in positions})

    @property
    def first_failures(self) -> list[Answer]:
        """Of each row that failed in the scan, and has nothing for the model."""
        failures = self.scanned.failures
        by_row: dict[int, Answer] = {}
        for position in sorted(failures):
            by_row.setdefault(position // self.slots_a_row, failures[position])
        for position in self.lacking if failures else ():
            if position not in failures:
                by_row.pop(position // self.slots_a_row, None)
        return list(by_row.values())


class Scan:
    def __init__(
        self,
        readers: Readers,
        scanners: Scanners,
        record: Record,
        hasher: RequestHasher,
        ledger: Ledger,
        sizes: SplitSizes,
        splits: OpenSplits,
    ) -> None:
        self._settings = readers.settings
        self._spools = readers.spools
        self._scanners = scanners
        self._record = record
        self._hasher = hasher
        self._ledger = ledger
        self._sizes = sizes
        self._splits = splits
        self._numbers = itertools.count()
        self._warnings: set[str] = set()
        self._stopped = threading.Event()

    def splits(
        self, cuts: Iterable[Cut], when_full: Callable[[], None]
    ) -> Generator[SplitInScan, None, None]:
        """`when_full` is called while the scan waits for room in the scratch folder.

        Each split that is given out must be finished in `OpenSplits`, sooner or later.
        """
        remaining = iter(cuts)
        has_more = True
        pending: deque[Future[SplitInScan]] = deque()
        pool = ThreadPoolExecutor(MOST_AT_ONCE, "mmbatch-scan")
        try:
            while has_more or pending:
                if self._stopped.is_set():
                    raise CancelledError
                self.clear_finished()
                at_once = min(max(FEWEST_AT_ONCE, 2 * len(self._scanners.workers)), MOST_AT_ONCE)
                room = self._splits.scratch_size // (2 * at_once)
                is_ready = pending and pending[0].done()
                if has_more and len(pending) < at_once and self._splits.has_room(room):
                    self._sizes.fit_into(room)
                    cut = None if is_ready else next(remaining, None)
                    if cut:
                        before = pending[-1] if pending and cut.follows else None
                        pending.append(pool.submit(self._scan, self._open(cut, room), before))
                        continue
                    has_more = bool(is_ready)
                if pending:
                    yield self._complete(pending.popleft().result())
                elif has_more:
                    when_full()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def clear_finished(self) -> None:
        for number, split in self._splits.take_finished().items():
            self._scanners.remove_spool(number, split.spooling_workers)

    def stop(self) -> None:
        self._stopped.set()
        self._scanners.stop()

    def _open(self, cut: Cut, room: int) -> SplitInScan:
        number = next(self._numbers)
        file = None
        if isinstance(cut.split, FileSplit):
            file = replace(cut.split, start=0)
        self._splits.open(number, OpenSplit(room, file))
        return SplitInScan(number, cut, self._settings.slots_a_row, self._record.notes_of(cut.span))

    def _scan(self, split: SplitInScan, before: Future[SplitInScan] | None) -> SplitInScan:
        """In a thread of the pool. It can only guess how a sampled row's repeats are numbered."""
        if before:
            wait([before])
            split.worker = before.result().worker
        notes = split.recorded
        recheck = self._settings.recheck
        if notes:
            split.scanned = ScannedSplit(notes)
            self._find_lacking(split)
        has_sources = notes and (notes.files or notes.urls)
        if not notes or recheck == "all" or (has_sources and recheck == "changed"):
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
        open_split = self._splits[split.number]
        task = ScanTask(
            split.number,
            split.cut.split,
            held_file=self._spools.folder_of(split.number) / f"cells-{split.passes}",
            room=open_split.room - split.scanned.spooled_bytes,
            notes=split.notes,
            wanted=split.wanted,
            checks_notes=checks_notes,
        )
        scanned, split.worker = self._scanners.scan(task, split.worker)
        split.passes += 1
        if split.worker and scanned.spooled_bytes:
            open_split.spooling_workers.add(split.worker)
        if task.notes:
            split.scanned.add(scanned)
        else:
            split.scanned = scanned
        if not task.notes or not scanned.notes.has_hashes_of(task.notes):
            self._find_lacking(split)

    def _find_lacking(self, split: SplitInScan) -> None:
        notes = split.scanned.notes
        split.hashes = self._hasher.hashes(notes.row_hashes, notes.seeds)
        split.lacking = self._ledger.lacking(split.hashes.requests, split.hashes.row_hashes)
