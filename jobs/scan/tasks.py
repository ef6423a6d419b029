"""What the driver asks of whoever scans a split, and what comes back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mmbatch.jobs.scan.notes import Notes
from mmbatch.jobs.scan.splits import Split
from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.stages.ordering import Unhashed


@dataclass(frozen=True)
class ScanTask:
    number: int  # of the split, in the run
    split: Split
    held_file: Path  # where the driver will keep `ScannedSplit.held`
    room: int = 0  # for its downloads, in bytes
    is_remote: bool = False  # whether the scanning process may see other files than the driver
    fetching_processes: int = 1
    notes: Notes | None = None  # of an earlier scan of these very rows
    wanted: list[int] = field(default_factory=list)  # the offsets that `notes` don't suffice for
    checks_notes: bool = True  # whether the other rows' media may have changed
    known: bytes = b""  # files and URLs from other splits' notes, packed
    fetched: bytes = b""  # URLs that this run has seen already, packed
    asks: bool = False  # whether to ask for files and URLs that none of these have
    sampled: list[int] | None = None  # with `sample`, the offsets of the only rows to scan


class Unknown(NamedTuple):
    """The reply to a task that `asks`. Other splits' notes may have these keys."""

    keys: list[bytes]


@dataclass
class ScannedSplit:
    """Slots go by their positions in the notes."""

    notes: Notes
    requests: dict[int, Unhashed] = field(default_factory=dict)  # of the slots that were scanned
    failures: dict[int, Answer] = field(default_factory=dict)
    unchecked: set[int] = field(default_factory=set)  # slots with a URL that gave no reply
    held: dict[Path, bytes] = field(default_factory=dict)  # contents that lie nowhere else
    modalities: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    stamps: dict[bytes, str | None] = field(default_factory=dict)  # from `reach.sample_stamps`
    fetched: bytes = b""  # the URLs that replied, packed
    has_silent_scheme: bool = False  # such as s3, of which no URL replied
    rows_read: int = 0  # if the whole split was read
    streamed_bytes: int = 0  # in cells and behind URLs
    bytes_read: int = 0
    spooled_bytes: int = 0
    seconds: float = 0.0

    def add(self, later: "ScannedSplit") -> None:
        """Takes in a further scan of some of the rows."""
        if later.notes.offsets != self.notes.offsets:
            moved = self.notes.positions_in(later.notes)
            self.requests = {moved[at]: one for at, one in self.requests.items() if at in moved}
            self.failures = {moved[at]: one for at, one in self.failures.items() if at in moved}
            self.unchecked = {moved[at] for at in self.unchecked if at in moved}
        for position in later.requests.keys() | later.failures.keys():
            self.requests.pop(position, None)
            self.failures.pop(position, None)
            self.unchecked.discard(position)
        self.notes = later.notes
        self.requests |= later.requests
        self.failures |= later.failures
        self.unchecked |= later.unchecked
        self.held |= later.held
        self.modalities |= later.modalities
        self.warnings += later.warnings
        self.rows_read = max(self.rows_read, later.rows_read)
        self.streamed_bytes += later.streamed_bytes
        self.bytes_read += later.bytes_read
        self.spooled_bytes += later.spooled_bytes
        self.seconds += later.seconds
