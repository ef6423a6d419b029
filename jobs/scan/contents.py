"""Reads items' contents at their places, just before they are decoded."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import values_of
from mmbatch.jobs.scan.digests import MediaReader
from mmbatch.jobs.scan.items import hash_cell
from mmbatch.jobs.scan.places import Kind, Place, unpacked_places
from mmbatch.jobs.scan.prompts import PromptFiller
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.splits import FileSplit, SplitReader
from mmbatch.jobs.scan.stamps import same_file, stamp_now
from mmbatch.models.errors import JobError, RowError
from mmbatch.models.inputs.message import items_of
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content, as_bytes
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames
from mmbatch.pipeline.request import Answer

KEPT_BYTES = 96 << 20  # of Parquet batches: the parcels of one window may take rows from all of it
LARGE_DOWNLOAD = 16 << 20  # it is decoded from the spool, and not from memory

Places = Mapping[Digest, list[Place]]
"""Any of a content's places will do."""
Files = Mapping[int, FileSplit]
"""Whole Parquet files, by their numbers in the input."""
Found = dict[Digest, Content | RowError]


def places_of(digests: Iterable[Digest], packed: Iterable[bytes]) -> Places:
    """From the packed places of some requests."""
    places: dict[Digest, list[Place]] = {digest: [] for digest in digests}
    for of_request in dict.fromkeys(packed):
        for place in unpacked_places(of_request):
            if place.digest in places:
                places[place.digest].append(place)
    return places


class ContentReader:
    """Threads may share it."""

    def __init__(self, settings: ScanSettings, media: MediaReader) -> None:
        self._settings = settings
        self._media = media
        self._reader = SplitReader(settings.column_names, KEPT_BYTES)

    def read(self, places: Places, files: Files, *, is_last_resort: bool = False) -> Found:
        """Leaves out what it can't find. As the last resort, it takes a file that was touched."""
        found: Found = {}
        rows: defaultdict[int, set[int]] = defaultdict(set)
        urls = {}
        for digest, choices in places.items():
            content = _at_hand(choices)
            if content is not None:
                found[digest] = content
                continue
            place = max(choices, key=lambda choice: choice.kind == Kind.CELL)
            if place.kind == Kind.CELL:
                file_number, row = place.where
                rows[file_number].add(row)
            elif place.kind == Kind.URL:
                urls[digest] = place.where[0]
            elif place.kind == Kind.FRAMES:
                found |= self._clip(place, is_last_resort)
            elif place.kind == Kind.FILE and is_last_resort:
                found[digest] = _likeliest_file(choices)
        for file_number, of_file in rows.items():
            with suppress(JobError):  # the file has changed, or is out of this host's reach
                cells = self._cells(files[file_number], sorted(of_file))
                found |= {digest: cells[digest] for digest in places.keys() & cells.keys()}
        downloads = self._media.download(urls.values())
        return found | {digest: downloads[url] for digest, url in urls.items()}

    def _clip(self, place: Place, is_last_resort: bool) -> Found:
        places = {frame.digest: [frame] for frame in place.frames()}
        found = self.read(places, {}, is_last_resort=is_last_resort)
        frames = []
        for frame in place.frames():
            content = found.get(frame.digest)
            if content is None or isinstance(content, RowError):
                return {place.digest: content} if content else {}
            frames.append(as_bytes(content))
        return {place.digest: pack_frames(frames)}

    def _cells(self, file: FileSplit, rows: list[int]) -> dict[Digest, Content]:
        """A cell may hold its item in many forms, so its row is read as the scan read it."""
        filler = PromptFiller(self._settings, warn=lambda message: None)
        cell_items: dict[int, CellItem] = {}  # by identity, since tasks share them
        for batch in self._reader.read(file, rows):
            for row in filler.fill(batch):
                for messages in row.tasks:
                    if not isinstance(messages, Answer):
                        cell_items |= {id(item): item for item in items_of(messages)}
        digests = self._media.for_split()
        cells: dict[Digest, Content] = {}
        for cell_item in cell_items.values():
            if any(isinstance(value, bytes) for value in values_of(cell_item)):
                with suppress(RowError):  # another task's cell
                    digest, content = hash_cell(cell_item, digests)
                    assert isinstance(content, bytes)
                    cells[digest] = content
        return cells


def _at_hand(choices: list[Place]) -> Content | None:
    """From the first place that is quick to read. The scratch folder may be cleared at any time."""
    for place in choices:
        if place.kind == Kind.FILE and is_as_scanned(place):
            return Path(os.fsdecode(place.where[0]))
        with suppress(OSError):
            if place.kind == Kind.URL:
                file = Path(os.fsdecode(place.where[1]), place.digest.hex())
                return file if file.stat().st_size > LARGE_DOWNLOAD else file.read_bytes()
            if place.kind == Kind.HELD:
                with open(place.where[0], "rb") as stream:
                    stream.seek(place.where[1])
                    return stream.read(place.size)
    return None


def is_as_scanned(file: Place) -> bool:
    path, stamp = file.where
    return same_file(stamp, stamp_now(path)) if stamp else _has_its_size(file)


def _has_its_size(file: Place) -> bool:
    try:
        return os.stat(file.where[0]).st_size == file.size
    except OSError:
        return False


def _likeliest_file(choices: list[Place]) -> Path:
    files = [place for place in choices if place.kind == Kind.FILE]
    return Path(os.fsdecode(max(files, key=_has_its_size).where[0]))
