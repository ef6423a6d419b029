"""The sender of the key-only cache. It holds keys and layouts, and never a tensor."""

from collections.abc import Callable
from typing import NamedTuple

from mmbatch.pipeline.protocol import Layouts, StoreLookup
from mmbatch.pipeline.request import Item


class _Shipment(NamedTuple):
    items: set[Item]
    wait_for_layouts: Callable[[], Layouts]


class Sender:
    """Decides what to ship to one replica, which gets the parcels in the order they are packed.

    It asks every time, and remembers only what is still on its way: a mirror of the store's
    contents would drift. So sending a request again is all that a late miss takes.
    """

    def __init__(self) -> None:
        self._on_the_way: dict[bytes, _Shipment] = {}  # by pin

    def layouts(self, items: list[Item], lookup: StoreLookup) -> Layouts:
        """Of the items that the store will have. The others are to be shipped.

        No parcel may have `arrived` since the look-up was sent.
        """
        layouts = dict(lookup.layouts)
        for shipment in self._on_the_way.values():
            wanted = shipment.items.intersection(items).difference(layouts)
            if wanted:
                coming = shipment.wait_for_layouts()
                layouts.update({item: coming[item] for item in wanted if item in coming})
        return layouts

    def sent(self, pin: bytes, items: list[Item], wait_for_layouts: Callable[[], Layouts]) -> None:
        """`wait_for_layouts` gives those of the items that the parcel really ships."""
        self._on_the_way[pin] = _Shipment(set(items), wait_for_layouts)

    def arrived(self, pin: bytes) -> None:
        del self._on_the_way[pin]
