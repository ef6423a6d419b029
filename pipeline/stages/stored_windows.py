"""A long recording's encodings stay in the store, and are read a window at a time."""

import safetensors.torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.store.store import Store


class StoredWindows:
    """It pins the recording until it is closed."""

    def __init__(self, store: Store, key: ItemKey) -> None:
        self._store = store
        self._key = key
        self._pin, _ = store.look_up([key])

    def read(self, number: int) -> Tensor | None:
        """None if the store has lost it."""
        stored = self._store.window(self._key, number)
        if stored is None:
            return None
        return safetensors.torch.load(stored)[EMBEDDINGS]

    def close(self) -> None:
        self._store.release(self._pin)
