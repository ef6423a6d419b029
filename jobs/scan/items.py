"""Makes the hashed items of what a cell gives: one as a rule, and one for each page of a file."""

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import Clip, values_of
from mmbatch.jobs.scan.digests import ItemDigests, LazyContent
from mmbatch.jobs.scan.multipart import hash_frames, pages_of
from mmbatch.jobs.spec.each import DEFAULT_DPI, MOST_EXCERPTS
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.excerpts.search import Search
from mmbatch.pipeline.media.pictures.pages import TIFF_STARTS
from mmbatch.pipeline.media.sniff import DOCUMENT, PDF_START
from mmbatch.pipeline.request import HashedItem, Item, View


def hash_cell(cell: CellItem, digests: ItemDigests) -> tuple[Digest, LazyContent]:
    places = values_of(cell)
    return hash_frames(places, digests) if len(places) > 1 else digests.hash(places[0])


def hash_items(cell: CellItem, digests: ItemDigests) -> tuple[list[HashedItem], LazyContent]:
    """The items share one content."""
    digest, content = hash_cell(cell, digests)
    if cell.modality in ("image", DOCUMENT):
        views = _page_views(cell.value, digests, is_document=cell.modality == DOCUMENT)
        return [HashedItem(Item("image", digest, view), cell.column) for view in views], content
    view = cell.value.view if isinstance(cell.value, Clip) else None
    return [HashedItem(Item(cell.modality, digest, view), cell.column)], content


def _page_views(
    place: Content | str, digests: ItemDigests, *, is_document: bool
) -> list[View | None]:
    """Any other image is one page."""
    start = digests.start(place)
    if start in TIFF_STARTS:
        frames = enumerate(pages_of(place, digests))
        return [View(page, frame) if frame else None for page, frame in frames]
    if not (is_document or start == PDF_START):
        return [None]
    (count,) = digests.find(Search("pages"), place)
    if count > MOST_EXCERPTS:
        raise RowError(f"the PDF has over {MOST_EXCERPTS:,} pages")
    return [View(page, page, dpi=DEFAULT_DPI) for page in range(count)] or [None]
