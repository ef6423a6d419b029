"""The record that the encoder's side hands to prefill: tokens, runs, positions and keys."""

from dataclasses import dataclass

import msgpack
import numpy as np

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.inputs.layout import PlacedItem, Prompt, Run

HANDOFF_VERSION = 1


@dataclass(frozen=True)
class Handoff:
    prompt: Prompt
    seed: bytes
    task: int = 0
    options: str = ""

    def to_bytes(self) -> bytes:
        items = []
        for item in self.prompt.items:
            items.append([item.key, [run.to_record() for run in item.runs]])
        positions = self.prompt.positions
        record = {
            "version": HANDOFF_VERSION,
            "token_ids": self.prompt.token_ids,
            "items": items,
            "positions": None if positions is None else positions.ravel().tolist(),
            "adapter": self.prompt.adapter,
            "attended": self.prompt.attended,
            "seed": self.seed,
            "task": self.task,
            "options": self.options,
        }
        return bytes(msgpack.packb(record))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Handoff":
        """Read and validate a record; a malformed one fails its row."""
        try:
            record = msgpack.unpackb(data)
            if record["version"] != HANDOFF_VERSION:
                raise RowError(f"it has version {record['version']}, not {HANDOFF_VERSION}")
            items = tuple(
                PlacedItem(key, tuple(map(Run.from_record, runs))) for key, runs in record["items"]
            )
            positions = None
            if record["positions"] is not None:
                positions = np.array(record["positions"], np.int64).reshape(-1, 3)
            prompt = Prompt(
                record["token_ids"], items, positions, record["adapter"], tuple(record["attended"])
            )
            prompt.validate()
            return cls(prompt, record["seed"], record["task"], record["options"])
        except (ValueError, KeyError, TypeError) as error:
            raise RowError(f"the handoff is malformed: {cause_of(error)}") from error
