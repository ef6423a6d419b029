"""Takes splits from all over a huge input, and scales what a plan counts in them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from mmbatch.jobs.run.preflight import CheckedJob
from mmbatch.jobs.run.scanning.assembly import Scanning
from mmbatch.jobs.run.scanning.cutter import Cut
from mmbatch.jobs.scan.splits import BatchSplit

HUGE_ROWS = 50_000
NEW_ROWS = 8_192  # at most, of splits that the record lacks
NOTED_ROWS = 32_768  # these are cheap, as long as they are answered
SPLIT_ROWS = 64
SAMPLE_BYTES = 256 << 20
OF_DISTINCT_ITEMS = (
    "media_unique",
    "store_hits",
    "media_to_encode",
    "encoder_units",
    "store_bytes",
)

Counts = Counter[str | int]
Measure = Callable[[Iterable[Cut]], Counts]
"""Takes further splits, and gives the counts of all so far."""


def is_huge(checked: CheckedJob) -> bool:
    if checked.job.sample:
        return False
    count = checked.row_count
    if count is None:
        limit = HUGE_ROWS + 1
        if checked.job.limit is not None:
            limit = min(limit, checked.job.limit)
        count = sum(map(len, checked.rows.batches([], limit)))
    return count > HUGE_ROWS


class _Stratum:
    """Keeps every split of its kind, then every second, and so on."""

    def __init__(self, most_rows: int) -> None:
        self.cuts: list[Cut] = []
        self.input_rows = 0
        self._most_rows = most_rows
        self._seen = 0
        self._stride = 1

    def add(self, cut: Cut) -> None:
        self.input_rows += cut.span.row_count
        if self._seen % self._stride == 0:
            self.cuts.append(cut)
            if len(self.cuts) > 2 and self._is_full():
                self.cuts = self.cuts[::2]
                self._stride *= 2
        self._seen += 1

    def _is_full(self) -> bool:
        size = sum(cut.split.size for cut in self.cuts if isinstance(cut.split, BatchSplit))
        return _rows_in(self.cuts) > self._most_rows or size > SAMPLE_BYTES


class Sample:
    """Splits that the record has are sampled apart from the others, which may be very few."""

    def __init__(self) -> None:
        self.noted = _Stratum(NOTED_ROWS)
        self.new = _Stratum(NEW_ROWS)

    def estimate(self, measure: Measure) -> Counts:
        """The counts of the whole input.

        New items may get rarer as rows go by, so for them the sample's second half sets the rate.
        """
        totals: dict[str | int, float] = {}
        before = measure([])
        for stratum in (self.noted, self.new):
            if not stratum.cuts:
                continue
            first, second = stratum.cuts[::2], stratum.cuts[1::2]
            halfway = measure(_renumbered(first, before))
            after = measure(_renumbered(second, halfway))
            sampled = _rows_in(stratum.cuts)
            for key in after:
                counted = after[key] - before[key]
                rate = counted / sampled
                if key in OF_DISTINCT_ITEMS and second:
                    rate = (after[key] - halfway[key]) / _rows_in(second)
                totals[key] = totals.get(key, 0) + counted + rate * (stratum.input_rows - sampled)
            before = after
        return Counter({key: round(total) for key, total in totals.items()})


def take_sample(scanning: Scanning, limit: int | None) -> Sample:
    """It reads no media."""
    sample = Sample()
    scanning.sizes.rows = SPLIT_ROWS
    for cut in scanning.cutter.cuts(limit):
        stratum = sample.noted if scanning.record.has(cut.span) else sample.new
        stratum.add(cut)
    return sample


def _renumbered(cuts: list[Cut], so_far: Counts) -> list[Cut]:
    """The ledger takes rows only in ascending order."""
    renumbered = []
    first_row = so_far["input_rows"]
    for cut in cuts:
        renumbered.append(replace(cut, first_row=first_row, follows=False))
        first_row += cut.span.row_count
    return renumbered


def _rows_in(cuts: list[Cut]) -> int:
    return sum(cut.span.row_count for cut in cuts)
