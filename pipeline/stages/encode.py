"""Looks items up in the store, and encodes the missing ones into it."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable

import safetensors.torch
import torch

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.families.base import EMBEDDINGS, SIDE_INPUT, Embeddings, Encoder
from mmbatch.models.hardware import return_freed_memory
from mmbatch.models.inputs.layout import ItemKey, ItemLayout, check_embedding_count
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.keys import ItemKeys
from mmbatch.pipeline.protocol import Encoded, Prepared, StoreLookup
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.store.store import Store

Outcomes = dict[Item, bytes | str]
"""Each item's embeddings as safetensors, or why it has none."""

MOST_WINDOWS_IN_ENTRY = 8  # a longer recording is stored by window
WINDOWS_AT_ONCE = 16
ENCODER_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)


class EncodeStage:
    def __init__(
        self, load_encoder: Callable[[str], Encoder], store: Store, keys: ItemKeys
    ) -> None:
        """`load_encoder` takes "image" or "audio"."""
        self._load_encoder = load_encoder
        self._store = store
        self._keys = keys
        self._encoders: dict[str, Encoder] = {}

    def look_up(self, items: list[Item]) -> StoreLookup:
        keys = {item: self._keys(item.modality, item.identity) for item in items}
        pin, stored = self._store.look_up(keys.values())
        layouts = {item: stored[key] for item, key in keys.items() if key in stored}
        return StoreLookup(pin, keys, layouts)

    def encode(self, prepared: Prepared) -> Encoded:
        """Encode the shipped items into the store."""
        started = time.perf_counter()
        shipped = prepared.shipped
        entries = {}
        stored = []
        errors = {}
        for item, outcome in self._encode_all(prepared).items():
            if isinstance(outcome, str):
                errors[item] = outcome
            else:
                entries[prepared.keys[item]] = (shipped[item].layout, outcome)
                stored.append(item)
        if entries:
            self._store.put(entries)
        return Encoded(
            prepared=dataclasses.replace(prepared, shipped={}),
            stored=stored,
            errors=errors,
            shipped_bytes=sum(processed.size for processed in shipped.values()),
            seconds=time.perf_counter() - started,
            units=sum(shipped[item].units for item in stored),
        )

    def _encode_all(self, prepared: Prepared) -> Outcomes:
        outcomes: Outcomes = {}
        batches: dict[str, dict[Item, Processed]] = defaultdict(dict)
        for item, processed in prepared.shipped.items():
            if processed.windows > MOST_WINDOWS_IN_ENTRY:
                outcomes[item] = self._encode_by_window(prepared.keys[item], processed)
                continue
            # The encoder of images also takes video.
            modality = "audio" if item.modality == "audio" else "image"
            batches[modality][item] = processed
        for modality, batch in batches.items():
            outcomes.update(_encode_batch(self._encoder(modality), batch))
        return outcomes

    def _encode_by_window(self, key: ItemKey, recording: Processed) -> bytes | str:
        """Stores a few windows at a time. The recording's own entry has all but their rows."""
        encoder = self._encoder("audio")
        remainders = defaultdict(list)
        for start in range(0, recording.windows, WINDOWS_AT_ONCE):
            try:
                with torch.inference_mode():
                    (tensors,) = encoder([recording.some_windows(start, start + WINDOWS_AT_ONCE)])
                rows = tensors[EMBEDDINGS]
                windows = [_serialised(recording.layout, {EMBEDDINGS: one}) for one in rows]
            except ENCODER_ERRORS as error:
                return cause_of(error)
            self._store.put_windows(key, start, windows)
            for name, tensor in (tensors | {EMBEDDINGS: rows[:0].clone()}).items():
                remainders[name].append(tensor)
        joined = {name: torch.cat(pieces) for name, pieces in remainders.items()}
        return _serialised(recording.layout, joined)

    def _encoder(self, modality: str) -> Encoder:
        """Loaded on the first miss: a run on a warm store never loads these weights."""
        if modality not in self._encoders:
            self._encoders[modality] = self._load_encoder(modality)
            return_freed_memory()
        return self._encoders[modality]


@torch.inference_mode()
def _encode_batch(encoder: Encoder, items: dict[Item, Processed]) -> Outcomes:
    """A batch that fails is tried again item by item."""
    outcomes: Outcomes = {}
    try:
        for item, embeddings in zip(items, encoder(list(items.values())), strict=True):
            outcomes[item] = _serialised(items[item].layout, embeddings)
        return outcomes
    except ENCODER_ERRORS as error:
        if len(items) == 1:
            return dict.fromkeys(items, cause_of(error))
    for item, processed in items.items():
        outcomes.update(_encode_batch(encoder, {item: processed}))
    return outcomes


def _serialised(layout: ItemLayout, embeddings: Embeddings) -> bytes:
    embeddings = {name: rows.cpu().contiguous() for name, rows in embeddings.items()}
    for name, rows in embeddings.items():
        if layout.runs and not name.startswith(SIDE_INPUT):
            check_embedding_count(layout.runs, len(rows))
        if not rows.isfinite().all():
            raise RowError("the embeddings are not finite; try a wider `precision`")
    return safetensors.torch.save(embeddings)
