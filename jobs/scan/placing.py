"""Makes a request of each slot of a split, with the places of its contents."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from mmbatch.jobs.scan.clips import Clip
from mmbatch.jobs.scan.digests import ItemDigests, source_key
from mmbatch.jobs.scan.notes import Notes
from mmbatch.jobs.scan.places import Kind, Place, packed_places
from mmbatch.jobs.scan.prompts import Blank
from mmbatch.jobs.scan.slots import Slot
from mmbatch.jobs.scan.splits import FileSplit
from mmbatch.jobs.scan.spool import Spool
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.request import EXAMPLES, Answer, HashedItem, packed_body
from mmbatch.pipeline.stages.item_order import marks_of
from mmbatch.pipeline.stages.ordering import Unhashed, sort_key


class Placer:
    def __init__(
        self, task: ScanTask, digests: ItemDigests, spool: Spool, assumed: Container[bytes]
    ) -> None:
        """A slot with an `assumed` file or URL gets no request, since nobody has looked at that."""
        self._task = task
        self._digests = digests
        self._spool = spool
        self._assumed = assumed
        self._requests: dict[int, Unhashed] = {}
        self._failures: dict[int, Answer] = {}
        self._unchecked: set[int] = set()
        self._modalities: set[str] = set()
        self._held = bytearray()
        self._held_at: dict[Digest, int] = {}
        self._streamed_bytes = 0
        self._last_streamed: tuple[int, Digest] | None = None
        self._offset = 0  # of the row at hand
        self._keys: list[bytes] = []  # of the files and URLs of the slot at hand

    def add(self, slot: Slot, task: int, offset: int, position: int) -> None:
        if slot.failure:
            if slot.failure.error:  # a skipped slot is known by its row hash
                self._failures[position] = slot.failure
            return
        self._keys = []
        self._offset = offset
        places = []
        for digest, (value, content) in slot.origins.items():
            if isinstance(value, Clip) and len(value.values) == 1:
                value = value.values[0]
            places.append(self._place_of(value, digest, content, offset))
        if not self._digests.unchecked.isdisjoint(self._keys):
            self._unchecked.add(position)
        if any(key in self._assumed for key in self._keys):
            return
        media = items_of(slot.messages)
        self._modalities.update(part.item.modality for part in media)
        own_media = [part for part in media if part.column != EXAMPLES]
        own_digests, own_places = list(slot.origins), places
        if len(own_media) < len(media):  # every row has the examples, so they say nothing of it
            own_digests = list(dict.fromkeys(part.item.digest for part in own_media))
            own_places = [place for place in places if place.digest in own_digests]
        self._requests[position] = Unhashed(
            *sort_key(slot.messages),
            body=packed_body(slot.messages, task, slot.options),
            places=packed_places(places),
            size=sum(place.size for place in own_places),
            marks=marks_of(own_digests),
            is_streamed=any(place.kind != Kind.FILE for place in own_places),
            cells=tuple(map(hash, own_media)),
            excerpts=marks_of(_excerpt_digests(own_media)),
            blanks=_blanks_in(slot.messages),
        )

    def scanned(self, notes: Notes) -> ScannedSplit:
        return ScannedSplit(
            notes,
            self._requests,
            self._failures,
            self._unchecked,
            {self._task.held_file: bytes(self._held)} if self._held else {},
            self._modalities,
            streamed_bytes=self._streamed_bytes,
            bytes_read=self._digests.bytes_read,
            spooled_bytes=self._spool.size,
        )

    def _place_of(self, value: Any, digest: Digest, content: Any, offset: int) -> Place:
        if isinstance(value, Path | str):
            return self._place_of_source(value)
        if isinstance(value, Clip) and not any(isinstance(frame, bytes) for frame in value.values):
            frames = list(map(self._place_of_source, value.values))
            return Place(digest, sum(frame.size for frame in frames), Kind.FRAMES, frames)
        split = self._task.split
        if isinstance(split, FileSplit):
            self._count_streamed(digest, len(content))
            return Place(digest, len(content), Kind.CELL, (split.file_number, split.start + offset))
        if digest not in self._held_at:
            self._held_at[digest] = len(self._held)
            self._held += content
            self._streamed_bytes += len(content)
        where = (os.fsencode(self._task.held_file), self._held_at[digest])
        return Place(digest, len(content), Kind.HELD, where)

    def _place_of_source(self, source: Path | str) -> Place:
        key = source_key(source)
        self._keys.append(key)
        seen = self._digests.seen[key]
        if isinstance(source, Path):
            return Place(seen.digest, seen.size, Kind.FILE, (key, seen.stamp))
        self._count_streamed(seen.digest, seen.size)
        return Place(seen.digest, seen.size, Kind.URL, (source, os.fsencode(self._spool.folder)))

    def _count_streamed(self, digest: Digest, size: int) -> None:
        """Once for all the excerpts of a row."""
        if self._last_streamed != (self._offset, digest):
            self._last_streamed = (self._offset, digest)
            self._streamed_bytes += size


def _blanks_in(messages: list[Message[HashedItem]]) -> tuple[tuple[int, int, str], ...]:
    blanks = []
    for number, message in enumerate(messages):
        for index, part in enumerate(message.parts):
            if isinstance(part, Blank):
                blanks.append((number, index, part.name))
    return tuple(blanks)


def _excerpt_digests(media: list[HashedItem]) -> list[Digest]:
    digests = []
    for item, _ in media:
        if item.view and item.view.is_excerpt:
            digests += [item.digest, item.identity]
    return digests
