"""What a process keeps to read a run's input and media, and the calls that workers take for it."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mmbatch.jobs.cluster.run_state import kept_for_run
from mmbatch.jobs.run.scanning.long_contents import LongContents
from mmbatch.jobs.scan.contents import ContentReader, Files, places_of
from mmbatch.jobs.scan.digests import MediaReader
from mmbatch.jobs.scan.settings import ScanSettings
from mmbatch.jobs.scan.split_scanner import SplitScanner
from mmbatch.jobs.scan.spool_folders import SpoolFolders
from mmbatch.jobs.scan.tasks import ScannedSplit, ScanTask, Unknown
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.protocol import Parcel, Prepared, Preparer
from mmbatch.pipeline.request import Answer, Item, distinct_items


class Readers:
    def __init__(self, settings: ScanSettings, *, has_spools: bool = True) -> None:
        self.settings = settings
        self._media = MediaReader(settings.fetch, settings.limits)
        self._spools = SpoolFolders() if has_spools else None
        self._scanner = SplitScanner(settings, self._media)
        self.contents = ContentReader(settings, self._media)
        self.long_contents = LongContents()

    @property
    def spools(self) -> SpoolFolders:
        assert self._spools
        return self._spools

    def scan(self, task: ScanTask) -> ScannedSplit | Unknown:
        """A local worker uses the driver's scratch folder, since it is killed at the end."""
        folder = self.spools.folder_of(task.number) if task.is_remote else task.held_file.parent
        return self._scanner.scan(task, folder)

    def stop(self) -> None:
        """Threads that read or wait raise CancelledError."""
        self._media.close()

    def close(self) -> None:
        self.stop()
        self.long_contents.close()
        if self._spools:
            self._spools.close()


@dataclass(frozen=True)
class RunOnWorker:
    """Goes with each call. Only a run's first call on a worker unpacks the settings."""

    run_id: str
    pickled_settings: bytes
    is_remote: bool

    def readers(self) -> Readers:
        return kept_for_run(self.run_id, self._make_readers)

    def _make_readers(self) -> Readers:
        return Readers(pickle.loads(self.pickled_settings), has_spools=self.is_remote)


class Directions(NamedTuple):
    """To the contents that a parcel lacks."""

    run: RunOnWorker
    places: list[bytes]
    files: Files


def scan_split(run: RunOnWorker, task: ScanTask) -> ScannedSplit | Unknown:
    return run.readers().scan(task)


def remove_spool(run: RunOnWorker, split_number: int) -> None:
    run.readers().spools.remove(split_number)


def prepare(
    preparer: Preparer, parcel: Parcel, directions: Directions | None, causes: dict[Item, str]
) -> Prepared:
    """Requests with an item that this worker can't read are deferred, for the driver to help.

    `causes` says why the driver could not read some items either.
    """
    out_of_reach = []
    contents = dict(parcel.contents)
    if directions:
        at_hand = parcel.layouts.keys() | contents.keys() | causes.keys()
        wanted = [item for item in distinct_items(parcel.requests) if item not in at_hand]
        readers = directions.run.readers()
        contents |= readers.long_contents.take_for(wanted)
        wanted = [item for item in wanted if item not in contents]
        places = places_of((item.digest for item in wanted), directions.places)
        found = readers.contents.read(places, directions.files)
        for item in wanted:
            content = found.get(item.digest)
            if content is None or isinstance(content, RowError):
                out_of_reach.append(item)
            else:
                contents[item] = readers.long_contents.as_file(item, content)

    unread = causes.keys() | out_of_reach
    requests = []
    deferred = []
    failures = {}
    for request in parcel.requests:
        parts = [part for part in request.media() if part.item in unread] if unread else []
        if not parts:
            requests.append(request)
        elif parts[0].item in causes:
            failures[request.hash] = Answer.failed("scan", causes[parts[0].item], parts[0].column)
        else:
            deferred.append(request.hash)
    prepared = preparer.prepare(replace(parcel, requests=requests, contents=contents))
    prepared.deferred += deferred
    prepared.failures |= failures
    prepared.out_of_reach = out_of_reach
    prepared.bytes_read = _size_of(prepared.decoded, contents)
    return prepared


def _size_of(items: list[Item], contents: dict[Item, Content]) -> int:
    """A file that is cut counts once, with its first excerpt."""
    size = 0
    firsts = [item for item in items if not (item.view and (item.view.start or item.view.page))]
    for content in {item.digest: contents[item] for item in firsts}.values():
        if not isinstance(content, Path):
            size += len(content)
        elif content.exists():
            size += content.stat().st_size
    return size
