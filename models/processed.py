"""An item between the model's processor and its encoder."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mmbatch.models.layout import ItemLayout


@dataclass(frozen=True)
class Processed:
    modality: str
    layout: ItemLayout
    arrays: dict[str, NDArray[Any]]  # the encoder's input, in its smallest exact form

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())
