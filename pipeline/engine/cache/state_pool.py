"""Owns the slots of recurrent states, and keeps snapshots where rows part. It has no tensors."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from mmbatch.models.kernels.recurrent.states import FIXED_SLOTS, SPARE_SLOT, START_SLOT, Segment
from mmbatch.pipeline.engine.cache.block_keys import BlockChain, PrefixKey
from mmbatch.pipeline.engine.sequence import Sequence

LOOK_AHEAD = 512  # waiting sequences; those that share a prefix are neighbours


class _Snapshot(NamedTuple):
    slot: int
    before: PrefixKey | None  # the snapshot of a shorter start of the same prompt


@dataclass
class _Progress:
    """Of a running sequence."""

    slot: int
    source: int  # the slot that holds its state: its own, once it has had a chunk
    cached_tokens: int  # how much of its prompt an earlier one had
    latest: PrefixKey | None = None  # the last snapshot on its way


class StatePool:
    """A running sequence has a slot. The other slots hold snapshots: states after a prefix.

    A step's segments take effect in the order in which they were made. So a snapshot can be used
    as soon as it is scheduled, and its slot can be given away at any time. The longest unused one
    goes first, and using one also counts for those before it, which more rows share.
    """

    def __init__(self, sequences: int, snapshots: int) -> None:
        self.size = FIXED_SLOTS + sequences + snapshots
        self._free = list(reversed(range(FIXED_SLOTS, FIXED_SLOTS + sequences)))
        self._blank = list(reversed(range(FIXED_SLOTS + sequences, self.size)))
        self._snapshots: OrderedDict[PrefixKey, _Snapshot] = OrderedDict()
        self._running: dict[Sequence, _Progress] = {}

    def longest_prefix(self, chain: BlockChain, most: int) -> int:
        """The most tokens, up to `most`, after which the prompt's state is known."""
        for length in range(most, 0, -1):
            if chain.prefix(length) in self._snapshots:
                return length
        return 0

    def admit(self, sequence: Sequence, cached_tokens: int) -> None:
        """Its `computed` is from `longest_prefix`, and its first chunk comes before any other."""
        progress = _Progress(self._free.pop(), START_SLOT, cached_tokens)
        if sequence.chain and sequence.computed:
            progress.latest = sequence.chain.prefix(sequence.computed)
            progress.source = self._snapshots[progress.latest].slot
            self._use(progress.latest)
        self._running[sequence] = progress

    def segments(
        self, sequence: Sequence, start: int, stop: int, waiting: Iterable[Sequence]
    ) -> tuple[Segment, ...]:
        """A chunk, cut where snapshots are taken. It has all of a branch's tokens, or none."""
        progress = self._running[sequence]
        in_line = min(stop, sequence.prompt_length) if sequence.branch else stop
        segments = []
        if sequence.chain and start < sequence.prompt_length:
            for place in self._partings(sequence, sequence.chain, start, stop, waiting):
                key = sequence.chain.prefix(place)
                if key not in self._snapshots:
                    slot = self._add(key, progress.latest)
                    segments.append(Segment(start, place, progress.source, slot))
                    start = place
                    progress.source = slot
                progress.latest = key
                self._use(key)
        if start < in_line or progress.source != progress.slot:
            segments.append(Segment(start, in_line, progress.source, progress.slot))
            progress.source = progress.slot
        if sequence.branch and stop > in_line:
            horizons = sequence.branch.horizons
            segments.append(Segment(in_line, stop, progress.slot, SPARE_SLOT, horizons))
        return tuple(segments)

    def release(self, sequence: Sequence) -> None:
        self._free.append(self._running.pop(sequence).slot)

    def withdraw(self, sequence: Sequence) -> None:
        """Forget the snapshots on a running sequence's way."""
        key = self._running[sequence].latest
        while key and key in self._snapshots:
            snapshot = self._snapshots.pop(key)
            self._blank.append(snapshot.slot)
            key = snapshot.before

    def _partings(
        self,
        sequence: Sequence,
        chain: BlockChain,
        start: int,
        stop: int,
        waiting: Iterable[Sequence],
    ) -> list[int]:
        """Where waiting rows leave its prompt, and where rows yet to come are likely to.

        Those are the start of its first item, the end of each, and where it left an earlier row.
        """
        items = sequence.prompt.items
        places = {item.runs[-1].stop for item in items}
        if items:
            places.add(items[0].runs[0].start)
        places.add(self._running[sequence].cached_tokens)
        begun = start + 1
        first = chain.prefix(begun)
        for other in islice(waiting, LOOK_AHEAD):
            if other.chain and other.prompt_length >= begun and other.chain.prefix(begun) == first:
                places.add(min(chain.shared_with(other.chain), other.first_with_logits))
        return sorted(place for place in places if start < place <= stop)

    def _add(self, key: PrefixKey, before: PrefixKey | None) -> int:
        if self._blank:
            slot = self._blank.pop()
        else:
            evicted_key, evicted = self._snapshots.popitem(last=False)
            slot = evicted.slot
            if evicted_key == before:
                before = evicted.before
        self._snapshots[key] = _Snapshot(slot, before)
        return slot

    def _use(self, key: PrefixKey | None) -> None:
        while key and key in self._snapshots:
            self._snapshots.move_to_end(key)
            key = self._snapshots[key].before
