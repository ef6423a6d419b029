"""Cuts a row's file into the excerpts that `each` asks for."""

import math
from dataclasses import dataclass

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.clips import values_of
from mmbatch.jobs.scan.digests import ItemDigests
from mmbatch.jobs.spec.each import MOST_EXCERPTS, SHORTEST_SECONDS, Each, Excerpt
from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.excerpts.search import Search
from mmbatch.pipeline.request import HashedItem, View
from mmbatch.pipeline.settings import Stretch

Times = list[tuple[float, float]]


@dataclass(frozen=True)
class Excerpter:
    """`items` are always those of the whole cell."""

    each: Each
    column: str
    track: int | str | None
    transcribes: bool  # so a recording without speech has an empty answer, and does not fail

    def cell_in(self, cells: list[CellItem]) -> CellItem:
        """The one to cut, among all of a row's."""
        own = {}  # by identity, since tasks share a cell's items
        for cell in cells:
            if cell.column == self.column and cell.modality in self.each.modalities:
                own[id(cell)] = cell
        if len(own) != 1:
            raise RowError(f"`each` cuts one file in a row, and the cell has {len(own)}")
        (cell,) = own.values()
        if len(values_of(cell)) > 1:
            raise RowError("`each` cuts a clip's file, and the cell has a list of frames")
        return cell

    def excerpts(
        self, cell: CellItem, items: list[HashedItem], digests: ItemDigests
    ) -> list[Excerpt]:
        """At least one."""
        if self.each.by == "page":
            pages = self.each.chosen_pages(len(items))
            if not pages:
                raise RowError(
                    f"each.pages is {self.each.pages}, but its last page is {len(items)}"
                )
            return [Excerpt(page) for page in pages]
        wanted = (items[0].item.view or View()).stretch or Stretch(0.0, None)
        times = self._times(cell, wanted, digests)
        _check_count(len(times))
        return [Excerpt(None, round(start, 3), round(end, 3)) for start, end in times]

    def item_of(self, excerpt: Excerpt, items: list[HashedItem]) -> HashedItem:
        if (excerpt.page or 1) > len(items):
            raise RowError(f"it no longer has page {excerpt.page}")
        item, column = items[(excerpt.page or 1) - 1]
        view = item.view or View()
        if excerpt.page:
            view = view._replace(dpi=view.dpi and self.each.dpi, is_lone_page=True)
        else:
            view = view._replace(start=excerpt.start, end=excerpt.end)
        return HashedItem(item._replace(view=view), column)

    def _times(self, cell: CellItem, wanted: Stretch, digests: ItemDigests) -> Times:
        """Within the stretch that the cell names."""
        (place,) = values_of(cell)
        if self.each.seconds:
            search = Search("video length")
            if cell.modality == "audio":
                search = Search("audio length", self.track)
            (duration,) = digests.find(search, place)
            return _equal_stretches(wanted.start, wanted.end_within(duration), self.each.seconds)
        if self.each.by == "scene":
            scenes = digests.find(Search("scenes"), place)
            end = wanted.end_within(scenes[-1][1])
            return _within(scenes, wanted.start, end) or [(wanted.start, end)]
        runs = digests.find(Search("speech", self.track, self.each.pause), place)
        runs = _within(runs, wanted.start, wanted.end or math.inf)
        if not (runs or self.transcribes):
            raise RowError("no speech was found in it")
        return runs or [(wanted.start, wanted.start)]


def _equal_stretches(start: float, end: float, length: float) -> Times:
    """A last sliver, such as a codec's padding, stays with the stretch before it."""
    count = max(1, math.floor((end - start - SHORTEST_SECONDS) / length + 1e-9) + 1)
    _check_count(count)
    starts = [start + number * length for number in range(count)]
    return list(zip(starts, [*starts[1:], end], strict=True))


def _within(times: Times, first: float, last: float) -> Times:
    clipped = [(max(start, first), min(end, last)) for start, end in times]
    return [(start, end) for start, end in clipped if round(end, 3) > round(start, 3)]


def _check_count(count: int) -> None:
    if count > MOST_EXCERPTS:
        raise RowError(f"`each` would cut it {count:,} times, and the most is {MOST_EXCERPTS:,}")
