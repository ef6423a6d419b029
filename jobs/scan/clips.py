"""Clips that a row says more about: lists of frames, a stretch, or its own choice of frames."""

from typing import Any, NamedTuple

from mmbatch.jobs.scan.cells import CellItem, without_times
from mmbatch.jobs.scan.stretches import stretch_in
from mmbatch.pipeline.media.sniff import modality_of_name, modality_of_start
from mmbatch.pipeline.request import View

_ANIMATED_NAMES = (".gif", ".apng")


class Clip(NamedTuple):
    """Stands as the value of a `CellItem`."""

    values: list[Any]  # of one file, or of each frame
    view: View | None


def cell_items(
    modality: str, values: list[Any], column: str, view: View | None = None
) -> list[CellItem]:
    """One for each value, but several still images that are given as video make one clip."""
    files = list(map(without_times, values))
    if modality not in ("video", "audio"):
        return [CellItem(modality, file, column) for file in files]
    if modality == "video" and len(files) > 1 and all(map(_is_still, files)):
        return [CellItem(modality, Clip(files, view), column)]
    items = []
    for value in values:
        file, own_view = stretch_in(value, view)
        items.append(CellItem(modality, Clip([file], own_view) if own_view else file, column))
    return items


def values_of(item: CellItem) -> list[Any]:
    return item.value.values if isinstance(item.value, Clip) else [item.value]


def _is_still(value: Any) -> bool:
    if isinstance(value, bytes):
        is_animated = value.startswith(b"GIF8") or b"acTL" in value[:100]
        return modality_of_start(value) == "image" and not is_animated
    if not isinstance(value, str) or modality_of_name(value) != "image":
        return False
    name = value.strip().lower()
    if name.startswith("data:"):
        return not name.startswith(("data:image/gif", "data:image/apng"))
    return not name.partition("?")[0].endswith(_ANIMATED_NAMES)
