"""Remembers, in the store, whether a model takes ready embeddings. Proving it takes seconds."""

from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.pipeline.keys import Digest, ItemKeys
from mmbatch.pipeline.protocol import Setup
from mmbatch.pipeline.store.store import Store

PLAIN_VERSION = 1
"""Raise this when this back end's entries, or what its proof shows, change."""


def plain_keys(setup: Setup, placement: Placement) -> ItemKeys:
    """The engine's entries have other layouts, so the two share none."""
    return setup.item_keys(f"{placement.arithmetic} in transformers {PLAIN_VERSION}")


class Proofs:
    """An outcome is an empty entry, under a key that changes whenever the embeddings would."""

    def __init__(self, store: Store, keys: ItemKeys) -> None:
        self._store = store
        self._keys = keys

    def outcome(self, modality: str) -> bool | None:
        for takes in (True, False):
            if self._store.layouts([self._key(modality, takes=takes)]):
                return takes
        return None

    def remember(self, modality: str, *, takes: bool) -> None:
        self._store.put({self._key(modality, takes=takes): (ItemLayout((), ()), b"")})

    def _key(self, modality: str, *, takes: bool) -> ItemKey:
        return self._keys(modality, Digest(f"takes embeddings: {takes}".encode()))
