"""Content hashes. Fields are framed by their length, so no two lists of fields collide."""

import json
from importlib.metadata import version
from typing import Any, NewType

from blake3 import blake3

from mmbatch.models.inputs.layout import ItemKey
from mmbatch.pipeline.settings import AudioSettings, ImageSettings, VideoSettings

Digest = NewType("Digest", bytes)
"""The hash of a media item's bytes."""

HASH_BYTES = 32
EMBEDDING_VERSION = 3
"""Raise this when the same content and settings begin to give other embeddings or layouts."""

SHAPING_LIBRARIES = ("torch", "torchvision", "transformers")


def hash_fields(*fields: bytes | str) -> bytes:
    framed: list[bytes] = []
    for field in fields:
        data = field.encode() if isinstance(field, str) else field
        framed += (len(data).to_bytes(8, "little"), data)
    return blake3(b"".join(framed)).digest()


def canonical(settings: Any) -> str:
    return json.dumps(settings, sort_keys=True, default=str)


def digest_of(content: bytes) -> Digest:
    return Digest(blake3(content).digest())


class ItemKeys:
    """Makes the store keys of one model, precision and set of media settings."""

    def __init__(
        self,
        fingerprint: str,
        precision: str,
        processor: dict[str, Any],
        image: ImageSettings,
        video: VideoSettings,
        audio: AudioSettings | None = None,
    ) -> None:
        libraries = {name: version(name) for name in SHAPING_LIBRARIES}
        shared = (
            str(EMBEDDING_VERSION),
            fingerprint,
            precision,
            canonical(processor),
            canonical(libraries),
        )
        hearing = []
        if audio and (audio.timestamps or audio.track is not None):
            hearing.append(canonical([audio.timestamps, audio.track]))
        self._recipes = {
            "image": hash_fields(
                *shared, version("pillow"), image.model_dump_json(exclude_none=True)
            ),
            "video": hash_fields(*shared, version("av"), video.model_dump_json(exclude_none=True)),
            "audio": hash_fields(*shared, version("av"), *hearing),
        }
        self.recipe = hash_fields(*self._recipes.values())  # equal if all keys are

    def __call__(self, modality: str, digest: Digest) -> ItemKey:
        return ItemKey(hash_fields(self._recipes[modality], modality, digest))
