"""Counts distinct items on disk, with one statement for a whole parcel."""

import json
from collections.abc import Collection

from mmbatch.pipeline.request import Item
from mmbatch.pipeline.scratch import scratch_database

DECODED = 1
ENCODED = 2
FOUND = 4
_MARK = """
    INSERT INTO items SELECT value, :mark FROM json_each(:items) WHERE true
    ON CONFLICT (item) DO UPDATE SET marks = marks | :mark WHERE NOT marks & :unless
"""


class ItemCounts:
    """Each method returns how many of the items count now, and have not counted before."""

    def __init__(self) -> None:
        schema = "CREATE TABLE items (item INTEGER PRIMARY KEY, marks INTEGER)"
        self._database = scratch_database(schema)
        self.model_number = 0  # each model has its own embeddings of an item

    def add_decoded(self, items: Collection[Item]) -> int:
        return self._mark(items, DECODED, unless=DECODED)

    def add_encoded(self, items: Collection[Item]) -> int:
        return self._mark(items, ENCODED, unless=ENCODED)

    def add_found(self, items: Collection[Item]) -> int:
        """In the store. What this run has encoded itself is no hit."""
        return self._mark(items, FOUND, unless=FOUND | ENCODED)

    def close(self) -> None:
        self._database.close()

    def _mark(self, items: Collection[Item], mark: int, unless: int) -> int:
        if not items:
            return 0
        # 64 bits keep the table small, and a collision would only miscount by one.
        numbers = [hash((item.identity, item.modality, self.model_number)) for item in items]
        values = {"items": json.dumps(numbers), "mark": mark, "unless": unless}
        return self._database.execute(_MARK, values).rowcount
