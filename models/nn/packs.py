"""Shares an encoder's calls among the frames or crops of many items."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from mmbatch.models.hardware import Placement

# The patches in a pack: enough to keep the device busy. More would only take memory.
CPU_PATCHES = 2048
GPU_PATCHES = 16_384


class Piece(Protocol):
    """A part of an item that attends to no other part."""

    @property
    def patches(self) -> int: ...

    @property
    def embeddings(self) -> int: ...


PieceT = TypeVar("PieceT", bound=Piece)


def encode_in_packs(
    encode: Callable[[list[PieceT]], Tensor], pieces: Sequence[PieceT], placement: Placement
) -> list[Tensor]:
    """Each piece's embeddings. `encode` gives those of a pack, end to end."""
    most_patches = CPU_PATCHES if placement.device.type == "cpu" else GPU_PATCHES
    encoded: list[Tensor] = []
    for pack in _packs(pieces, most_patches):
        encoded += encode(pack).split_with_sizes([piece.embeddings for piece in pack])
    return encoded


def _packs(pieces: Sequence[PieceT], most_patches: int) -> Iterator[list[PieceT]]:
    """A piece that is larger than a pack is one by itself."""
    pack: list[PieceT] = []
    patches = 0
    for piece in pieces:
        if pack and patches + piece.patches > most_patches:
            yield pack
            pack = []
            patches = 0
        pack.append(piece)
        patches += piece.patches
    if pack:
        yield pack
