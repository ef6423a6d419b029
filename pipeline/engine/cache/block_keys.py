"""What identifies a block of KV: its tokens, the item runs that touch it, and all before it."""

from bisect import bisect_left
from typing import NewType

import numpy as np
from blake3 import blake3

from mmbatch.models.inputs.layout import Prompt

BlockKey = NewType("BlockKey", bytes)
PrefixKey = tuple[BlockKey, bytes]
"""Names a prompt's first tokens: the parent of the last one's block, and that block up to it."""

CELL = np.dtype([("token", "<i4"), ("item", "V32"), ("offset", "<i4"), ("position", "<i4", 3)])
"""One token's identity. Inside a run it has the item's key, and its offset among the tokens of
that item's runs. Outside, also between two runs of one item, both are zero."""


class BlockChain:
    """A prompt cut into blocks. Block `i` holds `contents[i]`, and follows `parents[i]`.

    Two blocks with the same parent have the same KV as far as their contents agree.
    """

    def __init__(self, prompt: Prompt, root: BlockKey, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        cells = np.zeros(len(prompt.token_ids), CELL)
        cells["token"] = prompt.token_ids
        cells["position"] = prompt.positions_of(0, len(cells))
        for item in prompt.items:
            places = np.concatenate([np.arange(run.start, run.stop) for run in item.runs])
            cells["item"][places] = np.void(item.key)
            cells["offset"][places] = np.arange(len(places))
        packed = cells.tobytes()
        size = block_tokens * CELL.itemsize
        self.contents = [packed[start : start + size] for start in range(0, len(packed), size)]
        self.parents = [root]
        for content in self.contents[:-1]:
            self.parents.append(block_key(self.parents[-1], content))

    def prefix(self, length: int) -> PrefixKey:
        """`length` is at least one, and at most the prompt's."""
        block, last = divmod(length - 1, self._block_tokens)
        return self.parents[block], self.contents[block][: (last + 1) * CELL.itemsize]

    def shared_with(self, other: "BlockChain") -> int:
        """How many tokens two prompts begin with in common."""
        blocks = range(min(len(self.parents), len(other.parents)))
        agreeing = bisect_left(blocks, True, key=lambda at: self.parents[at] != other.parents[at])
        if not agreeing:
            return 0
        last = agreeing - 1
        return last * self._block_tokens + shared_tokens(self.contents[last], other.contents[last])


def block_key(parent: BlockKey, content: bytes) -> BlockKey:
    return BlockKey(blake3(parent + content).digest())


def shared_tokens(first: bytes, second: bytes) -> int:
    """How many tokens two blocks' contents begin with in common."""
    size = CELL.itemsize
    starts = range(0, min(len(first), len(second)), size)
    for count, start in enumerate(starts):
        if first[start : start + size] != second[start : start + size]:
            return count
    return len(starts)
