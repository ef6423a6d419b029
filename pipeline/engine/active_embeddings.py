"""The embeddings that open requests need, held once however many share them."""

from collections import Counter
from collections.abc import Mapping

from mmbatch.models.families.base import Embeddings
from mmbatch.models.inputs.layout import ItemKey, Prompt

MOST_BYTES = 2 << 30  # past it, further requests wait without their embeddings


class ActiveEmbeddings(dict[ItemKey, Embeddings]):
    """An entry stays for as long as a prompt that was held, and not yet released, has its item."""

    def __init__(self) -> None:
        self._users: Counter[ItemKey] = Counter()
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= MOST_BYTES

    def hold(self, prompt: Prompt, embeddings: Mapping[ItemKey, Embeddings]) -> None:
        for key in prompt.item_keys:
            if key not in self:
                self[key] = embeddings[key]
                self._bytes += size_of(self[key])
            self._users[key] += 1

    def release(self, prompt: Prompt) -> None:
        for key in prompt.item_keys:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._bytes -= size_of(self.pop(key))


def size_of(embeddings: Embeddings) -> int:
    return sum(tensor.nbytes for tensor in embeddings.values())
