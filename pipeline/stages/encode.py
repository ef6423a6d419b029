"""Looks items up in the store, and encodes the missing ones for it and for the engine."""

import dataclasses
import math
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
from mmbatch.pipeline.protocol import Encoded, Prepared, StoreLookup, StoreUse
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.stages.embedding_cache import EmbeddingCache, entry_size

Outcomes = dict[Item, Embeddings | str]
"""Each item's embeddings, where the encoder left them, or why it has none."""

MOST_WINDOWS_IN_ENTRY = 8  # a longer recording is stored by window
WINDOWS_AT_ONCE = 16
ENCODER_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)
NOT_FINITE = "the embeddings are not finite; try a wider `precision`"


class EncodeStage:
    def __init__(
        self, load_encoder: Callable[[str], Encoder], cache: EmbeddingCache, keys: ItemKeys
    ) -> None:
        """`load_encoder` takes "image" or "audio"."""
        self._load_encoder = load_encoder
        self._cache = cache
        self._keys = keys
        self._encoders: dict[str, Encoder] = {}

    def look_up(self, items: list[Item]) -> StoreLookup:
        keys = {item: self._keys(item.modality, item.identity) for item in items}
        pin, stored = self._cache.look_up(list(keys.values()))
        layouts = {item: stored[key] for item, key in keys.items() if key in stored}
        return StoreLookup(pin, keys, layouts, self._use(self._cache.store.sizes(stored)))

    def encode(self, prepared: Prepared) -> Encoded:
        """Encode the shipped items, and queue them for the store."""
        started = time.perf_counter()
        shipped = prepared.shipped
        errors = {}
        batches: dict[str, dict[Item, Processed]] = defaultdict(dict)
        for item, processed in shipped.items():
            if processed.windows <= MOST_WINDOWS_IN_ENTRY:
                # The encoder of images also takes video.
                batches["audio" if item.modality == "audio" else "image"][item] = processed
                continue
            cause = self._store_by_window(prepared.keys[item], processed)
            if cause:
                errors[item] = cause
        entries = {}
        for modality, batch in batches.items():
            for item, outcome in _encode_batch(self._encoder(modality), batch).items():
                if isinstance(outcome, str):
                    errors[item] = outcome
                else:
                    entries[prepared.keys[item]] = (shipped[item].layout, outcome)
        store_seconds = self._cache.put(entries) if entries else 0.0
        stored = [item for item in shipped if item not in errors]
        by_window = {prepared.keys[item] for item in stored} - entries.keys()
        sizes = self._cache.store.sizes(by_window)
        for key, (layout, embeddings) in entries.items():
            sizes[key] = entry_size(layout, embeddings)
        return Encoded(
            prepared=dataclasses.replace(prepared, shipped={}),
            stored=stored,
            errors=errors,
            shipped_bytes=sum(processed.size for processed in shipped.values()),
            seconds=time.perf_counter() - started,
            units=sum(shipped[item].units for item in stored),
            store_seconds=store_seconds,
            use=self._use(sizes),
        )

    def _use(self, sizes: dict[ItemKey, int]) -> StoreUse:
        store = self._cache.store
        return StoreUse(store.identity, store.capacity, sizes)

    def _store_by_window(self, key: ItemKey, recording: Processed) -> str | None:
        """Writes a few windows at a time, past the queue. Returns why it failed, if it did.

        The recording's own entry has all but their rows.
        """
        encoder = self._encoder("audio")
        self._cache.flush()  # its pin may still be queued
        remainders = defaultdict(list)
        for start in range(0, recording.windows, WINDOWS_AT_ONCE):
            try:
                with torch.inference_mode():
                    (tensors,) = encoder([recording.some_windows(start, start + WINDOWS_AT_ONCE)])
                tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
                if not _are_finite([tensors])[0]:
                    raise RowError(NOT_FINITE)
                rows = tensors[EMBEDDINGS]
                windows = [safetensors.torch.save({EMBEDDINGS: one}) for one in rows]
            except ENCODER_ERRORS as error:
                return cause_of(error)
            self._cache.store.put_windows(key, start, windows)
            for name, tensor in (tensors | {EMBEDDINGS: rows[:0].clone()}).items():
                remainders[name].append(tensor)
        joined = {name: torch.cat(pieces) for name, pieces in remainders.items()}
        self._cache.store.put({key: (recording.layout, safetensors.torch.save(joined))})
        return None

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
        encoded = encoder(list(items.values()))
        entries = [
            _own_copy(processed.layout, embeddings)
            for processed, embeddings in zip(items.values(), encoded, strict=True)
        ]
        for item, entry, is_finite in zip(items, entries, _are_finite(entries), strict=True):
            outcomes[item] = entry if is_finite else NOT_FINITE
        return outcomes
    except ENCODER_ERRORS as error:
        if len(items) == 1:
            return dict.fromkeys(items, cause_of(error))
    for item, processed in items.items():
        outcomes.update(_encode_batch(encoder, {item: processed}))
    return outcomes


def _own_copy(layout: ItemLayout, embeddings: Embeddings) -> Embeddings:
    """A view would keep the rows of its whole batch in memory."""
    copies = {}
    for name, rows in embeddings.items():
        if layout.runs and not name.startswith(SIDE_INPUT):
            check_embedding_count(layout.runs, len(rows))
        copies[name] = rows.clone(memory_format=torch.contiguous_format)
    return copies


def _are_finite(entries: list[Embeddings]) -> list[bool]:
    """It waits for the device once for them all."""
    on_device = {}
    finite = [True] * len(entries)
    for number, entry in enumerate(entries):
        for name, tensor in entry.items():
            if tensor.is_cpu and tensor.is_floating_point() and tensor.numel():
                finite[number] &= all(map(math.isfinite, tensor.aminmax()))  # it copies nothing
            elif not tensor.is_cpu:
                on_device[number, name] = tensor.isfinite().all()
    if on_device:
        flags = torch.stack(list(on_device.values())).tolist()
        for (number, _), flag in zip(on_device, flags, strict=True):
            finite[number] &= flag
    return finite
