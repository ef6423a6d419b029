"""The sender of the key-only cache. It holds keys and layouts, and never a tensor."""

from collections.abc import Callable
from typing import NamedTuple

from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.protocol import Layouts, Parcel, StoreLookup
from mmbatch.pipeline.request import Item, Request, distinct_items


class _Shipment(NamedTuple):
    items: set[Item]
    wait_for_layouts: Callable[[], Layouts]


class Sender:
    """Decides what to ship to one replica, which gets the parcels in the order they are packed.

    It asks every time, and remembers only what is still on its way: a mirror of the store's
    contents would drift. So sending a request again is all that a late miss takes.
    """

    def __init__(self, content: Callable[[Digest], Content]) -> None:
        self._content = content
        self._on_the_way: dict[bytes, _Shipment] = {}  # by pin

    def pack(self, requests: list[Request], lookup: StoreLookup) -> Parcel:
        """A parcel with the content of only those items that the store will lack.

        No parcel may have `arrived` since the look-up was sent.
        """
        items = distinct_items(requests)
        layouts = dict(lookup.layouts)
        for shipment in self._on_the_way.values():
            wanted = shipment.items.intersection(items).difference(layouts)
            if wanted:
                coming = shipment.wait_for_layouts()
                layouts.update({item: coming[item] for item in wanted if item in coming})
        contents = {item: self._content(item.digest) for item in items if item not in layouts}
        return Parcel(requests, lookup.keys, layouts, contents)

    def sent(self, pin: bytes, parcel: Parcel, wait_for_layouts: Callable[[], Layouts]) -> None:
        """`wait_for_layouts` gives those of the items that the parcel really ships."""
        self._on_the_way[pin] = _Shipment(set(parcel.contents), wait_for_layouts)

    def arrived(self, pin: bytes) -> None:
        del self._on_the_way[pin]
