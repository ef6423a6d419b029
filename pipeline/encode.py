"""The receiver of the key-only cache: it alone holds tensors, in the store."""

import dataclasses
import time
from functools import cached_property

import safetensors.torch
import torch
from torch import Tensor

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.families.base import Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.layout import check_embedding_count
from mmbatch.models.processed import Processed
from mmbatch.pipeline.keys import ItemKeys
from mmbatch.pipeline.messages import Encoded, Holdings, Prepared
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.store.store import Store


class Receiver:
    def __init__(self, family: Family, placement: Placement, store: Store, keys: ItemKeys) -> None:
        self._family, self._placement, self._store, self._keys = family, placement, store, keys

    def look_up(self, items: list[Item]) -> Holdings:
        keys = {item: self._keys(*item) for item in items}
        lease, layouts = self._store.look_up(keys.values())
        return Holdings(lease, keys, {item: layouts[k] for item, k in keys.items() if k in layouts})

    def encode(self, prepared: Prepared) -> Encoded:
        """Encode the shipped items into the store."""
        started, shipped = time.perf_counter(), prepared.shipped
        entries, errors = {}, {}
        for item, outcome in self._encode_all(shipped).items():
            if isinstance(outcome, str):
                errors[item] = outcome
            else:
                tensors = safetensors.torch.save({"embeddings": outcome.contiguous()})
                entries[item] = (shipped[item].layout, tensors)
        if entries:
            self._store.put({prepared.keys[item]: entry for item, entry in entries.items()})
        return Encoded(
            prepared=dataclasses.replace(prepared, shipped={}),
            stored=list(entries),
            errors=errors,
            shipped_bytes=sum(processed.size for processed in shipped.values()),
            seconds=time.perf_counter() - started,
        )

    @cached_property
    def _encoder(self) -> Encoder:
        """Loaded on the first miss: a run on a warm store never reads these weights."""
        return self._family.load_encoder(self._placement)

    def _encode_all(self, items: dict[Item, Processed]) -> dict[Item, Tensor | str]:
        """Each item's embeddings, or why it has none. A failed batch is tried item by item."""
        if not items:
            return {}
        encoder = self._encoder
        try:
            with torch.inference_mode():
                results = [rows.cpu() for rows in encoder(list(items.values()))]
            for processed, rows in zip(items.values(), results, strict=True):
                check_embedding_count(processed.layout.runs, len(rows))
                if not rows.isfinite().all():
                    raise RowError("the embeddings are not finite; try a wider `precision`")
            return dict(zip(items, results, strict=True))
        except (RuntimeError, ValueError) as error:
            if len(items) == 1:
                return dict.fromkeys(items, cause_of(error))
        return {item: self._encode_all({item: one})[item] for item, one in items.items()}
