"""Gets a parcel's contents to a decode worker: as directions, or else as bytes from the driver."""

from collections.abc import Iterable
from dataclasses import replace

from mmbatch.jobs.cluster.calls import DecodeClient
from mmbatch.jobs.cluster.workers import Pending, Worker
from mmbatch.jobs.run.scanning.assembly import Scanning
from mmbatch.jobs.run.scanning.readers import Directions, prepare
from mmbatch.jobs.scan.contents import Files, Found, Places, is_as_scanned, places_of
from mmbatch.jobs.scan.places import Kind, Place
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import as_bytes
from mmbatch.pipeline.protocol import Parcel, Prepared
from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.stages.ordering import RequestQueue, Whereabouts


class Delivery:
    """Threads may share it."""

    def __init__(self, queue: RequestQueue, scanning: Scanning) -> None:
        self._queue = queue
        self._scanning = scanning
        self._scanners = scanning.scanners
        self._by_driver: set[Digest] = set()  # the next time that they are sent
        self._out_of_reach: dict[str, set[int]] = {}  # kinds of places, by host

    def prepare(
        self, decoders: DecodeClient, parcel: Parcel, missing: list[Item]
    ) -> Pending[Prepared]:
        """`missing` are the items that need their contents."""
        whereabouts = self._whereabouts(parcel.requests if missing else [])
        worker = decoders.cluster.choose_decoder(decoders.setup, self._spooling_host(whereabouts))
        by_driver = self._items_by_driver(worker, missing, whereabouts)
        contents = {}
        causes = {}
        found = self.read(parcel.requests, [item.digest for item in by_driver]) if by_driver else {}
        for item in by_driver:
            content = found.get(item.digest, b"")  # which fails as a file that has vanished
            if isinstance(content, RowError):
                causes[item] = str(content)
            else:
                contents[item] = as_bytes(content) if self._scanners.run.is_remote else content
        directions = None
        if len(by_driver) < len(missing):
            places = [one.places for one in whereabouts]
            directions = Directions(self._scanners.run, places, self._files(whereabouts))
        parcel = replace(parcel, contents=contents)
        return decoders.cluster.submit(decoders.setup, worker, prepare, parcel, directions, causes)

    def read(self, requests: list[Request], digests: list[Digest]) -> Found:
        """On the driver. Another row's file may stand in for one that has gone."""
        whereabouts = self._whereabouts(requests)
        packed = [one.places for one in whereabouts]
        places = places_of(digests, packed)
        for digest, choices in places.items():
            if not any(map(_is_in_place, choices)):
                choices.extend(places_of([digest], self._queue.copies(digest))[digest])
        reader = self._scanning.readers.contents
        return reader.read(places, self._files(whereabouts), is_last_resort=True)

    def send_by_driver(self, worker: Worker, requests: list[Request], items: list[Item]) -> None:
        """The worker could not read these items of these requests."""
        self._by_driver.update(item.digest for item in items)
        if self._scanners.run.is_remote:
            for choices in self._places(items, self._whereabouts(requests)).values():
                # One failed URL, or one file that has gone, says nothing about the host.
                if choices[0].kind != Kind.URL and all(map(_is_in_place, choices)):
                    self._out_of_reach.setdefault(worker.host, set()).add(choices[0].kind)

    def _items_by_driver(
        self, worker: Worker, missing: list[Item], whereabouts: list[Whereabouts]
    ) -> list[Item]:
        if not self._scanners.can_read(worker):
            return missing
        digests = self._by_driver.intersection([item.digest for item in missing])
        self._by_driver -= digests
        kinds = self._out_of_reach.get(worker.host)
        if kinds:
            for digest, choices in self._places(missing, whereabouts).items():
                if choices[0].kind in kinds:
                    digests.add(digest)
        return [item for item in missing if item.digest in digests] if digests else []

    def _whereabouts(self, requests: Iterable[Request]) -> list[Whereabouts]:
        return [self._queue.whereabouts(request.hash) for request in requests]

    def _places(self, items: list[Item], whereabouts: list[Whereabouts]) -> Places:
        return places_of((item.digest for item in items), (one.places for one in whereabouts))

    def _files(self, whereabouts: list[Whereabouts]) -> Files:
        files = [self._scanning.splits[split].file for split in {one.split for one in whereabouts}]
        return {file.file_number: file for file in files if file}

    def _spooling_host(self, whereabouts: list[Whereabouts]) -> str | None:
        """Any other host would download the parcel's URLs again."""
        if whereabouts:
            middle = whereabouts[len(whereabouts) // 2]
            for worker in self._scanning.splits[middle.split].spooling_workers:
                return worker.host
        return None


def _is_in_place(place: Place) -> bool:
    return place.kind != Kind.FILE or is_as_scanned(place)
