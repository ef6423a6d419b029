"""Sizes splits by what earlier ones held: large enough to be worth a call, and no larger."""

from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.tasks import ScannedSplit

FIRST_ROWS = 64
FIRST_ROWS_OF_CLIPS = 2
MOST_ROWS = 4096
MOST_SHARES = 8  # a shard has only its share of a split's rows, so its splits may be longer
MOST_BYTES = 32 << 20
SECONDS = 4.0
GROWTH = 4


class SplitSizes:
    def __init__(self, settings: ScanSettings) -> None:
        has_clips = not {"video", "audio"}.isdisjoint(settings.columns.kinds.values())
        self._first_rows = FIRST_ROWS_OF_CLIPS if has_clips or settings.excerpter else FIRST_ROWS
        self._most_rows = MOST_ROWS * min(settings.shard.total, MOST_SHARES)
        self.rows = self._first_rows
        self.most_bytes = MOST_BYTES

    def fit_into(self, room: int) -> None:
        """Rows differ, so a split should need only half of its room in the scratch folder."""
        self.most_bytes = min(MOST_BYTES, room // 2)

    def learn(self, scanned: ScannedSplit) -> None:
        rows = scanned.rows_read
        if not rows:
            return
        # A few slow hosts must not leave too few URLs to keep the connections busy.
        by_time = max(self._first_rows, int(rows * SECONDS / max(scanned.seconds, 1e-6)))
        by_bytes = rows * self.most_bytes // max(scanned.streamed_bytes, 1)
        grown = max(self.rows, GROWTH * rows)
        most_rows = self._most_rows * rows // max(len(scanned.notes.offsets), rows)  # with `each`
        self.rows = max(1, min(by_time, by_bytes, grown, most_rows))
