"""Sizes parcels to a few seconds of work: far above Dask's overhead, well below a commit."""

import time
from typing import NamedTuple

from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Encoded, Setup
from mmbatch.pipeline.stages.ordering import PARCEL_REQUESTS

SHARED_CPU_REQUESTS = 32  # in a parcel; with more, one replica may be left with the end of the job
LEAST_SECONDS = 0.5  # of answering, which a parcel should bring a quick replica
MOST_REQUESTS = 1024


class Pace(NamedTuple):
    """The most that a parcel should hold, and how many parcels go to the encoder ahead of time."""

    seconds: float  # of preparing, or of encoding
    items: int
    shipped_bytes: int
    encoded_ahead: int


SLOW_PACE = Pace(5.0, 128, SHIPMENT_BYTES // 2, encoded_ahead=1)
GPU_PACE = Pace(2.0, 256, SHIPMENT_BYTES * 3 // 4, encoded_ahead=2)
"""A round trip through Dask is long for a GPU. With two parcels ahead, it encodes one while the
driver sends the other's handoffs, and the next one's pixels are on their way."""


class ParcelSizes:
    """For one replica. A parcel passes the pace's limits only if it would be answered at once."""

    def __init__(self, pace: Pace, setup: Setup) -> None:
        self._pace = pace
        self._usual_requests = PARCEL_REQUESTS
        if pace is not GPU_PACE and (setup.engine.replicas or 1) > 1:
            self._usual_requests = SHARED_CPU_REQUESTS
        self._since = time.monotonic()
        self._answers = 0
        self._quick_requests = 0
        self.items = 2
        self.encoded_ahead = pace.encoded_ahead

    @property
    def requests(self) -> int:
        return max(self._usual_requests, self._quick_requests)

    def note_answers(self, count: int) -> None:
        self._answers += count
        seconds = time.monotonic() - self._since
        if seconds >= LEAST_SECONDS:
            self._quick_requests = min(int(self._answers * LEAST_SECONDS / seconds), MOST_REQUESTS)
            self._since += seconds
            self._answers = 0

    def note_encoded(self, encoded: Encoded) -> None:
        fitting = float(max(self._pace.items, self._quick_requests))
        if encoded.stored:
            by_time = self._pace.seconds / max(encoded.seconds, encoded.prepared.seconds)
            by_size = self._pace.shipped_bytes / max(encoded.shipped_bytes, 1)
            fitting = min(fitting, len(encoded.stored) * min(by_time, by_size))
        self.items = max(1, min(round(fitting), 2 * self.items))
