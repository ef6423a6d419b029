"""What earlier scans noted of each split. It is a cache: without it, a run only reads more.

It lies with the output, in zip files. The member `index` has the format, the time of writing and
the entries, and the member `N` has the notes of entry N. Later files outdate earlier ones.
"""

import sys
import threading
import time
import zipfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, NamedTuple

import msgpack

from mmbatch.jobs.output.folder import OutputFiles, OutputFolder
from mmbatch.jobs.scan.notes import Notes

RECORD_VERSION = 2
FILE_BYTES = 16 << 20
SMALL_FILES = 8  # more are merged


class Span(NamedTuple):
    """Where a split's rows lie."""

    origin: str  # stands for their Parquet file; empty for the input as a whole
    start: int
    row_count: int
    version: str | None  # equal versions mean equal rows


class _Entry(NamedTuple):
    span: Span
    fingerprint: str  # of the scan's settings
    has_sources: bool  # files or URLs
    file: str = ""
    member: int = 0
    size: int = 0


class Record:
    """Threads may read it while one adds to it."""

    def __init__(self, folder: OutputFiles | None, fingerprint: str) -> None:
        self._folder = folder
        self._fingerprint = fingerprint
        self._lock = threading.Lock()
        self._open_file: tuple[str, zipfile.ZipFile] | None = None
        self._opened = ExitStack()
        self._files = folder.records() if folder else []
        self._borrowed = folder.borrowed_records() if folder else []
        self._newest = 0
        self._entries = self._entries_in(self._files)
        self._usable = {
            entry.span[:2]: entry for entry in self._entries if entry.fingerprint == fingerprint
        }
        self._starts: defaultdict[str, list[int]] = defaultdict(list)
        for origin, start in sorted(self._usable):
            self._starts[origin].append(start)
        self.has_sources = bool(self._borrowed) or any(one.has_sources for one in self._entries)
        self._confirmed: list[_Entry] = []
        self._unsaved: list[tuple[_Entry, bytes]] = []
        self._unsaved_bytes = 0

    def row_count_at(self, origin: str, start: int, version: str | None = "") -> int | None:
        """Of the split that began there. If a version is given, it must be that one."""
        entry = self._usable.get((origin, start))
        if entry and (version == "" or (version and version == entry.span.version)):
            return entry.span.row_count
        return None

    def rows_to_next(self, origin: str, start: int) -> int:
        """A new split should end where a noted one begins."""
        starts = self._starts.get(origin, [])
        index = bisect_right(starts, start)
        return starts[index] - start if index < len(starts) else sys.maxsize

    def has(self, span: Span) -> bool:
        entry = self._usable.get(span[:2])
        return bool(entry and span.version and entry.span == span)

    def notes_of(self, span: Span) -> Notes | None:
        return self._notes(self._usable[span[:2]]) if self.has(span) else None

    def notes_with_sources(self) -> Iterator[Notes]:
        """The oldest come first. Those of other settings and of former shards are among them."""
        for entry in self._entries_in(self._borrowed) + self._entries:
            notes = self._notes(entry) if entry.has_sources else None
            if notes:
                yield notes

    def confirm(self, span: Span) -> None:
        """Its notes still hold."""
        self._confirmed.append(self._usable[span[:2]])

    def add(self, span: Span, notes: Notes) -> None:
        if isinstance(self._folder, OutputFolder) and (span.version or notes.has_sources):
            self._add(_Entry(span, self._fingerprint, notes.has_sources), notes.to_bytes())

    def save(self) -> None:
        if self._unsaved:
            assert isinstance(self._folder, OutputFolder)
            self._newest = max(self._newest + 1, time.time_ns())
            self._folder.add_record(self._write)
            self._unsaved = []
            self._unsaved_bytes = 0

    def tidy(self) -> None:
        """After a scan of the whole input: drops what no split has used, and merges small files.

        This run's own files are left to the next.
        """
        assert isinstance(self._folder, OutputFolder)
        sizes: Counter[str] = Counter()
        used: Counter[str] = Counter()
        for entry in self._entries:
            sizes[entry.file] += entry.size
        for entry in self._confirmed:
            used[entry.file] += entry.size
        going = {name for name in self._files if 2 * used[name] <= sizes[name]}
        small = {name for name in self._files if 4 * sizes[name] < FILE_BYTES}
        if len(small) > SMALL_FILES:
            going |= small
        for entry in self._confirmed:
            data = self._member(entry.file, str(entry.member)) if entry.file in going else None
            if data:
                self._add(entry, data)
        self.save()
        self._folder.remove_all(sorted(going))

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def _add(self, entry: _Entry, data: bytes) -> None:
        self._unsaved.append((entry, data))
        self._unsaved_bytes += len(data)
        if self._unsaved_bytes >= FILE_BYTES:
            self.save()

    def _write(self, stream: BinaryIO) -> None:
        entries = [(*entry[:3], len(data)) for entry, data in self._unsaved]
        with zipfile.ZipFile(stream, "w") as archive:
            archive.writestr("index", msgpack.packb([RECORD_VERSION, self._newest, entries]))
            for member, (_, data) in enumerate(self._unsaved):
                archive.writestr(str(member), data)

    def _entries_in(self, files: list[str]) -> list[_Entry]:
        """The oldest come first."""
        indexes: list[tuple[int, str, Any]] = []
        for name in files:
            data = self._member(name, "index")
            index = msgpack.unpackb(data) if data else None
            if index and index[0] == RECORD_VERSION:
                indexes.append((index[1], name, index[2]))
        entries = []
        for written, name, listed in sorted(indexes):
            self._newest = max(self._newest, written)
            for member, (span, fingerprint, has_sources, size) in enumerate(listed):
                shared = sys.intern(fingerprint)
                entries.append(_Entry(Span(*span), shared, has_sources, name, member, size))
        return entries

    def _notes(self, entry: _Entry) -> Notes | None:
        data = self._member(entry.file, str(entry.member))
        return Notes.from_bytes(data) if data else None

    def _member(self, file: str, member: str) -> bytes | None:
        """None if the file is gone or damaged. Each filesystem has errors of its own."""
        assert self._folder
        with self._lock, suppress(Exception):
            if not self._open_file or self._open_file[0] != file:
                self._open_file = None
                self._opened.close()
                stream = self._opened.enter_context(self._folder.open(file))
                self._open_file = (file, self._opened.enter_context(zipfile.ZipFile(stream)))
            return self._open_file[1].read(member)
        return None
