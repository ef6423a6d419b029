"""Reads items' contents at their places, just before they are decoded."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from mmbatch.jobs.scan.digests import MediaReader
from mmbatch.jobs.scan.places import Kind, Place
from mmbatch.jobs.scan.prompts import PromptFiller
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.slots import SlotMaker
from mmbatch.jobs.scan.splits import FileSplit, SplitReader
from mmbatch.jobs.scan.stamps import same_file, stamp_now
from mmbatch.models.errors import JobError, RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content, as_bytes
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames

KEPT_BYTES = 96 << 20  # of Parquet batches: the parcels of one window take rows from all over it

Places = Mapping[Digest, list[Place]]
"""Any of a content's places will do."""
Files = Mapping[int, FileSplit]
"""Whole Parquet files, by their numbers in the input."""


class ContentReader:
    def __init__(self, settings: ScanSettings, media: MediaReader) -> None:
        self._settings = settings
        self._media = media
        self._reader = SplitReader(settings.column_names, KEPT_BYTES)

    def read(
        self,
        places: Places,
        files: Files,
        held: Callable[[int, Digest], bytes | None] | None = None,
    ) -> dict[Digest, Content | RowError]:
        """Leaves out what it can't find. Only the driver has `held`, and it is the last resort."""
        found: dict[Digest, Content | RowError] = {}
        rows: defaultdict[int, set[int]] = defaultdict(set)
        urls = {}
        for digest, choices in places.items():
            content = _at_hand(choices, held)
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
                found |= self._clip(place, held)
            elif place.kind == Kind.FILE and held:  # it may only have been touched
                found[digest] = _likeliest_file(choices)
        for file_number, of_file in rows.items():
            with suppress(JobError):  # the file has changed, or is out of this host's reach
                cells = self._cells(files[file_number], sorted(of_file))
                found |= {digest: cells[digest] for digest in places.keys() & cells.keys()}
        if urls:
            downloads = self._media.download(urls.values())
            found |= {digest: downloads[url] for digest, url in urls.items()}
        return found

    def _clip(
        self, place: Place, held: Callable[[int, Digest], bytes | None] | None
    ) -> dict[Digest, Content | RowError]:
        found = self.read({frame.digest: [frame] for frame in place.frames()}, {}, held)
        frames = []
        for frame in place.frames():
            content = found.get(frame.digest)
            if content is None or isinstance(content, RowError):
                return {place.digest: content} if content else {}
            frames.append(as_bytes(content))
        return {place.digest: pack_frames(frames)}

    def _cells(self, file: FileSplit, rows: list[int]) -> dict[Digest, Content]:
        """A cell may hold its item in many forms, so its row is scanned again."""
        filler = PromptFiller(self._settings, warn=lambda message: None)
        maker = SlotMaker(self._settings, self._media.for_split())
        cells: dict[Digest, Content] = {}
        for batch in self._reader.read(file, rows):
            for row in filler.fill(batch).rows:
                for slot in maker.slots_of(row):
                    for digest, (_, content) in slot.origins.items():
                        if isinstance(content, bytes):
                            cells[digest] = content
        return cells


def _at_hand(
    choices: list[Place], held: Callable[[int, Digest], bytes | None] | None
) -> Content | None:
    """From the first place that is quick to read."""
    for place in choices:
        if place.kind == Kind.FILE and _is_as_scanned(place):
            return Path(os.fsdecode(place.where[0]))
        if place.kind == Kind.URL:
            with suppress(OSError):  # as bytes, since the spool may be cleared during decoding
                return Path(os.fsdecode(place.where[1]), place.digest.hex()).read_bytes()
        if place.kind == Kind.HELD and held and (content := held(place.where, place.digest)):
            return content
    return None


def _is_as_scanned(place: Place) -> bool:
    path, stamp = place.where
    return same_file(stamp, stamp_now(path)) if stamp else _has_its_size(place)


def _has_its_size(place: Place) -> bool:
    try:
        return os.stat(place.where[0]).st_size == place.size
    except OSError:
        return False


def _likeliest_file(choices: list[Place]) -> Path:
    files = [place for place in choices if place.kind == Kind.FILE]
    return Path(os.fsdecode(max(files, key=_has_its_size).where[0]))
