"""What the driver knows of a split, from its cut until it is taken in."""

from dataclasses import dataclass, field

from mmbatch.jobs.cluster.workers import Worker
from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.run.steps.resolving import Resolution
from mmbatch.jobs.scan.notes import Notes
from mmbatch.jobs.scan.request_hashes import Hashes
from mmbatch.jobs.scan.tasks import ScannedSplit
from mmbatch.pipeline.request import Answer

NO_NOTES = Notes([], b"", {}, [], b"", b"")


@dataclass
class SplitInScan:
    """Once it is given out, each lacking slot has a request."""

    number: int
    cut: Cut
    slots_a_row: int
    download_room: int
    recorded: Notes | None
    worker: Worker | None = None  # that scanned it last
    passes: int = 0
    scanned: ScannedSplit = field(default_factory=lambda: ScannedSplit(NO_NOTES))
    hashes: Hashes = field(default_factory=lambda: Hashes([], [], {}, {}))
    resolution: Resolution = field(default_factory=Resolution)

    @property
    def lacking(self) -> list[int]:
        return self.resolution.lacking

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
