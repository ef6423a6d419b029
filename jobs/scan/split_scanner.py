"""Scans one split, and returns hashes and places. The media stays where it lies."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmbatch.jobs.scan.clips import Clip, values_of
from mmbatch.jobs.scan.digests import ItemDigests, MediaReader, source_key
from mmbatch.jobs.scan.notes import Notes, is_url_key, packed_seen, unpacked_seen
from mmbatch.jobs.scan.places import Kind, Place, packed_places
from mmbatch.jobs.scan.prompts import FilledRow, PromptFiller
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.shard_choice import shard_of
from mmbatch.jobs.scan.slots import Slot, SlotMaker
from mmbatch.jobs.scan.splits import FileSplit, Split, SplitReader
from mmbatch.jobs.scan.spool import Spool
from mmbatch.jobs.scan.spool_folders import SpoolFolders
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.models.inputs.message import items_of
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.request import Answer, packed_body
from mmbatch.pipeline.stages.ordering import Unhashed, sort_key

KEPT_BYTES = 48 << 20  # of Parquet batches, for the splits that this process scans at once


@dataclass(frozen=True)
class ScanTask:
    number: int  # of the split, in the run
    split: Split
    file_number: int = 0  # of a `FileSplit`'s file, in the input
    room: int = 0  # for its downloads, in bytes
    host: str = ""  # of the process that scans it
    fetching_processes: int = 1
    notes: Notes | None = None  # of an earlier scan of these very rows
    wanted: list[int] = field(default_factory=list)  # the offsets that `notes` don't suffice for
    checks_notes: bool = True  # whether the other rows' media may have changed
    known: bytes = b""  # files and URLs from other splits' notes, packed
    trusted: bytes = b""  # likewise, and taken without a look
    asks: bool = False  # whether to ask for files and URLs that none of these have


class Unknown(NamedTuple):
    """The reply to a task that `asks`. Other splits' notes may have these keys."""

    keys: list[bytes]


@dataclass
class ScannedSplit:
    """Slots go by their positions in the notes."""

    notes: Notes
    requests: dict[int, Unhashed] = field(default_factory=dict)  # of the slots that were scanned
    failures: dict[int, Answer] = field(default_factory=dict)
    unchecked: list[int] = field(default_factory=list)  # slots with a URL that gave no reply
    held: dict[Digest, bytes] = field(default_factory=dict)
    modalities: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    stamps: dict[bytes, str | None] = field(default_factory=dict)  # see `_Work._sample_stamps`
    fetched: bytes = b""  # the URLs that replied, packed
    failed_urls: int = 0
    has_remote_files: bool = False  # any URL that is not http or https
    media_bytes: int = 0  # in cells and behind URLs
    bytes_read: int = 0
    spooled_bytes: int = 0
    seconds: float = 0.0


class SplitScanner:
    """One for each process and run. Threads may share it."""

    def __init__(self, settings: ScanSettings, media: MediaReader, spools: SpoolFolders) -> None:
        self._settings = settings
        self._media = media
        self._spools = spools
        self._reader = SplitReader(settings.column_names, KEPT_BYTES)

    def scan(self, task: ScanTask) -> ScannedSplit | Unknown:
        started = time.perf_counter()
        notes = task.notes
        offsets = None
        if notes and not (task.checks_notes and (notes.urls or not notes.files_are_unchanged())):
            if not task.wanted:
                return ScannedSplit(notes)
            offsets = task.wanted
        warnings: list[str] = []
        rows = self._own_rows(task.split, offsets, warnings)
        known = unpacked_seen(task.known) | (notes.seen() if notes else {})
        trusted = unpacked_seen(task.trusted)
        sources = {source_key(source): source for source in _sources_in(list(rows.values()))}
        if task.asks and (unknown := sources.keys() - known.keys() - trusted.keys()):
            return Unknown(list(unknown))
        self._media.share_hosts(task.fetching_processes)
        spool = Spool(self._spools.folder_of(task.number), task.room)
        digests = self._media.for_split(known | trusted, trusted, spool)
        work = _Work(self._settings, task, digests, spool, sources)
        scanned = work.scan(rows, earlier=None if offsets is None else notes)
        scanned.warnings = warnings
        scanned.seconds = time.perf_counter() - started
        return scanned

    def _own_rows(
        self, split: Split, offsets: list[int] | None, warnings: list[str]
    ) -> dict[int, FilledRow]:
        """By their offsets."""
        filler = PromptFiller(self._settings, warnings.append)
        filled = []
        for batch in self._reader.read(split, offsets):
            filled += filler.fill(batch).rows
        rows = dict(zip(offsets or range(split.row_count), filled, strict=True))
        shard = self._settings.shard
        if shard.total == 1:
            return rows
        return {
            offset: row
            for offset, row in rows.items()
            if shard_of(row, self._settings.locator, shard.total) == shard.number
        }


