"""The sender of the key-only cache. It holds keys and descriptors, and never a tensor."""

from collections.abc import Callable

from mmbatch.models.inputs.layout import ItemLayout
from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.protocol import Shard, StoreLookup
from mmbatch.pipeline.request import Item, Request

Layouts = dict[Item, ItemLayout]


class Sender:
    """Decides what to ship to one receiver, which gets the shards in the order they are packed.

    It asks every time, and remembers only what is still on its way: a mirror of the receiver's
    contents would drift. So sending a request again is all that a late miss takes.
    """

    def __init__(
        self, look_up: Callable[[list[Item]], StoreLookup], content: Callable[[Digest], Content]
    ) -> None:
        self._look_up, self._content = look_up, content
        self._on_the_way: dict[bytes, tuple[set[Item], Callable[[], Layouts]]] = {}

    def pack(self, requests: list[Request]) -> tuple[Shard, StoreLookup]:
        """A shard with the contents of only those items that the receiver will lack."""
        items = list(dict.fromkeys(part.item for request in requests for part in request.media()))
        lookup = self._look_up(items)
        layouts = dict(lookup.layouts)
        for sent, describe in self._on_the_way.values():
            if wanted := sent.intersection(items).difference(layouts):
                layouts |= {item: layout for item, layout in describe().items() if item in wanted}
        contents = {item: self._content(item.digest) for item in items if item not in layouts}
        return Shard(requests, lookup.keys, layouts, contents), lookup

    def sent(self, pin: bytes, shard: Shard, describe: Callable[[], Layouts]) -> None:
        """`describe` waits for the descriptors of the items that the shard really ships."""
        self._on_the_way[pin] = (set(shard.contents), describe)

    def arrived(self, pin: bytes) -> None:
        del self._on_the_way[pin]
