"""The record that the encoder's side hands to prefill: token ids, runs and keys, never tensors."""

from dataclasses import dataclass

import msgpack

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.layout import PlacedItem, Prompt, Run

HANDOFF_VERSION = 1


@dataclass(frozen=True)
class Handoff:
    prompt: Prompt
    seed: bytes

    def to_bytes(self) -> bytes:
        items = [[item.key, [run.to_record() for run in item.runs]] for item in self.prompt.items]
        record = {
            "version": HANDOFF_VERSION,
            "token_ids": self.prompt.token_ids,
            "items": items,
            "seed": self.seed,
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
            prompt = Prompt(record["token_ids"], items)
            prompt.validate()
            return cls(prompt, record["seed"])
        except (ValueError, KeyError, TypeError) as error:
            raise RowError(f"the handoff is malformed: {cause_of(error)}") from error