class _Work:
    def __init__(
        self,
        settings: ScanSettings,
        task: ScanTask,
        digests: ItemDigests,
        spool: Spool,
        sources: dict[bytes, Path | str],
    ) -> None:
        """`sources` are the rows' files and URLs, by their keys."""
        self._settings = settings
        self._task = task
        self._digests = digests
        self._spool = spool
        self._sources = sources
        self._scanned = ScannedSplit(Notes([], b"", {}, [], b"", b""))
        self._is_unchecked = False  # the slot at hand

    def scan(self, rows: dict[int, FilledRow], earlier: Notes | None) -> ScannedSplit:
        """`earlier` notes stand for the split's other rows."""
        urls = {key: url for key, url in self._sources.items() if isinstance(url, str)}
        self._digests.prefetch(urls.values())
        slots_a_row = self._settings.slots_a_row
        offsets = earlier.offsets if earlier else list(rows)
        row_hashes = earlier.row_hashes if earlier else [b""] * (len(rows) * slots_a_row)
        seeds = dict(earlier.seeds) if earlier else {}
        maker = SlotMaker(self._settings, self._digests)
        for number, offset in enumerate(offsets):
            if offset not in rows:
                continue
            for task, slot in enumerate(maker.slots_of(rows[offset])):
                position = number * slots_a_row + task
                row_hashes[position] = slot.row_hash
                seeds.pop(position, None)
                if slot.seed is not None:
                    seeds[position] = slot.seed
                self._add(slot, task, offset, position)

        # Where a file has changed, the other rows still stand for its earlier content.
        seen = self._digests.seen | (earlier.seen() if earlier else {})
        files = {key: value for key, value in seen.items() if not is_url_key(key)}
        noted_urls = {key: value for key, value in seen.items() if is_url_key(key)}
        scanned = self._scanned
        scanned.notes = Notes(
            offsets,
            b"".join(row_hashes),
            dict(sorted(seeds.items())),
            list(scanned.failures),
            packed_seen(files),
            packed_seen(noted_urls),
        )
        replied = (urls.keys() & self._digests.seen.keys()) - self._digests.unchecked
        scanned.fetched = packed_seen({key: self._digests.seen[key] for key in replied})
        scanned.failed_urls = len(urls) - len(replied)
        scanned.has_remote_files = any(url[:4].lower() != "http" for url in urls.values())
        scanned.stamps = self._sample_stamps()
        scanned.bytes_read = self._digests.bytes_read
        scanned.spooled_bytes = self._spool.size
        return scanned

    def _add(self, slot: Slot, task: int, offset: int, position: int) -> None:
        scanned = self._scanned
        if slot.failure:
            scanned.failures[position] = slot.failure
            return
        self._is_unchecked = False
        places = []
        for digest, (value, content) in slot.origins.items():
            if isinstance(value, Clip) and len(value.values) == 1:
                value = value.values[0]
            places.append(self._place_of(value, digest, content, offset))
        if self._is_unchecked:
            scanned.unchecked.append(position)
        media = items_of(slot.messages)
        scanned.modalities.update(part.item.modality for part in media)
        scanned.requests[position] = (
            sort_key(slot.messages),
            packed_body(slot.messages, task, slot.options),
            packed_places(places),
            sum(place.size for place in places),
            b"".join(place.digest[:8] for place in places),
            any(place.kind != Kind.FILE for place in places),
            tuple(map(hash, media)),
        )

    def _place_of(self, value: Any, digest: Digest, content: Any, offset: int) -> Place:
        if isinstance(value, Path | str):
            return self._place_of_source(value)
        if isinstance(value, Clip) and not any(isinstance(frame, bytes) for frame in value.values):
            frames = list(map(self._place_of_source, value.values))
            return Place(digest, len(content), Kind.FRAMES, frames)
        self._scanned.media_bytes += len(content)
        split = self._task.split
        if isinstance(split, FileSplit):
            row = split.start + offset
            return Place(digest, len(content), Kind.CELL, (self._task.file_number, row))
        self._scanned.held[digest] = content
        return Place(digest, len(content), Kind.HELD, self._task.number)

    def _place_of_source(self, source: Path | str) -> Place:
        key = source_key(source)
        seen: Seen = self._digests.seen[key]
        if isinstance(source, Path):
            return Place(seen.digest, seen.size, Kind.FILE, (key, seen.stamp))
        self._is_unchecked |= key in self._digests.unchecked
        self._scanned.media_bytes += seen.size
        where = (source, os.fsencode(self._spool.folder), self._task.host)
        return Place(seen.digest, seen.size, Kind.URL, where)

    def _sample_stamps(self) -> dict[bytes, str | None]:
        """By these the driver tells whether this host sees its files.

        They are of one file in each folder, and None for every file that could not be read.
        """
        stamps: dict[bytes, str | None] = {}
        folders = set()
        for key in self._sources:
            if is_url_key(key):
                continue
            seen = self._digests.seen.get(key)
            folder = key.rpartition(b"/")[0]
            if not seen:
                stamps[key] = None
            elif folder not in folders:
                folders.add(folder)
                stamps[key] = seen.stamp or ""
        return stamps


def _sources_in(rows: list[FilledRow]) -> dict[Path | str, None]:
    sources: dict[Path | str, None] = {}
    for row in rows:
        for messages in row.tasks:
            if isinstance(messages, Answer):
                continue
            for item in items_of(messages):
                for value in values_of(item):
                    if not isinstance(value, bytes):
                        sources[value] = None
    return sources
