"""The receiver of the key-only cache: it alone holds tensors, in the store."""

import dataclasses
import time
from collections import defaultdict

import safetensors.torch
import torch

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.families.base import Embeddings, Encoder, Family
from mmbatch.models.hardware import Placement, return_freed_memory
from mmbatch.models.inputs.layout import ItemLayout, check_embedding_count
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.keys import ItemKeys
from mmbatch.pipeline.protocol import Encoded, Prepared, StoreLookup
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.store.store import Store


class EncodeStage:
    def __init__(self, family: Family, placement: Placement, store: Store, keys: ItemKeys) -> None:
        self._family, self._placement, self._store, self._keys = family, placement, store, keys
        self._encoders: dict[str, Encoder] = {}

    def look_up(self, items: list[Item]) -> StoreLookup:
        keys = {item: self._keys(*item) for item in items}
        pin, layouts = self._store.look_up(keys.values())
        return StoreLookup(
            pin, keys, {item: layouts[k] for item, k in keys.items() if k in layouts}
        )

    def encode(self, prepared: Prepared) -> Encoded:
        """Encode the shipped items into the store."""
        started, shipped = time.perf_counter(), prepared.shipped
        entries, errors = {}, {}
        for item, outcome in self._encode_all(shipped).items():
            if isinstance(outcome, str):
                errors[item] = outcome
            else:
                entries[item] = (shipped[item].layout, outcome)
        if entries:
            self._store.put({prepared.keys[item]: entry for item, entry in entries.items()})
        return Encoded(
            prepared=dataclasses.replace(prepared, shipped={}),
            stored=list(entries),
            errors=errors,
            shipped_bytes=sum(processed.size for processed in shipped.values()),
            seconds=time.perf_counter() - started,
            units=sum(shipped[item].units for item in entries),
        )

    def _encoder(self, kind: str) -> Encoder:
        """Loaded on the first miss: a run on a warm store never loads these weights."""
        if kind not in self._encoders:
            self._encoders[kind] = self._family.load_encoder(self._placement, kind)
            return_freed_memory()
        return self._encoders[kind]

    def _encode_all(self, items: dict[Item, Processed]) -> dict[Item, bytes | str]:
        """Each item's embeddings as safetensors, or why it has none."""
        by_kind: dict[str, dict[Item, Processed]] = defaultdict(dict)
        for item, processed in items.items():
            by_kind["audio" if item.modality == "audio" else "image"][item] = processed
        outcomes = (self._encode_batch(self._encoder(kind), one) for kind, one in by_kind.items())
        return {item: outcome for batch in outcomes for item, outcome in batch.items()}

    def _encode_batch(
        self, encoder: Encoder, items: dict[Item, Processed]
    ) -> dict[Item, bytes | str]:
        """A batch that fails is tried again item by item."""
        try:
            with torch.inference_mode():
                encoded = zip(items.items(), encoder(list(items.values())), strict=True)
                return {item: _serialised(one.layout, tensors) for (item, one), tensors in encoded}
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            if len(items) == 1:
                return dict.fromkeys(items, cause_of(error))
        return {item: self._encode_batch(encoder, {item: one})[item] for item, one in items.items()}


def _serialised(layout: ItemLayout, embeddings: Embeddings) -> bytes:
    embeddings = {name: rows.cpu().contiguous() for name, rows in embeddings.items()}
    for rows in embeddings.values():
        if layout.runs:
            check_embedding_count(layout.runs, len(rows))
        if not rows.isfinite().all():
            raise RowError("the embeddings are not finite; try a wider `precision`")
    return safetensors.torch.save(embeddings)
