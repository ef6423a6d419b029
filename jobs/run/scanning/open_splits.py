"""The splits whose contents are still needed, and their room within `scratch_size`."""

import threading
from dataclasses import dataclass, field

from mmbatch.jobs.cluster.workers import Worker
from mmbatch.jobs.scan.splits import FileSplit


@dataclass
class OpenSplit:
    room: int  # granted during its scan, and then what it uses
    file: FileSplit | None = None  # the whole Parquet file that its cells lie in
    spooling_workers: set[Worker] = field(default_factory=set)


class OpenSplits:
    """The scan's thread opens and clears them. Any thread may look at them, or finish them."""

    def __init__(self, scratch_size: int) -> None:
        self.scratch_size = scratch_size
        self._splits: dict[int, OpenSplit] = {}
        self._used = 0
        self._finished: list[int] = []
        self._changed = threading.Condition()

    def __getitem__(self, number: int) -> OpenSplit:
        return self._splits[number]

    def has_room(self, size: int) -> bool:
        """A split that is larger than the whole folder has it to itself."""
        return self._used + size <= self.scratch_size or not self._splits

    def open(self, number: int, split: OpenSplit) -> None:
        self._splits[number] = split
        self._used += split.room

    def resize(self, number: int, room: int) -> None:
        split = self._splits[number]
        self._used += room - split.room
        split.room = room

    def finish(self, numbers: list[int]) -> None:
        if numbers:
            with self._changed:
                self._finished += numbers
                self._changed.notify_all()

    def wait_for_finished(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._finished, seconds)

    def take_finished(self) -> dict[int, OpenSplit]:
        """Their folders are to be removed before their room is used again."""
        with self._changed:
            numbers = self._finished
            self._finished = []
        finished = {number: self._splits.pop(number) for number in numbers}
        self._used -= sum(split.room for split in finished.values())
        return finished
