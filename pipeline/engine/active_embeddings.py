"""The embeddings that open requests need, held once however many share them."""

from collections import Counter
from collections.abc import Mapping

from mmbatch.models.families.base import Embeddings
from mmbatch.models.inputs.layout import ItemKey, Prompt


class ActiveEmbeddings(dict[ItemKey, Embeddings]):
    """An entry stays for as long as a prompt that was held, and not yet released, has its item."""

    def __init__(self) -> None:
        self._users: Counter[ItemKey] = Counter()

    def hold(self, prompt: Prompt, embeddings: Mapping[ItemKey, Embeddings]) -> None:
        self.update(embeddings)
        self._users.update(prompt.item_keys)

    def release(self, prompt: Prompt) -> None:
        for key in prompt.item_keys:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                del self[key]
