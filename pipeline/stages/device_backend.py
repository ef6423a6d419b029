"""What the back ends with a model of their own share: a device, the store, and the stages."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from mmbatch.models.families.base import Family
from mmbatch.models.hardware import choose_placement
from mmbatch.pipeline.keys import ItemKeys, hash_fields
from mmbatch.pipeline.protocol import (
    Encoded,
    Generated,
    Handoffs,
    Hardware,
    Mode,
    Prepared,
    Setup,
    StoreContents,
    StoreLookup,
)
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.stages.embedding_cache import EmbeddingCache
from mmbatch.pipeline.stages.encode import EncodeStage
from mmbatch.pipeline.stages.generate import GenerateStage
from mmbatch.pipeline.stages.loading import Loader
from mmbatch.pipeline.stages.pool import PoolStage
from mmbatch.pipeline.stages.vectors import VectorStage
from mmbatch.pipeline.store.periods import StoreRun
from mmbatch.pipeline.store.store import Store


class DeviceBackend:
    """A subclass builds its two stages inside `_opening_store`."""

    _encode_stage: EncodeStage
    _last_stage: GenerateStage | PoolStage | VectorStage | None = None

    def __init__(self, setup: Setup, gpu: int) -> None:
        """`gpu` counts the GPUs that this process sees."""
        self._placement = choose_placement(setup.device, setup.precision, gpu)
        self._pins: list[bytes] = []  # of parcels that have reached the last stage
        self._obstacle = setup.obstacle
        self._use_device()
        self._loader = Loader(setup, self._placement)

    def hardware(self) -> Hardware:
        device = self._placement.device.type
        replicas = torch.cuda.device_count() if device == "cuda" else 1
        return Hardware(device, self._placement.precision, replicas, self._obstacle)

    def reset(self, halvings: int) -> None:
        self._use_device()
        self._pins = []
        self._cache.release_all()
        if self._last_stage:
            self._last_stage.reset(halvings)

    def store_identity(self) -> bytes:
        return self._store.identity

    def store_contents(self, most_bytes: int) -> StoreContents:
        return StoreContents(self._keys, *self._store.key_filters(most_bytes))

    def look_up(self, items: list[Item]) -> StoreLookup:
        return self._encode_stage.look_up(items)

    def encode(self, prepared: Prepared) -> Encoded:
        self._use_device()
        return self._encode_stage.encode(prepared)

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
        self._use_device()
        result = Generated()
        if self._last_stage:
            result = self._last_stage.generate(handoffs, drain=drain)
        if pin:
            self._pins.append(pin)
        if not (isinstance(self._last_stage, GenerateStage) and self._last_stage.needs_pins):
            while self._pins:
                self._cache.release(self._pins.pop())
        return result

    def flush(self) -> None:
        self._cache.flush()

    def close(self) -> None:
        self._files.close()

    @contextmanager
    def _opening_store(self, setup: Setup, keys: ItemKeys) -> Iterator[ExitStack]:
        """What is on the stack stays open until `close`, unless the block fails."""
        self._keys = keys
        # With another model or other media settings, the same input is another dataset.
        dataset = hash_fields(keys.recipe, os.fsencode(setup.dataset or setup.run_id))
        run = StoreRun(setup.run_id, dataset, setup.item_count)
        with ExitStack() as files:
            self._store = files.enter_context(closing(Store(setup.store, setup.store_size, run)))
            cache = EmbeddingCache(self._store, keep_fresh=setup.mode is Mode.ANSWER)
            self._cache = files.enter_context(closing(cache))
            yield files
            self._files = files.pop_all()

    def _pool_stage(self, family: Family) -> PoolStage:
        return PoolStage(self._cache, family.config.get_text_config().hidden_size)

    def _use_device(self) -> None:
        """Each thread has its own current GPU, and Dask may give each call another thread."""
        if self._placement.device.type == "cuda":
            torch.cuda.set_device(self._placement.device)
