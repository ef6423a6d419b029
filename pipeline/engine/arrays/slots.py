"""Gives each sequence of a step its row in arrays that outlast the step."""

import numpy as np

from mmbatch.models.inputs.layout import Ints
from mmbatch.pipeline.engine.sequence import Sequence


class Slots:
    """A sequence keeps its slot for as long as it is in every step."""

    def __init__(self) -> None:
        self.count = 0  # no slot reaches it
        self._taken: dict[Sequence, int] = {}

    def assign(self, sequences: list[Sequence]) -> tuple[Ints, list[int]]:
        """The slots, and the places in `sequences` of those that are new in theirs."""
        slots = [self._taken.get(sequence, -1) for sequence in sequences]
        new = [place for place, slot in enumerate(slots) if slot < 0]
        if new or len(slots) != len(self._taken):
            self.count = max(self.count, len(slots))
            free = set(range(self.count)).difference(slots)
            for place in new:
                slots[place] = free.pop()
            self._taken = dict(zip(sequences, slots, strict=True))
        return np.array(slots), new
