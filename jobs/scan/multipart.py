"""Scans what takes more than one content's hash: a TIFF's pages, and a clip of several frames."""

from functools import partial

from mmbatch.jobs.scan.digests import ItemDigests, LazyContent, loaded
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest, digest_of
from mmbatch.pipeline.media.content import CHANGED, Content, as_bytes
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames
from mmbatch.pipeline.media.pictures.pages import page_frames


def pages_of(place: Content | str, digests: ItemDigests) -> list[int]:
    """The frames of a TIFF that are pages."""
    if isinstance(place, bytes):
        return page_frames(place)
    _, content = digests.hash(place)
    return digests.derive("pages", [place], lambda: page_frames(loaded(content)))


def hash_frames(places: list[Content | str], digests: ItemDigests) -> tuple[Digest, LazyContent]:
    """The frames as one content. It is a function if all of them are files or URLs."""
    frames = []
    size = 0
    for place in places:
        frames.append(digests.hash(place))
        size += digests.size(place)
        digests.check_size(size)
    pack = partial(_packed, frames)
    sources = [place for place in places if not isinstance(place, bytes)]
    if len(sources) < len(places):
        packed = pack()
        return digest_of(packed), packed
    return digests.derive("frames", sources, lambda: digest_of(pack())), pack


def _packed(frames: list[tuple[Digest, LazyContent]]) -> bytes:
    contents = []
    for digest, content in frames:
        contents.append(as_bytes(loaded(content)))
        if digest_of(contents[-1]) != digest:
            raise RowError(CHANGED)
    return pack_frames(contents)
