"""Makes the hashed items of what a cell gives: one as a rule, and one for each page of a TIFF."""

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import Clip
from mmbatch.jobs.scan.digests import ItemDigests, LazyContent, loaded
from mmbatch.pipeline.media.content import Content, as_bytes
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames
from mmbatch.pipeline.media.pictures.pages import TIFF_STARTS, page_frames
from mmbatch.pipeline.request import HashedItem, Item, View


def hash_items(cell: CellItem, digests: ItemDigests) -> tuple[list[HashedItem], LazyContent]:
    """The items share one content."""
    place = cell.value
    view = None
    if isinstance(place, Clip):
        places, view = place
        place = places[0] if len(places) == 1 else _packed(places, digests)
    digest, content = digests.hash(place)
    if cell.modality != "image" or digests.start(place) not in TIFF_STARTS:
        return [HashedItem(Item(cell.modality, digest, view), cell.column)], content
    items = []
    for page, frame in enumerate(page_frames(loaded(content))):
        view = View(page, frame) if frame else None
        items.append(HashedItem(Item("image", digest, view), cell.column))
    return items, content


def _packed(places: list[Content | str], digests: ItemDigests) -> bytes:
    frames = []
    size = 0
    for place in places:
        _, content = digests.hash(place)  # which says why a frame can't be read
        frames.append(as_bytes(loaded(content)))
        size += len(frames[-1])
        digests.check_size(size)
    return pack_frames(frames)
