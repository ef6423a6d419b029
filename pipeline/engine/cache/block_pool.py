"""Owns the KV blocks, and remembers what idle ones hold. It has no tensors."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable

from mmbatch.pipeline.engine.cache.block_keys import BlockKey, shared_tokens

Listener = Callable[[str, BlockKey, bytes], None]
"""Hears "stored" or "removed", with a block's parent and content."""


class BlockPool:
    """Every block is in exactly one state: held, idle with known content, or blank.

    Only idle blocks are evicted, the longest idle first, and only when no blank one is left.
    """

    def __init__(self, size: int, listener: Listener | None = None) -> None:
        self.size = size
        self._listener = listener
        self.holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._identity: dict[int, tuple[BlockKey, bytes]] = {}
        # Sorted by content, so that the nearest match is a neighbour of the place searched.
        self._children: dict[BlockKey, list[tuple[bytes, int]]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def nearest(self, parent: BlockKey, content: bytes) -> tuple[int, int]:
        """The block after `parent` that shares most of `content`'s start, and how many tokens.

        The block means nothing if no token is shared.
        """
        children = self._children.get(parent, [])
        place = bisect_left(children, (content,))
        best_block = most_tokens = 0
        for known, block in children[max(place - 1, 0) : place + 1]:
            tokens = shared_tokens(content, known)
            if tokens > most_tokens:
                best_block = block
                most_tokens = tokens
        return best_block, most_tokens

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        if block in self._identity:
            self._idle[block] = None
        else:
            self._blank.append(block)

    def remember(self, block: int, parent: BlockKey, content: bytes) -> None:
        """Offer a held block for reuse, unless another already has that content."""
        children = self._children.setdefault(parent, [])
        place = bisect_left(children, (content,))
        if place == len(children) or children[place][0] != content:
            children.insert(place, (content, block))
            self._identity[block] = (parent, content)
            if self._listener:
                self._listener("stored", parent, content)

    def withdraw(self, block: int) -> None:
        """Offer a held block no longer."""
        if block in self._identity:
            self._forget(block)

    def forget_all(self) -> None:
        """Ends the pool's use, and tells the listener that its blocks are gone."""
        for block in list(self._identity):
            self._forget(block)

    def _forget(self, block: int) -> None:
        parent, content = self._identity.pop(block)
        children = self._children[parent]
        del children[bisect_left(children, (content,))]
        if not children:
            del self._children[parent]
        if self._listener:
            self._listener("removed", parent, content)
