"""Reads files and URLs as the scans of successive runs do, without a job."""

from contextlib import closing
from dataclasses import dataclass

from mmbatch.jobs.scan.digests import MediaReader
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.models.errors import RowError
from mmbatch.pipeline.settings import Limits


@dataclass
class Look:
    results: list  # for each place, its digest or its error's text
    seen: dict
    unchecked: int
    bytes_read: int


def open_reader(**fetch):
    return closing(MediaReader(FetchSettings(**{"allow_private": True, **fetch}), Limits()))


def look(reader, places, after=None, **options):
    """Scans one split, knowing what the look `after` saw."""
    digests = reader.for_split(after.seen if after else {}, **options)
    digests.prefetch(place for place in places if isinstance(place, str))
    results = []
    for place in places:
        try:
            results.append(digests.hash(place)[0])
        except RowError as error:
            results.append(str(error))
    digests.finish()
    return Look(results, digests.seen, len(digests.unchecked), digests.bytes_read)


def night(places, after=None, **fetch):
    with open_reader(**fetch) as reader:
        return look(reader, places, after)
