"""Makes the hashed items of what a cell gives: one as a rule, and one for each page of a TIFF."""

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import Clip
from mmbatch.jobs.scan.digests import ItemDigests, LazyContent
from mmbatch.jobs.scan.multipart import hash_frames, pages_of
from mmbatch.pipeline.media.pictures.pages import TIFF_STARTS
from mmbatch.pipeline.request import HashedItem, Item, View


def hash_items(cell: CellItem, digests: ItemDigests) -> tuple[list[HashedItem], LazyContent]:
    """The items share one content."""
    place = cell.value
    view = None
    if isinstance(place, Clip):
        places, view = place
        if len(places) > 1:
            digest, content = hash_frames(places, digests)
            return [HashedItem(Item(cell.modality, digest, view), cell.column)], content
        place = places[0]
    digest, content = digests.hash(place)
    if cell.modality != "image" or digests.start(place) not in TIFF_STARTS:
        return [HashedItem(Item(cell.modality, digest, view), cell.column)], content
    items = []
    for page, frame in enumerate(pages_of(place, digests)):
        view = View(page, frame) if frame else None
        items.append(HashedItem(Item("image", digest, view), cell.column))
    return items, content
