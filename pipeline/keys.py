"""Content hashes. Fields are framed by their length, so no two lists of fields collide."""

import json
from importlib.metadata import version
from typing import Any, NewType

from blake3 import blake3

from mmbatch.models.layout import ItemKey

Digest = NewType("Digest", bytes)
"""The hash of a media item's source bytes."""

EMBEDDING_VERSION = 1
"""Raise this when the same source and settings begin to give other embeddings or layouts."""

SHAPING_LIBRARIES = ("pillow", "torch", "torchvision", "transformers")


def hash_fields(*fields: bytes | str) -> bytes:
    hasher = blake3()
    for field in fields:
        data = field.encode() if isinstance(field, str) else field
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


def canonical(settings: Any) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def digest_of(source: bytes) -> Digest:
    return Digest(blake3(source).digest())


class ItemKeys:
    """Makes the store keys of one model, precision and set of media settings."""

    def __init__(self, weights: str, precision: str, media_settings: dict[str, Any]) -> None:
        libraries = {name: version(name) for name in SHAPING_LIBRARIES}
        self._recipe = hash_fields(
            str(EMBEDDING_VERSION),
            weights,
            precision,
            canonical(media_settings),
            canonical(libraries),
        )

    def __call__(self, modality: str, digest: Digest) -> ItemKey:
        return ItemKey(hash_fields(self._recipe, modality, digest))
