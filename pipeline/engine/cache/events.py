"""Writes what enters and leaves the prefix cache, as JSON lines."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mmbatch.models.errors import JobError
from mmbatch.pipeline.engine.cache.block_keys import CELL, BlockKey, block_key

EVENTS_VERSION = 1


class EventLog:
    """Replica 0 starts first, and empties the file. All replicas append whole lines to it."""

    def __init__(self, path: Path, replica: int) -> None:
        self._replica = replica
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if replica == 0:
                path.write_bytes(b"")
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise JobError(
                f"engine.events can't be written to {path}: {error.strerror}."
            ) from error

    def __call__(self, event_type: str, parent: BlockKey, content: bytes) -> None:
        cells = np.frombuffer(content, CELL)
        event = {
            "version": EVENTS_VERSION,
            "type": event_type,
            "replica": self._replica,
            "block": block_key(parent, content).hex(),
            "parent": parent.hex(),
            "tokens": cells["token"].tolist(),
            "items": _spans(cells),
        }
        self._file.write(json.dumps(event).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


def _spans(cells: Any) -> list[dict[str, Any]]:
    """Each stretch of the block that lies in one item, and its offset in that item's runs."""
    keys = cells["item"].tolist()
    offsets = cells["offset"].tolist()

    def span_of(place: int) -> tuple[bytes, int]:
        # Along a span, the offset grows in step with the place.
        return keys[place], offsets[place] - place

    spans = []
    for (key, _), group in groupby(range(len(cells)), span_of):
        if not any(key):  # text has a key of zeros
            continue
        places = list(group)
        start = places[0]
        spans.append(
            {"key": key.hex(), "offset": offsets[start], "start": start, "length": len(places)}
        )
    return spans
