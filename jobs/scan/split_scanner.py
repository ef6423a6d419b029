"""Scans one split, and returns hashes and places. The media stays where it lies."""

import time
from collections.abc import Iterable
from pathlib import Path

from mmbatch.jobs.scan.digests import ItemDigests, MediaReader, source_key
from mmbatch.jobs.scan.note_taking import NoteTaker
from mmbatch.jobs.scan.notes import Notes, is_url_key, packed_seen, unpacked_seen
from mmbatch.jobs.scan.placing import Placer
from mmbatch.jobs.scan.prompts import FilledRow, PromptFiller, sources_in
from mmbatch.jobs.scan.reach import sample_stamps
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.shard_choice import shard_of
from mmbatch.jobs.scan.slots import SlotMaker
from mmbatch.jobs.scan.splits import SplitReader
from mmbatch.jobs.scan.spool import Spool
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask, Unknown

KEPT_BYTES = 48 << 20  # of Parquet batches, for the splits that this process scans at once


class SplitScanner:
    """One for each process and run. Threads may share it."""

    def __init__(self, settings: ScanSettings, media: MediaReader) -> None:
        self._settings = settings
        self._media = media
        self._reader = SplitReader(settings.column_names, KEPT_BYTES)

    def scan(self, task: ScanTask, spool_folder: Path) -> ScannedSplit | Unknown:
        started = time.perf_counter()
        earlier = task.notes
        if earlier and task.checks_notes and not still_hold(earlier, self._settings):
            earlier = None
        if earlier and not task.wanted:
            scanned = ScannedSplit(earlier)
            keys = list(earlier.seen()) if task.is_remote else []
        else:
            warnings: list[str] = []
            rows = self._own_rows(task, task.wanted if earlier else None, warnings)
            sources = {source_key(source): source for source in sources_in(rows.values())}
            known = self._known(task)
            unknown = sources.keys() - known.keys() if task.asks else None
            if unknown:
                return Unknown(list(unknown))
            spool = Spool(spool_folder, task.room)
            scanned = self._scan_rows(task, rows, sources, known, earlier, spool)
            scanned.warnings = warnings
            keys = list(sources.keys() | scanned.notes.seen().keys()) if task.is_remote else []
        scanned.stamps = sample_stamps(keys, scanned.notes)
        scanned.seconds = time.perf_counter() - started
        return scanned

    def _known(self, task: ScanTask) -> dict[bytes, Seen]:
        known = unpacked_seen(task.known)
        if task.notes:
            known |= task.notes.seen()
        if self._settings.recheck == "all":  # their digests still stand in for a silent host
            known = {key: seen._replace(stamp=None) for key, seen in known.items()}
        return known | unpacked_seen(task.fetched)

    def _own_rows(
        self, task: ScanTask, wanted: list[int] | None, warnings: list[str]
    ) -> dict[int, FilledRow]:
        """By their offsets."""
        split = task.split
        offsets = wanted or task.sampled
        if offsets == []:
            return {}
        filler = PromptFiller(self._settings, warnings.append)
        filled = []
        for batch in self._reader.read(split, offsets):
            filled += filler.fill(batch)
        rows = dict(zip(offsets or range(split.row_count), filled, strict=True))
        shard = self._settings.shard
        if shard.total == 1 or wanted:
            return rows
        return {
            offset: row
            for offset, row in rows.items()
            if shard_of(row, self._settings.locator, shard.total) == shard.number
        }

    def _scan_rows(
        self,
        task: ScanTask,
        rows: dict[int, FilledRow],
        sources: dict[bytes, Path | str],
        known: dict[bytes, Seen],
        earlier: Notes | None,
        spool: Spool,
    ) -> ScannedSplit:
        """`earlier` notes stand for the split's other rows."""
        fetched = unpacked_seen(task.fetched).keys()
        assumed: set[bytes] = set()  # good enough to find an answer, but not to make one
        if self._settings.recheck == "new" and not earlier:
            assumed = known.keys() - fetched
        self._media.share_hosts(task.fetching_processes)
        digests = self._media.for_split(known, assumed | fetched, spool)
        urls = {key: url for key, url in sources.items() if isinstance(url, str)}
        digests.prefetch(urls.values())

        placer = Placer(task, digests, spool, assumed)
        notes = self._note_rows(rows, earlier, digests, placer)
        digests.finish()
        scanned = placer.scanned(notes)
        replied = (urls.keys() & digests.seen.keys()) - digests.unchecked
        scanned.fetched = packed_seen({key: digests.seen[key] for key in replied - assumed})
        schemes = _schemes_of(urls.values())
        scanned.has_silent_scheme = schemes != _schemes_of(urls[key] for key in replied)
        scanned.rows_read = task.split.row_count if not earlier else 0
        return scanned

    def _note_rows(
        self,
        rows: dict[int, FilledRow],
        earlier: Notes | None,
        digests: ItemDigests,
        placer: Placer,
    ) -> Notes:
        noted = NoteTaker(earlier, self._settings.slots_a_row)
        maker = SlotMaker(self._settings, digests)
        for offset in dict.fromkeys(earlier.offsets) if earlier else rows:
            if offset not in rows:
                noted.copy_row(offset)
                continue
            for output_row in maker.rows_of(rows[offset]):
                first = noted.add(offset, output_row)
                for task, slot in enumerate(output_row.slots):
                    placer.add(slot, task, offset, first + task)

        seen = dict(digests.seen)
        for key, before in earlier.seen().items() if earlier else ():
            if seen.setdefault(key, before).digest != before.digest:
                # The other rows still stand for its earlier content, so it must be read again.
                seen[key] = seen[key]._replace(stamp=None)
        files = {key: value for key, value in seen.items() if not is_url_key(key)}
        urls = {key: value for key, value in seen.items() if is_url_key(key)}
        return noted.notes(packed_seen(files), packed_seen(urls))


def still_hold(notes: Notes, settings: ScanSettings) -> bool:
    """Whether that is sure from the files' stamps alone."""
    if settings.recheck == "all" or notes.urls:
        return False
    if notes.files and settings.locator.follows_links:  # a link may now lead to another file
        return False
    return notes.files_are_unchanged()


def _schemes_of(urls: Iterable[str]) -> set[str]:
    return {url.partition(":")[0] for url in urls}
