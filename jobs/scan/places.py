"""Says where an item's content lies, in a few bytes that travel with its request."""

import enum
from typing import Any, NamedTuple

import msgpack

from mmbatch.pipeline.keys import Digest


class Kind(enum.IntEnum):
    """With what a place of each kind has as its `where`."""

    FILE = 0  # its path and stamp
    URL = 1  # the URL, and the folder of the spool that may have it
    CELL = 2  # the number of its Parquet file, and its row there
    HELD = 3  # a file in the driver's scratch folder, and its offset there
    FRAMES = 4  # the places of a clip's frames


class Place(NamedTuple):
    digest: Digest
    size: int
    kind: int
    where: Any

    def frames(self) -> list["Place"]:
        return [Place(*frame) for frame in self.where]


def packed_places(places: list[Place]) -> bytes:
    return bytes(msgpack.packb(places))


def unpacked_places(packed: bytes) -> list[Place]:
    return [Place(*fields) for fields in msgpack.unpackb(packed, use_list=False)]
