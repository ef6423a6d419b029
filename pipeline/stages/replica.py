"""The engine as a `Backend`: one device's copy of the model, with the stages that run on it."""

from contextlib import ExitStack, closing
from functools import partial

import torch

from mmbatch.models.families.base import Family
from mmbatch.models.hardware import choose_placement, return_freed_memory
from mmbatch.models.kernels.selection import forget_kernels_in_use, kernels_in_use
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.answers.answerer import Answerers
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.events import EventLog
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.transcriber import Transcriber
from mmbatch.pipeline.protocol import (
    Encoded,
    Generated,
    Handoffs,
    Hardware,
    Mode,
    Prepared,
    Setup,
    StoreLookup,
)
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.stages.encode import EncodeStage
from mmbatch.pipeline.stages.generate import EngineFactory, GenerateStage
from mmbatch.pipeline.stages.pool import PoolStage
from mmbatch.pipeline.stages.stored_windows import StoredWindows
from mmbatch.pipeline.store.store import Store


class Replica:
    def __init__(self, setup: Setup, number: int) -> None:
        """`number` counts the replicas of this host, and picks the GPU."""
        self._placement = choose_placement(setup.device, setup.precision, number)
        if self._placement.device.type == "cuda":
            torch.cuda.set_device(self._placement.device)
        forget_kernels_in_use()
        family = setup.family()
        self._last_stage: GenerateStage | PoolStage | None = None
        with ExitStack() as files:
            self._store = files.enter_context(closing(Store(setup.store, setup.store_size)))
            if setup.mode is Mode.ANSWER:
                events = None
                if setup.engine.events:
                    events = files.enter_context(closing(EventLog(setup.engine.events, number)))
                self._last_stage = self._generate_stage(family, setup, events)
            elif setup.mode is Mode.EMBED:
                width = family.config.get_text_config().hidden_size
                self._last_stage = PoolStage(self._store, width)
            self._files = files.pop_all()
        keys = setup.item_keys(self._placement.arithmetic)
        self._encode_stage = EncodeStage(
            partial(family.load_encoder, self._placement), self._store, keys
        )

    def hardware(self) -> Hardware:
        device = self._placement.device.type
        replicas = torch.cuda.device_count() if device == "cuda" else 1
        return Hardware(device, self._placement.precision, replicas)

    def reset(self, halvings: int) -> None:
        self._store.release_all()
        if self._last_stage:
            self._last_stage.reset(halvings)

    def look_up(self, items: list[Item]) -> StoreLookup:
        return self._encode_stage.look_up(items)

    def encode(self, prepared: Prepared) -> Encoded:
        return self._encode_stage.encode(prepared)

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
        result = Generated()
        if self._last_stage:
            result = self._last_stage.generate(handoffs, drain=drain)
        if pin:  # the engine has copied the shard's embeddings
            self._store.release(pin)
        result.kernels = kernels_in_use()
        return result

    def close(self) -> None:
        self._files.close()

    def _generate_stage(
        self, family: Family, setup: Setup, events: EventLog | None
    ) -> GenerateStage:
        answerers = Answerers(family, setup.answering)
        decoder = family.load_decoder(self._placement)
        return_freed_memory()
        sampler = make_sampler(family, setup)
        make_engine: EngineFactory
        if isinstance(decoder, PackedDecoder):
            make_engine = partial(Engine, decoder, setup.engine, sampler, setup.fingerprint, events)
        else:
            open_stored = partial(StoredWindows, self._store)
            make_engine = partial(Transcriber, decoder, setup.engine, sampler, open_stored)
        return GenerateStage(make_engine, self._store.tensors, answerers, setup.commit_seconds)


def make_sampler(family: Family, setup: Setup) -> Sampler:
    penalty = family.generation.repetition_penalty or 1.0
    return Sampler(setup.answering[0], family.end_tokens, penalty)
